"""What the comparisons with the reference share. The reference always runs on the CPU."""

import dataclasses
import mmap

import torch

from phalanx.kernels.ops import BLOCK_SIZE, KVCache
from phalanx.kernels.reference import ReferenceOps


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


def huge_cache(device, num_blocks, kv_heads, head_size):
    """A float16 cache whose values lie one block after its keys. On the host, only the pages in use take memory."""
    size = (num_blocks + 1) * kv_heads * BLOCK_SIZE * head_size
    if device.type == "cuda":
        memory = torch.empty(size, dtype=torch.float16, device=device)
    else:
        memory = torch.frombuffer(mmap.mmap(-1, 2 * size), dtype=torch.float16)
    blocks = memory.view(-1, kv_heads, BLOCK_SIZE, head_size)
    return KVCache(blocks[:-1], blocks[1:], kv_heads, head_size)


def assert_matches(actual, expected):
    """To within two roundings in a 16-bit type, and a change of summation order in float32."""
    tolerance = max(2 * torch.finfo(expected.dtype).eps, 1e-5)
    torch.testing.assert_close(actual.cpu(), expected, rtol=tolerance, atol=tolerance, equal_nan=True)
