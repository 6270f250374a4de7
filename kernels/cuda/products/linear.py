"""The tiles of `head_linear`."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Tiles:
    """A program makes a square of the output, `depth` terms of each sum at a time."""

    side: int
    depth: int
    warps: int
    stages: int


def choose_tiles(dtype: torch.dtype, architecture: int) -> Tiles:
    if dtype == torch.float32 or architecture < 80:
        return Tiles(side=32, depth=16, warps=4, stages=2)
    # Larger tiles would suit prefill, but in decode few weights have enough of them to occupy the GPU.
    return Tiles(side=64, depth=64, warps=4, stages=5)
