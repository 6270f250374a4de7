"""The ops on the native CPU kernels. Importing this raises ImportError if they were not built.

Shapes and types are checked here. The values of indices (slots, positions, rows, block tables, context lengths,
states) are the caller's to check, because they change between replays.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor, float32, int32

import phalanx.kernels.cpu._native as _native
from phalanx.kernels.cpu import attention, encoder, latent, low_rank, pacing
from phalanx.kernels.cpu.compact import COMPACT_SETS, CompactWeight, kernel_for, pack_compact
from phalanx.kernels.cpu.fused import CpuFusion
from phalanx.kernels.cpu.memory import Slabs, reserve
from phalanx.kernels.cpu.quantized import QuantizedWeight, checked
from phalanx.kernels.cpu.recurrent import convolution_arguments, recurrence_arguments
from phalanx.kernels.cpu.sizes import coding_of, dense_elements, heads_elements, padded, quantized_bytes
from phalanx.kernels.cpu.stream import Stream, check
from phalanx.kernels.experts import SCORINGS, BiasedScoring, Experts, Routing, Scoring, address_table
from phalanx.kernels.latent import HeadMatrices, VectorCache
from phalanx.kernels.low_rank import LowRankBank, LowRankTerm
from phalanx.kernels.ops import PLAIN, KVCache, KVLayers, Layout, PoolMode, SamplingTensors, Softening, Weight, WideNorm
from phalanx.kernels.quantized import Quantized
from phalanx.kernels.recurrent import Convolution, DeltaRule, GroupNorm, SelectiveScan, StateLayout
from phalanx.kernels.safe_linear import Codes
from phalanx.kernels.tuned import TunedOps, unless_avoided
from phalanx.kernels.tuning.menus import Candidate
from phalanx.protos import BLOCK_SIZE

_CODES_AT_ONCE = 1 << 22
_TRIAL_TOKENS = (1, 2, 15)
"""Products have code of their own for each height of tile. Fifteen tokens are a full tile and a short one."""
_COMPACT_TRIAL_TOKENS = (1, 2, 4, 20)


class CpuOps(TunedOps):
    """Weights are in `dtype`, and the cache in that or in E4M3; activations and sums are float32.

    No output's bits depend on the rest of its batch, on how a prefill was chunked or on `threads`. They do depend on
    the instruction set, which by default is the fastest that this processor has.
    """

    name = "cpu"
    attention_paths = dict.fromkeys(("rope_store", "decode", "prefill", "copy"), "attention")
    ops_with_menus = ("linear", "expert_linear")
    compiles = False

    def __init__(
        self,
        dtype: torch.dtype,
        threads: int,
        *,
        instruction_set: str = "",
        avoided: Collection[str] = (),
        fp8_cache: bool = False,
        compacts: bool = True,
    ) -> None:
        """Without `compacts`, the size of a packed weight depends on its shape alone. No result depends on it."""
        if dtype not in (torch.bfloat16, torch.float16, float32):
            raise ValueError(f"The CPU kernels take bfloat16, float16 or float32, not {dtype}.")
        if threads < 1:
            raise ValueError(f"The CPU kernels need at least one thread, not {threads}.")
        super().__init__(torch.device("cpu"), dtype, float32, avoided, fp8_cache)
        supported = _native.instruction_sets()
        self.instruction_set = instruction_set or supported[0]
        if self.instruction_set not in supported:
            raise ValueError(f"This processor has {', '.join(supported)}, and not {instruction_set}.")
        self.stream = Stream(self.instruction_set, dtype, threads)
        self._slabs = Slabs()
        self._compacts = compacts and dtype == torch.bfloat16
        self._cached = "_fp8" if fp8_cache else ""  # ends the names of the kernels that use a cache

    @property
    def multiplies_tables(self) -> bool:
        return ("embed" in self.avoided) == ("linear" in self.avoided)

    @property
    def fusion(self) -> CpuFusion | None:
        if self.avoided - {"sample", "replay"}:
            return None
        # Made anew for each caller. It refers to these ops, and a cycle would delay freeing their memory.
        rounds = (self.instruction_set, self.dtype) == ("avx512-bf16", torch.bfloat16)
        operands = torch.bfloat16 if rounds else float32
        return CpuFusion(self.stream, self.dtype, operands, self.cache_dtype, self._check_weight, self._pace)

    def set_threads(self, threads: int) -> None:
        self.stream.set_threads(threads)

    def product_paths(self, weight: Weight) -> Mapping[str, Sequence[int]]:
        if isinstance(weight, CompactWeight):
            return {"linear": _COMPACT_TRIAL_TOKENS}
        return {"quantized_linear" if isinstance(weight, QuantizedWeight | Codes) else "linear": _TRIAL_TOKENS}

    @unless_avoided("linear")
    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        return self._pack_compact(matrix, bias) or self._pack_panels(matrix, bias)

    def pack_table(self, matrix: Tensor) -> Weight:
        if "embed" in self.avoided:
            return super().pack(matrix)
        return self._pack_compact(matrix, None) or self._pack_panels(matrix, None)

    def pack_expert(self, matrix: Tensor | Quantized, bias: Tensor | None = None) -> Weight:
        # A layer's experts must have one size and one layout, so they are never compact.
        if isinstance(matrix, Quantized) or "linear" in self.avoided:
            return super().pack_expert(matrix, bias)
        return self._pack_panels(matrix, bias)

    def _weight_memory(self, count: int, dtype: torch.dtype) -> Tensor:
        data = self.home.empty(count, dtype) if self.home else None
        return self._slabs.empty(count, dtype) if data is None else data

    def _pack_compact(self, matrix: Tensor, bias: Tensor | None) -> Weight | None:
        if not (self._compacts and self.instruction_set in COMPACT_SETS and matrix.dim() == 2):
            return None
        if (data := pack_compact(self.stream, matrix.to(self.device, self.dtype), self._weight_memory)) is None:
            return None
        self._check_weight(weight := CompactWeight(data, None if bias is None else self.vector(bias), *matrix.shape))
        return weight

    def _pack_panels(self, matrix: Tensor, bias: Tensor | None) -> Weight:
        if matrix.dim() != 2:
            raise ValueError(f"A weight must be a matrix, not {list(matrix.shape)}.")
        rows, columns = matrix.shape
        data = self._weight_memory(dense_elements(rows, columns), self.dtype)
        weight = Weight(data, None if bias is None else self.vector(bias), rows, columns)
        self._check_weight(weight)
        matrix = matrix.to(self.device, self.dtype)
        self.stream.call("pack", matrix, rows, columns, *matrix.stride(), data)
        return weight

    @unless_avoided("quantized_linear")
    def pack_quantized(self, matrix: Quantized, bias: Tensor | None = None) -> Weight:
        matrix = checked(matrix)
        (rows, groups), bits, group_size = matrix.scales.shape, matrix.bits, matrix.group_size
        if bias is not None:
            check("bias", bias := self.vector(bias), float32, rows)
        coding = coding_of(bits, matrix.is_float, matrix.row_scales is not None)
        data = self._weight_memory(quantized_bytes(coding, rows, groups, group_size), torch.uint8)
        # Codes are expanded a few panels at a time, so that they stay in the cache until they are packed.
        height = padded(max(_CODES_AT_ONCE // matrix.stored_columns, 1))
        for first, codes in zip(range(0, rows, height), matrix.pieces(height), strict=False):
            count, _ = check("codes", codes := codes.contiguous(), torch.uint8, None, None)
            parts = [
                None if part is None else part[first:] for part in (matrix.zeros, matrix.scales, matrix.row_scales)
            ]
            packed = data[quantized_bytes(coding, first, groups, group_size) :]
            self.stream.call(f"pack_{coding}", codes, *parts, count, groups, group_size, packed)
        return QuantizedWeight(data, bias, rows, matrix.columns, coding, groups, group_size, matrix.sources)

    @unless_avoided("head_linear")
    def pack_heads(self, matrices: Tensor) -> HeadMatrices:
        latent.check_matrices(matrices)
        heads, rows, columns = matrices.shape
        data = self._weight_memory(heads_elements(heads, rows, columns), self.dtype)
        for matrix, packed in zip(matrices.to(self.device, self.dtype), data.view(heads, -1), strict=True):
            self.stream.call("pack", matrix, rows, columns, *matrix.stride(), packed)
        return HeadMatrices(data, heads, rows, columns)

    def low_rank_memory(self, slots: int, elements: int) -> Tensor:
        return reserve((slots, elements), self.dtype)

    @unless_avoided("add_low_rank")
    def _pack_low_rank(self, bank: LowRankBank, slot: int, part: int, first: int, a: Tensor, b: Tensor) -> None:
        low_rank.store(self.stream, bank, slot, part, first, a, b)

    @unless_avoided("attention")
    def new_cache(self, num_blocks: int, kv_heads: int, head_size: int) -> KVCache:
        return self.cache_in(
            reserve((num_blocks, self.block_bytes(kv_heads, head_size)), torch.uint8), kv_heads, head_size
        )

    @unless_avoided("attention")
    def block_bytes(self, kv_heads: int, head_size: int) -> int:
        if kv_heads < 1 or head_size < 2 or head_size % 2:
            raise ValueError(f"A cache needs heads of an even size, not {kv_heads} of size {head_size}.")
        return super().block_bytes(kv_heads, padded(head_size))

    @unless_avoided("attention")
    def cache_in(self, memory: Tensor, kv_heads: int, head_size: int) -> KVCache:
        if memory.shape[1:] != (size := self.block_bytes(kv_heads, head_size),) or memory.dtype != torch.uint8:
            raise ValueError(f"A cache needs uint8 blocks of {size} bytes, not {memory.dtype} {list(memory.shape)}.")
        keys, values = memory.view(self.cache_dtype).unflatten(1, (kv_heads, 2, -1)).unbind(2)
        return KVCache(keys, values, kv_heads, head_size)

    @unless_avoided("embed")
    def embed(self, token_ids: Tensor, table: Weight, first_id: int) -> Tensor:
        (tokens,) = check("token_ids", token_ids, int32, None)
        self._check_weight(table)
        arguments = token_ids, tokens, table.data, table.rows, table.columns, first_id
        return self._compute(kernel_for("embed", table), (tokens, table.columns), *arguments)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        if isinstance(weight, Codes) or ("linear" in self.avoided and not isinstance(weight, QuantizedWeight)):
            return super().linear(x, weight)
        tokens, _ = check("x", x, float32, None, weight.columns)
        return self._pick_linear(weight, tokens).run(x, weight)

    def _pace(self, weight: Weight, tokens: int) -> Tensor | None:
        return pacing.of(self._pick_linear(weight, tokens))

    def _pick_linear(self, weight: Weight, tokens: int) -> Candidate:
        case = pacing.case_of("linear", weight)
        return self.menus.pick(case, tokens, lambda: pacing.candidates(self._linear, "linear", weight))

    def _linear(self, x: Tensor, weight: Weight, paced: Tensor | None) -> Tensor:
        tokens = len(x)
        out, arranged = self.stream.empty(tokens, weight.rows), self._scratch(tokens, weight)
        if isinstance(weight, QuantizedWeight):
            packed = weight.data, weight.bias, weight.rows, weight.groups, weight.group_size
            self.stream.call(
                f"linear_{weight.coding}", x, tokens, weight.columns, weight.sources, arranged, *packed, paced, out
            )
        else:
            self._check_weight(weight)
            matrix = weight.data, weight.bias, weight.rows, weight.columns
            self.stream.call(kernel_for("linear", weight), x, tokens, arranged, *matrix, paced, out)
        return out

    @unless_avoided("add_low_rank")
    def add_low_rank(self, x: Tensor, term: LowRankTerm, out: Tensor) -> None:
        columns, parts = term.bank.shape
        tokens, _ = check("x", x, float32, None, columns)
        check("out", out, float32, tokens, sum(parts))
        own = low_rank.arguments(self.stream, term, self.dtype, tokens)
        self.stream.call("add_low_rank", x, tokens, *own, out, sum(parts), holding=term.bank)

    def join_experts(self, weights: list[Weight]) -> Experts:
        codings = {(getattr(w, "coding", ""), getattr(w, "group_size", 0)) for w in weights}
        if len(codings) != 1 or len({(type(w), w.rows, w.columns, w.data.shape) for w in weights}) != 1:
            raise ValueError("Experts must have one shape and coding.")
        if isinstance(weights[0], CompactWeight):
            raise ValueError("Experts must be packed by pack_expert.")
        return Experts(
            weights, address_table([(w.data, w.bias, getattr(w, "sources", None)) for w in weights], self.device)
        )

    @unless_avoided("route")
    def route(self, logits: Tensor, choices: int, scoring: Scoring) -> Routing:
        return self._route("route", logits, choices, SCORINGS.index(scoring))

    @unless_avoided("float_linear")
    def float_linear(self, x: Tensor, matrix: Tensor) -> Tensor:
        rows, columns = check("matrix", matrix, float32, None, None)
        tokens, _ = check("x", x, float32, None, columns)
        return self._compute("float_linear", (tokens, rows), x, tokens, matrix, rows, columns)

    @unless_avoided("route_biased")
    def route_biased(self, logits: Tensor, choices: int, scoring: BiasedScoring) -> Routing:
        (count,), groups, kept = (
            check("bias", scoring.bias, float32, logits.shape[-1]),
            scoring.groups,
            scoring.kept_groups,
        )
        if groups < 1 or kept < 1 or count % groups:
            raise ValueError(f"A token cannot keep {kept} of {groups} equal groups of {count} experts.")
        weighting = int(scoring.renormalises), float(scoring.factor)
        return self._route("route_biased", logits, choices, scoring.bias, groups, kept, *weighting)

    @unless_avoided("scale_choices")
    def scale_choices(self, routing: Routing, scales: Tensor) -> None:
        tokens, each = check("experts", routing.experts, int32, None, None)
        check("weights", routing.weights, float32, tokens, each)
        check("scales", scales, float32, len(routing.starts) - 1)
        self.stream.call("scale_choices", routing.experts, tokens * each, scales, routing.weights)

    def expert_linear(self, x: Tensor, experts: Experts, routing: Routing) -> Tensor:
        first, count = experts.weights[0], len(experts.weights)
        is_coded = isinstance(first, QuantizedWeight)
        if "expert_linear" in self.avoided or isinstance(first, Codes) or ("linear" in self.avoided and not is_coded):
            return super().expert_linear(x, experts, routing)
        inputs, _ = check("x", x, float32, None, first.columns)
        tokens, each = check("experts", routing.experts, int32, None, None)
        check("order", routing.order, int32, choices := tokens * each)
        check("starts", routing.starts, int32, count + 1)
        if inputs not in (tokens, choices):
            raise ValueError(f"x has {inputs} rows, for {tokens} tokens with {each} experts each.")
        case = pacing.case_of("expert_linear", first, f" {each} of {count}")
        chosen = self.menus.pick(case, tokens, lambda: pacing.candidates(self._expert_linear, "expert_linear", first))
        return chosen.run(x, experts, routing)

    def _expert_linear(self, x: Tensor, experts: Experts, routing: Routing, paced: Tensor | None) -> Tensor:
        first, count, choices = experts.weights[0], len(experts.weights), len(routing.order)
        coding, *groups = (
            (first.coding, first.groups, first.group_size) if isinstance(first, QuantizedWeight) else ("dense", 0, 0)
        )
        sizes = choices, 1 if len(x) == choices else routing.experts.shape[1], first.columns
        plan = routing.experts, routing.order, routing.starts, experts.addresses, count
        out, arranged = self.stream.empty(choices, first.rows), self._scratch(choices, first)
        arguments = x, *sizes, *plan, arranged, first.rows, *groups, paced, out
        self.stream.call(f"experts_{coding}", *arguments, holding=experts)
        return out

    @unless_avoided("mix_experts")
    def mix_experts(self, x: Tensor, routing: Routing) -> Tensor:
        tokens, each = check("weights", routing.weights, float32, None, None)
        _, width = check("x", x, float32, tokens * each, None)
        return self._compute("mix_experts", (tokens, width), x, routing.weights, tokens, each, width)

    @unless_avoided("scale")
    def scale(self, x: Tensor, factor: float, cap: float = 0) -> None:
        self.stream.call("scale", x, *check("x", x, float32, None, None), float(factor), float(cap))

    @unless_avoided("add")
    def add(self, x: Tensor, total: Tensor) -> None:
        tokens, width = check("total", total, float32, None, None)
        check("x", x, float32, tokens, width)
        self.stream.call("add", x, tokens, width, total)

    @unless_avoided("add_norm")
    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        tokens, width = self._check_norm(x, residual, weight)
        return self._compute("add_norm", (tokens, width), x, residual, weight, tokens, width, eps, width, 0)

    @unless_avoided("add_layer_norm")
    def add_layer_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        tokens, width = self._check_norm(x, residual, weight)
        check("bias", bias, float32, width)
        return self._compute("add_layer_norm", (tokens, width), x, residual, weight, bias, tokens, width, eps)

    @unless_avoided("norm_heads")
    def norm_heads(self, qkv: Tensor, weights: Tensor, head_size: int, eps: float) -> None:
        tokens, width = check("qkv", qkv, float32, None, None)
        (normed,) = check("weights", weights, float32, None)
        if head_size < 1 or normed % head_size or normed > width:
            raise ValueError(f"{normed} weights are not whole heads of size {head_size} within {width} columns.")
        self.stream.call("norm_heads", qkv, weights, tokens, width, normed // head_size, head_size, eps)

    @unless_avoided("head_squares")
    def head_squares(self, qkv: Tensor, sources: Tensor, head_size: int) -> Tensor:
        (tokens, width), (count,) = check("qkv", qkv, float32, None, None), check("sources", sources, int32, None)
        return self._compute("head_squares", (tokens, count), qkv, sources, tokens, width, count, head_size)

    @unless_avoided("norm_across")
    def norm_across(self, qkv: Tensor, norm: WideNorm, squares: Tensor) -> None:
        tokens, width = check("qkv", qkv, float32, None, None)
        (normed,) = check("weights", norm.weights, float32, None)
        _, count = check("squares", squares, float32, tokens, None)
        if not ((queries := norm.own_query_heads * norm.head_size) <= normed <= width and norm.all_query_heads < count):
            raise ValueError(f"The norm does not fit {width} columns and the squares of {count} heads.")
        sizes = tokens, width, normed, queries, count, norm.all_query_heads, norm.head_size
        self.stream.call("norm_across", qkv, norm.weights, squares, *sizes, norm.eps)

    @unless_avoided("attention")
    def rope_store(self, qkv: Tensor, cos_sin: Tensor, cache: KVCache, layout: Layout) -> None:
        arguments = attention.store_arguments(qkv, cos_sin, cache, self.cache_dtype, layout)
        self.stream.call(f"rope_store{self._cached}", *arguments)

    @unless_avoided("attention")
    def attention(
        self, qkv: Tensor, cache: KVCache, layout: Layout, scale: float, window: int = 0, softening: Softening = PLAIN
    ) -> Tensor:
        arguments = attention.attention_arguments(qkv, cache, self.cache_dtype, layout, scale, window, softening)
        width = qkv.shape[1] - 2 * cache.kv_heads * cache.head_size
        return self._compute(f"attention{self._cached}", (len(qkv), width), *arguments, width, 0)

    @unless_avoided("attention")
    def copy_out(self, layers: KVLayers, slots: Tensor, rows: Tensor) -> None:
        arguments = attention.copy_arguments(layers, self.cache_dtype, slots, 1, rows)
        self.stream.call(f"copy_out{self._cached}", *arguments, holding=layers)

    @unless_avoided("attention")
    def copy_in(self, layers: KVLayers, blocks: Tensor, rows: Tensor) -> None:
        arguments = attention.copy_arguments(layers, self.cache_dtype, blocks, BLOCK_SIZE, rows)
        self.stream.call(f"copy_in{self._cached}", *arguments, holding=layers)

    @unless_avoided("rotate")
    def rotate(self, x: Tensor, head_size: int, cos_sin: Tensor, positions: Tensor) -> None:
        self.stream.call("rotate", *latent.rotation_arguments(x, head_size, cos_sin, positions))

    @unless_avoided("head_linear")
    def head_linear(self, x: Tensor, matrices: HeadMatrices) -> Tensor:
        arguments, width = latent.product_arguments(x, matrices, self.dtype)
        return self._compute("head_linear", (len(x), width), *arguments)

    @unless_avoided("store_vectors")
    def store_vectors(self, x: Tensor, cache: VectorCache, slots: Tensor) -> None:
        self.stream.call(f"store_vectors{self._cached}", *latent.store_arguments(x, cache, self.cache_dtype, slots))

    @unless_avoided("select_slots")
    def select_slots(
        self, queries: Tensor, weights: Tensor, cache: VectorCache, layout: Layout, count: int, longest: int
    ) -> Tensor:
        arguments = latent.selection_arguments(queries, weights, cache, self.cache_dtype, layout, count)
        scratch = latent.selection_scratch(self.stream, len(queries), longest)
        out = self.stream.empty(len(queries), count, dtype=int32)
        self.stream.call(f"select_slots{self._cached}", *arguments, *scratch, out)
        return out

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
        arguments, width = latent.attention_arguments(queries, cache, self.cache_dtype, layout, latent_size, selected)
        arguments += float(scale), *latent.attention_scratch(self.stream, latent_size)
        return self._compute(f"latent_attention{self._cached}", (len(queries), width), *arguments)

    @unless_avoided("convolve")
    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, layout: StateLayout) -> Tensor:
        arguments = convolution_arguments(x, convolution, states, layout)
        return self._compute("convolve", (len(x), states.shape[2]), *arguments)

    @unless_avoided("gated_convolve")
    def gated_convolve(self, x: Tensor, convolution: Convolution, states: Tensor, layout: StateLayout) -> Tensor:
        arguments = convolution_arguments(x, convolution, states, layout)
        check("x", x, float32, None, 3 * states.shape[2])
        return self._compute("gated_convolve", (len(x), states.shape[2]), *arguments)

    @unless_avoided("delta_rule")
    def delta_rule(
        self, convolved: Tensor, projected: Tensor, rule: DeltaRule, states: Tensor, layout: StateLayout
    ) -> Tensor:
        arguments = recurrence_arguments(convolved, projected, rule, states, layout)
        return self._compute("delta_rule", (len(convolved), rule.heads.count * rule.heads.value_size), *arguments)

    @unless_avoided("selective_scan")
    def selective_scan(
        self, convolved: Tensor, projected: Tensor, scan: SelectiveScan, states: Tensor, layout: StateLayout
    ) -> Tensor:
        arguments = recurrence_arguments(convolved, projected, scan, states, layout)
        return self._compute("selective_scan", (len(convolved), scan.heads.count * scan.heads.value_size), *arguments)

    @unless_avoided("norm_groups")
    def norm_groups(self, x: Tensor, norm: GroupNorm, squares: Tensor) -> None:
        heads = norm.heads
        tokens, width = check("x", x, float32, None, heads.count * heads.value_size)
        check("weights", norm.weights, float32, width)
        _, count = check("squares", squares, float32, tokens, None)
        if count < (needed := heads.groups.stop * heads.per_group):
            raise ValueError(f"The norm needs the squares of {needed} heads, not {count}.")
        sizes = tokens, count, heads.count, heads.first, heads.per_group, heads.value_size
        self.stream.call("norm_groups", norm.weights, squares, *sizes, float(norm.eps), x)

    @unless_avoided("sigmoid_gate")
    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        tokens, width = check("x", x, float32, None, None)
        check("gate", gate, float32, tokens, width)
        self.stream.call("sigmoid_gate", gate, tokens, width, x)

    @unless_avoided("squared_relu")
    def squared_relu(self, x: Tensor) -> Tensor:
        tokens, width = check("x", x, float32, None, None)
        return self._compute("squared_relu", (tokens, width), x, tokens, width)

    @unless_avoided("silu_gate")
    def silu_gate(self, x: Tensor) -> Tensor:
        return self._gate("silu_gate", x)

    @unless_avoided("gelu_gate")
    def gelu_gate(self, x: Tensor) -> Tensor:
        return self._gate("gelu_gate", x)

    @unless_avoided("clamped_gate")
    def clamped_gate(self, x: Tensor, slope: float, limit: float) -> Tensor:
        return self._gate("clamped_gate", x, float(slope), float(limit))

    @unless_avoided("gelu")
    def gelu(self, x: Tensor) -> Tensor:
        tokens, width = check("x", x, float32, None, None)
        return self._compute("gelu", (tokens, width), x, tokens, width)

    @unless_avoided("exact_gelu")
    def exact_gelu(self, x: Tensor) -> Tensor:
        tokens, width = check("x", x, float32, None, None)
        return self._compute("exact_gelu", (tokens, width), x, tokens, width)

    @unless_avoided("encoder_attention")
    def encoder_attention(self, qkv: Tensor, query_starts: Tensor, heads: int, longest: int) -> Tensor:
        arguments = encoder.attention_arguments(qkv, query_starts, heads, longest)
        return self._compute("encoder_attention", (len(qkv), qkv.shape[1] // 3), *arguments)

    @unless_avoided("pool_rows")
    def pool_rows(self, x: Tensor, spans: Tensor, sums: Tensor, mode: PoolMode) -> None:
        self.stream.call("pool_rows", *encoder.pooling_arguments(x, spans, sums, mode))

    @unless_avoided("join_columns")
    def join_columns(self, left: Tensor, right: Tensor) -> Tensor:
        tokens, first = check("left", left, float32, None, None)
        _, second = check("right", right, float32, tokens, None)
        return self._compute("join_columns", (tokens, first + second), left, right, tokens, first, second)

    @unless_avoided("take_rows")
    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        _, width = check("x", x, float32, None, None)
        (count,) = check("rows", rows, int32, None)
        return self._compute("take_rows", (count, width), x, rows, count, width)

    @unless_avoided("sample")
    @unless_avoided("replay")
    def bind_sample(self, logits: Tensor, sampling: SamplingTensors, largest: Tensor) -> Callable[[], Tensor] | None:
        def both() -> Tensor:
            check("largest", largest, float32, len(tokens := self.sample(logits, sampling)))
            self.stream.call("largest_logits", logits, *logits.shape, logits.stride(0), largest)
            return tokens

        return self.stream.capture(both, in_arena=False)

    @unless_avoided("sample")
    def sample(self, logits: Tensor, sampling: SamplingTensors) -> Tensor:
        _, vocabulary = check("Each row of logits", logits[:1], float32, None, None)
        if not vocabulary:
            raise ValueError("There is no token to sample: the logits have no columns.")
        rows = len(logits)
        columns = {
            "temperatures": float32,
            "top_ks": int32,
            "top_ps": float32,
            "min_ps": float32,
            "seeds": torch.int64,
            "positions": int32,
        }
        for name, dtype in columns.items():
            check(name, getattr(sampling, name), dtype, rows)
        settings = (getattr(sampling, name) for name in columns)
        out = self.stream.empty(rows, dtype=int32)
        self.stream.call("sample", logits, rows, vocabulary, logits.stride(0), *settings, out)
        return out

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor] | None:
        # A recording cannot hold torch's calls. Sampling is never part of one, and unfused ops are native.
        return None if self.avoided - {"sample", "fusion"} else self.stream.capture(forward)

    def _compute(self, kernel: str, shape: tuple[int, int], *arguments: Tensor | float | None) -> Tensor:
        """Calls a kernel whose last argument is a new float32 output of this shape, and returns that output."""
        out = self.stream.empty(*shape)
        self.stream.call(kernel, *arguments, out)
        return out

    def _route(self, kernel: str, logits: Tensor, choices: int, *scoring: Tensor | float) -> Routing:
        tokens, count = check("logits", logits, float32, None, None)
        if not 0 < choices <= count:
            raise ValueError(f"A token cannot choose {choices} of {count} experts.")
        empty = self.stream.empty
        parts = empty(tokens, choices, dtype=int32), empty(tokens, choices)
        routing = Routing(*parts, empty(tokens * choices, dtype=int32), empty(count + 1, dtype=int32))
        self.stream.call(kernel, logits, tokens, count, choices, *scoring, *vars(routing).values())
        return routing

    def _scratch(self, tokens: int, weight: Weight) -> Tensor:
        """For a product's inputs, as its kernel arranges them."""
        return self.stream.empty(
            tokens,
            weight.groups * (weight.group_size + 1) if isinstance(weight, QuantizedWeight) else weight.columns + 48,
        )

    def _gate(self, kernel: str, x: Tensor, *settings: float) -> Tensor:
        tokens, both = check("x", x, float32, None, None)
        if both % 2:
            raise ValueError(f"x must have two halves, not {both} columns.")
        out = self.stream.empty(tokens, both // 2)
        self.stream.call(kernel, x, tokens, both // 2, out, *settings)
        return out

    def _check_weight(self, weight: Weight) -> None:
        if isinstance(weight, CompactWeight):
            check("A compact weight", weight.data, torch.uint8, None)
        else:
            check("A packed weight", weight.data, self.dtype, dense_elements(weight.rows, weight.columns))
        if weight.bias is not None:
            check("bias", weight.bias, float32, weight.rows)

    def _check_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor) -> tuple[int, int]:
        tokens, width = check("residual", residual, float32, None, None)
        if x is not None:
            check("x", x, float32, tokens, width)
        check("weight", weight, float32, width)
        return tokens, width
