"""One rank's slice of a decoder-only transformer."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from phalanx.kernels.checks.subject import Specimens, Subject
from phalanx.kernels.ops import BLOCK_SIZE, KVCache, Layout, Ops
from phalanx.shard.collectives.group import Group
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.layers import Layer, Norm, Reader
from phalanx.shard.models.rope_table import RopeTable
from phalanx.shard.quantization.scheme import Scheme
from phalanx.shard.weights import Checkpoint


class Decoder:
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
    ) -> None:
        self.model = model
        self.ops = ops
        self.rope = RopeTable(model.rope, max_model_len, max_step_tokens or max_model_len, ops.device)

        reader = Reader(model, checkpoint, scheme, ops, rank, size, specimens)
        self._runs = reader.runs
        self._kv_heads = [len(heads.kv) for heads in reader.runs]
        self._first_token = reader.vocabularies[rank].start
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
        ops, model = self.ops, self.model
        activate = ops.silu_gate if model.gated else ops.gelu
        residual = group.all_reduce(ops.embed(token_ids, self._embedding, self._first_token))
        x = ops.embed(layout.positions, self._positions, 0) if self._positions else None
        in_turn = iter(caches)
        for layer in self._layers:
            x = self._add_norm(x, residual, layer.attention_norm)
            x = group.all_reduce(self._attend(x, layer, layout, in_turn))
            # No cache depends on the last MLP.
            if rows is not None and layer is self._layers[-1]:
                if not len(rows):
                    return x[:0]
                x, residual = ops.take_rows(x, rows), ops.take_rows(residual, rows)
            up = ops.linear(self._add_norm(x, residual, layer.mlp_norm), layer.up)
            x = group.all_reduce(ops.linear(activate(up), layer.down))
        return self._add_norm(x, residual, self._final_norm)

    def logits(self, hidden: Tensor, group: Group) -> Tensor:
        """[R, hidden size] -> [R, embedding rows] on rank 0."""
        return group.gather(self.ops.linear(hidden, self._output), self._vocabularies) if len(hidden) else hidden

    @property
    def block_bytes(self) -> int:
        """The size of one KV block on this rank, over all layers."""
        values = 2 * self.model.layers * sum(self._kv_heads) * BLOCK_SIZE * self.model.head_size
        return values * self.ops.dtype.itemsize

    def new_caches(self, num_blocks: int) -> list[KVCache]:
        """One for each run of heads in each layer."""
        return [self.ops.new_cache(num_blocks, n, self.model.head_size) for _ in self._layers for n in self._kv_heads]

    def subject(self, specimens: Specimens, vocab_size: int) -> Subject:
        """What the self-check should try, given the specimens that loading collected."""
        model = self.model
        return Subject(
            specimens=specimens,
            hidden_size=model.hidden_size,
            norm_eps=model.norm_eps,
            layer_norm=model.layer_norm,
            gated=model.gated,
            up_widths=frozenset(layer.up.rows for layer in self._layers),
            heads=frozenset((len(heads.query), len(heads.kv)) for heads in self._runs),
            head_size=model.head_size,
            head_norms=bool(model.names.head_norms),
            scale=self._layers[0].scale,
            windows=frozenset(layer.window for layer in self._layers),
            vocab_size=vocab_size,
        )

    def _attend(self, x: Tensor, layer: Layer, layout: Layout, caches: Iterator[KVCache]) -> Tensor:
        """This rank's term of the attention's output."""
        ops, model, terms = self.ops, self.model, []
        for run in layer.attention:
            qkv, cache = ops.linear(x, run.qkv), next(caches)
            if run.head_norms is not None:
                ops.norm_heads(qkv, run.head_norms, model.head_size, model.norm_eps)
            ops.rope_store(qkv, self.rope.cos_sin, cache, layout)
            terms.append(ops.linear(ops.attention(qkv, cache, layout, layer.scale, layer.window), run.out))
        for term in terms[1:]:
            # For its sum alone: no other op adds, and a capture cannot record torch's.
            ops.add_norm(term, terms[0], layer.attention_norm.weight, model.norm_eps)
        return terms[0]

    def _add_norm(self, x: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        if norm.bias is None:
            return self.ops.add_norm(x, residual, norm.weight, self.model.norm_eps)
        return self.ops.add_layer_norm(x, residual, norm.weight, norm.bias, self.model.norm_eps)
