"""vLLM's gRPC service through its own stubs, grpcurl and the SMG gateway, on one server with a random model."""

import contextlib
import hashlib
import importlib.util
import io
import ipaddress
import json
import os
import shutil
import socket
import subprocess
import sys
import zipfile

import grpc
import jsonschema_rs
import openai
import psutil
import pytest
from google.protobuf import json_format
from transformers import AutoTokenizer

from phalanx.bench.deployment import Deployment, Process, reserve_port, wait_for
from tests.commands import grpc_health

pb = pytest.importorskip("smg_grpc_proto.generated.vllm_engine_pb2")
stubs = pytest.importorskip("smg_grpc_proto.generated.vllm_engine_pb2_grpc")
common = pytest.importorskip("smg_grpc_proto.generated.common_pb2")

SERVICE = "vllm.grpc.engine.VllmEngine"
END, VOCABULARY, CONTEXT, SLOTS = 256, 257, 8000, 4
PROMPT = [(7 * i) % 256 for i in range(40)]
ENDLESS = {"ignore_eos": True, "max_tokens": None}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}reply:"
CHAT = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"enum": ["é", "b"]}, "age": {"type": "integer", "minimum": 0, "maximum": 20_000_000_000}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def server(faulty, tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("vllm") / "model")
    (folder / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 2}')
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    flags = "--device", "cpu", "--max-model-len", CONTEXT, "--max-num-seqs", SLOTS, "--served-model-name", "tiny"
    server = faulty.serve(folder, *flags, "-tp", 2)
    server.wait_serving()
    return server


@pytest.fixture(scope="module")
def stub(server):
    with grpc.insecure_channel(server.address("grpc")) as channel:
        yield stubs.VllmEngineStub(channel)


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


def request(prompt=PROMPT, stream=False, fields=None, **sampling):
    given = {"text": prompt} if isinstance(prompt, str) else {"tokenized": {"input_ids": prompt}}
    return pb.GenerateRequest(**given, **fields or {}, stream=stream, sampling_params={"max_tokens": 8} | sampling)


def complete(stub, *arguments, **options):
    (response,) = stub.Generate(request(*arguments, **options))
    return response.complete


def parts(responses, kind, index=0):
    return [getattr(r, kind) for r in responses if r.HasField(kind) and getattr(r, kind).index == index]


def streamed_ids(responses, index=0):
    return [token_id for chunk in parts(responses, "chunk", index) for token_id in chunk.token_ids]


def load(stub):
    (only,) = stub.GetLoads(pb.GetLoadsRequest()).loads
    return only


def test_it_describes_the_model_and_the_server(server, stub):
    assert grpc_health(server.address("grpc"), SERVICE) == "SERVING"
    assert stub.HealthCheck(pb.HealthCheckRequest()).healthy
    model, info = stub.GetModelInfo(pb.GetModelInfoRequest()), stub.GetServerInfo(pb.GetServerInfoRequest())
    assert (model.served_model_name, model.architectures, model.is_generation) == ("tiny", ["LlamaForCausalLM"], True)
    assert (model.max_context_length, model.vocab_size, model.eos_token_ids) == (CONTEXT, VOCABULARY, [END])
    assert json.loads(model.default_sampling_params_json) == {"top_k": 1}
    assert (info.max_num_seqs, info.block_size, info.model_dtype) == (SLOTS, 16, "torch.bfloat16")


def test_the_tokenizer_can_be_rebuilt_from_its_archive(stub, client, tmp_path):
    chunks = list(stub.GetTokenizer(common.GetTokenizerRequest()))
    archive = b"".join(chunk.data for chunk in chunks)
    assert chunks[-1].sha256 == hashlib.sha256(archive).hexdigest()
    zipfile.ZipFile(io.BytesIO(archive)).extractall(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(CHAT)["input_ids"] == list(client.tokenize(CHAT))
    assert {"config.json", "generation_config.json"} < set(os.listdir(tmp_path))


@pytest.mark.parametrize(
    "sampling",
    [
        {"seed": 0},
        {"seed": -1, "temperature": 0.5, "top_p": 0.75, "top_k": 20, "min_p": 2**-6},
        {"seed": 1, "presence_penalty": 1, "frequency_penalty": -2, "repetition_penalty": 1.5},
        {"seed": 1, "logit_bias": {END: 100}, "min_tokens": 3},
        {"seed": 1, "logit_bias": {END: 100}, "ignore_eos": True},
        {"temperature": 0, "truncate_prompt_tokens": 3},
    ],
)
@pytest.mark.parametrize("prompt", [PROMPT, "héllo"])
def test_it_samples_as_our_own_service_does(stub, client, prompt, sampling):
    theirs, ours = complete(stub, prompt, **sampling), client.generate(prompt, max_tokens=8, **sampling)
    assert (theirs.output_ids, theirs.finish_reason) == (list(ours.token_ids), ours.finish_reason)
    assert (theirs.prompt_tokens, theirs.completion_tokens) == (ours.usage.prompt_tokens, len(ours.token_ids))


def test_zeros_are_defaults_and_extremes_are_greedy(stub):
    drawn, greedy = complete(stub, seed=5).output_ids, complete(stub, temperature=0).output_ids
    assert drawn != greedy
    neutral = {"temperature": 1, "top_p": 1, "top_k": 2**32 - 1, "repetition_penalty": 1, "n": 1, "json_object": False}
    harmless = {"spaces_between_special_tokens": True, "grammar_from_first_token": True}
    empty = {"data_parallel_rank": 0, "mm_inputs": {}, "kv_transfer_params_json": ""}
    assert complete(stub, seed=5, fields=empty, **neutral, **harmless).output_ids == drawn
    for name in ("temperature", "top_p"):
        for value in (1e-4, 1e-40):
            assert complete(stub, **{name: value}).output_ids == greedy
    assert complete(stub, seed=5).cached_tokens == 32
    assert max(complete(stub, temperature=1000, max_tokens=40, ignore_eos=True).output_ids) < VOCABULARY


def test_a_stream_adds_up_to_the_whole_answer_with_logprobs(stub, client):
    sampling = {"n": 3, "seed": 2, "logprobs": 2, "prompt_logprobs": 1}
    whole, stream = (list(stub.Generate(request(stream=stream, **sampling))) for stream in (False, True))
    first = client.generate(PROMPT, max_tokens=8, **sampling)
    assert len(whole) == 3
    for index, ours in enumerate([first, *first.others]):
        answer, chunks, (last,) = whole[index].complete, parts(stream, "chunk", index), parts(stream, "complete", index)
        assert streamed_ids(stream, index) == answer.output_ids == answer.output_logprobs.token_ids == ours.token_ids
        assert sum(chunk.completion_tokens for chunk in chunks) == answer.completion_tokens
        assert (last.output_ids, last.finish_reason) == (chunks[-1].token_ids, answer.finish_reason)
        outputs, inputs = answer.output_logprobs, answer.input_logprobs
        assert outputs.token_logprobs == [entry.logprob for entry in ours.logprobs]
        assert [(t.token_ids, t.values) for t in outputs.top_logprobs] == [
            (entry.top_token_ids, entry.top_logprobs) for entry in ours.logprobs
        ]
        assert [value for chunk in chunks for value in chunk.output_logprobs.token_logprobs] == outputs.token_logprobs
        assert chunks[0].input_logprobs == inputs
        assert not any(chunk.HasField("input_logprobs") for chunk in chunks[1:])
        assert inputs.token_ids == PROMPT
        assert not inputs.token_logprobs[0].HasField("value")
        assert [entry.value for entry in inputs.token_logprobs[1:]] == [entry.logprob for entry in ours.prompt_logprobs]
        assert [top.token_ids for top in inputs.top_logprobs] == [[], *(e.top_token_ids for e in ours.prompt_logprobs)]
    bare = complete(stub, [5], logprobs=0, prompt_logprobs=0, max_tokens=1)
    assert len(bare.output_logprobs.token_logprobs) == len(bare.input_logprobs.token_logprobs) == 1
    assert not bare.output_logprobs.top_logprobs


def test_it_says_which_stop_matched(stub, client):
    by_string = complete(stub, regex="abcdefg", stop=["x", "cde"])
    assert (by_string.matched_stop_str, by_string.finish_reason) == ("cde", "stop")
    assert client.detokenize(by_string.output_ids).text == "abcde"
    by_token = complete(stub, logit_bias={0: 100}, stop_token_ids=[0])
    assert (by_token.WhichOneof("matched_stop"), by_token.output_ids) == ("matched_token_id", [0])
    assert complete(stub, logit_bias={END: 100}).WhichOneof("matched_stop") is None
    special = {"logit_bias": {END: 100}, "ignore_eos": True, "stop": ["<end>"]}
    assert complete(stub, **special).finish_reason == "stop"
    assert complete(stub, **special, skip_special_tokens=True).finish_reason == "length"


@pytest.mark.parametrize(
    ("constraint", "holds"),
    [
        ({"json_schema": json.dumps(SCHEMA)}, lambda text: jsonschema_rs.is_valid(SCHEMA, json.loads(text))),
        ({"json_object": True, "logit_bias": {ord("}") - ord("!"): 100}}, lambda text: json.loads(text) == {}),
        ({"regex": "[0-9]{3}"}, lambda text: len(text) == 3 and text.isdigit()),
        ({"grammar": 'root ::= "yes" | "no"'}, lambda text: text in ("yes", "no")),
        ({"choice": {"choices": ["red", "green"]}}, lambda text: text in ("red", "green")),
    ],
)
def test_constraints_are_enforced(stub, client, constraint, holds):
    *token_ids, last = complete(stub, seed=0, max_tokens=200, **constraint).output_ids
    assert last == END
    assert holds(client.detokenize(token_ids).text)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "no tokens"),
        ({"prompt": [1] * CONTEXT}, "8,000 tokens"),
        ({"prompt": "x" * (CONTEXT + 1)}, "8,001 tokens"),
        ({"prompt": "x" * 3_000_000}, "3,000,000 characters"),
        ({"prompt": [VOCABULARY]}, "the prompt"),
        ({"prompt": [2**32 - 1]}, "the prompt"),
        ({"stop_token_ids": [VOCABULARY]}, "stop_token_ids"),
        ({"logit_bias": {-1: 1}}, "logit_bias"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 2**32 - 1}, "n is"),
        ({"temperature": float("nan")}, "temperature"),
        ({"logprobs": -1}, "logprobs"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"json_schema": '{"type": "nope"}'}, "nope"),
        ({"regex": "("}, "regex"),
        ({"structural_tag": "{}"}, "structural_tag"),
        ({"fields": {"mm_inputs": {"mm_hashes": ["a"]}}}, "mm_inputs"),
        ({"fields": {"extra_mm_inputs": [{"mm_hashes": ["a"]}]}}, "extra_mm_inputs"),
        ({"fields": {"media_refs": {"items": [{"url": "data:,"}]}}}, "media_refs"),
        ({"fields": {"kv_transfer_params": {"remote_port": 1}}}, "kv_transfer_params"),
        ({"fields": {"kv_transfer_params_json": '{"do_remote_decode": true}'}}, "kv_transfer_params_json"),
        ({"fields": {"data_parallel_rank": 1}}, "data_parallel_rank"),
    ],
)
def test_a_bad_request_is_refused_by_name(server, stub, options, named):
    epoch = server.status()["epoch"]
    with pytest.raises(grpc.RpcError) as refusal:
        complete(stub, **options)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert named in refusal.value.details()
    assert complete(stub, max_tokens=1).completion_tokens == 1
    assert server.status()["epoch"] == epoch


def test_the_longest_prompt_that_it_advertises_gets_one_token(stub):
    longest = stub.GetModelInfo(pb.GetModelInfoRequest()).max_req_input_len
    answer = complete(stub, [1] * longest, **ENDLESS)
    assert (answer.prompt_tokens, answer.completion_tokens, answer.finish_reason) == (CONTEXT - 1, 1, "length")


@pytest.mark.parametrize(
    ("method", "message", "reason"),
    [
        ("FlushCache", common.FlushCacheRequest, "prefix cache"),
        ("StartProfile", common.StartProfileRequest, "profiler"),
        ("StopProfile", common.StopProfileRequest, "profiler"),
        ("SubscribeKvEvents", common.SubscribeKvEventsRequest, "events"),
    ],
)
def test_the_other_methods_say_why_they_are_missing(stub, method, message, reason):
    with pytest.raises(grpc.RpcError, match=reason) as refusal:
        list(getattr(stub, method)(message()))
    assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize("stream", [False, True])
def test_abort_ends_every_completion_with_that_id_and_no_other(server, stub, stream):
    other = stub.Generate(request(stream=True, **ENDLESS))
    next(other)
    calls = [stub.Generate(request(stream=stream, fields={"request_id": "a"}, n=3, **ENDLESS)) for _ in range(2)]
    busy = wait_for(
        lambda: (now := load(stub)).num_total_reqs == 7 and now.num_running_reqs == SLOTS and now, "a queue"
    )
    # If the first call has started when the second comes, one of its completions gives up its place, with its tokens.
    generated = busy.num_waiting_uncached_tokens - 3 * len(PROMPT)
    assert busy.num_waiting_reqs == 3
    assert generated == 0 or (generated > 0 and server.status()["preemptions"])
    assert 0 < busy.token_usage == busy.num_used_tokens / busy.max_total_num_tokens
    stub.Abort(pb.AbortRequest(request_ids=["unknown", "", "a"]))
    assert load(stub).num_total_reqs == 1
    other.cancel()
    for call in calls:
        ends = [(r.complete.index, r.complete.finish_reason) for r in call if r.HasField("complete")]
        assert ends == [(0, "abort"), (1, "abort"), (2, "abort")]
    wait_for(lambda: not load(stub).num_total_reqs, "the cancellation")


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_running_and_queued_requests(server, stub, stream):
    before = server.status()["generated_tokens"]
    call = stub.Generate(request(stream=stream, n=SLOTS + 2, **ENDLESS))
    wait_for(lambda: load(stub).num_running_reqs == SLOTS, "the requests to run")
    call.cancel()
    wait_for(lambda: not (now := load(stub)).num_total_reqs and not now.num_used_tokens, "an idle server")
    assert server.status()["generated_tokens"] - before < CONTEXT


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_finds_it_through_reflection(server, stub):
    def grpcurl(*words, options=()):
        return subprocess.check_output(["grpcurl", "-plaintext", *options, server.address("grpc"), *words], text=True)

    assert SERVICE in grpcurl("list").split()
    body = json.dumps({"text": "Hi", "sampling_params": {"temperature": 0, "max_tokens": 8}})
    answer = json_format.Parse(grpcurl(f"{SERVICE}/Generate", options=("-d", body)), pb.GenerateResponse())
    assert answer.complete.output_ids == complete(stub, "Hi", temperature=0).output_ids


@pytest.mark.parametrize(
    ("package", "warnings"),
    [("import sys; sys.modules['smg_grpc_proto'] = None", 0), ("raise RuntimeError('Old.')", 1)],
)
def test_a_server_starts_without_usable_stubs(tiny, tmp_path, package, warnings):
    (tmp_path / ("smg_grpc_proto.py" if warnings else "sitecustomize.py")).write_text(package)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with Deployment({"PYTHONPATH": path}) as deployment, socket.create_server(("127.0.0.1", 0)) as silent_shard:
        server = deployment.scheduler(tiny, [f"127.0.0.1:{silent_shard.getsockname()[1]}"])
        assert grpc_health(server.address("grpc"), "liveness") == "SERVING"
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            grpc_health(server.address("grpc"), SERVICE)
        assert sum("smg-grpc-proto" in line["event"] for line in server.complaints()) == warnings


def test_a_server_that_is_starting_says_so(tiny):
    with Deployment() as deployment, socket.create_server(("127.0.0.1", 0)) as silent_shard:
        address = deployment.scheduler(tiny, [f"127.0.0.1:{silent_shard.getsockname()[1]}"]).address("grpc")
        assert grpc_health(address, SERVICE) == "NOT_SERVING"
        with grpc.insecure_channel(address) as channel:
            stub = stubs.VllmEngineStub(channel)
            assert stub.HealthCheck(pb.HealthCheckRequest()) == pb.HealthCheckResponse(message="starting")
            assert load(stub).num_total_reqs == 0
            for call in (
                lambda: complete(stub),
                lambda: stub.GetModelInfo(pb.GetModelInfoRequest()),
                lambda: stub.GetServerInfo(pb.GetServerInfoRequest()),
                lambda: next(stub.GetTokenizer(common.GetTokenizerRequest())),
            ):
                with pytest.raises(grpc.RpcError, match="still starting") as refusal:
                    call()
                assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE


@pytest.fixture(scope="module")
def gateway(server, tmp_path_factory):
    if not importlib.util.find_spec("smg"):
        pytest.skip("smg is not installed")
    port, metrics_port = reserve_port(), reserve_port()
    flags = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {metrics_port}".split()
    command = [sys.executable, "-m", "smg", "launch", "--worker-urls", f"grpc://{server.address('grpc')}", *flags]
    process = Process(command, os.environ, tmp_path_factory.mktemp("smg") / "log")
    try:
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as sdk:

            def answers():
                with contextlib.suppress(openai.APIError):
                    return chat(sdk, max_tokens=1)

            process.wait_for(answers, "the gateway answers", timeout_s=60)
            listening = [c for c in psutil.Process(process.pid).net_connections() if c.status == psutil.CONN_LISTEN]
            assert all(ipaddress.ip_address(c.laddr.ip).is_loopback for c in listening)
            yield sdk
    finally:
        process.popen.kill()
        process.popen.wait()


def chat(sdk, regex=None, **options):
    return sdk.chat.completions.create(model="tiny", messages=CHAT, extra_body=regex and {"regex": regex}, **options)


def pieces(stream):
    return (choice.delta.content or "" for chunk in stream for choice in chunk.choices)


def test_the_gateway_chats_as_our_own_service_does(gateway, client):
    options = {"regex": "[a-z]{12}é你😀", "temperature": 0}
    ours, whole = client.generate(CHAT, **options), chat(gateway, logprobs=True, top_logprobs=2, **options)
    stream = list(chat(gateway, stream=True, stream_options={"include_usage": True}, **options))
    assert whole.choices[0].message.content == "".join(pieces(stream)) == ours.text
    for usage in (whole.usage, stream[-1].usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (ours.usage.prompt_tokens, len(ours.token_ids))
    assert {len(entry.top_logprobs) for entry in whole.choices[0].logprobs.content} == {2}


def test_the_gateway_sends_no_part_of_a_stop_string(gateway):
    options = {"regex": "one two three", "stop": ["two"]}
    (choice,) = chat(gateway, **options).choices
    assert (choice.message.content, choice.finish_reason) == ("one ", "stop")
    assert "".join(pieces(chat(gateway, stream=True, **options))) == "one "


def test_the_gateway_gets_json_that_fits_a_schema(gateway):
    response_format = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
    choices = chat(gateway, response_format=response_format, n=2, max_tokens=500).choices
    assert [jsonschema_rs.is_valid(SCHEMA, json.loads(choice.message.content)) for choice in choices] == [True, True]
    response_format["json_schema"]["schema"] = {"type": "nope"}
    with pytest.raises(openai.BadRequestError, match="nope"):
        chat(gateway, response_format=response_format)


def test_a_stream_through_the_gateway_survives_a_recovery(faulty, server, gateway):
    options, epoch = {"regex": "[a-z]{30}", "temperature": 0}, server.status()["epoch"]
    # The first token comes from the prefill, so this strikes in mid-stream.
    faulty.inject("exception", 1, at="decode")
    text = "".join(pieces(chat(gateway, stream=True, **options)))
    assert server.status()["epoch"] == epoch + 1
    assert len(text) == 30
    assert text == chat(gateway, **options).choices[0].message.content
