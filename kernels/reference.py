"""The ops in plain torch: the oracle for the other back ends, and the fallback where they cannot run."""

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional

from phalanx.kernels import reference_encoder, reference_latent, reference_recurrent
from phalanx.kernels.experts import BiasedScoring, Experts, Routing, Scoring, sort_choices
from phalanx.kernels.latent import HeadMatrices, VectorCache
from phalanx.kernels.low_rank import LowRankBank, LowRankTerm
from phalanx.kernels.ops import (
    PLAIN,
    KVCache,
    KVLayers,
    Layout,
    Ops,
    PoolMode,
    SamplingTensors,
    Softening,
    Weight,
    WideNorm,
)
from phalanx.kernels.recurrent import Convolution, DeltaRule, GroupNorm, SelectiveScan, StateLayout
from phalanx.kernels.uploads import upload
from phalanx.protos import BLOCK_SIZE

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)

KEYS_AT_ONCE, SCORES_AT_ONCE = 4096, 1 << 24
"""Attention works in pieces. All the scores of a long prefill would take tens of gigabytes, and these take 64 MiB."""


def _mix(x: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """The SplitMix64 finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def gumbel_noise(seed: int, position: int, vocabulary: int) -> Tensor:
    """float32 [vocabulary]. A function of its arguments alone, so a replayed step draws the same token."""
    return gumbel_noise_of(seed, position, np.arange(vocabulary))


def gumbel_noise_of(seed: int, position: int, token_ids: npt.NDArray[np.int64]) -> Tensor:
    """The entries of `gumbel_noise` for these tokens alone."""
    key = _mix(np.array([seed % 2**64], np.uint64) + _GOLDEN)
    key = _mix(key + np.array([position + 1], np.uint64) * _GOLDEN)
    bits = _mix(key + (token_ids + 1).astype(np.uint64) * _GOLDEN) >> np.uint64(41)
    # 23 bits and a half are exact in float32, and never 0 or 1.
    uniform = (torch.from_numpy(bits.astype(np.float32)) + 0.5) / 2**23
    return -torch.log(-torch.log(uniform))


def to_cache(values: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    """Rounds numbers as a cache of that type holds them."""
    if dtype == torch.float8_e4m3fn:
        values = (values.float() / scale).clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype)


def _rotated(heads: Tensor, cos_sin: Tensor, positions: Tensor) -> Tensor:
    cos, sin = cos_sin[positions, None].chunk(2, -1)
    first, second = heads.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _attend(queries: Tensor, first: int, cache: KVCache, table: Tensor, window: int, softening: Softening) -> Tensor:
    """Scaled float32 queries [H, Q, D] at the positions from `first`, over one sequence's blocks -> [H, Q, D].

    It takes the keys a piece at a time with a running softmax, so its memory does not grow with the context.
    """
    heads, count, size = queries.shape
    stop, grouped = first + count, queries.reshape(cache.kv_heads, -1, size)
    positions = torch.arange(first, stop, device=queries.device)
    # A finite start keeps a row free of NaN while every key so far is hidden from it.
    largest = queries.new_full([heads, count, 1], torch.finfo(torch.float32).min)
    total, output = torch.zeros_like(largest), torch.zeros_like(queries)
    if softening.sinks is not None:
        largest, total = largest.maximum(softening.sinks.float()[:, None, None]), total + 1
    # Earlier blocks are never read: they may have been freed, and a weight of zero would not cancel a NaN.
    oldest = max(first + 1 - window, 0) if window else 0
    for start in range(oldest // BLOCK_SIZE * BLOCK_SIZE, stop, KEYS_AT_ONCE):
        end = min(start + KEYS_AT_ONCE, stop)
        blocks = table[start // BLOCK_SIZE : -(-end // BLOCK_SIZE)]
        keys, values = (
            part[blocks].transpose(0, 1).flatten(1, 2)[:, : end - start].float() for part in (cache.keys, cache.values)
        )
        scores = (grouped @ keys.mT).view(heads, count, -1)
        if softening.cap:
            scores.div_(softening.cap).tanh_().mul_(softening.cap)
        distance = positions[:, None] - torch.arange(start, end, device=queries.device)
        scores.masked_fill_((distance < 0) | (distance >= min(window or stop, stop)), -torch.inf)
        before, largest = largest, largest.maximum(scores.amax(-1, keepdim=True))
        weights, decay = scores.sub_(largest).exp_(), (before - largest).exp()
        total = total * decay + weights.sum(-1, keepdim=True)
        output = output * decay + (weights.view(cache.kv_heads, -1, end - start) @ values).view(heads, count, size)
    return output * cache.value_scale / total


class ReferenceOps(Ops):
    """Weights are [rows, columns], and each cache is [blocks, G, BLOCK_SIZE, D]."""

    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype, fp8_cache: bool = False) -> None:
        super().__init__(device, dtype, dtype, fp8_cache)

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        data = upload(matrix, self.device, self.dtype)
        return Weight(data, None if bias is None else self.vector(bias), *matrix.shape)

    def join_experts(self, weights: list[Weight]) -> Experts:
        return Experts(weights, torch.empty(0))

    def new_cache(self, num_blocks: int, kv_heads: int, head_size: int) -> KVCache:
        shape = 2, num_blocks, kv_heads, BLOCK_SIZE, head_size
        keys, values = torch.empty(shape, dtype=self.cache_dtype, device=self.device)
        return KVCache(keys, values, kv_heads, head_size)

    def block_bytes(self, kv_heads: int, head_size: int) -> int:
        return 2 * kv_heads * BLOCK_SIZE * head_size * self.cache_dtype.itemsize

    def cache_in(self, memory: Tensor, kv_heads: int, head_size: int) -> KVCache:
        keys, values = memory.view(self.cache_dtype).unflatten(1, (2, kv_heads, BLOCK_SIZE, head_size)).unbind(1)
        return KVCache(keys, values, kv_heads, head_size)

    def pack_heads(self, matrices: Tensor) -> HeadMatrices:
        return HeadMatrices(upload(matrices, self.device, self.dtype), *matrices.shape)

    def _pack_low_rank(self, bank: LowRankBank, slot: int, part: int, first: int, a: Tensor, b: Tensor) -> None:
        (all_a, all_b), start = bank.plain, sum(bank.shape.parts[:part])
        for out, values in (
            (all_a[slot, first : first + len(a)], a),
            (all_b[slot, : len(a), start : start + len(b)], b.T),
        ):
            # A copy from pageable memory would wait for the steps before it.
            out.copy_(values.contiguous().pin_memory() if out.is_cuda else values, non_blocking=True)

    def embed(self, token_ids: Tensor, table: Weight, first_id: int) -> Tensor:
        rows = token_ids - first_id
        ours = (rows >= 0) & (rows < table.rows)
        return functional.embedding(rows * ours, table.data).to(self.activation_dtype).masked_fill_(~ours[:, None], 0)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        return functional.linear(x, weight.data, weight.bias)

    def add_low_rank(self, x: Tensor, term: LowRankTerm, out: Tensor) -> None:
        bank, (a, b) = term.bank, term.bank.plain
        for slot in set(term.slots.tolist()) - {-1}:
            (rows,), stop = (term.slots == slot).nonzero(as_tuple=True), 0
            parts = zip(bank.shape.parts, bank.places[slot].tolist(), bank.scales[slot].tolist(), strict=True)
            for width, (first, rank), scale in parts:
                own = slice(stop, stop := stop + width)
                if rank:
                    added = x[rows].float() @ a[slot, first : first + rank].float().T @ b[slot, :rank, own].float()
                    out[rows, own] = (out[rows, own] + scale * added).to(out.dtype)

    def route(self, logits: Tensor, choices: int, scoring: Scoring) -> Routing:
        wide = logits.float().nan_to_num(-torch.inf, torch.inf, -torch.inf)
        best, experts = (part[:, :choices] for part in wide.sort(descending=True, stable=True))
        if scoring == "all":
            weights = wide.softmax(1).gather(1, experts)
        else:
            weights = best.sigmoid() if scoring == "sigmoid" else best.softmax(1)
        return sort_choices(experts.int().contiguous(), weights.contiguous(), logits.shape[1])

    def float_linear(self, x: Tensor, matrix: Tensor) -> Tensor:
        return functional.linear(x.float(), matrix)

    def route_biased(self, logits: Tensor, choices: int, scoring: BiasedScoring) -> Routing:
        sigmoids = logits.nan_to_num(-torch.inf, torch.inf, -torch.inf).sigmoid()
        scores = (sigmoids + scoring.bias).unflatten(1, (scoring.groups, -1))
        ranked = scores.topk(min(2, scores.shape[2])).values.sum(2).argsort(dim=1, descending=True, stable=True)
        scores = scores.masked_fill(ranked.argsort(1)[..., None] >= scoring.kept_groups, -torch.inf).flatten(1)
        experts = scores.argsort(dim=1, descending=True, stable=True)[:, :choices]
        weights = sigmoids.gather(1, experts)
        if scoring.renormalises:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return sort_choices(experts.int().contiguous(), weights * scoring.factor, logits.shape[1])

    def scale_choices(self, routing: Routing, scales: Tensor) -> None:
        routing.weights.mul_(scales[routing.experts])

    def expert_linear(self, x: Tensor, experts: Experts, routing: Routing) -> Tensor:
        order, starts = routing.order.long(), routing.starts.tolist()
        out = x.new_empty(len(order), experts.weights[0].rows)
        for expert, weight in enumerate(experts.weights):
            if len(rows := order[starts[expert] : starts[expert + 1]]):
                out[rows] = self.linear(x[rows // (len(order) // len(x))], weight)
        return out

    def mix_experts(self, x: Tensor, routing: Routing) -> Tensor:
        first, *rest = (x.float().unflatten(0, routing.weights.shape) * routing.weights[..., None]).unbind(1)
        total: Tensor = sum(rest, first)
        return total.to(x.dtype).contiguous()

    def scale(self, x: Tensor, factor: float, cap: float = 0) -> None:
        if cap:
            x.copy_(x.float().mul(factor / cap).tanh_().mul_(cap))
        else:
            x *= factor

    def add(self, x: Tensor, total: Tensor) -> None:
        total += x

    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        if x is not None:
            residual += x
        wide = residual.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(residual.dtype)

    def add_layer_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        if x is not None:
            residual += x
        return functional.layer_norm(residual.float(), weight.shape, weight.float(), bias.float(), eps).to(
            residual.dtype
        )

    def norm_heads(self, qkv: Tensor, weights: Tensor, head_size: int, eps: float) -> None:
        heads = qkv[:, : len(weights)].unflatten(1, (-1, head_size))
        heads.copy_(functional.rms_norm(heads.float(), [head_size], eps=eps) * weights.view(-1, head_size))

    def head_squares(self, qkv: Tensor, sources: Tensor, head_size: int) -> Tensor:
        squares: Tensor = qkv.float().unflatten(1, (-1, head_size)).square().sum(-1)
        return squares.index_select(1, sources.clamp(min=0)).masked_fill_(sources < 0, 0)

    def norm_across(self, qkv: Tensor, norm: WideNorm, squares: Tensor) -> None:
        edge, end = norm.own_query_heads * norm.head_size, len(norm.weights)
        parts = squares.tensor_split([norm.all_query_heads], 1)
        for columns, part in zip((slice(edge), slice(edge, end)), parts, strict=True):
            scale = torch.rsqrt(part.mean(1, keepdim=True) / norm.head_size + norm.eps)
            qkv[:, columns] = qkv[:, columns].float() * scale * norm.weights[columns]

    def rope_store(self, qkv: Tensor, cos_sin: Tensor, cache: KVCache, layout: Layout) -> None:
        heads = qkv.view(len(qkv), -1, cache.head_size)
        rotated, values = heads[:, : -cache.kv_heads], heads[:, -cache.kv_heads :]
        rotated.copy_(_rotated(rotated, cos_sin, layout.positions))
        blocks, offsets = layout.slots // BLOCK_SIZE, layout.slots % BLOCK_SIZE
        cache.keys[blocks, :, offsets] = to_cache(rotated[:, -cache.kv_heads :], self.cache_dtype, cache.key_scale)
        cache.values[blocks, :, offsets] = to_cache(values, self.cache_dtype, cache.value_scale)

    def attention(
        self, qkv: Tensor, cache: KVCache, layout: Layout, scale: float, window: int = 0, softening: Softening = PLAIN
    ) -> Tensor:
        queries = qkv.view(len(qkv), -1, cache.head_size)[:, : -2 * cache.kv_heads]
        starts, output = layout.query_starts.tolist(), torch.zeros_like(queries, memory_format=torch.contiguous_format)
        sequences = zip(layout.context_lens.tolist(), layout.table_starts.tolist(), strict=True)
        for s, (length, table_start) in enumerate(sequences):
            table = layout.block_tables[table_start:]
            at_once = max(SCORES_AT_ONCE // (queries.shape[1] * min(max(length, 1), KEYS_AT_ONCE)), 1)
            for start in range(starts[s], starts[s + 1], at_once):
                rows, first = slice(start, min(start + at_once, starts[s + 1])), length - (starts[s + 1] - start)
                own = queries[rows].transpose(0, 1).float() * (scale * cache.key_scale)
                output[rows] = _attend(own, first, cache, table, window, softening).transpose(0, 1)
        return output.flatten(1)

    def rotate(self, x: Tensor, head_size: int, cos_sin: Tensor, positions: Tensor) -> None:
        turned = x.unflatten(1, (-1, head_size))[..., -cos_sin.shape[1] :]
        turned.copy_(_rotated(turned, cos_sin, positions))

    def head_linear(self, x: Tensor, matrices: HeadMatrices) -> Tensor:
        taken, copied = x.unflatten(1, (matrices.heads, -1)).tensor_split([matrices.columns], 2)
        products = taken.transpose(0, 1) @ matrices.data.to(x.dtype).mT
        return torch.cat([products.transpose(0, 1), copied], 2).flatten(1)

    def store_vectors(self, x: Tensor, cache: VectorCache, slots: Tensor) -> None:
        cache.vectors[slots] = to_cache(x, self.cache_dtype, cache.scale)

    def select_slots(
        self, queries: Tensor, weights: Tensor, cache: VectorCache, layout: Layout, count: int, longest: int
    ) -> Tensor:
        return reference_latent.select(queries.unflatten(1, (weights.shape[1], -1)), weights, cache, layout, count)

    def latent_attention(
        self,
        queries: Tensor,
        cache: VectorCache,
        layout: Layout,
        latent_size: int,
        scale: float,
        selected: Tensor | None = None,
    ) -> Tensor:
        heads = queries.unflatten(1, (-1, cache.vectors.shape[1]))
        if selected is None:
            output = reference_latent.attend(heads, cache, layout, latent_size, scale)
        else:
            output = reference_latent.attend_selected(heads, cache, selected, latent_size, scale)
        return output.flatten(1).to(queries.dtype)

    def copy_out(self, layers: KVLayers, slots: Tensor, rows: Tensor) -> None:
        blocks, offsets = slots // BLOCK_SIZE, slots % BLOCK_SIZE
        for layer, cache in enumerate(layers.caches):
            for half, part in enumerate((cache.keys, cache.values)):
                rows[:, :, layer, half] = part[blocks, :, offsets].transpose(0, 1)

    def copy_in(self, layers: KVLayers, blocks: Tensor, rows: Tensor) -> None:
        for layer, cache in enumerate(layers.caches):
            for half, part in enumerate((cache.keys, cache.values)):
                part[blocks] = rows[:, :, layer, half].unflatten(1, (-1, BLOCK_SIZE)).transpose(0, 1)

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, layout: StateLayout) -> Tensor:
        inputs = x[:, : states.shape[2]].float()
        return functional.silu(reference_recurrent.convolve(inputs, convolution, states, layout)).to(x.dtype)

    def gated_convolve(self, x: Tensor, convolution: Convolution, states: Tensor, layout: StateLayout) -> Tensor:
        before, after, inputs = x.float().chunk(3, 1)
        return (after * reference_recurrent.convolve(before * inputs, convolution, states, layout)).to(x.dtype)

    def delta_rule(
        self, convolved: Tensor, projected: Tensor, rule: DeltaRule, states: Tensor, layout: StateLayout
    ) -> Tensor:
        return reference_recurrent.delta_rule(convolved, projected, rule, states, layout)

    def selective_scan(
        self, convolved: Tensor, projected: Tensor, scan: SelectiveScan, states: Tensor, layout: StateLayout
    ) -> Tensor:
        return reference_recurrent.selective_scan(convolved, projected, scan, states, layout)

    def norm_groups(self, x: Tensor, norm: GroupNorm, squares: Tensor) -> None:
        reference_recurrent.norm_groups(x, norm, squares)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        x.copy_(x.float() * gate.float().sigmoid())

    def squared_relu(self, x: Tensor) -> Tensor:
        return x.float().relu().square().to(x.dtype)

    def silu_gate(self, x: Tensor) -> Tensor:
        gate, up = x.float().chunk(2, -1)
        return (functional.silu(gate) * up).to(x.dtype)

    def gelu_gate(self, x: Tensor) -> Tensor:
        gate, up = x.float().chunk(2, -1)
        return (functional.gelu(gate, approximate="tanh") * up).to(x.dtype)

    def clamped_gate(self, x: Tensor, slope: float, limit: float) -> Tensor:
        gate, up = x.float().chunk(2, -1)
        gate = gate.clamp(max=limit)
        return (gate * (slope * gate).sigmoid() * (up.clamp(-limit, limit) + 1)).to(x.dtype)

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x.float(), approximate="tanh").to(x.dtype)

    def exact_gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x.float()).to(x.dtype)

    def encoder_attention(self, qkv: Tensor, query_starts: Tensor, heads: int, longest: int) -> Tensor:
        return reference_encoder.attend(qkv, query_starts, heads)

    def pool_rows(self, x: Tensor, spans: Tensor, sums: Tensor, mode: PoolMode) -> None:
        reference_encoder.pool_rows(x, spans, sums, mode)

    def join_columns(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat([left, right], 1)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def sample(self, logits: Tensor, sampling: SamplingTensors) -> Tensor:
        """Gumbel-max over the tokens that pass top-k, then top-p, and min-p.

        NaN counts as minus infinity. Equal logits are kept or dropped together, and equal scores go to the lowest id.
        """
        tokens = []
        for r, row in enumerate(logits.nan_to_num(-torch.inf, torch.inf, -torch.inf)):
            temperature, top_k, top_p = float(sampling.temperatures[r]), int(sampling.top_ks[r]), sampling.top_ps[r]
            if temperature == 0 or not row.max().isfinite():
                tokens.append(row.argmax())
                continue
            scaled = (row - row.max()) / temperature
            ranked = scaled.sort(descending=True).values
            if 0 < top_k < len(ranked):
                ranked = ranked[ranked >= ranked[top_k - 1]]
            if top_p < 1:
                mass = ranked.double().exp().cumsum(0)
                ranked = ranked[: int((mass < top_p * mass[-1]).sum()) + 1]
            kept = (scaled >= ranked[-1]) & (scaled >= sampling.min_ps[r].log())
            noise = gumbel_noise(int(sampling.seeds[r]), int(sampling.positions[r]), len(row)).to(self.device)
            tokens.append((scaled + noise).masked_fill(~kept, -torch.inf).argmax())
        return torch.stack(tokens).int()
