"""The settings of a request, and the checks of them that need no model."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from phalanx.errors import InvalidRequestError
from phalanx.protos import MAX_LOGPROBS

MAX_N = 128
_GREEDY_BELOW = 1e-5
_MAX_LISTED_TOKENS = _MAX_BAD_WORDS = 1024
_MAX_CONSTRAINT, _MAX_TOOL_SCHEMAS = 1 << 20, 4 << 20


def require(holds: bool, name: str, value: object, rule: str, field: str = "") -> None:
    """By default the field is the name's last word."""
    if not holds:
        shown = f"{value:g}" if isinstance(value, float) else value
        raise InvalidRequestError(f"{name} is {shown}; it must be {rule}.", field or name.rpartition(" ")[2])


@dataclass(frozen=True)
class Constraint:
    """What the output must match. The text of a choice is a JSON list, and a grammar is in Lark or GBNF."""

    kind: Literal["json_schema", "regex", "choice", "grammar", "tools", "arguments"]
    """The last two are made from a conversation's tools: whole calls, and one strict tool's arguments."""
    text: str
    or_calls: str = ""
    """The text of a constraint of the kind "tools", which the output may match instead."""

    def __post_init__(self) -> None:
        (name, field), size = self.called, len(self.text)
        most = _MAX_TOOL_SCHEMAS if field == "tools" else _MAX_CONSTRAINT
        require(size <= most, f"The length of the {name}", size, f"at most {most:,}", field)

    @property
    def called(self) -> tuple[str, str]:
        """Its name in a refusal, and the field of the request that it came from."""
        if self.kind in ("tools", "arguments"):
            return "tools' parameters", "tools"
        return self.kind.replace("json_schema", "JSON schema"), "constraint"


JSON_OBJECT = Constraint("json_schema", '{"type": "object"}')


@dataclass(frozen=True)
class Sampling:
    """inference.proto says what each field means."""

    max_tokens: int | None = None
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    seed: int | None = None
    ignore_eos: bool = False
    stop: Sequence[str] = ()
    stop_token_ids: Collection[int] = ()
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    n: int = 1
    min_tokens: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    constraint: Constraint | None = None
    bad_words: Sequence[str] = ()
    allowed_token_ids: Collection[int] = ()
    cache_salt: str = ""
    priority: int = 0
    thinking_token_budget: int | None = None
    has_strict_calls: bool = False
    """Whether the reply may call a strict tool. No caller sets it: it follows from the conversation."""

    def __post_init__(self) -> None:
        # NaN fails every one of these comparisons.
        require(self.max_tokens is None or self.max_tokens >= 1, "max_tokens", self.max_tokens, "at least 1")
        most = self.max_tokens or math.inf
        require(0 <= self.min_tokens <= most, "min_tokens", self.min_tokens, "from 0 to max_tokens")
        require(1 <= self.n <= MAX_N, "n", self.n, f"from 1 to {MAX_N}")
        require(0 <= self.temperature < math.inf, "temperature", self.temperature, "finite, and 0 or more")
        require(self.top_k >= -1, "top_k", self.top_k, "positive, or 0 or -1 to keep all")
        require(0 < self.top_p <= 1, "top_p", self.top_p, "above 0 and at most 1")
        require(0 <= self.min_p <= 1, "min_p", self.min_p, "from 0 to 1")
        require(-(2**63) <= (self.seed or 0) < 2**63, "seed", self.seed, "a signed 64-bit integer")
        require(abs(self.presence_penalty) <= 2, "presence_penalty", self.presence_penalty, "from -2 to 2")
        require(abs(self.frequency_penalty) <= 2, "frequency_penalty", self.frequency_penalty, "from -2 to 2")
        penalty = self.repetition_penalty
        require(0 < penalty < math.inf, "repetition_penalty", penalty, "finite and above 0")
        for name, count in (("logprobs", self.logprobs), ("prompt_logprobs", self.prompt_logprobs)):
            require(0 <= (count or 0) <= MAX_LOGPROBS, name, count, f"from 0 to {MAX_LOGPROBS}")
        kept = self.truncate_prompt_tokens
        require(kept is None or kept == -1 or kept >= 1, "truncate_prompt_tokens", kept, "positive, or -1")
        require(len(self.stop) <= 64, "The number of stop strings", len(self.stop), "at most 64", "stop")
        for stop in self.stop:
            require(1 <= len(stop) <= 1024, "The length of a stop string", len(stop), "from 1 to 1,024", "stop")
        biased = len(self.logit_bias)
        require(biased <= _MAX_LISTED_TOKENS, "The size of logit_bias", biased, f"at most {_MAX_LISTED_TOKENS:,}")
        for bias in self.logit_bias.values():
            require(abs(bias) <= 100, "A value of logit_bias", bias, "from -100 to 100")
        words = len(self.bad_words)
        require(words <= _MAX_BAD_WORDS, "The number of bad_words", words, f"at most {_MAX_BAD_WORDS:,}")
        for length in (len(word.strip()) for word in self.bad_words):
            require(1 <= length <= 256, "The length of one of bad_words", length, "from 1 to 256")
        require(len(self.cache_salt) <= 1024, "The length of cache_salt", len(self.cache_salt), "at most 1,024")
        require(-(2**63) <= self.priority < 2**63, "priority", self.priority, "a signed 64-bit integer")
        budget = self.thinking_token_budget
        require(-1 <= (budget or 0) < 2**31, "thinking_token_budget", budget, "from 0 to 2^31 - 1, or -1 for no limit")

    @property
    def unmasked_tokens(self) -> int | None:
        """How many tokens of a completion are sure to need no mask. None if no token needs one."""
        if self.constraint or self.is_sifted or self.has_strict_calls:
            return 0
        return None if self.thinking_token_budget == -1 else self.thinking_token_budget

    @property
    def is_sifted(self) -> bool:
        return bool(self.bad_words or self.allowed_token_ids)

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)
