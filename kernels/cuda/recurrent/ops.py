"""The ops of recurrent layers."""

import functools

from torch import Tensor

from phalanx.kernels.cuda.base import CudaBase
from phalanx.kernels.cuda.recurrent.hybrid import HybridKernels
from phalanx.kernels.recurrent import Convolution, DeltaRule, GroupNorm, SelectiveScan, StateLayout
from phalanx.kernels.tuned import unless_avoided

READ_ON_HOST = frozenset({"convolve", "gated_convolve", "delta_rule", "selective_scan"})
"""The paths whose safe versions read lengths on the host."""


class CudaRecurrent(CudaBase):
    @functools.cached_property
    def _hybrid(self) -> HybridKernels:
        return HybridKernels(self._load_and_launch)

    @unless_avoided("convolve")
    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, layout: StateLayout) -> Tensor:
        return self._hybrid.convolve("convolve", x, convolution, states, layout)

    @unless_avoided("gated_convolve")
    def gated_convolve(self, x: Tensor, convolution: Convolution, states: Tensor, layout: StateLayout) -> Tensor:
        return self._hybrid.convolve("gated_convolve", x, convolution, states, layout)

    @unless_avoided("delta_rule")
    def delta_rule(
        self, convolved: Tensor, projected: Tensor, rule: DeltaRule, states: Tensor, layout: StateLayout
    ) -> Tensor:
        return self._hybrid.delta_rule(convolved, projected, rule, states, layout)

    @unless_avoided("selective_scan")
    def selective_scan(
        self, convolved: Tensor, projected: Tensor, scan: SelectiveScan, states: Tensor, layout: StateLayout
    ) -> Tensor:
        return self._hybrid.selective_scan(convolved, projected, scan, states, layout)

    @unless_avoided("norm_groups")
    def norm_groups(self, x: Tensor, norm: GroupNorm, squares: Tensor) -> None:
        self._hybrid.norm_groups(x, norm, squares)
