"""The one request type that every API makes, and its validation."""

import hashlib
import math
import random
import secrets
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from phalanx.errors import InvalidRequestError, require
from phalanx.formats.peft import Adapter
from phalanx.scheduler.image import PlacedImage
from phalanx.scheduler.sampling import Sampling
from phalanx.scheduler.token_sets import token_set

_SEED_BITS = 52
"""With a completion's index added, a drawn seed is still exact as a double, which is all that JavaScript has."""


def check_token_ids(name: str, token_ids: Collection[int], vocab_size: int) -> None:
    if token_ids and ((extreme := min(token_ids)) < 0 or (extreme := max(token_ids)) >= vocab_size):
        require(False, f"A token id in {name}", extreme, f"from 0 to {vocab_size - 1}")


def cache_scope(tenant: str, cache_salt: str = "") -> str:
    """Requests share cached prefixes and images only within one scope. No salt can spell another tenant's scope."""
    return f"{len(tenant)}:{tenant}{cache_salt}"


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


class Pool(NamedTuple):
    """The task of a request whose one output is a vector, made from its prompt's hidden states."""

    first_position: int = 0
    """The first position that pooling reads. The prefix cache may supply all before it.

    So for a model that pools only the last token, this is the prompt's length less 1.
    """
    second_segment_start: int = 0
    """Where token type 1 starts, in a pair of texts. 0 if every token has type 0."""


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

    tenant: str
    """The name of its caller's API key. Empty on a server with no keys."""
    end_token_ids: Set[int]
    biases: Biases | None
    early_biases: Biases | None
    """For a completion that is short of min_tokens, which must not end."""
    mask_bytes: int
    """0 unless some of its tokens may wait for a mask."""
    salt: bytes
    """What its prefix-cache keys begin from. It covers the tenant, `cache_salt`, the weights and the adapter."""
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
    """Equal for requests with the same tenant, prompt and settings, so that a ban tells no tenant what another sent."""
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
    weights_id: str = ""
    """The set of weights that it runs on from start to end. Empty for whichever set the ranks hold alone."""
    adapter: Adapter | None = field(default=None, repr=False)
    """Held here, so that unloading or replacing the adapter's name changes nothing for this request."""
    task: Pool | None = None
    """None for a request that generates tokens."""


def new_request(
    request_id: str,
    prompt: Sequence[int] | Illustrated,
    sampling: Sampling,
    limits: Limits,
    seeds: random.Random | None = None,
    tenant: str = "",
    weights_id: str = "",
    adapter: Adapter | None = None,
) -> Request:
    return new_requests(request_id, [prompt], sampling, limits, seeds, tenant, weights_id, adapter)[0]


def new_requests(
    request_id: str,
    prompts: Iterable[Sequence[int] | Illustrated],
    sampling: Sampling,
    limits: Limits,
    seeds: random.Random | None,
    tenant: str = "",
    weights_id: str = "",
    adapter: Adapter | None = None,
) -> list[Request]:
    """The first completion of each of a call's prompts."""
    _check_id(request_id)
    for name in ("stop_token_ids", "allowed_token_ids"):
        if count := len(listed := getattr(sampling, name)):
            require(count <= limits.vocab_size, f"The number of {name}", count, "at most the vocabulary's size")
            check_token_ids(name, listed, limits.vocab_size)
    sampling = sampling.with_token_sets()
    check_token_ids("logit_bias", sampling.logit_bias, limits.vocab_size)
    shared, requests = _share(sampling, limits, tenant, weights_id, adapter), []
    draw = seeds.getrandbits if seeds else secrets.randbits
    for given in prompts:
        prompt, images = _fit(given if isinstance(given, Illustrated) else Illustrated(given), sampling, limits)
        contents = b"".join([prompt.tobytes(), *(placed.image.digest for placed in images)])
        penalised = set(prompt) if sampling.repetition_penalty != 1 else set()
        request = Request(
            id=request_id or secrets.token_hex(8),
            prompt=prompt,
            sampling=sampling,
            seed=draw(_SEED_BITS) if sampling.seed is None else sampling.seed,
            max_len=min(limits.max_model_len, len(prompt) + (sampling.max_tokens or limits.max_model_len)),
            shared=shared,
            fingerprint=hashlib.blake2b(contents, key=shared.digest, digest_size=16).digest(),
            penalised_prompt=array("i", sorted(token_id for token_id in penalised if token_id < limits.vocab_size)),
            images=images,
            images_end=images[-1].stop if images else 0,
            rope_shift=sum(placed.image.saved_positions for placed in images),
            weights_id=weights_id,
            adapter=adapter,
        )
        requests.append(request)
    return requests


def new_pool_requests(
    request_id: str,
    inputs: Iterable[tuple[Sequence[int], Pool]],
    limits: Limits,
    tenant: str = "",
    weights_id: str = "",
    adapter: Adapter | None = None,
    cache_salt: str = "",
    priority: int = 0,
) -> list[Request]:
    """A request for each of a call's inputs. An input has no output tokens, so it may fill the whole context."""
    _check_id(request_id)
    sampling = Sampling(max_tokens=1, seed=0, cache_salt=cache_salt, priority=priority)
    shared, requests = _share(sampling, limits, tenant, weights_id, adapter), []
    request_id, no_tokens = request_id or secrets.token_hex(8), array("i")
    for token_ids, task in inputs:
        if not (length := len(token_ids)):
            raise InvalidRequestError("An input has no tokens.", "input")
        if length > limits.max_model_len:
            raise InvalidRequestError(
                f"This model's maximum context length is {limits.max_model_len} tokens, and an input has {length:,} "
                "(context_length_exceeded); shorten it, or set truncate_prompt_tokens.",
                "input",
            )
        check_token_ids("an input", token_ids, limits.vocab_size)
        first, second = task
        require(0 <= first < length, "The first position to pool", first, f"from 0 to {length - 1}", "input")
        require(0 <= second <= length, "The start of the second text", second, f"from 0 to {length}", "input")
        prompt = array("i", token_ids)
        contents = array("i", task).tobytes() + prompt.tobytes()
        request = Request(
            id=request_id,
            prompt=prompt,
            sampling=sampling,
            seed=0,
            max_len=length + 1,
            shared=shared,
            fingerprint=hashlib.blake2b(contents, key=shared.digest, digest_size=16, person=b"pool").digest(),
            penalised_prompt=no_tokens,
            weights_id=weights_id,
            adapter=adapter,
            task=task,
        )
        requests.append(request)
    return requests


def _check_id(request_id: str) -> None:
    require(len(request_id) <= 128, "The length of request_id", len(request_id), "at most 128")


def _share(sampling: Sampling, limits: Limits, tenant: str, weights_id: str, adapter: Adapter | None) -> Shared:
    # A grammar that is complete allows nothing but an end token.
    eos_token_ids = () if sampling.ignore_eos and not sampling.constraint else limits.eos_token_ids
    end_token_ids = token_set([*sampling.stop_token_ids, *eos_token_ids])
    bans = dict.fromkeys(end_token_ids if sampling.min_tokens else (), -math.inf)
    scope = cache_scope(tenant, sampling.cache_salt).encode(errors="surrogatepass")
    # Keys and values depend on these as much as on the tokens.
    weights = repr((weights_id, adapter and adapter.digest)).encode()
    return Shared(
        tenant=tenant,
        end_token_ids=end_token_ids,
        biases=(biases := Biases.of(sampling.logit_bias)),
        early_biases=Biases.of({**sampling.logit_bias, **bans}) if bans else biases,
        mask_bytes=4 * -(-limits.vocab_size // 32) if sampling.unmasked_tokens is not None else 0,
        salt=hashlib.sha256(hashlib.sha256(weights).digest() + scope).digest(),
        digest=hashlib.blake2b(weights + repr((tenant, sampling)).encode()).digest(),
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
    # A message's field makes its numbers anew each time that it is read.
    prompt = prompt[:]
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
    return carry_on(request, token_ids, limits)


def carry_on(request: Request, token_ids: Sequence[int], limits: Limits) -> Request:
    """The same completion, after the tokens that another server gave. It may be one of several."""
    room = request.max_len - len(request.prompt)
    require(
        len(token_ids) < room, "The number of resume_token_ids", len(token_ids), f"below the limit of {room:,} tokens"
    )
    check_token_ids("resume_token_ids", token_ids, limits.vocab_size)
    if not request.shared.end_token_ids.isdisjoint(token_ids):
        raise InvalidRequestError("resume_token_ids has an end token, so the completion is over.", "resume_token_ids")
    # The prompt's log-probabilities came with the first token.
    return replace(request, resumed=array("i", token_ids), sampling=replace(request.sampling, prompt_logprobs=None))
