"""The mirror's layout for recurrent states.

Layers are dealt out to the files in turn, and a page has a stretch of each file. There each layer has its convolution's
inputs as [channels, taps], and then its heads. Both are those of the whole model, in float32, and a checksum follows
each channel and each head. So the layout depends neither on the back end nor on how heads are split among ranks.
"""

from array import array
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from xxhash import xxh3_64_intdigest

from phalanx.host.mirror_memory import FILES, MirrorMemory
from phalanx.shard.cache.spec import CHECKSUM_BYTES
from phalanx.shard.cache.state_spec import VALUE_BYTES, StateSpec
from phalanx.shard.mirror import files
from phalanx.shard.mirror.files import MOST_RECORDS, Transfer

_FIRST_BYTE = 1 << 54
"""Past the regions of any model's KV heads."""
_ODD = np.uint32(0x9E3779B1)

_Words = npt.NDArray[np.uint32]


class StatePart(NamedTuple):
    """A state's bytes in one of `StateStore.tensors`, in host memory: all of a layer's inputs, or whole heads."""

    tensor: int
    data: memoryview
    skipped: int = 0
    """The state's bytes in that tensor before `data`."""


class _StoredLayer(NamedTuple):
    spec: StateSpec
    fd: int
    offset: int
    """In page 0."""
    stride: int
    channels: _Words
    """The number of each held channel."""


class StateFiles:
    """Where one rank's part of a state lies in the mirror."""

    def __init__(self, memory: MirrorMemory, specs: Mapping[int, StateSpec]) -> None:
        layers = list(specs.values())
        self.page_bytes = sum(layer.page_bytes for layer in layers)
        self._layers: list[_StoredLayer] = []
        for index, spec in enumerate(layers):
            sizes = [layer.page_bytes for layer in layers[index % FILES :: FILES]]
            channels = np.concatenate([np.arange(run.start, run.stop, dtype=np.uint32) for run in spec.held_channels])
            fd, offset = memory.files[index % FILES].fileno(), _FIRST_BYTE + sum(sizes[: index // FILES])
            self._layers.append(_StoredLayer(spec, fd, offset, sum(sizes), channels))

    def to_write(self, page: int, part: StatePart) -> list[Transfer]:
        if not part.data:
            return []
        layer = self._layers[part.tensor // 2]
        if part.tensor % 2:
            return self._head_transfers(page, part, self._head_checksums(page, part))
        records = np.empty((len(layer.channels), layer.spec.taps + 1), np.uint32)
        records[:, :-1], records[:, -1] = self._taps(part).T, self._channel_checksums(page, part)
        return self._channel_transfers(page, layer, records)

    def to_read(self, page: int, part: StatePart) -> tuple[list[Transfer], Callable[[], bool]]:
        """The transfers, and a call for after them. That call finishes filling the part, and says if it passes."""
        if not part.data:
            return [], lambda: True
        layer = self._layers[part.tensor // 2]
        if part.tensor % 2:
            found = array("Q", [0]) * (len(part.data) // layer.spec.head_bytes)
            return self._head_transfers(page, part, found), lambda: found == self._head_checksums(page, part)
        records = np.empty((len(layer.channels), layer.spec.taps + 1), np.uint32)

        def finish() -> bool:
            self._taps(part)[:] = records[:, :-1].T
            return np.array_equal(records[:, -1], self._channel_checksums(page, part))

        return self._channel_transfers(page, layer, records), finish

    def commit(self, pages: range) -> Iterator[None]:
        """Takes the memory for this rank's heads, a piece at a time. The inputs are too small to matter."""
        for page in pages:
            for layer in self._layers:
                heads, size = layer.spec.held_heads, layer.spec.head_bytes + CHECKSUM_BYTES
                yield from files.commit(layer.fd, _locate_head(layer, page, heads.start), len(heads) * size)

    def _taps(self, part: StatePart) -> _Words:
        return np.frombuffer(part.data, np.uint32).reshape(self._layers[part.tensor // 2].spec.taps, -1)

    def _channel_checksums(self, page: int, part: StatePart) -> _Words:
        """Ranks may divide channels anywhere, so each has its own. A change to any one value changes it for certain."""
        checksums = self._layers[part.tensor // 2].channels + np.uint32(_seed(page, part.tensor) >> 32)
        for tap in self._taps(part):
            checksums *= _ODD
            checksums ^= checksums >> np.uint32(15)
            checksums += tap
        return checksums

    def _head_checksums(self, page: int, part: StatePart) -> "array[int]":
        spec, seed = self._layers[part.tensor // 2].spec, _seed(page, part.tensor)
        size, first = spec.head_bytes, spec.held_heads[part.skipped // spec.head_bytes]
        starts = enumerate(range(0, len(part.data), size), first)
        return array("Q", [xxh3_64_intdigest(part.data[at : at + size]) ^ seed ^ head for head, at in starts])

    def _channel_transfers(self, page: int, layer: _StoredLayer, records: _Words) -> list[Transfer]:
        """Ranks may share a channel. One system call has both it and its checksum, so their writes cannot mix."""
        transfers, at, size = [], 0, VALUE_BYTES * records.shape[1]
        for run in filter(None, layer.spec.held_channels):
            offset = layer.offset + page * layer.stride + run.start * size
            transfers.append(Transfer(layer.fd, [records[at : (at := at + len(run))].data], offset, len(run) * size))
        return transfers

    def _head_transfers(self, page: int, part: StatePart, checksums: "array[int]") -> list[Transfer]:
        layer, views = self._layers[part.tensor // 2], memoryview(checksums)
        size, transfers = layer.spec.head_bytes, []
        for start in range(0, len(checksums), MOST_RECORDS):
            heads = range(start, min(start + MOST_RECORDS, len(checksums)))
            parts = [view for n in heads for view in (part.data[n * size : (n + 1) * size], views[n : n + 1])]
            offset = _locate_head(layer, page, layer.spec.held_heads[part.skipped // size + start])
            transfers.append(Transfer(layer.fd, parts, offset, len(heads) * (size + CHECKSUM_BYTES)))
        return transfers


def _locate_head(layer: _StoredLayer, page: int, head: int) -> int:
    spec = layer.spec
    return (
        layer.offset + page * layer.stride + spec.page_bytes - (spec.heads - head) * (spec.head_bytes + CHECKSUM_BYTES)
    )


def _seed(page: int, tensor: int) -> int:
    return xxh3_64_intdigest(array("q", (page, tensor)))
