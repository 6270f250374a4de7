"""What the trials need to know of a model: its sizes, and a sample of each kind of matrix that it has."""

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from phalanx.kernels.experts import Experts, Scoring
from phalanx.kernels.latent import IndexerShape, LatentShape
from phalanx.kernels.low_rank import LowRankShape
from phalanx.kernels.ops import Weight
from phalanx.kernels.quantized import Quantized
from phalanx.kernels.recurrent import StateHeads

# The reference computes only some rows, to be quick. An odd stride reaches every tile, and every place in a tile.
_STRIDE = 31
_EDGE_ROWS = 128


@dataclass(frozen=True)
class Specimen:
    """A weight as its back end packed it, and some of its rows as they were before."""

    weight: Weight
    rows: Tensor
    values: Tensor | Quantized
    bias: Tensor | None

    @classmethod
    def of(cls, weight: Weight, matrix: Tensor | Quantized, bias: Tensor | None) -> "Specimen":
        rows = torch.arange(weight.rows)
        rows = rows[(rows % _STRIDE == 0) | (rows < _EDGE_ROWS) | (rows >= weight.rows - _EDGE_ROWS)]
        matrix = matrix.take_rows(rows) if isinstance(matrix, Quantized) else matrix[rows]
        return cls(weight, rows, matrix, None if bias is None else bias[rows])

    def product(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """What `linear` of this type should give for the sampled rows, and the usual size of each row's result."""
        matrix = self.values.dense() if isinstance(self.values, Quantized) else self.values.to(dtype).float()
        bias = torch.zeros(len(matrix)) if self.bias is None else self.bias.to(dtype).float()
        return x @ matrix.T + bias, matrix.norm(dim=1) + bias.abs()


@dataclass(frozen=True)
class ExpertSpecimens:
    experts: Experts
    by_id: dict[int, Specimen]
    """Specimens of a few of the experts."""


@dataclass
class Specimens:
    """The first matrix of each shape and coding. Later layers only repeat those of the first layer."""

    matrices: dict[object, Specimen] = field(default_factory=dict)
    tables: list[Specimen] = field(default_factory=list)
    experts: dict[object, ExpertSpecimens] = field(default_factory=dict)
    counts: Counter[object] = field(default_factory=Counter)
    """How many matrices each of `matrices` stands for."""

    def add_matrix(self, weight: Weight, matrix: Tensor | Quantized, bias: Tensor | None = None) -> None:
        coding = (
            (matrix.bits, matrix.is_float, matrix.group_size, matrix.sources is None, matrix.row_scales is None)
            if isinstance(matrix, Quantized)
            else None
        )
        # A back end may lay out two matrices of one shape differently, going by their values.
        if (kind := (weight.rows, weight.columns, bias is None, coding, type(weight).__name__)) not in self.matrices:
            self.matrices[kind] = Specimen.of(weight, matrix, bias)
        self.counts[kind] += 1


@dataclass(frozen=True)
class Subject:
    """One rank's slice."""

    specimens: Specimens
    hidden_size: int
    norm_eps: float
    layer_norm: bool
    activation: tuple[str, tuple[float, ...]]
    """The op, and its settings."""
    vocab_size: int
    up_widths: frozenset[int] = frozenset()
    """The columns that the activation takes."""
    heads: frozenset[tuple[int, int, int]] = frozenset()
    """The query heads, the KV heads and the head size of each run."""
    head_norms: bool = False
    scale: float = 0
    windows: frozenset[int] = frozenset()
    score_cap: float = 0
    has_sinks: bool = False
    wide_norms: bool = False
    routers: frozenset[tuple[int, int, Scoring]] = frozenset()
    """The experts, the choices and the scoring of each."""
    biased_routers: frozenset[tuple[int, int, int, int]] = frozenset()
    """The experts, the choices, the groups and the kept groups of each."""
    gated_widths: frozenset[int] = frozenset()
    """The columns that `sigmoid_gate` takes."""
    delta_rules: frozenset[tuple[int, StateHeads]] = frozenset()
    scans: frozenset[tuple[int, StateHeads]] = frozenset()
    """For both: the convolution's width, and this rank's heads."""
    short_convolutions: frozenset[tuple[int, int]] = frozenset()
    """The width, and this rank's channels."""
    latents: frozenset[LatentShape] = frozenset()
    indexers: frozenset[IndexerShape] = frozenset()
    rotations: frozenset[tuple[int, int, int]] = frozenset()
    """The heads, the head size and the rotated size of each other use of `rotate`."""
    scales_choices: bool = False
    joins: frozenset[tuple[int, int]] = frozenset()
    """The two widths of each other use of `join_columns`."""
    low_ranks: frozenset[LowRankShape] = frozenset()
    """The weights that can take a LoRA adapter."""
    encoder_heads: int = 0
    """The heads of `encoder_attention`, or 0 for a decoder."""
    pools: bool = False
