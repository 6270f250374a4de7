"""The ops of recurrent layers."""

import functools

from torch import Tensor

from phalanx.kernels.cuda.base import CudaBase
from phalanx.kernels.cuda.recurrent.hybrid import OWN_COLUMNS, HybridKernels, scan_tiles
from phalanx.kernels.recurrent import Convolution, DeltaRule, GroupNorm, SelectiveScan, StateHeads, StateLayout
from phalanx.kernels.tuned import unless_avoided
from phalanx.kernels.tuning.menus import Candidate, Case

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
        return self._pick_scan("delta_rule", rule.heads, layout).run(convolved, projected, rule, states, layout)

    @unless_avoided("selective_scan")
    def selective_scan(
        self, convolved: Tensor, projected: Tensor, scan: SelectiveScan, states: Tensor, layout: StateLayout
    ) -> Tensor:
        return self._pick_scan("selective_scan", scan.heads, layout).run(convolved, projected, scan, states, layout)

    @unless_avoided("norm_groups")
    def norm_groups(self, x: Tensor, norm: GroupNorm, squares: Tensor) -> None:
        self._hybrid.norm_groups(x, norm, squares)

    def _pick_scan(self, op: str, heads: StateHeads, layout: StateLayout) -> Candidate:
        tokens = len(layout.stores)
        is_long = tokens >= 2 * len(layout.sources)

        def offer() -> list[Candidate]:
            default = OWN_COLUMNS[0]
            if is_long:
                # Narrower tiles, for as long as one prompt's thread blocks each have a multiprocessor.
                fitting = (each for each in OWN_COLUMNS if scan_tiles(op, heads, each) <= self._multiprocessors)
                default = min(fitting, default=default)
            return [
                Candidate(f"columns-{columns}", functools.partial(getattr(self._hybrid, op), columns), invariant=True)
                for columns in sorted(OWN_COLUMNS, key=lambda columns: columns != default)
            ]

        shape = f"{'long' if is_long else 'short'} {heads.count}x{heads.key_size}x{heads.value_size}"
        return self.menus.pick(Case(op, shape), tokens, offer)
