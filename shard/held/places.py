"""Where a tensor lies in a set of chunks, in terms that hold in any process."""

import bisect
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from phalanx.shard.held.chunks import Chunk

Ints = npt.NDArray[np.int64]

_OFFSET_BITS = 44
_OFFSETS = (1 << _OFFSET_BITS) - 1


class Places:
    """A *place* has the chunk's number, from 1, above the offset in bytes. Place 0 stands for the null address."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.chunks = chunks
        self._bases = np.array([0, *(chunk.data.data_ptr() for chunk in chunks)], np.int64)
        self._spans = sorted((c.data.data_ptr(), len(c.data), number) for number, c in enumerate(chunks, 1))
        self._typed: dict[tuple[int, torch.dtype], Tensor] = {}

    def of(self, address: int) -> int:
        """0 for an address in no chunk."""
        if index := bisect.bisect(self._spans, (address + 1,)):
            base, size, number = self._spans[index - 1]
            if address < base + size:
                return number << _OFFSET_BITS | address - base
        return 0

    def addresses(self, places: Ints) -> Ints:
        addresses: Ints = self._bases[places >> _OFFSET_BITS] + (places & _OFFSETS)
        return addresses

    def tensor(self, place: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        if (key := (place >> _OFFSET_BITS, dtype)) not in self._typed:
            self._typed[key] = self.chunks[key[0] - 1].data.view(dtype)
        whole = self._typed[key]
        return whole.as_strided(shape, strides, whole.storage_offset() + (place & _OFFSETS) // dtype.itemsize)
