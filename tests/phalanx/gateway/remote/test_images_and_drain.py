"""A replica that sees images, behind mutual TLS, and that is told to stop."""

import asyncio

import pytest
import trustme

from phalanx.bench.deployment import Deployment
from phalanx.client import Client
from phalanx.net.tls import Tls
from tests.phalanx.gateway.remote.rig import linked
from tests.vision.models import save_qwen
from tests.vision.pictures import asking, noise


@pytest.mark.slow
def test_images_over_tls_and_a_drain_with_nowhere_to_move(shards, tmp_path):
    save_qwen(model := tmp_path / "model")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(cert := tmp_path / "cert")
    chat, options = asking("What are", noise(60, 90), "and", noise(90, 60, 1)), {"seed": 3, "ignore_eos": True}

    async def run(server):
        async with linked(server.address("grpc"), replica_tls_ca=str(ca), replica_tls_cert=str(cert)) as rig:
            await rig.ready()
            async with rig.stream(chat, max_tokens=2000, **options) as stream:
                token_ids = (await anext(stream)).token_ids
                server.popen.terminate()
                async for delta in stream:
                    token_ids += delta.token_ids
            # The link is still open.
            return token_ids, await asyncio.to_thread(server.wait)

    with Deployment() as deployment:
        flags = "--ssl-certfile", cert, "--ssl-ca-certs", ca, "--drain-timeout", 200
        server = deployment.scheduler(model, shards.addresses(1), "--device", "cpu", *flags)
        server.logged(event="Serving")
        with Client(server.address("grpc"), tls=Tls(ca, cert)) as client:
            expected = client.generate(chat, max_tokens=2000, **options).token_ids
        assert asyncio.run(run(server)) == (expected, 0)
        assert server.logged(lifecycle="drain")["open_requests"] == 1
        assert server.complaints() == []
