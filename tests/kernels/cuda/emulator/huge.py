"""Lets the host run launches over gigabytes: memory is only mapped, and most of each grid is left out."""

import contextlib
import ctypes
import math
import mmap
from unittest import mock

import torch
from triton.runtime import interpreter

from tests.kernels.cuda.emulator.build import DRIVER


def _mapped_empty(like, *shape, dtype=None, device=None):
    """Stands in for `Tensor.new_empty`. It gives zeros, of which only the pages in use take memory."""
    dtype = dtype or like.dtype
    size = math.prod(shape) * dtype.itemsize
    if size < 2**20:
        return torch.zeros(shape, dtype=dtype)
    return torch.frombuffer(mmap.mmap(-1, size), dtype=dtype).view(shape)


@contextlib.contextmanager
def only_grid_ends(count):
    """Each launch runs its first and last `count` programs along the first axis, with their true indices."""
    builder, run = interpreter.interpreter_builder, interpreter.InterpretedFunction.run

    def run_ends(function, *arguments, grid, **options):
        kept = min(grid[0], 2 * count)

        def set_index(x, y, z):
            builder.grid_dim = (grid[0], *builder.grid_dim[1:])
            builder.grid_idx = (x if x < count else x + grid[0] - kept, y, z)

        with mock.patch.object(builder, "set_grid_idx", set_index):
            return run(function, *arguments, grid=(kept, *grid[1:]), **options)

    ends = ctypes.c_uint.in_dll(ctypes.CDLL(DRIVER), "grid_ends")
    ends.value = count
    try:
        with (
            mock.patch.object(interpreter.InterpretedFunction, "run", run_ends),
            mock.patch.object(torch.Tensor, "new_empty", _mapped_empty),
        ):
            yield
    finally:
        ends.value = 0
