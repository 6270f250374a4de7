"""What the comparisons with the reference share. The reference always runs on the CPU."""

import dataclasses

import torch

from phalanx.kernels.quantized import NVFP4_GROUP, Quantized
from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import BLOCK_SIZE
from tests.kernels.cases import make_layout, random_tables


def reference(dtype):
    return ReferenceOps(torch.device("cpu"), dtype)


def copy_to(device, value, offset=0):
    """Copies a tensor, or a dataclass's tensors. Each starts `offset` elements into an allocation and ends with it."""
    if dataclasses.is_dataclass(value):
        return type(value)(**{name: copy_to(device, field, offset) for name, field in vars(value).items()})
    if not isinstance(value, torch.Tensor):
        return value
    return value.new_empty(offset + value.numel(), device=device)[offset:].view(value.shape).copy_(value)


def nan_cache(dtype, num_blocks, kv_heads, head_size):
    cache = reference(dtype).new_cache(num_blocks, kv_heads, head_size)
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    return cache


def random_cache(dtype, spans, kv_heads, head_size, window=0):
    """Block tables and a cache for a step, with NaN in every slot that none of its tokens may see."""
    tables, num_blocks = random_tables([stop for _, stop in spans])
    # A masked read of a table gives block 0, so that one stays all NaN.
    tables = [[block + 1 for block in table] for table in tables]
    cache = nan_cache(dtype, num_blocks + 1, kv_heads, head_size)
    slots = make_layout([(max(start + 1 - window, 0) if window else 0, stop) for start, stop in spans], tables).slots
    for part in (cache.keys, cache.values):
        part[slots // BLOCK_SIZE, :, slots % BLOCK_SIZE] = torch.randn(len(slots), kv_heads, head_size).to(dtype)
    return tables, cache


def random_quantized(rows, columns, bits=4, group_size=128):
    """Scaled so that a product with unit inputs is about one."""
    codes, zeros = (torch.randint(2**bits, (rows, n), dtype=torch.uint8) for n in (columns, columns // group_size))
    scales = (torch.rand(zeros.shape) + 1) / (2**bits * columns**0.5)
    return Quantized(codes, zeros, scales.half(), bits, columns)


def random_row_scaled(rows, columns, bits):
    """NVFP4, or FP8 with no other scales. A product with unit inputs is about one."""
    codes = torch.randint(2**bits, (rows, columns), dtype=torch.uint8)
    # The largest E4M3 codes are NaN.
    codes[codes & 127 == 127] = 0
    scales = torch.ones(rows, columns // 32)
    if bits == 4:
        scales = (50 * torch.rand(rows, columns // NVFP4_GROUP)).to(torch.float8_e4m3fn)
    zeros, row_scales = torch.zeros_like(scales, dtype=torch.uint8), (torch.rand(rows) + 1) / (150 * columns**0.5)
    return Quantized(codes, zeros, scales, bits, columns, None, True, row_scales)


def rounded(x, group=0):
    """What `round_to_fp8` gives: codes, and scales [groups, tokens]."""
    width = x.shape[1]
    groups = torch.nn.functional.pad(x.float(), (0, -width % (group or width))).unflatten(1, (-1, group or width))
    largest = groups.abs().amax(2, keepdim=True).clamp(min=2.0**-100)
    codes = (groups * (torch.tensor(448.0) / largest)).clamp(-448, 448).flatten(1)[:, :width].to(torch.float8_e4m3fn)
    return codes.contiguous(), (largest[..., 0] / 448).T.contiguous()


def assert_matches(actual, expected):
    """To within two roundings in a 16-bit type, and a change of summation order in float32."""
    tolerance = max(2 * torch.finfo(expected.dtype).eps, 1e-5)
    torch.testing.assert_close(actual.cpu(), expected, rtol=tolerance, atol=tolerance, equal_nan=True)
