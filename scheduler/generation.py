"""The completions of one call, while they run."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from dataclasses import dataclass
from time import monotonic
from typing import Self

from phalanx.errors import DeadlineError, PhalanxError
from phalanx.scheduler.completion import Completion, Delta
from phalanx.scheduler.driver import Driver
from phalanx.scheduler.engine import Token
from phalanx.scheduler.grammars.guides import Grammars, Guide
from phalanx.scheduler.sequence import Sequence
from phalanx.scheduler.timing import Timing


@dataclass(slots=True, eq=False)
class _Listener:
    """The way of every token, which troubles the generation only if there is something to do."""

    generation: "Generation"
    completion: Completion
    timing: Timing
    to_guide: asyncio.Queue[int] | None = None

    def on_output(self, output: Token | PhalanxError, now: float) -> None:
        if not isinstance(output, Token):
            return self.generation.fail(output)
        try:
            finish_reason = self.completion.add(output)
        except Exception as error:
            return self.generation.fail(error)
        self.timing.on_token(now)
        if not self.completion.is_unread:
            self.generation.announce(self.completion, is_first=self.timing.tokens == 1)
        if finish_reason:
            self.timing.on_finish(finish_reason)
            self.generation.finish(self.completion.index)
        elif self.to_guide:
            self.to_guide.put_nowait(output.token_id)


class Generation:
    """An iterator of deltas, which ends once every completion has had one with a finish reason.

    A reader that has fallen behind gets all that it missed in one delta.
    """

    def __init__(self, driver: Driver, grammars: Grammars) -> None:
        self.left_at: float | None = None
        """When the reader left with a delta, if it has not come back for the next."""
        self._driver = driver
        self._grammars = grammars
        self._running: dict[int, Sequence] = {}
        self._guides: dict[int, asyncio.Task[None]] = {}
        self._unread: dict[int, tuple[Completion, Sequence]] = {}
        self._due: dict[int, None] = {}
        """Those of the unread whose turn has come, in order."""
        self._error: Exception | None = None
        self._news: asyncio.Future[None] | None = None

    def start(self, completion: Completion, timing: Timing) -> None:
        request, listener = completion.request, _Listener(self, completion, timing)
        sequence = self._running[completion.index] = self._driver.submit(request, listener.on_output, timing)
        if constraint := request.sampling.constraint:
            listener.to_guide = asyncio.Queue()
            following = self._follow(sequence, Guide(self._grammars, constraint), listener.to_guide)
            self._guides[completion.index] = asyncio.create_task(following)

    def close(self) -> None:
        """Cancels what is still running."""
        self._end(list(self._running))
        self._wake_reader()

    async def whole(self) -> list[Delta]:
        """Each completion in one delta, by index."""
        while self._running:
            await self._next_news()
        if self._error:
            raise self._error
        return [completion.take(sequence) for _, (completion, sequence) in sorted(self._unread.items())]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        self.left_at = None
        while self._running and not self._due:
            await self._next_news()
        if not self._unread:
            raise self._error or StopAsyncIteration
        self.left_at = monotonic()
        self._due.pop(index := next(iter(self._due or self._unread)), None)
        completion, sequence = self._unread.pop(index)
        return completion.take(sequence)

    def announce(self, completion: Completion, is_first: bool) -> None:
        """A first token does not wait its turn, and nor does a last."""
        index, completion.is_unread = completion.index, True
        self._unread[index] = completion, self._running[index]
        if is_first:
            self._make_due(index)
        else:
            self._driver.pacer.add(functools.partial(self._make_due, index))

    def finish(self, index: int) -> None:
        self._end([index])
        self._make_due(index)

    def fail(self, error: Exception) -> None:
        self._error = error
        self.close()

    def _make_due(self, index: int) -> None:
        if index in self._unread:
            self._due[index] = None
            self._wake_reader()

    def _next_news(self) -> asyncio.Future[None]:
        self._news = asyncio.Future()
        return self._news

    def _wake_reader(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)

    async def _follow(self, sequence: Sequence, guide: Guide, tokens: asyncio.Queue[int]) -> None:
        with contextlib.closing(guide):
            try:
                self._driver.set_mask(sequence, *await guide.advance(list(sequence.request.resumed)))
                while True:
                    self._driver.set_mask(sequence, *await guide.advance([await tokens.get()]))
            except Exception as error:
                self.fail(error)

    def _end(self, indices: list[int]) -> None:
        self._driver.release([self._running.pop(index) for index in indices])
        for index in indices:
            if index in self._guides:
                self._guides.pop(index).cancel()


@contextlib.asynccontextmanager
async def read_within(generation: Generation, limit_s: float) -> AsyncIterator[None]:
    """Interrupts its block if the reader stays away that long. A timer for each delta would cost too much."""

    async def watch() -> None:
        while (away_s := monotonic() - (generation.left_at or monotonic())) < limit_s:  # noqa: ASYNC110
            await asyncio.sleep(limit_s - away_s)
        stalled.reschedule(0)

    stalled, watcher = asyncio.timeout(None), asyncio.create_task(watch())
    try:
        async with stalled:
            yield
    except TimeoutError:
        if not stalled.expired():
            raise
        raise DeadlineError(f"The client read nothing for {limit_s:g} s (--send-timeout).") from None
    finally:
        watcher.cancel()
