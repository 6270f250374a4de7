"""What the trials need to know of a model: its sizes, and a sample of each kind of matrix that it has."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from phalanx.kernels.experts import Experts, Scoring
from phalanx.kernels.ops import Weight
from phalanx.kernels.quantized import Quantized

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
        if isinstance(matrix, Quantized):
            matrix = replace(matrix, codes=matrix.codes[rows], zeros=matrix.zeros[rows], scales=matrix.scales[rows])
        else:
            matrix = matrix[rows]
        return cls(weight, rows, matrix, None if bias is None else bias[rows])

    def dense(self, dtype: torch.dtype) -> Tensor:
        """The rows in float32, as a back end of this type holds them."""
        return self.values.dense() if isinstance(self.values, Quantized) else self.values.to(dtype).float()


@dataclass(frozen=True)
class ExpertSpecimens:
    experts: Experts
    by_id: dict[int, Specimen]
    """Of a few."""


@dataclass
class Specimens:
    """The first of each kind. Later layers repeat the kinds of the first."""

    matrices: dict[object, Specimen] = field(default_factory=dict)
    tables: list[Specimen] = field(default_factory=list)
    experts: dict[object, ExpertSpecimens] = field(default_factory=dict)

    def add_matrix(self, weight: Weight, matrix: Tensor | Quantized, bias: Tensor | None = None) -> None:
        coding = (
            (matrix.bits, matrix.is_float, matrix.group_size, matrix.sources is None)
            if isinstance(matrix, Quantized)
            else None
        )
        if (kind := (weight.rows, weight.columns, bias is None, coding)) not in self.matrices:
            self.matrices[kind] = Specimen.of(weight, matrix, bias)

    def add_table(self, weight: Weight, matrix: Tensor) -> None:
        self.tables.append(Specimen.of(weight, matrix, None))


@dataclass(frozen=True)
class Subject:
    """One rank's slice."""

    specimens: Specimens
    hidden_size: int
    norm_eps: float
    layer_norm: bool
    activation: tuple[str, tuple[float, ...]]
    """The op, and its settings."""
    up_widths: frozenset[int]
    """The columns that the activation takes."""
    heads: frozenset[tuple[int, int]]
    """The query heads and the KV heads of each run."""
    head_size: int
    head_norms: bool
    scale: float
    windows: frozenset[int]
    vocab_size: int
    score_cap: float = 0
    has_sinks: bool = False
    wide_norms: bool = False
    routers: frozenset[tuple[int, int, Scoring]] = frozenset()
    """The experts, the choices and the scoring of each."""
