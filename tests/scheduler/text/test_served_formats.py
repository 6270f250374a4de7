"""A server with no flag, whose model's reply is a script in LFM2's format."""

import json

import pytest

from tests.scheduler.api.http.calls import CHAT, sdk
from tests.scheduler.api.http.scripted import save_scripted
from tests.scheduler.text.published import LFM2_STAND_IN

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
