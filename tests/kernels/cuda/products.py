"""Weights of every coding, and the candidates that `linear` offers for them."""

from dataclasses import replace

import torch

from phalanx.kernels.quantized import regroup
from tests.kernels.cases import random_coded
from tests.kernels.cuda.compare import random_quantized, random_row_scaled

MINIFLOATS = ["fp8", "fp8/128", "fp8/32", "mxfp4", "nvfp4"]
CODINGS = ["dense", "int4", "int8", *MINIFLOATS]


def random_matrix(rows, columns, coding):
    """A product with unit inputs is about one."""
    if coding in ("dense", "mxfp4"):
        return random_coded(rows, columns, "float4" if coding == "mxfp4" else coding)
    if coding in ("int4", "int8"):
        return random_quantized(rows, columns, int(coding[3]), 128 if columns % 128 == 0 else 32)
    matrix = random_row_scaled(rows, columns, 4 if coding == "nvfp4" else 8)
    if "/" not in coding:
        return matrix
    groups = torch.arange(columns) // int(coding.partition("/")[2])
    scales = (torch.rand(rows, int(groups[-1]) + 1) + 0.5) / (150 * columns**0.5)
    return regroup(matrix.codes, torch.zeros_like(scales, dtype=torch.uint8), scales, groups, 8, is_float=True)


def scattered(matrix, columns):
    return replace(matrix, columns=columns, sources=torch.randint(columns, [matrix.columns], dtype=torch.int32))


def pack(ops, matrix, bias=None):
    return (ops.pack if isinstance(matrix, torch.Tensor) else ops.pack_quantized)(matrix, bias)


def offered(ops, op, x, weight):
    op(x[:0], weight)
    return ops.menus.offers[ops.menus.last_asked[0]]


def forced(ops, candidate, op, x, weight):
    with ops.menus.forcing(candidate):
        return op(x, weight)
