"""Declares each sampling field once: its type, default, description and range.

The scheduler's `Sampling`, the HTTP bodies and the offline `SamplingParams` take their fields from `SamplingOptions`.
A new field also needs a line in inference.proto, and a row in step_columns.py if the sampler's kernels read it.
"""

# ruff: noqa: RUF009
import copy
import dataclasses
import math
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

from phalanx.errors import require
from phalanx.protos import MAX_LOGPROBS

T = TypeVar("T")
Check = Callable[[str, Any], None]
"""Takes a field's name and value, and raises `InvalidRequestError` if the value is out of range."""

Int32 = Annotated[int, "32 bits"]
Float32 = Annotated[float, "32 bits"]
"""Marks a number whose range is open-ended. HTTP then limits it to 32 bits, as gRPC's messages do."""

MAX_N = 128
_MAX_BIASES = _MAX_BAD_WORDS = 1024
_GREEDY_BELOW = 1e-5


def _option(default: T, description: str, check: Check | None = None) -> T:
    metadata = {"default": default, "description": description, "check": check}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def _must_be(rule: str, holds: Callable[[Any], bool]) -> Check:
    """Write `holds` so that NaN fails it."""
    return lambda name, value: require(holds(value), name, value, rule)


def _between(least: int, most: int) -> Check:
    return _must_be(f"from {least} to {most}", lambda value: least <= value <= most)


_INT64 = _must_be("a signed 64-bit integer", lambda value: -(2**63) <= value < 2**63)


def _check_stop(name: str, stops: Sequence[str]) -> None:
    require(len(stops) <= 64, "The number of stop strings", len(stops), "at most 64", name)
    for stop in stops:
        require(1 <= len(stop) <= 1024, "The length of a stop string", len(stop), "from 1 to 1,024", name)


def check_bias_count(biases: Collection[Any]) -> None:
    require(len(biases) <= _MAX_BIASES, "The size of logit_bias", len(biases), f"at most {_MAX_BIASES:,}")


def _check_biases(name: str, biases: Mapping[int, float]) -> None:
    check_bias_count(biases)
    for bias in biases.values():
        require(abs(bias) <= 100, f"A value of {name}", bias, "from -100 to 100")


def _check_bad_words(name: str, words: Sequence[str]) -> None:
    require(len(words) <= _MAX_BAD_WORDS, f"The number of {name}", len(words), f"at most {_MAX_BAD_WORDS:,}")
    for length in (len(word.strip()) for word in words):
        require(1 <= length <= 256, f"The length of one of {name}", length, "from 1 to 256")


@dataclasses.dataclass(frozen=True)
class SamplingOptions:
    """Checks every range that does not depend on the model."""

    max_tokens: Int32 | None = _option(None, "The most tokens to generate.", _must_be("at least 1", lambda n: n >= 1))
    temperature: Float32 = _option(
        1, "Divides the logits. 0 is greedy.", _must_be("finite, and 0 or more", lambda t: 0 <= t < math.inf)
    )
    top_k: Int32 = _option(
        0, "Keeps the k likeliest tokens.", _must_be("positive, or 0 or -1 to keep all", lambda k: k >= -1)
    )
    top_p: float = _option(
        1, "Keeps the likeliest tokens up to this probability.", _must_be("above 0 and at most 1", lambda p: 0 < p <= 1)
    )
    min_p: float = _option(0, "Drops tokens less likely than this fraction of the likeliest.", _between(0, 1))
    seed: int | None = _option(None, "The same seed and request give the same tokens.", _INT64)
    ignore_eos: bool = _option(False, "Carries on past the model's end tokens.")
    stop: Sequence[str] = _option((), "Ends the text before the first of these strings.", _check_stop)
    stop_token_ids: Collection[int] = _option((), "Ends the completion at any of these tokens.")
    presence_penalty: float = _option(0, "Subtracted from the logit of each token already generated.", _between(-2, 2))
    frequency_penalty: float = _option(0, "Subtracted from a token's logit each time it is generated.", _between(-2, 2))
    repetition_penalty: Float32 = _option(
        1, "Above 1, penalises prompt and output tokens.", _must_be("finite and above 0", lambda p: 0 < p < math.inf)
    )
    logprobs: int | None = _option(None, "Top log-probabilities for each output token.", _between(0, MAX_LOGPROBS))
    prompt_logprobs: int | None = _option(None, "Top log-probabilities per prompt token.", _between(0, MAX_LOGPROBS))
    n: int = _option(1, "The number of completions. Completion i uses seed + i.", _between(1, MAX_N))
    min_tokens: Int32 = _option(0, "No end token or stop takes effect before this many tokens.")
    logit_bias: Mapping[int, float] = _option({}, "Added to the logits of these tokens.", _check_biases)
    include_stop_str_in_output: bool = _option(False, "Keeps the stop string or stop token at the end of the text.")
    skip_special_tokens: bool = _option(True, "Leaves special tokens out of the text.")
    truncate_prompt_tokens: Int32 | None = _option(
        None, "Keeps the prompt's last n tokens.", _must_be("positive, or -1", lambda n: n >= 1 or n == -1)
    )
    bad_words: Sequence[str] = _option((), "The output never has the tokens of one of these.", _check_bad_words)
    allowed_token_ids: Collection[int] = _option((), "If any are given, only these tokens are sampled.")
    cache_salt: str = _option(
        "",
        "Requests share the prefix cache only if they have the same salt.",
        lambda name, salt: require(len(salt) <= 1024, f"The length of {name}", len(salt), "at most 1,024"),
    )
    priority: int = _option(0, "With --scheduling-policy priority, the lowest runs first.", _INT64)
    thinking_token_budget: Int32 | None = _option(
        None,
        "The thought is closed after this many tokens.",
        _must_be("from 0 to 2^31 - 1, or -1 for no limit", lambda n: -1 <= n < 2**31),
    )

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            if option.check and (value := getattr(self, name)) is not option.default:
                option.check(name, value)
        most = self.max_tokens or math.inf
        require(0 <= self.min_tokens <= most, "min_tokens", self.min_tokens, "from 0 to max_tokens")

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW


class Option(NamedTuple):
    kind: Any
    """The field's type, without `| None`."""
    default: Any
    description: str
    check: Check | None


def _without_none(kind: Any) -> Any:
    return typing.get_args(kind)[0] if types.NoneType in typing.get_args(kind) else kind


OPTIONS = {f.name: Option(_without_none(f.type), **f.metadata) for f in dataclasses.fields(SamplingOptions)}
