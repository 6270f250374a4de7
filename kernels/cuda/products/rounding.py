"""Activations in FP8, for the tensor cores of sm_89 and later."""

from typing import NamedTuple

from torch import Tensor

FP8_GROUP = 128
"""The columns that share a scale, where a row has several. Checkpoints with blocks of scales were made for this."""


class Rounded(NamedTuple):
    """A number is about its code times the scale of its token and group."""

    codes: Tensor  # float8_e4m3fn [tokens, columns]
    scales: Tensor  # float32 [groups, tokens], so that a tile's tokens are adjacent, as cuBLAS also wants them
