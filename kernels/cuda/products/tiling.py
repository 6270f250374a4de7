"""How the programs of a product share its output, and split its sums when they are too few to fill the GPU."""

# mypy: allow-untyped-decorators

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from phalanx.kernels.cuda import triton_bugs

MAX_SPLITS = 16
# A shorter split would spend its time filling the pipeline and writing its part.
_MIN_SPLIT_COLUMNS = 256
_ADD_FEATURES = 512
# Programs that run together cover this many tiles of tokens, and so find each other's weights in L2.
_BAND = tl.constexpr(8)


@dataclass(frozen=True)
class ProductGpu:
    """What decides which tiles a product has."""

    dtype: torch.dtype
    architecture: int
    multiprocessors: int
    deterministic: bool

    @property
    def is_roomy(self) -> bool:
        """Whether a program may have 163 KiB of shared memory or more, and not just 99."""
        return self.architecture in (80, 90, 100, 103)

    @property
    def has_eight_warps(self) -> bool:
        return not triton_bugs.races_with_eight_warps(self.architecture)


@dataclass(frozen=True)
class Tile:
    """One program's share of the output, which it makes `depth` terms of each sum at a time."""

    tokens: int
    features: int
    depth: int
    stages: int
    warps: int = 4
    resident: int = 0
    """How many programs keep a multiprocessor busy. Sums are split to reach that; with 0, they never are."""

    def __str__(self) -> str:
        return f"{self.tokens}x{self.features}x{self.depth}{'-split' if self.resident else ''}"

    @property
    def sizes(self) -> range:
        """The tokens for which it could win. Below them it is mostly padding; above them it rereads the weights."""
        return range(
            0 if self.tokens <= 16 else self.tokens // 4 + 1, 4 * self.tokens + 1 if self.tokens < 64 else 2**62
        )

    def programs(self, tokens: int, features: int) -> int:
        return -(-tokens // self.tokens) * -(-features // self.features)

    def splits(self, tokens: int, features: int, columns: int, multiprocessors: int) -> int:
        """With no tokens, a tile that can split does, so that an empty launch compiles `add_parts` too."""
        wanted = self.resident * multiprocessors // max(self.programs(tokens, features), 1)
        return max(min(wanted, columns // _MIN_SPLIT_COLUMNS, MAX_SPLITS), 1)


def tile_for(tokens: int, tiles: list[Tile]) -> Tile:
    """`tiles` ascend. Two small tiles waste less than a large one that is mostly padding."""
    return next((tile for tile in tiles if tokens <= 2 * tile.tokens), tiles[-1])


def new_parts(out: Tensor, splits: int) -> Tensor:
    """float32 [splits, T, N], or empty if the sums are whole."""
    return out.new_empty(splits if splits > 1 else 0, *out.shape, dtype=torch.float32)


def join_parts(out: Tensor, parts: Tensor, bias: Tensor | None) -> Tensor:
    if len(parts):
        tokens, features = out.shape
        add_parts[tokens, -(-features // _ADD_FEATURES)](
            out, parts, bias, features, len(parts), FEATURES=_ADD_FEATURES, MAX_SPLITS=MAX_SPLITS, enable_fp_fusion=True
        )
    return out


@triton.jit
def own_tile(T: tl.tensor, N: tl.tensor, TOKENS: tl.constexpr, FEATURES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's tokens [1, TOKENS] and features [FEATURES, 1], in a grid [programs, splits]."""
    band_programs = _BAND * tl.cdiv(N, FEATURES)
    band_start = tl.program_id(0) // band_programs * _BAND
    band_height = tl.minimum(tl.cdiv(T, TOKENS) - band_start, _BAND)
    within = tl.program_id(0) % band_programs
    tokens = (band_start + within % band_height) * TOKENS + tl.arange(0, TOKENS)[None, :]
    return tokens, within // band_height * FEATURES + tl.arange(0, FEATURES)[:, None]


@triton.jit
def awaited(sums: tl.tensor) -> tl.tensor:
    """A use of the sums makes Triton wait for their product here. ptxas then drops the move. See triton_bugs.py."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, is_pure=True, pack=1)


@triton.jit
def store_sums(
    out: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    features: tl.tensor,
    T: tl.tensor,
    N: tl.tensor,
) -> None:
    """One split fills out, and several fill parts."""
    places = (tl.program_id(1).to(tl.int64) * T + tokens) * N + features
    wanted = (tokens < T) & (features < N)
    if tl.num_programs(1) > 1:
        tl.store(parts + places, sums, wanted)
    else:
        if bias is not None:
            sums += tl.load(bias + features, features < N, 0.0).to(tl.float32)
        tl.store(out + places, sums, wanted)


@triton.jit(do_not_specialize=["splits"])
def add_parts(
    out: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    N: tl.tensor,
    splits: tl.tensor,
    FEATURES: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Grid [T, ceil(N / FEATURES)]."""
    features = tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
    places = tl.program_id(0).to(tl.int64) * N + features
    stride = tl.num_programs(0).to(tl.int64) * N
    sums = tl.zeros([FEATURES], tl.float32)
    # Unrolled, so that no load waits for the one before it.
    for split in tl.static_range(MAX_SPLITS):
        sums += tl.load(parts + stride * split + places, features < tl.where(split < splits, N, 0), 0.0)
    if bias is not None:
        sums += tl.load(bias + features, features < N, 0.0).to(tl.float32)
    tl.store(out + places, sums, features < N)
