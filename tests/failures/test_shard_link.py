"""The link to remote shards, as seen by a relay on loopback that records it."""

import asyncio
import contextlib
import socket
import socketserver
import threading
from dataclasses import replace

import grpc
import pytest

from phalanx.bench.deployment import SHARD_SECRET, Deployment
from phalanx.net.addresses import split_address
from phalanx.net.operator_proofs import CHALLENGE_KEY, PROOF_KEY, prove
from phalanx.net.shard_identity import NAME_OPTION, derive_identity
from phalanx.protos import shard_pb2 as pb
from phalanx.protos.shard_pb2_grpc import RosterServiceStub
from phalanx.scheduler.config import RecoveryConfig
from phalanx.scheduler.runtime.link import Endpoint, Link
from phalanx.shard.service.peers import PeerWatch
from tests.commands import grpc_health, phalanx

PROMPT = "what-only-we-may-read"
ROSTER = "/phalanx.shard.v1.RosterService"


@contextlib.contextmanager
def relay(target):
    """Yields its address, and what has passed in either direction."""
    recorded = bytearray()

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                recorded.extend(data)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(split_address(target)) as onward:
                (back := threading.Thread(target=copy, args=(onward, self.request), daemon=True)).start()
                copy(self.request, onward)
                back.join()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}", recorded
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def relayed(shards, tiny):
    with relay(*shards.addresses(1)) as (address, recorded), Deployment() as deployment:
        server = deployment.scheduler(tiny, [address], "--device", "cpu")
        server.wait_serving()
        yield server, recorded
        server.popen.terminate()
        assert server.wait() == 0


def is_readable(text, recorded):
    """The tiny model's tokens are bytes, and a step has them as bytes or as 32-bit numbers."""
    return any(text.encode(encoding) in recorded for encoding in ("ascii", "utf-32-le"))


def test_a_relay_reads_neither_the_secret_nor_a_token(relayed, tiny):
    server, to_shard = relayed
    before = len(to_shard)
    with relay(server.address("grpc")) as (address, to_scheduler):
        assert phalanx("generate", PROMPT, "--address", address, "--max-tokens", 4).returncode == 0
        listed = phalanx("shards", "list", "--address", address, "--shard-secret", SHARD_SECRET)
    assert server.status()["shards"][0]["address"] in listed.stdout
    # The client's own link has no TLS here, which shows that a relay can read what is not encrypted.
    assert is_readable(PROMPT, to_scheduler) and is_readable(PROOF_KEY, to_scheduler)
    assert not is_readable(SHARD_SECRET, to_scheduler)
    assert len(to_shard) > before
    assert not [text for text in (SHARD_SECRET, PROMPT, str(tiny), "ShardService") if is_readable(text, to_shard)]


def test_an_operators_proof_serves_one_call_once(relayed):
    with grpc.insecure_channel(relayed[0].address("grpc")) as channel:
        stub, asked = RosterServiceStub(channel), pb.DrainShardRequest(address="127.0.0.1:1")

        def drain(request, proof):
            with pytest.raises(grpc.RpcError) as raised:
                stub.DrainShard(request, 60, [(PROOF_KEY, proof)])
            return raised.value.code(), dict(raised.value.trailing_metadata()).get(CHALLENGE_KEY)

        refusal = _, challenge = drain(asked, "")
        assert refusal[0] == grpc.StatusCode.UNAUTHENTICATED
        proof = prove(SHARD_SECRET, challenge, f"{ROSTER}/DrainShard", asked)
        assert drain(pb.DrainShardRequest(address="127.0.0.1:2"), proof) == refusal
        assert drain(asked, prove(SHARD_SECRET, challenge, f"{ROSTER}/AddShard", asked)) == refusal
        assert drain(asked, prove("another", challenge, f"{ROSTER}/DrainShard", asked)) == refusal
        # It is let in, and told that there is no such shard.
        assert drain(asked, proof)[0] == grpc.StatusCode.INVALID_ARGUMENT
        assert drain(asked, proof)[0] == grpc.StatusCode.UNAUTHENTICATED


def test_a_shard_answers_only_a_caller_with_the_secret(shards):
    ours, other = derive_identity(SHARD_SECRET), derive_identity("another")

    def health(identity):
        credentials = identity.channel_credentials()
        return grpc_health(
            *shards.addresses(1), "liveness", lambda at: grpc.secure_channel(at, credentials, [NAME_OPTION])
        )

    assert health(ours) == "SERVING"
    for identity in (replace(other, authority=ours.authority), replace(ours, certificate=None, key=None)):
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            health(identity)


def test_a_scheduler_is_told_how_the_secrets_differ_and_never_falls_back_to_plain_text(shards, relayed):
    def refusal(address, secret):
        events = []

        async def attach():
            endpoint, epoch = Endpoint(address, secret), pb.Epoch(run_id="r")
            link = Link(0, endpoint, RecoveryConfig(), epoch, pb.Attach(), events.append, print)
            await asyncio.wait_for(link.run(), 60)

        asyncio.run(attach())
        return events[0].detail

    assert "its secret differs" in refusal(*shards.addresses(1), "another")
    assert "this scheduler has none" in refusal(*shards.addresses(1), None)
    assert "it has no secret" in refusal(relayed[0].address("grpc"), SHARD_SECRET)


def test_shards_probe_each_other_over_the_same_tls(shards):
    async def watch():
        peers = PeerWatch(["here:1", *shards.addresses(1)], 0, 0.1, derive_identity(SHARD_SECRET))
        # A peer is silent only once it has answered, and here between any two looks.
        while not (peers.unreachable() or peers.unreachable()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        peers.stop()
        return peers.unreachable()

    assert asyncio.run(asyncio.wait_for(watch(), 60)) == [1]
