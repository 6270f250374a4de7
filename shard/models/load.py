"""Reads one rank's share of a model's modules."""

from collections.abc import Sequence

import torch
from torch import Tensor

from phalanx.kernels.checks.subject import Specimens
from phalanx.kernels.ops import Ops, Weight
from phalanx.shard.models import blocks
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.blocks import Attention, HeadRun, Layer, LayerNorm, Mlp, Norm, RmsNorm
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.matrices import ALIGNMENT, Indices, Matrices, as_tensor
from phalanx.shard.weights.partition import Heads, balance_heads, split, split_heads
from phalanx.shard.weights.quantization.rounding import quantize
from phalanx.shard.weights.quantization.scheme import Scheme

Part = tuple[str, int, Indices]
"""A module, its outputs, and those that we want."""


class Reader:
    def __init__(
        self,
        model: Architecture,
        checkpoint: Checkpoint,
        scheme: Scheme | None,
        ops: Ops,
        rank: int,
        size: int,
        specimens: Specimens | None = None,
        gathers: bool = False,
    ) -> None:
        counts = model.query_heads, model.kv_heads, size
        # Each further run is five more kernels a layer, and only on a CPU are they next to free to start.
        self._all_runs = balance_heads(*counts) if ops.device.type == "cpu" else [[run] for run in split_heads(*counts)]
        self.runs = self._all_runs[rank]
        # On one shard the two are the same product, and a sum is one collective fewer.
        self._gathers = gathers and size > 1
        self.vocabularies = split(model.embedding_rows, size, ALIGNMENT)
        self._model, self._checkpoint, self._ops, self._rank, self._size = model, checkpoint, ops, rank, size
        self._matrices = Matrices(checkpoint, scheme, ops, specimens)
        self._rounds_dense = scheme is not None and scheme.rounds_dense
        self._hidden = range(model.hidden_size)
        # A model that was saved without its head, as GPT-2 was, has no prefix.
        base, first = model.names.base, f"{model.names.embedding}.weight"
        self._base = "" if checkpoint.has(first) and not checkpoint.has(base + first) else base
        self._has_packed_output = checkpoint.has(f"{model.names.output}.qweight")
        is_quantized = self._has_packed_output or self._rounds_dense
        self._shares_embedding = model.tied_embeddings and ops.multiplies_tables and not is_quantized

    @property
    def weight_bytes(self) -> int:
        return self._matrices.packed_bytes

    def embedding(self) -> Weight:
        model = self._model
        matrix = self._dense(self._base + model.names.embedding, model.embedding_rows, self.vocabularies[self._rank])
        return self._matrices.pack_table(matrix, is_multiplied=self._shares_embedding)

    def positions(self) -> Weight | None:
        """Every rank holds them all."""
        rows, name = self._model.learned_positions, self._base + self._model.names.positions
        return self._matrices.pack_table(self._dense(name, rows, range(rows))) if rows else None

    def output(self) -> Weight | None:
        """None if the embedding serves."""
        model, ours = self._model, self.vocabularies[self._rank]
        if self._shares_embedding:
            return None
        if self._has_packed_output:
            return self._by_rows([(model.names.output, model.embedding_rows, ours)], has_bias=False)
        name = self._base + model.names.embedding if model.tied_embeddings else model.names.output
        matrix = self._dense(name, model.embedding_rows, ours)
        return self._matrices.pack_whole(quantize(matrix, 8) if self._rounds_dense else matrix)

    def final_norm(self) -> Norm:
        return self._norm(self._base + self._model.names.final_norm)

    def layer(self, index: int) -> Layer:
        model, names = self._model, self._model.names
        prefix = f"{self._base}{names.layers}.{index}."
        return Layer(
            attention_norm=self._norm(prefix + names.attention_norm),
            attention=Attention(
                runs=[self._head_run(prefix, heads) for heads in self.runs],
                out=self._attention_out(prefix + names.attention_out),
                scale=model.scales[index] if model.scales else model.head_size**-0.5,
                window=model.windows[index] if model.windows else 0,
            ),
            mlp_norm=self._norm(prefix + names.mlp_norm),
            mlp=self._mlp(prefix),
        )

    def _mlp(self, prefix: str) -> Mlp:
        model, names, matrices = self._model, self._model.names, self._matrices
        name, width = prefix + names.down, model.mlp_size
        order = matrices.order_inputs(name, width)
        shares = split(width, self._size, ALIGNMENT if self._gathers else matrices.input_unit(name, width))
        neurons = order[shares[self._rank].start : shares[self._rank].stop]
        up = _in_turn([prefix + name for name in names.up], [(width, neurons)] * (2 if model.gated else 1))
        return Mlp(
            up=self._by_rows(up, model.mlp_bias),
            activate=self._ops.silu_gate if model.gated else self._ops.gelu,
            down=self._gathered(name, order, list(map(len, shares)), model.mlp_bias)
            if self._gathers
            else blocks.ReducedProjection([self._by_columns(name, width, neurons, model.mlp_bias)]),
        )

    def _head_run(self, prefix: str, heads: Heads) -> HeadRun:
        model, names = self._model, self._model.names
        norms = [prefix + name for name in names.head_norms]
        return HeadRun(
            qkv=self._by_rows(self._qkv([prefix + name for name in names.qkv], heads), model.qkv_bias),
            head_norm=RmsNorm(self._head_norms(norms, heads), model.norm_eps) if norms else None,
        )

    def _attention_out(self, name: str) -> blocks.Projection:
        model = self._model
        width, has_bias = model.query_heads * model.head_size, model.attention_out_bias
        if self._gathers:
            heads = [sum(len(run.query) for run in runs if not run.muted) for runs in self._all_runs]
            return self._gathered(name, range(width), [count * model.head_size for count in heads], has_bias)
        return blocks.ReducedProjection(
            [
                self._by_columns(name, width, self._elements(run.query), has_bias and not index, run.muted)
                for index, run in enumerate(self.runs)
            ]
        )

    def _gathered(self, name: str, columns: Indices, inputs: Sequence[int], has_bias: bool) -> blocks.Projection:
        """`columns` are all of them, in the order in which the ranks give their inputs."""
        rows, matrices = len(self._hidden), self._matrices
        shares = split(rows, self._size, ALIGNMENT)
        matrix = matrices.read(name, (rows, len(columns)), shares[self._rank], columns, self._model.transposed)
        bias = matrices.read_dense(f"{name}.bias", (rows,), shares[self._rank]) if has_bias else None
        return blocks.GatheredProjection(matrices.pack([matrix], bias), inputs, list(map(len, shares)))

    def _qkv(self, names: Sequence[str], heads: Heads) -> list[Part]:
        model, width = self._model, self._model.head_size
        query, kv = self._elements(heads.query), self._elements(heads.kv)
        rows: list[Indices] = [query, kv, kv]
        if (order := model.rope.head_order) != sorted(order):
            rows[:2] = [as_tensor(part).view(-1, width)[:, order].flatten() for part in rows[:2]]
        counts = [count * width for count in (model.query_heads, model.kv_heads, model.kv_heads)]
        if not model.interleaved_qkv:
            return _in_turn(names, list(zip(counts, rows, strict=True)))
        places = torch.arange(sum(counts)).view(model.kv_heads, -1).split([n // model.kv_heads for n in counts], 1)
        ours = [stored.flatten()[as_tensor(part)] for stored, part in zip(places, rows, strict=True)]
        return [(names[0], sum(counts), torch.cat(ours))]

    def _elements(self, heads: range) -> range:
        return range(heads.start * self._model.head_size, heads.stop * self._model.head_size)

    def _by_rows(self, parts: Sequence[Part], has_bias: bool) -> Weight:
        """Fuses our rows of several projections of the hidden state."""
        matrices, hidden = self._matrices, self._hidden
        read = [matrices.read(name, (n, len(hidden)), ours, hidden, self._model.transposed) for name, n, ours in parts]
        biases = [matrices.read_dense(f"{name}.bias", (n,), ours) for name, n, ours in parts if has_bias]
        return matrices.pack(read, torch.cat(biases) if has_bias else None)

    def _by_columns(self, name: str, columns: int, ours: Indices, has_bias: bool, muted: bool = False) -> Weight:
        """Our term of a projection that the ranks sum. Only rank 0 adds the bias."""
        rows = len(self._hidden)
        matrix = self._matrices.read(name, (rows, columns), self._hidden, ours, self._model.transposed)
        bias = self._checkpoint.read(f"{name}.bias", (rows,)) if has_bias and self._rank == 0 else None
        return self._matrices.pack([matrix], bias, muted)

    def _dense(self, name: str, rows: int, ours: range) -> Tensor:
        return self._checkpoint.read(f"{name}.weight", (rows, len(self._hidden)), ours)

    def _norm(self, name: str) -> Norm:
        def read(kind: str) -> Tensor:
            return self._ops.vector(self._checkpoint.read(f"{name}.{kind}", (len(self._hidden),)))

        eps = self._model.norm_eps
        return LayerNorm(read("weight"), read("bias"), eps) if self._model.layer_norm else RmsNorm(read("weight"), eps)

    def _head_norms(self, names: Sequence[str], heads: Heads) -> Tensor:
        query, key = (self._checkpoint.read(f"{name}.weight", (self._model.head_size,)) for name in names)
        return self._ops.vector(torch.cat([query.repeat(len(heads.query)), key.repeat(len(heads.kv))]))


def _in_turn(names: Sequence[str], sections: Sequence[tuple[int, Indices]]) -> list[Part]:
    """Finds sections (their rows, and ours) in a module each, or else one after another in a single module."""
    if len(names) > 1:
        return [(name, *section) for name, section in zip(names, sections, strict=True)]
    parts: list[Part] = []
    total, start = sum(rows for rows, _ in sections), 0
    for rows, ours in sections:
        moved = range(start + ours.start, start + ours.stop) if isinstance(ours, range) else start + ours
        parts.append((names[0], total, moved))
        start += rows
    return parts
