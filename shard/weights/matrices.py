"""A rank's share of each of a layer's matrices, dense or quantised."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from phalanx.kernels.checks.subject import ExpertSpecimens, Specimen, Specimens
from phalanx.kernels.experts import Experts
from phalanx.kernels.latent import HeadMatrices
from phalanx.kernels.ops import Ops, Weight
from phalanx.kernels.quantized import GROUP_SIZES, Quantized
from phalanx.kernels.stored_codes import join_codes
from phalanx.kernels.tuned import TunedOps
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.indices import Indices as Indices
from phalanx.shard.weights.indices import as_tensor as as_tensor
from phalanx.shard.weights.indices import simplified
from phalanx.shard.weights.partition import whole_or_half
from phalanx.shard.weights.quantization.mixed import coding_of, common_coding, recode, warn_of_widening
from phalanx.shard.weights.quantization.packed import column_groups, read_packed
from phalanx.shard.weights.quantization.rounding import group_size_for, quantize
from phalanx.shard.weights.quantization.scaled import ScaledMatrix, scale_name
from phalanx.shard.weights.quantization.scheme import Scheme
from phalanx.shard.weights.stacked import OneExpert

Matrix = Tensor | Quantized

Biased = tuple[Matrix, Tensor | None]
"""A matrix and its bias."""

ALIGNMENT = 16


class _MixedCodings(Exception):
    """The experts of one bank are quantised differently."""


class Matrices:
    """A name is a module's, with no ".weight". A shape is [outputs, inputs]."""

    def __init__(
        self, checkpoint: Checkpoint, scheme: Scheme | None, ops: Ops, specimens: Specimens | None = None
    ) -> None:
        """Each kind of matrix that is packed is added to `specimens`, for the self-check."""
        self.packed_bytes = 0
        self._specimens = specimens
        self._checkpoint = checkpoint
        self._scheme = scheme
        self._ops = ops
        if scheme and scheme.fp8_inputs and isinstance(ops, TunedOps):
            ops.fp8_inputs = True

    def of_expert(self, expert: int, count: int, transposed: bool = False) -> "Matrices":
        """For reading from tensors that hold all of a layer's experts."""
        return Matrices(OneExpert(self._checkpoint, expert, count, transposed), self._scheme, self._ops)

    @contextlib.contextmanager
    def forgetting_on_error(self) -> Iterator[None]:
        """For a part that the model can do without. If it fails, what was packed of it is neither counted nor kept."""
        specimens, packed_bytes = vars(self._specimens or Specimens()), self.packed_bytes
        before = {name: copy.copy(part) for name, part in specimens.items()}
        try:
            yield
        except Exception:
            self.packed_bytes = packed_bytes
            specimens.update(before)
            raise

    def has(self, name: str) -> bool:
        return self._checkpoint.has(f"{name}.weight") or self.is_packed(name)

    def stored_shape(self, name: str) -> tuple[int, ...]:
        """Empty for a matrix whose codes are packed into words. A byte of NVFP4 counts as two columns."""
        if not self._checkpoint.has(weight := f"{name}.weight"):
            return ()
        *others, last = (layout := self._checkpoint.layout(weight)).shape
        return *others, last * 2 if layout.dtype == torch.uint8 else last

    def is_packed(self, name: str) -> bool:
        """A checkpoint may leave some matrices dense."""
        if self._scheme and self._scheme.format == "scaled":
            return bool(scale_name(self._checkpoint, name))
        return self._checkpoint.has(f"{name}.qweight")

    def order_inputs(self, name: str, columns: int) -> Indices:
        """All of a matrix's inputs, with each quantisation group's together. An MLP's last can take any order."""
        if not (self._scheme and self.is_packed(name)):
            return range(columns)
        if self._scheme.format == "scaled":
            groups = ScaledMatrix(self._checkpoint, self._scheme, name).scattered_groups(columns)
        else:
            groups = column_groups(self._checkpoint, self._scheme, name, columns)
        return range(columns) if groups is None else simplified(groups.argsort(stable=True))

    def input_unit(self, name: str, columns: int, shards: int = 1) -> int:
        """Inputs in that order are best cut at multiples of this, for so many shards."""
        if not (scheme := self._scheme):
            return ALIGNMENT
        if not self.is_packed(name):
            return group_size_for(columns)
        float4_group = scheme.format == "scaled" and ScaledMatrix(self._checkpoint, scheme, name).float4_group()
        if not float4_group and scheme.block_rows > 1 and scheme.group_size == GROUP_SIZES[0]:
            # Both halves of a block keep its scale, so no value changes.
            return whole_or_half(columns, shards, scheme.group_size)
        return float4_group or (scheme.group_size if scheme.group_size > 0 else group_size_for(columns))

    def read(
        self, name: str, shape: tuple[int, int], rows: Indices, columns: Indices, transposed: bool = False
    ) -> Matrix:
        """`transposed` says that a dense checkpoint holds it as [inputs, outputs]."""

        def dense(columns: Indices) -> Tensor:
            if transposed:
                return self.read_dense(f"{name}.weight", shape[::-1], columns, rows).T
            return self.read_dense(f"{name}.weight", shape, rows, columns)

        scheme, is_dummy = self._scheme, self._checkpoint.is_dummy
        if scheme and self.is_packed(name):
            if scheme.format == "scaled":
                return ScaledMatrix(self._checkpoint, scheme, name).read(shape, rows, columns)
            return read_packed(self._checkpoint, scheme, name, shape, rows, columns)
        if not (scheme and (scheme.rounds_dense or is_dummy)):
            return dense(columns)
        # The groups are those of the whole matrix, and are rounded whole, so that no code depends on the split.
        assert isinstance(columns, range)
        size = group_size_for(shape[1])
        first, end = columns.start // size * size, min(-(-columns.stop // size) * size, shape[1])
        kept = slice(columns.start - first, columns.stop - first)
        return quantize(dense(range(first, end)), scheme.bits if is_dummy else 8, size, kept)

    def read_as_stored(self, name: str, rows: int, columns: int) -> Matrix:
        """A whole matrix, which stays dense if the checkpoint has it dense."""
        if self.is_packed(name):
            return self.read(name, (rows, columns), range(rows), range(columns))
        return self._checkpoint.read(f"{name}.weight", (rows, columns))

    def read_dense(self, tensor_name: str, shape: tuple[int, ...], *indices: Indices) -> Tensor:
        """Also for a bias, whose rows go with its matrix's."""
        return self._checkpoint.gather(tensor_name, shape, *indices)

    def read_table(self, tensor_name: str, shape: tuple[int, int], rows: range) -> Tensor:
        """Rows of an embedding. No kernel looks up codes, so a quantised embedding is widened."""
        if not self.is_packed(name := tensor_name.removesuffix(".weight")):
            return self._checkpoint.read(tensor_name, shape, rows)
        matrix = self.read(name, shape, rows, range(shape[1]))
        assert isinstance(matrix, Quantized)
        return matrix.dense().to(self._ops.dtype)

    def pack_experts(self, count: int, read_shares: Callable[[], Iterable[Biased]]) -> Experts:
        """Takes one expert at a time, so that only one is ever held twice. Mixed codings take further passes."""
        with contextlib.suppress(_MixedCodings):
            return self._pack_alike(count, read_shares())
        if not (coding := common_coding(codings := {coding_of(matrix) for matrix, _ in read_shares()})):
            warn_of_widening("A layer's experts", codings)
        return self._pack_alike(count, ((recode(matrix, coding), bias) for matrix, bias in read_shares()))

    def _pack_alike(self, count: int, shares: Iterable[Biased]) -> Experts:
        kinds, samples = set(), {}

        def checked() -> Iterator[Biased]:
            for expert, (matrix, bias) in enumerate(shares):
                shape = matrix.shape if isinstance(matrix, Tensor) else (matrix.rows, matrix.columns)
                kinds.add(kind := (*shape, bias is None, coding_of(matrix)))
                if len(kinds) > 1:
                    raise _MixedCodings
                if self._specimens and kind not in self._specimens.experts and expert in (0, count // 2, count - 1):
                    samples[expert] = matrix, bias
                yield matrix, bias

        experts = self._ops.keep(self._ops.pack_experts(checked(), count))
        self.packed_bytes += sum(weight.data.nbytes for weight in experts.weights)
        if self._specimens and samples:
            specimens = {expert: Specimen.of(experts.weights[expert], *share) for expert, share in samples.items()}
            self._specimens.experts[kinds.pop()] = ExpertSpecimens(experts, specimens)
        return experts

    def pack_whole(self, matrix: Matrix, bias: Tensor | None = None) -> Weight:
        """As it is, whatever the scheme."""
        ops = self._ops
        weight = ops.keep(ops.pack_quantized(matrix, bias) if isinstance(matrix, Quantized) else ops.pack(matrix, bias))
        self.packed_bytes += weight.data.nbytes
        if self._specimens:
            self._specimens.add_matrix(weight, matrix, bias)
        return weight

    def pack_heads(self, matrices: Tensor) -> HeadMatrices:
        packed = self._ops.keep(self._ops.pack_heads(matrices))
        self.packed_bytes += packed.data.nbytes
        return packed

    def keep_float(self, values: Matrix) -> Tensor:
        """A float32 copy on the device, for what must not be rounded to the model's type."""
        dense = values.dense() if isinstance(values, Quantized) else values
        kept = self._ops.keep(dense.to(self._ops.device, torch.float32, copy=True).contiguous())
        self.packed_bytes += kept.nbytes
        return kept

    def pack_table(self, matrix: Tensor, is_multiplied: bool = False) -> Weight:
        weight = self._ops.keep(self._ops.pack_table(matrix))
        self.packed_bytes += weight.data.nbytes
        if self._specimens:
            self._specimens.tables.append(Specimen.of(weight, matrix, None))
            if is_multiplied:
                self._specimens.add_matrix(weight, matrix)
        return weight


def is_one_coding(parts: Sequence[Matrix]) -> bool:
    """Whether `fuse` would leave each of them as compact as it is."""
    return len({coding_of(part) for part in parts}) == 1 and _is_one_order(parts)


def _is_one_order(parts: Sequence[Matrix]) -> bool:
    orders = (part.sources for part in parts if isinstance(part, Quantized) and part.sources is not None)
    return all(torch.equal(*pair) for pair in itertools.pairwise(orders))


def fuse(parts: Sequence[Matrix], muted: bool = False) -> Matrix:
    """Joins matrices with the same inputs, by rows. A muted one is all zeros."""
    codings = [coding_of(part) for part in parts]
    if not (coding := common_coding(codings) if _is_one_order(parts) else None):
        warn_of_widening("Projections of one input", codings)
    parts = [recode(part, coding) for part in parts]
    if dense := [part for part in parts if isinstance(part, Tensor)]:
        matrix = torch.cat(dense) if len(dense) > 1 else dense[0]
        return torch.zeros_like(matrix) if muted else matrix
    coded = [part for part in parts if isinstance(part, Quantized)]
    keys = "zeros", "scales", *(() if coded[0].row_scales is None else ("row_scales",))
    fields = {key: torch.cat([getattr(part, key) for part in coded]) for key in keys} if len(coded) > 1 else {}
    stored = join_codes([part.stored for part in coded]) if len(coded) > 1 else coded[0].stored
    fused = replace(coded[0], stored=stored, **fields)  # type: ignore[arg-type]
    if not muted:
        return fused
    if fused.row_scales is None:
        return replace(fused, scales=torch.zeros_like(fused.scales))
    return replace(fused, row_scales=torch.zeros_like(fused.row_scales))
