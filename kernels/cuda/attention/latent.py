"""The tilings of latent attention, and their launch.

What Triton compiles depends on the model, the GPU and the tiling, never on the batch. A launch depends on shapes and on
whether the step has a prefill, so a CUDA graph can replay it.
"""

import functools
import math
from dataclasses import replace

import torch
from torch import Tensor

from phalanx.kernels.cuda.attention import latent_kernels as kernels
from phalanx.kernels.cuda.attention.splits import FINE_UNIT, NO_LIMIT, MixerTarget, Parts, Tiling, divide_step
from phalanx.kernels.cuda.tiles import has_tensor_cores, padded, readable
from phalanx.kernels.latent import VectorCache
from phalanx.kernels.ops import Layout
from phalanx.kernels.tuning.menus import Candidate

_EXACT_SPARSE_UNIT = 256


def tilings(dtype: torch.dtype, is_fp8: bool, target: MixerTarget) -> list[Tiling]:
    """The default first. They are sized for vectors of 512 + 64, and none takes the paths of triton_bugs.py."""
    if not has_tensor_cores(dtype, target.architecture):
        scalar = Tiling(rows=16, keys=16, stages=1, warps=8)
        return [scalar, *scalar.with_other_waves()]
    narrow = Tiling(rows=16, keys=32, stages=2, warps=8 if target.deterministic else 4)
    if target.architecture not in (80, 90, 100, 103):
        return [narrow, *narrow.with_other_waves()]
    default = Tiling(rows=32, keys=32, stages=3, warps=8)
    found = [default, *default.with_other_waves()]
    if target.deterministic:
        return found
    found.append(replace(narrow, stages=3))
    # Widened E4M3 would be a left operand in registers.
    if target.architecture == 90 and not is_fp8:
        found.append(Tiling(rows=16, keys=64, stages=2, waves=2, is_transposed=True))
    return found


def offer(dtype: torch.dtype, is_fp8: bool, target: MixerTarget) -> list[Candidate]:
    return [
        Candidate(str(tiling), functools.partial(latent_attention, tiling, target), target.deterministic)
        for tiling in tilings(dtype, is_fp8, target)
    ]


def latent_attention(
    tiling: Tiling,
    target: MixerTarget,
    queries: Tensor,
    cache: VectorCache,
    layout: Layout,
    latent_size: int,
    scale: float,
    selected: Tensor | None = None,
) -> Tensor:
    """`Ops.latent_attention`, on the calling thread's current GPU."""
    queries, width, value_scale = queries.contiguous(), cache.vectors.shape[1], float(cache.scale)
    tokens, heads = queries.shape[0], queries.shape[1] // width
    out = queries.new_empty(tokens, heads * latent_size)
    vectors = readable(cache.vectors, target.architecture)
    inputs = queries, vectors, scale * value_scale * math.log2(math.e), value_scale
    constants = {
        "H": heads,
        "C": latent_size,
        "P": width - latent_size,
        "ROWS": tiling.rows,
        "KEYS": tiling.keys,
        "FRONT": padded(latent_size),
        "BACK": padded(width - latent_size),
        "TRANSPOSED": tiling.is_transposed,
        "EXACT": target.deterministic,
        **tiling.options,
    }
    if selected is None:
        programs, parts, division = divide_step(out, layout, heads, 1, NO_LIMIT, tiling, target)
        paging = layout.query_starts, layout.context_lens, layout.table_starts, layout.block_tables
        kernels.dense[(programs,)](*parts.tensors, *inputs, *paging, len(layout.context_lens), *division, **constants)
    else:
        tiles, unit = tokens * -(-heads // tiling.rows), _EXACT_SPARSE_UNIT if target.deterministic else FINE_UNIT
        units, room = -(-selected.shape[1] // unit), Parts.room(latent_size) // max(tokens * heads, 1)
        splits = min(tiling.waves * target.multiprocessors // max(tiles, 1), room)
        share = units if target.deterministic and units > room else -(-units // max(splits, 1))
        splits = -(-units // share)
        count = 0 if splits == 1 else units if target.deterministic else splits
        parts, selection = Parts(out, heads, tokens * heads * count), (selected.contiguous(), selected.shape[1])
        kernels.sparse[tiles, splits](*parts.tensors, *inputs, *selection, unit, share, count, **constants)
    parts.merge(layout, value_scale)
    return out
