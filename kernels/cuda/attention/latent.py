"""Chooses the tiles and splits of latent attention, and launches it.

What Triton compiles depends on the model and the GPU, never on the batch, and a layer's first call compiles all of it.
A launch depends on shapes and on whether the step has a prefill, so a CUDA graph can replay it.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.kernels.cuda.attention import latent_kernels as kernels
from phalanx.kernels.cuda.tiles import has_tensor_cores, padded, readable
from phalanx.kernels.latent import VectorCache
from phalanx.kernels.ops import Layout

_MIN_DECODE_SPLITS, _MAX_SPLITS = 4, 32
_PROGRAMS_PER_MULTIPROCESSOR = 4
_MERGED_COLUMNS = 128
MAX_PARTS_BYTES = 64 << 20


@dataclass(frozen=True)
class LatentTiles:
    rows: int
    keys: int
    warps: int
    stages: int


def choose_tiles(dtype: torch.dtype, architecture: int) -> LatentTiles:
    """Sized for vectors of 512 + 64. With under 64 rows, no architecture takes the paths of triton_bugs.py."""
    if not has_tensor_cores(dtype, architecture):
        return LatentTiles(rows=16, keys=16, warps=8, stages=1)
    if architecture in (80, 90, 100, 103):
        return LatentTiles(rows=32, keys=32, warps=8, stages=3)
    return LatentTiles(rows=16, keys=32, warps=4, stages=2)


def latent_attention(
    queries: Tensor,
    cache: VectorCache,
    layout: Layout,
    latent_size: int,
    scale: float,
    selected: Tensor | None,
    architecture: int,
    multiprocessors: int,
    unsplit: bool = False,
) -> Tensor:
    """`Ops.latent_attention`, on the calling thread's current GPU."""
    queries, width = queries.contiguous(), cache.vectors.shape[1]
    tokens, heads, sequences = queries.shape[0], queries.shape[1] // width, layout.context_lens.shape[0]
    tiles = choose_tiles(queries.dtype, architecture)
    head_tiles = -(-heads // tiles.rows)

    def count_splits(owners: int, programs: int, least: int = 1) -> int:
        wanted = max(_PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // max(programs, 1), least)
        room = MAX_PARTS_BYTES // max(owners * heads * latent_size * 4, 1)
        return 1 if unsplit else max(min(wanted, room, _MAX_SPLITS), 1)

    # Those that own parts are the tokens, or with `singles` the sequences that decode.
    programs = tokens * heads // tiles.rows + sequences if selected is None else tokens * head_tiles
    owners, splits = tokens, count_splits(tokens, programs)
    singles = selected is None and not unsplit and (layout.max_query_len == 1 or splits == 1)
    if singles:
        # Some splits even in a step that fills the GPU, or the longest context would finish alone.
        owners, splits = sequences, count_splits(sequences, sequences * head_tiles, _MIN_DECODE_SPLITS)
    merged = owners if splits > 1 else 0
    out = queries.new_empty(tokens, heads * latent_size)
    parts = queries.new_empty(merged, heads, splits, latent_size, dtype=torch.float32)
    log_sums = parts.new_empty(merged, heads, splits)

    vectors, value_scale = readable(cache.vectors, architecture), float(cache.scale)
    inputs = out, parts, log_sums, queries, vectors, scale * value_scale * math.log2(math.e), value_scale
    constants = {
        "H": heads,
        "C": latent_size,
        "P": width - latent_size,
        "ROWS": tiles.rows,
        "KEYS": tiles.keys,
        "FRONT": padded(latent_size),
        "BACK": padded(width - latent_size),
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
        "enable_fp_fusion": True,
    }
    paging = layout.query_starts, layout.context_lens, layout.table_starts, layout.block_tables, sequences
    if selected is not None:
        kernels.sparse[programs, splits](*inputs, selected.contiguous(), selected.shape[1], **constants)
    elif not singles:
        kernels.dense[programs, splits](*inputs, *paging, 1, 0, **constants)
    else:
        if layout.max_query_len > 1:
            kernels.dense[programs, 1](*inputs, *paging, 2, 0, **constants)
        kernels.dense[sequences * head_tiles, splits](*inputs, *paging, 1, 1, **constants)
    if not unsplit:
        # An empty grid launches nothing, but compiles the kernel for later steps.
        kernels.merge_parts[merged, heads, -(-latent_size // _MERGED_COLUMNS)](
            *(out, parts, log_sums, layout.query_starts, sequences, int(singles), splits),
            H=heads,
            C=latent_size,
            COLUMNS=_MERGED_COLUMNS,
            MAX_SPLITS=_MAX_SPLITS,
            enable_fp_fusion=True,
        )
    return out
