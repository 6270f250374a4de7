"""The indexer of DeepSeek's sparse attention, which selects the positions that a token attends to.

Every rank holds it whole. A score sums over all of its heads, and a sum of the ranks' parts could change a selection
with the shard count.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.kernels.latent import IndexerShape, VectorCache
from phalanx.kernels.ops import Layout, Weight
from phalanx.shard.models.architecture import check_sizes
from phalanx.shard.models.blocks import LayerNorm
from phalanx.shard.models.context import StepContext
from phalanx.shard.models.load import WeightReader
from phalanx.shard.models.rope import rotated_order
from phalanx.shard.models.slicer import within_heads

_NORM_EPS = 1e-6


@dataclass(frozen=True)
class IndexerSpec:
    shape: IndexerShape
    pairs_neighbours: bool
    """As in `LatentSpec`. A model may pair differently here."""

    def __post_init__(self) -> None:
        heads, size, rope_size, count = self.shape
        check_sizes(index_n_heads=heads, index_head_dim=size, index_topk=count)
        if size < rope_size:
            raise ConfigError(f"The model's index_head_dim is {size}, and RoPE turns {rope_size} of its elements.")

    def load(self, reader: WeightReader, module: str, query_rank: int) -> "Indexer":
        (heads, size, rope_size, _), matrices, hidden = self.shape, reader.slicer.matrices, reader.model.hidden_size
        # A checkpoint has a head's rotated part first, and `rotate` takes it last.
        order = torch.tensor([*range(rope_size, size), *rotated_order(rope_size, self.pairs_neighbours)])
        rows = within_heads(range(heads), order)
        norm = (matrices.read_dense(f"{module}k_norm.{kind}", (size,), order) for kind in ("weight", "bias"))
        weight, bias = map(reader.share.ops.vector, norm)
        rope, slicer = reader.rope_table(reader.model.rope), reader.slicer
        queries = matrices.pack_whole(matrices.read(f"{module}wq_b", (len(rows), query_rank), rows, range(query_rank)))
        # Like a router, it is never rounded.
        head_weights = matrices.pack_whole(matrices.read_as_stored(f"{module}weights_proj", heads, hidden))
        return Indexer(
            shape=self.shape,
            queries=slicer.adaptable(queries, [(f"{module}wq_b", len(rows), rows)], query_rank),
            key=slicer.pack_rows([(f"{module}wk", size, order)], False),
            key_norm=LayerNorm(weight, bias, _NORM_EPS),
            head_weights=slicer.adaptable(head_weights, [(f"{module}weights_proj", heads, range(heads))], hidden),
            cos_sin=rope.cos_sin,
            max_model_len=rope.max_model_len,
        )


@dataclass(frozen=True)
class Indexer:
    shape: IndexerShape
    queries: Weight
    key: Weight
    key_norm: LayerNorm
    head_weights: Weight
    cos_sin: Tensor
    max_model_len: int

    def select(self, context: StepContext, x: Tensor, compressed: Tensor, cache: VectorCache, layout: Layout) -> Tensor:
        """Extends the cache, and gives each token's slots. `compressed` is the layer's compressed queries.

        The model also multiplies every score by one positive constant, which changes no selection.
        """
        ops = context.ops
        keys = self.key_norm.add_and_norm(ops, None, context.linear(x, self.key))
        queries = context.linear(compressed, self.queries)
        for heads in (keys, queries):
            ops.rotate(heads, self.shape.head_size, self.cos_sin, layout.positions)
        ops.store_vectors(keys, cache, layout.slots)
        weights = context.linear(x, self.head_weights)
        return ops.select_slots(queries, weights, cache, layout, self.shape.top_k, self.max_model_len)
