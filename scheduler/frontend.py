"""What every API calls: prompts in, text out.

call = await frontend.prepare(record, prompts, frontend.sampling(given))
async with frontend.generate(call) as deltas:
    async for delta in deltas: ...
"""

import asyncio
import contextlib
import contextvars
import functools
import random
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from phalanx.errors import InvalidRequestError, OverloadedError, UnavailableError
from phalanx.scheduler import tools
from phalanx.scheduler.completion import Completion
from phalanx.scheduler.conversation import Conversation
from phalanx.scheduler.driver import Driver
from phalanx.scheduler.generation import Generation, read_within
from phalanx.scheduler.grammars.guides import Grammars, Guide
from phalanx.scheduler.model import Model
from phalanx.scheduler.placement import Placement
from phalanx.scheduler.records import Record, Records
from phalanx.scheduler.request import Limits, Request, Sampling, check_token_ids, new_requests, require, resume
from phalanx.scheduler.status import describe
from phalanx.scheduler.text import Text
from phalanx.scheduler.timing import Timing

T = TypeVar("T")

Prompt = str | Sequence[int] | Conversation

_INLINE_CHARACTERS = 2_000
_LONG_CHARACTERS = 200_000
_WAITING_CHARACTERS = 128 << 20
_MAX_DETOKENIZED = _MAX_SCORED = 1 << 20


class Served(NamedTuple):
    model: Model
    placement: Placement
    text: Text


@dataclass(frozen=True)
class Call:
    """Checked, and ready to run."""

    record: Record
    completions: list[Completion]
    """n for each prompt in turn."""
    weights_id: str

    @property
    def id(self) -> str:
        return self.record.id

    @functools.cached_property
    def requests(self) -> list[Request]:
        return [completion.request for completion in self.completions]


class Frontend:
    def __init__(self, driver: Driver) -> None:
        self.config = driver.config
        self.records = Records(driver.config, driver.stats)
        self._driver = driver
        # Huge prompts queue apart, so that they delay only each other.
        self._tokenizers = ThreadPoolExecutor(2, "tokenize"), ThreadPoolExecutor(1, "tokenize-long")
        self._waiting_characters = [0, 0]
        self._open = 0
        """Completions, from before they are tokenised until they have been read."""
        self._idle = asyncio.Event()
        self._seeds = None if self.config.seed is None else random.Random(self.config.seed)
        self._grammars: Grammars | None = None

    @property
    def ready(self) -> bool:
        return self._driver.ready

    def status(self) -> dict[str, Any]:
        return describe(self._driver)

    def metrics(self) -> bytes:
        from phalanx.scheduler.metrics import render

        return render(self._driver)

    @property
    def max_seqs(self) -> int:
        return self._driver.lifecycle.limits.max_seqs

    def served(self) -> Served:
        lifecycle, text = self._driver.lifecycle, self._driver.text
        if not (lifecycle.has_served and lifecycle.model and lifecycle.placement and text):
            raise UnavailableError(self._driver.engine.refusal)
        return Served(lifecycle.model, lifecycle.placement, text)

    def sampling(self, given: Mapping[str, Any], model_defaults: bool = True) -> Sampling:
        """From the fields of `Sampling` that a caller has set."""
        defaults = self.served().model.sampling_defaults if model_defaults else {}
        if given.get("min_tokens", 0) > defaults.get("max_tokens", 0):
            defaults = {name: value for name, value in defaults.items() if name != "max_tokens"}
        return Sampling(**{**defaults, **given})

    async def tokenize(self, prompt: str | Conversation, add_special_tokens: bool | None = None) -> list[int]:
        """The result may be longer than the context."""
        self.served()
        return list(await self.off_loop(_size(prompt), lambda: self._encode(prompt, add_special_tokens, None)))

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        model, _, text = self.served()
        count = len(token_ids)
        require(count <= _MAX_DETOKENIZED, "The number of tokens", count, f"at most {_MAX_DETOKENIZED:,}")

        def work() -> str:
            check_token_ids("the request", token_ids, model.vocab_size)
            return text.decode(token_ids)

        return await self.off_loop(count, work)

    async def prepare(
        self,
        record: Record,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        add_special_tokens: bool | None = None,
        resumed: Sequence[int] = (),
    ) -> Call:
        """Only a single prompt may be a conversation."""
        limits, count, most = self._limits, len(prompts) * sampling.n, self.config.max_queued_requests
        require(1 <= count <= most, "The number of prompts times n", count, f"from 1 to {most:,}")
        record.sampling, new_reader = sampling, None

        def work() -> list[Completion]:
            encoded = (self._encode(prompt, add_special_tokens, sampling) for prompt in prompts)
            firsts = new_requests(record.id, encoded, sampling, limits, self._seeds)
            requests = (replace(first, seed=first.seed + i) for first in firsts for i in range(sampling.n))
            text = self.served().text
            return [
                Completion(i, resume(request, resumed, limits), text, new_reader) for i, request in enumerate(requests)
            ]

        with self._opening(count):
            if isinstance(prompts[0], Conversation):
                plan = functools.partial(tools.plan_calls, prompts[0], sampling, self._tool_format)
                sampling, new_reader = await self.off_loop(_INLINE_CHARACTERS, plan) if prompts[0].tools else plan()
            size = sum(map(_size, prompts)) + 50 * (count + len(resumed)) + _settings_size(sampling)
            call = Call(record, await self.off_loop(size, work), self.served().placement.weights_id)
            # The caller's own lists are far larger than what its requests keep of them.
            sampling = record.sampling = call.requests[0].sampling
            if sampling.prompt_logprobs is not None:
                scored = sum(len(request.prompt) for request in call.requests)
                require(
                    scored <= _MAX_SCORED,
                    "With prompt_logprobs, prompt tokens times n",
                    scored,
                    f"at most {_MAX_SCORED:,}",
                )
            if sampling.constraint:
                with contextlib.closing(Guide(self._started_grammars(), sampling.constraint)) as trial:
                    await trial.advance(list(resumed))
        return call

    @contextlib.asynccontextmanager
    async def generate(self, call: Call) -> AsyncIterator[Generation]:
        """Entering queues the call, or raises. Leaving cancels what is left of it."""
        generation = Generation(self._driver, self._started_grammars())
        with self._opening(len(call.requests)), contextlib.closing(generation):
            for completion in call.completions:
                timing = Timing(self._driver.stats, completion.request, call.record.arrived_at)
                generation.start(completion, timing)
                call.record.timings.append(timing)
            call.record.is_accepted = True
            async with read_within(generation, self.config.send_timeout_s):
                yield generation

    async def off_loop(self, characters: int, work: Callable[[], T]) -> T:
        """Does work on this much text, in a thread unless it is quick."""
        if characters < _INLINE_CHARACTERS:
            return work()
        lane = int(characters > _LONG_CHARACTERS)
        if self._waiting_characters[lane] > _WAITING_CHARACTERS:
            raise OverloadedError("Too much text is waiting to be tokenised; try later.")
        self._waiting_characters[lane] += characters
        try:
            in_context = functools.partial(contextvars.copy_context().run, work)
            return await asyncio.get_running_loop().run_in_executor(self._tokenizers[lane], in_context)
        finally:
            self._waiting_characters[lane] -= characters

    async def close(self, timeout_s: float) -> None:
        """Waits for readers first: a request is over for the engine before its last tokens have been sent."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._open:
                    self._idle.clear()
                    await self._idle.wait()
        for executor in self._tokenizers:
            executor.shutdown(wait=False, cancel_futures=True)
        if self._grammars:
            await self._grammars.close()

    @functools.cached_property
    def _limits(self) -> Limits:
        model, placement, _ = self.served()
        return Limits(placement.max_model_len, model.vocab_size, model.eos_token_ids)

    @functools.cached_property
    def _tool_format(self) -> str | None:
        return self.config.tool_call_parser or tools.detect_format(self.served().text.pretrained.chat_template)

    def _started_grammars(self) -> Grammars:
        self._grammars = self._grammars or Grammars(self.served().text, self._limits)
        return self._grammars

    @contextlib.contextmanager
    def _opening(self, count: int) -> Iterator[None]:
        """Bounds what the engine's queue does not: calls that are being prepared, or are finished and unread."""
        if self._open + count > 2 * (self.config.max_queued_requests + self.max_seqs):
            raise OverloadedError(f"{self._open:,} requests are open; try later, or raise --max-queued-requests.")
        self._open += count
        try:
            yield
        finally:
            self._open -= count
            self._idle.set()

    def _encode(self, prompt: Prompt, add_special_tokens: bool | None, to_run: Sampling | None) -> Sequence[int]:
        text, is_chat = self.served().text, isinstance(prompt, Conversation)
        if isinstance(prompt, Conversation):
            prompt = text.render(prompt)
        if not isinstance(prompt, str):
            return prompt
        if to_run and not prompt:
            raise InvalidRequestError("The prompt is empty.")
        # Tokenising takes hundreds of bytes for each character, so what cannot fit is not tokenised.
        if to_run and len(prompt) > (most := self._limits.max_model_len * text.longest_token + _LONG_CHARACTERS):
            if not to_run.truncate_prompt_tokens:
                raise self._limits.too_long(
                    f"{len(prompt):,} characters, over {len(prompt) // text.longest_token:,} tokens"
                )
            prompt = prompt[-most:]
        return text.encode(prompt, not is_chat if add_special_tokens is None else add_special_tokens)


def _size(prompt: Prompt) -> int:
    if isinstance(prompt, Conversation):
        # Never inline: a template is compiled on its first use.
        return _INLINE_CHARACTERS + 32 * len(prompt.messages) + prompt.characters
    return len(prompt)


def _settings_size(sampling: Sampling) -> int:
    """As characters to tokenise, each of which is far more work than one of a constraint's text."""
    text = sum(map(len, sampling.stop)) + (len(sampling.constraint.text) if sampling.constraint else 0)
    return len(sampling.stop_token_ids) + len(sampling.logit_bias) + text // 50
