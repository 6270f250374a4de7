"""Constraints and conversations over each API, on a fine-tune that added a token and no row for it."""

import json
import uuid

import grpc
import pytest
from transformers import AutoTokenizer

from phalanx.errors import InvalidRequestError
from tests.models import save_tiny_llama
from tests.scheduler.api.http.calls import CHAT, CHATS, COMPLETIONS, ask, refusal

TEMPLATE = (
    "{% for m in messages if m.role in ('system', 'user', 'assistant') %}{{ m.role }}:{{ m.content }};{% endfor %}"
)
TOOLS = [{"type": "function", "function": {"name": "ping"}}]
SPELT = "<end> [PAD]"


@pytest.fixture(scope="module")
def server(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("padded")
    save_tiny_llama(folder, vocab_size=257)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(folder)
    with shards.serving(folder, 1, "--chat-template", TEMPLATE, "--tool-call-parser", "hermes") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


def test_a_choice_that_spells_added_tokens_over_http_and_grpc(server, client):
    assert client.generate("a", choice=[SPELT]).text == SPELT
    assert ask(server, COMPLETIONS, {"prompt": "a", "guided_choice": [SPELT]})[1]["choices"][0]["text"] == SPELT


def test_a_generated_schema_over_vllms_service(server, client):
    pb = pytest.importorskip("smg_grpc_proto.generated.vllm_engine_pb2")
    stubs = pytest.importorskip("smg_grpc_proto.generated.vllm_engine_pb2_grpc")
    schema = json.dumps({"type": "string", "format": "uuid4"})
    with grpc.insecure_channel(server.address("grpc")) as channel:
        request = pb.GenerateRequest(text="a", sampling_params={"json_schema": schema})
        (response,) = stubs.VllmEngineStub(channel).Generate(request)
    assert uuid.UUID(json.loads(client.detokenize(response.complete.output_ids[:-1]).text)).version == 4


def test_auto_with_a_response_format_gives_a_call_or_the_schema(server, client):
    wanted = {"type": "json_schema", "json_schema": {"schema": {"const": {"n": 1}}}}
    body = {"messages": CHAT, "tools": TOOLS, "response_format": wanted, "parallel_tool_calls": False}
    replies = []
    for favoured in ("<}", "{"):
        bias = dict.fromkeys(client.tokenize(favoured), 100)
        (choice,) = ask(server, CHATS, {**body, "logit_bias": bias})[1]["choices"]
        replies.append((choice["message"]["content"], [c["function"] for c in choice["message"].get("tool_calls", ())]))
    assert replies == [(None, [{"name": "ping", "arguments": "{}"}]), ('{"n": 1}', [])]


def test_no_part_of_a_conversation_is_lost_over_http_or_grpc(server, client):
    call = {"id": "c", "type": "function", "function": {"name": "ping", "arguments": '{"city": "Os'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "Cut short.", "tool_call_id": "c"},
    ]
    token_ids = ask(server, "/tokenize", {"messages": messages})[1]["tokens"]
    assert token_ids == list(client.tokenize(messages))
    assert client.detokenize(token_ids).text == (
        'system:Be brief.;assistant:<tool_call>\n{"name": "ping", "arguments": {"city": "Os}\n</tool_call>;'
        "user:Result of ping: Cut short.;"
    )
    unknown = [{"role": "critic", "content": "No."}]
    assert refusal(server, CHATS, {"messages": unknown}).startswith("400 The chat template would leave out")
    with pytest.raises(InvalidRequestError, match="'critic'"):
        client.generate(unknown)


def test_a_runaway_regex_is_refused_before_its_stream_begins(server):
    body = {"prompt": "a", "guided_regex": "((a{1000}){1000}){1000}", "stream": True}
    assert refusal(server, COMPLETIONS, body).startswith("400 Cannot enforce the regex: it ")


@pytest.mark.slow
def test_a_schema_of_a_megabyte_with_1024_completions(server):
    values = [f"{i:012}" for i in range(60_000)]
    body = {"prompt": ["a"] * 8, "n": 128, "guided_json": {"enum": values}}
    texts = [json.loads(choice["text"]) for choice in ask(server, COMPLETIONS, body)[1]["choices"]]
    assert len(texts) == 1024 and set(texts) <= set(values)
