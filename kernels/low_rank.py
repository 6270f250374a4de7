"""What the ops for LoRA adapters take. An adapter adds scale * B @ (A @ x) to the product of x with a base matrix.

A packed weight may join several of a checkpoint's matrices by rows, as queries, keys and values are joined. Each is a
*part*, and has its own A, B, rank and scale.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

_PADDING = 16
"""Rows are padded to a multiple of this, for a CPU's panels and a GPU's tiles."""


def padded_rows(rows: int) -> int:
    return rows + -rows % _PADDING


def even(size: int) -> int:
    return size + size % 2


class LowRankShape(NamedTuple):
    columns: int
    parts: tuple[int, ...]
    """The rows of each."""

    def a_elements(self, max_rank: int) -> int:
        """The room for the A of every part, one under another."""
        return padded_rows(len(self.parts) * even(max_rank)) * even(self.columns)

    def elements(self, max_rank: int) -> int:
        """The size of one slot, on every back end."""
        return self.a_elements(max_rank) + sum(map(padded_rows, self.parts)) * even(max_rank)


@dataclass(frozen=True)
class LowRankBank:
    """Every slot's A and B for one weight. A tensor may have gaps between its slots.

    Kernels read ranks from `places` as they run, so a recording or a graph stays valid when a slot is filled again.
    """

    shape: LowRankShape
    max_rank: int
    data: Tensor
    """[slots, `shape.elements`], in the model's type. The layout of a slot belongs to the back end."""
    places: Tensor
    """int32 [slots, parts, 2]: the first row of the part's A, and its rank. Both are even. A rank of 0 adds nothing."""
    scales: Tensor
    """float32 [slots, parts]."""
    starts: Tensor
    """int32 [parts + 1]: the weight's row at which each part begins, and then its rows. No slot changes it."""

    @cached_property
    def plain(self) -> tuple[Tensor, Tensor]:
        """The reference's layout: A [slots, rows of A, columns], and B transposed [slots, rank, the weight's rows]."""
        rank, (columns, parts) = even(self.max_rank), self.shape
        a, b = self.data.tensor_split([self.shape.a_elements(rank)], 1)
        return a.unflatten(1, (-1, even(columns)))[..., :columns], b.unflatten(1, (rank, -1))[..., : sum(parts)]


class LowRankTerm(NamedTuple):
    """What adapters add to one product in one step."""

    bank: LowRankBank
    slots: Tensor
    """int32 [T]: each row's slot, or -1."""


def new_banks(
    shapes: Sequence[LowRankShape], slots: int, max_rank: int, new_memory: Callable[[int, int], Tensor]
) -> tuple[list[LowRankBank], Tensor]:
    """Empty banks in one allocation, and the places of them all. Zeros in a slot's row of those empty the slot."""
    counts = [len(shape.parts) for shape in shapes]
    data = new_memory(slots, sum(sizes := [shape.elements(max_rank) for shape in shapes]))
    places = torch.zeros(slots, sum(counts), 2, dtype=torch.int32, device=data.device)
    scales = torch.zeros(slots, sum(counts), device=data.device)
    rows = [row for shape in shapes for row in itertools.accumulate(shape.parts, initial=0)]
    starts = torch.tensor(rows, dtype=torch.int32, device=data.device).split([count + 1 for count in counts])
    pieces = zip(shapes, data.split(sizes, 1), places.split(counts, 1), scales.split(counts, 1), starts, strict=True)
    return [LowRankBank(shape, max_rank, *tensors) for shape, *tensors in pieces], places
