"""What a layer keeps of each token, and how a model's layers are divided into cache groups."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch

from phalanx.errors import ConfigError
from phalanx.protos import BLOCK_SIZE
from phalanx.shard.cache.depths import HeadShape, choose_depths

CHECKSUM_BYTES = 8
"""In the mirror, a checksum follows each row, and each head of a state."""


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
class VectorSpec:
    """One layer's vectors for each token: its latent, and then its indexer's key if it has an indexer.

    They count as a single head, which every rank holds.
    """

    widths: tuple[int, ...]
    dtype: torch.dtype

    heads: ClassVar[int] = 1
    held_heads: ClassVar[range] = range(1)

    @property
    def row_bytes(self) -> int:
        return sum(self.widths) * self.dtype.itemsize


@dataclass(frozen=True)
class BlockShape:
    """What a block holds while it serves some group: a spec with no window for each layer that it has room for."""

    layers: tuple[CacheSpec | VectorSpec, ...]

    @property
    def heads(self) -> int:
        return self.layers[0].heads

    @property
    def held_heads(self) -> range:
        return self.layers[0].held_heads

    @cached_property
    def row_bytes(self) -> int:
        """The size of one slot under one head, over all the layers."""
        return sum(spec.row_bytes for spec in self.layers)

    @cached_property
    def slot_bytes(self) -> int:
        """The size of one slot on this rank."""
        return len(self.held_heads) * self.row_bytes


@dataclass(frozen=True)
class CachePlan:
    """A model's cache groups. A group is layers with the same window and the same heads, which share a block table.

    A block has room for any group, so all groups take their blocks from one pool. The groups, and the size of a page,
    are the same on every rank and at every shard count. A plan allocates nothing.
    """

    shapes: tuple[BlockShape, ...]
    """Most models have one."""
    windows: tuple[int, ...]
    layers: tuple[tuple[int, ...], ...]
    shape_numbers: tuple[int, ...]
    """Each group's window, its layers, and its index in `shapes`. Groups with no window come first."""

    @classmethod
    def of(cls, specs: Mapping[int, CacheSpec | VectorSpec], max_model_len: int) -> "CachePlan":
        """`specs` has the layers that keep anything, by index."""
        with_heads = {layer: spec for layer, spec in specs.items() if isinstance(spec, CacheSpec)}
        if not with_heads:
            return cls((BlockShape(tuple(specs.values())),), (0,), (tuple(specs),), (0,))
        if len(with_heads) < len(specs):
            raise ConfigError("A model with both latent attention and ordinary attention is not supported.")
        kinds = {
            layer: (spec.window if spec.window < max_model_len else 0, HeadShape(spec.heads, spec.head_size))
            for layer, spec in with_heads.items()
        }
        depths = choose_depths(Counter(kinds.values()), max_model_len)
        shapes, groups = [], []
        for heads, depth in depths.items():
            (spec,) = {replace(with_heads[layer], window=0) for layer, kind in kinds.items() if kind[1] == heads}
            shapes.append(BlockShape((spec,) * depth))
        for window, heads in sorted(set(kinds.values())):
            layers, depth = [layer for layer, kind in kinds.items() if kind == (window, heads)], depths[heads]
            number = list(depths).index(heads)
            groups += [(window, tuple(layers[at : at + depth]), number) for at in range(0, len(layers), depth)]
        return cls(tuple(shapes), *zip(*groups, strict=True))

    @property
    def groups(self) -> int:
        return len(self.layers)

    @property
    def has_vectors(self) -> bool:
        return isinstance(self.shapes[0].layers[0], VectorSpec)

    @property
    def block_bytes(self) -> int:
        """The size of a block on this rank. It is 0 for an encoder, which has no groups."""
        return BLOCK_SIZE * max((shape.slot_bytes for shape in self.shapes), default=0)

    @property
    def page_bytes(self) -> int:
        """The size of a block in the mirror, which has each of the model's heads once, with checksums."""
        return BLOCK_SIZE * max(shape.heads * (shape.row_bytes + CHECKSUM_BYTES) for shape in self.shapes)
