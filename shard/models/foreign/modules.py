"""What takes the place of transformers' matrices and attention. Between them, every rank has whole activations."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.errors import ConfigError
from phalanx.kernels.experts import sort_choices
from phalanx.kernels.ops import KVCache, Layout, Ops, Softening, Weight
from phalanx.shard.collectives.group import Group
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.mixture import Bank
from phalanx.shard.weights.partition import Heads


@dataclass
class Current:
    """The step in progress. transformers' layers would not pass it down to every module."""

    ops: Ops
    group: Group = field(default_factory=Group)
    layout: Layout | None = None
    caches: list[KVCache] = field(default_factory=list)
    """Those that no layer has used yet."""


class Replacement(nn.Module):
    def __init__(self, current: Current) -> None:
        super().__init__()
        self.current = current
        # Some layers look at a neighbour's weight for its type or its device.
        self.weight = torch.empty(0, dtype=current.ops.activation_dtype, device=current.ops.device)

    def rows(self, x: Tensor) -> Tensor:
        return x.reshape(-1, x.shape[-1]).to(self.current.ops.activation_dtype).contiguous()


class Linear(Replacement):
    """Split by its outputs, of which each rank has `widths`. With none, every rank holds it whole."""

    def __init__(self, current: Current, packed: Weight, widths: Sequence[int]) -> None:
        super().__init__(current)
        self._packed, self._widths = packed, widths

    def forward(self, x: Tensor) -> Tensor:
        out = self.current.ops.linear(self.rows(x), self._packed)
        out = self.current.group.all_gather([out], self._widths) if self._widths else out
        return out.view(*x.shape[:-1], out.shape[1])


class Embedding(Replacement):
    def __init__(self, current: Current, table: Weight, first_id: int) -> None:
        super().__init__(current)
        self._table, self._first_id = table, first_id

    def forward(self, token_ids: Tensor) -> Tensor:
        rows = self.current.ops.embed(token_ids.flatten().int(), self._table, self._first_id)
        return self.current.group.all_reduce(rows).view(*token_ids.shape, -1)


class ForeignExperts(Replacement):
    def __init__(self, current: Current, bank: Bank) -> None:
        super().__init__(current)
        self._bank = bank

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        bank, group = self._bank, self.current.group
        routing = sort_choices(chosen.int().contiguous(), weights.float().contiguous(), len(bank.up.weights))
        return bank.join(bank.term(self.current.ops, self.rows(x), routing, group), group).view(x.shape)


@dataclass(frozen=True)
class PagedAttention:
    """Has the signature of transformers' attention functions. Queries and keys come rotated, as [1, heads, T, D]."""

    current: Current
    model: Architecture
    all_heads: Sequence[Heads]
    no_rotation: Tensor

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        current, model, ops, size = self.current, self.model, self.current.ops, self.model.head_size
        found = [(part.shape[1], part.shape[3]) for part in (query, key, value)]
        if found != [(model.query_heads, size), (model.kv_heads, size), (model.kv_heads, size)] or not current.caches:
            raise ConfigError("The model is not supported: its layers' attention is not as its config.json describes.")
        assert current.layout
        layer, cache, heads = (
            model.layers - len(current.caches),
            current.caches.pop(0),
            self.all_heads[current.group.rank],
        )
        own = zip((query, key, value), (heads.query, heads.kv, heads.kv), strict=True)
        qkv = torch.cat([part[0, span.start : span.stop].transpose(0, 1) for part, span in own], 1)
        qkv = qkv.flatten(1).to(ops.activation_dtype).contiguous()
        ops.rope_store(qkv, self.no_rotation, cache, current.layout)
        sinks = None if (given := options.get("s_aux")) is None else given[heads.query.start : heads.query.stop].clone()
        window = min(options.get("sliding_window", model.windows[layer]) or 0, 2**30)
        scale, softening = options.get("scaling") or size**-0.5, Softening(options.get("softcap") or 0, sinks)
        out = ops.attention(qkv, cache, current.layout, float(scale), window, softening)
        widths = [0 if each.muted else len(each.query) * size for each in self.all_heads]
        whole = current.group.all_gather([out[:, : widths[current.group.rank]]], widths)
        return whole.view(1, len(qkv), model.query_heads, size)
