"""More connections and calls than a server has room for, under `ulimit -n 1024`."""

import asyncio
import contextlib
import json
import resource
import socket
import sys
import threading

import grpc
import psutil
import pytest

from phalanx.bench.deployment import Deployment, Server, wait_for
from phalanx.client import AsyncClient
from phalanx.errors import OverloadedError
from phalanx.net.addresses import split_address
from phalanx.protos import inference_pb2 as pb
from phalanx.protos.inference_pb2_grpc import InferenceServiceStub
from tests.commands import UP, channel_to_shard, grpc_health, liveness, paused, phalanx, shard_address
from tests.scheduler.api.http.calls import COMPLETIONS, ask, begin, connect, refusal, response_on, wait_for_requests

KEY, FILES, CROWD, QUEUE = "from-vllm", 1024, 1068, 1000
METADATA = [("authorization", f"Bearer {KEY}")]
ENDLESS = {"prompt": "a", "max_tokens": None, "ignore_eos": True}
LIMITED = ["prlimit", f"--nofile={FILES}:{FILES}"]
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes.fromhex("000000040000000000 000000040100000000")


@pytest.fixture(scope="module")
def server(tiny):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    flags = f"--device cpu --threads 1 --health-port 0 --max-num-seqs 4 --max-queued-requests {QUEUE}"
    patient = "--heartbeat-timeout 200 --step-timeout 200 --sse-keep-alive 0.2 --send-timeout 20"
    command = [*LIMITED, sys.executable, "-P", "-m", "phalanx", "serve", str(tiny), *flags.split(), *patient.split()]
    with Deployment({"VLLM_API_KEY": KEY}) as deployment:
        server = Server(command, deployment.environment | {"PHALANX_LOG_LEVEL": "info"}, deployment.folder / "log")
        server.wait_serving()
        yield server
    server.popen.wait()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@contextlib.contextmanager
def crowd(address, *greetings):
    with contextlib.ExitStack() as stack:
        for index in range(CROWD):
            connection = stack.enter_context(socket.create_connection(split_address(address), timeout=60))
            with contextlib.suppress(ConnectionError):
                connection.sendall(greetings[index % len(greetings)])
        yield


def answers(address, connect=grpc.insecure_channel):
    with contextlib.suppress(grpc.RpcError):
        return grpc_health(address, "liveness", connect)


def counted(server, api):
    with contextlib.closing(begin(server, "/metrics")) as connection:
        lines = connection.getresponse().read().decode().splitlines()
    mine = [line for line in lines if line.startswith("phalanx_requests_total") and f'api="{api}"' in line]
    return {line.split('outcome="')[1].split('"')[0]: float(line.split()[-1]) for line in mine}


def test_the_key_of_vllm_guards_the_server_and_is_what_commands_send(server, monkeypatch):
    assert refusal(server, "/v1/models", headers={}).startswith("401")
    with grpc.insecure_channel(server.address("grpc")) as channel, pytest.raises(grpc.RpcError, match="key is missing"):
        InferenceServiceStub(channel).GetModelInfo(pb.GetModelInfoRequest())
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    assert phalanx("status", "--url", server.address("http")).returncode == 0


def test_idle_connections_leave_room_for_health_clients_and_a_recovery(server):
    unfinished = f"POST {COMPLETIONS} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {KEY}\r\ncontent-length: 9\r\n\r\n"
    greetings = b"", b"GET /li", b"GET /v1/models HTTP/1.1\r\nhost: x\r\n\r\n", unfinished.encode()
    process, epoch = psutil.Process(server.pid), server.status()["epoch"]
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(server.client())
        streams = [client.stream("a", ignore_eos=True)]
        streams.append(stack.enter_context(contextlib.closing(begin(server, COMPLETIONS, ENDLESS | {"stream": True}))))
        next(streams[0])
        events = streams[1].getresponse()
        with paused(server):
            stack.enter_context(crowd(server.address("http"), *greetings))
            stack.enter_context(crowd(server.address("health"), *greetings))
            stack.enter_context(crowd(server.address("grpc"), HTTP2_GREETING))
            wait_for(lambda: answers(server.address("grpc")), "room on the gRPC port", 8, every_s=0.2)
            assert liveness(server) == UP
            assert phalanx("health", "--address", f"http://{server.address('health')}").returncode == 0
            assert FILES / 2 < process.num_fds() < FILES - 64
        psutil.Process(server.worker(0)).parent().kill()
        server.wait_serving(epoch + 1)
        assert ask(server, COMPLETIONS, {"prompt": "a"})[0] == 200
        assert server.status()["requests"] == {"running": 2, "waiting": 0}
        assert events.read1() and next(streams[0])
    wait_for_requests(server, 0, 0)
    assert len(server.log(event="Closing an idle HTTP connection to make room")) == 20
    assert len(server.log(level="error")) == 1


def test_requests_cannot_fill_the_http_port(server):
    limit, body = server.logged(event="Starting")["max_connections"], json.dumps(ENDLESS).encode()
    with contextlib.ExitStack() as stack, paused(server):
        senders = []
        for _ in range(limit):
            senders.append(stack.enter_context(connect(server, len(body))))
            senders[-1].sendall(body)
        server.wait_status(lambda status: sum(status["requests"].values()) == limit - 48, "a full port", 60)
        assert "connections have a request open" in refusal(server, COMPLETIONS, ENDLESS)
        assert response_on(senders[-1]).status == 429
        assert liveness(server) == UP
    wait_for_requests(server, 0, 0)


def test_a_shard_has_room_for_its_scheduler(server, deployment):
    address = shard_address(shard := deployment.shard(prefix=LIMITED))
    # Each has begun a TLS handshake, and never finishes it.
    with crowd(address, b"\x16\x03"):
        shard.logged(event="Closing idle gRPC connections to make room")
        wait_for(lambda: answers(address, channel_to_shard), "room on the port", 8, every_s=0.2)
        assert FILES / 2 < psutil.Process(shard.pid).num_fds() < FILES - 64


@pytest.mark.slow
def test_four_thousand_calls_at_once_are_served_or_refused_and_all_counted(server):
    async def call_all():
        async with AsyncClient(server.address("grpc"), api_key=KEY, failover_s=0) as client:
            await client.model_info()
            # So that they pile up in front of Python, however slow this client is.
            (process := psutil.Process(server.pid)).suspend()
            asyncio.get_running_loop().call_later(1, process.resume)
            calls = [client.generate("a", max_tokens=1) for _ in range(4000)]
            return await asyncio.gather(*calls, return_exceptions=True)

    before, ends = counted(server, "grpc"), asyncio.run(call_all())
    errors = [end for end in ends if isinstance(end, BaseException)]
    assert [error for error in errors if not isinstance(error, OverloadedError)] == []
    assert len(errors) <= 4000 - QUEUE
    after = counted(server, "grpc")
    assert [after[name] - before[name] for name in ("ok", "overloaded")] == [4000 - len(errors), len(errors)]


def test_only_a_few_grpc_requests_may_be_slow_to_arrive(server):
    go, message = threading.Event(), pb.GenerateRequest(prompt="a", sampling={"max_tokens": 1})

    def late():
        go.wait(60)
        yield message.SerializeToString()

    with grpc.insecure_channel(server.address("grpc")) as channel:
        generate = channel.stream_unary("/phalanx.v1.InferenceService/Generate")
        calls = [generate.future(late(), metadata=METADATA) for _ in range(20)]
        probe = channel.stream_unary("/grpc.health.v1.Health/Check").future(late())
        wait_for(lambda: sum(call.done() for call in calls) == 4, "the refusals", 15)
        assert InferenceServiceStub(channel).Generate(message, metadata=METADATA).finish_reason
        assert probe.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        go.set()
        assert sorted(call.code().name for call in calls) == 16 * ["OK"] + 4 * ["RESOURCE_EXHAUSTED"]


@pytest.mark.slow
def test_a_large_body_that_stalls_is_given_up(server):
    with connect(server, 32 << 20) as sender:
        sender.sendall(bytes(31 << 20))
        assert response_on(sender).status == 408


def test_a_paused_stream_has_comments_before_and_after_its_first_token(server):
    def skip_to(start):
        return next(line for line in stream if line.startswith(start))

    with contextlib.ExitStack() as stack:
        with paused(server):
            connection = stack.enter_context(contextlib.closing(begin(server, COMPLETIONS, ENDLESS | {"stream": True})))
            stream = connection.getresponse()
            assert [stream.readline() for _ in range(4)] == 2 * [b": keep-alive\n", b"\n"]
        assert json.loads(skip_to(b"data:")[5:])["choices"]
        with paused(server):
            assert skip_to(b":") == skip_to(b":") == b": keep-alive\n"
    wait_for_requests(server, 0, 0)
