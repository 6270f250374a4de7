"""One rank's slice of a model whose code is transformers'."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.kernels.checks.subject import Specimens, Subject
from phalanx.shard.cache.spec import CacheSpec, VectorSpec
from phalanx.shard.collectives.group import Group
from phalanx.shard.models.context import StepContext
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.models.foreign import load, modules
from phalanx.shard.models.load import WeightReader
from phalanx.shard.models.mixers.attention import AttentionSpec


class ForeignDecoder(Decoder):
    """transformers may change logits after the output matrix, so `forward` returns logits, not hidden states."""

    is_replayable = False

    def _cache_specs(self) -> dict[int, CacheSpec | VectorSpec]:
        """Every layer keeps all its blocks, because transformers' code names a layer's window only when it runs."""
        return {layer: replace(spec, window=0) for layer, spec in self._specs.items() if isinstance(spec, CacheSpec)}

    @functools.cached_property
    def _holder(self) -> modules.ContextHolder:
        return modules.ContextHolder(self.ops)

    @functools.cached_property
    def _network(self) -> Any:
        specs = [spec for spec in self.model.mixers.values() if isinstance(spec, AttentionSpec)]
        all_heads = [run for (run,) in specs[0].runs_by_rank(self._share)]
        return load.build(self.model, modules.PagedAttention(self._holder, specs, all_heads, self.rope.cos_sin))

    def _load(self, reader: WeightReader) -> None:
        self._take(load.ModuleReader(self._network, reader).read())

    def _take(self, weights: Mapping[str, load.ModuleWeights]) -> None:
        self._weights = weights
        load.fill(self._network, weights, self._holder)
        self._keeps_logits = "logits_to_keep" in inspect.signature(self._network.forward).parameters

    def abridged(self) -> Decoder:
        """transformers' code decides which layers run."""
        return self

    def forward(self, token_ids: Tensor, context: StepContext, rows: Tensor | None = None) -> Tensor:
        holder, options = self._holder, {}
        if rows is not None and self._keeps_logits:
            options["logits_to_keep"] = rows.long() if len(rows) else 1
        holder.context, holder.layers = context, iter(self.model.mixers)
        try:
            with torch.no_grad():
                inputs = {"input_ids": token_ids.long()[None], "position_ids": context.positions.long()[None]}
                logits: Tensor = self._network(**inputs, use_cache=False, **options).logits[0]
            if list(holder.layers):
                raise ConfigError("The model is not supported: some of its layers have no attention.")
        finally:
            # The context would keep the epoch's group and the cache alive.
            del holder.context, holder.layers
        logits = logits.to(self.ops.activation_dtype).contiguous()
        return logits if rows is None else logits[: len(rows)] if options else logits.index_select(0, rows)

    def logits(self, hidden: Tensor, group: Group) -> Tensor:
        return hidden

    def subject(self, specimens: Specimens, vocab_size: int) -> Subject:
        subject = self._subject_without_mlps(specimens, vocab_size)
        banks = (len(each.experts.weights) for each in specimens.experts.values())
        return replace(subject, routers=frozenset((count, 1, "chosen") for count in banks))
