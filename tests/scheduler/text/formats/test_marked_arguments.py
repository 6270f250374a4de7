"""Grammars for the formats that have control tokens inside a call, with those as special tokens and as plain text."""

import asyncio
import contextlib
import json
import random
import re

import jsonschema_rs
import pytest
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from phalanx.scheduler.frontend.guidance import Guidance, PromptEnd
from phalanx.scheduler.request import Limits
from phalanx.scheduler.sampling import Constraint, Sampling
from phalanx.scheduler.text.conversation import Conversation, Message, Tool
from phalanx.scheduler.text.detokenizer import Detokenizer, hidden_ids
from phalanx.scheduler.text.grammars.guides import Grammars
from phalanx.scheduler.text.grammars.masks import Bits
from phalanx.scheduler.text.replies.plan import ReplyPlan
from phalanx.scheduler.text.replies.reasoning import THINK, THINK_IN_TEXT, THOUGHT_CHANNEL
from phalanx.scheduler.text.templates.calls import write_calls
from phalanx.scheduler.text.tokenizer import Tokenizer
from phalanx.scheduler.text.tools import FORMATS
from tests.scheduler.text.stand_ins import STAND_INS
from tests.scheduler.text.test_strict import WEATHER

END = 256
SCHEMA = json.loads(json.dumps(WEATHER))
SCHEMA["properties"] |= {
    "area": {
        "type": ["object", "null"],
        "properties": {"a:b": {"type": "boolean"}, "next": {"$ref": "#/properties/area"}},
        "additionalProperties": False,
    },
    "tally": {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 0},
    "pair": {"type": "array", "items": {"type": "string", "maxLength": 1}, "minItems": 2, "maxItems": 3},
}
GOOD = {"unit": "12", "days": 2, "city": " <a ", "code": "07", "note": None, "spots": ["</parameter>", None]}
GOOD |= {"area": {"a:b": True, "next": None}, "pair": ["", "x"]}
ONE = Constraint("choice", '["1"]')


class ByteRig:
    """With a token for each byte, a walk is quick."""

    def __init__(self, tiny, are_special, run):
        pretrained = PreTrainedTokenizerFast.from_pretrained(tiny)
        markers = {marker for name in STAND_INS for marker in FORMATS[name].markers if "function_calls" not in marker}
        markers = sorted({*markers, *THINK.markers, *THOUGHT_CHANNEL.markers}) if are_special else []
        pretrained.add_tokens([AddedToken(marker, special=True) for marker in markers], special_tokens=True)
        self.text, self.run = Tokenizer(pretrained), run
        self.limits = Limits(9999, self.text.vocab_size, frozenset([END]))
        self.grammars = Grammars(self.text, self.limits)

    def follow(self, plan, text, choose=None, tail=""):
        """The tokens of the text, and then those that `choose` picks under a mask. None if a mask forbids the text."""

        async def walk():
            guide = Guidance(plan, [PromptEnd((), tail)], self.text, self.limits).new_guide(self.grammars)
            token_ids, given = [], self.text.encode(text, False) + [END] * (not choose)
            try:
                while token_ids[-1:] != [END]:
                    bits = (await guide.advance(token_ids[-1:])).bits
                    mask = Bits.unpack(bits) if bits else -1
                    if given and not mask >> given[0] & 1:
                        return None
                    if not (given or bits):
                        break
                    allowed = (i for i in range(self.limits.vocab_size) if mask >> i & 1)
                    token_ids.append(given.pop(0) if given else choose(list(allowed)))
            finally:
                guide.close()
            return token_ids

        return self.run(walk())

    def read(self, plan, token_ids):
        """As a server decodes them, with special tokens skipped."""
        detokenizer, reader = Detokenizer(self.text, [], hidden_ids(self.text, plan.markers, True)), plan.reader("")
        reader.add("".join(map(detokenizer.add, token_ids)), is_last=True)
        return [(part.name, json.loads(part.text)) for part in reader.take_parts() if part.kind == "call"]


@pytest.fixture(scope="module", params=[True, pytest.param(False, marks=pytest.mark.slow)], ids=["special", "text"])
def rig(request, tiny):
    with asyncio.Runner() as runner:
        yield (rig := ByteRig(tiny, request.param, runner.run))
        runner.run(rig.grammars.close())


def plan_for(name, sampling=None, reasoning=None, **options):
    tools = [Tool("weather", "", SCHEMA, strict=not sampling), Tool("weather2", "", SCHEMA)]
    chat = Conversation([Message("user", "Hi")], tools, stream_tool_calls=True, **options)
    return ReplyPlan(chat, sampling or Sampling(), FORMATS[name], reasoning)


def written(name, *calls):
    """A strict tool's string with a pattern is JSON, and Gemma's keys are sorted."""
    order = (lambda arguments: dict(sorted(arguments.items()))) if name == "gemma4" else dict
    text = write_calls(FORMATS[name], [{"name": tool, "arguments": order(arguments)} for tool, arguments in calls])
    for bare, quoted in (('"true">07', '"false">"07"'), ('<|"|>07<|"|>', '"07"'), (">07<", '>"07"<')):
        text = text.replace(bare, quoted)
    return text


@pytest.mark.parametrize("name", STAND_INS)
def test_only_a_strict_tools_arguments_are_held_to_its_schema(rig, name):
    plan, kelvin = plan_for(name), {"unit": "kelvin"}
    token_ids = rig.follow(plan, "So." + written(name, ("weather2", kelvin), ("weather", GOOD)))
    assert rig.read(plan, token_ids) == [("weather2", kelvin), ("weather", GOOD)]
    for wrong in ({}, GOOD | kelvin, GOOD | {"days": 10}, GOOD | {"other": 1}, GOOD | {"pair": ["x"]}):
        assert rig.follow(plan, written(name, ("weather2", {}), ("weather", wrong))) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", STAND_INS)
def test_whatever_the_masks_allow_matches_the_schema(rig, name):
    plan, whole = plan_for(name), written(name, ("weather", GOOD))
    # A model could go on to another tool's name, so the walk begins after the first mark that rules that out.
    start = re.match(r'(?s).*?weather.*?(\{|<arg_key>|">)', whole)[0]
    for seed in range(5):
        token_ids = rig.follow(plan, start, random.Random(seed).choice)
        ((tool, arguments),) = rig.read(plan, token_ids)
        assert tool == "weather" and jsonschema_rs.is_valid(SCHEMA, arguments), rig.text.decode(token_ids)


@pytest.mark.parametrize("name", STAND_INS)
def test_the_mask_after_a_draft_token_is_the_mask_after_that_token(rig, name):
    token_ids = rig.text.encode(written(name, ("weather", {"unit": "12", "days": 2, "code": "07"})) + "Done.", False)

    async def follow(guide):
        with contextlib.closing(guide):
            given = [[], *([token_id] for token_id in token_ids)]
            return [await guide.advance(new, token_ids[place : place + 12]) for place, new in enumerate(given)]

    masks = rig.run(follow(Guidance(plan_for(name), [PromptEnd()], rig.text, rig.limits).new_guide(rig.grammars)))
    assert any(mask.after_guesses for mask in masks)
    for place, mask in enumerate(masks):
        ahead = [bits for _, bits in mask.after_guesses]
        assert ahead == [later.bits for later in masks[place + 1 :][: len(ahead)]], rig.text.decode(token_ids[:place])


@pytest.mark.parametrize("name", STAND_INS)
def test_with_a_constraint_the_reply_is_calls_or_matches_it(rig, name):
    plan = plan_for(name, Sampling(constraint=ONE))
    calls = [("weather", {"city": "a\n<b>", "more": {"k": [1.5, "x"]}}), ("weather2", {})]
    assert rig.read(plan, rig.follow(plan, written(name, *calls))) == calls
    assert rig.follow(plan, "1")
    for text in ("2", written(name, ("weather3", {})), written(name, *calls) + "Done."):
        assert rig.follow(plan, text) is None


@pytest.mark.parametrize("reasoning", [THOUGHT_CHANNEL, THINK_IN_TEXT], ids=["gemma4", "append_think"])
def test_a_grammar_waits_for_the_thought_and_a_budget_closes_it(rig, reasoning):
    chat, opening, closing = Conversation([Message("user", "Hi")]), reasoning.opening, reasoning.closing
    after = f"{closing}{reasoning.to_answer}"
    gated = ReplyPlan(chat, Sampling(constraint=ONE), None, reasoning)
    assert rig.follow(gated, f"{opening}\nHm.{after}1") and rig.follow(gated, "1")
    assert rig.follow(gated, f"Hm.{after}1", tail=f"{opening}\n")
    assert not rig.follow(gated, f"{opening}\nHm.{after}2") and not rig.follow(gated, f"{opening}\nHm.")
    for constraint, rest in ((None, ""), (ONE, "1")):
        plan = ReplyPlan(chat, Sampling(constraint=constraint, thinking_token_budget=3), None, reasoning)
        assert rig.text.decode(rig.follow(plan, "Hm.", min, opening)).startswith(f"Hm.\n{after}{rest}")
