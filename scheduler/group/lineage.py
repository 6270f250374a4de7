"""Whether a new group can carry on the KV cache of the last one that served."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.group import notes
from phalanx.scheduler.group.cache_size import CacheSize, divide_mirror
from phalanx.scheduler.group.events import MirrorPlan


class _Cache(NamedTuple):
    """All that a cache's contents depend on, beyond the placement's type and arithmetic, and a block's own weights."""

    epoch: int
    mirror_ids: list[str]
    fallbacks: set[str]
    size: CacheSize
    """If the cache's size changes, its blocks get new numbers, so only the mirror's copies can be kept."""


class Lineage:
    def __init__(self, key: bytes, mirror_bytes: int | None, groups: int = 1) -> None:
        """`groups` divide the machine's room for mirrors, unless `mirror_bytes` is given."""
        self.key = key
        """The key of the KV mirror, or empty if the mirror is off."""
        self.plan = MirrorPlan()
        """How the group that joined last uses the mirror."""
        self.numbered_as = 0
        """The epoch whose block numbers are still valid in the group that joined last, or 0."""
        self._mirror_bytes, self._groups = mirror_bytes, groups
        self._pages: CacheSize | None = None
        self._joined: _Cache | None = None
        self._served: _Cache | None = None
        self._distrust = ""
        """Why the next group must not keep the cache, if it must not."""

    def join(
        self, epoch: int, statuses: Sequence[pb.WorkerStatus], fallbacks: Collection[str], size: CacheSize
    ) -> Iterator[notes.Note]:
        """Sets `plan` and `numbered_as` for a group that is about to join."""
        self.plan, self.numbered_as, self._joined = MirrorPlan(), 0, None
        if not self.key or statuses[0].is_encoder:
            return
        mirrors = [status.mirror for status in statuses]
        if lacking := [rank for rank, mirror in enumerate(mirrors) if not mirror.id]:
            yield notes.Misfit(message=f"Rank {lacking[0]} cannot reach a KV mirror, so this group runs without one")
            return
        page_bytes, state_bytes = mirrors[0].page_bytes, mirrors[0].state_page_bytes
        if self._pages is None:
            room_bytes = self._mirror_bytes or min(mirror.room_bytes for mirror in mirrors) // self._groups
            self._pages = divide_mirror(room_bytes, mirrors[0], size)
            if not self._pages.blocks:
                of_state = f", and a recurrent state {state_bytes:,}" if size.states else ""
                advice = f"a block takes {page_bytes:,} bytes{of_state}; raise --kv-mirror-memory-bytes"
                yield notes.Misfit(message=f"There is no room for a KV mirror: {advice}")
        if not self._pages.blocks:
            return
        self._joined = _Cache(epoch, [mirror.id for mirror in mirrors], set(fallbacks), size)
        kept_epoch = 0
        if self._served and (reason := self._why_not(self._served, self._joined)):
            yield notes.CacheLost(message=f"The KV cache is not kept, because {reason}")
        elif self._served:
            kept_epoch = self._served.epoch
            self.numbered_as = kept_epoch if self._served.size == size else 0
        (pages, state_pages), ranks = self._pages, len(mirrors)
        # A rank restores more than its share of a page if others hold the same latents or heads.
        block_bytes = max(-(-page_bytes // ranks), *(status.block_bytes for status in statuses))
        self.plan = MirrorPlan(pages, block_bytes, kept_epoch, state_pages, -(-state_bytes // ranks))

    def serve(self) -> None:
        self._served, self._distrust = self._joined, ""

    def distrust(self) -> None:
        """Called when a group crashes soon after it began. If it had restored a cache, that cache may be the cause."""
        if self.plan.kept_epoch:
            self.drop("the group crashed again straight after it was restored")

    def drop(self, reason: str) -> None:
        self._distrust = self._distrust or reason

    def _why_not(self, old: _Cache, new: _Cache) -> str:
        if self._distrust:
            return self._distrust
        if len(old.mirror_ids) != len(new.mirror_ids) and len({*old.mirror_ids, *new.mirror_ids}) > 1:
            return "the group has changed size, and its ranks do not all share one mirror"
        for rank, (before, after) in enumerate(zip(old.mirror_ids, new.mirror_ids, strict=False)):
            if before != after:
                return f"rank {rank} has another mirror: it has moved, or every holder of its old one was lost"
        return "the kernels have changed" if old.fallbacks != new.fallbacks else ""
