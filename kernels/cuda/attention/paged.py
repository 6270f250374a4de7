"""Chooses the tiles and grids of the attention kernels, and launches them.

What Triton compiles depends on the model and the GPU, never on the batch. A step with a prefill in it runs every
kernel, so nothing compiles after the first such step. A step is launched from the shapes of its tensors and from
whether it has a prefill, so a CUDA graph can replay it.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.kernels.cuda import triton_bugs
from phalanx.kernels.cuda.attention import paged_kernels as kernels
from phalanx.kernels.cuda.tiles import MIN_DOT_SIDE, has_tensor_cores, padded, readable
from phalanx.kernels.ops import PLAIN, KVCache, Layout, Softening

_MIN_SPLITS, _MAX_SPLITS = 4, 32
_PROGRAMS_PER_MULTIPROCESSOR = 4
_NO_WINDOW = 2**30


@dataclass(frozen=True)
class AttentionTiles:
    """How much one program holds at a time."""

    prefill_rows: int
    prefill_keys: int
    decode_keys: int
    stages: int
    warps: int = 4


def choose_tiles(dtype: torch.dtype, head_size: int, architecture: int, is_fp8: bool) -> AttentionTiles:
    """Sized to stay in registers, and in the 64 KiB of shared memory of sm_75 and the 99 KiB of sm_86 and sm_89."""
    if head_size > 256:
        # A row's 512 sums leave registers for few rows.
        keys, stages = (32, 2) if has_tensor_cores(dtype, architecture) else (16, 1)
        return AttentionTiles(prefill_rows=16, prefill_keys=keys, decode_keys=keys, stages=stages, warps=8)
    if not has_tensor_cores(dtype, architecture):
        # Without tensor cores a product is unrolled into scalar multiply-adds, which are slow to compile.
        keys = 32 if head_size <= 64 else 16
        return AttentionTiles(prefill_rows=16, prefill_keys=keys, decode_keys=keys, stages=1)
    if head_size > 128:
        return AttentionTiles(prefill_rows=32, prefill_keys=32, decode_keys=32, stages=2)
    # The tensor cores of sm_90 read keys and values straight from shared memory.
    prefill_keys = 64 if head_size <= 64 or architecture == 90 else 32
    # Two decodes must fit a multiprocessor, so that one's copies go on while the other starts or ends.
    decode_keys = 64 if head_size <= 64 or architecture in (80, 90, 100, 103) else 32
    # Widening E4M3 takes registers, which only sm_90 has to spare.
    is_tight = is_fp8 and head_size > 64 and architecture != 90
    prefill_rows = 32 if is_tight or triton_bugs.breaks_chained_products(architecture) else 64
    return AttentionTiles(prefill_rows=prefill_rows, prefill_keys=prefill_keys, decode_keys=decode_keys, stages=3)


def _split_head(head_size: int) -> tuple[int, int]:
    """Tile widths that cover a head with less padding than one would, if there are any: 80 is 64 + 16."""
    whole = padded(head_size)
    front = whole // 2
    back = padded(head_size - front)
    return (front, back) if back < front else (whole, 0)


def paged_attention(
    qkv: Tensor,
    cache: KVCache,
    layout: Layout,
    scale: float,
    window: int,
    architecture: int,
    multiprocessors: int,
    unsplit: bool = False,
    softening: Softening = PLAIN,
) -> Tensor:
    """`Ops.attention`, on the calling thread's current GPU. With `unsplit`, the prefill kernel takes decodes too."""
    tokens, sequences = qkv.shape[0], layout.context_lens.shape[0]
    kv_heads, head_size = cache.kv_heads, cache.head_size
    heads = qkv.shape[1] // head_size - 2 * kv_heads
    group = heads // kv_heads
    tiles = choose_tiles(qkv.dtype, head_size, architecture, cache.keys.dtype == torch.float8_e4m3fn)
    out = qkv.new_empty(tokens, heads * head_size)

    inputs = (
        *(qkv, readable(cache.keys, architecture), readable(cache.values, architecture)),
        *(layout.query_starts, layout.context_lens, layout.table_starts, layout.block_tables),
        cache.keys.stride(0),
        scale * cache.key_scale * math.log2(math.e),
        float(cache.value_scale),
        min(window or _NO_WINDOW, _NO_WINDOW),
    )
    every_kernel = {"D": head_size, "num_warps": tiles.warps, "num_stages": tiles.stages, "enable_fp_fusion": True}
    constants = {"G": kv_heads, "GROUP": group, "CAP": softening.cap * math.log2(math.e), **every_kernel}

    shortest = 1 if unsplit else 2
    if layout.max_query_len >= shortest:
        front, back = _split_head(head_size)
        shape = {"ROWS": tiles.prefill_rows, "KEYS": tiles.prefill_keys, "FRONT": front, "BACK": back}
        kernels.prefill[tokens * group // tiles.prefill_rows + sequences, kv_heads](
            out, *inputs, softening.sinks, sequences, shortest, **shape, **constants
        )
    if unsplit:
        return out

    # Some splits even in a batch that fills the GPU, or its longest context would finish alone.
    head_tiles = kv_heads * -(-group // MIN_DOT_SIDE)
    wanted = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // (sequences * head_tiles)
    splits = min(max(wanted, _MIN_SPLITS), _MAX_SPLITS)
    parts = qkv.new_empty(sequences, heads, splits, head_size, dtype=torch.float32)
    log_sums = parts.new_empty(sequences, heads, splits)
    # Padding costs a decode no bandwidth, and with a split head Triton would repeat its products in every warp.
    whole = padded(head_size)
    shape = {"ROWS": MIN_DOT_SIDE, "KEYS": tiles.decode_keys, "FRONT": whole, "BACK": 0}
    kernels.decode[sequences, head_tiles, splits](parts, log_sums, *inputs, **shape, **constants)
    shape = {"H": heads, "PADDED_D": whole, "MAX_SPLITS": _MAX_SPLITS}
    kernels.merge[sequences, heads](
        out, parts, log_sums, layout.query_starts, softening.sinks, splits, **shape, **every_kernel
    )
    return out
