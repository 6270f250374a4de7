"""Sends jobs for the KV store to the ranks, and gathers their answers."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import and_

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.batcher import Batcher
from phalanx.scheduler.engine.cache.pages import Pages
from phalanx.scheduler.engine.store.counts import StoreCounts
from phalanx.scheduler.engine.store.names import STATE, Entry, EntryNames


@dataclass(eq=False)
class SentJob:
    entries: Sequence[Entry]
    pages: Sequence[int]
    names: EntryNames
    sent_at: float
    on_answered: Callable[["SentJob"], None]
    done: bytes
    """For each entry, whether every rank that has answered did its share."""
    error: str = ""
    ranks: set[int] = field(default_factory=set)


class StoreJobs:
    """A job's pages are lent to it until every rank has answered, however late that is."""

    def __init__(self, batcher: Batcher, pages: Pages, state_pages: Pages, counts: StoreCounts) -> None:
        self.now = 0.0
        self.names: EntryNames | None = None
        """None while the store cannot be used."""
        self.outbox: list[pb.StepRequest] = []
        self.pages, self._state_pages = pages, state_pages
        self._batcher, self._counts = batcher, counts
        self._epoch, self._ranks = pb.Epoch(), 0
        self._numbers = itertools.count(1)
        self._open: dict[int, SentJob] = {}

    def open_epoch(self, epoch: pb.Epoch, ranks: int) -> None:
        self._epoch, self._ranks = epoch, ranks

    def fence(self) -> None:
        """Follows the mirror's rewind, which has barred the lent pages."""
        self._open.clear()
        self.outbox.clear()

    def pages_of(self, entry: Entry) -> Pages:
        return self._state_pages if entry.group == STATE else self.pages

    def size_of(self, entry: Entry) -> int:
        """Its bytes on an average rank."""
        blocks, states = self._batcher.mirror, self._batcher.state_mirror
        assert blocks
        return states.state_bytes if states and entry.group == STATE else blocks.block_bytes

    def send(
        self,
        kind: pb.StoreJob.Kind,
        entries: Sequence[Entry],
        pages: Sequence[int],
        timeout_s: float,
        on_answered: Callable[[SentJob], None],
    ) -> None:
        """`pages` has a page for each entry, or is empty."""
        names = self.names
        assert names
        message, groups = pb.StepRequest(epoch=self._epoch), self._batcher.groups.groups
        job = message.store_job
        job.number, job.kind, job.timeout_s = next(self._numbers), kind, timeout_s
        for entry, page in itertools.zip_longest(entries, pages):
            if entry.group == STATE:
                job.entries.add(name=names.of(entry), page=page, is_state=True)
            else:
                job.entries.add(name=names.of(entry), page=page, shape=groups[entry.group].shape)
            if page is not None:
                self.pages_of(entry).lent.add(page)
        self._open[job.number] = SentJob(entries, pages, names, self.now, on_answered, b"\1" * len(entries))
        self.outbox.append(message)

    def on_result(self, rank: int, result: pb.StoreResult) -> None:
        if not (job := self._open.get(result.number)):
            return
        job.done = bytes(map(and_, job.done, result.done.ljust(len(job.done), b"\0")))
        job.error = job.error or result.error
        job.ranks.add(rank)
        self._counts.rejected_values += result.rejected
        if len(job.ranks) == self._ranks:
            del self._open[result.number]
            loans = list(zip(job.entries, job.pages, strict=False))
            for pages in (self.pages, self._state_pages):
                pages.end_loans(page for entry, page in loans if self.pages_of(entry) is pages)
            self._counts.errors += bool(job.error)
            job.on_answered(job)


class StoreHealth:
    """Leaves a store that keeps failing alone, for twice as long each time."""

    def __init__(self) -> None:
        self.problem = ""
        """The last failure, until something works again."""
        self.resumes_at = 0.0
        self._pause_s = 0.0

    def on_failure(self, problem: str, now: float) -> None:
        # The jobs that were sent together fail together, and count once.
        if now >= self.resumes_at:
            self.problem, self.resumes_at = problem, now + self._pause_s
            self._pause_s = min(2 * self._pause_s or 0.5, 8)

    def on_success(self) -> None:
        self.problem, self.resumes_at, self._pause_s = "", 0, 0
