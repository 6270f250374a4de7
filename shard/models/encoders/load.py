"""An encoder's weights, and how they are read. They are plain data, so that a manifest can describe them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.kernels.ops import Weight
from phalanx.shard.models.architecture import MlpShape
from phalanx.shard.models.blocks import LayerNorm
from phalanx.shard.models.load import WeightReader
from phalanx.shard.weights.matrices import fuse


@dataclass(frozen=True)
class EncoderLayer:
    qkv: Weight
    out: Weight
    attention_norm: LayerNorm
    up: Weight
    down: Weight
    mlp_norm: LayerNorm


@dataclass(frozen=True)
class EncoderWeights:
    """The three tables are plain rows of activations. Nothing multiplies them, and a packed row is slow to read."""

    words: Tensor
    positions: Tensor
    """Row 0 is for a sequence's first token."""
    token_types: Tensor
    """Two rows."""
    norm: LayerNorm
    layers: Sequence[EncoderLayer]


class EncoderReader:
    def __init__(self, reader: WeightReader) -> None:
        self._reader, self._matrices = reader, reader.slicer.matrices
        self._model, self._ops, self._checkpoint = reader.model, reader.share.ops, reader.checkpoint

    def read(self) -> EncoderWeights:
        model, base = self._model, self._reader.base
        assert model.encoder
        types = self._table("embeddings.token_type_embeddings", model.encoder.token_types)
        return EncoderWeights(
            words=self._keep(self._table(model.names.embedding, model.embedding_rows)),
            positions=self._keep(
                self._table(model.names.positions, model.learned_positions)[model.encoder.first_position :]
            ),
            # A model with one type gives it to both texts of a pair.
            token_types=self._keep(torch.cat([types, types])[:2]),
            norm=self._norm(f"{base}embeddings"),
            layers=[self._layer(index) for index in range(len(model.layers))],
        )

    def _layer(self, index: int) -> EncoderLayer:
        prefix, width, mlp = self._reader.prefix(index), self._model.hidden_size, self._model.layers[index].mlp
        assert isinstance(mlp, MlpShape)
        return EncoderLayer(
            qkv=self._linear([f"{prefix}attention.self.{part}" for part in ("query", "key", "value")], width, width),
            out=self._linear([f"{prefix}attention.output.dense"], width, width),
            attention_norm=self._norm(f"{prefix}attention.output"),
            up=self._linear([f"{prefix}intermediate.dense"], mlp.width, width),
            down=self._linear([f"{prefix}output.dense"], width, mlp.width),
            mlp_norm=self._norm(f"{prefix}output"),
        )

    def _linear(self, names: Sequence[str], rows: int, columns: int) -> Weight:
        matrices = [self._matrices.read(name, (rows, columns), range(rows), range(columns)) for name in names]
        biases = [self._checkpoint.read(f"{name}.bias", (rows,)) for name in names]
        return self._matrices.pack_whole(fuse(matrices), torch.cat(biases))

    def _table(self, name: str, rows: int) -> Tensor:
        shape = rows, self._model.hidden_size
        return self._matrices.read_table(f"{self._reader.base}{name}.weight", shape, range(rows))

    def _keep(self, table: Tensor) -> Tensor:
        kept = self._ops.keep(self._ops.vector(table))
        self._matrices.packed_bytes += kept.nbytes
        return kept

    def _norm(self, module: str) -> LayerNorm:
        # The first BERT checkpoints kept TensorFlow's names.
        parts = ("gamma", "beta") if self._checkpoint.has(f"{module}.LayerNorm.gamma") else ("weight", "bias")
        weight, bias = (
            self._ops.vector(self._checkpoint.read(f"{module}.LayerNorm.{part}", (self._model.hidden_size,)))
            for part in parts
        )
        return LayerNorm(weight, bias, self._model.norm_eps)
