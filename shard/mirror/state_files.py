"""The mirror's layout for recurrent states.

Layers are dealt out to the files in turn, and a page has a stretch of each file. There each layer has its convolution's
inputs as [taps, channels], and then its heads. Both are those of the whole model, in float32. So the layout depends
neither on the back end nor on how heads are split among ranks.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from phalanx.host.mirror_memory import FILES, MirrorMemory
from phalanx.shard.cache.state_spec import VALUE_BYTES, StateSpec
from phalanx.shard.mirror import files
from phalanx.shard.mirror.files import Transfer

_FIRST_BYTE = 1 << 54
"""Past the regions of any model's KV heads."""


class _Extent(NamedTuple):
    """Bytes that are consecutive both in a rank's state and in a page."""

    fd: int
    offset: int
    """In page 0."""
    stride: int
    size: int


class StateFiles:
    """Where one rank's part of a state lies in the mirror."""

    def __init__(self, memory: MirrorMemory, specs: Mapping[int, StateSpec]) -> None:
        self._extents: list[list[_Extent]] = []
        """For each of `StateStore.tensors`, in the order of its bytes."""
        layers = list(specs.values())
        self.page_bytes = sum(layer.page_bytes for layer in layers)
        for index, spec in enumerate(layers):
            fd = memory.files[index % FILES].fileno()
            sizes = [layer.page_bytes for layer in layers[index % FILES :: FILES]]
            start, stride, tap_bytes = (
                _FIRST_BYTE + sum(sizes[: index // FILES]),
                sum(sizes),
                spec.channels * VALUE_BYTES,
            )
            inputs = [
                _Extent(fd, start + tap * tap_bytes + run.start * VALUE_BYTES, stride, len(run) * VALUE_BYTES)
                for tap in range(spec.taps)
                for run in spec.held_channels
            ]
            start += spec.taps * tap_bytes + spec.held_heads.start * spec.head_bytes
            self._extents += [inputs, [_Extent(fd, start, stride, len(spec.held_heads) * spec.head_bytes)]]

    def transfers(self, page: int, tensor: int, data: memoryview, skipped: int = 0) -> Iterator[Transfer]:
        """`data` holds bytes of a state in that one of `StateStore.tensors`: those after the first `skipped`."""
        at = -skipped
        for fd, offset, stride, size in self._extents[tensor]:
            if (start := max(at, 0)) < (stop := min(at + size, len(data))):
                yield fd, data[start:stop], offset + page * stride + start - at
            at += size

    def commit(self, pages: range) -> Iterator[None]:
        """Takes the memory for this rank's heads, a piece at a time. The inputs are too small to matter."""
        for page in pages:
            for ((fd, offset, stride, size),) in self._extents[1::2]:
                yield from files.commit(fd, offset + page * stride, size)


def read(transfers: Iterable[Transfer]) -> None:
    """Every byte of a state affects every later token, so none may be missing."""
    for fd, data, offset in transfers:
        if os.preadv(fd, [data], offset) < len(data):
            raise OSError("A step restores a state from a page of the mirror that was never written.")
