"""An encoder, whole on every rank. It takes each sequence in one step, and keeps nothing between steps."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.kernels.checks.subject import Specimens, Subject
from phalanx.kernels.ops import Ops
from phalanx.shard.cache.spec import CachePlan
from phalanx.shard.held.manifest import Manifest
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.blocks import Activation
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.models.encoders.load import EncoderReader, EncoderWeights
from phalanx.shard.models.load import WeightReader
from phalanx.shard.weights.checkpoint import Checkpoint

_MOST_CAPTURES = 128
"""Lone queries have few lengths, so most of them find a capture."""


class Encoder(Decoder):
    """It is loaded, held, sized and checked as a decoder is. Steps call `encode` in place of `forward`."""

    is_replayable = False

    def __init__(
        self,
        model: Architecture,
        checkpoint: Checkpoint | Manifest,
        ops: Ops,
        rank: int,
        size: int,
        max_model_len: int,
        *arguments: Any,
        **options: Any,
    ) -> None:
        """Every rank loads what a lone rank would, so no bit depends on `rank` or `size`."""
        assert model.encoder
        if max_model_len > (most := model.learned_positions - model.encoder.first_position):
            raise ConfigError(f"The encoder has positions for {most:,} tokens; lower --max-model-len to that.")
        self._heads = model.encoder.heads
        super().__init__(model, checkpoint, ops, 0, 1, max_model_len, *arguments, **options)
        self.cache_plan = CachePlan((), (), (), ())

    def _load(self, reader: WeightReader) -> None:
        self._take(EncoderReader(reader).read())

    def _take(self, weights: EncoderWeights) -> None:
        self._weights = self._parts = weights
        self._captures: dict[tuple[int, ...], tuple[Callable[[], Tensor], list[Tensor]]] = {}
        """Each with the tensors that it reads. They keep the weights alive, so `Ops.replay` must not hold them."""

    def abridged(self) -> Decoder:
        """An encoder is small, so a trial can run all of it."""
        return self

    def encode(
        self,
        token_ids: Tensor,
        positions: Tensor,
        token_types: Tensor,
        query_starts: Tensor,
        longest: int,
        rows: Tensor | None = None,
    ) -> Tensor:
        """The last hidden states of `rows`, or of all tokens. Every tensor is int32, and its values are not checked.

        The first three are [T]. Positions count from 0 in each sequence, and a token's type is 0 or 1. Sequence s owns
        the rows query_starts[s]:query_starts[s + 1], and none has more than `longest`.

        The result is valid until the ops next capture or replay.
        """
        inputs = [token_ids, positions, token_types, query_starts, *([] if rows is None else [rows])]
        shape = longest, *map(len, inputs)
        # A capture pays even if it runs once, because it reuses the memory of its activations. On a CPU, the page
        # faults of fresh memory would take a quarter of a large step's time.
        if not (known := self._captures.pop(shape, None)):
            own = [each.clone() for each in inputs] if token_ids.is_cpu else inputs
            if not (replay := self.ops.capture(partial(self._encode, longest, *own))):
                return self._encode(longest, *inputs)
            known = replay, own
        # Popped and put back, so that the first shape is the least recently used.
        replay, own = self._captures[shape] = known
        if len(self._captures) > _MOST_CAPTURES:
            del self._captures[next(iter(self._captures))]
        for kept, given in zip(own, inputs, strict=True):
            kept.copy_(given)
        return replay()

    def _encode(
        self,
        longest: int,
        token_ids: Tensor,
        positions: Tensor,
        token_types: Tensor,
        query_starts: Tensor,
        rows: Tensor | None = None,
    ) -> Tensor:
        ops, weights, activate = self.ops, self._parts, Activation(*self.model.activation)
        x = ops.take_rows(weights.words, token_ids)
        ops.add(ops.take_rows(weights.token_types, token_types), x)
        x = weights.norm.add_and_norm(ops, ops.take_rows(weights.positions, positions), x)
        for layer in weights.layers:
            attended = ops.encoder_attention(ops.linear(x, layer.qkv), query_starts, self._heads, longest)
            # No token reads another after the last attention, so only the wanted rows go on.
            if rows is not None and layer is weights.layers[-1]:
                x, attended = ops.take_rows(x, rows), ops.take_rows(attended, rows)
            x = layer.attention_norm.add_and_norm(ops, ops.linear(attended, layer.out), x)
            x = layer.mlp_norm.add_and_norm(ops, ops.linear(activate(ops, ops.linear(x, layer.up)), layer.down), x)
        return x

    def subject(self, specimens: Specimens, vocab_size: int) -> Subject:
        return replace(
            self._subject_without_mlps(specimens, vocab_size),
            up_widths=frozenset(layer.up.rows for layer in self._parts.layers),
            encoder_heads=self._heads,
            pools=True,
        )
