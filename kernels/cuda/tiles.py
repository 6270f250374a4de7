"""What the Triton kernels that read a cache share: the sides of their tiles, and loads that widen E4M3."""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

MIN_DOT_SIDE = 16


def padded(columns: int) -> int:
    return max(MIN_DOT_SIDE, 1 << (columns - 1).bit_length())


def has_tensor_cores(dtype: torch.dtype, architecture: int) -> bool:
    return dtype != torch.float32 and architecture >= 80


def readable(cached: Tensor, architecture: int) -> Tensor:
    """Before sm_89, Triton refuses a pointer to E4M3, so `load_rows` gets the bytes."""
    return cached.view(torch.uint8) if cached.dtype == torch.float8_e4m3fn and architecture < 89 else cached


@triton.jit
def load_rows(
    rows: tl.tensor, present: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, kind: tl.constexpr
) -> tl.tensor:
    """Zeros stand for absent rows and for columns from WIDTH on. Every type holds every E4M3 number exactly."""
    numbers = tl.load(rows[:, None] + columns, present[:, None] & (columns < WIDTH), 0.0)
    if numbers.dtype == tl.uint8:
        # In float16's places, the bits of a code are worth 1/256 of it, whether it is normal or not.
        codes = numbers.to(tl.int16)
        bits = tl.where((codes & 127) == 127, 0x7FFF, ((codes >> 7) << 15) | ((codes & 127) << 7))
        numbers = bits.to(tl.int16).to(tl.float16, bitcast=True) * 256
    numbers = numbers.to(kind)
    if rows.dtype.element_ty.primitive_bitwidth == 8 and kind.primitive_bitwidth == 16:
        # Triton cannot move this copy. Otherwise it would hand the tensor cores their operands a byte at a time, widen
        # a latent once as a key and again as a value, and run out of registers.
        numbers = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [numbers], numbers.dtype, is_pure=False, pack=2)
    return numbers
