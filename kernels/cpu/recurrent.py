"""Checks the inputs of the recurrent kernels, and puts them in the order of the kernels' parameters."""

from torch import Tensor, float32, int32

from phalanx.kernels.cpu.stream import Arguments, check
from phalanx.kernels.recurrent import Convolution, DeltaRule, SelectiveScan, StateLayout

# A kernel's thread holds a head's state, or the last inputs of some channels, on its stack.
_LARGEST_HEAD = 512
_WIDEST_CONVOLUTION = 512


def convolution_arguments(x: Tensor, convolution: Convolution, states: Tensor, layout: StateLayout) -> Arguments:
    tokens, width = check("x", x, float32, None, None)
    taps, channels = check("weight", convolution.weight, float32, None, None)
    if not 0 < taps <= _WIDEST_CONVOLUTION:
        raise ValueError(f"The CPU kernels take convolutions of width 1 to {_WIDEST_CONVOLUTION}, not {taps}.")
    if width < channels:
        raise ValueError(f"x has {width} columns, for a convolution of {channels} channels.")
    if convolution.bias is not None:
        check("bias", convolution.bias, float32, channels)
    check("states", states, float32, None, taps - 1, channels)
    return x, width, convolution.weight, convolution.bias, taps, channels, states, *_layout_arguments(layout, tokens)


def recurrence_arguments(
    convolved: Tensor, projected: Tensor, rule: DeltaRule | SelectiveScan, states: Tensor, layout: StateLayout
) -> Arguments:
    heads = rule.heads
    head_shape = heads.key_size, heads.value_size
    if not all(0 < size <= _LARGEST_HEAD for size in head_shape):
        raise ValueError(f"The CPU kernels take recurrent heads with sizes of 1 to {_LARGEST_HEAD}, not {head_shape}.")
    own: Arguments
    if isinstance(rule, DeltaRule):
        check("norm", rule.norm, float32, heads.value_size)
        scalars_each, own = 2, (rule.norm, float(rule.eps))
    else:
        check("skips", rule.skips, float32, heads.count)
        scalars_each, own = 1, (rule.skips, *map(float, rule.step_limits))
    tokens, _ = check("convolved", convolved, float32, None, heads.channels)
    check("projected", projected, float32, tokens, heads.channels + heads.count * (heads.value_size + scalars_each))
    check("rates", rule.rates, float32, heads.count)
    check("step_biases", rule.step_biases, float32, heads.count)
    check("states", states, float32, None, heads.count, *head_shape)
    sizes = heads.count, heads.first % heads.per_group, heads.per_group, *head_shape
    return convolved, projected, *sizes, rule.rates, rule.step_biases, *own, states, *_layout_arguments(layout, tokens)


def _layout_arguments(layout: StateLayout, tokens: int) -> Arguments:
    (sequences,) = check("sources", layout.sources, int32, None)
    check("query_starts", layout.query_starts, int32, sequences + 1)
    check("stores", layout.stores, int32, tokens)
    return sequences, layout.query_starts, layout.sources, layout.stores
