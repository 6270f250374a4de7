"""What a recurrent layer keeps between steps."""

import math
from dataclasses import dataclass

from phalanx.shard.cache.spec import CHECKSUM_BYTES

VALUE_BYTES = 4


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

    @property
    def head_bytes(self) -> int:
        return VALUE_BYTES * math.prod(self.head_shape)

    @property
    def held_bytes(self) -> int:
        """The state's size on this rank."""
        return len(self.held_heads) * self.head_bytes + VALUE_BYTES * self.taps * sum(map(len, self.held_channels))

    @property
    def page_bytes(self) -> int:
        """The state's size in the mirror, which has the heads and channels of all ranks, each with a checksum."""
        return self.heads * (self.head_bytes + CHECKSUM_BYTES) + VALUE_BYTES * (self.taps + 1) * self.channels
