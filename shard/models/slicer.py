"""Cuts one rank's share out of a layer's projections."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from phalanx.kernels.ops import Weight
from phalanx.shard.models.adapters.targets import AdapterTarget
from phalanx.shard.models.adapters.targets import Part as Part
from phalanx.shard.weights.matrices import ALIGNMENT, Biased, Indices, Matrices, as_tensor, fuse
from phalanx.shard.weights.partition import split


@dataclass(frozen=True)
class Slicer:
    matrices: Matrices
    hidden_size: int
    rank: int
    size: int
    gathers: bool
    transposed: bool
    targets: list[AdapterTarget] | None = None
    """Collects the weights that can take an adapter, if the slice has slots for adapters."""

    @property
    def output_shares(self) -> list[range]:
        """Each rank's part of the hidden state, from `whole_rows`."""
        return split(self.hidden_size, self.size, ALIGNMENT)

    def by_rows(self, parts: Sequence[Part], has_bias: bool) -> Biased:
        """Fuses our rows of several projections of the hidden state."""
        matrices, hidden = self.matrices, range(self.hidden_size)
        read = [matrices.read(name, (n, len(hidden)), ours, hidden, self.transposed) for name, n, ours in parts]
        biases = [matrices.read_dense(f"{name}.bias", (n,), ours) for name, n, ours in parts if has_bias]
        return fuse(read), torch.cat(biases) if has_bias else None

    def by_columns(self, name: str, columns: int, ours: Indices, has_bias: bool, muted: bool = False) -> Biased:
        """Our term of a projection that the ranks sum. Only rank 0 adds the bias."""
        rows = range(self.hidden_size)
        matrix = self.matrices.read(name, (len(rows), columns), rows, ours, self.transposed)
        bias = self.matrices.read_dense(f"{name}.bias", (len(rows),), rows) if has_bias and self.rank == 0 else None
        return fuse([matrix], muted), bias

    def whole_rows(self, name: str, columns: Indices, has_bias: bool) -> Biased:
        """`columns` are all of them, in the order in which the ranks give their inputs."""
        rows, ours = self.hidden_size, self.output_shares[self.rank]
        matrix = self.matrices.read(name, (rows, len(columns)), ours, columns, self.transposed)
        return matrix, self.matrices.read_dense(f"{name}.bias", (rows,), ours) if has_bias else None

    def pack_rows(self, parts: Sequence[Part], has_bias: bool) -> Weight:
        """Packs `by_rows` as a weight that can take an adapter. The next two do likewise."""
        return self.adaptable(self.matrices.pack_whole(*self.by_rows(parts, has_bias)), parts, self.hidden_size)

    def pack_columns(self, name: str, columns: int, ours: Indices, has_bias: bool, muted: bool = False) -> Weight:
        weight = self.matrices.pack_whole(*self.by_columns(name, columns, ours, has_bias, muted))
        return self.adaptable(weight, [(name, weight.rows, range(0 if muted else weight.rows))], columns, ours)

    def pack_whole_rows(self, name: str, columns: Indices, has_bias: bool) -> Weight:
        weight = self.matrices.pack_whole(*self.whole_rows(name, columns, has_bias))
        return self.adaptable(weight, [(name, self.hidden_size, self.output_shares[self.rank])], len(columns), columns)

    def adaptable(self, weight: Weight, parts: Sequence[Part], inputs: int, columns: Indices | None = None) -> Weight:
        """Notes which rows and columns of which modules a weight has. `StepContext.linear` then adds adapters to it."""
        if self.targets is None:
            return weight
        self.targets.append(target := AdapterTarget.of(parts, inputs, range(inputs) if columns is None else columns))
        return replace(weight, target=len(self.targets) - 1) if any(target.shape.parts) else weight


def within_heads(heads: range, order: torch.Tensor) -> torch.Tensor:
    """The rows of these heads, with each head's in `order`."""
    return (as_tensor(heads)[:, None] * len(order) + order).flatten()


def in_turn(names: Sequence[str], sections: Sequence[tuple[int, Indices]]) -> list[Part]:
    """Finds sections (their rows, and ours) in a module each, or else one after another in a single module."""
    if len(names) > 1:
        return [(name, *section) for name, section in zip(names, sections, strict=True)]
    parts: list[Part] = []
    total, start = sum(rows for rows, _ in sections), 0
    for rows, ours in sections:
        moved = range(start + ours.start, start + ours.stop) if isinstance(ours, range) else start + ours
        parts.append((names[0], total, moved))
        start += rows
    return parts


def by_groups(name: str, groups: int, sections: Sequence[tuple[int, Indices]]) -> Part:
    """Finds sections (their rows, and ours) in a module that has one group's share of each, then the next group's."""
    total = sum(rows for rows, _ in sections)
    places = torch.arange(total).view(groups, -1).split([rows // groups for rows, _ in sections], 1)
    ours = [stored.flatten()[as_tensor(part)] for stored, (_, part) in zip(places, sections, strict=True)]
    return name, total, torch.cat(ours)
