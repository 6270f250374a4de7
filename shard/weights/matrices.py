"""A rank's share of each of a layer's matrices, dense or quantised."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.kernels.checks.subject import Specimens
from phalanx.kernels.ops import Ops, Weight
from phalanx.kernels.quantized import Quantized
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.partition import split
from phalanx.shard.weights.quantization.packed import column_groups, read_packed
from phalanx.shard.weights.quantization.rounding import group_size_for, quantize
from phalanx.shard.weights.quantization.scheme import Scheme

Indices = range | Tensor
"""Rows or columns, in the order wanted. A tensor is int64."""

Matrix = Tensor | Quantized

ALIGNMENT = 16


def as_tensor(indices: Indices) -> Tensor:
    return torch.arange(indices.start, indices.stop) if isinstance(indices, range) else indices


class Matrices:
    """A name is a module's, with no ".weight". A shape is [outputs, inputs]."""

    def __init__(
        self, checkpoint: Checkpoint, scheme: Scheme | None, ops: Ops, specimens: Specimens | None = None
    ) -> None:
        """Each kind of matrix that is packed is added to `specimens`, for the self-check."""
        self._specimens = specimens
        self._checkpoint = checkpoint
        self._scheme = scheme
        self._ops = ops

    def split_inputs(self, name: str, columns: int, size: int) -> list[Indices]:
        """Shares out a matrix's inputs, in any order that keeps its quantisation groups whole. For an MLP's last."""
        if not self._scheme:
            return list(split(columns, size, ALIGNMENT))
        unit = self._scheme.group_size if self._scheme.group_size > 0 and self._is_packed(name) else 0
        parts = split(columns, size, unit or group_size_for(columns))
        if not self._is_packed(name):
            return list(parts)
        order = column_groups(self._checkpoint, self._scheme, name, columns).argsort(stable=True)
        return list(parts) if bool((order.diff() == 1).all()) else [order[part.start : part.stop] for part in parts]

    def read(
        self, name: str, shape: tuple[int, int], rows: Indices, columns: Indices, transposed: bool = False
    ) -> Matrix:
        """`transposed` says that a dense checkpoint holds it as [inputs, outputs]."""
        if self._scheme and self._is_packed(name):
            return read_packed(self._checkpoint, self._scheme, name, shape, as_tensor(rows), as_tensor(columns))
        if transposed:
            return self.read_dense(f"{name}.weight", shape[::-1], columns, rows).T
        return self.read_dense(f"{name}.weight", shape, rows, columns)

    def read_dense(self, tensor_name: str, shape: tuple[int, ...], *indices: Indices) -> Tensor:
        """Also for a bias, whose rows go with its matrix's."""
        spans = [i if isinstance(i, range) else range(int(i.min()), int(i.max()) + 1) for i in indices]
        part = self._checkpoint.read(tensor_name, shape, *spans)
        for dimension, (wanted, span) in enumerate(zip(indices, spans, strict=True)):
            part = part if isinstance(wanted, range) else part.index_select(dimension, wanted - span.start)
        return part

    def pack(self, parts: Sequence[Matrix], bias: Tensor | None = None, muted: bool = False) -> Weight:
        """Fuses matrices with the same inputs, by rows. A muted one gives only its bias."""
        scheme, dense = self._scheme, [part for part in parts if isinstance(part, Tensor)]
        if scheme and len(dense) == len(parts) and (scheme.rounds_dense or self._checkpoint.is_dummy):
            parts, dense = [quantize(part, scheme.bits if self._checkpoint.is_dummy else 8) for part in dense], []
        quantized = [part for part in parts if isinstance(part, Quantized)]
        if dense and not quantized:
            matrix = torch.cat(dense) if len(dense) > 1 else dense[0]
            return self.pack_whole(torch.zeros_like(matrix) if muted else matrix, bias)
        if dense or any(_grouping(part) != _grouping(quantized[0]) for part in quantized):
            raise ConfigError("The checkpoint quantises projections of one input differently, which is not supported.")
        fields = {key: torch.cat([getattr(part, key) for part in quantized]) for key in ("codes", "zeros", "scales")}
        fields["scales"] *= not muted
        return self.pack_whole(replace(quantized[0], **fields), bias)  # type: ignore[arg-type]

    def pack_whole(self, matrix: Matrix, bias: Tensor | None = None) -> Weight:
        """As it is, whatever the scheme."""
        ops = self._ops
        weight = ops.pack_quantized(matrix, bias) if isinstance(matrix, Quantized) else ops.pack(matrix, bias)
        if self._specimens:
            self._specimens.add_matrix(weight, matrix, bias)
        return weight

    def pack_table(self, matrix: Tensor, is_multiplied: bool = False) -> Weight:
        weight = self._ops.pack_table(matrix)
        if self._specimens:
            self._specimens.add_table(weight, matrix)
            if is_multiplied:
                self._specimens.add_matrix(weight, matrix)
        return weight

    def _is_packed(self, name: str) -> bool:
        """A checkpoint may leave some matrices dense."""
        return self._checkpoint.has(f"{name}.qweight")


def _grouping(matrix: Quantized) -> object:
    return matrix.group_size, None if matrix.sources is None else matrix.sources.tolist()
