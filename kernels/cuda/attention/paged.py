"""The tilings of paged attention, and their launch.

What Triton compiles depends on the model, the GPU and the tiling, never on the batch. A step is launched from the
shapes of its tensors and from whether it has a prefill, so a CUDA graph can replay it.
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from phalanx.kernels.cuda import triton_bugs
from phalanx.kernels.cuda.attention import paged_kernels as kernels
from phalanx.kernels.cuda.attention.splits import NO_LIMIT, MixerTarget, Tiling, divide_step
from phalanx.kernels.cuda.tiles import MIN_DOT_SIDE, has_tensor_cores, padded, readable
from phalanx.kernels.ops import PLAIN, KVCache, Layout, Softening
from phalanx.kernels.tuning.menus import Candidate

_LARGE_SHARED_MEMORY = (80, 90, 100, 103)
_SHORT_STEPS, _LONG_STEPS = range(257), range(128, 2**62)


class PagedShape(NamedTuple):
    """One rank's part of a layer's attention."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_size: int
    is_fp8: bool = False
    window: int = 0
    has_cap: bool = False
    has_sinks: bool = False

    @classmethod
    def of(cls, qkv: Tensor, cache: KVCache, window: int, softening: Softening) -> "PagedShape":
        heads, is_fp8 = qkv.shape[1] // cache.head_size - 2 * cache.kv_heads, cache.keys.dtype == torch.float8_e4m3fn
        softened = bool(softening.cap), softening.sinks is not None
        return cls(qkv.dtype, heads, cache.kv_heads, cache.head_size, is_fp8, window, *softened)

    def __str__(self) -> str:
        marks = " fp8" * self.is_fp8 + f" window {self.window}" * bool(self.window)
        return (
            f"{self.heads}/{self.kv_heads}x{self.head_size}{marks}" + " cap" * self.has_cap + " sinks" * self.has_sinks
        )


def default_tiling(kind: str, shape: PagedShape, target: MixerTarget) -> Tiling:
    """Sized to stay in registers, and in the 64 KiB of shared memory of sm_75 and the 99 KiB of sm_86 and sm_89.

    A tile's shape decides the order of its sums, so a deterministic decode has the tile of a prefill.
    """
    size, architecture = shape.head_size, target.architecture
    is_decode = kind == "decode" and not target.deterministic
    if size > 256:
        # A row's 512 sums leave registers for few rows.
        keys, stages = (32, 2) if has_tensor_cores(shape.dtype, architecture) else (16, 1)
        return Tiling(MIN_DOT_SIDE, keys, stages, warps=8)
    if not has_tensor_cores(shape.dtype, architecture):
        # Without tensor cores a product is unrolled into scalar multiply-adds, which are slow to compile.
        return Tiling(MIN_DOT_SIDE, keys=32 if size <= 64 else 16, stages=1)
    if size > 128:
        return Tiling(MIN_DOT_SIDE if is_decode else 32, keys=32, stages=2)
    if is_decode:
        # Two programs must fit a multiprocessor, so that one's copies go on while the other starts or ends.
        return Tiling(MIN_DOT_SIDE, keys=64 if size <= 64 or architecture in _LARGE_SHARED_MEMORY else 32, stages=3)
    # Widening E4M3 takes registers, which only sm_90 has to spare.
    is_tight = shape.is_fp8 and size > 64 and architecture != 90
    rows = 32 if is_tight or triton_bugs.breaks_chained_products(architecture) else 64
    # The tensor cores of sm_90 read keys and values straight from shared memory.
    return Tiling(rows, keys=64 if size <= 64 or architecture == 90 else 32, stages=3)


def tilings(kind: str, shape: PagedShape, target: MixerTarget) -> dict[Tiling, range | None]:
    """The default first. Some tilings could win only at some counts of tokens."""
    default, architecture = default_tiling(kind, shape, target), target.architecture
    found: dict[Tiling, range | None] = dict.fromkeys([default, *default.with_other_waves()])
    if not has_tensor_cores(shape.dtype, architecture) or shape.head_size > 128:
        return found
    if target.deterministic:
        return found | {replace(default, stages=2): None}
    if kind == "decode":
        found[replace(default, keys=32, stages=4) if default.keys > 32 else replace(default, keys=64, stages=2)] = None
        if shape.heads // shape.kv_heads > default.rows:
            found[default_tiling("prefill", shape, target)] = None
        return found
    # Draft tokens fill few rows.
    found[default_tiling("decode", shape, target)] = _SHORT_STEPS
    if architecture == 90:
        found[replace(default, keys=128, stages=2)] = _LONG_STEPS
    elif default.rows < 64 and not shape.is_fp8:
        # Only a tile of few rows has registers left for more keys.
        found[replace(default, keys=64, stages=2)] = None
    is_risky = triton_bugs.races_with_eight_warps(architecture) or triton_bugs.breaks_chained_products(architecture)
    if not is_risky and not shape.is_fp8:
        found[replace(default, rows=128, warps=8)] = _LONG_STEPS
    return found


def offer(kind: str, shape: PagedShape, target: MixerTarget) -> list[Candidate]:
    candidates = []
    for tiling, sizes in tilings(kind, shape, target).items():
        candidate = Candidate(str(tiling), functools.partial(paged_attention, tiling, target), target.deterministic)
        candidates.append(replace(candidate, sizes=sizes) if sizes else candidate)
    return candidates


def _split_head(head_size: int, rows: int) -> tuple[int, int]:
    """Tile widths that cover a head with less padding than one would, if there are any: 80 is 64 + 16."""
    whole = padded(head_size)
    front = whole // 2
    back = padded(head_size - front)
    # Padding costs a decode no bandwidth, and with a split head Triton would repeat its products in every warp.
    return (front, back) if back < front and rows > MIN_DOT_SIDE else (whole, 0)


def paged_attention(
    tiling: Tiling,
    target: MixerTarget,
    qkv: Tensor,
    cache: KVCache,
    layout: Layout,
    scale: float,
    window: int = 0,
    softening: Softening = PLAIN,
    *,
    into: Tensor | None = None,
    longest_query: int = NO_LIMIT,
) -> Tensor:
    """`Ops.attention`, on the calling thread's current GPU.

    The rows of sequences with more than `longest_query` new tokens are left as they are in `into`.
    """
    kv_heads, head_size, window = cache.kv_heads, cache.head_size, min(window or NO_LIMIT, NO_LIMIT)
    heads = qkv.shape[1] // head_size - 2 * kv_heads
    out = qkv.new_empty(len(qkv), heads * head_size) if into is None else into
    programs, parts, division = divide_step(out, layout, heads, kv_heads, window, tiling, target)
    if longest_query < NO_LIMIT:
        parts.directory.zero_()
    front, back = _split_head(head_size, tiling.rows)
    # Left to choose, the assembler spills from these tiles so that more of them fit a multiprocessor.
    is_small = tiling.rows == MIN_DOT_SIDE and head_size <= 64
    registers = {"maxnreg": 255} if is_small or (cache.keys.itemsize == 1 and 128 < head_size <= 256) else {}
    kernels.paged[(programs * kv_heads,)](
        *(*parts.tensors, qkv, readable(cache.keys, target.architecture), readable(cache.values, target.architecture)),
        *(layout.query_starts, layout.context_lens, layout.table_starts, layout.block_tables, len(layout.context_lens)),
        *(cache.keys.stride(0), scale * cache.key_scale * math.log2(math.e), float(cache.value_scale), softening.sinks),
        *(window, longest_query, *division),
        G=kv_heads,
        GROUP=heads // kv_heads,
        CAP=softening.cap * math.log2(math.e),
        D=head_size,
        FRONT=front,
        BACK=back,
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        EXACT=target.deterministic,
        **tiling.options,
        **registers,
    )
    if tiling.waves:
        parts.merge(layout, float(cache.value_scale), softening.sinks)
    return out
