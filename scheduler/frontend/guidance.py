"""Puts together all that masks a call's tokens."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from phalanx.scheduler.request import Limits
from phalanx.scheduler.sampling import Sampling
from phalanx.scheduler.text.conversation import Conversation
from phalanx.scheduler.text.grammars.gate import Gate, Gates
from phalanx.scheduler.text.grammars.guides import Grammars, Guide
from phalanx.scheduler.text.grammars.masks import Bits, Guiding
from phalanx.scheduler.text.grammars.sieve import Sieve, Sieves
from phalanx.scheduler.text.grammars.strict import StrictCalls, StrictTools
from phalanx.scheduler.text.grammars.thought_limit import ThoughtLimit
from phalanx.scheduler.text.grammars.tracker import Tracker
from phalanx.scheduler.text.replies.plan import ReplyPlan
from phalanx.scheduler.text.replies.reader import ReplyReader, read_text
from phalanx.scheduler.text.tokenizer import Tokenizer

_TAIL_TOKENS = 16


class RenderedChat(NamedTuple):
    """Says that a plain prompt is a conversation that its caller has rendered, so that thought is set apart."""

    is_continued: bool


class PromptEnd(NamedTuple):
    """Where a prompt leaves its reply."""

    token_ids: Sequence[int] = ()
    tail: str = ""
    is_within: bool = False
    """Whether it leaves a thought open."""

    @classmethod
    def of(cls, prompt: Sequence[int], chat: Conversation | RenderedChat | None, tokenizer: Tokenizer) -> "PromptEnd":
        """Only the assistant's own turn can open a thought: a tag in a user's message is text."""
        reasoning, is_within = tokenizer.reasoning, False
        if reasoning and isinstance(chat, Conversation):
            turn = chat.messages[-1]
            is_continued = chat.continue_final_message and turn.role == "assistant"
            is_within = is_continued and reasoning.is_unfinished(turn.content.lstrip())
        elif reasoning and (chat is None or chat == RenderedChat(is_continued=True)):
            # In a plain prompt, the last turn is what follows the last control token.
            controls = tokenizer.special_ids.difference(map(tokenizer.backend.token_to_id, reasoning.markers))
            start = next((place for place in range(len(prompt), 0, -1) if prompt[place - 1] in controls), 0)
            text = tokenizer.decode(prompt[start:])
            is_within = reasoning.is_unfinished(text[text.rfind(reasoning.opening) :])
        return cls.known(prompt, is_within, tokenizer)

    @classmethod
    def known(cls, prompt: Sequence[int], is_within: bool, tokenizer: Tokenizer) -> "PromptEnd":
        return cls(last := prompt[-_TAIL_TOKENS:], tokenizer.decode(last), is_within)


class Guidance:
    def __init__(
        self, plan: ReplyPlan, ends: Sequence[PromptEnd], tokenizer: Tokenizer, limits: Limits, scope: bytes = b""
    ) -> None:
        """`ends` has one for each prompt. Calls share compiled grammars only if they have the same scope."""
        sampling: Sampling = plan.sampling
        self._plan, self._ends, self._tokenizer, self._scope = plan, ends, tokenizer, scope
        self._constraint, self._bits = sampling.constraint, Bits(limits.vocab_size)
        prelude = plan.prelude(ends[0].tail, ends[0].is_within)
        self._gates = Gates(prelude, tokenizer, limits) if prelude else None
        self._sieves = Sieves(sampling, tokenizer, limits) if sampling.is_sifted else None
        self._strict = StrictTools(plan.tools, self._bits) if sampling.has_strict_calls else None
        # After a closed thought, a gate leads the way to the answer itself.
        closings = plan.limited.closings(bool(plan.tools), leads_on=not prelude) if plan.limited else ()
        self._closings = [tuple(tokenizer.encode(text, add_special_tokens=False)) for text in closings]

    def new_guide(self, grammars: Grammars, prompt: int = 0) -> Guiding | None:
        """For one completion of that prompt."""
        plan, sampling, (token_ids, tail, is_within) = self._plan, self._plan.sampling, self._ends[prompt]
        guide: Guiding | None = Guide(grammars, self._constraint, self._scope) if self._constraint else None
        guide = Gate(self._gates, guide) if self._gates and guide else guide
        if self._strict and (reader := plan.reader(tail, is_within)):
            tracker = Tracker(reader, self._tokenizer, token_ids, plan.markers, sampling.skip_special_tokens)
            guide = StrictCalls(self._strict, tracker, lambda own: Guide(grammars, own, self._scope), guide)
        if plan.limited and sampling.thinking_token_budget is not None and (self._gates or not self._constraint):
            reader = ReplyReader(plan.limited.parser(tail, read_text, is_within), {})
            tracker = Tracker(reader, self._tokenizer, token_ids, plan.limited.markers, sampling.skip_special_tokens)
            guide = ThoughtLimit(sampling.thinking_token_budget, self._closings, tracker, self._bits, guide)
        return Sieve(self._sieves, guide) if self._sieves else guide

    async def check(self, grammars: Grammars, resumed: list[int]) -> None:
        """Refuses a grammar that does not compile before any token is spent, and output that does not match it."""
        if (self._constraint or (self._strict and resumed)) and (guide := self.new_guide(grammars)):
            with contextlib.closing(guide):
                await guide.advance(resumed)
        if self._constraint and self._gates:
            with contextlib.closing(Guide(grammars, self._constraint, self._scope)) as behind_gate:
                await behind_gate.advance([])
