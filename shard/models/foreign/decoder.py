"""One rank's slice of a model whose code is transformers'."""

import inspect
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.kernels.checks.subject import Specimens, Subject
from phalanx.kernels.ops import KVCache, Layout
from phalanx.shard.collectives.group import Group
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.models.foreign import load, modules
from phalanx.shard.models.load import WeightReader


class ForeignDecoder(Decoder):
    """transformers may change logits after the output matrix, so what stands for hidden states here is the logits."""

    is_replayable = False

    def _load(self, reader: WeightReader) -> None:
        self._current = modules.Current(self.ops)
        all_heads = [run for (run,) in reader.all_runs]
        self._network = load.build(
            self.model, modules.PagedAttention(self._current, self.model, all_heads, self.rope.cos_sin)
        )
        load.Filler(self._network, self.model, reader.checkpoint, reader.slicer, self._current).fill()
        self._keeps_logits = "logits_to_keep" in inspect.signature(self._network.forward).parameters

    def forward(
        self, token_ids: Tensor, layout: Layout, caches: Sequence[KVCache], group: Group, rows: Tensor | None = None
    ) -> Tensor:
        current, options = self._current, {}
        if rows is not None and self._keeps_logits:
            options["logits_to_keep"] = rows.long() if len(rows) else 1
        current.group, current.layout, current.caches = group, layout, list(caches)
        try:
            with torch.no_grad():
                inputs = {"input_ids": token_ids.long()[None], "position_ids": layout.positions.long()[None]}
                logits: Tensor = self._network(**inputs, use_cache=False, **options).logits[0]
            if current.caches:
                raise ConfigError("The model is not supported: some of its layers have no attention.")
        finally:
            current.group, current.layout, current.caches = Group(), None, []
        logits = logits.to(self.ops.activation_dtype).contiguous()
        return logits if rows is None else logits[: len(rows)] if options else logits.index_select(0, rows)

    def logits(self, hidden: Tensor, group: Group) -> Tensor:
        return hidden

    def subject(self, specimens: Specimens, vocab_size: int) -> Subject:
        subject = self._plain_subject(specimens, vocab_size)
        banks = (len(each.experts.weights) for each in specimens.experts.values())
        return replace(subject, routers=frozenset((count, 1, "chosen") for count in banks))
