"""Which blocks of the KV cache a sequence of some length needs.

A model's layers are divided into *cache groups*, and a block has room for the layers of any one of them. All groups
therefore take their blocks from one pool, and share its memory as requests need it. A sequence has a block
table for each group. Most models have one group.
"""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb

STATES_EACH = 2
"""The recurrent states that a running sequence can always have: one to read, and one to store."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def most_sequences(max_seqs: int, num_states: int) -> int:
    """How many sequences can run at once. `num_states` is 0 for a model with no recurrent layers."""
    return min(max_seqs, num_states // STATES_EACH) if num_states else max_seqs


@dataclass(frozen=True)
class CacheGroup:
    window: int = 0
    """How many positions a token sees, its own included. 0 means all earlier ones."""
    shape: int = 0
    """Equal for groups that lay out a block alike. Most models have one shape."""

    def first_needed(self, position: int) -> int:
        """The index of the first block that is needed to go on from the start of that position's block.

        Counting from the block's start means that whatever a sequence holds is also a usable prefix-cache entry.
        """
        return max(position - position % BLOCK_SIZE - self.window + 1, 0) // BLOCK_SIZE if self.window else 0

    def blocks_needed(self, tokens: int, step_tokens: int) -> int:
        """The most that a sequence of this length must hold at once, if a step computes up to `step_tokens` of it."""
        whole = blocks_for(tokens)
        # One step's span may begin anywhere in a block, and two samples may be in flight before it.
        return min(whole, blocks_for(self.window) + blocks_for(step_tokens + 2) + 1) if self.window else whole


@dataclass(frozen=True)
class CacheGroups:
    groups: tuple[CacheGroup, ...] = (CacheGroup(),)
    step_tokens: int = 0
    """The most tokens in a step."""
    is_encoder: bool = False
    """An encoder computes each prompt whole in one step, and so needs no blocks."""

    @classmethod
    def of(cls, reported: Iterable[pb.CacheGroup], step_tokens: int) -> "CacheGroups":
        return cls(tuple(CacheGroup(group.window, group.shape) for group in reported) or cls.groups, step_tokens)

    def __len__(self) -> int:
        return len(self.groups)

    @property
    def has_shapes(self) -> bool:
        return any(group.shape for group in self.groups)

    def blocks_needed(self, tokens: int) -> int:
        if self.is_encoder:
            return 0
        return sum(group.blocks_needed(tokens, self.step_tokens) for group in self.groups)

    def longest_in(self, num_blocks: int) -> int:
        """The most tokens that one sequence can have in a cache of this size."""
        return bisect.bisect(range(1, 2**30), num_blocks, key=self.blocks_needed)
