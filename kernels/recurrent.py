"""What the ops of recurrent mixers take.

A *state* is all that a recurrent layer keeps of a sequence at one position. A layer's states are the rows of float32
tensors, which have the same layout on every back end. Shapes use N for the states, K for a convolution's width, C for
its channels, H and G for this rank's value heads and key heads, and Dk and Dv for their sizes.

Every op takes a sequence's tokens one at a time, with the same arithmetic for each. So no bit depends on how a sequence
is cut into steps, on which states are stored, or on the other sequences and heads.
"""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class StateLayout:
    """Which states a step reads and writes. Tensors are int32, on the device.

    A sequence reads its source before it stores anything, so it may store over its own source. No state is stored twice
    in a step, or stored by one sequence and read by another. Several sequences may read one state. As in `Layout`, a
    sequence may own no rows, and rows may follow the last sequence.
    """

    query_starts: Tensor  # [S + 1], as in Layout
    sources: Tensor  # [S], the state before the sequence's first row, or -1 for zeros
    stores: Tensor  # [T], where to store the state after this row, or -1


@dataclass(frozen=True)
class Convolution:
    """A causal convolution of each channel by itself. Its states are [N, K - 1, C]: the last inputs, oldest first."""

    weight: Tensor  # float32 [K, C]; the last row multiplies the newest input
    bias: Tensor | None  # float32 [C]


@dataclass(frozen=True)
class StateHeads:
    """A rank's consecutive value heads. Their states are [N, H, Dk, Dv].

    A *group* is the value heads that share a query and a key. A rank may hold only a part of its first and last group.
    """

    count: int
    first: int
    """The index of the first one among all the model's value heads."""
    per_group: int
    key_size: int
    value_size: int

    @property
    def groups(self) -> range:
        return range(self.first // self.per_group, (self.first + self.count - 1) // self.per_group + 1)

    @property
    def channels(self) -> int:
        """C, which is G queries, G keys and then H values."""
        return 2 * len(self.groups) * self.key_size + self.count * self.value_size


@dataclass(frozen=True)
class DeltaRule:
    heads: StateHeads
    rates: Tensor  # float32 [H], exp(A_log)
    step_biases: Tensor  # float32 [H], dt_bias
    norm: Tensor  # float32 [Dv]
    eps: float


@dataclass(frozen=True)
class SelectiveScan:
    """In Mamba-2's terms a query is C, a key is B, a value is x, and a step is dt."""

    heads: StateHeads
    rates: Tensor  # float32 [H], exp(A_log)
    step_biases: Tensor  # float32 [H], dt_bias
    skips: Tensor  # float32 [H], D
    step_limits: tuple[float, float]


@dataclass(frozen=True)
class GroupNorm:
    """An RMS norm over each group of value heads, for the heads that one rank has."""

    heads: StateHeads
    weights: Tensor  # float32 [H * Dv]
    eps: float
