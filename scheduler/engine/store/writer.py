"""Writes sequences' full blocks and saved states to the KV store, behind the steps that compute them.

Only what would survive a fault is written: it is in the prefix cache, and every rank has copied it to the mirror.
"""

from collections import deque
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, ref

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.batch import Batch
from phalanx.scheduler.engine.batcher import Batcher
from phalanx.scheduler.engine.cache.sequence_cache import SequenceCache
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.engine.store.counts import StoreCounts
from phalanx.scheduler.engine.store.jobs import SentJob, StoreHealth, StoreJobs
from phalanx.scheduler.engine.store.names import STATE, Entry

_JOB_BYTES = 32 << 20
"""A rank's share of one job. Only one job is in flight, so this is also the most of the mirror that writes hold."""
_JOB_ENTRIES = 512
_TIMEOUT_S = 5
_MOST_ENDED = 256
"""The sequences that have ended and may still wait to be written."""
_MOST_KNOWN = 100_000
_KNOWN_S = 30


class KnownKeys:
    """What the store was lately seen to have. The store evicts by itself, so this is soon forgotten."""

    def __init__(self) -> None:
        self._new, self._old, self._turns_at = set[bytes](), set[bytes](), 0.0

    def __contains__(self, key: bytes) -> bool:
        return key in self._new or key in self._old

    def note(self, key: bytes, is_stored: bool) -> None:
        if is_stored:
            self._new.add(key)
        else:
            self._new.discard(key)
            self._old.discard(key)

    def age(self, now: float) -> None:
        if now >= self._turns_at or len(self._new) > _MOST_KNOWN:
            self._new, self._old, self._turns_at = set(), self._new, now + _KNOWN_S

    def clear(self) -> None:
        self._new, self._old = set(), set()


@dataclass(slots=True, eq=False)
class _Cursor:
    """How far a sequence has been written. It outlasts the sequence, so it must not keep its images or text alive."""

    sequence: ref[Sequence]
    cache: ref[SequenceCache] | None = None
    keys: list[bytes] = field(default_factory=list)
    """The prefix keys of the blocks that are computed."""
    start: int = 0
    """The index of the first that is not yet written."""

    @property
    def left(self) -> int:
        return len(self.keys) - self.start

    @property
    def has_ended(self) -> bool:
        sequence = self.sequence()
        return sequence is None or bool(sequence.finished)


class StoreWriter:
    """The backlog is a cursor for each sequence, and holds no page. What is evicted before its turn is left out."""

    def __init__(self, batcher: Batcher, jobs: StoreJobs, known: KnownKeys, counts: StoreCounts) -> None:
        self.health = StoreHealth()
        self.has_written = False
        self._batcher, self._jobs, self._known, self._counts = batcher, jobs, known, counts
        self._cursors: WeakKeyDictionary[Sequence, _Cursor] = WeakKeyDictionary()
        self._due: dict[_Cursor, None] = {}
        """In the order of their turns."""
        self._drops: deque[list[bytes]] = deque(maxlen=_MOST_ENDED)
        """The prefix keys of each sequence that is to be deleted."""
        self._in_flight = 0
        """The entries of the job that is in flight."""
        self._starts: dict[_Cursor, int] = {}
        """Where that job found each of its cursors."""

    @property
    def has_backlog(self) -> bool:
        return bool(self._due)

    def on_step(self, batch: Batch) -> None:
        """Takes a step that has been committed."""
        filled = [pair for pair in zip(batch.followers, batch.stops, strict=True) if pair[1] % BLOCK_SIZE < batch.steps]
        for sequence, stop in (*filled, *((chunk.sequence, chunk.stop) for chunk in batch.chunks)):
            # No request could skip a block of a prompt that is pooled from its start.
            if sequence.shares_nothing or ((task := sequence.request.task) and task.first_position < BLOCK_SIZE):
                continue
            if not (cursor := self._cursors.get(sequence)):
                cursor = self._cursors[sequence] = _Cursor(ref(sequence))
            # A sequence that starts again may have another prefix, which the store may lack.
            if sequence.cache and not (cursor.cache and cursor.cache() is sequence.cache):
                cursor.cache, cursor.keys, cursor.start = ref(sequence.cache), [], 0
            computed = min(stop, sequence.length - 1) // BLOCK_SIZE
            cursor.keys += map(sequence.prefix_keys.key, range(len(cursor.keys), computed))
            if cursor.left:
                self._due[cursor] = None

    def drop(self, sequence: Sequence) -> None:
        """Has the sequence's entries deleted, after any write of them that is in flight."""
        if cursor := self._cursors.get(sequence):
            cursor.keys, cursor.start = [], 0
        if keys := list(map(sequence.prefix_keys.key, range(sequence.length // BLOCK_SIZE))):
            self._drops.append(keys)

    def start_again(self) -> None:
        """All names have changed, so the store has nothing."""
        self.health.on_success()
        for cursor in [*self._due, *(cursor for cursor in self._cursors.values() if not cursor.has_ended)]:
            cursor.start, self._due[cursor] = 0, None

    def fence(self) -> None:
        self._take_back()
        self._in_flight = 0

    def advance(self) -> None:
        jobs = self._jobs
        if jobs.names and not self._in_flight and jobs.now >= self.health.resumes_at:
            if self._drops:
                self._send_drop(self._drops.popleft())
            elif self._due and jobs.pages.are_safe:
                self._send_write()
        if len(self._due) > _MOST_ENDED:
            for cursor in [cursor for cursor in self._due if cursor.has_ended][:-_MOST_ENDED]:
                del self._due[cursor]
        waiting = sum(cursor.left for cursor in self._due)
        self._counts.backlog_pages = waiting * len(self._batcher.groups) + self._in_flight

    @property
    def _groups(self) -> range:
        return range(STATE if self._batcher.states else 0, len(self._batcher.groups))

    def _send_drop(self, keys: list[bytes]) -> None:
        entries = [Entry.after(key, index, group) for index, key in enumerate(keys) for group in self._groups]
        for entry in entries:
            self._known.note(entry.key, is_stored=False)
        self._in_flight = len(entries)
        self._jobs.send(pb.StoreJob.KIND_DROP, entries, (), _TIMEOUT_S, self._on_answered)

    def _send_write(self) -> None:
        """A sequence that does not fit goes to the back of the line, so a long prompt cannot starve the streams."""
        assert self._batcher.mirror
        unconfirmed, pages = self._batcher.mirror.unconfirmed_blocks(), dict[Entry, int]()
        size, most = 0, min(_JOB_ENTRIES, max(self._jobs.pages.size // 8, 1))
        for cursor in list(self._due):
            if size >= _JOB_BYTES or len(pages) >= most:
                break
            start = cursor.start
            while cursor.left and size < _JOB_BYTES and len(pages) < most:
                if (found := self._next_pages(cursor, unconfirmed)) is None:
                    break
                size += sum(self._jobs.size_of(entry) for entry in found if entry not in pages)
                pages |= found
                cursor.start += 1
                if found:
                    self._starts[cursor] = start
            del self._due[cursor]
            if cursor.left:
                self._due[cursor] = None
        if pages:
            self._in_flight, self.has_written = len(pages), True
            self._jobs.send(pb.StoreJob.KIND_WRITE, list(pages), list(pages.values()), _TIMEOUT_S, self._on_answered)

    def _next_pages(self, cursor: _Cursor, unconfirmed: set[int]) -> dict[Entry, int] | None:
        """The pages to write for one block's tokens, or None if the mirror is still to get one of them."""
        blocks, states, pages = self._batcher.mirror, self._batcher.state_mirror, dict[Entry, int]()
        assert blocks
        index, cache = cursor.start, sequence.cache if (sequence := cursor.sequence()) else None
        if cache and index >= cache.published:
            return None
        for entry in (Entry.after(cursor.keys[index], index, group) for group in self._groups):
            if entry.key in self._known:
                continue
            if entry.group == STATE:
                if states and (saved := states.find(entry.key)) and states.is_safe(saved):
                    if saved.page is None:
                        return None
                    pages[entry] = saved.page
            elif (block := blocks.find(entry.key)) is not None:
                page = blocks.saved_page(block)
                if block in unconfirmed or (page is None and cache and blocks.is_held(block)):
                    return None
                if page is not None:
                    pages[entry] = page
        return pages

    def _on_answered(self, job: SentJob) -> None:
        self._in_flight = 0
        if job.pages and job.names is self._jobs.names:
            self._counts.written_pages += sum(job.done)
            for entry, is_done in zip(job.entries, job.done, strict=True):
                self._known.note(entry.key, bool(is_done))
        if job.error:
            self.health.on_failure(job.error, self._jobs.now)
        else:
            self.health.on_success()
        if job.error or job.names is not self._jobs.names:
            self._take_back()
        self._starts = {}

    def _take_back(self) -> None:
        for cursor, start in self._starts.items():
            cursor.start, self._due[cursor] = min(cursor.start, start), None
        self._starts = {}
