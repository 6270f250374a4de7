"""The engine's use of the KV store. Like the engine, it has no I/O and no clock.

The store is never the truth. Whatever it lacks, or gives too late, is computed.
"""

import hashlib

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import StoreKeys
from phalanx.scheduler.engine.batch import Batch
from phalanx.scheduler.engine.batcher import Batcher
from phalanx.scheduler.engine.cache.pages import Pages
from phalanx.scheduler.engine.store.counts import StoreCounts
from phalanx.scheduler.engine.store.fetcher import StoreFetcher
from phalanx.scheduler.engine.store.generation import Generation
from phalanx.scheduler.engine.store.jobs import StoreJobs
from phalanx.scheduler.engine.store.names import EntryNames
from phalanx.scheduler.engine.store.writer import KnownKeys, StoreWriter


class KvStore:
    def __init__(
        self, keys: StoreKeys, timeout_s: float | None, batcher: Batcher, pages: Pages, state_pages: Pages
    ) -> None:
        self.counts = StoreCounts()
        self._keys, self._known = keys, KnownKeys()
        self.generation = Generation(self._keys)
        self._jobs = StoreJobs(batcher, pages, state_pages, self.counts)
        self.writer = StoreWriter(batcher, self._jobs, self._known, self.counts)
        self.fetcher = StoreFetcher(batcher, self._jobs, self._known, self.counts, timeout_s)
        self._batcher = batcher
        self._epoch: pb.Epoch | None = None
        """None between epochs, and in an epoch with no mirror."""
        self._identity = b""
        self._scope = b"", b""
        """The identity and the generation that names were last made from."""
        self._names: EntryNames | None = None
        self._unreachable = ""
        self._results: list[tuple[int, pb.StoreResult]] = []
        self._fetched_by_last_recall = 0

    @property
    def problem(self) -> str:
        """Why the store is of little use at present, or "" if it works."""
        return self._unreachable or self.writer.health.problem or self.fetcher.health.problem

    @property
    def wants_step(self) -> bool:
        """Whether it waits for news of the mirror, which only the answer to a step brings."""
        blocks, states = self._batcher.mirror, self._batcher.state_mirror
        if not (self._jobs.names and blocks):
            return False
        if (are_safe := self._jobs.pages.are_safe) is None:
            return True
        return are_safe and self.writer.has_backlog and (blocks.is_behind or bool(states and states.is_behind))

    def open_epoch(self, epoch: pb.Epoch, ranks: int, identity: bytes, keeps_cache: bool) -> None:
        """`identity` covers all that the bits of a page depend on, apart from its tokens."""
        # A cache that two kinds of group have filled has the bits of neither.
        if not (keeps_cache and self._identity.endswith(identity)):
            self._identity = (hashlib.sha256(self._identity).digest() if keeps_cache else b"") + identity
        self._epoch = epoch if self._batcher.mirror else None
        self._jobs.open_epoch(epoch, ranks)
        self._rename()

    def fence(self) -> None:
        """Follows the mirror's rewind."""
        self._epoch, self._results = None, []
        self._jobs.fence()
        self.fetcher.fence()
        self.writer.fence()
        self._rename()

    def recall(self) -> None:
        """A rank of this replica may have computed wrongly."""
        if self.writer.has_written:
            self.writer.has_written = False
            self.generation.recall()
            self._rename()

    def on_generation(self, value: bytes) -> bool:
        """Takes what the store has just said. Returns whether this replica's cache may hold pages that are recalled."""
        is_recall = self.generation.accept(value)
        if self._unreachable:
            self.fetcher.health.on_success()
            self.writer.health.on_success()
        self.counts.is_up, self._unreachable = True, ""
        self._rename()
        if not is_recall:
            return False
        self.counts.recalls += 1
        before, self._fetched_by_last_recall = self._fetched_by_last_recall, self.counts.fetched_pages
        return self.counts.fetched_pages > before

    def on_unreachable(self, problem: str) -> None:
        """The store is not used until it answers again, since a recall would go unseen."""
        self.counts.is_up, self._unreachable = False, problem
        self._rename()

    def on_result(self, rank: int, result: pb.StepResponse) -> None:
        if result.epoch == self._epoch:
            self._results.append((rank, result.store_result))

    def on_step(self, batch: Batch, seconds: float) -> None:
        """Takes a step that has been committed, and the time that it took."""
        if not self._batcher.groups.is_encoder:
            self.writer.on_step(batch)
            self.fetcher.on_step(batch, seconds)

    def advance(self, now: float) -> None:
        """Comes before the engine makes its steps, which may then start the sequences that have waited."""
        self._jobs.now = now
        self._known.age(now)
        results, self._results = self._results, []
        for rank, result in results:
            self._jobs.on_result(rank, result)
        self.fetcher.advance()

    def take_jobs(self) -> list[pb.StepRequest]:
        """Comes after the engine has made its steps. Returns the messages to send to every rank."""
        self.writer.advance()
        jobs, self._jobs.outbox = self._jobs.outbox, []
        return jobs

    def _rename(self) -> None:
        if all(scope := (self._identity, self.generation.value)) and scope != self._scope:
            self._scope, self._names = scope, EntryNames(self._keys, *scope)
            self._known.clear()
            self.writer.start_again()
        is_usable = self._epoch and self.counts.is_up and self.generation.value
        self._jobs.names = self._names if is_usable else None
