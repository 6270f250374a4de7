"""What the tests of the candidates for `expert_linear` share."""

from dataclasses import replace

import torch

from phalanx.kernels.experts import sort_choices
from phalanx.kernels.quantized import regroup
from phalanx.kernels.safe_linear import keep_codes
from tests.kernels.cases import random_coded


def random_matrix(rows, columns, coding):
    """A coding of `random_coded`, or one such as float8/128 with other groups than those of 32."""
    name, _, size = coding.partition("/")
    matrix = random_coded(rows, columns, "int4" if name == "symmetric" else name)
    if not size:
        return matrix
    zeros = torch.full_like(matrix.zeros, 8) if name == "symmetric" else matrix.zeros
    return regroup(matrix.codes, zeros, matrix.scales, torch.arange(columns) // int(size), matrix.bits, matrix.is_float)


def packed(ops, shares, coding):
    if coding == "dense":
        return [ops.pack(*share) for share in shares]
    weights = [keep_codes(matrix, None if bias is None else ops.vector(bias), ops.device) for matrix, bias in shares]
    return [replace(weight, zeros=None) for weight in weights] if coding.startswith("symmetric") else weights


def routing_of(chosen, count):
    chosen = torch.as_tensor(chosen, dtype=torch.int32)
    return sort_choices(chosen, torch.ones(chosen.shape), count)
