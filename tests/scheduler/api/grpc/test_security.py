"""TLS, secrets, and the shards' door."""

import json
import urllib.error
import urllib.request

import grpc
import psutil
import pytest
import trustme

from phalanx.bench.deployment import Deployment
from phalanx.client import Client, Tls
from phalanx.errors import UnauthenticatedError, UnavailableError
from phalanx.net.status import read_status
from phalanx.protos import shard_pb2 as pb
from phalanx.protos.shard_pb2_grpc import ShardServiceStub
from tests.commands import phalanx

KEY = "second-key"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, ours = tmp_path_factory.mktemp("secrets"), trustme.CA()
    ours.cert_pem.write_to_path(folder / "ca")
    for name, issuer in (("server", ours), ("client", ours), ("stranger", trustme.CA())):
        issued = issuer.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.crt")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    (folder / "keys").write_bytes(f"\ufefffirst-key\r\n{KEY}\r\n".encode())
    (folder / "empty").write_text("\n")
    return folder


def as_(files, name):
    return Tls(files / "ca", files / f"{name}.crt", files / f"{name}.key")


@pytest.fixture(scope="module")
def server(tiny, files):
    tls = "--ssl-certfile", files / "server.crt", "--ssl-keyfile", files / "server.key", "--ssl-ca-certs", files / "ca"
    with Deployment({"PHALANX_API_KEY_FILE": str(files / "keys")}) as deployment:
        # As Kubernetes sets it.
        deployment.environment["PHALANX_PORT"] = "tcp://10.0.0.1:8000"
        server = deployment.serve(tiny, "--device", "cpu", "--port", 0, "--health-port", 0, *tls)
        server.logged(event="Serving")
        yield server
        assert server.complaints() == []


def get(url, context=None, body=None):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"authorization": f"Bearer {KEY}"})
    with urllib.request.build_opener(*handlers).open(request, timeout=60) as response:
        return response.read().decode()


def test_both_ports_serve_a_client_with_a_certificate_and_a_key(server, files):
    with Client(server.address("grpc"), api_key=KEY, tls=as_(files, "client")) as client:
        assert len(client.generate("a", max_tokens=3, ignore_eos=True).token_ids) == 3
    body = {"prompt": "a", "stream": True, "max_tokens": 50, "n": 20, "logprobs": 20}
    events = get(
        f"https://{server.address('http')}/v1/completions", as_(files, "client").context(is_server=False), body
    )
    assert events.count('"finish_reason":"') == 20
    flags = "--tls-ca", files / "ca", "--tls-cert", files / "client.crt", "--tls-key", files / "client.key"
    assert phalanx("status", "--url", server.address("http"), "--api-key-file", files / "keys", *flags).returncode == 0
    with Client(server.address("grpc"), tls=as_(files, "client")) as client, pytest.raises(UnauthenticatedError):
        client.model_info()


def test_neither_serves_anyone_else(server, files):
    for tls in (None, Tls(), Tls(files / "ca"), as_(files, "stranger")):
        with (
            Client(server.address("grpc"), api_key=KEY, tls=tls, failover_s=0) as client,
            pytest.raises(UnavailableError),
        ):
            client.model_info()
        with pytest.raises(UnavailableError):
            read_status(server.address("http"), api_key=KEY, tls=tls)


def test_the_health_port_is_plain_and_has_nothing_else(server):
    assert get(f"http://{server.address('health')}/health") == '{"ready":true}'
    with pytest.raises(urllib.error.HTTPError, match="404"):
        get(f"http://{server.address('health')}/status")


def test_the_shards_of_serve_obey_no_one_else_and_no_secret_shows(server, files):
    (shard,) = read_status(server.address("http"), api_key=KEY, tls=as_(files, "client"))["shards"]
    attach = pb.ControlRequest(epoch={"run_id": "run"}, attach={"heartbeat_interval_s": 1})
    with grpc.insecure_channel(shard["address"]) as channel, pytest.raises(grpc.RpcError) as caught:
        next(ShardServiceStub(channel).Control(iter([attach])))
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    children = [(child.cmdline(), child.environ()) for child in psutil.Process(server.pid).children(recursive=True)]
    assert KEY not in repr((children, server.log()))


def test_a_scheduler_with_another_secret_is_told_so(deployment, shards, tiny):
    server = deployment.scheduler(tiny, shards.addresses(1), "--shard-secret", "guess")
    assert server.wait() == 1
    assert "give both the same --shard-secret" in server.complaints()[-1]["event"]
    assert "guess" not in repr(server.log()) + repr(deployment.crash_reports())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("shard --listen 0.0.0.0:0", "set --shard-secret-file"),
        ("shard --shard-secret-file empty", "empty is empty"),
        ("serve m --api-key-file missing", "missing: No such file"),
        ("serve m --ssl-ca-certs ca", "need --ssl-certfile"),
        ("serve m --port 0 --grpc-port 0 --ssl-certfile server.crt --ssl-keyfile client.key", "its own key"),
        ("generate a --tls-ca keys", "keys has no certificate"),
    ],
)
def test_a_bad_secret_or_certificate_is_one_line(files, arguments, cause):
    result = phalanx(*arguments.split(), cwd=files)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert cause in result.stderr
