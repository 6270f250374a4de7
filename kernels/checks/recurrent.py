"""Trials of the ops of recurrent mixers. Each compares the results, and every state after the step."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from phalanx.kernels.checks.judge import Disagreement, Judge
from phalanx.kernels.recurrent import Convolution, DeltaRule, GroupNorm, SelectiveScan, StateHeads, StateLayout

_STATES = 7
_STEPS: Sequence[Sequence[tuple[int, list[int]]]] = (
    # A decode. One sequence stores over its source, and one starts from zeros.
    ((0, [0]), (1, [2]), (-1, [3])),
    # A chunk that saves a state on the way, a sequence with no rows, guesses, and a prompt that shares their source.
    ((0, [*[-1] * 15, 2, *[-1] * 18, 0]), (-1, []), (1, [3, 4, 5]), (1, [-1, -1])),
)
"""For each sequence, its source and where each of its rows stores. No step names the last state."""


def convolve(judge: Judge, taps: int, channels: int) -> None:
    for bias in (None, judge.random(channels)):
        convolution = Convolution(judge.random(taps, channels), bias)
        _try_steps(judge, "convolve", [channels + 6], convolution, (taps - 1, channels))


def gated_convolve(judge: Judge, taps: int, channels: int) -> None:
    for bias in (None, judge.random(channels)):
        convolution = Convolution(judge.random(taps, channels), bias)
        _try_steps(judge, "gated_convolve", [3 * channels], convolution, (taps - 1, channels))


def delta_rule(judge: Judge, heads: StateHeads, eps: float) -> None:
    rule = DeltaRule(heads, _rates(judge, heads), judge.random(heads.count), judge.random(heads.value_size), eps)
    _try_recurrence(judge, "delta_rule", rule, 2)


def selective_scan(judge: Judge, heads: StateHeads) -> None:
    scan = SelectiveScan(heads, _rates(judge, heads), judge.random(heads.count), judge.random(heads.count), (0.2, 2.0))
    _try_recurrence(judge, "selective_scan", scan, 1)


def norm_groups(judge: Judge, heads: StateHeads, eps: float) -> None:
    width, all_heads = heads.count * heads.value_size, (heads.groups.stop + 1) * heads.per_group
    norm, expected = GroupNorm(heads, judge.random(width), eps), judge.random(5, width)
    actual, squares = judge.activation(expected), heads.value_size * judge.random(5, all_heads).exp()
    judge.ops.norm_groups(actual, judge.moved(norm), squares.to(judge.ops.device))
    judge.reference.norm_groups(expected, norm, squares)
    judge.compare(actual, expected)


def _rates(judge: Judge, heads: StateHeads) -> Tensor:
    """Slow enough for a wrong state to show many tokens later."""
    return 0.1 * judge.random(heads.count).exp()


def _try_recurrence(judge: Judge, op: str, rule: DeltaRule | SelectiveScan, scalars_each: int) -> None:
    heads = rule.heads
    widths = heads.channels, heads.channels + heads.count * (heads.value_size + scalars_each)
    _try_steps(judge, op, widths, rule, (heads.count, heads.key_size, heads.value_size))


def _try_steps(judge: Judge, op: str, widths: Sequence[int], weights: object, state_shape: tuple[int, ...]) -> None:
    """`widths` has the columns of each of the op's inputs."""
    before = torch.randn(_STATES, *state_shape, generator=judge.generator)
    # A state that is not a source may hold anything.
    before[2:-1] = torch.nan
    for step in _STEPS:
        stores = [store for _, own in step for store in own]
        starts = list(accumulate((len(own) for _, own in step), initial=0))
        parts = starts, [source for source, _ in step], stores
        layout = StateLayout(*(torch.tensor(part, dtype=torch.int32) for part in parts))
        inputs = [judge.random(len(stores), width) for width in widths]
        states, expected_states = before.to(judge.ops.device, copy=True), before.clone()
        on_device = *map(judge.activation, inputs), judge.moved(weights), states, judge.moved(layout)
        actual = getattr(judge.ops, op)(*on_device)
        judge.compare(actual, getattr(judge.reference, op)(*inputs, weights, expected_states, layout))
        for index, (state, expected) in enumerate(zip(states.cpu(), expected_states, strict=True)):
            if index in stores:
                judge.compare(state, expected, dtype=torch.float32)
            elif not torch.equal(state.view(torch.int32), expected.view(torch.int32)):
                raise Disagreement("it changed a state that the step does not store")
