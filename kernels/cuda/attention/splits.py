"""Sizes the grid and the scratch memory of split_kernels.py from a step's shapes, so that a graph can replay them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from phalanx.kernels.cuda.attention import split_kernels
from phalanx.kernels.cuda.tiles import padded
from phalanx.kernels.ops import Layout
from phalanx.protos import BLOCK_SIZE, MAX_GUESSING_STEP

NO_LIMIT = 2**30
MAX_PARTS_BYTES = 128 << 20
FINE_UNIT, COARSE_UNIT = 128, 512
"""Positions. A program with fewer would spend its time on its queries and its part. Both are whole tiles of keys."""
_MERGED_AT_ONCE = 512


@dataclass(frozen=True)
class MixerTarget:
    """All that decides a mixer's candidates, but its shape."""

    architecture: int
    multiprocessors: int
    deterministic: bool = False


@dataclass(frozen=True)
class Tiling:
    """How much one program holds at a time, and how many programs share a step."""

    rows: int
    keys: int
    stages: int
    warps: int = 4
    waves: int = 4
    """Contexts are split until each multiprocessor has about this many programs. With 0, none is split."""
    is_transposed: bool = False
    """For latent attention: keys are the rows of the products."""

    def __str__(self) -> str:
        sides = f"{self.keys}x{self.rows}t" if self.is_transposed else f"{self.rows}x{self.keys}"
        return f"{sides}-w{self.warps}-s{self.stages}-x{self.waves}"

    def with_other_waves(self) -> list["Tiling"]:
        """These share this tiling's compiled code."""
        return [replace(self, waves=waves) for waves in (2, 8)]

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}


def step_kind(layout: Layout) -> str:
    return "decode" if layout.max_query_len == 1 else "prefill"


def longest_context(layout: Layout) -> int:
    return layout.max_context_len or len(layout.block_tables) * BLOCK_SIZE


class Parts:
    """The scratch memory of one launch. It holds no more than MAX_PARTS_BYTES of sums."""

    def __init__(self, out: Tensor, heads: int, wanted: int) -> None:
        self._out, self._heads, self._size = out, heads, out.shape[1] // heads
        self.capacity = min(wanted, self.room(self._size))
        self.directory = out.new_empty(len(out), 2, dtype=torch.int32)
        sums, softmaxes = (out.new_empty(self.capacity, size, dtype=torch.float32) for size in (self._size, 2))
        self.tensors = out, sums, softmaxes, self.directory

    @staticmethod
    def room(size: int) -> int:
        return MAX_PARTS_BYTES // (4 * size)

    def merge(self, layout: Layout, value_scale: float, sinks: Tensor | None = None) -> None:
        at_once = max(_MERGED_AT_ONCE // padded(self._size), 1)
        # An empty grid launches nothing, but compiles the kernel for later steps.
        split_kernels.merge[len(self._out) if self.capacity else 0, -(-self._heads // at_once)](
            *(*self.tensors, layout.query_starts, len(layout.context_lens), value_scale, sinks),
            H=self._heads,
            D=self._size,
            HEADS=at_once,
            PADDED_D=padded(self._size),
            enable_fp_fusion=True,
        )


def divide_step(
    out: Tensor, layout: Layout, heads: int, kv_heads: int, window: int, tiling: Tiling, target: MixerTarget
) -> tuple[int, Parts, tuple[int, int, int]]:
    """The programs to launch for each KV head, their scratch, and `find_work`'s programs, capacity and unit."""
    tokens, sequences, group = len(out), len(layout.context_lens), heads // kv_heads
    is_decode = layout.max_query_len == 1
    is_fine = not target.deterministic and (is_decode or tokens <= MAX_GUESSING_STEP)
    unit = FINE_UNIT if is_fine else COARSE_UNIT
    tiles = tokens * -(-group // tiling.rows)
    if not is_decode:
        tiles = min(tiles, tokens * group // tiling.rows + sequences)

    units = min(-(-longest_context(layout) // unit), -(-(window + (1 if is_decode else tokens)) // unit) + 1)
    splits = min(units, split_kernels.MAX_SPLITS.value)
    programs = -(-tiling.waves * target.multiprocessors // kv_heads)
    more = min(programs, tiles * max(splits - 1, 0))
    if not more:
        wanted = 0
    elif target.deterministic:
        wanted = tokens * heads * units
    else:
        # A context is split only if it is more than a fair share, so rounding up at most doubles its programs.
        wanted = min(
            tokens * heads * splits, 2 * programs * kv_heads * (min(group, tiling.rows) if is_decode else tiling.rows)
        )
    parts = Parts(out, heads, wanted)
    return tiles + more, parts, (max(programs, 1), parts.capacity, unit)
