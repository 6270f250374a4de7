"""The ops on an NVIDIA GPU. None of them waits for the device."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import torch
import triton
from torch import Tensor

from phalanx.kernels.cuda import grouped
from phalanx.kernels.cuda.attention import indexer
from phalanx.kernels.cuda.attention.head_linear import head_linear
from phalanx.kernels.cuda.attention.latent import latent_attention
from phalanx.kernels.cuda.attention.paged import paged_attention
from phalanx.kernels.cuda.compiler import LAZY_SOURCES, SOURCE_DIR, SOURCES, CompileError, build_cubin
from phalanx.kernels.cuda.driver import Argument, Context, DriverError
from phalanx.kernels.cuda.hybrid import HybridKernels
from phalanx.kernels.cuda.linear import invariant_linear
from phalanx.kernels.cuda.quantized_linear import QuantizedLinear
from phalanx.kernels.cuda.quantized_weight import PackedWeight
from phalanx.kernels.experts import SCORINGS, BiasedScoring, Experts, Routing, Scoring, sort_choices
from phalanx.kernels.latent import HeadMatrices, VectorCache
from phalanx.kernels.ops import PLAIN, KVCache, KVLayers, Layout, SamplingTensors, Softening, Weight, WideNorm
from phalanx.kernels.quantized import Quantized
from phalanx.kernels.recurrent import Convolution, DeltaRule, GroupNorm, SelectiveScan, StateLayout
from phalanx.kernels.safe_linear import Codes, keep_codes
from phalanx.kernels.tuned import KernelsUnavailable, TunedOps, unless_avoided

_WARP = 32
_MAX_THREADS = 1024
_ACTIVATION_THREADS = 256
_HEADS_PER_BLOCK = 8
_VECTOR_BYTES = 16
_TRIAL_TOKENS = (1, 24, 300)
"""A decode, a batch of them, and several tiles of a prefill."""
_READ_ON_HOST = frozenset(
    {"expert_linear", "convolve", "gated_convolve", "delta_rule", "selective_scan", "select_slots", "latent_attention"}
)
"""The paths whose safe versions read lengths on the host. The safe version of attention does too."""


@dataclass(frozen=True)
class _Minifloats(Codes):
    alone: Experts


def _is_fp8(cached: Tensor) -> int:
    return int(cached.dtype == torch.float8_e4m3fn)


class CudaOps(TunedOps):
    """Keeps the reference's layouts, `add`, `scale` and `take_rows`, and unless deterministic its dense `linear`."""

    name = "cuda"
    attention_paths = MappingProxyType(
        {"rope_store": "rope_store", "decode": "attention:decode", "prefill": "attention:prefill", "copy": "copy_kv"}
    )
    # On a GPU, torch computes every element of an activation in the same way.
    exact_paths = (
        *TunedOps.exact_paths,
        *("silu_gate", "gelu_gate", "clamped_gate", "sigmoid_gate", "gelu", "scale"),
    )

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        deterministic: bool = False,
        avoided: Collection[str] = (),
        fp8_cache: bool = False,
    ) -> None:
        """Loads the .cu files, or raises KernelsUnavailable. Triton and LAZY_SOURCES wait for first use."""
        super().__init__(device, dtype, dtype, avoided, fp8_cache)
        self.deterministic = deterministic
        if not torch.cuda.is_available():
            raise KernelsUnavailable(f"torch {torch.__version__} finds no CUDA device.")
        index = torch.cuda.current_device() if device.index is None else device.index
        gpu = torch.cuda.get_device_properties(index)
        self._architecture = 10 * gpu.major + gpu.minor
        self._multiprocessors = gpu.multi_processor_count
        needed = 80 if dtype == torch.bfloat16 else 75
        if self._architecture < needed:
            raise KernelsUnavailable(
                f"The CUDA kernels need sm_{needed} or later for {dtype}, and {gpu.name} is sm_{self._architecture}."
            )
        self._quantized = QuantizedLinear(dtype, self._architecture, self._multiprocessors, deterministic, self.avoided)
        self._hybrid = HybridKernels(self._load_and_launch)

        cubins = {}
        for name in SOURCES.keys() - LAZY_SOURCES.keys() - self.avoided:
            try:
                cubins[name] = build_cubin(SOURCE_DIR / SOURCES[name], dtype, self._architecture)
            except CompileError as error:
                self.unbuilt[name] = str(error)
        try:
            self._context = Context(index)
        except (RuntimeError, OSError) as error:
            raise KernelsUnavailable(f"The CUDA driver could not load the kernels: {error}") from error
        for name, cubin in cubins.items():
            try:
                self._context.load(name, cubin)
            except DriverError as error:
                self.unbuilt[name] = str(error)
        try:
            # Triton builds a C module here. By the first step it would be too late to fall back.
            triton.runtime.driver.active.get_current_target()
        except Exception as error:
            raise KernelsUnavailable(
                f"Triton could not start; it needs a C compiler, Python's headers and a writable cache: {error}"
            ) from error

    @property
    def graph_safe(self) -> bool:
        return self.avoided.isdisjoint(_READ_ON_HOST) and not {"attention:decode", "attention:prefill"} <= self.avoided

    @property
    def graph_safe_prefill(self) -> bool:
        return "attention:prefill" not in self.avoided

    def product_paths(self, weight: Weight) -> Mapping[str, Sequence[int]]:
        if isinstance(weight, _Minifloats):
            return {"minifloat_linear": _TRIAL_TOKENS}
        if isinstance(weight, PackedWeight | Codes):
            return self._quantized.paths()
        return {"linear": _TRIAL_TOKENS}

    def pack_quantized(self, matrix: Quantized, bias: Tensor | None = None) -> Weight:
        if matrix.is_float:
            codes = self.pack_expert(matrix, bias)
            return _Minifloats(**vars(codes), alone=self.join_experts([codes]))
        if not self._quantized.tiles:
            return super().pack_quantized(matrix, bias)
        self._context.activate()
        weight = self._quantized.pack(matrix, None if bias is None else self.vector(bias), self.device)
        self.unbuilt |= self._quantized.compile(weight)
        return weight

    def pack_expert(self, matrix: Tensor | Quantized, bias: Tensor | None = None) -> Weight:
        if isinstance(matrix, Quantized):
            return keep_codes(matrix, None if bias is None else self.vector(bias), self.device)
        return self.pack(matrix, bias)

    def pack_experts(self, shares: Iterable[tuple[Tensor | Quantized, Tensor | None]], count: int) -> Experts:
        return self.join_experts(grouped.stack((self.pack_expert(matrix, bias) for matrix, bias in shares), count))

    def join_experts(self, weights: list[Weight]) -> Experts:
        return grouped.join(weights, self.device)

    @unless_avoided("embed")
    def embed(self, token_ids: Tensor, table: Weight, first_id: int) -> Tensor:
        tokens, width = token_ids.shape[0], table.columns
        out = table.data.new_empty(tokens, width)
        arguments = out, token_ids, table.data, first_id, table.rows, width
        self._context.launch("embed", (tokens, 1), self._threads(width), *arguments)
        return out

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        if isinstance(weight, PackedWeight):
            self._context.activate()
            return self._quantized.multiply(x, weight)
        if isinstance(weight, _Minifloats) and "minifloat_linear" not in self.avoided:
            self._context.activate()
            return grouped.grouped_linear(x, weight.alone, None, self._architecture)
        if not self.deterministic or isinstance(weight, Codes):
            return super().linear(x, weight)
        self._context.activate()
        return invariant_linear(x, weight, self._architecture)

    @unless_avoided("route")
    def route(self, logits: Tensor, choices: int, scoring: Scoring) -> Routing:
        tokens, count = logits.shape
        experts, weights = (logits.new_empty(tokens, choices, dtype=kind) for kind in (torch.int32, torch.float32))
        arguments = experts, weights, logits, count, choices, SCORINGS.index(scoring)
        self._context.launch("route", (tokens, 1), _WARP, *arguments)
        return sort_choices(experts, weights, count)

    @unless_avoided("float_linear")
    def float_linear(self, x: Tensor, matrix: Tensor) -> Tensor:
        return self._hybrid.float_linear(x, matrix)

    @unless_avoided("route_biased")
    def route_biased(self, logits: Tensor, choices: int, scoring: BiasedScoring) -> Routing:
        return self._hybrid.route_biased(logits, choices, scoring)

    @unless_avoided("scale_choices")
    def scale_choices(self, routing: Routing, scales: Tensor) -> None:
        count = routing.weights.numel()
        arguments = routing.weights, routing.experts, scales, count
        self._load_and_launch("scale_choices", (-(-count // _ACTIVATION_THREADS), 1), _ACTIVATION_THREADS, *arguments)

    @unless_avoided("expert_linear")
    def expert_linear(self, x: Tensor, experts: Experts, routing: Routing) -> Tensor:
        self._context.activate()
        return grouped.grouped_linear(x, experts, routing, self._architecture)

    @unless_avoided("mix_experts")
    def mix_experts(self, x: Tensor, routing: Routing) -> Tensor:
        tokens, choices = routing.weights.shape
        return self._activation("mix_experts", x, x.shape[1], routing.weights, choices, tokens=tokens)

    @unless_avoided("head_squares")
    def head_squares(self, qkv: Tensor, sources: Tensor, head_size: int) -> Tensor:
        (tokens, width), count = qkv.shape, len(sources)
        out, grid = qkv.new_empty(tokens, count, dtype=torch.float32), (tokens, -(-count // _HEADS_PER_BLOCK))
        self._context.launch("head_squares", grid, _HEADS_PER_BLOCK * _WARP, out, qkv, sources, width, count, head_size)
        return out

    @unless_avoided("norm_across")
    def norm_across(self, qkv: Tensor, norm: WideNorm, squares: Tensor) -> None:
        (tokens, width), normed, size = qkv.shape, len(norm.weights), norm.head_size
        sizes = width, normed, norm.own_query_heads * size, squares.shape[1], norm.all_query_heads, size
        arguments = qkv, norm.weights, squares, *sizes, float(norm.eps)
        self._context.launch("norm_across", (tokens, 1), self._threads(normed), *arguments)

    @unless_avoided("add_norm")
    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        tokens, width = residual.shape
        out = residual.new_empty(tokens, width)
        self._context.launch("add_norm", (tokens, 1), self._threads(width), out, x, residual, weight, width, float(eps))
        return out

    @unless_avoided("add_layer_norm")
    def add_layer_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        tokens, width = residual.shape
        out = residual.new_empty(tokens, width)
        arguments = out, x, residual, weight, bias, width, float(eps)
        self._context.launch("add_layer_norm", (tokens, 1), self._threads(width), *arguments)
        return out

    @unless_avoided("norm_heads")
    def norm_heads(self, qkv: Tensor, weights: Tensor, head_size: int, eps: float) -> None:
        tokens, width = qkv.shape
        heads = len(weights) // head_size
        arguments = qkv, weights, width, heads, head_size, float(eps)
        self._context.launch(
            "norm_heads", (tokens, -(-heads // _HEADS_PER_BLOCK)), _HEADS_PER_BLOCK * _WARP, *arguments
        )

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
        # The prefill kernel can take decodes too. Only it, unsplit, is sure to give them the bits of a chunk's tokens.
        unsplit = self.deterministic or "attention:decode" in self.avoided
        if "attention:prefill" in self.avoided and (unsplit or layout.max_query_len > 1):
            return super().attention(qkv, cache, layout, scale, window, softening)
        self._context.activate()
        return paged_attention(
            qkv, cache, layout, scale, window, self._architecture, self._multiprocessors, unsplit, softening
        )

    @unless_avoided("rotate")
    def rotate(self, x: Tensor, head_size: int, cos_sin: Tensor, positions: Tensor) -> None:
        heads, turned = x.shape[1] // head_size, cos_sin.shape[1]
        arguments = x, cos_sin, positions, x.stride(0), heads, head_size, turned
        self._load_and_launch("rotate", (len(x), 1), self._threads(heads * turned // 2), *arguments)

    @unless_avoided("head_linear")
    def head_linear(self, x: Tensor, matrices: HeadMatrices) -> Tensor:
        self._context.activate()
        return head_linear(x, matrices, self._architecture)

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
        gpu = self._architecture, self._multiprocessors
        return indexer.select_slots(queries, weights, cache, layout, count, longest, *gpu, self._load_and_launch)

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
        gpu = self._architecture, self._multiprocessors
        return latent_attention(queries, cache, layout, latent_size, scale, selected, *gpu, self.deterministic)

    @unless_avoided("copy_kv")
    def copy_out(self, layers: KVLayers, slots: Tensor, rows: Tensor) -> None:
        self._copy(layers, slots, rows, inward=False)

    @unless_avoided("copy_kv")
    def copy_in(self, layers: KVLayers, blocks: Tensor, rows: Tensor) -> None:
        self._copy(layers, blocks, rows, inward=True)

    @unless_avoided("convolve")
    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, layout: StateLayout) -> Tensor:
        return self._hybrid.convolve("convolve", x, convolution, states, layout)

    @unless_avoided("gated_convolve")
    def gated_convolve(self, x: Tensor, convolution: Convolution, states: Tensor, layout: StateLayout) -> Tensor:
        return self._hybrid.convolve("gated_convolve", x, convolution, states, layout)

    @unless_avoided("delta_rule")
    def delta_rule(
        self, convolved: Tensor, projected: Tensor, rule: DeltaRule, states: Tensor, layout: StateLayout
    ) -> Tensor:
        return self._hybrid.delta_rule(convolved, projected, rule, states, layout)

    @unless_avoided("selective_scan")
    def selective_scan(
        self, convolved: Tensor, projected: Tensor, scan: SelectiveScan, states: Tensor, layout: StateLayout
    ) -> Tensor:
        return self._hybrid.selective_scan(convolved, projected, scan, states, layout)

    @unless_avoided("norm_groups")
    def norm_groups(self, x: Tensor, norm: GroupNorm, squares: Tensor) -> None:
        self._hybrid.norm_groups(x, norm, squares)

    @unless_avoided("sigmoid_gate")
    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        self._elementwise("sigmoid_gate", x, gate)

    @unless_avoided("squared_relu")
    def squared_relu(self, x: Tensor) -> Tensor:
        return self._activation("squared_relu", x, x.shape[1])

    @unless_avoided("silu_gate")
    def silu_gate(self, x: Tensor) -> Tensor:
        return self._activation("silu_gate", x, x.shape[1] // 2)

    @unless_avoided("gelu_gate")
    def gelu_gate(self, x: Tensor) -> Tensor:
        return self._activation("gelu_gate", x, x.shape[1] // 2)

    @unless_avoided("clamped_gate")
    def clamped_gate(self, x: Tensor, slope: float, limit: float) -> Tensor:
        return self._activation("clamped_gate", x, x.shape[1] // 2, float(slope), float(limit))

    @unless_avoided("gelu")
    def gelu(self, x: Tensor) -> Tensor:
        return self._activation("gelu", x, x.shape[1])

    @unless_avoided("sample")
    def sample(self, logits: Tensor, sampling: SamplingTensors) -> Tensor:
        rows, vocabulary = logits.shape
        if logits.stride(1) != 1:
            logits = logits.contiguous()
        tokens = logits.new_empty(rows, dtype=torch.int32)
        filters = sampling.temperatures, sampling.top_ks, sampling.top_ps, sampling.min_ps
        arguments = tokens, logits, logits.stride(0), vocabulary, *filters, sampling.seeds, sampling.positions
        self._context.launch("sample", (rows, 1), _MAX_THREADS, *arguments)
        return tokens

    def _copy(self, layers: KVLayers, places: Tensor, rows: Tensor, inward: bool) -> None:
        heads, tokens, count, _, size = rows.shape
        threads = min(self._threads(2 * count * size), _ACTIVATION_THREADS)
        head_bytes, block_stride = size * rows.itemsize, layers.block_stride * rows.itemsize
        arguments = rows, layers.addresses, places, tokens, count, head_bytes, block_stride, int(inward)
        self._context.launch("copy_kv", (tokens, heads), threads, *arguments)

    def _activation(self, name: str, x: Tensor, width: int, *more: Tensor | float, tokens: int | None = None) -> Tensor:
        out = x.new_empty(x.shape[0] if tokens is None else tokens, width)
        self._elementwise(name, out, x, *more)
        return out

    def _elementwise(self, name: str, out: Tensor, x: Tensor, *more: Tensor | float) -> None:
        tokens, width = out.shape
        chunks = -(-width * self.dtype.itemsize // (_VECTOR_BYTES * _ACTIVATION_THREADS))
        threads = min(self._threads(width), _ACTIVATION_THREADS)
        self._load_and_launch(name, (tokens, chunks), threads, out, x, width, *more)

    def _load_and_launch(self, name: str, grid: tuple[int, int], threads: int, *arguments: Argument) -> None:
        """The self-check, or the step that proves a new group, makes the first launch. No request waits for one."""
        if not self._context.has(name):
            self._context.load(name, build_cubin(SOURCE_DIR / SOURCES[name], self.dtype, self._architecture))
        self._context.launch(name, grid, threads, *arguments)

    def _threads(self, items: int) -> int:
        """Enough whole warps for each thread to take one vector of the items, if a thread block holds that many."""
        warps = -(-items * self.dtype.itemsize // (_VECTOR_BYTES * _WARP))
        return min(warps * _WARP, _MAX_THREADS)
