"""Puts a real cache, its copier and the mirror's files together."""

from array import array
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import eq
from typing import TYPE_CHECKING

from phalanx.host.mirror_memory import MirrorMemory
from phalanx.kernels.ops import Ops
from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.cache.spec import CachePlan
from phalanx.shard.cache.state_spec import StateSpec
from phalanx.shard.cache.state_store import StateStore
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.mirror.committer import Committer, Lookahead
from phalanx.shard.mirror.device_copier import DeviceCopier
from phalanx.shard.mirror.files import MirrorFiles
from phalanx.shard.mirror.host_copier import HostCopier
from phalanx.shard.mirror.ledger import Ledger, SlotDigests
from phalanx.shard.mirror.mirror import ALONE, Copier, Mirror, Turn
from phalanx.shard.mirror.state_files import StateFiles

if TYPE_CHECKING:
    from phalanx.shard.mirror.kv_store.client import StoreClient

_MOST_QUEUED = 32
"""The steps that wait to be entered in the ledger."""


class CacheMirror(Mirror):
    def __init__(self, ops: Ops, plan: CachePlan, max_step_tokens: int) -> None:
        super().__init__()
        # A token has a slot in every cache group.
        slot_bytes, step_slots = plan.block_bytes // BLOCK_SIZE, max_step_tokens * plan.groups
        on_host = ops.device.type == "cpu"
        self.copier = HostCopier(ops, slot_bytes) if on_host else DeviceCopier(ops, slot_bytes, step_slots)
        self.ledger = Ledger()
        self._unreported: list[int] = []
        """Steps that were not copied, and that the scheduler has not been told of."""
        self._page_bytes = plan.page_bytes
        self._state_files: StateFiles | None = None
        self._committer: Committer | None = None
        self._block_shapes = plan.shapes
        self._state_specs: list[StateSpec] = []
        self._store: StoreClient | None = None

    def open(
        self,
        memory: MirrorMemory,
        epoch: int,
        cache: CacheStore,
        between: Callable[[], None],
        states: StateStore | None = None,
        turn: Turn = ALONE,
    ) -> None:
        self._files = MirrorFiles(memory, cache.plan, epoch, turn)
        self.copier.open(self._files, cache, between)
        self.ledger.begin_epoch()
        self._unreported = []
        if states:
            self._state_files, self._state_specs = StateFiles(memory, states.specs), list(states.specs.values())
            self.copier.open_states(self._state_files, states)
        # Every rank holds the same latents. Each rank has keys and values of its own.
        self.use(self.copier, turn if cache.plan.has_vectors else ALONE)

    def open_store(self, access: pb.StoreAccess, epoch: pb.Epoch, send: Callable[[pb.StepResponse], None]) -> None:
        """Follows `open`, if there is a KV store. `send` gets the answers to its jobs, on any thread."""
        from phalanx.shard.mirror.kv_store.client import StoreClient
        from phalanx.shard.mirror.kv_store.values import RankPages

        pages = RankPages(self._files, self._block_shapes, self._turn, self._state_files, self._state_specs)
        self._store = StoreClient(access, epoch, pages, send)

    def take_store_job(self, request: pb.StepRequest) -> None:
        """Any thread may call it, and it never waits. A job of another epoch is dropped."""
        if store := self._store:
            store.take(request.epoch, request.store_job)

    def commit_under_load(self, pages: int, state_pages: int) -> None:
        """Follows `open`, with the mirror's sizes. A CPU shard has no cores to spare for it."""
        if isinstance(self.copier, DeviceCopier):
            state_bytes = self._state_files.page_bytes if self._state_files else 0
            states = Lookahead(state_pages, state_bytes, self.commit_states)
            self._committer = Committer(Lookahead(pages, self._page_bytes, self.commit), states)

    def before(self, step: pb.StepRequest) -> None:
        if step.state_stores:
            self.copier.will_overwrite(array("i", step.state_stores)[1::2])
        super().before(step)
        if committer := self._committer:
            if step.pages or step.restores:
                committer.use(committer.blocks, self.used_pages, len(array("i", step.pages)) // 2)
            if step.state_saves or step.state_restores:
                saved, restored = (array("i", pairs)[1::2] for pairs in (step.state_saves, step.state_restores))
                committer.use(committer.states, max(saved + restored) + 1, len(saved))

    def settle(self) -> int:
        """Tells the ledger how far the copier has got, and returns that step."""
        last_step, failed = self.copier.progress()
        if failed:
            self.ledger.on_not_copied(failed)
            self._unreported += failed
        self.ledger.copied_step = last_step
        return last_step

    def look(self, blocks: deque[int]) -> tuple[list[int], Callable[[], list[bool] | None]]:
        """Takes some blocks off the queue, and starts to read their settled slots, behind the steps launched so far.

        Returns those slots, and a call that says whether each matches its digest, or None until the device is done.
        """
        shape, slots = self._shape_of.get(blocks[0], 0), list[int]()
        for _ in range(min(self.copier.look_blocks, len(blocks))):
            if self._shape_of.get(blocks[0], 0) == shape:
                slots += self.ledger.settled_slots(blocks.popleft())
        if not slots:
            return slots, list
        expected, read = self.copier.digests.get(slots), self.copier.look(shape, slots)

        def compare() -> list[bool] | None:
            return None if (found := read()) is None else list(map(eq, SlotDigests.of(found, len(slots)), expected))

        return slots, compare

    def distrust_cache(self) -> None:
        """In the next epoch, this rank restores every block that it is asked to."""
        self._in_cache.clear()

    def commit(self, pages: range) -> Iterator[None]:
        """Commits the memory of this rank's part of the pages, a piece at a time. The mirror must be open."""
        return self._files.commit(pages)

    def commit_states(self, pages: range) -> Iterator[None]:
        """The same for states' pages."""
        return self._state_files.commit(pages) if self._state_files else iter(())

    def close(self) -> None:
        if self._store:
            self._store.close()
            self._store = None
        if self._committer:
            self._committer.close()
            self._committer = None
        self.copier.close()
        self.use(None)

    def _reshape(self, step: pb.StepRequest) -> None:
        # A block may be given another shape long before a step writes it.
        before = {block: self._shape_of.get(block, 0) for block in array("i", step.pages)[::2]}
        super()._reshape(step)
        if changed := [block for block, shape in before.items() if shape != self._shape_of.get(block, 0)]:
            self.ledger.forget(changed)

    def _on_restored(self, sound: Mapping[int, int], copied: set[int]) -> None:
        self.ledger.on_restored(sound, copied)

    def _on_written(self, step: int, written: Sequence[int], copied: Sequence[int]) -> None:
        self.ledger.queued.append((step, written, copied))
        if len(self.ledger.queued) >= _MOST_QUEUED or len(self.copier.digests.queued) >= _MOST_QUEUED:
            self.ledger.enter()
            self.copier.digests.enter()

    def _progress(self, copier: Copier) -> tuple[int, list[int]]:
        last_step, failed = self.settle(), self._unreported
        self._unreported = []
        return last_step, failed
