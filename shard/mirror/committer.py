"""Commits the mirror's next pages on threads of its own, while a GPU is filling new ones.

A page's first write is several times slower than a later one, and a GPU under load is never idle for `Headroom`. The
threads look as far ahead as the mirror has just grown, so a server whose mirror is not growing commits nothing.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

_WINDOW_S, _MOST_BYTES = 0.5, 2 << 30
"""Each is about two full steps of an 8B model on an H100."""
_BYTES_AT_ONCE = 16 << 20
_THREADS = 2

Commit = Callable[[range], Iterator[None]]


class Lookahead:
    """Which pages of one kind to commit next. It relies on the scheduler handing out never-used pages in order."""

    def __init__(self, size: int, page_bytes: int, commit: Commit) -> None:
        self._size, self.commit = size, commit
        self._most, self._at_once = (max(limit // max(page_bytes, 1), 1) for limit in (_MOST_BYTES, _BYTES_AT_ONCE))
        self._used = self._ready = self._ahead = 0
        self._growth: deque[tuple[float, int]] = deque()

    def use(self, used: int, given: int, now: float) -> bool:
        """Whether the mirror grew. Only the pages that a step was `given` count, and not those that it restores."""
        grown, self._used = max(min(used - self._used, given), 0), max(self._used, used)
        if grown:
            self._growth.append((now, grown))
            self._ahead += grown
        return bool(grown)

    def take(self, now: float) -> range:
        """Pages in use are passed over, since the copier is already writing them."""
        while self._growth and self._growth[0][0] < now - _WINDOW_S:
            self._ahead -= self._growth.popleft()[1]
        end = min(self._used + min(self._ahead, self._most), self._size)
        if taken := range(max(self._ready, self._used), end)[: self._at_once]:
            self._ready = taken.stop
        return taken


class Committer:
    """Lasts one epoch. No contents change, so nothing needs to wait for it."""

    def __init__(self, blocks: Lookahead, states: Lookahead) -> None:
        self.blocks, self.states = blocks, states
        self._changed, self._is_stopped = threading.Condition(), False
        self._threads = [
            threading.Thread(target=self._work, name="mirror-commit", daemon=True) for _ in range(_THREADS)
        ]
        for thread in self._threads:
            thread.start()

    def use(self, pages: Lookahead, used: int, given: int) -> None:
        with self._changed:
            if pages.use(used, given, time.monotonic()):
                self._changed.notify_all()

    def close(self) -> None:
        """Waits only for the pieces under way, which `files.commit` keeps small. The files may then be closed."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while pieces := self._next():
            # A step that cannot be mirrored says so itself.
            with contextlib.suppress(OSError):
                for _ in pieces:
                    if self._is_stopped:
                        return

    def _next(self) -> Iterator[None] | None:
        with self._changed:
            while not self._is_stopped:
                for pages in self.states, self.blocks:
                    if taken := pages.take(time.monotonic()):
                        return pages.commit(taken)
                self._changed.wait()
        return None
