"""What the ops of latent attention and of its sparse indexer take.

Latent attention keeps one vector for each token, which every head reads: a *latent* of C numbers, then a rotated key of
P. Queries are carried into the latent's space, and results out of it, so that the cache is never expanded. Prompts and
decodes both take that form, because the expanded form rounds differently.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class VectorCache:
    """One layer's latents, or its indexer's keys. The layout is the same on every back end.

    Slots past a sequence's context hold anything, NaN included, and must not affect a result.
    """

    vectors: Tensor  # contiguous [slots, width], of `Ops.cache_dtype`
    scale: float = 1
    """As in `KVCache`."""


@dataclass(frozen=True)
class HeadMatrices:
    """A dense [rows, columns] matrix for each head. The layout of `data` belongs to the back end that packed it."""

    data: Tensor
    heads: int
    rows: int
    columns: int


class LatentShape(NamedTuple):
    """One rank's part of a layer's latent attention."""

    heads: int
    plain_size: int
    """The part of a query that is not rotated."""
    rope_size: int
    latent_size: int
    value_size: int
    is_sparse: bool
    query_rank: int = 0
    """The width that queries are compressed to and normalised at, if they are."""


class IndexerShape(NamedTuple):
    """An indexer, which every rank holds whole."""

    heads: int
    head_size: int
    rope_size: int
    top_k: int
    """The positions that it selects for a token."""
