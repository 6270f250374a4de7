"""The one request type that every API makes, and its validation."""

import hashlib
import math
import random
import secrets
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from phalanx.errors import InvalidRequestError
from phalanx.protos import MAX_LOGPROBS
from phalanx.scheduler.image import PlacedImage
from phalanx.scheduler.token_sets import token_set

MAX_N = 128
_SEED_BITS = 52
"""With a completion's index added, a drawn seed is still exact as a double, which is all that JavaScript has."""
_GREEDY_BELOW = 1e-5
_MAX_LISTED_TOKENS = _MAX_BAD_WORDS = 1024
_MAX_CONSTRAINT = 1 << 20


def require(holds: bool, name: str, value: object, rule: str, field: str = "") -> None:
    """By default the field is the name's last word."""
    if not holds:
        shown = f"{value:g}" if isinstance(value, float) else value
        raise InvalidRequestError(f"{name} is {shown}; it must be {rule}.", field or name.rpartition(" ")[2])


def check_token_ids(name: str, token_ids: Collection[int], vocab_size: int) -> None:
    for extreme in (min(token_ids, default=0), max(token_ids, default=0)):
        require(0 <= extreme < vocab_size, f"A token id in {name}", extreme, f"from 0 to {vocab_size - 1}")


@dataclass(frozen=True)
class Constraint:
    """What the output must match. The text of a choice is a JSON list, and a grammar is in Lark or GBNF."""

    kind: Literal["json_schema", "regex", "choice", "grammar", "tools"]
    text: str
    or_calls: str = ""
    """The text of a constraint of the kind "tools", which the output may match instead."""

    def __post_init__(self) -> None:
        size = len(self.text)
        require(
            size <= _MAX_CONSTRAINT,
            f"The length of the {self.kind}",
            size,
            f"at most {_MAX_CONSTRAINT:,}",
            "constraint",
        )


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

    @property
    def is_sifted(self) -> bool:
        return bool(self.bad_words or self.allowed_token_ids)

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

    def too_long(self, tokens: str) -> InvalidRequestError:
        # LiteLLM and LangChain know an overflow by the opening words and by the name in brackets.
        return InvalidRequestError(
            f"This model's maximum context length is {self.max_model_len} tokens, at least one of them for the output, "
            f"and the prompt has {tokens} (context_length_exceeded); shorten it or raise --max-model-len.",
            "prompt",
        )


class Illustrated(NamedTuple):
    """A prompt with its images' tokens in place."""

    token_ids: Sequence[int]
    images: tuple[PlacedImage, ...] = ()


class Biases(NamedTuple):
    """What is added to some logits, packed as a step has it."""

    token_ids: bytes
    values: bytes

    @classmethod
    def of(cls, biases: Mapping[int, float]) -> "Biases | None":
        return cls(array("i", biases).tobytes(), array("f", biases.values()).tobytes()) if biases else None


@dataclass(frozen=True, eq=False)
class Shared:
    """What all the completions of a call have in common, worked out once. Its identity stands for the call."""

    end_token_ids: Set[int]
    biases: Biases | None
    early_biases: Biases | None
    """For a completion that is short of min_tokens, which must not end."""
    mask_bytes: int
    """0 unless each token waits for a mask."""
    salt: bytes
    """What its prefix-cache keys begin from."""
    digest: bytes


@dataclass(frozen=True, eq=False)
class Request:
    """One completion. Valid, and with every default settled, so that running it again gives the same tokens.

    The completions of a prompt differ only in their seeds, and hold everything else once.
    """

    id: str
    prompt: "array[int]" = field(repr=False)
    sampling: Sampling
    seed: int
    max_len: int
    """The most tokens that the prompt and the output may have together."""
    shared: Shared = field(repr=False)
    fingerprint: bytes
    """Equal for requests with the same prompt and settings."""
    penalised_prompt: "array[int]" = field(repr=False)
    """The prompt's distinct tokens, if there is a repetition penalty. The other penalties count only the output."""
    prompt_keys: dict[int, list[bytes]] = field(default_factory=dict, repr=False)
    """For sequences to keep the prefix-cache keys of the prompt's blocks in."""
    resumed: Sequence[int] = field(default=(), repr=False)
    """Output that its caller already has, from another server."""
    images: tuple[PlacedImage, ...] = field(default=(), repr=False)
    images_end: int = 0
    """Where the last of them stops."""
    rope_shift: int = 0
    """How far RoPE's positions trail the tokens' own from there on."""

    @property
    def end_token_ids(self) -> Set[int]:
        return self.shared.end_token_ids


def new_request(
    request_id: str,
    prompt: Sequence[int] | Illustrated,
    sampling: Sampling,
    limits: Limits,
    seeds: random.Random | None = None,
) -> Request:
    return new_requests(request_id, [prompt], sampling, limits, seeds)[0]


def new_requests(
    request_id: str,
    prompts: Iterable[Sequence[int] | Illustrated],
    sampling: Sampling,
    limits: Limits,
    seeds: random.Random | None,
) -> list[Request]:
    """The first completion of each of a call's prompts."""
    require(len(request_id) <= 128, "The length of request_id", len(request_id), "at most 128")
    for name in ("stop_token_ids", "allowed_token_ids"):
        count = len(listed := getattr(sampling, name))
        require(count <= limits.vocab_size, f"The number of {name}", count, "at most the vocabulary's size")
        check_token_ids(name, listed, limits.vocab_size)
        sampling = replace(sampling, **{name: token_set(listed)})  # type: ignore[arg-type]
    check_token_ids("logit_bias", sampling.logit_bias, limits.vocab_size)
    shared, requests = _share(sampling, limits), []
    for given in prompts:
        prompt, images = _fit(given if isinstance(given, Illustrated) else Illustrated(given), sampling, limits)
        contents = b"".join([prompt.tobytes(), *(placed.image.digest for placed in images)])
        penalised = set(prompt) if sampling.repetition_penalty != 1 else set()
        request = Request(
            id=request_id or secrets.token_hex(8),
            prompt=prompt,
            sampling=sampling,
            seed=(seeds or secrets.SystemRandom()).getrandbits(_SEED_BITS) if sampling.seed is None else sampling.seed,
            max_len=min(limits.max_model_len, len(prompt) + (sampling.max_tokens or limits.max_model_len)),
            shared=shared,
            fingerprint=hashlib.blake2b(contents, key=shared.digest, digest_size=16).digest(),
            penalised_prompt=array("i", sorted(token_id for token_id in penalised if token_id < limits.vocab_size)),
            images=images,
            images_end=images[-1].stop if images else 0,
            rope_shift=sum(placed.image.saved_positions for placed in images),
        )
        requests.append(request)
    return requests


def _share(sampling: Sampling, limits: Limits) -> Shared:
    # A grammar that is complete allows nothing but an end token.
    eos_token_ids = () if sampling.ignore_eos and not sampling.constraint else limits.eos_token_ids
    end_token_ids = token_set([*sampling.stop_token_ids, *eos_token_ids])
    bans = dict.fromkeys(end_token_ids if sampling.min_tokens else (), -math.inf)
    return Shared(
        end_token_ids=end_token_ids,
        biases=Biases.of(sampling.logit_bias),
        early_biases=Biases.of({**sampling.logit_bias, **bans}),
        mask_bytes=4 * -(-limits.vocab_size // 32) if sampling.constraint or sampling.is_sifted else 0,
        salt=hashlib.sha256(sampling.cache_salt.encode(errors="surrogatepass")).digest(),
        digest=hashlib.blake2b(repr(sampling).encode()).digest(),
    )


def _fit(given: Illustrated, sampling: Sampling, limits: Limits) -> "tuple[array[int], tuple[PlacedImage, ...]]":
    prompt, images = given
    if kept := sampling.truncate_prompt_tokens:
        prompt = prompt[-kept:] if kept > 0 else prompt[-max(1, limits.max_model_len - (sampling.max_tokens or 1)) :]
        images = tuple(placed._replace(start=placed.start + len(prompt) - len(given.token_ids)) for placed in images)
        if any(placed.start < 0 < placed.stop for placed in images):
            raise InvalidRequestError(
                "truncate_prompt_tokens would cut through an image; keep more tokens, or fewer.",
                "truncate_prompt_tokens",
            )
        images = tuple(placed for placed in images if placed.start >= 0)
    if not prompt:
        raise InvalidRequestError("The prompt has no tokens.", "prompt")
    if len(prompt) >= limits.max_model_len:
        raise limits.too_long(f"{len(prompt):,} tokens")
    # Molmo's image tokens are past the end of its vocabulary: it reads them, and never writes one.
    for start, stop in zip([0, *(p.stop for p in images)], [*(p.start for p in images), len(prompt)], strict=True):
        check_token_ids("the prompt", prompt[start:stop] if images else prompt, limits.vocab_size)
    if images and sampling.prompt_logprobs is not None and max(prompt) >= limits.vocab_size:
        raise InvalidRequestError(
            "This model gives no probability to an image's tokens; leave prompt_logprobs out.", "prompt_logprobs"
        )
    return array("i", prompt), images


def resume(request: Request, token_ids: Sequence[int], limits: Limits) -> Request:
    if not token_ids:
        return request
    require(request.sampling.n == 1, "With resume_token_ids, n", request.sampling.n, "1")
    room = request.max_len - len(request.prompt)
    require(
        len(token_ids) < room, "The number of resume_token_ids", len(token_ids), f"below the limit of {room:,} tokens"
    )
    check_token_ids("resume_token_ids", token_ids, limits.vocab_size)
    if not request.end_token_ids.isdisjoint(token_ids):
        raise InvalidRequestError("resume_token_ids has an end token, so the completion is over.", "resume_token_ids")
    # The prompt's log-probabilities came with the first token.
    return replace(request, resumed=array("i", token_ids), sampling=replace(request.sampling, prompt_logprobs=None))
