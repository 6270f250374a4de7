"""What a recurrent layer keeps between steps."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StateSpec:
    """One layer's state, in float32: a convolution's last inputs, and for most mixers a matrix for each head."""

    taps: int
    """The inputs that are kept, which is the convolution's width less one."""
    channels: int
    """The convolution's channels in the whole model."""
    held_channels: tuple[range, ...]
    """The channels that this rank holds, in its own order. Ranks that share a key head both hold its channels."""
    heads: int = 0
    """The value heads of the whole model."""
    held_heads: range = range(0)
    head_shape: tuple[int, int] = (0, 0)
