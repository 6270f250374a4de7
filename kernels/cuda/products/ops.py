"""The ops that multiply by one matrix."""

import functools
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from phalanx.kernels.cuda.base import CudaBase
from phalanx.kernels.cuda.products import low_rank
from phalanx.kernels.cuda.products.dense import dense_candidates, router_candidates
from phalanx.kernels.cuda.products.minifloats import WIDENING_PATH, MinifloatLinear, arrange, can_round
from phalanx.kernels.cuda.products.quantized_linear import QuantizedLinear
from phalanx.kernels.cuda.products.quantized_weight import PackedWeight
from phalanx.kernels.cuda.products.row_linear import coding_of, group_of
from phalanx.kernels.cuda.products.tiling import ProductGpu
from phalanx.kernels.low_rank import LowRankTerm
from phalanx.kernels.ops import Weight
from phalanx.kernels.quantized import Quantized
from phalanx.kernels.safe_linear import Codes, keep_codes
from phalanx.kernels.tuned import unless_avoided
from phalanx.kernels.tuning.menus import Candidate, Case

_TRIAL_TOKENS = (1, 24, 300)
"""A decode, a batch of them, and several tiles of a prefill."""
# As in float_linear.cu.
_THREADS, _PRODUCT_TOKENS, _PRODUCT_ROWS = 128, 8, 4


class CudaProducts(CudaBase):
    """A weight whose default is avoided takes the safe path, and has no candidates."""

    def product_paths(self, weight: Weight) -> Mapping[str, Sequence[int]]:
        if isinstance(weight, Codes) and weight.is_float:
            return {WIDENING_PATH: _TRIAL_TOKENS} if WIDENING_PATH in self.avoided else self._minifloats(weight).paths()
        if isinstance(weight, PackedWeight | Codes):
            return self._quantized.paths()
        return {"linear": _TRIAL_TOKENS}

    def pack_quantized(self, matrix: Quantized, bias: Tensor | None = None) -> Weight:
        if WIDENING_PATH in self.avoided if matrix.is_float else not self._quantized.tiles:
            return super().pack_quantized(matrix, bias)
        self._context.activate()
        bias = None if bias is None else self.vector(bias)
        if matrix.is_float:
            codes = arrange(keep_codes(matrix, bias, self.device))
            self.unbuilt |= self._minifloats(codes).compile(codes)
            return codes
        weight = self._quantized.pack(matrix, bias, self.device)
        self.unbuilt |= self._quantized.compile(weight)
        return weight

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        if isinstance(weight, PackedWeight):
            coding = _describe(f"int{weight.bits}", weight.group_size, weight)
            offer: Callable[[], list[Candidate]] = functools.partial(self._offer_integers, weight)
        elif not isinstance(weight, Codes):
            if "linear" in self.avoided and not self.deterministic:
                self._context.activate()
                return self._without_cublas.run(x, weight)
            coding, offer = "dense", lambda: dense_candidates(self._gpu)
        elif weight.is_float and WIDENING_PATH not in self.avoided:
            coding = _describe(coding_of(weight), group_of(weight), weight)
            offer = functools.partial(self._offer_minifloats, weight)
        else:
            return super().linear(x, weight)
        self._context.activate()
        return self.menus.pick(Case("linear", f"{weight.rows}x{weight.columns} {coding}"), len(x), offer).run(x, weight)

    @unless_avoided("add_low_rank")
    def add_low_rank(self, x: Tensor, term: LowRankTerm, out: Tensor) -> None:
        self._context.activate()
        columns, parts = term.bank.shape
        case = Case("add_low_rank", f"{'+'.join(map(str, parts))}x{columns}")
        offer = functools.partial(low_rank.offer, self.dtype, self._architecture, self.deterministic)
        if len(x):
            self.menus.pick(case, len(x), offer).run(x, term, out)

    @unless_avoided("float_linear")
    def float_linear(self, x: Tensor, matrix: Tensor) -> Tensor:
        def offer() -> list[Candidate]:
            return router_candidates(self._gpu, Candidate("warps", self._float_linear, invariant=True))

        self._context.activate()
        return self.menus.pick(Case("float_linear", "{}x{}".format(*matrix.shape)), len(x), offer).run(x, matrix)

    @functools.cached_property
    def _gpu(self) -> ProductGpu:
        return ProductGpu(self.dtype, self._architecture, self._multiprocessors, self.deterministic)

    @functools.cached_property
    def _without_cublas(self) -> Candidate:
        """The safe path of a dense product. torch's own would be cuBLAS, which is the default that failed."""
        return dense_candidates(ProductGpu(self.dtype, self._architecture, self._multiprocessors, True))[0]

    @functools.cached_property
    def _quantized(self) -> QuantizedLinear:
        return QuantizedLinear(self.dtype, self._architecture, self._multiprocessors, self.deterministic, self.avoided)

    def _minifloats(self, like: Codes) -> MinifloatLinear:
        rounds = self.rounds_to_fp8 and can_round(like)
        return MinifloatLinear(self._gpu, like, self.round_to_fp8 if rounds else None, self.avoided)

    def _offer_integers(self, like: PackedWeight) -> list[Candidate]:
        """A worker that maps held weights packs none. So a shape's first use, as a group forms, compiles every tile."""
        self._quantized.compile(like)
        return self._quantized.candidates()

    def _offer_minifloats(self, like: Codes) -> list[Candidate]:
        self._minifloats(like).compile(like)
        return self._minifloats(like).candidates(like)

    def _float_linear(self, x: Tensor, matrix: Tensor) -> Tensor:
        tokens, (rows, columns) = len(x), matrix.shape
        out = matrix.new_empty(tokens, rows)
        grid = -(-tokens // _PRODUCT_TOKENS), -(-rows // _PRODUCT_ROWS)
        self._load_and_launch("float_linear", grid, _THREADS, out, x, matrix, tokens, rows, columns)
        return out


def _describe(coding: str, group: int, weight: PackedWeight | Codes) -> str:
    """Such as "fp8/128", for a scale in each 128 columns."""
    return coding + (f"/{group}" if group else "") + ("" if weight.sources is None else " scattered")
