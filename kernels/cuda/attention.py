"""Chooses the tiles and grids of the attention kernels, and launches them.

What Triton compiles depends on the model and the GPU, never on the batch. A step with a prefill in it runs every
kernel, so nothing compiles after the first such step. A step is launched from the shapes of its tensors and from
whether it has a prefill, so a CUDA graph can replay it.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.kernels.cuda import attention_kernels as kernels
from phalanx.kernels.cuda import triton_bugs
from phalanx.kernels.ops import PLAIN, KVCache, Layout, Softening

_MIN_DOT_SIDE = 16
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


def choose_tiles(dtype: torch.dtype, head_size: int, architecture: int) -> AttentionTiles:
    """Sized to stay in registers, and in the 64 KiB of shared memory of sm_75 and the 99 KiB of sm_86 and sm_89."""
    if dtype == torch.float32 or architecture < 80:
        # Without tensor cores a product is unrolled into scalar multiply-adds, which are slow to compile.
        keys = 32 if head_size <= 64 else 16
        return AttentionTiles(prefill_rows=16, prefill_keys=keys, decode_keys=keys, stages=1)
    if head_size > 128:
        return AttentionTiles(prefill_rows=32, prefill_keys=32, decode_keys=32, stages=2)
    # The tensor cores of sm_90 read keys and values straight from shared memory.
    prefill_keys = 64 if head_size <= 64 or architecture == 90 else 32
    # Two decodes must fit a multiprocessor, so that one's copies go on while the other starts or ends.
    decode_keys = 64 if head_size <= 64 or architecture in (80, 90, 100, 103) else 32
    prefill_rows = 32 if triton_bugs.breaks_chained_products(architecture) else 64
    return AttentionTiles(prefill_rows=prefill_rows, prefill_keys=prefill_keys, decode_keys=decode_keys, stages=3)


def _padded(columns: int) -> int:
    return max(_MIN_DOT_SIDE, 1 << (columns - 1).bit_length())


def _split_head(head_size: int) -> tuple[int, int]:
    """Tile widths that cover a head with less padding than one would, if there are any: 80 is 64 + 16."""
    whole = _padded(head_size)
    front = whole // 2
    back = _padded(head_size - front)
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
    tiles = choose_tiles(qkv.dtype, head_size, architecture)
    out = qkv.new_empty(tokens, heads * head_size)

    inputs = (
        *(qkv, cache.keys, cache.values),
        *(layout.query_starts, layout.context_lens, layout.table_starts, layout.block_tables),
        scale * math.log2(math.e),
        min(window or _NO_WINDOW, _NO_WINDOW),
    )
    every_kernel = {"D": head_size, "num_stages": tiles.stages, "enable_fp_fusion": True}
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
    head_tiles = kv_heads * -(-group // _MIN_DOT_SIDE)
    wanted = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // (sequences * head_tiles)
    splits = min(max(wanted, _MIN_SPLITS), _MAX_SPLITS)
    parts = qkv.new_empty(sequences, heads, splits, head_size, dtype=torch.float32)
    log_sums = parts.new_empty(sequences, heads, splits)
    # Padding costs a decode no bandwidth, and with a split head Triton would repeat its products in every warp.
    padded = _padded(head_size)
    shape = {"ROWS": _MIN_DOT_SIDE, "KEYS": tiles.decode_keys, "FRONT": padded, "BACK": 0}
    kernels.decode[sequences, head_tiles, splits](parts, log_sums, *inputs, **shape, **constants)
    shape = {"H": heads, "PADDED_D": padded, "MAX_SPLITS": _MAX_SPLITS}
    kernels.merge[sequences, heads](
        out, parts, log_sums, layout.query_starts, softening.sinks, splits, **shape, **every_kernel
    )
    return out
