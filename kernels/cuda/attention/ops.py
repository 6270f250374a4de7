"""The ops that write, read and copy a cache."""

import functools
from dataclasses import replace
from types import MappingProxyType

import torch
from torch import Tensor

from phalanx.kernels.cuda.attention import flash, head_linear, indexer, latent, paged
from phalanx.kernels.cuda.attention.splits import MixerTarget, step_kind
from phalanx.kernels.cuda.base import ACTIVATION_THREADS, CudaBase
from phalanx.kernels.latent import HeadMatrices, VectorCache
from phalanx.kernels.ops import PLAIN, KVCache, KVLayers, Layout, Softening
from phalanx.kernels.tuned import unless_avoided
from phalanx.kernels.tuning.menus import Candidate, Case

READ_ON_HOST = frozenset({"select_slots", "latent_attention"})
"""The paths whose safe versions read lengths on the host. The safe version of attention does too."""


def _is_fp8(cached: Tensor) -> int:
    return int(cached.dtype == torch.float8_e4m3fn)


def _describe(cache: VectorCache, heads: int) -> str:
    return f"{heads}x{cache.vectors.shape[1]}" + " fp8" * _is_fp8(cache.vectors)


class CudaAttention(CudaBase):
    attention_paths = MappingProxyType(
        {"rope_store": "rope_store", "decode": "attention:decode", "prefill": "attention:prefill", "copy": "copy_kv"}
    )

    @functools.cached_property
    def _mixer_target(self) -> MixerTarget:
        return MixerTarget(self._architecture, self._multiprocessors, self.deterministic)

    @property
    def _attends_in_graphs(self) -> bool:
        return not {"attention:decode", "attention:prefill"} <= self.avoided

    @property
    def graph_safe_prefill(self) -> bool:
        return "attention:prefill" not in self.avoided

    @unless_avoided("rope_store")
    def rope_store(self, qkv: Tensor, cos_sin: Tensor, cache: KVCache, layout: Layout) -> None:
        tokens, width = qkv.shape
        heads = width // cache.head_size - 2 * cache.kv_heads
        tensors = qkv, cos_sin, cache.keys, cache.values, layout.positions, layout.slots
        sizes = heads, cache.kv_heads, cache.head_size, cache.keys.stride(0)
        coding = _is_fp8(cache.keys), float(cache.key_scale), float(cache.value_scale)
        self._context.launch("rope_store", (tokens, 1), self._threads(width // 2), *tensors, *sizes, *coding)

    def attention(
        self, qkv: Tensor, cache: KVCache, layout: Layout, scale: float, window: int = 0, softening: Softening = PLAIN
    ) -> Tensor:
        arguments = qkv, cache, layout, scale, window, softening
        kind, shape, target = step_kind(layout), paged.PagedShape.of(qkv, cache, window, softening), self._mixer_target
        unsplit = "attention:decode" in self.avoided
        if "attention:prefill" in self.avoided and (unsplit or self.deterministic or kind == "prefill"):
            return super().attention(*arguments)
        self._context.activate()
        if unsplit:
            # A prefill's tile can take decodes too, and without splits it shares no other code with them.
            tiling = replace(paged.default_tiling("prefill", shape, target), waves=0)
            return paged.paged_attention(tiling, target, *arguments)

        def offer() -> list[Candidate]:
            if kind == "decode":
                return paged.offer(kind, shape, target)
            # The step that proves a new group has only a prefill. A launch with no tokens compiles a decode's tile.
            paged.paged_attention(paged.default_tiling("decode", shape, target), target, qkv[:0], *arguments[1:])
            return [*paged.offer(kind, shape, target), *flash.offer(shape, target)]

        return self.menus.pick(Case("attention", f"{kind} {shape}"), len(qkv), offer).run(*arguments)

    @unless_avoided("rotate")
    def rotate(self, x: Tensor, head_size: int, cos_sin: Tensor, positions: Tensor) -> None:
        heads, turned = x.shape[1] // head_size, cos_sin.shape[1]
        arguments = x, cos_sin, positions, x.stride(0), heads, head_size, turned
        self._load_and_launch("rotate", (len(x), 1), self._threads(heads * turned // 2), *arguments)

    @unless_avoided("head_linear")
    def head_linear(self, x: Tensor, matrices: HeadMatrices) -> Tensor:
        self._context.activate()
        case = Case("head_linear", f"{matrices.heads}x{matrices.rows}x{matrices.columns}")
        return self.menus.pick(case, len(x), lambda: head_linear.offer(x.dtype, self._mixer_target)).run(x, matrices)

    @unless_avoided("store_vectors")
    def store_vectors(self, x: Tensor, cache: VectorCache, slots: Tensor) -> None:
        tokens, width = x.shape
        arguments = cache.vectors, x, slots, x.stride(0), width, _is_fp8(cache.vectors), float(cache.scale)
        self._load_and_launch("store_vectors", (tokens, 1), self._threads(width), *arguments)

    @unless_avoided("select_slots")
    def select_slots(
        self, queries: Tensor, weights: Tensor, cache: VectorCache, layout: Layout, count: int, longest: int
    ) -> Tensor:
        self._context.activate()
        heads = weights.shape[1]
        offer = functools.partial(indexer.offer, queries.dtype, heads, self._mixer_target, self._load_and_launch)
        chosen = self.menus.pick(Case("select_slots", f"{_describe(cache, heads)} top {count}"), len(queries), offer)
        return chosen.run(queries, weights, cache, layout, count, longest)

    @unless_avoided("latent_attention")
    def latent_attention(
        self,
        queries: Tensor,
        cache: VectorCache,
        layout: Layout,
        latent_size: int,
        scale: float,
        selected: Tensor | None = None,
    ) -> Tensor:
        self._context.activate()
        kind = step_kind(layout) if selected is None else "sparse"
        case = Case("latent_attention", f"{kind} {_describe(cache, queries.shape[1] // cache.vectors.shape[1])}")
        offer = functools.partial(latent.offer, queries.dtype, bool(_is_fp8(cache.vectors)), self._mixer_target)
        return self.menus.pick(case, len(queries), offer).run(queries, cache, layout, latent_size, scale, selected)

    @unless_avoided("copy_kv")
    def copy_out(self, layers: KVLayers, slots: Tensor, rows: Tensor) -> None:
        self._copy(layers, slots, rows, inward=False)

    @unless_avoided("copy_kv")
    def copy_in(self, layers: KVLayers, blocks: Tensor, rows: Tensor) -> None:
        self._copy(layers, blocks, rows, inward=True)

    def _copy(self, layers: KVLayers, places: Tensor, rows: Tensor, inward: bool) -> None:
        heads, tokens, count, _, size = rows.shape
        threads = min(self._threads(2 * count * size), ACTIVATION_THREADS)
        head_bytes, block_stride = size * rows.itemsize, layers.block_stride * rows.itemsize
        arguments = rows, layers.addresses, places, tokens, count, head_bytes, block_stride, int(inward)
        self._context.launch("copy_kv", (tokens, heads), threads, *arguments)
