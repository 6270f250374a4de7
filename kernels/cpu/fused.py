"""The ops around dense products, writing where their readers want them. See csrc/fused.h."""

from collections.abc import Callable

import torch
from torch import Tensor, float32

from phalanx.kernels.cpu import attention, low_rank
from phalanx.kernels.cpu.compact import kernel_for
from phalanx.kernels.cpu.quantized import QuantizedWeight
from phalanx.kernels.cpu.sizes import padded
from phalanx.kernels.cpu.stream import Arguments, Stream, check
from phalanx.kernels.low_rank import LowRankTerm
from phalanx.kernels.ops import KVCache, Layout, Softening, Weight
from phalanx.kernels.safe_linear import Codes

_CACHE_LINE = 64
_GATES = ("silu_gate", "gelu_gate")


class CpuFusion:
    """`Fusion` has the meaning of each method."""

    def __init__(
        self,
        stream: Stream,
        weight_dtype: torch.dtype,
        operand_dtype: torch.dtype,
        cache_dtype: torch.dtype,
        check_weight: Callable[[Weight], None],
        pace: Callable[[Weight, int], Tensor | None],
    ) -> None:
        """`pace` gives the settings that the tuner chose for a weight and a number of tokens."""
        self._stream, self._check_weight, self._pace = stream, check_weight, pace
        self._weight_dtype, self._dtype, self._cache_dtype = weight_dtype, operand_dtype, cache_dtype

    def takes(self, weight: Weight) -> bool:
        return not isinstance(weight, QuantizedWeight | Codes) and self.is_aligned(weight.columns)

    def is_aligned(self, width: int) -> bool:
        return 0 < width == padded(width)

    def has_gate(self, op: str) -> bool:
        return op in _GATES

    def operand_words(self, columns: int) -> int:
        # An odd number of cache lines, so that a tile's rows fall in different sets of the cache.
        return (-(-columns * self._dtype.itemsize // _CACHE_LINE) | 1) * _CACHE_LINE // 4

    def empty(self, tokens: int, words: int) -> Tensor:
        return self._stream.empty(tokens, words)

    def operand(self, memory: Tensor, columns: int) -> Tensor:
        return memory.view(self._dtype)[:, :columns]

    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        tokens, width = check("residual", residual, float32, None, None)
        if x is not None:
            check("x", x, float32, tokens, width)
        check("weight", weight, float32, width)
        out = self.operand(self.empty(tokens, self.operand_words(width)), width)
        self._stream.call("add_norm", x, residual, weight, tokens, width, eps, *self._output(out, tokens, width))
        return out

    def attention(
        self, qkv: Tensor, cache: KVCache, layout: Layout, scale: float, window: int, softening: Softening, out: Tensor
    ) -> None:
        arguments = attention.attention_arguments(qkv, cache, self._cache_dtype, layout, scale, window, softening)
        width = qkv.shape[1] - 2 * cache.kv_heads * cache.head_size
        if not self.is_aligned(cache.head_size):
            raise ValueError(f"Heads of size {cache.head_size} cannot be written to an operand.")
        kernel = "attention_fp8" if self._cache_dtype == torch.float8_e4m3fn else "attention"
        self._stream.call(kernel, *arguments, *self._output(out, len(qkv), width))

    def linear(self, x: Tensor, weight: Weight, out: Tensor | None = None, term: LowRankTerm | None = None) -> Tensor:
        out = self.empty(len(x), weight.rows) if out is None else out
        stride = _check_rows("out", out, float32, len(x), weight.rows)
        self._multiply("linear_into", x, weight, (weight.rows, weight.columns), term, (out, stride))
        return out

    def gate(self, x: Tensor, weight: Weight, op: str, out: Tensor, term: LowRankTerm | None = None) -> None:
        if weight.rows % 2:
            raise ValueError(f"The weight must have two halves, not {weight.rows} rows.")
        if term and any(rows != padded(rows) for rows in term.bank.shape.parts):
            raise ValueError(f"The parts of a gate must be whole panels, unlike those of {term.bank.shape}.")
        sizes = weight.rows // 2, weight.columns, _GATES.index(op)
        self._multiply("gate_into", x, weight, sizes, term, self._output(out, len(x), weight.rows // 2))

    def _multiply(
        self, kernel: str, x: Tensor, weight: Weight, sizes: Arguments, term: LowRankTerm | None, outputs: Arguments
    ) -> None:
        inputs = *self._inputs(x, weight), *sizes, self._pace(weight, len(x))
        if not term:
            return self._stream.call(kernel_for(kernel, weight), *inputs, *outputs)
        if (shape := term.bank.shape).columns != weight.columns or sum(shape.parts) != weight.rows:
            raise ValueError(f"{shape} does not fit a {weight.rows} x {weight.columns} weight.")
        own = low_rank.arguments(self._stream, term, self._weight_dtype, len(x))
        self._stream.call(kernel_for(f"low_rank_{kernel}", weight), *inputs, *own, *outputs, holding=term.bank)

    def _inputs(self, x: Tensor, weight: Weight) -> Arguments:
        if not self.takes(weight):
            raise ValueError(f"This {weight.rows} x {weight.columns} weight cannot multiply an operand.")
        return x, _check_rows("x", x, self._dtype, len(x), weight.columns), len(x), *self._matrix(weight)

    def _matrix(self, weight: Weight) -> Arguments:
        self._check_weight(weight)
        return weight.data, weight.bias

    def _output(self, out: Tensor, tokens: int, width: int) -> Arguments:
        if not self.is_aligned(width):
            raise ValueError(f"{width} columns cannot be written to an operand.")
        return _check_rows("out", out, self._dtype, tokens, width), int(self._dtype != float32), out


def _check_rows(name: str, x: Tensor, dtype: torch.dtype, tokens: int, width: int) -> int:
    """Like `check`, for rows that may have gaps between them. Returns their stride."""
    strides = x.stride()
    if x.dtype != dtype or not x.is_cpu or x.shape != (tokens, width) or strides[1] != 1 or strides[0] < width:
        raise ValueError(
            f"{name} must be {dtype} [{tokens}, {width}] on the CPU, with contiguous rows, "
            f"not {x.dtype} {list(x.shape)} with strides {list(strides)} on {x.device}."
        )
    return strides[0]
