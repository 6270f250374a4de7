"""What is undone when a step has restored a page that fails its checksums.

No sequence's result depends on another sequence's blocks or states, so the epoch goes on, and the other sequences keep
their tokens from that step.
"""

from collections.abc import Collection
from typing import NamedTuple

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.batcher import Batcher
from phalanx.scheduler.engine.cache.sequence_cache import evict_prefix
from phalanx.scheduler.engine.cache.state_pool import SavedState
from phalanx.scheduler.engine.sequence import Sequence


class Spoiled(NamedTuple):
    batcher: Batcher
    blocks: set[int]
    states: list[SavedState]
    """`blocks` and `states` were restored from the damaged pages."""
    sequences: dict[Sequence, int]
    """Each sequence that has them or what was computed from them, with the index of its first block in doubt."""

    def discard(self) -> None:
        """The caller must drop what the steps in flight compute for `sequences`, which are prefilled again."""
        batcher = self.batcher
        # Starting over publishes a sequence's blocks and states, so it comes before any eviction.
        for sequence in self.sequences:
            if not sequence.finished:
                batcher.start_over(sequence)
        for block in self.blocks:
            batcher.pool.evict(block)
        keys = [saved.key for saved in self.states if saved.key]
        for sequence, first in self.sequences.items():
            evict_prefix(batcher.pool, batcher.groups, sequence.prefix_keys, sequence.length, first)
            keys += map(sequence.prefix_keys.key, range(first, sequence.length // BLOCK_SIZE))
        if batcher.states:
            for key in keys:
                batcher.states.evict(key)


def find_spoiled(batcher: Batcher, number: int, results: Collection[pb.StepResponse]) -> Spoiled | None:
    """Takes every rank's answer to the step being committed, before the pools confirm that step."""
    pages = {page for result in results for page in result.damaged_pages}
    state_pages = {page for result in results for page in result.damaged_state_pages}
    if not (pages or state_pages):
        return None
    assert batcher.mirror
    blocks = batcher.mirror.restored_from(number, pages)
    states = batcher.state_mirror.restored_from(number, state_pages) if batcher.state_mirror else {}
    involved, sequences = batcher.running, dict[Sequence, int]()
    for step, entry, sequence, start, cache in batcher.mirror.entries_from(number):
        involved.append(sequence)
        if (step == number and entry in states) or not blocks.isdisjoint(cache.reached_from(start)):
            sequences.setdefault(sequence, start // BLOCK_SIZE)
    # What a step computes is published when the step is made, so other sequences may have found it already.
    first_keys = {(first, key) for sequence, first in sequences.items() if (key := _key(sequence, first))}
    for sequence in batcher.running:
        if sequence.cache and not blocks.isdisjoint(sequence.cache.blocks()):
            sequences.setdefault(sequence, sequence.scheduled // BLOCK_SIZE)
    for first, key in first_keys:
        for sequence in involved:
            if _key(sequence, first) == key:
                sequences[sequence] = min(first, sequences.get(sequence, first))
    return Spoiled(batcher, blocks, list(states.values()), sequences)


def _key(sequence: Sequence, index: int) -> bytes | None:
    return sequence.prefix_keys.key(index) if index < sequence.length // BLOCK_SIZE else None
