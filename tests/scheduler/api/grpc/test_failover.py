"""Two schedulers, and a client that loses one."""

import asyncio
import itertools
import socket
from pathlib import Path

import grpc
import pytest

from phalanx.bench.deployment import Deployment, wait_for
from phalanx.client import AsyncClient, Client
from phalanx.errors import DeadlineError, InvalidRequestError, UnavailableError
from phalanx.protos import inference_pb2 as pb
from phalanx.protos.inference_pb2_grpc import InferenceServiceStub
from tests.commands import phalanx
from tests.models import save_tiny_llama

TOOLS = [{"name": "pick", "parameters": {"properties": {"a": {"enum": [1, 22]}}, "additionalProperties": False}}]
LONG = {"max_tokens": 400, "ignore_eos": True}


class Replicas:
    def __init__(self, deployment, model, shards):
        # With runs, a tiny model would end a stream before the test has found its server.
        flags = "--device", "cpu", "--chat-template", "{{ messages }}", "--num-scheduler-steps", 1
        self._start = lambda index, port: deployment.scheduler(model, [shards[index]], "--grpc-port", port, *flags)
        self.servers = [self._start(index, 0) for index in range(2)]
        self.addresses = [server.address("grpc") for server in self.servers]

    def revive(self):
        for index, address in enumerate(self.addresses):
            if self.servers[index].popen.poll() is not None:
                self.servers[index] = self._start(index, address.rpartition(":")[2])
            self.servers[index].wait_serving()

    def kill_the_busy_one(self):
        (busy,) = (server for server in self.servers if server.status()["requests"]["running"])
        busy.popen.kill()
        busy.wait()


@pytest.fixture(scope="module")
def started(shards, tiny):
    with Deployment() as deployment:
        yield Replicas(deployment, tiny, shards.addresses(2))


@pytest.fixture
def replicas(started):
    started.revive()
    return started


def joined(parts, index=0):
    parts = [part for part in parts if part.index == index]
    calls = [call.arguments for part in parts for call in part.tool_calls]
    token_ids = [token_id for part in parts for token_id in part.token_ids]
    return token_ids, "".join(part.text for part in parts), calls, parts[-1].usage.completion_tokens


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 12, "frequency_penalty": 2, "repetition_penalty": 2, "min_tokens": 6, "logit_bias": {256: 6}},
        {"regex": "(é|ab){6}", "stop": ["abab", "ééa"]},
        {"tools": TOOLS, "tool_name": "pick"},
    ],
)
def test_a_completion_resumes_from_any_token(replicas, options):
    first, second = (server.client() for server in replicas.servers)
    with first, second:
        chat = [{"role": "user", "content": "a"}]
        whole = first.generate(chat, seed=2, **options)
        token_ids, text, calls, _ = joined([whole])
        for cut in range(1, len(token_ids), 1 + len(token_ids) // 12):
            rest = joined(second.stream(chat, seed=whole.seed, resume_token_ids=token_ids[:cut], **options))
            assert (rest[0], rest[2], rest[3]) == (token_ids[cut:], calls, len(token_ids))
            assert text.endswith(rest[1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"resume_token_ids": [1], "n": 2}, "n is 2"),
        ({"resume_token_ids": [1, 2], "max_tokens": 2}, "below the limit of 2"),
        ({"resume_token_ids": [999]}, "resume_token_ids is 999"),
        ({"resume_token_ids": [256]}, "end token"),
        ({"resume_token_ids": [64], "stop": "a"}, "stop string"),
        ({"resume_token_ids": [64], "regex": "b"}, "regex"),
    ],
)
def test_what_cannot_have_been_generated_is_refused(replicas, options, cause):
    with replicas.servers[0].client() as client, pytest.raises(InvalidRequestError, match=cause):
        client.generate("a", **options)


def test_calls_take_turns_and_skip_a_server_that_is_not_there(replicas, tmp_path):
    before = [server.status()["generated_tokens"] for server in replicas.servers]
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        dead = f"127.0.0.1:{nobody.getsockname()[1]}"
        with Client([dead, *replicas.addresses]) as client:
            client.wait_until_ready(30)
            for _ in range(6):
                client.generate("a", max_tokens=1)
        assert [s.status()["generated_tokens"] - b for s, b in zip(replicas.servers, before, strict=True)] == [4, 2]
        result = phalanx(
            "generate", "-i", "-", "--address", f"{dead},{replicas.addresses[0]}", "--max-tokens", 1, input="a\nb\nc"
        )
        assert (result.returncode, result.stdout.count("finish_reason")) == (0, 3)
        with Client(dead) as client, pytest.raises(UnavailableError, match=f"No server answers at {dead}"):
            client.generate("a")
        with Client([dead, dead]) as client, pytest.raises(DeadlineError, match="No server answers"):
            client.generate("a", timeout_s=1)


def test_the_service_config_takes_a_plain_client_past_a_dead_server(replicas):
    config = (Path(__file__).parents[4] / "deploy/grpc-service-config.json").read_text()
    with grpc.insecure_channel(f"ipv4:{','.join(replicas.addresses)}", [("grpc.service_config", config)]) as channel:
        generate = InferenceServiceStub(channel).Generate
        call = generate.future(pb.GenerateRequest(prompt="a", sampling={**LONG, "max_tokens": 1000}))
        wait_for(lambda: any(server.status()["requests"]["running"] for server in replicas.servers), "the call")
        replicas.kill_the_busy_one()
        assert len(call.result().token_ids) == 1000


def test_an_unseeded_stream_of_several_outlives_its_scheduler(replicas):
    with Client(replicas.addresses) as client:
        stream = client.stream("a", n=3, prompt_logprobs=0, **LONG)
        parts = list(itertools.islice(stream, 10))
        replicas.kill_the_busy_one()
        parts += stream
        whole = client.generate("a", n=3, seed=parts[0].seed - parts[0].index, **LONG)
    assert [joined(parts, i) for i in range(3)] == [joined([whole, *whole.others], i) for i in range(3)]
    assert len({part.request_id for part in parts}) == 1


def test_so_do_async_calls(replicas):
    async def talk():
        async with AsyncClient(",".join(replicas.addresses)) as client:
            stream = client.stream("a", seed=1, **LONG)
            parts = [await anext(stream)]
            replicas.kill_the_busy_one()
            whole = await asyncio.gather(*(client.generate("a", seed=1, **LONG) for _ in range(2)))
            assert joined(parts + [part async for part in stream]) == joined(whole[:1]) == joined(whole[1:])

    asyncio.run(talk())


def test_a_drawn_seed_survives_being_held_as_a_double(replicas):
    with replicas.servers[0].client() as client:
        first = client.generate("a", max_tokens=1, n=128)
    assert all(int(float(response.seed)) == response.seed for response in (first, *first.others))


def test_another_model_does_not_finish_a_stream(deployment, tiny, tmp_path):
    save_tiny_llama(tmp_path, initializer_range=0.1)
    first, second = (deployment.serve(folder) for folder in (tiny, tmp_path))
    for server in (first, second):
        server.wait_serving()
    with first.client() as client:
        weights_id = client.model_info().weights_id
    with Client([first.address("grpc"), second.address("grpc")], failover_s=0.2) as client:
        stream = client.stream("a", max_tokens=30_000, ignore_eos=True)
        assert next(stream).weights_id == weights_id != ""
        first.popen.kill()
        with pytest.raises(UnavailableError, match=f"needs the weights {weights_id}, and this server has "):
            list(stream)
    assert second.status()["generated_tokens"] == 0
