"""Trials of an encoder's attention, and of pooling."""

import torch

from phalanx.kernels.checks.judge import Judge
from phalanx.kernels.ops import POOL_MODES

_LENGTHS = (1, 20, 200, 40)
"""One token, each width of tile, and more than a chunk of queries and a run of keys."""


def attention(judge: Judge, heads: int, width: int) -> None:
    ops, qkv = judge.ops, judge.random(sum(_LENGTHS), 3 * width)
    starts = torch.tensor([0, *_LENGTHS]).cumsum(0).int()
    actual = ops.encoder_attention(judge.activation(qkv), starts.to(ops.device), heads, max(_LENGTHS))
    judge.compare(actual, judge.reference.encoder_attention(qkv, starts, heads, max(_LENGTHS)))


def pool_rows(judge: Judge, width: int) -> None:
    ops, x = judge.ops, judge.random(24, width)
    spans = torch.tensor([[0, 1, 0], [1, 0, 0], [3, 21, 5]], dtype=torch.int32)
    for mode in POOL_MODES:
        actual = (expected := judge.random(len(spans), width)).to(ops.device, copy=True)
        ops.pool_rows(judge.activation(x), spans.to(ops.device), actual, mode)
        judge.reference.pool_rows(x, spans, expected, mode)
        judge.compare(actual, expected, dtype=torch.float32)
