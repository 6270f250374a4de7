"""What one client can cost the others."""

import random
import socket

import grpc
import pytest

from phalanx.errors import InvalidRequestError, OverloadedError
from phalanx.protos import inference_pb2 as pb
from phalanx.protos.inference_pb2_grpc import InferenceServiceStub

FLAGS = "--max-num-seqs", 8, "--max-queued-requests", 16, "--send-timeout", 1, "--seed", 7
ENDLESS = {"ignore_eos": True, "n": 8}


@pytest.fixture(scope="module")
def served(shards, tiny):
    with shards.serving(tiny, 1, *FLAGS) as server, server.client() as client:
        yield server, client


def wait_for_requests(server, running, waiting):
    server.wait_status(lambda status: status["requests"] == {"running": running, "waiting": waiting}, "the queue", 60)


def test_a_server_with_a_seed_draws_what_that_seed_does(served):
    _, client = served
    draws, options = random.Random(7), {"max_tokens": 8, "ignore_eos": True}
    for _ in range(2):
        assert (
            client.generate("a", **options).token_ids
            == client.generate("a", seed=draws.getrandbits(52), **options).token_ids
        )


def test_a_call_is_queued_whole_or_not_at_all(served):
    server, client = served
    with pytest.raises(InvalidRequestError, match="times n is 17; it must be from 1 to 16"):
        client.generate("a", n=17)
    with grpc.insecure_channel(server.address("grpc")) as channel:
        stub, calls = InferenceServiceStub(channel), []
        for waiting in (0, 8):
            calls.append(stub.Generate.future(pb.GenerateRequest(prompt="a", sampling=ENDLESS)))
            wait_for_requests(server, 8, waiting)
        with pytest.raises(OverloadedError, match="--max-queued-requests"):
            client.generate("a", n=9)
        assert server.status()["requests"] == {"running": 8, "waiting": 8}
    wait_for_requests(server, 0, 0)


def test_a_client_that_stops_reading_loses_its_place(served):
    server, client = served
    small_window = ("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)
    with grpc.insecure_channel(server.address("grpc"), small_window) as channel:
        request = pb.GenerateRequest(prompt="a", sampling={**ENDLESS, "logprobs": 20})
        stream = InferenceServiceStub(channel).GenerateStream(request)
        next(stream)
        before = server.status()["generated_tokens"]
        assert client.generate("a", max_tokens=1).finish_reason
        assert server.status()["generated_tokens"] - before < 8 * 30_000
        wait_for_requests(server, 0, 0)
        with pytest.raises(grpc.RpcError, match="--send-timeout"):
            list(stream)


def test_a_prompt_that_cannot_fit_is_refused_without_being_tokenised(served):
    with pytest.raises(InvalidRequestError, match=r"30,000,000 characters, over 6,000,000 tokens \(context_length"):
        served[1].generate("abc" * 10_000_000)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--chat-template", "{% if %}"], "--chat-template has an error on line 1"),
        (["--chat-template", "missing.jinja"], "missing.jinja: No such file"),
        (["--enable-prompt-adapter"], "use --enable-lora"),
        (["--api-key", ""], "--api-key must be"),
    ],
)
def test_a_bad_flag_is_one_line(deployment, tiny, flags, cause):
    with socket.socket() as no_shard:
        no_shard.bind(("127.0.0.1", 0))
        server = deployment.scheduler(tiny, [f"127.0.0.1:{no_shard.getsockname()[1]}"], *flags)
        assert server.wait() == 1
    (line,) = server.complaints()
    assert cause in line["event"]
