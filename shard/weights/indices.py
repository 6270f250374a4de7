"""Names some of a tensor's rows or columns. A range is read as a slice, which is much faster than a gather."""

import torch
from torch import Tensor

Indices = range | Tensor
"""Rows or columns, in the order wanted. A tensor is int64."""


def as_tensor(indices: Indices) -> Tensor:
    return torch.arange(indices.start, indices.stop) if isinstance(indices, range) else indices


def simplified(indices: Tensor) -> Indices:
    """A range, if the indices are consecutive."""
    span = span_of(indices)
    return span if torch.equal(indices, as_tensor(span)) else indices


def span_of(indices: Indices, unit: int = 1) -> range:
    """The elements from the first that is wanted to the last, where an element holds `unit` indices."""
    if not isinstance(indices, range):
        indices = range(int(indices.min()), int(indices.max()) + 1) if len(indices) else range(0)
    return range(indices.start // unit, -(-indices.stop // unit))
