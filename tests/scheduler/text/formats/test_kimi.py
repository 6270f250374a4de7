"""Kimi's ids of calls, and its declarations of tools."""

import pytest
from transformers import PreTrainedTokenizerFast

from phalanx.scheduler.sampling import Sampling
from phalanx.scheduler.text.conversation import Conversation, Message, Tool, ToolCall
from phalanx.scheduler.text.replies.plan import ReplyPlan
from phalanx.scheduler.text.tokenizer import Tokenizer
from tests.scheduler.text.stand_ins import STAND_INS

TOOLS = [Tool("add"), Tool("files.read:all")]
HISTORY = [
    Message("user", "Hi"),
    Message("assistant", "", [ToolCall("call_a", "add", "{}"), ToolCall("call_b", "files.read:all", "{}")]),
    Message("tool", "second", tool_call_id="call_b"),
    Message("tool", "first", tool_call_id="call_a"),
    Message("assistant", "", [ToolCall("functions.add:7", "add", "{}"), ToolCall("", "add", "{}")]),
    Message("tool", "third", tool_call_id="functions.add:7"),
    Message("tool", "fourth"),
]


@pytest.fixture(scope="module")
def kimi(tiny):
    return Tokenizer(PreTrainedTokenizerFast.from_pretrained(tiny, chat_template=STAND_INS["kimi_k2"]))


def calls_in(kimi, reply, **options):
    reader = ReplyPlan(Conversation(HISTORY, TOOLS, **options), Sampling(), kimi.tool_format, None).reader("")
    reader.add(reply, is_last=True)
    return [(part.id, part.name) for part in reader.take_parts()]


@pytest.mark.parametrize("streams", [False, True])
def test_a_header_is_the_calls_id_and_any_other_call_is_numbered_on(kimi, streams):
    headers = ["functions.files.read:all:3", " add:40\n", "functions.add"]
    reply = "".join(
        f"<|tool_call_begin|>{header}<|tool_call_argument_begin|>{{}}<|tool_call_end|>" for header in headers
    )
    expected = [(headers[0], "files.read:all"), ("add:40", "add"), ("functions.add:11", "add")]
    assert calls_in(kimi, reply, stream_tool_calls=streams) == expected
    forced = calls_in(kimi, '{"name": "add", "arguments": {}}; ' * 2, tool_choice="required", stream_tool_calls=streams)
    assert forced == [("functions.add:9", "add"), ("functions.add:10", "add")]


def test_the_model_sees_a_header_for_each_earlier_call_whatever_its_id_was(kimi):
    prompt = kimi.render(Conversation(HISTORY, TOOLS))
    for header, result in ("add:0", "first"), ("files.read:all:1", "second"), ("add:7", "third"), ("add:8", "fourth"):
        assert f"<|tool_call_begin|>functions.{header}<|" in prompt
        assert f"Return of functions.{header} {result}" in prompt


DECLARED = """# Tools

## functions
namespace functions {
// A place.
interface Spot {
  within?: Spot | null
}
// Finds.

// Slowly.
type find = (_: {
  // How many.
  // maximum: 9, minimum: 1
  n: number,
  at?: Spot,
  // Default: True
  exact?: boolean | null,
  // minItems: 1
  tags?: Array<
    // A tag.
    "a" | None
  >,
  [k: string]: never
}) => any;
type now = (_: {}) => any;
}
"""


def test_tools_are_declared_in_typescript_or_else_as_sorted_json(kimi):
    properties = {
        "tags": {"type": "array", "minItems": 1, "items": {"enum": ["a", None], "description": "A tag."}},
        "n": {"type": "integer", "minimum": 1, "maximum": 9, "description": "How many."},
        "exact": {"type": ["boolean", "null"], "default": True},
        "at": {"$ref": "#/$defs/Spot"},
    }
    within = {"anyOf": [{"$ref": "#/$defs/Spot"}, {"type": "null"}]}
    spot = {"type": "object", "description": "A place.", "properties": {"within": within}}
    schema = {"properties": properties, "required": ["n"], "additionalProperties": False, "$defs": {"Spot": spot}}
    assert DECLARED in kimi.render(Conversation(HISTORY[:1], [Tool("find", "Finds.\n\nSlowly.", schema), Tool("now")]))
    odd = Tool("odd", "", {"type": "object", "properties": {"a": {"oneOf": []}}})
    assert '{"properties": {"a": {"oneOf": []}}, "type": "object"}' in kimi.render(Conversation(HISTORY[:1], [odd]))


def test_a_deep_schema_does_not_multiply_its_descriptions(kimi):
    schema = {"type": "string", "description": "a\n" * 1000}
    for _ in range(40):
        schema = {"type": "object", "properties": {"a": schema}}
    prompt = kimi.render(Conversation(HISTORY[:1], [Tool("deep", "", schema)]))
    assert 3000 < len(prompt) < 6000
