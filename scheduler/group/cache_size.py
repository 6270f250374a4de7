"""Divides one budget of memory between KV blocks and recurrent states, on the ranks and in the mirror."""

from collections.abc import Sequence
from typing import NamedTuple

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.cache_groups import STATES_EACH

_STATES_FOR_REUSE = 32
"""With one more for each running sequence, they are the prefix cache's, and the draft tokens'."""


class CacheSize(NamedTuple):
    blocks: int
    states: int = 0
    """0 for a model with no recurrent layers."""


class Budget:
    """The ranks' memory for caches, each counted in its own blocks. The rank with the least decides."""

    def __init__(self, statuses: Sequence[pb.WorkerStatus], to_the_brim: bool = False, headless: bool = False) -> None:
        """`to_the_brim` includes the memory that a rank would rather keep spare, and `headless` an optional head's."""
        self._ranks = []
        for status in statuses:
            blocks = (status.capacity_blocks if to_the_brim else status.max_blocks) + headless * status.head_blocks
            self._ranks.append((blocks, status.block_bytes, status.state_bytes))
        self.has_states = any(status.state_bytes for status in statuses)

    def blocks_by_rank(self, states: int) -> list[int]:
        """The blocks that fit beside this many states."""
        return [max(blocks + -states * state // max(block, 1), 0) for blocks, block, state in self._ranks]

    def states_beside(self, blocks: int) -> int:
        fitting = (max(most - blocks, 0) * block // state for most, block, state in self._ranks if state)
        return min(fitting, default=0)

    def divide(self, kv_blocks: int, max_seqs: int, least_states: int = 0) -> CacheSize:
        """The KV cache first gets `kv_blocks`, and states then get up to half of the memory. The rest is for blocks.

        States get `least_states` even at the cost of those blocks, and always enough for one sequence.
        """
        if not self.has_states:
            return CacheSize(min(self.blocks_by_rank(0)))
        wanted = min((STATES_EACH + 1) * max_seqs + _STATES_FOR_REUSE, self.states_beside(0) // 2)
        states = max(min(wanted, max(self.states_beside(kv_blocks), least_states)), STATES_EACH)
        return CacheSize(min(self.blocks_by_rank(states)), states)


def divide_mirror(room_bytes: int, mirror: pb.MirrorStatus, cache: CacheSize) -> CacheSize:
    """The mirror's pages of each kind, or none if it lacks room for a page of each.

    The mirror may be larger than the cache, so that pages barred after a fault cost no cached block.
    """
    state_pages = 0
    if cache.states:
        for_states = max(room_bytes // 2, room_bytes - 2 * cache.blocks * mirror.page_bytes)
        state_pages = max(min(for_states // mirror.state_page_bytes, 2 * cache.states), 1)
    pages = min((room_bytes - state_pages * mirror.state_page_bytes) // mirror.page_bytes, 2 * cache.blocks)
    return CacheSize(pages, state_pages) if pages > 0 else CacheSize(0)
