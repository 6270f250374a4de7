"""What every API calls for embeddings and scores: texts in, vectors out.

call = await frontend.pooler.to_embed(record, frontend.hold(), texts, PoolOptions())
async with frontend.pooler.run(call) as results: ...
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from phalanx.errors import InvalidRequestError, require
from phalanx.formats.sentence_model import Pooling
from phalanx.scheduler.config import BatchConfig
from phalanx.scheduler.engine.engine import Pooled, Started, Token
from phalanx.scheduler.frontend import vectors
from phalanx.scheduler.frontend.admission import Admission
from phalanx.scheduler.frontend.prompts import INLINE_CHARACTERS, Prompts
from phalanx.scheduler.frontend.variant import ModelVariant
from phalanx.scheduler.request import Request, new_pool_requests
from phalanx.scheduler.runtime.door import Intake, MaskTerms, Parcel, Relay
from phalanx.scheduler.telemetry.call_log import CallRecord
from phalanx.scheduler.telemetry.call_timing import RequestTiming
from phalanx.scheduler.telemetry.counters import Counters
from phalanx.scheduler.text.openai_tokens import OpenAiVocabulary, TokenVocabulary, may_be_openais, read_token_inputs
from phalanx.scheduler.text.pooled_inputs import Fit, PooledInput, PooledInputs

R = TypeVar("R")

MAX_CALL_TOKENS = 1 << 22
_INPUT_CHARACTERS = 50
"""What an input costs besides its text."""


@dataclass(frozen=True)
class PoolOptions:
    """The settings of a call. None leaves one to the model."""

    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    cache_salt: str = ""
    priority: int = 0
    # For embeddings:
    dimensions: int | None = None
    normalize: bool | None = None
    prompt_name: str | None = None
    add_special_tokens: bool = True
    token_vocabulary: TokenVocabulary | None = "model"
    """None works out whose the token ids are."""
    # For scores:
    use_activation: bool = True
    max_tokens_per_query: int = 0
    max_tokens_per_doc: int = 0


@dataclass(frozen=True)
class PoolCall(Generic[R]):
    """A call that has been validated and is ready to run."""

    record: CallRecord
    weights_id: str
    requests: list[Request]
    parcels: Sequence[Parcel]
    """On a gateway, one for each request."""
    parts: Sequence[tuple[int, ...]]
    """For each result, the requests that it is made from."""
    finish: Callable[..., R]
    """Makes a result from the pooled values of those."""

    def token_ids(self, index: int) -> list[int]:
        return [token_id for part in self.parts[index] for token_id in self.requests[part].prompt]


class PoolCalls:
    def __init__(
        self,
        config: BatchConfig,
        door: Intake,
        prompts: Prompts,
        admission: Admission,
        counters: Counters,
        off_loop: Callable[[int, Callable[[], Any]], Awaitable[Any]],
    ) -> None:
        self._config, self._door, self._prompts, self._admission = config, door, prompts, admission
        self._counters, self._off_loop = counters, off_loop
        self._relay = door if isinstance(door, Relay) else None
        self._openais = OpenAiVocabulary()

    async def to_embed(
        self,
        record: CallRecord,
        variant: ModelVariant,
        inputs: Sequence[str] | Sequence[Sequence[int]],
        asked: PoolOptions,
    ) -> PoolCall[vectors.Vector]:
        if (pooling := self._pooling).task != "embed":
            raise InvalidRequestError("This model scores pairs of texts, and makes no embeddings; rerank or score.")
        self._check_count(len(inputs), "inputs", "input")
        dimensions, fit, prompt = _dimensions(pooling, asked.dimensions), self._fit(asked), _prompt(pooling, asked)
        normalize = pooling.normalize if asked.normalize is None else asked.normalize
        are_texts, size = isinstance(inputs[0], str), sum(map(len, inputs))
        openais = None
        if not are_texts:
            _check_total(size, "input")
            may_be = functools.partial(may_be_openais, cast(Sequence[Sequence[int]], inputs))
            if asked.token_vocabulary != "model" and await self._off_loop(size // 10, may_be):
                openais = await self._openais.get()

        def encode() -> Iterator[PooledInput]:
            given: Any = inputs
            if not are_texts:
                listed, vocab_size = list(map(list, given)), self._prompts.limits.vocab_size
                given = read_token_inputs(listed, asked.token_vocabulary, openais, self._inputs, vocab_size)
            if isinstance(given[0], str):
                return self._inputs.of_texts(given, fit, prompt, asked.add_special_tokens)
            if asked.prompt_name:
                raise InvalidRequestError("prompt_name is for texts, and the input is token ids.", "prompt_name")
            return self._inputs.of_tokens(given, fit)

        # OpenAI's tokens become text, which is tokenised twice. A template is compiled at its first use.
        cost = size * (10 if openais else 1) + len(prompt) * len(inputs)
        cost += INLINE_CHARACTERS * pooling.uses_chat_template
        finish = functools.partial(vectors.embedding, dimensions=dimensions, normalize=normalize)
        parts = [(index,) for index in range(len(inputs))]
        return await self._prepare(record, variant, asked, encode, cost, parts, finish, "input")

    async def to_score(
        self,
        record: CallRecord,
        variant: ModelVariant,
        queries: Sequence[str],
        documents: Sequence[str],
        asked: PoolOptions,
    ) -> PoolCall[float]:
        """A model that embeds gives the cosine of the two vectors."""
        pooling, count, fit = self._pooling, len(documents), self._fit(asked)
        self._check_count(count, "documents", "documents")
        rule = f"1, or one for each of the {count:,} documents"
        require(len(queries) in (1, count), "The number of queries", len(queries), rule, "query")
        most_each = asked.max_tokens_per_query, asked.max_tokens_per_doc
        for name, most in zip(("max_tokens_per_query", "max_tokens_per_doc"), most_each, strict=True):
            require(most >= 0, name, most, "at least 0")
        # A query is tokenised once, and then at most a context of it is copied for each document.
        cost = sum(map(len, (*queries, *documents))) + count * min(len(queries[0]), fit.most)
        cost += INLINE_CHARACTERS * self._door.served().tokenizer.has_chat_template
        if pooling.task == "embed":
            self._check_count(count + len(queries), "queries and documents", "documents")
            of_query = _named_prompt(pooling, "query")
            of_document = _named_prompt(pooling, "document", "passage", "corpus")

            def encode() -> Iterator[PooledInput]:
                yield from self._inputs.of_texts(queries, fit, of_query, True, "query", most_each[0])
                yield from self._inputs.of_texts(documents, fit, of_document, True, "document", most_each[1])

            both = [(index % len(queries), len(queries) + index) for index in range(count)]
            cosine = functools.partial(vectors.cosine, dimensions=pooling.dimensions)
            return await self._prepare(record, variant, asked, encode, cost, both, cosine, "documents")
        if pooling.width != 1:
            raise InvalidRequestError(f"This model has {pooling.width} labels, and a score needs a model with one.")

        def encode_pairs() -> Iterator[PooledInput]:
            return self._inputs.of_pairs(queries, documents, fit, _named_prompt(pooling), most_each)

        finish = functools.partial(vectors.score, activation=pooling.activation if asked.use_activation else "identity")
        parts = [(index,) for index in range(count)]
        return await self._prepare(record, variant, asked, encode_pairs, cost, parts, finish, "documents")

    @contextlib.asynccontextmanager
    async def run(self, call: PoolCall[R]) -> AsyncIterator[list[R]]:
        """Entering waits for the results. The call counts as open until the block, which sends them, ends."""
        record, count = call.record, len(call.requests)
        with self._admission.holding(record.tenant, count):
            gathering, submitted = _Gathering(count), []
            try:
                for index, request in enumerate(call.requests):
                    timing = RequestTiming(self._counters, request, record.arrived_at)
                    self._door.submit(request, _VectorListener(gathering, index, timing))
                    submitted.append(request)
                    record.timings.append(timing)
                if self._relay:
                    await self._relay.send(call.requests, call.parcels)
                record.is_accepted = True
                values = await gathering.wait()
            finally:
                self._door.cancel(submitted)

            def finish() -> list[R]:
                return [call.finish(*(values[index] for index in part)) for part in call.parts]

            yield await self._off_loop(_INPUT_CHARACTERS * count, finish)

    @property
    def _pooling(self) -> Pooling:
        if not (pooling := self._door.served().model.pooling):
            raise InvalidRequestError(
                "This model generates text, and gives no embeddings or scores; serve an embedding model or a "
                "reranker, or pool this one's states with --runner pooling."
            )
        return pooling

    @functools.cached_property
    def _inputs(self) -> PooledInputs:
        model, _, tokenizer = self._door.served()
        return PooledInputs(model, self._pooling, tokenizer)

    def _check_count(self, count: int, what: str, field: str) -> None:
        most = self._config.max_queued_requests
        rule = f"from 1 to {most:,}, which is this server's --max-queued-requests"
        require(1 <= count <= most, f"The number of {what}", count, rule, field)

    def _fit(self, asked: PoolOptions) -> Fit:
        most, kept, side = self._prompts.limits.max_model_len, asked.truncate_prompt_tokens, asked.truncation_side
        require(kept is None or kept == -1 or 1 <= kept <= most, "truncate_prompt_tokens", kept, f"-1, or 1 to {most}")
        require(side in (None, "", "left", "right"), "truncation_side", f"{side!r:.40}", "left or right")
        return Fit(kept if kept and kept > 0 else most, kept is not None, side == "left")

    async def _prepare(
        self,
        record: CallRecord,
        variant: ModelVariant,
        asked: PoolOptions,
        encode: Callable[[], Iterable[PooledInput]],
        characters: int,
        parts: Sequence[tuple[int, ...]],
        finish: Callable[..., R],
        field: str,
    ) -> PoolCall[R]:
        limits = self._prompts.limits

        def work() -> PoolCall[R]:
            inputs = _within_total(encode(), field)
            requests = new_pool_requests(
                record.id, inputs, limits, record.tenant, *variant, asked.cache_salt, asked.priority
            )
            terms = MaskTerms(None, False, [False] * len(requests))
            parcels = self._relay.pack(requests, terms) if self._relay else ()
            return PoolCall(record, variant.id, requests, parcels, parts, finish)

        with self._admission.holding(record.tenant, len(parts)):
            call: PoolCall[R] = await self._off_loop(characters + _INPUT_CHARACTERS * len(parts), work)
        return call


def best_first(scores: Sequence[float], top_n: int) -> list[int]:
    """The indices of the highest scores; all of them for a `top_n` of 0. Equal scores keep their order."""
    return sorted(range(len(scores)), key=lambda index: -scores[index])[: top_n or None]


class _Gathering:
    """The values of one call, as they come."""

    def __init__(self, count: int) -> None:
        self._values, self._missing = [b""] * count, count
        self._error: Exception | None = None
        self._is_over = asyncio.Event()

    def add(self, index: int, values: bytes) -> None:
        self._values[index] = values
        self._missing -= 1
        if not self._missing:
            self._is_over.set()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._is_over.set()

    async def wait(self) -> list[bytes]:
        await self._is_over.wait()
        if self._error:
            raise self._error
        return self._values


@dataclass(slots=True, eq=False)
class _VectorListener:
    gathering: _Gathering
    index: int
    timing: RequestTiming

    def on_start(self, started: Started) -> None:
        self.timing.on_scheduled(started)

    def on_output(self, token: Token | Pooled | Exception, now: float) -> None:
        if isinstance(token, Pooled):
            self.timing.on_pooled(now)
            self.gathering.add(self.index, token.values)
        elif isinstance(token, Exception):
            self.gathering.fail(token)
        else:
            self.on_tokens((token.token_id,), now)

    def on_tokens(self, token_ids: Sequence[int], now: float) -> None:
        self.gathering.fail(RuntimeError("A request that pools was given tokens."))


def _within_total(inputs: Iterable[PooledInput], field: str) -> Iterator[PooledInput]:
    """A query counts again with each document, so a small call can have many tokens."""
    total = 0
    for each in inputs:
        _check_total(total := total + len(each[0]), field)
        yield each


def _check_total(tokens: int, field: str) -> None:
    if tokens > MAX_CALL_TOKENS:
        raise InvalidRequestError(f"The inputs have over {MAX_CALL_TOKENS:,} tokens in all; send fewer at once.", field)


def _dimensions(pooling: Pooling, asked: int | None) -> int | None:
    if asked is None:
        return pooling.dimensions
    require(1 <= asked <= pooling.width, "dimensions", asked, f"from 1 to {pooling.width:,}")
    trained = pooling.matryoshka_dimensions
    rule = f"one that the model was trained for: {', '.join(map(str, trained))}"
    require(not trained or asked in (*trained, pooling.width), "dimensions", asked, rule)
    return asked


def _prompt(pooling: Pooling, asked: PoolOptions) -> str:
    if (name := asked.prompt_name) is None:
        return _named_prompt(pooling)
    if name and name not in pooling.prompts:
        known = ", ".join(pooling.prompts) or "none"
        raise InvalidRequestError(f"The model has no prompt named {name[:40]!r}; it has {known}.", "prompt_name")
    return pooling.prompts.get(name, "")


def _named_prompt(pooling: Pooling, *names: str) -> str:
    """The first of these that the model has, or else its default prompt."""
    return next(filter(None, map(pooling.prompts.get, (*names, pooling.default_prompt_name or ""))), "")
