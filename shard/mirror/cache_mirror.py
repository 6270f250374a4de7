"""Puts a real cache, its copier and the mirror's files together."""

from array import array
from collections.abc import Callable, Iterator

from phalanx.host.mirror_memory import MirrorMemory
from phalanx.kernels.ops import Ops
from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.cache.spec import CachePlan
from phalanx.shard.cache.state_store import StateStore
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.mirror.committer import Committer, Lookahead
from phalanx.shard.mirror.device_copier import DeviceCopier
from phalanx.shard.mirror.files import MirrorFiles
from phalanx.shard.mirror.host_copier import HostCopier
from phalanx.shard.mirror.mirror import ALONE, Mirror, Turn
from phalanx.shard.mirror.state_files import StateFiles


class CacheMirror(Mirror):
    def __init__(self, ops: Ops, plan: CachePlan, max_step_tokens: int) -> None:
        super().__init__()
        # A token has a slot in every cache group.
        slot_bytes, step_slots = plan.block_bytes // BLOCK_SIZE, max_step_tokens * plan.groups
        on_host = ops.device.type == "cpu"
        self.copier = HostCopier(ops, slot_bytes) if on_host else DeviceCopier(ops, slot_bytes, step_slots)
        self._page_bytes = plan.page_bytes
        self._state_files: StateFiles | None = None
        self._committer: Committer | None = None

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
        if states:
            self._state_files = StateFiles(memory, states.specs)
            self.copier.open_states(self._state_files, states)
        # Every rank holds the same latents. Each rank has keys and values of its own.
        self.use(self.copier, turn if cache.plan.has_vectors else ALONE)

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

    def commit(self, pages: range) -> Iterator[None]:
        """Commits the memory of this rank's part of the pages, a piece at a time. The mirror must be open."""
        return self._files.commit(pages)

    def commit_states(self, pages: range) -> Iterator[None]:
        """The same for states' pages."""
        return self._state_files.commit(pages) if self._state_files else iter(())

    def close(self) -> None:
        if self._committer:
            self._committer.close()
            self._committer = None
        self.copier.close()
        self.use(None)
