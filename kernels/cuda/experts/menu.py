"""The candidates for `expert_linear` at one shape."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from phalanx.kernels.cuda.experts import library, tiling
from phalanx.kernels.cuda.experts.bank import ExpertBank
from phalanx.kernels.cuda.experts.tiling import ExpertTile
from phalanx.kernels.cuda.products.rounding import FP8_GROUP, Rounded
from phalanx.kernels.experts import Routing
from phalanx.kernels.tuning.menus import Candidate

_DEFAULT_LOADS = 4, 32
"""The largest loads that the default gives to its first and its second tile."""
TRIAL_LOADS = tuple(load + 1 for load in _DEFAULT_LOADS)
"""These reach the default's tiles after the first."""
_UNLIMITED = 2**40
_WINNING_LOADS = {8: (0, 8), 16: (0, 32), 32: (2, 128), 64: (8, _UNLIMITED), 128: (16, _UNLIMITED)}
"""By a tile's tokens. Below these loads it is mostly padding, and above them it reads each weight many times."""
_LIBRARY_LOADS = 4, _UNLIMITED


@dataclass(frozen=True)
class ExpertMenu:
    """Keeps no bank, because the layers of a model share a menu."""

    dtype: torch.dtype
    architecture: int
    multiprocessors: int
    deterministic: bool
    round_to_fp8: Callable[[Tensor, int], Rounded] | None
    """None unless both the checkpoint and the GPU are for FP8 activations."""
    _compiled: set[ExpertTile] = field(default_factory=set)

    def offer(self, bank: ExpertBank, choices: int) -> list[Candidate]:
        """Sizes are tokens, each of which has `choices` experts."""
        widening, rounds = tiling.widening_tiles(bank, self.dtype, self.architecture), self._rounds(bank)
        tiles = tiling.rounding_tiles(bank, self.architecture) if rounds else widening
        quick = () if self.deterministic else widening.quick
        rising = (quick[0], *tiles.rising[1:]) if quick else tiles.rising
        name = "by_load_fp8" if rounds else "by_load"
        offered = [Candidate(name, functools.partial(self._by_load, rising), self.deterministic, rounds)]
        if len(rising) == 1:
            return offered

        def sizes(least: int, most: int) -> range:
            return range(least * len(bank.weights) // choices, most * len(bank.weights) // choices + 1)

        for tile in (*quick, *tiles.rising, *tiles.others):
            run, own = functools.partial(self._by_tile, tile), sizes(*_WINNING_LOADS[tile.tokens])
            offered.append(Candidate(tile.name, run, self.deterministic, tile.rounds_inputs, own))
        if self.deterministic:
            return offered
        own = sizes(*_LIBRARY_LOADS)
        if library.has_grouped_mm(bank, self.dtype, self.architecture):
            offered.append(Candidate("grouped_mm", library.grouped_mm, sizes=own))
        if rounds and library.has_scaled_grouped_mm(bank, self.dtype, self.architecture):
            offered.append(Candidate("scaled_grouped_mm", self._scaled_grouped_mm, rounds_inputs=True, sizes=own))
        return offered

    def _rounds(self, bank: ExpertBank) -> bool:
        """As for a dense FP8 matrix. Deterministic ranks never cut a block of scales in half, as others may."""
        if not self.round_to_fp8 or "sources" in bank.parts or bank.stored_columns % 16:
            return False
        groups = (FP8_GROUP,) if self.deterministic else (FP8_GROUP, FP8_GROUP // 2)
        return bank.coding == "row_fp8" or (bank.coding == "block_fp8" and bank.group_size in groups)

    def _by_load(self, rising: Sequence[ExpertTile], x: Tensor, bank: ExpertBank, routing: Routing) -> Tensor:
        if rising[-1] not in self._compiled:
            # The first call comes as a group forms. No request may wait for the tiles that this call does not need.
            for tile in rising:
                self._by_tile(tile, x, bank, routing, compile_only=True)
            self._compiled.update(rising)
        passed = sum(len(routing.order) > load * len(bank.weights) for load in _DEFAULT_LOADS)
        return self._by_tile(rising[min(passed, len(rising) - 1)], x, bank, routing)

    def _by_tile(
        self, tile: ExpertTile, x: Tensor, bank: ExpertBank, routing: Routing, compile_only: bool = False
    ) -> Tensor:
        inputs = self._rounded(x, bank) if tile.rounds_inputs else x
        gpu = self.architecture, self.multiprocessors
        return tiling.multiply(inputs, bank, routing, tile, self.dtype, gpu, compile_only)

    def _scaled_grouped_mm(self, x: Tensor, bank: ExpertBank, routing: Routing) -> Tensor:
        return library.scaled_grouped_mm(self._rounded(x, bank), bank, routing)

    def _rounded(self, x: Tensor, bank: ExpertBank) -> Rounded:
        assert self.round_to_fp8
        return self.round_to_fp8(x, FP8_GROUP if bank.coding == "block_fp8" else 0)
