"""The ops that multiply by one matrix."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from phalanx.kernels.cuda.base import WARP, CudaBase
from phalanx.kernels.cuda.experts import grouped
from phalanx.kernels.cuda.products.linear import invariant_linear
from phalanx.kernels.cuda.products.quantized_linear import QuantizedLinear
from phalanx.kernels.cuda.products.quantized_weight import PackedWeight
from phalanx.kernels.experts import Experts
from phalanx.kernels.ops import Weight
from phalanx.kernels.quantized import Quantized
from phalanx.kernels.safe_linear import Codes
from phalanx.kernels.tuned import unless_avoided

_TRIAL_TOKENS = (1, 24, 300)
"""A decode, a batch of them, and several tiles of a prefill."""
# As in float_linear.cu.
_THREADS, _PRODUCT_TOKENS, _PRODUCT_ROWS = 128, 8, 4
_WARPS = _THREADS // WARP


@dataclass(frozen=True)
class _Minifloats(Codes):
    alone: Experts


class CudaProducts(CudaBase):
    @functools.cached_property
    def _quantized(self) -> QuantizedLinear:
        return QuantizedLinear(self.dtype, self._architecture, self._multiprocessors, self.deterministic, self.avoided)

    def product_paths(self, weight: Weight) -> Mapping[str, Sequence[int]]:
        if isinstance(weight, _Minifloats):
            return {"minifloat_linear": _TRIAL_TOKENS}
        if isinstance(weight, PackedWeight | Codes):
            return self._quantized.paths()
        return {"linear": _TRIAL_TOKENS}

    def pack_quantized(self, matrix: Quantized, bias: Tensor | None = None) -> Weight:
        if matrix.is_float:
            codes = self.pack_expert(matrix, bias)
            return _Minifloats(**vars(codes), alone=self.join_experts([codes]))
        if not self._quantized.tiles:
            return super().pack_quantized(matrix, bias)
        self._context.activate()
        weight = self._quantized.pack(matrix, None if bias is None else self.vector(bias), self.device)
        self.unbuilt |= self._quantized.compile(weight)
        return weight

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        if isinstance(weight, PackedWeight):
            self._context.activate()
            return self._quantized.multiply(x, weight)
        if isinstance(weight, _Minifloats) and "minifloat_linear" not in self.avoided:
            self._context.activate()
            return grouped.grouped_linear(x, weight.alone, None, self._architecture)
        if not self.deterministic or isinstance(weight, Codes):
            return super().linear(x, weight)
        self._context.activate()
        return invariant_linear(x, weight, self._architecture)

    @unless_avoided("float_linear")
    def float_linear(self, x: Tensor, matrix: Tensor) -> Tensor:
        tokens, (rows, columns) = len(x), matrix.shape
        out = matrix.new_empty(tokens, rows)
        grid = -(-tokens // _PRODUCT_TOKENS), -(-rows // (_PRODUCT_ROWS * _WARPS))
        self._load_and_launch("float_linear", grid, _THREADS, out, x, matrix, tokens, rows, columns)
        return out
