"""What a layer keeps between steps, and how a model's layers are divided into cache groups."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from phalanx.protos import BLOCK_SIZE

MAX_GROUPS = 8
"""Each group costs the scheduler and the ranks one more block table for every sequence."""


@dataclass(frozen=True)
class CacheSpec:
    """One layer's keys and values."""

    heads: int
    """The KV heads of the whole model."""
    runs: tuple[range, ...]
    """The KV heads that this rank holds, in consecutive runs. Each run has its own tensors."""
    head_size: int
    dtype: torch.dtype
    window: int = 0
    """How many positions a token sees, its own included. 0 means all earlier ones."""

    @property
    def held_heads(self) -> range:
        return range(self.runs[0].start, self.runs[-1].stop)

    @property
    def row_bytes(self) -> int:
        """The size of one token under one head."""
        return 2 * self.head_size * self.dtype.itemsize


@dataclass(frozen=True)
class CachePlan:
    """A model's cache groups. A group is up to `depth` layers with the same spec, which share a block table.

    A block has room for `depth` layers whichever group it serves, so all groups take their blocks from one pool. The
    plan's groups and depth are the same on every rank and at every shard count.
    """

    shape: CacheSpec
    """Every layer's spec, apart from the window."""
    windows: tuple[int, ...]
    layers: tuple[tuple[int, ...], ...]
    """Each group's window, and its layers. Groups with no window come first."""

    @classmethod
    def of(cls, specs: Mapping[int, CacheSpec], max_model_len: int) -> "CachePlan":
        """`specs` has the layers that keep anything, by index."""
        # Blocks are interchangeable only while all layers have one shape.
        (shape,) = {replace(spec, window=0) for spec in specs.values()}
        by_window: dict[int, list[int]] = {}
        for layer, spec in specs.items():
            by_window.setdefault(spec.window if spec.window < max_model_len else 0, []).append(layer)
        depth = _best_depth({window: len(layers) for window, layers in by_window.items()})
        groups = [
            (window, tuple(layers[start : start + depth]))
            for window, layers in sorted(by_window.items())
            for start in range(0, len(layers), depth)
        ]
        return cls(shape, *zip(*groups, strict=True))

    @property
    def groups(self) -> int:
        return len(self.layers)

    @property
    def depth(self) -> int:
        return max(map(len, self.layers))

    @property
    def row_bytes(self) -> int:
        """The size of one slot under one head, over all the layers of a block."""
        return self.depth * self.shape.row_bytes

    @property
    def block_bytes(self) -> int:
        """The size of a block on this rank."""
        return BLOCK_SIZE * len(self.shape.held_heads) * self.row_bytes

    @property
    def page_bytes(self) -> int:
        """The size of a block in the mirror, which has the heads of all ranks."""
        return BLOCK_SIZE * self.shape.heads * self.row_bytes


def _best_depth(counts: Mapping[int, int]) -> int:
    """The layers in a group that waste the least memory, given how many layers have each window."""

    def waste(depth: int) -> int:
        # Unused room in a group with no window counts double, because that group's blocks are held for longer.
        return sum(-count % depth * (1 if window else 2) for window, count in counts.items())

    # The deepest comes first, so a tie goes to the fewest groups.
    depths = range(max(counts.values()), 0, -1)
    return min((d for d in depths if sum(-(-count // d) for count in counts.values()) <= MAX_GROUPS), key=waste)
