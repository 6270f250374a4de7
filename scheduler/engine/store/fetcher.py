"""Fetches the prefix of a sequence that is about to start, from the KV store into pages of the mirror.

An *attempt* asks which of the missing entries the store has, and then fetches those of the longest prefix that can be
resumed from. They enter the prefix cache as blocks that only the mirror has, so admission treats them as any other hit.
Meanwhile the sequence waits, and all others go on.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from weakref import WeakSet

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.batch import Batch
from phalanx.scheduler.engine.batcher import Batcher
from phalanx.scheduler.engine.cache.prefix_keys import PrefixKeys
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.engine.store.counts import StoreCounts
from phalanx.scheduler.engine.store.jobs import SentJob, StoreHealth, StoreJobs
from phalanx.scheduler.engine.store.names import STATE, Entry
from phalanx.scheduler.engine.store.speeds import StoreSpeeds
from phalanx.scheduler.engine.store.writer import KnownKeys

_LEAST_WAIT_S, _UNMEASURED_WAIT_S, _MOST_WAIT_S = 0.25, 2, 10
_MOST_LOOK_S = 0.5
_MOST_GATHER_S = 0.4
"""How long streams that have been fetched wait for the fetches of others."""
_RANKS_SHARE = 0.8
"""Of the time that is left. A rank that runs out of time can then still say what it has fetched."""
_MOST_OVERDUE = 8
"""An attempt that was given up keeps its pages until the ranks answer."""
_MOST_ENTRIES = 65_536
"""A look-up of this many is a message of under 3 MB."""


@dataclass(eq=False)
class _Attempt:
    sequence: Sequence
    keys: PrefixKeys
    cached: int
    most: int
    """The blocks that the prefix cache could supply when it began, and those that the sequence could use."""
    reach: int
    """The index of the first block that is no use looking up again."""
    deadline: float = 0
    waiters: list[Sequence] = field(default_factory=list)
    """Later sequences that lack the same first block."""
    fetching_tokens: int = 0
    pages: dict[Entry, int] = field(default_factory=dict)


class StoreFetcher:
    def __init__(
        self, batcher: Batcher, jobs: StoreJobs, known: KnownKeys, counts: StoreCounts, timeout_s: float | None
    ) -> None:
        """With `timeout_s`, it fetches whatever the store has, and waits that long."""
        self.health, self.speeds = StoreHealth(), StoreSpeeds()
        self.shares_cores = False
        """Whether steps and fetches compete for the same cores."""
        self._batcher, self._jobs, self._known, self._counts = batcher, jobs, known, counts
        self._timeout_s = timeout_s
        self._attempts: dict[bytes, _Attempt] = {}
        """By the key of the first block that the prefix cache lacks."""
        self._overdue: dict[_Attempt, None] = {}
        self._waiting: set[Sequence] = set()
        self._tried: WeakSet[Sequence] = WeakSet()
        self._gathered: set[Sequence] = set()
        self._gather_until = 0.0

    def holds_back(self, sequence: Sequence) -> bool:
        """Whether a sequence whose turn has come should wait for the store. It may begin an attempt."""
        if sequence in self._waiting or sequence in self._gathered:
            return True
        batcher, jobs = self._batcher, self._jobs
        is_usable = jobs.names and jobs.now >= self.health.resumes_at and len(self._overdue) < _MOST_OVERDUE
        if not is_usable or sequence in self._tried or sequence.pending:
            return False
        if not jobs.pages.are_safe:
            return jobs.pages.are_safe is None
        most = batcher.reusable(sequence) // BLOCK_SIZE
        cache, tokens = batcher.find_cached(sequence)
        # What is fetched before there is room for the sequence would be evicted again.
        if (cached := tokens // BLOCK_SIZE) >= most or cache.blocks_to_admit(
            tokens, sequence.length
        ) > batcher.pool.free:
            return False
        if attempt := self._attempts.get(first_key := sequence.prefix_keys.key(cached)):
            attempt.waiters.append(sequence)
        elif self._look(attempt := _Attempt(sequence, sequence.prefix_keys, cached, most, cached)):
            self._attempts[first_key] = attempt
        else:
            self._tried.add(sequence)
            return False
        self._waiting.add(sequence)
        return True

    def on_step(self, batch: Batch, seconds: float) -> None:
        if batch.chunks:
            self.speeds.on_step(batch.tokens, seconds)
            # A sequence that is preempted may try again.
            self._tried -= [chunk.sequence for chunk in batch.chunks if chunk.sequence.cache]

    def advance(self) -> None:
        for attempt in [attempt for attempt in self._attempts.values() if attempt.deadline <= self._jobs.now]:
            self._counts.timeouts += 1
            self.health.on_failure("it did not answer in time", self._jobs.now)
            self._end(attempt)
            self._overdue[attempt] = None
        if not self._attempts or self._batcher.running_count or self._jobs.now >= self._gather_until:
            self._gathered.clear()

    def fence(self) -> None:
        """Follows the mirror's rewind, which has barred the pages that ranks may still fetch into."""
        for attempt in (*self._attempts.values(), *self._overdue):
            for entry, page in attempt.pages.items():
                self._jobs.pages_of(entry).give_back(page)
        for held in (self._attempts, self._overdue, self._waiting, self._tried, self._gathered):
            held.clear()

    def _look(self, attempt: _Attempt) -> bool:
        groups = len(self._batcher.groups) + bool(self._batcher.states)
        attempt.most = min(attempt.most, attempt.cached + _MOST_ENTRIES // groups)
        tokens = (attempt.most - attempt.cached) * BLOCK_SIZE
        if not self._is_worth(tokens, self._missing(attempt, attempt.most), trips=2):
            return False
        entries = self._missing(attempt, attempt.most, any_length=True)
        wait_s = self._timeout_s or min(self._wait_s(tokens), _MOST_LOOK_S)
        attempt.deadline = self._jobs.now + wait_s
        self._counts.lookups += 1
        on_answered = functools.partial(self._on_looked, attempt)
        self._jobs.send(pb.StoreJob.KIND_LOOK, entries, (), _RANKS_SHARE * wait_s, on_answered)
        return True

    def _on_looked(self, attempt: _Attempt, job: SentJob) -> None:
        jobs = self._jobs
        self.speeds.on_look(job.sent_at, jobs.now)
        if attempt in self._overdue:
            del self._overdue[attempt]
            return
        if job.error:
            self.health.on_failure(job.error, jobs.now)
        elif not any(job.done):
            self.health.on_success()
        if job.error or job.names is not jobs.names or not self._fetch(attempt, job):
            self._end(attempt)

    def _fetch(self, attempt: _Attempt, look: SentJob) -> bool:
        jobs, stored = self._jobs, set[bytes]()
        for entry, is_stored in zip(look.entries, look.done, strict=True):
            self._known.note(entry.key, bool(is_stored))
            if is_stored:
                stored.add(entry.key)
        # Each of the others has its turn next.
        if attempt.sequence.finished:
            attempt.reach = -1
            return False
        reach, length = self._longest(attempt, lambda entry: entry.key in stored or self._is_cached(entry))
        if length <= attempt.cached or not (entries := self._missing(attempt, length)):
            attempt.reach = reach
            return False
        if not (jobs.pages.are_safe and self._is_worth(tokens := (length - attempt.cached) * BLOCK_SIZE, entries, 1)):
            return False
        with self._holding(attempt, length):
            attempt.pages = self._take_pages(entries)
        if not attempt.pages:
            return False
        # A prefill would also have waited for those of the fetches before this one.
        attempt.fetching_tokens = tokens
        if not self._timeout_s:
            attempt.deadline = jobs.now + self._wait_s(sum(each.fetching_tokens for each in self._attempts.values()))
        timeout_s = _RANKS_SHARE * max(attempt.deadline - jobs.now, 0.01)
        on_answered = functools.partial(self._on_fetched, attempt, reach)
        jobs.send(pb.StoreJob.KIND_FETCH, list(attempt.pages), list(attempt.pages.values()), timeout_s, on_answered)
        return True

    def _on_fetched(self, attempt: _Attempt, reach: int, job: SentJob) -> None:
        jobs, batcher = self._jobs, self._batcher
        fetched = [entry for entry, is_done in zip(job.entries, job.done, strict=True) if is_done]
        if fetched:
            self.speeds.on_fetch(sum(map(jobs.size_of, fetched)), job.sent_at, jobs.now)
        if job.error:
            self.health.on_failure(job.error, jobs.now)
        elif attempt not in self._overdue:
            self.health.on_success()
        if job.names is jobs.names and jobs.pages.are_safe:
            for entry, is_done in zip(job.entries, job.done, strict=True):
                self._known.note(entry.key, bool(is_done))
            _, before = self._longest(attempt, self._is_cached)
            with self._holding(attempt, job.entries[-1].block_index + 1) as held:
                for entry in fetched:
                    if not self._is_cached(entry) and (entry.group == STATE or batcher.pool.free):
                        self._adopt(entry, attempt.pages.pop(entry), held)
            self._counts.fetched_tokens += max(self._longest(attempt, self._is_cached)[1] - before, 0) * BLOCK_SIZE
        if not attempt.pages:
            attempt.reach = reach
        for entry, page in attempt.pages.items():
            jobs.pages_of(entry).give_back(page)
        if attempt in self._overdue:
            del self._overdue[attempt]
        else:
            self._end(attempt)
            self._gather(attempt.sequence)

    def _gather(self, sequence: Sequence) -> None:
        """Streams that reach an idle CPU replica together also start together.

        A step for the first few would cost nearly as much as one for all, and halve the speed of the others' fetches.
        """
        if self.shares_cores and sequence.output:
            if not self._gathered:
                self._gather_until = self._jobs.now + _MOST_GATHER_S
            self._gathered.add(sequence)

    def _adopt(self, entry: Entry, page: int, held: list[int]) -> None:
        blocks, states = self._batcher.mirror, self._batcher.state_mirror
        self._counts.fetched_pages += 1
        if states and entry.group == STATE:
            states.adopt(entry.key, page, (entry.block_index + 1) * BLOCK_SIZE)
        elif blocks:
            held.append(blocks.adopt(entry.key, page, self._batcher.groups.groups[entry.group].shape))

    def _end(self, attempt: _Attempt) -> None:
        """A waiter gets an attempt of its own only if its tokens part from these before the store's do."""
        del self._attempts[attempt.keys.key(attempt.cached)]
        self._waiting.difference_update([attempt.sequence, *attempt.waiters])
        self._tried.add(attempt.sequence)
        for waiter in attempt.waiters:
            index = min(attempt.reach, self._batcher.reusable(waiter) // BLOCK_SIZE - 1)
            if 0 <= index < attempt.most and waiter.prefix_keys.key(index) == attempt.keys.key(index):
                self._tried.add(waiter)

    def _is_worth(self, tokens: int, entries: list[Entry], trips: int) -> bool:
        size = sum(map(self._jobs.size_of, entries))
        is_worth = bool(self._timeout_s) or self.speeds.is_quicker(tokens, size, trips, self._jobs.now)
        self._counts.skipped_fetches += not is_worth
        return is_worth

    def _wait_s(self, tokens: int) -> float:
        return min(max(self.speeds.prefill_s(tokens) or _UNMEASURED_WAIT_S, _LEAST_WAIT_S), _MOST_WAIT_S)

    def _is_cached(self, entry: Entry) -> bool:
        pool = self._batcher.states if entry.group == STATE else self._batcher.pool
        return pool is not None and pool.find(entry.key) is not None

    def _needed(self, attempt: _Attempt, length: int, any_length: bool = False) -> Iterator[Entry]:
        """In order, all that it takes to resume after `length` blocks, or after any number up to that."""
        shortest = attempt.cached + 1 if any_length else length
        firsts = dict(enumerate(group.first_needed(shortest * BLOCK_SIZE) for group in self._batcher.groups.groups))
        if self._batcher.states:
            firsts[STATE] = shortest - 1
        for index in range(min(firsts.values()), length):
            yield from (Entry.of(attempt.keys, index, group) for group, first in firsts.items() if index >= first)

    def _missing(self, attempt: _Attempt, length: int, any_length: bool = False) -> list[Entry]:
        return [entry for entry in self._needed(attempt, length, any_length) if not self._is_cached(entry)]

    def _longest(self, attempt: _Attempt, has: Callable[[Entry], bool]) -> tuple[int, int]:
        """The blocks that every group with no window has, and the most of them that the sequence can resume after."""
        groups, reach = self._batcher.groups.groups, attempt.most

        def first_gap(group: int, indices: range, otherwise: int) -> int:
            return next((index for index in indices if not has(Entry.of(attempt.keys, index, group))), otherwise)

        for number in (number for number, group in enumerate(groups) if not group.window):
            reach = first_gap(number, range(reach), reach)
        length, longer = reach, reach + 1
        while 0 < length < longer:
            longer = length
            if self._batcher.states:
                length = first_gap(STATE, range(length - 1, length), length)
            for number in (number for number, group in enumerate(groups) if group.window):
                window = range(groups[number].first_needed(length * BLOCK_SIZE), length)
                length = first_gap(number, window[::-1], length)
        return reach, length

    @contextlib.contextmanager
    def _holding(self, attempt: _Attempt, length: int) -> Iterator[list[int]]:
        """Keeps the cached part of the prefix from giving way to the rest. It also releases blocks added to it."""
        pool = self._batcher.pool
        found = (pool.find(entry.key) for entry in self._needed(attempt, length) if entry.group != STATE)
        held = [block for block in found if block is not None]
        for block in held:
            pool.share(block)
        yield held
        pool.release(held)

    def _take_pages(self, entries: list[Entry]) -> dict[Entry, int]:
        """Pages for as many of the first entries as the mirror has room for."""
        blocks, states, pages = self._batcher.mirror, self._batcher.state_mirror, dict[Entry, int]()
        assert blocks
        of_blocks = iter(blocks.take_pages(sum(entry.group != STATE for entry in entries)))
        for entry in entries:
            page = states.take_page() if states and entry.group == STATE else next(of_blocks, None)
            if page is None:
                break
            pages[entry] = page
        for page in of_blocks:
            self._jobs.pages.give_back(page)
        return pages
