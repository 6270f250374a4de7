"""Stop strings and budgets in each kind of thought, on written replies."""

import asyncio
import random

import pytest
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.frontend.guidance import Guidance, PromptEnd
from phalanx.scheduler.request import Limits
from phalanx.scheduler.sampling import Sampling
from phalanx.scheduler.text.conversation import Conversation, Message, Tool
from phalanx.scheduler.text.grammars.masks import Bits
from phalanx.scheduler.text.replies.plan import ReplyPlan
from phalanx.scheduler.text.replies.reasoning import HARMONY, THINK
from phalanx.scheduler.text.replies.stops import StopStrings
from phalanx.scheduler.text.tokenizer import Tokenizer
from phalanx.scheduler.text.tools import FORMATS
from tests.scheduler.text.replies import ANALYSIS
from tests.scheduler.text.test_tools import cuts

CHAT, FINAL = [Message("user", "Hi")], "<|channel|>final<|message|>"
LIMITS = Limits(999, 400, frozenset([256]))


@pytest.mark.parametrize(
    ("reasoning", "reply", "stops", "expected"),
    [
        (THINK, "<think>\nHm, so.\n</think>\n\nYes, so.\nNo.", ["so", "\n"], ("Hm, so.", "Yes, ")),
        (THINK, "<think>Hm</think>Yes", ["mY", "></", "s!"], ("Hm", "Yes")),
        (THINK, " \nNo thought.", ["\nNo"], ("", " ")),
        (THINK, "<thinking> is text", ["ink"], ("", "<th")),
        (HARMONY, f"{ANALYSIS}{FINAL}Yes, so.", ["so", "final", "assistant"], ("Hm, so.", "Yes, ")),
        (HARMONY, f"{ANALYSIS}{FINAL}Yes, s", ["so"], ("Hm, so.", "Yes, s")),
    ],
)
def test_stop_strings_apply_to_the_answer_however_it_is_cut(reasoning, reply, stops, expected):
    rng = random.Random(0)
    for _ in range(20):
        reader, pieces = ReplyPlan(None, Sampling(), None, reasoning).reader(""), cuts(reply, rng)
        reader.stops = StopStrings(stops)
        while pieces and not reader.stops.found:
            reader.add(pieces.pop(0), is_last=not pieces)
        parts = reader.take_parts()
        assert tuple("".join(p.text for p in parts if p.kind == kind) for kind in ("thought", "text")) == expected


@pytest.fixture(scope="module")
def harmony(tiny):
    pretrained = PreTrainedTokenizerFast.from_pretrained(tiny)
    pretrained.add_tokens([AddedToken(marker, special=True) for marker in HARMONY.markers])
    return Tokenizer(pretrained, flags=ModelConfig("", reasoning_parser="openai_gptoss"))


def forced_after(tokenizer, prompt, reply, budget, tools=(), choose=min):
    """The text that the masks force, and whether later tokens need none."""
    chat = None if prompt else Conversation(CHAT, tools)
    plan = ReplyPlan(chat, Sampling(thinking_token_budget=budget), FORMATS["openai"], HARMONY)
    guidance = Guidance(plan, [PromptEnd.of(tokenizer.encode(prompt), chat, tokenizer)], tokenizer, LIMITS)

    async def follow(guide):
        forced, mask = [], await guide.advance(tokenizer.encode(reply))
        while mask.bits:
            forced.append(choose(i for i in range(400) if Bits.unpack(mask.bits) >> i & 1))
            mask = await guide.advance(forced[-1:])
        return tokenizer.decode(forced), guide.is_over

    return asyncio.run(follow(guidance.new_guide(None)))


def test_a_budget_closes_gpt_oss_analysis_and_lets_no_other_begin(harmony):
    thought, start = f"{HARMONY.opening}abc", "<|end|><|start|>assistant"
    assert forced_after(harmony, "", thought, 4) == ("", False)
    assert forced_after(harmony, "", thought, 3) == (f"{start}{FINAL}", True)
    assert forced_after(harmony, "", thought, 3, [Tool("f")], max)[0] == f"{start}{FINAL}"
    assert forced_after(harmony, "", thought, 3, [Tool("f")], min)[0] == f"{start}<|channel|>commentary"
    assert forced_after(harmony, "", f"{thought}{start}{HARMONY.opening}d", 4)[0] == f"{start}{FINAL}"
    assert forced_after(harmony, "", f"{thought}{start}{FINAL}A long answer.", 4) == ("", True)
    assert forced_after(harmony, f"<|start|>assistant{thought}", "de", 2)[0] == f"{start}{FINAL}"


def test_a_budget_costs_no_mask_before_it_is_spent_and_none_if_the_model_does_not_think():
    chat, sampling = Conversation(CHAT), Sampling(thinking_token_budget=31_999)
    assert ReplyPlan(chat, sampling, None, THINK).sampling.unmasked_tokens == 31_999
    assert ReplyPlan(chat, sampling, None, None).sampling.unmasked_tokens is None
