"""The completions of one call, while they run."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from typing import Self

from phalanx.errors import PhalanxError
from phalanx.scheduler.completion import Completion, Delta
from phalanx.scheduler.driver import Driver
from phalanx.scheduler.engine import Token
from phalanx.scheduler.grammars.guides import Grammars, Guide
from phalanx.scheduler.sequence import Sequence
from phalanx.scheduler.timing import Timing


class Generation:
    """An iterator of deltas, which ends once every completion has had one with a finish reason.

    Tokens become text as they come, read or not. A reader that has fallen behind gets all that it missed in one delta.
    """

    def __init__(self, driver: Driver, grammars: Grammars, on_read: Callable[[bool], None]) -> None:
        """`on_read` is told when the reader comes for a delta, and when it leaves with one."""
        self._driver = driver
        self._grammars = grammars
        self._on_read = on_read
        self._running: dict[int, Sequence] = {}
        self._guided: dict[int, tuple[asyncio.Task[None], asyncio.Queue[int]]] = {}
        self._unread: dict[int, tuple[Completion, Sequence]] = {}
        self._due: dict[int, None] = {}
        """Those of the unread whose turn has come, in order."""
        self._error: Exception | None = None
        self._news = asyncio.Event()

    def start(self, completion: Completion, timing: Timing) -> None:
        request, index = completion.request, completion.index
        listener = functools.partial(self._on_output, completion, timing)
        sequence = self._running[index] = self._driver.submit(request, listener, timing)
        if constraint := request.sampling.constraint:
            tokens: asyncio.Queue[int] = asyncio.Queue()
            following = self._follow(sequence, Guide(self._grammars, constraint), tokens)
            self._guided[index] = asyncio.create_task(following), tokens

    def close(self) -> None:
        """Cancels what is still running."""
        self._end(list(self._running))
        self._news.set()

    async def whole(self) -> list[Delta]:
        """Each completion in one delta, by index."""
        while self._running:
            self._news.clear()
            await self._news.wait()
        if self._error:
            raise self._error
        return [completion.take(sequence) for _, (completion, sequence) in sorted(self._unread.items())]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        self._on_read(True)
        while self._running and not self._due:
            self._news.clear()
            await self._news.wait()
        if not self._unread:
            raise self._error or StopAsyncIteration
        self._on_read(False)
        self._due.pop(index := next(iter(self._due or self._unread)), None)
        completion, sequence = self._unread.pop(index)
        return completion.take(sequence)

    def _on_output(self, completion: Completion, timing: Timing, output: Token | PhalanxError) -> None:
        index = completion.index
        if isinstance(output, PhalanxError):
            return self._fail(output)
        try:
            finish_reason = completion.add(output)
        except Exception as error:
            return self._fail(error)
        timing.on_token()
        if index not in self._unread:
            sequence = self._running[index]
            self._unread[index] = completion, sequence
            # A first token does not wait its turn, and nor does a last.
            if len(sequence.tokens) == len(sequence.request.prompt) + 1:
                self._make_due(index)
            else:
                self._driver.pacer.add(functools.partial(self._make_due, index))
        if finish_reason:
            timing.on_finish(finish_reason)
            self._end([index])
            self._make_due(index)
        elif self._guided:
            self._guided[index][1].put_nowait(output.token_id)

    def _make_due(self, index: int) -> None:
        if index in self._unread:
            self._due[index] = None
            self._news.set()

    async def _follow(self, sequence: Sequence, guide: Guide, tokens: asyncio.Queue[int]) -> None:
        with contextlib.closing(guide):
            try:
                self._driver.set_mask(sequence, *await guide.advance(list(sequence.request.resumed)))
                while True:
                    self._driver.set_mask(sequence, *await guide.advance([await tokens.get()]))
            except Exception as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._error = error
        self.close()

    def _end(self, indices: list[int]) -> None:
        self._driver.release([self._running.pop(index) for index in indices])
        for index in indices:
            if index in self._guided:
                self._guided.pop(index)[0].cancel()
