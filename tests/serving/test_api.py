"""The public API of one server with the real model on two shards."""

import asyncio
import ipaddress
import json
import math
import shutil
import subprocess
import sys
import time
from collections import Counter

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from phalanx.bench.faults.streams import Streams
from phalanx.client import AsyncClient
from phalanx.errors import DeadlineError, InvalidRequestError, OverloadedError
from phalanx.protos import inference_pb2 as pb
from phalanx.protos.inference_pb2_grpc import InferenceServiceStub
from tests.commands import UP, grpc_health, liveness, phalanx, readiness, serving
from tests.models import REAL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."
COUNTING = "one two three four five six"
CONTEXT = 512


@pytest.fixture(scope="module")
def server():
    with serving(REAL, "-tp", 2, "--max-model-len", CONTEXT) as server:
        yield server
        assert server.status()["epoch"] == 1
        assert server.complaints() == []


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="module")
def stub(server):
    with grpc.insecure_channel(server.address("grpc")) as channel:
        yield InferenceServiceStub(channel)


def wait_until_idle(server):
    def idle(status):
        return status["requests"] == {"running": 0, "waiting": 0} and status["kv_blocks"]["used"] == 0

    return server.wait_status(idle, "every counter returning to zero", timeout_s=30)


def test_chat_ends_at_the_end_token(client):
    response = client.generate(QUESTION, temperature=0, request_id="mine")
    assert (response.text, response.finish_reason, response.request_id) == (ANSWER, "stop", "mine")
    assert response.token_ids[-1] in client.model_info().eos_token_ids
    assert response.usage.prompt_tokens == len(client.tokenize(QUESTION))
    assert response.usage.completion_tokens == len(response.token_ids)


def test_stream_holds_only_what_is_new(client):
    whole = client.generate(COUNTING, max_tokens=12, seed=3)
    parts = list(client.stream(client.tokenize(COUNTING), max_tokens=12, seed=3))
    assert len(parts) > 1
    assert "".join(part.text for part in parts) == whole.text
    assert [token for part in parts for token in part.token_ids] == whole.token_ids
    assert [part.finish_reason for part in parts] == [""] * (len(parts) - 1) + ["length"]


def test_async_client(server):
    async def talk():
        async with AsyncClient(server.address("grpc")) as client:
            await client.wait_until_ready(10)
            assert (await client.model_info()).tensor_parallel_size == 2
            assert (await client.generate(await client.tokenize(QUESTION), temperature=0)).text == ANSWER
            assert "".join([part.text async for part in client.stream(QUESTION, temperature=0)]) == ANSWER
            with pytest.raises(InvalidRequestError, match="empty"):
                await client.generate("")

    asyncio.run(talk())


def test_seeds(client):
    def tokens(**seed):
        return tuple(client.generate("A word:", max_tokens=8, temperature=1.5, ignore_eos=True, **seed).token_ids)

    seeded = [tokens(seed=seed) for seed in (0, 1, -1, 2**63 - 1)]
    assert tokens(seed=0) == seeded[0]
    assert len({*seeded, tokens(), tokens()}) == 6


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 1e-4}, {"temperature": 1e-40}, {"top_p": 1e-4}, {"top_p": 1e-40}, {"top_k": 1}, {"min_p": 1}],
)
def test_extreme_sampling_is_greedy(client, sampling):
    assert client.generate(QUESTION, **sampling).text == ANSWER


def test_sampled_frequencies_follow_the_reported_probabilities(server, client):
    top = client.generate("I like", max_tokens=1, logprobs=3, temperature=0).logprobs[0]
    assert top.logprob == top.top_logprobs[0]
    draws = 200
    with Streams(server, [("I like", {"max_tokens": 1, "top_k": 3, "seed": seed}) for seed in range(draws)]) as streams:
        counts = Counter(stream.token_ids[0] for stream in streams.finish())
    assert set(counts) == set(top.top_token_ids)
    for token_id, logprob in zip(top.top_token_ids, top.top_logprobs, strict=True):
        share = math.exp(logprob) / sum(map(math.exp, top.top_logprobs))
        assert abs(counts[token_id] - draws * share) < 4 * math.sqrt(draws * share * (1 - share))


@pytest.mark.parametrize(
    ("stop", "text"),
    [(" of France is", "The capital"), ("Fra", "The capital of "), ("Paris, Texas", ANSWER), (".!", ANSWER)],
)
def test_no_part_of_a_stop_string_is_sent(client, stop, text):
    parts = list(client.stream(QUESTION, temperature=0, stop=stop))
    assert "".join(part.text for part in parts) == client.generate(QUESTION, temperature=0, stop=stop).text == text
    assert parts[-1].finish_reason == "stop"


def test_stop_token(client):
    (france,) = client.tokenize(" France")
    response = client.generate(QUESTION, temperature=0, stop_token_ids=[france])
    assert (response.text, response.token_ids[-1], response.finish_reason) == ("The capital of", france, "stop")


def test_the_context_boundary(client):
    response = client.generate([100] * (CONTEXT - 1), max_tokens=50, ignore_eos=True)
    assert (len(response.token_ids), response.finish_reason) == (1, "length")
    for length in (CONTEXT, CONTEXT + 1):
        with pytest.raises(InvalidRequestError, match=f"length is {CONTEXT} tokens, .* has {length} tokens"):
            client.generate([100] * length)


def sampled(**sampling):
    return {"prompt": "Hi", "sampling": sampling}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "prompt is empty"),
        ({"prompt": "Hi", "token_ids": [1]}, "prompt and token_ids"),
        ({"token_ids": [5, -1]}, "token id in the prompt is -1"),
        ({"token_ids": [49152]}, "is 49152; it must be from 0 to 49151"),
        ({"messages": [{"role": "user", "content": "word " * 600}]}, "maximum context length is 512 tokens"),
        ({"messages": [{"content": "Hi"}]}, "messages[0] has the role ''"),
        ({"prompt": "Hi", "request_id": "x" * 129}, "request_id"),
        *[(sampled(temperature=bad), "temperature") for bad in (math.nan, math.inf, -1)],
        *[(sampled(top_p=bad), "top_p") for bad in (math.nan, 0, 1.5)],
        *[(sampled(**{name: math.nan}), name) for name in ("min_p", "presence_penalty", "frequency_penalty")],
        (sampled(repetition_penalty=0), "repetition_penalty"),
        (sampled(top_k=-2), "top_k"),
        (sampled(max_tokens=0), "max_tokens is 0"),
        (sampled(logprobs=21), "logprobs"),
        (sampled(stop=[""]), "stop string"),
        (sampled(stop_token_ids=[49152]), "stop_token_ids"),
    ],
)
def test_a_bad_request_names_its_cause(stub, fields, cause):
    for call in (stub.Generate, lambda request: list(stub.GenerateStream(request))):
        with pytest.raises(grpc.RpcError) as caught:
            call(pb.GenerateRequest(**fields))
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert cause in caught.value.details()


@pytest.mark.parametrize("sampling", [{"seed": 2**64}, {"temprature": 1}, {"top_k": "many"}])
def test_the_client_names_what_it_cannot_send(client, sampling):
    with pytest.raises(InvalidRequestError, match=next(iter(sampling))):
        client.generate("Hi", **sampling)


def test_huge_prompts_leave_other_streams_alone(server, client):
    call = (COUNTING, {"max_tokens": 60, "temperature": 0, "ignore_eos": True})
    expected = client.generate(call[0], **call[1]).token_ids
    with Streams(server, [call] + [("lorem ipsum " * 200_000, {})] * 3) as streams:
        assert readiness(server) == UP
        ordinary, *huge = streams.finish()
    assert ordinary.token_ids == expected
    assert all(isinstance(stream.error, InvalidRequestError) for stream in huge)
    with pytest.raises(OverloadedError):
        client.generate("x" * (33 << 20))


def test_cancelling_frees_blocks_at_once(server, client):
    stream = client.stream(COUNTING, ignore_eos=True)
    next(stream)
    before = server.status()
    assert before["kv_blocks"]["used"] > 0
    stream.close()
    assert wait_until_idle(server)["generated_tokens"] - before["generated_tokens"] < CONTEXT // 4


def test_a_passed_deadline_frees_blocks(server, client):
    before = server.status()["generated_tokens"]
    with pytest.raises(DeadlineError):
        client.generate(COUNTING, ignore_eos=True, timeout_s=0.2)
    assert wait_until_idle(server)["generated_tokens"] - before < CONTEXT // 2


def test_a_hundred_requests_cancelled_before_their_first_byte(server, stub, client):
    requests = [pb.GenerateRequest(token_ids=[n + 100] * 400, sampling={"ignore_eos": True}) for n in range(100)]
    calls = [stub.GenerateStream(r) for r in requests[::2]] + [stub.Generate.future(r) for r in requests[1::2]]
    server.wait_status(lambda status: sum(status["requests"].values()) == 100, "a full queue")
    for call in calls:
        call.cancel()
    wait_until_idle(server)
    assert client.generate(QUESTION, temperature=0).text == ANSWER


def test_health_and_reflection_on_both_services(server):
    assert readiness(server) == liveness(server) == UP
    shard = server.status()["shards"][0]["address"]
    for address, name in (
        (server.address("grpc"), "phalanx.v1.InferenceService"),
        (shard, "phalanx.shard.v1.ShardService"),
    ):
        assert grpc_health(address, name) == "SERVING"
        with grpc.insecure_channel(address) as channel:
            update = next(health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=10))
            assert update.status == health_pb2.HealthCheckResponse.SERVING
            reflection = ProtoReflectionDescriptorDatabase(channel)
            assert {name, "grpc.health.v1.Health"} <= set(reflection.get_services())
            assert reflection.FindFileContainingSymbol(name).service[0].name == name.rpartition(".")[2]


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_streams_an_answer(server):
    request = json.dumps({"messages": QUESTION, "sampling": {"temperature": 0}})
    method = "phalanx.v1.InferenceService/GenerateStream"
    output = subprocess.check_output(
        ["grpcurl", "-plaintext", "-d", request, server.address("grpc"), method], text=True
    )
    parts = json.loads("[" + output.replace("}\n{", "},{") + "]")
    assert "".join(part.get("text", "") for part in parts) == ANSWER


def test_nothing_listens_beyond_loopback_and_only_workers_load_torch(server):
    scheduler = psutil.Process(server.pid)
    processes = [scheduler, *scheduler.children(recursive=True)]
    listening = [c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert len(listening) == 4
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)
    with_torch = {p.pid for p in processes if any("libtorch" in mapping.path for mapping in p.memory_maps())}
    assert with_torch == {server.worker(0), server.worker(1)}


def test_the_client_imports_without_torch():
    code = "import sys, phalanx.client; sys.exit(bool({'torch', 'transformers', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-P", "-c", code]).returncode == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_generate_command(server, encoding):
    flags = "--address", server.address("grpc"), "--chat", "--temperature", 0
    result = phalanx("generate", "-", *flags, input=QUESTION[0]["content"].encode(encoding), text=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, f"{ANSWER}\n".encode(), b"")


def test_status_command(server):
    result = phalanx("status", "--url", server.address("http"))
    assert result.returncode == 0
    assert "serving, epoch 1" in result.stdout
    assert str(server.worker(1)) in result.stdout
    assert "give the HTTP port" in phalanx("status", "--url", server.address("grpc")).stderr


@pytest.mark.parametrize(
    ("benchmark", "flags"), [("latency", ["--num-iters", 2]), ("throughput", ["--num-prompts", 6])]
)
def test_speed_benchmarks(server, tmp_path, benchmark, flags):
    sizes = "--batch-size", 3, "--input-len", 9, "--output-len", 5
    started = time.monotonic()
    result = phalanx(
        "bench", benchmark, "--address", server.address("grpc"), *sizes, *flags, "--output-json", tmp_path / "r"
    )
    assert result.returncode == 0, result.stderr
    assert "inter token latency" in result.stdout
    saved = json.loads((tmp_path / "r").read_text())
    results = saved["results"]
    assert (saved["format_version"], results["requests"], results["output_tokens"]) == (1, 6, 30)
    assert results["time_to_first_token_s"]["p50"] < results["request_latency_s"]["p50"] < time.monotonic() - started


@pytest.mark.parametrize(
    ("api", "flags"),
    [("http", ["--max-concurrency", 2]), ("http", ["--request-rate", 20, "--chat"]), ("grpc", ["--request-rate", 20])],
)
def test_bench_serve(server, tmp_path, api, flags):
    target = {"http": "--base-url", "grpc": "--address"}[api], server.address(api)
    sizes = "--num-prompts", 4, "--input-len", 9, "--output-len", 5
    result = phalanx("bench", "serve", *target, *sizes, *flags, "--api-key", "hush", "--output-json", tmp_path / "r")
    assert result.returncode == 0, result.stderr
    assert "time to first token" in result.stdout
    assert "hush" not in (tmp_path / "r").read_text()
    results = json.loads((tmp_path / "r").read_text())["results"]
    assert (results["requests"], results["failed"], results["output_tokens"]) == (4, 0, 20)
    assert (results["prompt_tokens"] == 36) == ("--chat" not in flags)
    assert 0 < results["time_to_first_token_s"]["p99"] < results["request_latency_s"]["p99"]


def test_bench_serve_says_why_a_server_refuses(server):
    result = phalanx("bench", "serve", "--base-url", server.address("http"), "--input-len", CONTEXT)
    assert (result.returncode, result.stdout) == (1, "")
    assert "HTTP 400" in result.stderr
    assert "maximum context length is 512 tokens" in result.stderr
