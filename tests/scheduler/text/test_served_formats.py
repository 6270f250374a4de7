"""Servers with no flag, whose model's reply is a script in its own format."""

import json

import pytest

from tests.scheduler.api.http.calls import CHAT, ask, sdk
from tests.scheduler.api.http.scripted import save_scripted
from tests.scheduler.text.published import LFM2_STAND_IN
from tests.scheduler.text.stand_ins import STAND_INS

CALLS = ["<|tool_call_start|>", "[note", "(text='it", "'s late", "'), ", "set", "(unit='", "kelvin", "')]"]
SCRIPT = ["<|im_start|>assistant\n", "<think>", "Hm.", "</think>", *CALLS, "<|tool_call_end|>", "<end>"]
UNIT = {"type": "object", "properties": {"unit": {"enum": ["celsius"]}}, "required": ["unit"]}


def tools(strict):
    functions = {"name": "note"}, {"name": "set", "parameters": UNIT, "strict": strict}
    return [{"type": "function", "function": function} for function in functions]


@pytest.mark.slow
def test_lfm2s_calls_stream_to_the_openai_sdk_and_a_strict_one_keeps_to_its_schema(shards, tmp_path):
    save_scripted(tmp_path, [SCRIPT], LFM2_STAND_IN + "{# </think> #}")
    with shards.serving(tmp_path, 1, "--max-model-len", 1024) as server, sdk(server) as client:
        options = {"model": client.models.list().data[0].id, "messages": CHAT, "temperature": 0, "max_tokens": 40}
        chunks = [c.choices[0] for c in client.chat.completions.create(tools=tools(False), stream=True, **options)]
        strict = client.chat.completions.create(tools=tools(True), **options).choices[0].message
    pieces = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    streamed = [json.loads("".join(p.function.arguments or "" for p in pieces if p.index == n)) for n in range(2)]
    assert (streamed, chunks[-1].finish_reason) == ([{"text": "it's late"}, {"unit": "kelvin"}], "tool_calls")
    assert strict.reasoning == "Hm."
    assert [json.loads(call.function.arguments) for call in strict.tool_calls] == [streamed[0], {"unit": "celsius"}]


@pytest.mark.slow
def test_kimis_calls_end_its_thought_and_keep_their_ids_in_every_api(shards, tmp_path):
    header, arguments = "functions.note:4", '{"text": "hi"}'
    call = ["<|tool_call_begin|>", header, "<|tool_call_argument_begin|>", arguments, "<|tool_call_end|>"]
    script = ["<think>", "Hm.", "<|tool_calls_section_begin|>", *call, "<|tool_calls_section_end|>", "<end>"]
    save_scripted(tmp_path, [script], STAND_INS["kimi_k2"])
    with shards.serving(tmp_path, 1, "--max-model-len", 1024) as server, sdk(server) as client:
        options = {"model": client.models.list().data[0].id, "temperature": 0}
        message = client.chat.completions.create(messages=CHAT, tools=tools(False), **options).choices[0].message
        item = client.responses.create(input="Hi", tools=[{"type": "function", "name": "note"}], **options).output[-1]
        offered = [{"name": "note", "input_schema": {"type": "object"}}]
        _, reply = ask(server, "/v1/messages", options | {"messages": CHAT, "tools": offered, "max_tokens": 40})
        with server.client() as grpc:
            (whole,) = grpc.generate(CHAT, tools=tools(False), temperature=0).tool_calls
    (first,), block = message.tool_calls, reply["content"][-1]
    assert (message.reasoning, first.id, first.function.arguments) == ("Hm.", header, arguments)
    assert (item.call_id, item.arguments) == (whole.id, whole.arguments) == (header, arguments)
    assert (block["id"], block["input"]) == (header, {"text": "hi"})
