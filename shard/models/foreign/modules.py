"""Our replacements for transformers' matrices and attention. Between these modules, ranks hold whole activations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.errors import ConfigError
from phalanx.kernels.experts import sort_choices
from phalanx.kernels.ops import Ops, Softening, Weight
from phalanx.shard.models.context import StepContext
from phalanx.shard.models.mixers.attention import AttentionSpec
from phalanx.shard.models.mixture import Bank
from phalanx.shard.weights.partition import Heads


class ContextHolder:
    """Lends a step's context to our modules, because transformers' layers would not pass it down to them."""

    context: StepContext
    layers: Iterator[int]
    """The layers whose attention has not run yet. Like `context`, this is set only during a step."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops


class Replacement(nn.Module):
    def __init__(self, holder: ContextHolder) -> None:
        super().__init__()
        self.holder = holder
        # Some layers look at a neighbour's weight for its type or its device.
        self.weight = torch.empty(0, dtype=holder.ops.activation_dtype, device=holder.ops.device)

    def rows(self, x: Tensor) -> Tensor:
        return x.reshape(-1, x.shape[-1]).to(self.holder.ops.activation_dtype).contiguous()


class Linear(Replacement):
    """A matrix that is split by its outputs, into `widths`. With no widths, every rank holds the whole matrix."""

    def __init__(self, holder: ContextHolder, packed: Weight, widths: Sequence[int]) -> None:
        super().__init__(holder)
        self._packed, self._widths = packed, widths

    def forward(self, x: Tensor) -> Tensor:
        out = self.holder.context.linear(self.rows(x), self._packed)
        out = self.holder.context.group.all_gather([out], self._widths) if self._widths else out
        return out.view(*x.shape[:-1], out.shape[1])


class Embedding(Replacement):
    def __init__(self, holder: ContextHolder, table: Weight, first_id: int) -> None:
        super().__init__(holder)
        self._table, self._first_id = table, first_id

    def forward(self, token_ids: Tensor) -> Tensor:
        rows = self.holder.ops.embed(token_ids.flatten().int(), self._table, self._first_id)
        return self.holder.context.group.all_reduce(rows).view(*token_ids.shape, -1)


class ForeignExperts(Replacement):
    def __init__(self, holder: ContextHolder, bank: Bank) -> None:
        super().__init__(holder)
        self._bank = bank

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        bank, group = self._bank, self.holder.context.group
        routing = sort_choices(chosen.int().contiguous(), weights.float().contiguous(), len(bank.up.weights))
        return bank.join(bank.term(self.holder.ops, self.rows(x), routing, group), group).view(x.shape)


@dataclass(frozen=True)
class PagedAttention:
    """Has the signature of transformers' attention functions. Queries and keys come rotated, as [1, heads, T, D]."""

    holder: ContextHolder
    specs: Sequence[AttentionSpec]
    """One for each layer. They differ only in their windows."""
    all_heads: Sequence[Heads]
    no_rotation: Tensor

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, cache_scales: tuple[float, float], **options: Any
    ) -> Tensor:
        context, layer, spec = self.holder.context, next(self.holder.layers, None), self.specs[0]
        ops, group, size = context.ops, context.group, spec.head_size
        found = [(part.shape[1], part.shape[3]) for part in (query, key, value)]
        if found != [(spec.query_heads, size), (spec.kv_heads, size), (spec.kv_heads, size)] or layer is None:
            raise ConfigError("The model is not supported: its layers' attention is not as its config.json describes.")
        (layout, (cache,)), heads = context.cache_of(layer), self.all_heads[group.rank]
        cache = replace(cache, key_scale=cache_scales[0], value_scale=cache_scales[1])
        own = zip((query, key, value), (heads.query, heads.kv, heads.kv), strict=True)
        qkv = torch.cat([part[0, span.start : span.stop].transpose(0, 1) for part, span in own], 1)
        qkv = qkv.flatten(1).to(ops.activation_dtype).contiguous()
        ops.rope_store(qkv, self.no_rotation, cache, layout)
        sinks = None if (given := options.get("s_aux")) is None else given[heads.query.start : heads.query.stop].clone()
        window = min(options.get("sliding_window", self.specs[layer].window) or 0, 2**30)
        scale, softening = options.get("scaling") or size**-0.5, Softening(options.get("softcap") or 0, sinks)
        out = ops.attention(qkv, cache, layout, float(scale), window, softening)
        widths = [0 if each.muted else len(each.query) * size for each in self.all_heads]
        whole = group.all_gather([out[:, : widths[group.rank]]], widths)
        return whole.view(1, len(qkv), spec.query_heads, size)
