"""Reads one rank's share of a model's modules."""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.kernels.checks.subject import Specimens
from phalanx.kernels.ops import Weight
from phalanx.shard.models.architecture import Architecture, LayerSpec, PredictionHeadSpec
from phalanx.shard.models.blocks import (
    GatheredProjection,
    LayerNorm,
    NoNorm,
    Norm,
    Projection,
    ReducedProjection,
    RmsNorm,
    Sublayer,
)
from phalanx.shard.models.load_mlp import MlpReader
from phalanx.shard.models.mixers import RankShare
from phalanx.shard.models.rope import Rope
from phalanx.shard.models.rope_table import RopeTable
from phalanx.shard.models.slicer import Slicer
from phalanx.shard.models.tying import find_tied
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.matrices import ALIGNMENT, Matrices
from phalanx.shard.weights.partition import split
from phalanx.shard.weights.quantization.rounding import quantize
from phalanx.shard.weights.quantization.scheme import Scheme

_CACHE_SCALES = ("{0}_proj.{0}_scale", "{0}_scale", "attn.{0}_scale", "qkv_proj.{0}_scale", "kv_scale", "attn.kv_scale")
"""The names that tools give the scale of an attention module's cached keys (k) or values (v)."""


class WeightReader:
    def __init__(
        self,
        model: Architecture,
        checkpoint: Checkpoint,
        scheme: Scheme | None,
        share: RankShare,
        rope_table: Callable[[Rope], RopeTable],
        specimens: Specimens | None,
        gathers: bool,
        with_adapters: bool = False,
    ) -> None:
        ops, rank, size = share.ops, share.rank, share.size
        self.share, self.rope_table = share, rope_table
        self.vocabularies = split(model.embedding_rows, size, ALIGNMENT)
        self.model, self.checkpoint, self._ops, self._rank = model, checkpoint, ops, rank
        self._matrices = Matrices(checkpoint, scheme, ops, specimens)
        # On one shard the two exchanges are the same product, and a sum is one collective fewer.
        cut = model.hidden_size, rank, size, gathers and size > 1, model.transposed
        self.slicer = Slicer(self._matrices, *cut, [] if with_adapters else None)
        self.mlps = MlpReader(model, self.slicer)
        self._rounds_dense = scheme is not None and scheme.rounds_dense
        names = model.names
        # A model that was saved without its head, as GPT-2 was, has no prefix.
        table = f"{names.embedding}.{names.embedding_tensors[0]}"
        marks = table, f"{names.final_norm}.weight"
        bases = [base for mark in marks for base in (names.base, *names.other_bases, "") if checkpoint.has(base + mark)]
        self.base = bases[0] if bases else names.base
        found = (
            name for name in names.other_layers if checkpoint.has(f"{self.base}{name}.0.{names.mixer_norm}.weight")
        )
        self._layers = next(found, names.layers)
        self._table = self.base + table
        nested = self.base.removesuffix(names.base) + names.output
        self._output = nested if self._matrices.has(nested) else names.output
        checkpoint.unused += f"|{names.unused}" if names.unused else ""
        for index in range(len(model.layers), len(model.layers) + model.draft_layers):
            checkpoint.unused += "|^" + re.escape(f"{self.base}{self._layers}.{index}.")
        self._has_packed_output = self._matrices.is_packed(self._output)
        self._head = f"{self._output}.weight"
        if model.tied_embeddings and not self._has_packed_output:
            shape, ours = (model.embedding_rows, model.hidden_size), self.vocabularies[rank]
            self._table, self._head = find_tied(checkpoint, self._table, self._head, shape, ours, ops.dtype)
        self._shares_embedding = self._head == self._table and ops.multiplies_tables and not self._rounds_dense

    def without_adapters(self) -> "WeightReader":
        """For a drafter, which guesses with the base model's weights alone."""
        reader = copy.copy(self)
        reader.slicer = replace(self.slicer, targets=None)
        reader.mlps = replace(self.mlps, slicer=reader.slicer)
        return reader

    def embedding(self) -> Weight:
        model = self.model
        matrix = self._matrices.read_table(
            self._table, (model.embedding_rows, model.hidden_size), self.vocabularies[self._rank]
        )
        if model.added_rows:
            name = f"{self.base}{model.names.embedding}.{model.names.embedding_tensors[1]}"
            added = self.checkpoint.read(name, (model.added_rows, model.hidden_size))
            matrix = torch.cat([matrix, added]) if self._rank == self.slicer.size - 1 else matrix
        return self._matrices.pack_table(matrix, is_multiplied=self._shares_embedding)

    def positions(self) -> Weight | None:
        """The position embedding, which every rank holds whole."""
        model, rows = self.model, self.model.learned_positions
        if not rows:
            return None
        name = f"{self.base}{model.names.positions}.weight"
        return self._matrices.pack_table(self.checkpoint.read(name, (rows, model.hidden_size), range(rows)))

    def output(self) -> Weight | None:
        """The output matrix, or None if the embedding's table serves as that too."""
        model, ours = self.model, self.vocabularies[self._rank]
        if self._shares_embedding:
            return None
        if self._has_packed_output:
            return self._matrices.pack_whole(*self.slicer.by_rows([(self._output, model.embedding_rows, ours)], False))
        matrix = self._matrices.read_table(self._head, (model.embedding_rows, model.hidden_size), ours)
        return self._matrices.pack_whole(quantize(matrix, 8) if self._rounds_dense else matrix)

    def final_norm(self) -> Norm:
        return self.norm(self.base, self.model.names.final_norm)

    def prefix(self, layer: int) -> str:
        head, count = self.model.head, len(self.model.layers)
        if layer >= count and isinstance(head, PredictionHeadSpec) and head.stored_layers:
            return f"{head.stored_layers}.{layer - count}."
        return f"{self.base}{self._layers}.{layer}."

    def layer(self, index: int) -> list[Sublayer]:
        return self.sublayers(index, self.model.layers[index])

    def sublayers(self, index: int, spec: LayerSpec) -> list[Sublayer]:
        """The mixer and then the MLP of a layer of the model or of its head, or the one that the layer has."""
        names, prefix = self.model.names, self.prefix(index)
        scale, sublayers = self.model.residual_scale, []
        if spec.mixer:
            norm, mixer = self.norm(prefix, names.mixer_norm), spec.mixer.load(self, index)
            sublayers.append(Sublayer(norm, mixer, self.norm(prefix, names.after_norms[0]), scale))
        if spec.mlp:
            norm, mlp = self.norm(prefix, names.mlp_norm), self.mlps.read(prefix, spec.mlp)
            sublayers.append(Sublayer(norm, mlp, self.norm(prefix, names.after_norms[1]), scale))
        return self.model.extension.extend(self, index, sublayers) if self.model.extension else sublayers

    def out_projection(self, name: str, inputs: Sequence[int], held: Sequence[range], has_bias: bool) -> Projection:
        """A mixer's last matrix. `inputs` says how many of its inputs each rank gives, in their order.

        This rank computes the runs of inputs in `held`. If it gives none, they repeat another rank's and add nothing.
        """
        slicer, width = self.slicer, sum(inputs)
        if slicer.gathers:
            weight = slicer.pack_whole_rows(name, range(width), has_bias)
            return GatheredProjection(weight, inputs, list(map(len, slicer.output_shares)))
        muted = not inputs[self._rank]
        terms = [slicer.pack_columns(name, width, run, has_bias and not index, muted) for index, run in enumerate(held)]
        return ReducedProjection(terms)

    def cache_scales(self, attention: str) -> tuple[float, float]:
        """The scales of the keys and the values in an FP8 cache. `attention` is the module's whole name."""
        if self._ops.cache_dtype != torch.float8_e4m3fn:
            return 1.0, 1.0
        module = attention.removesuffix(".")
        return self._cache_scale(module, "k"), self._cache_scale(module, "v")

    def _cache_scale(self, module: str, letter: str) -> float:
        for name in (f"{module}.{pattern.format(letter)}" for pattern in _CACHE_SCALES):
            if self.checkpoint.has(name):
                scales = self.checkpoint.read(name, tuple(self.checkpoint.layout(name).shape)).float().flatten()
                if not (len(scales) and (scales.isfinite() & (scales > 0)).all()):
                    raise ConfigError(
                        f"{name} holds {scales.tolist()}, and a cache's scale must be a finite, positive number. "
                        "Leave out --kv-cache-dtype fp8 to run without the scales."
                    )
                # If each head has its own scale, the largest saturates no head's values.
                return float(scales.max())
        return 1.0

    def norm(self, prefix: str, name: str) -> Norm:
        def read(kind: str, plus: float = 0) -> Tensor:
            return self._ops.vector(self.checkpoint.read(f"{prefix}{name}.{kind}", (self.model.hidden_size,)), plus)

        if not name:
            return NoNorm()
        weight, eps = read("weight", self.model.norm_offset), self.model.norm_eps
        return LayerNorm(weight, read("bias"), eps) if self.model.layer_norm else RmsNorm(weight, eps)
