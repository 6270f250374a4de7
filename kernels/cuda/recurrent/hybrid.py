"""Chooses the grids of the kernels that only hybrid models use, and launches them.

A launch depends on the shapes of its tensors alone, so a CUDA graph can replay it. The constants repeat those of
convolution.cuh and scan.cuh.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from phalanx.kernels.recurrent import Convolution, DeltaRule, GroupNorm, SelectiveScan, StateHeads, StateLayout

_WARP = 32
_THREADS = 128
_WARPS = _THREADS // _WARP
_VECTOR_BYTES = 16
_CONVOLUTION_ROWS = 8
_SCAN_LANES = {128: 16, 256: 8, 512: 4}
"""How many of a thread block's threads have different columns of a state, for keys of up to each size."""
OWN_COLUMNS = (4, 2, 1)
"""How many columns a thread of a scan can take. The first moves states fastest, and the last a long prompt."""


def scan_tiles(name: str, heads: StateHeads, own_columns: int) -> int:
    """The thread blocks of one sequence."""
    lanes = next((lanes for most, lanes in _SCAN_LANES.items() if heads.key_size <= most), None)
    if lanes is None:
        # The self-check then replaces the kernel with its safe path.
        raise ValueError(
            f"The CUDA kernel {name} takes keys of up to {max(_SCAN_LANES)} numbers, and this model's have "
            f"{heads.key_size}."
        )
    return heads.count * -(-heads.value_size // (lanes * own_columns))


class HybridKernels:
    """The methods are those of `Ops`. A scan first takes one of OWN_COLUMNS."""

    def __init__(self, launch: Callable[..., None]) -> None:
        """`launch` takes what `Context.launch` does."""
        self._launch = launch

    def convolve(self, name: str, x: Tensor, convolution: Convolution, states: Tensor, layout: StateLayout) -> Tensor:
        """`name` is convolve or gated_convolve."""
        (tokens, width), (taps, channels), sequences = x.shape, convolution.weight.shape, len(layout.sources)
        out = x.new_empty(tokens, channels)
        grid = sequences + -(-tokens // _CONVOLUTION_ROWS), -(-channels * x.itemsize // (_VECTOR_BYTES * _THREADS))
        tensors = out, x, convolution.weight, convolution.bias, states, *_tensors(layout)
        self._launch(name, grid, _THREADS, *tensors, sequences, width, channels, taps - 1)
        return out

    def delta_rule(
        self, columns: int, convolved: Tensor, projected: Tensor, rule: DeltaRule, states: Tensor, layout: StateLayout
    ) -> Tensor:
        (tokens, width), heads = projected.shape, rule.heads
        out = convolved.new_empty(tokens, heads.count * heads.value_size)
        scanned = out.new_empty(*out.shape, dtype=torch.float32)
        parameters = rule.rates, rule.step_biases
        self._scan("delta_rule", columns, scanned, convolved, projected, heads, states, layout, *parameters)
        sizes = heads.count, heads.value_size, heads.channels, width
        grid = tokens, -(-heads.count // _WARPS)
        self._launch("delta_norm", grid, _THREADS, out, scanned, projected, rule.norm, *sizes, float(rule.eps))
        return out

    def selective_scan(
        self,
        columns: int,
        convolved: Tensor,
        projected: Tensor,
        scan: SelectiveScan,
        states: Tensor,
        layout: StateLayout,
    ) -> Tensor:
        out = convolved.new_empty(len(convolved), scan.heads.count * scan.heads.value_size)
        least, greatest = map(float, scan.step_limits)
        parameters = scan.rates, scan.step_biases, scan.skips, least, greatest
        self._scan("selective_scan", columns, out, convolved, projected, scan.heads, states, layout, *parameters)
        return out

    def norm_groups(self, x: Tensor, norm: GroupNorm, squares: Tensor) -> None:
        heads = norm.heads
        sizes = heads.count, heads.first, squares.shape[1], heads.per_group, heads.value_size
        grid = len(x), -(-heads.count // _WARPS)
        self._launch("norm_groups", grid, _THREADS, x, norm.weights, squares, *sizes, float(norm.eps))

    def _scan(
        self,
        name: str,
        columns: int,
        out: Tensor,
        convolved: Tensor,
        projected: Tensor,
        heads: StateHeads,
        states: Tensor,
        layout: StateLayout,
        *parameters: Tensor | float,
    ) -> None:
        grid = len(layout.sources), scan_tiles(name, heads, columns)
        sizes = heads.count, heads.first % heads.per_group, heads.per_group, heads.key_size, heads.value_size
        tensors = out, convolved, projected, states, *_tensors(layout)
        self._launch(name, grid, _THREADS, *tensors, *sizes, projected.shape[1], columns, *parameters)


def _tensors(layout: StateLayout) -> tuple[Tensor, Tensor, Tensor]:
    return layout.query_starts, layout.sources, layout.stores
