"""A NaN in one embedding row fails the requests that have that token, and no others."""

import shutil

import grpc
import httpx
import pytest

from phalanx import LLM, SamplingParams
from phalanx.bench.deployment import Deployment
from phalanx.bench.faults.streams import Streams, undisturbed
from phalanx.errors import NotFiniteError
from tests.shard.runner.not_finite import damage

BAD, BAD_TEXT = 93, "~"
SOUND = {"max_tokens": 20, "ignore_eos": True, "seed": 1, "logit_bias": {BAD: -100}}
CHAT = [{"role": "user", "content": f"a{BAD_TEXT}b"}]
MESSAGE = "logits for this request are NaN or infinite"


@pytest.fixture(scope="module")
def damaged(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("damaged") / "model")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    damage(folder, BAD)
    return folder


@pytest.fixture(scope="module")
def server(damaged):
    with Deployment() as deployment:
        server = deployment.serve(damaged, "--device", "cpu", "--served-model-name", "tiny")
        server.wait_serving()
        yield server
        assert server.status()["epoch"] == 1


def counted(server):
    lines = httpx.get(f"http://{server.address('http')}/metrics").text.splitlines()
    return sum(
        float(line.split()[-1]) for line in lines if line.startswith("phalanx_requests_total") and "not_finite" in line
    )


def test_it_fails_alone_and_leaves_nothing_in_the_prefix_cache(server):
    judge = undisturbed(server, beside := [([1] * 20, SOUND)])
    prefix, before = list(range(40)), counted(server)
    with server.client() as client:
        expected = client.generate(prefix, cache_salt="apart", **SOUND).token_ids
        with Streams(server, beside, repeat=True) as streams:
            streams.wait_for_tokens(2)
            for settings in ({}, {"n": 3}, {"prompt_logprobs": 1}, {"regex": "[a-c]+"}):
                with pytest.raises(NotFiniteError, match=MESSAGE):
                    client.generate([*prefix, BAD, *prefix], max_tokens=4, **settings)
            counts = judge(streams.finish())
        after = client.generate(prefix, **SOUND)
    assert (counts["failed"], counts["changed"]) == (0, 0)
    assert (after.token_ids, after.usage.cached_tokens) == (expected, 0)
    assert counted(server) - before == 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("completions", {"prompt": BAD_TEXT}),
        ("chat/completions", {"messages": CHAT}),
        ("responses", {"input": CHAT}),
        ("messages", {"messages": CHAT, "max_tokens": 4}),
    ],
)
def test_over_http(server, path, body, stream):
    reply = httpx.post(f"http://{server.address('http')}/v1/{path}", json={"model": "tiny", "stream": stream, **body})
    assert MESSAGE in reply.text and (stream or reply.status_code == 500)


def test_over_vllms_grpc(server):
    pb = pytest.importorskip("smg_grpc_proto.generated.vllm_engine_pb2")
    stubs = pytest.importorskip("smg_grpc_proto.generated.vllm_engine_pb2_grpc")
    with grpc.insecure_channel(server.address("grpc")) as channel, pytest.raises(grpc.RpcError, match=MESSAGE):
        list(stubs.VllmEngineStub(channel).Generate(pb.GenerateRequest(tokenized={"input_ids": [BAD]})))


@pytest.mark.slow
def test_through_llm_on_two_shards(damaged):
    with LLM(damaged, device="cpu", tensor_parallel_size=2) as llm:
        with pytest.raises(NotFiniteError, match=MESSAGE):
            llm.generate(BAD_TEXT)
        assert llm.generate("a", SamplingParams(**SOUND))[0].outputs[0].finish_reason == "length"
