"""One rank's slice of a decoder-only transformer."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from phalanx.kernels.checks.subject import Specimens, Subject
from phalanx.kernels.ops import KVCache, KVLayers, Layout, Ops
from phalanx.protos import BLOCK_SIZE
from phalanx.shard.collectives.group import Group
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.blocks import Layer
from phalanx.shard.models.load import WeightReader
from phalanx.shard.models.mixture import Mixture
from phalanx.shard.models.rope_table import RopeTable
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.quantization.scheme import Scheme


class Decoder:
    is_replayable = True
    """Whether a step calls nothing but ops and collectives."""

    def __init__(
        self,
        model: Architecture,
        checkpoint: Checkpoint,
        ops: Ops,
        rank: int,
        size: int,
        max_model_len: int,
        scheme: Scheme | None = None,
        max_step_tokens: int = 0,
        specimens: Specimens | None = None,
        gathers: bool = False,
    ) -> None:
        """`gathers` chooses `GatheredProjection`, which gives the same bits at any size."""
        self.model = model
        self.ops = ops
        self.rope = RopeTable(model.rope, max_model_len, max_step_tokens or max_model_len, ops.device)
        self._window_rope = (
            RopeTable(model.window_rope, max_model_len, 0, ops.device) if model.window_rope else self.rope
        )

        reader = WeightReader(model, checkpoint, scheme, ops, rank, size, specimens, gathers)
        self._runs = reader.runs
        self._kv_heads = [len(heads.kv) for heads in reader.runs]
        self._load(reader)
        self.weight_bytes = reader.weight_bytes

    def _load(self, reader: WeightReader) -> None:
        model = self.model
        # transformers rounds it to the model's type.
        self._embedding_scale = float(torch.tensor(model.embedding_scale, dtype=self.ops.dtype))
        self._first_token = reader.vocabularies[reader.slicer.rank].start
        self._vocabularies = [len(vocabulary) for vocabulary in reader.vocabularies]
        self._embedding = reader.embedding()
        self._positions = reader.positions()
        self._output = reader.output() or self._embedding
        self._layers = [reader.layer(index) for index in range(model.layers)]
        self._final_norm = reader.final_norm()

    def forward(
        self, token_ids: Tensor, layout: Layout, caches: Sequence[KVCache], group: Group, rows: Tensor | None = None
    ) -> Tensor:
        """Extends the caches by token_ids [T], and returns the last hidden states of `rows`, or of all."""
        return self.forward_from(self.embed(token_ids), layout, caches, group, rows)

    def embed(self, token_ids: Tensor) -> Tensor:
        """This rank's term of the embedding. For each token all terms but one are zero, so their sum is exact."""
        return self.ops.embed(token_ids, self._embedding, self._first_token)

    def forward_from(
        self, embedded: Tensor, layout: Layout, caches: Sequence[KVCache], group: Group, rows: Tensor | None
    ) -> Tensor:
        ops, runs = self.ops, len(self._runs)
        residual = group.all_reduce(embedded)
        if self._embedding_scale != 1:
            ops.scale(residual, self._embedding_scale)
        x = ops.embed(layout.positions, self._positions, 0) if self._positions else None
        for index, layer in enumerate(self._layers):
            x, own = layer.attention_norm.add_and_norm(ops, x, residual), caches[index * runs : (index + 1) * runs]
            rope = self._window_rope if layer.attention.window else self.rope
            x = self._end_block(layer, 0, layer.attention.forward(ops, x, layout, rope.cos_sin, own, group))
            # No cache depends on the last MLP.
            if rows is not None and layer is self._layers[-1]:
                if not len(rows):
                    return x[:0]
                x, residual = ops.take_rows(x, rows), ops.take_rows(residual, rows)
            x = self._end_block(layer, 1, layer.mlp.forward(ops, layer.mlp_norm.add_and_norm(ops, x, residual), group))
        return self._final_norm.add_and_norm(ops, x, residual)

    def logits(self, hidden: Tensor, group: Group) -> Tensor:
        """[R, hidden size] -> [R, embedding rows] on rank 0."""
        if not len(hidden):
            return hidden
        logits, model = self.ops.linear(hidden, self._output), self.model
        if model.logit_scale != 1 or model.logit_cap:
            self.ops.scale(logits, model.logit_scale, model.logit_cap)
        return group.gather(logits, self._vocabularies)

    def _end_block(self, layer: Layer, block: int, x: Tensor) -> Tensor:
        if layer.after_norms:
            x = layer.after_norms[block].add_and_norm(self.ops, None, x)
        if self.model.block_scale != 1:
            self.ops.scale(x, self.model.block_scale)
        return x

    @property
    def block_bytes(self) -> int:
        """The size of one KV block on this rank, over all layers."""
        values = 2 * self.model.layers * sum(self._kv_heads) * BLOCK_SIZE * self.model.head_size
        return values * self.ops.dtype.itemsize

    @property
    def kv_heads(self) -> range:
        """Those of the model that this rank holds."""
        return range(self._runs[0].kv.start, self._runs[-1].kv.stop)

    def by_run(self, caches: Sequence[KVCache]) -> list[KVLayers]:
        return [KVLayers(caches[run :: len(self._runs)]) for run in range(len(self._runs))]

    def new_caches(self, num_blocks: int) -> list[KVCache]:
        """One for each run of heads in each layer."""
        return [
            self.ops.new_cache(num_blocks, n, self.model.head_size)
            for _ in range(self.model.layers)
            for n in self._kv_heads
        ]

    def subject(self, specimens: Specimens, vocab_size: int) -> Subject:
        """What the self-check should try, given the specimens that loading collected."""
        mlps = [layer.mlp for layer in self._layers]
        banks = [pair for mlp in mlps if isinstance(mlp, Mixture) for pair in mlp.banks]
        ups = [mlp.up for mlp in mlps if not isinstance(mlp, Mixture)] + [bank.up.weights[0] for _, bank in banks]
        return replace(
            self._plain_subject(specimens, vocab_size),
            up_widths=frozenset(up.rows for up in ups),
            routers=frozenset((router.weight.rows, router.choices, router.scoring) for router, _ in banks),
        )

    def _plain_subject(self, specimens: Specimens, vocab_size: int) -> Subject:
        """Without the MLPs."""
        model = self.model
        return Subject(
            specimens=specimens,
            hidden_size=model.hidden_size,
            norm_eps=model.norm_eps,
            layer_norm=model.layer_norm,
            activation=model.activation,
            up_widths=frozenset(),
            heads=frozenset((len(heads.query), len(heads.kv)) for heads in self._runs),
            head_size=model.head_size,
            head_norms=bool(model.names.head_norms),
            scale=model.scales[0] if model.scales else model.head_size**-0.5,
            windows=frozenset(model.windows or [0]),
            vocab_size=vocab_size,
            score_cap=model.score_cap,
            has_sinks=bool(model.names.sinks),
            wide_norms=bool(model.names.wide_norms),
        )
