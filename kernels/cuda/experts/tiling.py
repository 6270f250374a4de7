"""Chooses the tiles of the product with experts, and launches it. A launch depends on shapes alone.

A step's *load* is the mean number of choices for each expert. The host never learns the true numbers.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.kernels.cuda import triton_bugs
from phalanx.kernels.cuda.experts import grouped_kernels as kernels
from phalanx.kernels.cuda.experts.bank import ExpertBank
from phalanx.kernels.cuda.products.rounding import Rounded
from phalanx.kernels.cuda.tiles import has_tensor_cores
from phalanx.kernels.experts import Routing

_MAX_SPLITS = 8
# A shorter split would spend its time filling the pipeline and writing its part.
_MIN_SPLIT_COLUMNS = 512
# With fewer warps, a multiprocessor neither keeps enough reads in flight nor widens codes as fast as they arrive.
_BUSY_WARPS = 12
_ADD_BLOCK = 512
# Models with up to this many experts share their compiled code.
_MIN_PADDED_EXPERTS = 128


@dataclass(frozen=True)
class ExpertTile:
    """One program's share of the output."""

    tokens: int
    features: int
    depth: int
    warps: int
    stages: int
    splits: bool = False
    """Whether several programs share a sum when there would otherwise be too few."""
    rounds_inputs: bool = False

    @property
    def name(self) -> str:
        kind = "fp8" if self.rounds_inputs else "split" if self.splits else "tile"
        return f"{kind}_{self.tokens}x{self.features}x{self.depth}"


@dataclass(frozen=True)
class ExpertTiles:
    """The tiles of one kind of arithmetic. All but `quick` use one instruction, and sum in one order."""

    rising: tuple[ExpertTile, ...]
    """The best guesses for a decode, a batch and a prefill."""
    others: tuple[ExpertTile, ...] = ()
    quick: tuple[ExpertTile, ...] = ()
    """For a decode. With fewer than four warps, Triton keeps to the instruction that takes weights from registers."""


def widening_tiles(bank: ExpertBank, dtype: torch.dtype, architecture: int) -> ExpertTiles:
    """Sized to stay in registers, and in the 99 KiB of shared memory of sm_86."""
    if not has_tensor_cores(dtype, architecture):
        return ExpertTiles((ExpertTile(16, 32, 16, warps=4, stages=2),))
    short, long = (64, 64) if bank.coding == "dense" else (64, 128)
    is_blocked = bank.coding == "block_fp8"
    if is_blocked:
        # A step's sum is scaled by itself, so the depth decides the bits.
        short = long = bank.group_size
    largest = ExpertTile(128, 128, short, warps=8, stages=3)
    if triton_bugs.races_with_eight_warps(architecture):
        largest = ExpertTile(128, 128 if bank.coding == "dense" else 64, short, warps=4, stages=3)
    elif is_blocked:
        largest = ExpertTile(128, 64, short, warps=4 if architecture // 10 == 10 else 8, stages=3)
    return ExpertTiles(
        rising=(ExpertTile(16, 64, long, warps=4, stages=5), ExpertTile(32, 64, short, warps=4, stages=4), largest),
        others=(ExpertTile(64, 64 if is_blocked else 128, short, warps=4, stages=3),),
        quick=(ExpertTile(8, 64, long, warps=2, stages=4, splits=True), ExpertTile(8, 32, long, warps=2, stages=6)),
    )


def rounding_tiles(bank: ExpertBank, architecture: int) -> ExpertTiles:
    """For FP8 tensor cores. A program holds two sums for each output: the step's, and the whole one."""
    depth = bank.group_size or 128
    warps = 4 if triton_bugs.races_with_eight_warps(architecture) else 8
    features = 128 if warps == 8 and bank.coding == "row_fp8" else 64
    sizes = (16, 64, depth, 4, 6), (32, 64, depth, 4, 4), (128, features, depth, warps, 3), (64, 64, depth, 4, 4)
    *rising, other = (ExpertTile(*each, rounds_inputs=True) for each in sizes)
    return ExpertTiles(tuple(rising), (other,))


def most_tiles(choices: int, count: int, tokens: int) -> int:
    """A tile takes at least one choice, and only an expert's last tile can have fewer than `tokens`."""
    return min(choices, (choices + count * (tokens - 1)) // tokens)


def multiply(
    x: Tensor | Rounded,
    bank: ExpertBank,
    routing: Routing,
    tile: ExpertTile,
    dtype: torch.dtype,
    gpu: tuple[int, int],
    compile_only: bool = False,
) -> Tensor:
    """`Ops.expert_linear` on the calling thread's current GPU, whose architecture and multiprocessors are `gpu`."""
    inputs, input_scales = x if isinstance(x, Rounded) else (x, None)
    (architecture, multiprocessors), (rows, columns), depth = gpu, inputs.shape, bank.stored_columns
    choices, count, features = 0 if compile_only else len(routing.order), len(bank.weights), bank.weights[0].rows
    out = inputs.new_empty(choices, features, dtype=dtype)
    tiles = most_tiles(choices, count, tile.tokens)
    programs = tiles * -(-features // tile.features)
    wanted = _BUSY_WARPS * multiprocessors // max(programs * tile.warps, 1)
    splits = max(min(wanted, depth // _MIN_SPLIT_COLUMNS, _MAX_SPLITS), 1) if tile.splits else 1
    parts = out.new_empty(splits if splits > 1 else 0, choices, features, dtype=torch.float32) if tile.splits else None
    items = depth if bank.coding == "dense" or tile.rounds_inputs else depth // 2
    group = bank.group_size or tile.depth
    kernels.expert_product[programs, splits](
        *(out, parts, inputs, input_scales, bank.addresses, routing.order, routing.starts),
        *(choices, choices // max(rows, 1), count, tiles, depth // group, features, depth, columns, items),
        CODING=bank.coding,
        GROUP=group,
        HAS_ZEROS="zeros" in bank.parts,
        HAS_SOURCES="sources" in bank.parts,
        HAS_BIAS="bias" in bank.parts,
        EXPERTS=max(1 << (count - 1).bit_length(), _MIN_PADDED_EXPERTS),
        TOKENS=tile.tokens,
        FEATURES=tile.features,
        DEPTH=tile.depth,
        STAGES=tile.stages,
        AWAIT_PRODUCTS=triton_bugs.overwrites_operands(architecture),
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,
    )
    if splits > 1 or (tile.splits and compile_only):
        grid = (-(-out.numel() // _ADD_BLOCK),)
        kernels.add_splits[grid](out, parts, out.numel(), splits, BLOCK=_ADD_BLOCK, MAX_SPLITS=_MAX_SPLITS)
    return out
