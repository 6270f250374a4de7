"""One rank's slice of a decoder-only transformer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.kernels.ops import BLOCK_SIZE, KVCache, Layout, Ops, Weight
from phalanx.shard.collectives.group import Group
from phalanx.shard.matrices import Indices, Matrices
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.plan import split, split_heads
from phalanx.shard.quantization.scheme import Scheme
from phalanx.shard.weights import Checkpoint

_ALIGNMENT = 16


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Weight
    attention_out: Weight
    mlp_norm: Tensor
    gate_up: Weight
    down: Weight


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
    ) -> None:
        self.model = model
        self.ops = ops
        self._rank = rank
        self._heads = split_heads(model.query_heads, model.kv_heads, size)[rank]
        self._size = size
        self._matrices = Matrices(checkpoint, scheme, ops)
        self._vocabularies = split(model.embedding_rows, size, _ALIGNMENT)
        self._cos_sin = model.rope.table(max_model_len).to(ops.device)

        shape, vocabulary = (model.embedding_rows, model.hidden_size), self._vocabularies[rank]
        self._embedding = self._output = ops.pack(checkpoint.read("model.embed_tokens.weight", shape, vocabulary))
        if scheme and checkpoint.has("lm_head.qweight"):
            self._output = self._matrices.pack([self._matrices.read("lm_head", shape, vocabulary, range(shape[1]))])
        elif not model.tied_embeddings:
            self._output = ops.pack(checkpoint.read("lm_head.weight", shape, vocabulary))
        self._layers = [self._load_layer(checkpoint, f"model.layers.{index}") for index in range(model.layers)]
        self._final_norm = self._load_norm(checkpoint, "model.norm")

    def forward(self, token_ids: Tensor, layout: Layout, caches: Sequence[KVCache], group: Group) -> Tensor:
        """Extends the caches by token_ids [T], and returns the last hidden states [T, hidden size]."""
        ops, eps, scale = self.ops, self.model.norm_eps, self.model.head_size**-0.5
        residual = group.all_reduce(ops.embed(token_ids, self._embedding, self._vocabularies[self._rank].start))
        x = None
        for layer, cache in zip(self._layers, caches, strict=True):
            qkv = ops.linear(ops.add_norm(x, residual, layer.attention_norm, eps), layer.qkv)
            ops.rope_store(qkv, self._cos_sin, cache, layout)
            x = group.all_reduce(ops.linear(ops.attention(qkv, cache, layout, scale), layer.attention_out))
            gate_up = ops.linear(ops.add_norm(x, residual, layer.mlp_norm, eps), layer.gate_up)
            x = group.all_reduce(ops.linear(ops.silu_gate(gate_up), layer.down))
        return ops.add_norm(x, residual, self._final_norm, eps)

    def logits(self, hidden: Tensor, rows: Tensor, group: Group) -> Tensor:
        """On rank 0, the logits [R, embedding rows] of some rows of the hidden states."""
        logits = self.ops.linear(self.ops.take_rows(hidden, rows), self._output)
        return group.gather(logits, [len(vocabulary) for vocabulary in self._vocabularies])

    @property
    def block_bytes(self) -> int:
        """The size of one KV block on this rank, over all layers."""
        values = 2 * self.model.layers * len(self._heads.kv) * BLOCK_SIZE * self.model.head_size
        return values * self.ops.dtype.itemsize

    def new_caches(self, num_blocks: int) -> list[KVCache]:
        return [self.ops.new_cache(num_blocks, len(self._heads.kv), self.model.head_size) for _ in self._layers]

    def _load_layer(self, checkpoint: Checkpoint, prefix: str) -> Layer:
        model, width = self.model, self.model.head_size
        query = model.query_heads * width, range(self._heads.query.start * width, self._heads.query.stop * width)
        kv = model.kv_heads * width, range(self._heads.kv.start * width, self._heads.kv.stop * width)
        matrices, hidden = self._matrices, range(model.hidden_size)
        mlp = model.mlp_size, matrices.split_inputs(f"{prefix}.mlp.down_proj", model.mlp_size, self._size)[self._rank]

        def by_rows(parts: dict[str, tuple[int, Indices]], has_bias: bool) -> Weight:
            """Fuses our rows of several projections of the hidden state."""
            named = [(f"{prefix}.{name}", n, ours) for name, (n, ours) in parts.items()]
            biases = [matrices.read_dense(f"{name}.bias", (n,), ours) for name, n, ours in named if has_bias]
            read = [matrices.read(name, (n, len(hidden)), ours, hidden) for name, n, ours in named]
            return matrices.pack(read, torch.cat(biases) if has_bias else None)

        def by_columns(name: str, columns: int, ours: Indices, has_bias: bool, muted: bool = False) -> Weight:
            """Our term of a projection that the ranks sum. Only rank 0 adds the bias."""
            matrix = matrices.read(f"{prefix}.{name}", (len(hidden), columns), hidden, ours)
            bias = checkpoint.read(f"{prefix}.{name}.bias", (len(hidden),)) if has_bias and self._rank == 0 else None
            return matrices.pack([matrix], bias, muted)

        return Layer(
            attention_norm=self._load_norm(checkpoint, f"{prefix}.input_layernorm"),
            qkv=by_rows(
                {"self_attn.q_proj": query, "self_attn.k_proj": kv, "self_attn.v_proj": kv}, model.attention_bias
            ),
            attention_out=by_columns("self_attn.o_proj", *query, model.attention_bias, self._heads.muted),
            mlp_norm=self._load_norm(checkpoint, f"{prefix}.post_attention_layernorm"),
            gate_up=by_rows({"mlp.gate_proj": mlp, "mlp.up_proj": mlp}, model.mlp_bias),
            down=by_columns("mlp.down_proj", *mlp, model.mlp_bias),
        )

    def _load_norm(self, checkpoint: Checkpoint, name: str) -> Tensor:
        return self.ops.vector(checkpoint.read(f"{name}.weight", (self.model.hidden_size,)))
