"""One rank's slice of a decoder-only transformer."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from phalanx.kernels.checks.subject import Specimens, Subject
from phalanx.kernels.ops import Ops, Weight
from phalanx.shard.cache.spec import CachePlan, CacheSpec, VectorSpec
from phalanx.shard.cache.state_spec import StateSpec
from phalanx.shard.collectives.group import Group
from phalanx.shard.held.manifest import Manifest
from phalanx.shard.models.adapters.targets import AdapterTarget
from phalanx.shard.models.architecture import Architecture, PredictionHeadSpec
from phalanx.shard.models.blocks import KEPT_ROWS, LayerInputs, Mlp, Norm, Sublayer
from phalanx.shard.models.context import StepContext
from phalanx.shard.models.load import WeightReader
from phalanx.shard.models.mixers import RankShare
from phalanx.shard.models.mixture import BiasedRouter, Mixture, RoutedExperts, Router
from phalanx.shard.models.prediction_head import PredictionHead, PredictionHeadWeights, read_head
from phalanx.shard.models.rope import Rope
from phalanx.shard.models.rope_table import RopeTable
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.quantization.scheme import Scheme


@dataclass(frozen=True)
class DecoderWeights:
    embedding: Weight
    positions: Weight | None
    output: Weight | None
    """None if the embedding serves as the output matrix too."""
    layer_inputs: LayerInputs | None
    layers: Sequence[Sequence[Sublayer]]
    final_norm: Norm
    vocabularies: Sequence[range]
    """Each rank's token ids."""
    head: PredictionHeadWeights | str
    """The prediction head, or else the reason why there is none."""


class Decoder:
    is_replayable = True
    """Whether a step calls nothing but ops and collectives."""

    def __init__(
        self,
        model: Architecture,
        checkpoint: Checkpoint | Manifest,
        ops: Ops,
        rank: int,
        size: int,
        max_model_len: int,
        scheme: Scheme | None = None,
        max_step_tokens: int = 0,
        specimens: Specimens | None = None,
        gathers: bool = False,
        with_head: bool = False,
        with_adapters: bool = False,
    ) -> None:
        """`gathers` chooses `GatheredProjection`, which gives the same bits at any shard count.

        `with_head` also loads the prediction head. If that fails, the model still loads, and `head_problem` says why.
        `with_adapters` fills `targets`.
        """
        self._with_head = with_head
        self._head: PredictionHeadWeights | str = "A model that runs through transformers' code has no prediction head."
        self.targets: Sequence[AdapterTarget] = ()
        """The weights that can take a LoRA adapter."""
        self.model = model
        self.ops = ops
        self._share = RankShare(ops, rank, size, self._balances_heads())
        self._specs = {layer: mixer.cache_spec(self._share) for layer, mixer in model.mixers.items()}
        self.state_specs = {layer: spec for layer, spec in self._specs.items() if isinstance(spec, StateSpec)}
        self.cache_plan = CachePlan.of(self._cache_specs(), max_model_len)
        step_tokens = max_step_tokens or max_model_len
        if isinstance(checkpoint, Manifest):
            self.rope = RopeTable(model.rope, max_model_len, step_tokens, ops.device, checkpoint.get("rope"))
            self._take(checkpoint.get("decoder", **self.unheld_parts))
            self.weight_bytes: int = checkpoint.get("weight_bytes")
            self.targets = checkpoint.get("targets") or ()
            return

        @functools.cache
        def rope_table(rope: Rope) -> RopeTable:
            table = RopeTable(rope, max_model_len, step_tokens, ops.device)
            table.cos_sin = ops.keep(table.cos_sin) if table.is_constant else table.cos_sin
            return table

        self.rope = rope_table(model.rope)
        reader = WeightReader(model, checkpoint, scheme, self._share, rope_table, specimens, gathers, with_adapters)
        self._load(reader)
        self.targets = reader.slicer.targets or ()
        self.weight_bytes = reader.slicer.matrices.packed_bytes

    @property
    def head(self) -> PredictionHead | None:
        """Made anew for each caller. It refers to this decoder, and a cycle would delay freeing the weights."""
        if not (
            isinstance(self._head, PredictionHeadWeights) and isinstance(spec := self.model.head, PredictionHeadSpec)
        ):
            return None
        mixer = spec.layers[0].mixer
        kept = mixer.cache_spec(self._share) if mixer else None
        assert isinstance(kept, CacheSpec | VectorSpec)
        plan = CachePlan.of({len(self.model.layers): kept}, self.rope.max_model_len)
        return PredictionHead(self._head, plan, self.rope, self.embed, self.logits)

    @property
    def head_problem(self) -> str:
        """Why `head` is None, in whole sentences."""
        return self._head if isinstance(self._head, str) else ""

    @property
    def held_parts(self) -> dict[str, object]:
        """What a manifest must have to stand in for the checkpoint."""
        rope = self.rope.cos_sin if self.rope.is_constant else None
        return {"decoder": self._weights, "rope": rope, "weight_bytes": self.weight_bytes, "targets": self.targets}

    @property
    def unheld_parts(self) -> dict[str, object]:
        """What layers refer to and steps write to, so that each worker needs its own."""
        return {} if self.rope.is_constant else {"cos_sin": self.rope.cos_sin}

    def _balances_heads(self) -> bool:
        # Each further run of heads costs five more kernels a layer, and only a CPU starts a kernel almost for free.
        return self.ops.device.type == "cpu" and not self.model.foreign_config

    def _cache_specs(self) -> dict[int, CacheSpec | VectorSpec]:
        return {layer: spec for layer, spec in self._specs.items() if isinstance(spec, CacheSpec | VectorSpec)}

    def _load(self, reader: WeightReader) -> None:
        model = self.model
        weights = DecoderWeights(
            embedding=reader.embedding(),
            positions=reader.positions(),
            output=reader.output(),
            layer_inputs=model.extension.load_inputs(reader) if model.extension else None,
            layers=[reader.layer(index) for index in range(len(model.layers))],
            final_norm=reader.final_norm(),
            vocabularies=reader.vocabularies,
            head=read_head(reader.without_adapters()) if self._with_head else "The prediction head was not asked for.",
        )
        self._take(weights)

    def _take(self, weights: Any) -> None:
        """Each kind of decoder has its own type of weights."""
        assert isinstance(weights, DecoderWeights)
        self._weights: object = weights
        self._head = weights.head
        # transformers rounds this factor to the model's type.
        self._embedding_scale = float(torch.tensor(self.model.embedding_scale, dtype=self.ops.dtype))
        self._first_token = weights.vocabularies[self._share.rank].start
        self._vocabularies = [len(vocabulary) for vocabulary in weights.vocabularies]
        self._embedding, self._positions = weights.embedding, weights.positions
        self._output = weights.output or weights.embedding
        self._layer_inputs, self._layers, self._final_norm = weights.layer_inputs, weights.layers, weights.final_norm
        self._last_mixer = self._layers[max(self.model.mixers)][0]

    def abridged(self) -> "Decoder":
        """The first layers alone, up to where every kind of layer has run. Its results are meaningless."""
        kinds = [(type(each.mixer), getattr(each.mixer, "window", 0), type(each.mlp)) for each in self.model.layers]
        count, short = max(map(kinds.index, kinds)) + 1, copy.copy(self)
        short._layers = self._layers[:count]
        short._last_mixer = self._layers[max(layer for layer in self.model.mixers if layer < count)][0]
        return short

    def forward(self, token_ids: Tensor, context: StepContext, rows: Tensor | None = None) -> Tensor:
        """Extends the cache by token_ids [T], and returns the last hidden states of `rows`, or of all tokens."""
        return self.forward_from(self.embed(token_ids), context, rows, token_ids)

    def embed(self, token_ids: Tensor) -> Tensor:
        """This rank's term of the embedding. For each token all terms but one are zero, so their sum is exact."""
        return self.ops.embed(token_ids, self._embedding, self._first_token)

    def forward_from(
        self, embedded: Tensor, context: StepContext, rows: Tensor | None, token_ids: Tensor | None = None
    ) -> Tensor:
        """`embedded` is [T, hidden size], or has that width again for each of `Architecture.deepstack_layers`.

        The further parts hold zeros for text. Torch splits them off, so a step that has them cannot be replayed.
        Only a model whose layers have inputs of their own needs `token_ids`.
        """
        ops, residual, features = self.ops, context.group.all_reduce(embedded), []
        if residual.shape[1] > self.model.hidden_size:
            residual, *features = (part.contiguous() for part in residual.split(self.model.hidden_size, 1))
        if self._embedding_scale != 1:
            ops.scale(residual, self._embedding_scale)
        if self._layer_inputs:
            assert token_ids is not None
            self._layer_inputs(token_ids, residual, context)
        x = ops.embed(context.positions, self._positions, 0) if self._positions else None
        for layer in self._layers:
            for sublayer in layer:
                x = sublayer.forward(x, residual, context)
                # No cache depends on what follows the last mixer, so only the wanted rows go on.
                if rows is not None and sublayer is self._last_mixer:
                    if not len(rows):
                        return x[:0]
                    x, residual, *features = (ops.take_rows(part, rows) for part in (x, residual, *features))
                    context.carried[KEPT_ROWS] = rows
                    context.keep_adapters_of(rows)
            if features:
                ops.add(features.pop(0), residual)
        return self._final_norm.add_and_norm(ops, x, residual)

    def logits(self, hidden: Tensor, group: Group) -> Tensor:
        """[R, hidden size] -> [R, embedding rows] on rank 0."""
        if not len(hidden):
            return hidden
        logits, model = self.ops.linear(hidden, self._output), self.model
        if model.logit_scale != 1 or model.logit_cap:
            self.ops.scale(logits, model.logit_scale, model.logit_cap)
        return group.gather(logits, self._vocabularies)

    def subject(self, specimens: Specimens, vocab_size: int) -> Subject:
        """What the self-check should try, given the specimens that loading collected."""
        of_head = self._head.sublayers if isinstance(self._head, PredictionHeadWeights) else ()
        parts: list[object] = [sublayer.body for layer in (*self._layers, of_head) for sublayer in layer]
        parts += [part for body in parts if isinstance(body, Mixture) for part in (body.routed, body.shared)]
        routed = [part for part in parts if isinstance(part, RoutedExperts)]
        ups = [part.up for part in parts if isinstance(part, Mlp)] + [part.bank.up.weights[0] for part in routed]
        plain = [part.router for part in routed if isinstance(part.router, Router)]
        biased = [part.router for part in routed if isinstance(part.router, BiasedRouter)]
        subject = replace(
            self._subject_without_mlps(specimens, vocab_size),
            up_widths=frozenset(up.rows for up in ups),
            routers=frozenset((router.weight.rows, router.choices, router.scoring) for router in plain),
            biased_routers=frozenset(
                (len(router.matrix), router.choices, router.scoring.groups, router.scoring.kept_groups)
                for router in biased
            ),
        )
        if of_head:
            subject = replace(subject, joins=subject.joins | {(self.model.hidden_size, self.model.hidden_size)})
        return self.model.extension.add_trials(subject) if self.model.extension else subject

    def _subject_without_mlps(self, specimens: Specimens, vocab_size: int) -> Subject:
        model = self.model
        subject = Subject(specimens, model.hidden_size, model.norm_eps, model.layer_norm, model.activation, vocab_size)
        subject = replace(subject, low_ranks=frozenset(each.shape for each in self.targets if any(each.shape.parts)))
        for mixer in model.mixers.values():
            subject = mixer.add_trials(subject, self._share)
        return subject
