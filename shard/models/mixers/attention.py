"""Grouped-query attention over a paged KV cache, with or without a sliding window."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.kernels.checks.subject import Subject
from phalanx.kernels.ops import Fusion, KVCache, Layout, Softening, Weight, WideNorm
from phalanx.shard.cache.spec import CacheSpec
from phalanx.shard.models.architecture import check_sizes
from phalanx.shard.models.blocks import Projection, RmsNorm
from phalanx.shard.models.context import StepContext
from phalanx.shard.models.load import WeightReader
from phalanx.shard.models.mixers import RankShare
from phalanx.shard.models.rope import Rope
from phalanx.shard.models.slicer import Part, by_groups, in_turn
from phalanx.shard.weights.matrices import Indices, as_tensor
from phalanx.shard.weights.partition import Heads, balance_heads, scaled, split_heads

_FULL, _SLIDING = "full_attention", "sliding_attention"
QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


@dataclass(frozen=True)
class AttentionSpec:
    """The defaults are Llama's. Strings name a checkpoint's modules, after the layer's prefix."""

    query_heads: int
    kv_heads: int
    head_size: int
    window: int = 0
    """How many positions a token sees, its own included. 0 means all earlier ones."""
    scale: float | None = None
    """The factor of the scores, if it is not head_size ** -0.5."""
    score_cap: float = 0
    """See `Softening.cap`."""
    rope: Rope | None = None
    """The layer's own RoPE, if it does not use the model's. It must not depend on a sequence's length."""
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """A module each for queries, keys and values, or one module that holds them in that order."""
    interleaved_qkv: bool = False
    """Whether a single module instead has each KV head's queries, key and value together."""
    qkv_bias: bool = False
    out: str = "self_attn.o_proj"
    out_bias: bool = False
    head_norms: tuple[str, ...] = ()
    """The norm of each query head and the norm of each key head, if the model has them."""
    norms_values: bool = False
    """Whether `head_norms` come with a norm of each value head, which has no weight."""
    wide_norms: tuple[str, ...] = ()
    """The norm of all queries together and the norm of all keys together, if the model has them."""
    sinks: str = ""
    is_gated: bool = False
    """Whether the queries' module has a gate after each head's query. Its sigmoid multiplies the head's output."""
    cache_layer: int | None = None
    """The earlier layer whose keys and values this layer reads, if it has none of its own. The two have one shape."""

    def __post_init__(self) -> None:
        check_sizes(query_heads=self.query_heads, kv_heads=self.kv_heads, head_size=self.head_size)
        if self.query_heads % self.kv_heads:
            raise ConfigError(f"The model's {self.query_heads} heads do not divide among {self.kv_heads} KV heads.")
        if self.head_size % 2:
            raise ConfigError(f"The model's heads have the odd size {self.head_size}, which is not supported.")

    @property
    def score_scale(self) -> float:
        return self.head_size**-0.5 if self.scale is None else self.scale

    def runs_by_rank(self, share: RankShare) -> list[list[Heads]]:
        counts = self.query_heads, self.kv_heads, share.size
        return balance_heads(*counts) if share.balances_heads else [[run] for run in split_heads(*counts)]

    def cache_spec(self, share: RankShare) -> CacheSpec | None:
        if self.cache_layer is not None:
            return None
        runs = tuple(heads.kv for heads in self.runs_by_rank(share)[share.rank])
        return CacheSpec(self.kv_heads, runs, self.head_size, share.ops.cache_dtype, self.window)

    def add_trials(self, subject: Subject, share: RankShare) -> Subject:
        runs = self.runs_by_rank(share)[share.rank]
        size, borrowing = self.head_size, runs if self.cache_layer is not None else []
        return replace(
            subject,
            rotations=subject.rotations | {(len(run.query), size, size) for run in borrowing},
            joins=subject.joins | {(len(run.query) * size, 2 * len(run.kv) * size) for run in borrowing},
            heads=subject.heads | {(len(run.query), len(run.kv), self.head_size) for run in runs},
            gated_widths=subject.gated_widths | {len(run.query) * self.head_size for run in runs if self.is_gated},
            windows=subject.windows | {self.window},
            scale=subject.scale or self.score_scale,
            score_cap=self.score_cap,
            has_sinks=bool(self.sinks),
            head_norms=bool(self.head_norms),
            wide_norms=bool(self.wide_norms),
        )

    def load(self, reader: WeightReader, layer: int) -> "Attention":
        rope, runs_by_rank = self.rope or reader.model.rope, self.runs_by_rank(reader.share)
        own = _AttentionReader(self, reader, reader.prefix(layer), rope)
        runs = [own.head_run(heads) for heads in runs_by_rank[reader.share.rank]]
        cos_sin = reader.rope_table(rope).cos_sin
        source = layer if self.cache_layer is None else self.cache_layer
        scales = reader.cache_scales(reader.prefix(source) + self.out.rpartition(".")[0])
        return Attention(source, runs, own.out(runs_by_rank), cos_sin, self.score_scale, self.window, scales)


def read_windows(config: Mapping[str, Any], window: int | None, sliding: Container[int] | None = None) -> list[int]:
    """Each layer's window, or 0. The config's layer_types says which layers slide, or else `sliding`, or else all."""
    layers = config["num_hidden_layers"]
    if window is not None and (not isinstance(window, int) or window < 0):
        raise ConfigError(f"The model's config.json has {window!r} for sliding_window, which must be a length.")
    sliding = range(layers) if sliding is None else sliding
    kinds = config.get("layer_types") or [_SLIDING if window and i in sliding else _FULL for i in range(layers)]
    if unknown := set(kinds) - {_FULL, _SLIDING}:
        raise ConfigError(f"The layer type {unknown.pop()!r} is not supported; Phalanx has {_FULL} and {_SLIDING}.")
    if len(kinds) != layers:
        raise ConfigError(f"The model's config.json has {len(kinds)} layer_types for {layers} layers.")
    if _SLIDING in kinds and not window:
        raise ConfigError(f"The model's layer_types has {_SLIDING}, and no sliding_window is in use.")
    # Kernels take an int32.
    return [min(window or 0, 2**30) if kind == _SLIDING else 0 for kind in kinds]


def every_nth_full(config: Mapping[str, Any], n: int) -> set[int]:
    """The layers that slide, if every n-th layer has full attention."""
    return {layer for layer in range(config["num_hidden_layers"]) if (layer + 1) % n}


@dataclass(frozen=True)
class HeadRun:
    """The weights of consecutive heads, in which every KV head serves the same number of query heads."""

    qkv: Weight
    gate: Weight | None
    head_norm: RmsNorm | None
    softening: Softening
    wide_norm: WideNorm | None
    own_heads: Tensor | None
    """For a wide norm: this run's index of each of the model's query and key heads, or -1 if another run counts it."""
    padding: Weight | None
    """Only if `qkv` has queries alone: a row of zeros, as wide as the keys and values that `Ops.attention` skips."""


@dataclass(frozen=True)
class Attention:
    cache_layer: int
    runs: Sequence[HeadRun]
    out: Projection
    cos_sin: Tensor
    scale: float
    window: int
    cache_scales: tuple[float, float]
    """Of the keys and of the values in an FP8 cache."""

    def forward(self, x: Tensor, context: StepContext) -> Tensor:
        ops, attended = context.ops, []
        for run, qkv, cache, layout in self._queries(context.linear, x, context):
            attended.append(ops.attention(qkv, cache, layout, self.scale, self.window, run.softening))
            if run.gate:
                ops.sigmoid_gate(attended[-1], context.linear(x, run.gate))
        return self.out.forward(attended, context)

    def fusing_projection(self, fusion: Fusion) -> Projection | None:
        can = fusion.is_aligned(self.cos_sin.shape[1]) and all(fusion.takes(r.qkv) and not r.gate for r in self.runs)
        return self.out if can else None

    def fill(self, fusion: Fusion, x: Tensor, context: StepContext, out: Tensor) -> None:
        start = 0
        for run, qkv, cache, layout in self._queries(partial(context.fused_linear, fusion), x, context):
            stop = start + qkv.shape[1] - 2 * cache.kv_heads * cache.head_size
            fusion.attention(qkv, cache, layout, self.scale, self.window, run.softening, out[:, start:stop])
            start = stop

    def _queries(
        self, linear: Callable[[Tensor, Weight], Tensor], x: Tensor, context: StepContext
    ) -> Iterator[tuple[HeadRun, Tensor, KVCache, Layout]]:
        """Each run with the inputs of its attention, once its keys and values are in the cache."""
        ops, (layout, caches) = context.ops, context.cache_of(self.cache_layer)
        if self.cache_scales != (1, 1):
            key_scale, value_scale = self.cache_scales
            caches = [replace(cache, key_scale=key_scale, value_scale=value_scale) for cache in caches]
        projected = [linear(x, run.qkv) for run in self.runs]
        if self.runs[0].wide_norm:
            self._norm_across(projected, context)
        for run, qkv, cache in zip(self.runs, projected, caches, strict=True):
            if run.head_norm:
                ops.norm_heads(qkv, run.head_norm.weight, cache.head_size, run.head_norm.eps)
            if run.padding:
                ops.rotate(qkv, cache.head_size, self.cos_sin, layout.positions)
                qkv = ops.join_columns(qkv, ops.embed(layout.positions, run.padding, 0))
            else:
                ops.rope_store(qkv, self.cos_sin, cache, layout)
            yield run, qkv, cache, layout

    def _norm_across(self, projected: Sequence[Tensor], context: StepContext) -> None:
        """Each head is counted by one run of one rank, so these sums are exact: all terms but one are zero."""
        runs = [
            (run.wide_norm, run.own_heads, qkv)
            for run, qkv in zip(self.runs, projected, strict=True)
            if run.wide_norm and run.own_heads is not None
        ]
        squares, *terms = (context.ops.head_squares(qkv, own, norm.head_size) for norm, own, qkv in runs)
        for term in terms:
            context.ops.add(term, squares)
        squares = context.group.all_reduce(squares)
        for norm, _, qkv in runs:
            context.ops.norm_across(qkv, norm, squares)


class _AttentionReader:
    """Reads this rank's part of one layer's attention."""

    def __init__(self, spec: AttentionSpec, reader: WeightReader, prefix: str, rope: Rope) -> None:
        self._spec, self._prefix, self._rope = spec, prefix, rope
        self._model, self._checkpoint, self._ops = reader.model, reader.checkpoint, reader.share.ops
        self._slicer = reader.slicer
        self._out_projection, self._has_kv = reader.out_projection, spec.cache_layer is None

    def head_run(self, heads: Heads) -> HeadRun:
        spec = self._spec
        sinks = self._ops.vector(self._read(spec.sinks, spec.query_heads, heads.query)) if spec.sinks else None
        return HeadRun(
            qkv=self._slicer.pack_rows(self._qkv(heads), spec.qkv_bias),
            gate=self._slicer.pack_rows([self._gate(heads)], spec.qkv_bias) if spec.is_gated else None,
            head_norm=self._head_norm(heads) if spec.head_norms else None,
            softening=Softening(spec.score_cap, sinks),
            wide_norm=self._wide_norm(heads) if spec.wide_norms else None,
            own_heads=self._own_heads(heads) if spec.wide_norms else None,
            padding=None if self._has_kv else self._ops.pack_table(torch.zeros(1, 2 * len(heads.kv) * spec.head_size)),
        )

    def out(self, runs_by_rank: Sequence[Sequence[Heads]]) -> Projection:
        spec = self._spec
        inputs = [sum(len(run.query) for run in runs if not run.muted) * spec.head_size for runs in runs_by_rank]
        held = [self._elements(run.query) for run in runs_by_rank[self._slicer.rank]]
        return self._out_projection(self._prefix + spec.out, inputs, held, spec.out_bias)

    def _qkv(self, heads: Heads) -> list[Part]:
        spec, names = self._spec, [self._prefix + name for name in self._spec.qkv]
        query, kv = self._elements(heads.query), self._elements(heads.kv)
        rows: list[Indices] = [query, kv, kv]
        if (order := self._rope.head_order) != sorted(order):
            rows[:2] = [as_tensor(part).view(-1, spec.head_size)[:, order].flatten() for part in rows[:2]]
        counts = [count * spec.head_size for count in (spec.query_heads, spec.kv_heads, spec.kv_heads)]
        sections = list(zip(counts, rows, strict=True))
        if spec.interleaved_qkv:
            return [by_groups(names[0], spec.kv_heads, sections)]
        parts = in_turn(names, sections)
        if spec.is_gated:
            parts[0] = by_groups(names[0], spec.query_heads, [sections[0], (counts[0], range(0))])
        return parts if self._has_kv else parts[:1]

    def _gate(self, heads: Heads) -> Part:
        spec, rows = self._spec, self._spec.query_heads * self._spec.head_size
        sections = [(rows, range(0)), (rows, self._elements(heads.query))]
        return by_groups(self._prefix + spec.qkv[0], spec.query_heads, sections)

    def _head_norm(self, heads: Heads) -> RmsNorm:
        spec, order, offset = self._spec, self._rope.head_order, self._model.norm_offset
        normed = list(zip(spec.head_norms, (heads.query, heads.kv), strict=True))[: 2 if self._has_kv else 1]
        weights = [self._read(f"{name}.weight", spec.head_size)[order].repeat(len(ours)) for name, ours in normed]
        if spec.norms_values and self._has_kv:
            weights.append(torch.full_like(weights[-1], 1 - offset))
        return RmsNorm(self._ops.vector(torch.cat(weights), offset), self._model.norm_eps)

    def _wide_norm(self, heads: Heads) -> WideNorm:
        spec = self._spec
        parts = zip(spec.wide_norms, (spec.query_heads, spec.kv_heads), (heads.query, heads.kv), strict=True)
        read = [self._read(f"{name}.weight", n * spec.head_size, self._elements(ours)) for name, n, ours in parts]
        weights = self._ops.vector(torch.cat(read).view(-1, spec.head_size)[:, self._rope.head_order].flatten())
        return WideNorm(weights, len(heads.query), spec.query_heads, spec.head_size, self._model.norm_eps)

    def _own_heads(self, heads: Heads) -> Tensor:
        """If several runs hold a key head, the run with its first query head counts it."""
        queries, group = self._spec.query_heads, self._spec.query_heads // self._spec.kv_heads
        counted = range(0) if heads.muted else heads.query
        places = [head - heads.query.start if head in counted else -1 for head in range(queries)]
        first_key = len(heads.query) - heads.kv.start
        places += [first_key + head if head * group in counted else -1 for head in range(self._spec.kv_heads)]
        return torch.tensor(places, dtype=torch.int32, device=self._ops.device)

    def _read(self, name: str, length: int, *ours: range) -> Tensor:
        return self._checkpoint.read(self._prefix + name, (length,), *ours)

    def _elements(self, heads: range) -> range:
        return scaled(heads, self._spec.head_size)
