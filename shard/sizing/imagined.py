"""Stand-ins for a checkpoint that is not here. Its matrices are meta tensors, which have a shape and no values."""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from phalanx.kernels.experts import Experts
from phalanx.kernels.ops import Ops
from phalanx.kernels.quantized import MXFP4_GROUP, NVFP4_GROUP, Quantized
from phalanx.shard.sizing.forms import Form, Forms
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.matrices import Biased, Indices, Matrices, Matrix
from phalanx.shard.weights.quantization.scheme import Scheme

_SAMPLE = "sample"
_SAMPLE_ROWS = 256
"""Two blocks of FP8, so that a reader can tell scales of blocks from one scale for the tensor."""
_FIRST_EXPERT = "experts.0."


def _ones(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Takes the memory of one element."""
    return torch.ones((), dtype=dtype).expand(shape)


def _part(whole: Tensor, ranges: Iterable[range]) -> Tensor:
    return whole[tuple(slice(each.start, each.stop) for each in ranges)]


class ImaginedCheckpoint(Checkpoint):
    """Has no optional tensor, and gives any other that it is asked for. Vectors have values, which loaders check."""

    is_dummy = True

    def __init__(self) -> None:
        super().__init__([], lambda done, total: None)

    def read(self, name: str, shape: tuple[int, ...], *ranges: range, dtypes: Collection[torch.dtype] = ()) -> Tensor:
        whole = torch.empty(shape, dtype=torch.bfloat16, device="meta") if len(shape) == 2 else _ones(*shape)
        return _part(whole, ranges)


class _OneMatrix(Checkpoint):
    """The tensors of one module, with values that every reader accepts."""

    def __init__(self, form: Form | None, rows: int, columns: int, is_dummy: bool) -> None:
        self.is_dummy = is_dummy
        self._parts = {f"{_SAMPLE}.{part}": tensor for part, tensor in _tensors(form, rows, columns).items()}

    def has(self, name: str) -> bool:
        return name in self._parts

    def layout(self, name: str) -> Tensor:
        return self._parts[name]

    def read(self, name: str, shape: tuple[int, ...], *ranges: range, dtypes: Collection[torch.dtype] = ()) -> Tensor:
        return _part(self._parts[name], ranges).clone(memory_format=torch.contiguous_format)


def _tensors(form: Form | None, rows: int, columns: int) -> dict[str, Tensor]:
    """Where tools have several layouts that are read into the same coding, this gives one of them."""
    if not form:
        return {"weight": _ones(rows, columns)}

    def words(count: int) -> int:
        return -(-count * form.bits // 32)

    size = form.group_size if form.group_size > 0 else columns
    groups, e4m3, order = -(-columns // size), torch.float8_e4m3fn, {}
    scales = _ones(-(-rows // max(form.block_rows, 1)), groups)
    if form.is_shuffled:
        places = torch.randperm(columns, generator=torch.Generator().manual_seed(0))
        order = {"g_idx" if form.kind == "gptq" else "weight_g_idx": places // size}
    match form.kind:
        case "awq" | "gptq":
            shape = (columns, words(rows)) if form.kind == "awq" else (words(columns), rows)
            codes, zeros = _ones(*shape, dtype=torch.int32), _ones(groups, words(rows), dtype=torch.int32)
            return {"qweight": codes, "qzeros": zeros, "scales": scales.T, **order}
        case "int":
            codes = _ones(rows, words(columns), dtype=torch.int32)
            points = {} if form.is_symmetric else {"weight_zero_point": _ones(*scales.shape, dtype=torch.int8)}
            return {"weight_packed": codes, "weight_scale": scales, **points, **order}
        case "fp8":
            return {"weight": _ones(rows, columns, dtype=e4m3), "weight_scale": scales}
        case "nvfp4":
            return {
                "weight": _ones(rows, -(-columns // 2), dtype=torch.uint8),
                "weight_scale": _ones(rows, -(-columns // NVFP4_GROUP), dtype=e4m3),
                "weight_scale_2": _ones(dtype=torch.float32),
            }
    blocks = _ones(rows, columns // MXFP4_GROUP, MXFP4_GROUP // 2, dtype=torch.uint8)
    return {"blocks": blocks, "scales": blocks[..., 0]}


class ImaginedMatrices(Matrices):
    """The real readers choose each matrix's coding, from one row of it. The other rows are like that one."""

    def __init__(self, forms: Forms, scheme: Scheme | None, ops: Ops, is_dummy: bool) -> None:
        """`is_dummy` is for --load-format dummy, which makes up weights in codings of its own."""
        super().__init__(ImaginedCheckpoint(), scheme, ops)
        self.forms, self._is_dummy = forms, is_dummy
        self.names_read: list[str] = []
        self._first_rows: dict[Hashable, Matrix] = {}

    def of_expert(self, expert: int, count: int, transposed: bool = False) -> Matrices:
        return self

    def is_packed(self, name: str) -> bool:
        self.names_read.append(name)
        return self.forms.of(name) is not None

    def order_inputs(self, name: str, columns: int) -> Indices:
        return self._real(name, _SAMPLE_ROWS, columns).order_inputs(_SAMPLE, columns)

    def input_unit(self, name: str, columns: int, shards: int = 1) -> int:
        return self._real(name, _SAMPLE_ROWS, columns).input_unit(_SAMPLE, columns, shards)

    def read(
        self, name: str, shape: tuple[int, int], rows: Indices, columns: Indices, transposed: bool = False
    ) -> Matrix:
        self.names_read.append(name)
        shape = min(shape[0], _SAMPLE_ROWS), shape[1]
        key = self.forms.of(name), shape, columns if isinstance(columns, range) else columns.numpy().tobytes()
        if key not in self._first_rows:
            self._first_rows[key] = self._real(name, *shape).read(_SAMPLE, shape, range(1), columns)
        return map_rows(self._first_rows[key], lambda part: part.new_empty(len(rows), *part.shape[1:], device="meta"))

    def pack_experts(self, count: int, read_shares: Callable[[], Iterable[Biased]]) -> Experts:
        """The first expert stands for all, unless the config gives another a different form."""
        known, needed = len(self.names_read), 1
        if self.forms.names_single_experts:
            next(iter(read_shares()))
            for first in set(self.names_read[known:]):
                names = [first.replace(_FIRST_EXPERT, f"experts.{expert}.") for expert in range(count)]
                self.names_read += names
                needed = count if len(set(map(self.forms.of, names))) > 1 else needed
        return super().pack_experts(count, lambda: itertools.islice(read_shares(), needed))

    def _real(self, name: str, rows: int, columns: int) -> Matrices:
        return Matrices(_OneMatrix(self.forms.of(name), rows, columns, self._is_dummy), self._scheme, self._ops)


def map_rows(matrix: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    """Changes each of a matrix's tensors that has an entry for every row."""
    if not isinstance(matrix, Quantized):
        return change(matrix)
    matrix = replace(matrix, stored=matrix.codes)
    parts = {name: part for name, part in vars(matrix).items() if isinstance(part, Tensor) and name != "sources"}
    return replace(matrix, **{name: change(part) for name, part in parts.items()})  # type: ignore[arg-type]
