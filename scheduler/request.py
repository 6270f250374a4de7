"""The one request type that every API makes, and its validation."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from phalanx.errors import InvalidRequestError

_GREEDY_BELOW = 1e-5


def _require(holds: bool, name: str, value: object, rule: str) -> None:
    if not holds:
        shown = f"{value:g}" if isinstance(value, float) else value
        raise InvalidRequestError(f"{name} is {shown}; it must be {rule}.")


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
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    logprobs: int | None = None

    def __post_init__(self) -> None:
        # NaN fails every one of these comparisons.
        _require(self.max_tokens is None or self.max_tokens >= 1, "max_tokens", self.max_tokens, "at least 1")
        _require(0 <= self.temperature < math.inf, "temperature", self.temperature, "finite, and 0 or more")
        _require(self.top_k >= -1, "top_k", self.top_k, "positive, or 0 or -1 to keep all")
        _require(0 < self.top_p <= 1, "top_p", self.top_p, "above 0 and at most 1")
        _require(0 <= self.min_p <= 1, "min_p", self.min_p, "from 0 to 1")
        _require(abs(self.presence_penalty) <= 2, "presence_penalty", self.presence_penalty, "from -2 to 2")
        _require(abs(self.frequency_penalty) <= 2, "frequency_penalty", self.frequency_penalty, "from -2 to 2")
        penalty = self.repetition_penalty
        _require(0 < penalty < math.inf, "repetition_penalty", penalty, "finite and above 0")
        _require(0 <= (self.logprobs or 0) <= 20, "logprobs", self.logprobs, "from 0 to 20")
        _require(len(self.stop) <= 64, "The number of stop strings", len(self.stop), "at most 64")
        for stop in self.stop:
            _require(1 <= len(stop) <= 1024, "The length of a stop string", len(stop), "from 1 to 1,024")

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


@dataclass(frozen=True)
class Limits:
    """What a request is checked against."""

    max_model_len: int
    vocab_size: int
    eos_token_ids: frozenset[int]


@dataclass(frozen=True, eq=False)
class Request:
    """Valid, and with every default settled, so that running it again gives the same tokens."""

    id: str
    prompt: Sequence[int] = field(repr=False)
    sampling: Sampling
    seed: int
    max_len: int
    """Of the prompt and the output together."""
    end_token_ids: frozenset[int]


def new_request(request_id: str, prompt: Sequence[int], sampling: Sampling, limits: Limits) -> Request:
    _require(len(request_id) <= 128, "The length of request_id", len(request_id), "at most 128")
    if not prompt:
        raise InvalidRequestError("The prompt has no tokens.")
    if len(prompt) >= limits.max_model_len:
        raise InvalidRequestError(
            f"The prompt has {len(prompt):,} tokens and this model takes {limits.max_model_len:,}, at least one of "
            "them for the output; shorten it or raise --max-model-len."
        )
    for name, token_ids in (("the prompt", prompt), ("stop_token_ids", sampling.stop_token_ids)):
        for extreme in (min(token_ids, default=0), max(token_ids, default=0)):
            rule = f"from 0 to {limits.vocab_size - 1}"
            _require(0 <= extreme < limits.vocab_size, f"A token id in {name}", extreme, rule)
    return Request(
        id=request_id or secrets.token_hex(8),
        prompt=prompt,
        sampling=sampling,
        seed=secrets.randbits(63) if sampling.seed is None else sampling.seed,
        max_len=min(limits.max_model_len, len(prompt) + (sampling.max_tokens or limits.max_model_len)),
        end_token_ids=frozenset(sampling.stop_token_ids).union(() if sampling.ignore_eos else limits.eos_token_ids),
    )
