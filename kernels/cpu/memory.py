"""Memory for weights, caches and captured activations: on huge pages, and committed only when touched."""

import contextlib
import math
import mmap
import weakref

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from phalanx.host.huge_pages import HUGE_PAGE

_SLAB_BYTES = 128 << 20
_CACHE_LINE = 64

Bytes = npt.NDArray[np.uint8]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _map(size: int) -> Bytes:
    """A mapping with room for `size` bytes after `_first_page`. Its slices keep it alive."""
    mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
        # Clearing a huge page for each layer of the canary's small cache would cost more than the canary.
        mapping.madvise(mmap.MADV_HUGEPAGE if 2 * size >= HUGE_PAGE else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def _first_page(mapping: Bytes) -> int:
    return -mapping.ctypes.data % HUGE_PAGE


def reserve(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor with a mapping of its own."""
    size = math.prod(shape) * dtype.itemsize
    mapping = _map(size)
    return torch.from_numpy(mapping[_first_page(mapping) :])[:size].view(dtype).view(shape)


class Slabs:
    """Places weights end to end, so that small ones share huge pages. A slab is unmapped with its last weight."""

    def __init__(self) -> None:
        self._open: weakref.ref[Bytes] | None = None
        self._used = 0

    def empty(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        slab = self._open() if self._open else None
        if slab is None or self._used + size > len(slab):
            slab = _map(max(size, _SLAB_BYTES))
            self._open, self._used = weakref.ref(slab), _first_page(slab)
        start = self._used
        self._used += round_up(size, _CACHE_LINE)
        return torch.from_numpy(slab[start : start + size]).view(dtype)


class Arena:
    """The activations of every capture. Only one replay runs at a time, so each capture may use all of it."""

    def __init__(self) -> None:
        self._slabs: dict[int, Bytes] = {}  # by address
        # Start and end addresses, in order. A tensor and its views keep the array that it was made from alive.
        self._taken: list[tuple[int, int, weakref.ref[Bytes]]] = []

    def reset(self) -> None:
        """Makes all of the arena free, whatever tensors still point into it."""
        self._taken = []

    def holds(self, address: int) -> bool:
        return any(base <= address < base + len(slab) for base, slab in self._slabs.items())

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A float32 or int32 tensor in the first gap that fits. Its place is free again once it and its views die."""
        size = math.prod(shape) * 4
        self._taken = [entry for entry in self._taken if entry[2]() is not None]
        base, start = self._find(size)
        array = np.ndarray(shape, np.int32 if dtype == torch.int32 else np.float32, self._slabs[base], start - base)
        self._taken.append((start, start + round_up(size, _CACHE_LINE), weakref.ref(array)))
        self._taken.sort(key=lambda entry: entry[0])
        return torch.from_numpy(array)

    def _find(self, size: int) -> tuple[int, int]:
        """The addresses of a slab and of a gap in it."""
        for base, slab in self._slabs.items():
            start = round_up(base, HUGE_PAGE)
            for taken_start, taken_end, _ in self._taken:
                if base <= taken_start < min(start + size, base + len(slab)):
                    start = max(start, taken_end)
            if start + size <= base + len(slab):
                return base, start
        # Doubling bounds what slabs that proved too small can waste.
        slab = _map(2 * max(size, _SLAB_BYTES))
        self._slabs[slab.ctypes.data] = slab
        return self._find(size)
