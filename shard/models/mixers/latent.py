"""Multi-head latent attention, in its absorbed form. Ranks divide the heads, and each keeps every token's whole latent.

`kv_b_proj` would expand a latent into each head's key and value. Its key rows are applied to the queries instead, and
its value rows to the results. Prefill does so too, because the two forms round differently.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.kernels.checks.subject import Subject
from phalanx.kernels.latent import HeadMatrices, LatentShape
from phalanx.kernels.ops import Weight
from phalanx.kernels.quantized import Quantized
from phalanx.shard.cache.spec import VectorSpec
from phalanx.shard.models.architecture import check_sizes
from phalanx.shard.models.blocks import Projection, RmsNorm
from phalanx.shard.models.context import StepContext
from phalanx.shard.models.load import WeightReader
from phalanx.shard.models.mixers import RankShare
from phalanx.shard.models.mixers.latent_indexer import Indexer, IndexerSpec
from phalanx.shard.models.rope import rotated_order
from phalanx.shard.models.slicer import within_heads
from phalanx.shard.weights.partition import scaled, split

_NORM_EPS = 1e-6
"""The models' own code leaves both latent norms at this, whatever rms_norm_eps says."""
_SELECTED = "selected slots"


@dataclass(frozen=True)
class LatentSpec:
    heads: int
    query_rank: int
    """The width that queries are compressed to, or 0 if one matrix makes them."""
    latent_size: int
    plain_size: int
    rope_size: int
    """A query or a key has `plain_size` elements that are not rotated, and then these."""
    value_size: int
    scale: float
    pairs_neighbours: bool
    """Whether RoPE pairs neighbours. Otherwise it pairs the two halves."""
    has_bias: bool = False
    """For the two compressions and for the output."""
    indexer: IndexerSpec | None = None
    is_sparse: bool = False
    """Whether a token sees only what the latest indexer selected, be that this layer's or an earlier one's."""

    def __post_init__(self) -> None:
        check_sizes(query_heads=self.heads, kv_lora_rank=self.latent_size, v_head_dim=self.value_size)
        check_sizes(qk_nope_head_dim=self.plain_size, qk_rope_head_dim=self.rope_size)
        if self.query_rank or self.indexer:
            check_sizes(q_lora_rank=self.query_rank)
        if self.rope_size % 2:
            raise ConfigError(f"The model's qk_rope_head_dim is {self.rope_size}, and RoPE needs an even size.")

    def held(self, share: RankShare) -> range:
        """A rank with no share of the heads repeats the last one, so that every rank runs the same ops."""
        return split(self.heads, share.size)[share.rank] or range(self.heads - 1, self.heads)

    def cache_spec(self, share: RankShare) -> VectorSpec:
        keys = (self.indexer.shape.head_size,) if self.indexer else ()
        return VectorSpec((self.latent_size + self.rope_size, *keys), share.ops.cache_dtype)

    def add_trials(self, subject: Subject, share: RankShare) -> Subject:
        sizes = self.plain_size, self.rope_size, self.latent_size, self.value_size
        return replace(
            subject,
            latents=subject.latents | {LatentShape(len(self.held(share)), *sizes, self.is_sparse, self.query_rank)},
            indexers=subject.indexers | ({self.indexer.shape} if self.indexer else set()),
            scale=subject.scale or self.scale,
        )

    def load(self, reader: WeightReader, layer: int) -> "LatentAttention":
        module, held = f"{reader.prefix(layer)}self_attn.", self.held(reader.share)
        own = _LatentReader(self, reader, module, held)
        inputs = [len(heads) * self.value_size for heads in split(self.heads, reader.share.size)]
        into_latent, out_of_latent = own.expansions()
        return LatentAttention(
            spec=self,
            layer=layer,
            compress_queries=own.query_compression() if self.query_rank else None,
            queries=own.queries(),
            compress=own.compression(),
            into_latent=into_latent,
            out_of_latent=out_of_latent,
            out=reader.out_projection(f"{module}o_proj", inputs, [scaled(held, self.value_size)], self.has_bias),
            indexer=self.indexer.load(reader, f"{module}indexer.", self.query_rank) if self.indexer else None,
            cos_sin=reader.rope_table(reader.model.rope).cos_sin,
            # One vector is both the key and the value, and tools store its scale as the key's.
            cache_scale=reader.cache_scales(module)[0],
        )


@dataclass(frozen=True)
class Compression:
    """A projection of the hidden state, which every rank holds whole, and a norm of its first outputs."""

    weight: Weight
    norm: RmsNorm

    def forward(self, x: Tensor, context: StepContext) -> Tensor:
        compressed = context.linear(x, self.weight)
        context.ops.norm_heads(compressed, self.norm.weight, len(self.norm.weight), self.norm.eps)
        return compressed


@dataclass(frozen=True)
class LatentAttention:
    spec: LatentSpec
    layer: int
    compress_queries: Compression | None
    queries: Weight
    compress: Compression
    into_latent: HeadMatrices
    out_of_latent: HeadMatrices
    out: Projection
    indexer: Indexer | None
    cos_sin: Tensor
    cache_scale: float

    def forward(self, x: Tensor, context: StepContext) -> Tensor:
        ops, spec, (layout, caches) = context.ops, self.spec, context.vectors_of(self.layer)
        cache = replace(caches[0], scale=self.cache_scale)
        latents = self.compress.forward(x, context)
        ops.rotate(latents, spec.latent_size + spec.rope_size, self.cos_sin, layout.positions)
        ops.store_vectors(latents, cache, layout.slots)

        compressed = self.compress_queries.forward(x, context) if self.compress_queries else x
        if self.indexer:
            context.carried[_SELECTED] = self.indexer.select(context, x, compressed, caches[1], layout)
        queries = context.linear(compressed, self.queries)
        ops.rotate(queries, spec.plain_size + spec.rope_size, self.cos_sin, layout.positions)
        queries = ops.head_linear(queries, self.into_latent)
        selected = context.carried[_SELECTED] if spec.is_sparse else None
        attended = ops.latent_attention(queries, cache, layout, spec.latent_size, spec.scale, selected)
        return self.out.forward([ops.head_linear(attended, self.out_of_latent)], context)


class _LatentReader:
    """Reads this rank's part of one layer's latent attention."""

    def __init__(self, spec: LatentSpec, reader: WeightReader, module: str, held: range) -> None:
        self._spec, self._reader, self._module, self._held = spec, reader, module, held
        self._matrices = reader.slicer.matrices

    def query_compression(self) -> Compression:
        width = self._spec.query_rank
        return self._compression("q_a_proj", range(width), "q_a_layernorm", width)

    def compression(self) -> Compression:
        width = self._spec.latent_size
        return self._compression("kv_a_proj_with_mqa", self._head_order(width), "kv_a_layernorm", width)

    def queries(self) -> Weight:
        spec, order = self._spec, self._head_order(self._spec.plain_size)
        name, inputs = ("q_b_proj", spec.query_rank) if spec.query_rank else ("q_proj", self._reader.model.hidden_size)
        shape, rows = (spec.heads * len(order), inputs), within_heads(self._held, order)
        weight = self._matrices.pack_whole(self._matrices.read(self._module + name, shape, rows, range(inputs)))
        return self._reader.slicer.adaptable(weight, [(self._module + name, shape[0], rows)], inputs)

    def expansions(self) -> tuple[HeadMatrices, HeadMatrices]:
        """kv_b_proj's key rows, transposed, and its value rows. They are small, and are held dense."""
        spec, matrices, name = self._spec, self._matrices, f"{self._module}kv_b_proj"
        size = spec.plain_size + spec.value_size
        shape, rows = (spec.heads * size, spec.latent_size), scaled(self._held, size)
        if matrices.is_packed(name):
            matrix = matrices.read(name, shape, rows, range(spec.latent_size))
        else:
            matrix = matrices.read_dense(f"{name}.weight", shape, rows)
        dense = matrix.dense() if isinstance(matrix, Quantized) else matrix
        keys, values = dense.unflatten(0, (-1, size)).tensor_split([spec.plain_size], 1)
        return matrices.pack_heads(keys.mT), matrices.pack_heads(values)

    def _compression(self, name: str, rows: range | Tensor, norm: str, normed: int) -> Compression:
        reader = self._reader
        packed = reader.slicer.pack_rows([(self._module + name, len(rows), rows)], self._spec.has_bias)
        weight = reader.share.ops.vector(reader.checkpoint.read(f"{self._module}{norm}.weight", (normed,)))
        return Compression(packed, RmsNorm(weight, _NORM_EPS))

    def _head_order(self, plain: int) -> Tensor:
        turned = rotated_order(self._spec.rope_size, self._spec.pairs_neighbours)
        return torch.tensor([*range(plain), *(plain + element for element in turned)])
