"""Looks for flipped bits in the rank's KV cache, by comparing its slots with the digests in the mirror's ledger.

It runs on the compute thread, between steps, so no step can write a block while it is being read.
"""

import time
from array import array
from collections import deque
from collections.abc import Callable

from phalanx.errors import PhalanxError
from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.mirror.cache_mirror import CacheMirror

_BUSY_SHARE, _IDLE_SHARE = 0.005, 0.05
"""The most of the thread's time that the scan takes, under load and while the rank is idle."""
_MOST_CREDIT_S = 0.005
"""The longest that the scan delays one step."""
_BUSY_WAIT_S = 0.2
"""After a CPU's step this code is out of the processor's caches, so it runs only once in many steps."""
_IDLE_WAIT_S = 0.05
"""Longer than the gap between two steps of a request."""
_HITS_EACH_INTERVAL = 8
"""How often a block is checked at most for being a prefix hit, so that a system prompt does not take all the time."""
_TURNS = 4
"""One look in so many goes to the other blocks, even while urgent ones wait."""


class DamagedCacheError(PhalanxError):
    """A slot of the KV cache has changed, and no step wrote it."""


class CacheScan:
    """Lasts one epoch. Once an interval it queues the blocks of running sequences, and behind them all others."""

    def __init__(self, epoch: pb.Epoch, mirror: CacheMirror, interval_s: float) -> None:
        self.epoch = epoch
        self._mirror, self._interval_s = mirror, interval_s
        self._live = b""
        """The block tables of the last step that had any."""
        self._added = bytearray()
        """The entries that steps have added to their tables since `_find_hits` last ran."""
        self._urgent, self._others = deque[int](), deque[int]()
        self._hits: set[int] = set()
        """The blocks that were made urgent as prefix hits, since `_hits_since`."""
        self._suspects: set[int] = set()
        """The slots that failed their last look."""
        self._look: tuple[list[int], Callable[[], list[bool] | None]] | None = None
        """The slots that the device is reading, and a call that says whether each matches."""
        self._looks, self._credit_s = 0, 0.0
        self._credited_at = self._hits_since = self._queued_at = time.monotonic()

    @property
    def wait_s(self) -> float:
        """How long an idle worker may wait before it calls `on_idle`."""
        due_s = 0 if self._has_work else self._queued_at + self._interval_s - time.monotonic()
        return min(max(due_s, _IDLE_WAIT_S), 3600)

    def on_step(self, added: bytes, tables: bytes) -> None:
        """For every step, once the mirror has had it: the entries that it adds to its tables, and the whole tables."""
        self._added += added
        self._live = tables or self._live
        # By the clock's ticks, so that a machine's ranks scan after the same step, and their delays do not add up.
        if self._look or time.monotonic() // _BUSY_WAIT_S > self._credited_at // _BUSY_WAIT_S:
            self._work(_BUSY_SHARE, lambda: False)

    def on_idle(self, is_wanted: Callable[[], bool]) -> None:
        self._mirror.settle()
        self._work(_IDLE_SHARE, is_wanted)
        # The step that ends an idle time must not pay for it.
        self._credit_s = min(self._credit_s, 0)

    @property
    def _has_work(self) -> bool:
        return bool(self._added or self._look or self._urgent or self._others)

    def _find_hits(self) -> None:
        """A table's new entries are prefix hits if they are full, and were not just written or restored."""
        added, self._added = array("i", self._added), bytearray()
        if (now := time.monotonic()) - self._hits_since > self._interval_s / _HITS_EACH_INTERVAL:
            self._hits, self._hits_since = set(), now
        checked, fresh = self._mirror.ledger.checked, self._mirror.ledger.take_fresh()
        for block in added:
            if checked.get(block) == BLOCK_SIZE and block not in fresh and block not in self._hits:
                self._hits.add(block)
                # A full queue has every block's worth of work already.
                if len(self._urgent) < 2 * len(checked):
                    self._urgent.append(block)

    def _work(self, share: float, is_wanted: Callable[[], bool]) -> None:
        now = time.monotonic()
        self._credit_s = min(self._credit_s + (now - self._credited_at) * share, _MOST_CREDIT_S)
        self._credited_at = now
        self._find_hits()
        if now - self._queued_at >= self._interval_s:
            self._queue_all(now)
        while self._has_work and self._credit_s > 0 and not is_wanted():
            # Time for which the thread is not running is not the scan's.
            started = time.thread_time()
            is_waiting = not self._advance()
            self._credit_s -= time.thread_time() - started
            if is_waiting:
                return

    def _queue_all(self, now: float) -> None:
        """A queue that the last interval left unfinished goes on where it was."""
        self._queued_at, live = now, list(dict.fromkeys(array("i", self._live)))
        queued = set(self._urgent)
        self._urgent += [block for block in live if block not in queued]
        if not self._others:
            self._others += sorted(self._mirror.ledger.checked.keys() - live)

    def _advance(self) -> bool:
        """Finishes one look. False if the device has not read its slots yet."""
        if not self._look:
            self._looks += 1
            is_urgent = self._urgent and (self._looks % _TURNS or not self._others)
            self._look = self._mirror.look(self._urgent if is_urgent else self._others)
        slots, compare = self._look
        if (matches := compare()) is None:
            return False
        self._look, failed = None, [slot for slot, match in zip(slots, matches, strict=True) if not match]
        if confirmed := self._suspects.intersection(failed):
            self._mirror.distrust_cache()
            block, offset = divmod(min(confirmed), BLOCK_SIZE)
            raise DamagedCacheError(f"Slot {offset} of block {block} of the KV cache no longer matches its checksum.")
        # A second look tells damage in the cache from a bit that flipped on its way out.
        self._suspects = self._suspects.difference(slots).union(failed)
        self._urgent.extendleft({slot // BLOCK_SIZE for slot in failed})
        return True
