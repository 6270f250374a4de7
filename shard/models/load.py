"""Reads one rank's share of a model's modules."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from phalanx.kernels.checks.subject import Specimens
from phalanx.kernels.ops import Ops, Softening, Weight, WideNorm
from phalanx.shard.models import blocks
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.blocks import Attention, HeadRun, Layer, LayerNorm, NoNorm, Norm, RmsNorm
from phalanx.shard.models.load_mlp import MlpReader
from phalanx.shard.models.slicer import Part, Slicer, in_turn
from phalanx.shard.models.tying import find_tied
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.matrices import ALIGNMENT, Indices, Matrices, as_tensor
from phalanx.shard.weights.partition import Heads, balance_heads, split, split_heads
from phalanx.shard.weights.quantization.rounding import quantize
from phalanx.shard.weights.quantization.scheme import Scheme


class WeightReader:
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
        is_balanced = ops.device.type == "cpu" and not model.foreign_config
        self.all_runs = balance_heads(*counts) if is_balanced else [[run] for run in split_heads(*counts)]
        self.runs = self.all_runs[rank]
        self.vocabularies = split(model.embedding_rows, size, ALIGNMENT)
        self._model, self.checkpoint, self._ops, self._rank = model, checkpoint, ops, rank
        self._matrices = Matrices(checkpoint, scheme, ops, specimens)
        # On one shard the two exchanges are the same product, and a sum is one collective fewer.
        self.slicer = Slicer(self._matrices, model.hidden_size, rank, size, gathers and size > 1, model.transposed)
        self._pack = self._matrices.pack_whole
        self._mlps = MlpReader(model, self.slicer, ops)
        self._rounds_dense = scheme is not None and scheme.rounds_dense
        self._hidden = range(model.hidden_size)
        names = model.names
        # A model that was saved without its head, as GPT-2 was, has no prefix.
        table = f"{names.embedding}.{names.embedding_tensors[0]}"
        marks = table, f"{names.final_norm}.weight"
        bases = [base for mark in marks for base in (names.base, *names.other_bases, "") if checkpoint.has(base + mark)]
        self._base = bases[0] if bases else names.base
        self._table = self._base + table
        nested = self._base.removesuffix(names.base) + names.output
        self._output = nested if self._matrices.has(nested) else names.output
        checkpoint.unused += f"|{names.unused}" if names.unused else ""
        for index in range(model.layers, model.layers + model.guessing_layers):
            checkpoint.unused += "|^" + re.escape(f"{self._base}{names.layers}.{index}.")
        self._has_packed_output = self._matrices.is_packed(self._output)
        self._head = f"{self._output}.weight"
        if model.tied_embeddings and not self._has_packed_output:
            shape, ours = (model.embedding_rows, model.hidden_size), self.vocabularies[rank]
            self._table, self._head = find_tied(checkpoint, self._table, self._head, shape, ours, ops.dtype)
        self._shares_embedding = self._head == self._table and ops.multiplies_tables and not self._rounds_dense

    @property
    def weight_bytes(self) -> int:
        return self._matrices.packed_bytes

    def embedding(self) -> Weight:
        model = self._model
        matrix = self.checkpoint.read(
            self._table, (model.embedding_rows, model.hidden_size), self.vocabularies[self._rank]
        )
        if model.added_rows:
            name = f"{self._base}{model.names.embedding}.{model.names.embedding_tensors[1]}"
            added = self.checkpoint.read(name, (model.added_rows, model.hidden_size))
            matrix = torch.cat([matrix, added]) if self._rank == self.slicer.size - 1 else matrix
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
            return self._pack(*self.slicer.by_rows([(self._output, model.embedding_rows, ours)], has_bias=False))
        matrix = self.checkpoint.read(self._head, (model.embedding_rows, model.hidden_size), ours)
        return self._matrices.pack_whole(quantize(matrix, 8) if self._rounds_dense else matrix)

    def final_norm(self) -> Norm:
        return self._norm(self._base, self._model.names.final_norm)

    def layer(self, index: int) -> Layer:
        model, names = self._model, self._model.names
        prefix = f"{self._base}{names.layers}.{index}."
        return Layer(
            attention_norm=self._norm(prefix, names.attention_norm),
            attention=Attention(
                runs=[self._head_run(prefix, heads) for heads in self.runs],
                out=self._attention_out(prefix + names.attention_out),
                scale=model.scales[index] if model.scales else model.head_size**-0.5,
                window=model.windows[index] if model.windows else 0,
            ),
            mlp_norm=self._norm(prefix, names.mlp_norm),
            mlp=self._mlps.layer(prefix, index),
            after_norms=[self._norm(prefix, name) for name in names.after_norms],
        )

    def _head_run(self, prefix: str, heads: Heads) -> HeadRun:
        model, names, sinks = self._model, self._model.names, None
        norms, wide_norms = ([prefix + name for name in both] for both in (names.head_norms, names.wide_norms))
        if names.sinks:
            sinks = self._ops.vector(self.checkpoint.read(prefix + names.sinks, (model.query_heads,), heads.query))
        return HeadRun(
            qkv=self._pack(
                *self.slicer.by_rows(self._qkv([prefix + name for name in names.qkv], heads), model.qkv_bias)
            ),
            head_norm=RmsNorm(self._head_norms(norms, heads), model.norm_eps) if norms else None,
            softening=Softening(model.score_cap, sinks),
            wide_norm=self._wide_norm(wide_norms, heads) if wide_norms else None,
            own_heads=self._own_heads(heads) if wide_norms else None,
        )

    def _attention_out(self, name: str) -> blocks.Projection:
        model, slicer = self._model, self.slicer
        width, has_bias = model.query_heads * model.head_size, model.attention_out_bias
        if slicer.gathers:
            inputs = [sum(len(run.query) for run in runs if not run.muted) * model.head_size for runs in self.all_runs]
            weight = self._pack(*slicer.whole_rows(name, range(width), has_bias))
            return blocks.GatheredProjection(weight, inputs, list(map(len, slicer.output_shares)))
        return blocks.ReducedProjection(
            [
                self._pack(
                    *slicer.by_columns(name, width, self._elements(run.query), has_bias and not index, run.muted)
                )
                for index, run in enumerate(self.runs)
            ]
        )

    def _qkv(self, names: Sequence[str], heads: Heads) -> list[Part]:
        model, width = self._model, self._model.head_size
        query, kv = self._elements(heads.query), self._elements(heads.kv)
        rows: list[Indices] = [query, kv, kv]
        if (order := model.rope.head_order) != sorted(order):
            rows[:2] = [as_tensor(part).view(-1, width)[:, order].flatten() for part in rows[:2]]
        counts = [count * width for count in (model.query_heads, model.kv_heads, model.kv_heads)]
        if not model.interleaved_qkv:
            return in_turn(names, list(zip(counts, rows, strict=True)))
        places = torch.arange(sum(counts)).view(model.kv_heads, -1).split([n // model.kv_heads for n in counts], 1)
        ours = [stored.flatten()[as_tensor(part)] for stored, part in zip(places, rows, strict=True)]
        return [(names[0], sum(counts), torch.cat(ours))]

    def _elements(self, heads: range) -> range:
        return range(heads.start * self._model.head_size, heads.stop * self._model.head_size)

    def _dense(self, name: str, rows: int, ours: range) -> Tensor:
        return self.checkpoint.read(f"{name}.weight", (rows, len(self._hidden)), ours)

    def _norm(self, prefix: str, name: str) -> Norm:
        def read(kind: str, plus: float = 0) -> Tensor:
            return self._ops.vector(self.checkpoint.read(f"{prefix}{name}.{kind}", (len(self._hidden),)), plus)

        if not name:
            return NoNorm()
        weight, eps = read("weight", self._model.norm_offset), self._model.norm_eps
        return LayerNorm(weight, read("bias"), eps) if self._model.layer_norm else RmsNorm(weight, eps)

    def _head_norms(self, names: Sequence[str], heads: Heads) -> Tensor:
        query, key = (self.checkpoint.read(f"{name}.weight", (self._model.head_size,)) for name in names)
        weights = torch.cat([query.repeat(len(heads.query)), key.repeat(len(heads.kv))])
        return self._ops.vector(weights, self._model.norm_offset)

    def _wide_norm(self, names: Sequence[str], heads: Heads) -> WideNorm:
        model = self._model
        parts = zip(names, (model.query_heads, model.kv_heads), (heads.query, heads.kv), strict=True)
        read = [
            self.checkpoint.read(f"{name}.weight", (n * model.head_size,), self._elements(ours))
            for name, n, ours in parts
        ]
        return WideNorm(
            self._ops.vector(torch.cat(read)), len(heads.query), model.query_heads, model.head_size, model.norm_eps
        )

    def _own_heads(self, heads: Heads) -> Tensor:
        """A key head that several runs hold is counted by the one with its first query head."""
        queries, group = self._model.query_heads, self._model.query_heads // self._model.kv_heads
        counted = range(0) if heads.muted else heads.query
        places = [head - heads.query.start if head in counted else -1 for head in range(queries)]
        first_key = len(heads.query) - heads.kv.start
        places += [first_key + head if head * group in counted else -1 for head in range(self._model.kv_heads)]
        return torch.tensor(places, dtype=torch.int32, device=self._ops.device)
