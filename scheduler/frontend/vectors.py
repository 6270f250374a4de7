"""What is done to a pooled vector for one call. Each result depends on its own vectors alone."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from phalanx.errors import NotFiniteError

Vector = NDArray[np.float32]

_SHORTEST = 1e-12
"""As in torch's normalize, a vector of zeros stays one."""


def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x)) if x >= 0 else (small := math.exp(x)) / (1 + small)


_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "identity": float,
    "tanh": math.tanh,
    "sigmoid": _sigmoid,
    "relu": lambda x: max(x, 0.0),
    "gelu": lambda x: x * math.erfc(-x / math.sqrt(2)) / 2,
    "silu": lambda x: x * _sigmoid(x),
}


def embedding(values: bytes, dimensions: int | None, normalize: bool) -> Vector:
    vector = _read(values)[:dimensions]
    return _unit(vector).astype(np.float32) if normalize else vector


def score(values: bytes, activation: str) -> float:
    """Scores are rounded to float32, so that every API gives the same number."""
    return float(np.float32(_ACTIVATIONS[activation](float(_read(values)[0]))))


def cosine(first: bytes, second: bytes, dimensions: int | None) -> float:
    return float(np.float32((_unit(_read(first)[:dimensions]) * _unit(_read(second)[:dimensions])).sum()))


def _read(values: bytes) -> Vector:
    if not np.isfinite(vector := np.frombuffer(values, np.float32)).all():
        raise NotFiniteError("The model's output for an input is NaN or infinite.")
    return vector


def _unit(vector: Vector) -> NDArray[np.float64]:
    # Not a dot product, whose order of summation BLAS chooses by the processor.
    wide = vector.astype(np.float64)
    return wide / max(math.sqrt((wide * wide).sum()), _SHORTEST)
