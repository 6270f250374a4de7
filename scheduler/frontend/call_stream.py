"""The requests of one call, while they run."""

import asyncio
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Self

from phalanx.errors import DeadlineError
from phalanx.host.clock import Interruption
from phalanx.scheduler.engine.engine import Pooled, Started, Token
from phalanx.scheduler.frontend.masker import Masker
from phalanx.scheduler.frontend.output import Delta, Output
from phalanx.scheduler.request import Request
from phalanx.scheduler.runtime.door import Intake
from phalanx.scheduler.runtime.pacer import Pacer
from phalanx.scheduler.telemetry.call_timing import RequestTiming


@dataclass(slots=True, eq=False)
class _Listener:
    """Every token passes through here, so it calls the stream only when there is something to do."""

    stream: "CallStream"
    output: Output
    timing: RequestTiming
    masker: Masker | None

    def on_start(self, started: Started) -> None:
        self.output.started = started
        self.timing.on_scheduled(started)

    def on_output(self, token: Token | Pooled | Exception, now: float) -> None:
        if not isinstance(token, Token):
            assert isinstance(token, Exception)
            return self.stream.fail(token)
        if token.logprobs is None and not token.finish_reason:
            return self.on_tokens((token.token_id,), now)
        try:
            finish_reason = self.output.add(token)
        except Exception as error:
            return self.stream.fail(error)
        self._note((token.token_id,), finish_reason, now)

    def on_tokens(self, token_ids: Sequence[int], now: float) -> None:
        try:
            stopped_after = self.output.extend(token_ids)
        except Exception as error:
            return self.stream.fail(error)
        if stopped_after:
            self._note(token_ids[:stopped_after], self.output.finish_reason, now)
        elif self.masker or not self.output.is_unread:
            self._note(token_ids, "", now)
        else:
            self.timing.on_tokens(len(token_ids), now)

    def _note(self, token_ids: Sequence[int], finish_reason: str, now: float) -> None:
        if not self.output.is_unread:
            self.stream.announce(self.output, can_wait=bool(self.timing.tokens and not finish_reason))
        self.timing.on_tokens(len(token_ids), now)
        if finish_reason:
            self.timing.on_finish(finish_reason)
            self.stream.finish(self.output.index)
        elif self.masker:
            self.masker.add(token_ids)


class CallStream:
    """An iterator of deltas, which ends once every completion has had one with a finish reason.

    A reader that has fallen behind gets all that it missed in one delta.
    """

    def __init__(self, door: Intake, pacer: Pacer) -> None:
        self.left_at: float | None = None
        """When the reader left with a delta, if it has not come back for the next."""
        self._door = door
        self._pacer = pacer
        self._running: dict[int, Request] = {}
        self._maskers: dict[int, Masker] = {}
        self._unread: dict[int, Output] = {}
        self._due: dict[int, None] = {}
        """The unread outputs that the pacer has let through, in order."""
        self._error: Exception | None = None
        self._news: asyncio.Future[None] | None = None

    def start(self, output: Output, timing: RequestTiming, masker: Masker | None) -> None:
        self._door.submit(output.request, _Listener(self, output, timing, masker))
        self._running[output.index] = output.request
        if masker:
            self._maskers[output.index] = masker
            masker.start(self.fail)

    def close(self) -> None:
        """Cancels what is still running."""
        if self._running:
            self._end(list(self._running))
        self._wake_reader()

    async def whole(self) -> list[Delta]:
        """Each completion in one delta, by index."""
        while self._running:
            await self._next_news()
        if self._error:
            raise self._error
        return [output.take() for _, output in sorted(self._unread.items())]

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
        return self._unread.pop(index).take()

    def announce(self, output: Output, can_wait: bool) -> None:
        """A first token does not wait its turn, and nor does a last."""
        index, output.is_unread = output.index, True
        self._unread[index] = output
        if can_wait:
            self._pacer.add(functools.partial(self._make_due, index))
        else:
            self._make_due(index)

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

    def _end(self, indices: list[int]) -> None:
        self._door.cancel([self._running.pop(index) for index in indices])
        for index in indices:
            if index in self._maskers:
                self._maskers.pop(index).stop()


def read_within(stream: CallStream, limit_s: float) -> Interruption:
    """Interrupts its block if the reader stays away that long. A timer for each delta would cost too much."""

    async def watch() -> Exception:
        while (away_s := monotonic() - (stream.left_at or monotonic())) < limit_s:  # noqa: ASYNC110
            await asyncio.sleep(limit_s - away_s)
        return DeadlineError(f"The client read nothing for {limit_s:g} s (--send-timeout).")

    return Interruption(limit_s, watch)
