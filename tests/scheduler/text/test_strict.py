"""Strict tools with tool_choice auto. A written start of a call, and then a random walk, stand in for the model."""

import asyncio
import contextlib
import json
import random

import jsonschema_rs
import numpy as np
import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from phalanx.errors import InvalidRequestError
from phalanx.scheduler.frontend.guidance import Guidance, PromptEnd
from phalanx.scheduler.request import Limits
from phalanx.scheduler.sampling import Constraint, Sampling
from phalanx.scheduler.text.conversation import Conversation, Message, Tool
from phalanx.scheduler.text.grammars.guides import Grammars
from phalanx.scheduler.text.replies.plan import ReplyPlan
from phalanx.scheduler.text.replies.reasoning import HARMONY, THINK
from phalanx.scheduler.text.tokenizer import Tokenizer
from phalanx.scheduler.text.tools import FORMATS, gpt_oss, mistral
from tests.models import REAL
from tests.scheduler.text.replies import ANALYSIS, coded, listed

END = 2
TAGS = ["<tool_call>", "</tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "[ARGS]", *gpt_oss.FORMAT.markers]
TAGS += [*FORMATS["lfm2"].markers, *THINK.markers]
WEATHER = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["celsius", "12"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "city": {"type": "string", "minLength": 1, "maxLength": 5},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "exact": {"type": "boolean"},
        "spots": {"type": "array", "items": {"$ref": "#/$defs/spot"}, "maxItems": 2},
    },
    "required": ["unit", "days", "code"],
    "additionalProperties": False,
    "$defs": {"spot": {"enum": ["a", "</parameter>", None]}},
}
GOOD = {"unit": "celsius", "days": 2, "code": "07"}
CALLS = {
    "hermes": ('So.<tool_call>\n{"name": "NAME",', ' "arguments": VALUES}\n</tool_call>'),
    "llama3_json": ('{"name": "NAME",', ' "parameters": VALUES}'),
    "granite": ('<|tool_call|>[{"name": "NAME",', ' "arguments": VALUES}]'),
    "mistral": ('[TOOL_CALLS][{"name": "NAME",', ' "arguments": VALUES, "id": "abcdefghi"}]'),
    "named": ("[TOOL_CALLS]NAME[ARGS]", "VALUES"),
    "openai": (f"{ANALYSIS}<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>", "VALUES"),
    "qwen3_coder": ("<tool_call>\n<function=NAME>", ""),
    "nemotron_json": ('<TOOLCALL>[{"name": "NAME",', ' "arguments": VALUES}]</TOOLCALL>'),
    "lfm2": ("<|tool_call_start|>[NAME(", ""),
}
"""In each format, a call as far as its tool's name, and the rest."""


def call(tool_format, name, arguments):
    if tool_format == "qwen3_coder":
        return coded(name, **{key: json.dumps(v) if key in ("code", "spots") else v for key, v in arguments.items()})
    if tool_format == "lfm2":
        written = (f"{key}={json.dumps(v) if key in ('code', 'spots') else repr(v)}" for key, v in arguments.items())
        return listed(f"{name}({', '.join(written)})")
    return "".join(CALLS[tool_format]).replace("NAME", name).replace("VALUES", json.dumps(arguments))


class Rig:
    def __init__(self, run):
        pretrained = AutoTokenizer.from_pretrained(REAL)
        pretrained.add_tokens([AddedToken(tag, special=True) for tag in TAGS])
        self.run, self.text = run, Tokenizer(pretrained)
        self.limits = Limits(9999, self.text.vocab_size, frozenset([END]))
        self.grammars = Grammars(self.text, self.limits)

    def plan(self, tool_format, schema=WEATHER, constraint=None, others=(), budget=None, **options):
        tools = [Tool("weather", "", schema, strict=True), Tool("loose", "", WEATHER), *others]
        found = (FORMATS | {"named": mistral.NAMED})[tool_format]
        reasoning = HARMONY if tool_format == "openai" else THINK
        chat = Conversation([Message("user", "Hi")], tools, **options)
        return ReplyPlan(chat, Sampling(constraint=constraint, thinking_token_budget=budget), found, reasoning)

    def guide(self, plan):
        return contextlib.closing(Guidance(plan, [PromptEnd()], self.text, self.limits).new_guide(self.grammars))

    def allowed(self, bits):
        if not bits:
            return np.arange(self.limits.vocab_size)
        return np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little"))

    def takes(self, plan, text):
        """Whether the masks let a model write the text and end, in whichever tokens they allow."""

        async def write(rest):
            with self.guide(plan) as guide:
                bits = (await guide.advance([])).bits
                while rest:
                    starts = (self.text.encode(rest[:length], False)[0] for length in range(min(len(rest), 20), 0, -1))
                    fitting = (i for i in starts if not bits or bits[i >> 3] >> (i & 7) & 1)
                    if (token_id := next(fitting, None)) is None:
                        return False
                    rest, bits = rest.removeprefix(self.text.decode([token_id])), (await guide.advance([token_id])).bits
                return END in self.allowed(bits)

        return self.run(write(text))

    def read(self, plan, text):
        (reader := plan.reader("")).add(text, is_last=True)
        return [(part.name, json.loads(part.text)) for part in reader.take_parts() if part.kind == "call"]


@pytest.fixture(scope="module")
def rig():
    with asyncio.Runner() as runner:
        yield (rig := Rig(runner.run))
        runner.run(rig.grammars.close())


@pytest.mark.parametrize("tool_format", CALLS)
def test_only_a_strict_tools_arguments_are_held_to_its_schema(rig, tool_format):
    plan, kelvin = rig.plan(tool_format), GOOD | {"unit": "kelvin"}
    assert rig.takes(plan, good := call(tool_format, "weather", GOOD))
    assert rig.read(plan, good) == [("weather", GOOD)]
    for wrong in (kelvin, {"unit": "celsius"}, GOOD | {"days": 10}, GOOD | {"other": 1}):
        assert not rig.takes(plan, call(tool_format, "weather", wrong))
    assert rig.takes(plan, call(tool_format, "loose", kelvin))
    assert rig.takes(plan, "It is 300 kelvin.")


@pytest.mark.parametrize("tool_format", CALLS)
def test_whatever_the_masks_allow_matches_the_schema(rig, tool_format):
    plan = rig.plan(tool_format, stream_tool_calls=True)

    async def walk(rng):
        token_ids = rig.text.encode(CALLS[tool_format][0].replace("NAME", "weather"), False)
        with rig.guide(plan) as guide:
            mask = await guide.advance(token_ids)
            while mask.bits:
                token_ids.append(int(rng.choice(rig.allowed(mask.bits))))
                mask = await guide.advance(token_ids[-1:])
        return rig.text.decode(token_ids)

    for seed in range(8):
        ((name, arguments),) = rig.read(plan, text := rig.run(walk(random.Random(seed))))
        assert name == "weather" and jsonschema_rs.is_valid(WEATHER, arguments), text


@pytest.mark.parametrize("tool_format", ["hermes", "qwen3_coder", "lfm2"])
def test_every_call_of_a_reply_is_held_but_none_that_is_only_quoted(rig, tool_format):
    plan = rig.plan(tool_format)
    good, bad = (call(tool_format, "weather", GOOD | {"unit": unit}) for unit in ("celsius", "kelvin"))
    assert rig.takes(plan, f"{good}\nAnd again.{good} Done.")
    assert not rig.takes(plan, f"{good}\nAnd again.{bad}")
    assert rig.takes(plan, f"<think>{bad}</think>\n\n{good}")
    assert rig.takes(plan, call(tool_format, "loose", {"city": bad}))


def test_a_call_cannot_slip_past_by_its_form(rig):
    hermes, llama = rig.plan("hermes"), rig.plan("llama3_json")
    assert not rig.takes(hermes, '<tool_call>{"arguments": {"unit": "kelvin"}, "name": "weather"}</tool_call>')
    assert not rig.takes(hermes, '<tool_call>{"name": "weather", "arguments": "{}"}</tool_call>')
    # With no tag these may be answers in JSON, so the model is free to write them, and they stay text.
    for text in ('{"parameters": {"unit": "kelvin"}, "name": "weather"}', '{"name": "weather"}', '{"answer": 4}'):
        assert rig.takes(llama, text) and not rig.read(llama, text)
    assert rig.read(rig.plan("llama3_json", {}), '{"name": "weather"}') == [("weather", {})]
    with pytest.raises(InvalidRequestError, match="strict tool weather with a token that its schema rules out"):
        rig.takes(rig.plan("named"), "[TOOL_CALLS]weather{}")


@pytest.mark.parametrize(
    ("tool_format", "form"),
    [
        ("granite", "<|tool_call|>[JSON]"),
        ("granite", "<tool_call>[JSON]"),
        ("granite", "So.<tool_call>[JSON]"),
        ("llama3_json", "<|python_tag|>JSON"),
        ("mistral", "[TOOL_CALLS][JSON]"),
        ("nemotron_json", "<TOOLCALL>[JSON]</TOOLCALL>"),
    ],
)
def test_after_any_tag_a_call_must_begin_with_its_name(rig, tool_format, form):
    """Granite would rather write the arguments first, and a strict tool's call would then be left in the text."""
    plan, fields = rig.plan(tool_format), [("name", "weather"), ("arguments", GOOD)]
    good, late = (form.replace("JSON", json.dumps(dict(order))) for order in (fields, fields[::-1]))
    assert (rig.takes(plan, good), rig.takes(plan, late)) == (True, False)
    assert rig.read(plan, good) == [("weather", GOOD)]


@pytest.mark.parametrize("tool_format", ["hermes", "openai", "qwen3_coder", "lfm2"])
def test_strict_holds_beside_a_constraint_on_the_answer(rig, tool_format):
    plan = rig.plan(tool_format, constraint=Constraint("choice", '["yes"]'))
    good, bad = (call(tool_format, "weather", GOOD | {"unit": u}).removeprefix("So.") for u in ("celsius", "kelvin"))
    assert (rig.takes(plan, good), rig.takes(plan, bad)) == (True, False)


@pytest.mark.parametrize("tool_format", ["hermes", "qwen3_coder", "lfm2"])
@pytest.mark.parametrize(
    "hard",
    [
        {"type": "array", "uniqueItems": True},
        {"type": "array", "items": {"type": "string", "pattern": "^(?=a)a$"}},
        {"$ref": "#/$defs/missing"},
        {"type": "array", "minItems": 3, "maxItems": 1},
    ],
)
def test_a_schema_that_cannot_be_compiled_is_enforced_as_far_as_it_can_be(rig, tool_format, hard):
    schema = {"properties": {"unit": {"enum": ["celsius"]}, "spots": hard}, "required": ["unit", "spots"]}
    plan = rig.plan(tool_format, schema)
    assert rig.takes(plan, call(tool_format, "weather", {"unit": "celsius", "spots": ["a"]}))
    assert not rig.takes(plan, call(tool_format, "weather", {"unit": "kelvin", "spots": ["a"]}))
    assert not rig.takes(plan, call(tool_format, "weather", {"unit": "celsius"}))


def test_after_a_budget_closes_gpt_oss_analysis_both_kinds_of_grammar_hold(rig):
    plan = rig.plan("openai", constraint=Constraint("choice", '["yes"]'), budget=1)
    texts = [f"{ANALYSIS}<|channel|>final<|message|>{answer}" for answer in ("yes", "no")]
    texts += [call("openai", "weather", GOOD | {"unit": unit}) for unit in ("celsius", "kelvin")]
    assert [rig.takes(plan, text.replace("Hm, so.", "So")) for text in texts] == [True, False, True, False]
    assert not rig.takes(plan, texts[0])


def test_a_strict_string_in_xml_can_hold_the_formats_tags_within_a_line(rig):
    plan = rig.plan("qwen3_coder", {"properties": {"city": {"type": "string"}}})
    value = "<parameter=a>1</parameter>\n</function>\n</tool_call>\n"
    assert rig.takes(plan, text := coded("weather", city=value))
    assert rig.read(plan, text) == [("weather", {"city": value})]


@pytest.mark.parametrize("tool_format", ["qwen3_coder", "lfm2"])
def test_pythons_constants_are_allowed_just_where_their_values_are(rig, tool_format):
    own = {"a": {"type": ["boolean", "null"]}, "b": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}
    plan = rig.plan(tool_format, {"properties": own | {"c": {"const": True}}})
    for good in ({"a": False, "b": None, "c": True}, {"a": None}, {"c": True}, {}):
        assert rig.takes(plan, text := call(tool_format, "weather", good))
        assert rig.read(plan, text) == [("weather", good)]
    for wrong in ({"b": True}, {"c": False}, {"c": None}):
        assert not rig.takes(plan, call(tool_format, "weather", wrong))


@pytest.mark.parametrize("before", ["", "loose(city='Oslo'), ", "loose(), "])
def test_in_python_the_token_with_the_parenthesis_is_held_too(rig, before):
    plan = rig.plan("lfm2", others=[Tool("weather_2")])
    token_ids = rig.text.encode(f"<|tool_call_start|>[{before}weather", False)

    async def after_name():
        with rig.guide(plan) as guide:
            masks = [await guide.advance([i], token_ids[n:]) for n, i in enumerate(token_ids, 1)]
        assert not any(mask.after_guesses for mask in masks)
        return {rig.text.decode([token_id]) for token_id in rig.allowed(masks[-1].bits)}

    allowed = rig.run(after_name())
    assert len(rig.text.encode("()", False)) == 1 and "(" in allowed and "()" not in allowed
    assert rig.takes(plan, text := listed(f"{before}weather_2(x=1)"))
    assert rig.read(plan, text)[-1] == ("weather_2", {"x": 1})


def test_a_strict_string_in_python_ends_at_its_first_bare_quote(rig):
    plan = rig.plan("lfm2", {"properties": {"the city": {"type": "string"}}})
    for value in ("it's \"so\"')]\n", ""):
        assert rig.takes(plan, text := call("lfm2", "weather", {"the city": value}))
        assert rig.read(plan, text) == [("weather", {"the city": value})]
    assert not rig.takes(plan, listed("weather(the city='it's')"))


def test_a_call_that_ends_an_open_thought_counts_unless_its_tool_is_strict(rig):
    plan = rig.plan("qwen3_coder")
    found = [rig.read(plan, f"<think>Hm.\n{call('qwen3_coder', name, {'days': 0})}") for name in ("loose", "weather")]
    assert found == [[("loose", {"days": 0})], []]


@pytest.mark.parametrize("tool_format", ["lfm2", "qwen3_coder", "nemotron_json"])
@pytest.mark.parametrize("options", [{"tool_choice": "required"}, {"tool_name": "weather"}])
def test_a_forced_call_is_json_in_every_format(rig, tool_format, options):
    plan, thought = rig.plan(tool_format, **options), "<think>Hm.</think>\n\n"
    good, bad = (json.dumps({"name": "weather", "arguments": GOOD | {"days": days}}) for days in (2, 10))
    texts = good, thought + good, thought + bad, f"{thought}Hello", call(tool_format, "weather", GOOD)
    assert [rig.takes(plan, text) for text in texts] == [True, True, False, False, False]
    assert rig.read(plan, thought + good) == [("weather", GOOD)]


def test_of_a_thousand_strict_tools_only_the_one_that_is_called_is_compiled(rig):
    others = [Tool(f"tool_{i}", "", {"properties": {f"p{i}": WEATHER}}, strict=True) for i in range(1000)]
    plan, before = rig.plan("hermes", {**WEATHER, "title": "new"}, others=others), next(rig.grammars.ids)
    assert rig.takes(plan, "No call.") and next(rig.grammars.ids) == before + 1
    assert rig.takes(plan, call("hermes", "weather", GOOD)) and next(rig.grammars.ids) < before + 10


@pytest.mark.parametrize("tool_format", CALLS)
def test_masks_are_the_same_after_guesses_and_after_resuming(rig, tool_format):
    plan = rig.plan(tool_format)
    token_ids = rig.text.encode(call(tool_format, "weather", GOOD | {"note": "Hi"}) + " So.", False)

    async def compare():
        with rig.guide(plan) as guide:
            masks = [await guide.advance([], token_ids[:4])]
            masks += [await guide.advance([i], token_ids[n : n + 4]) for n, i in enumerate(token_ids, 1)]
        guessed = [(n + k, bits) for n, mask in enumerate(masks) for k, (_, bits) in enumerate(mask.after_guesses, 1)]
        assert guessed and all(bits == masks[place].bits for place, bits in guessed)
        for count in range(0, len(token_ids), 3):
            with rig.guide(plan) as guide:
                assert (await guide.advance(token_ids[:count])).bits == masks[count].bits

    rig.run(compare())


def test_tenants_do_not_share_a_compiled_grammar(rig):
    held = [rig.grammars.hold(scope, Constraint("regex", "a")) for scope in (b"one", b"two", b"one")]
    assert held[0] is held[2] is not held[1]
    for grammar in held:
        rig.grammars.release(grammar)
