"""Checksums of GPU memory, which a background thread can take while steps run, hang or are captured."""

import ctypes
import threading
import time

import numpy as np
import torch
from cuda.bindings import driver

from phalanx.kernels.cuda.compiler import SOURCE_DIR, SOURCES, build_cubin
from phalanx.kernels.cuda.driver import Context, checked

_BLOCKS, _THREADS = 64, 256
"""Few enough to leave most of a GPU to the steps."""
_PAIR_BYTES = 16
_POLL_S, _MOST_POLLS = 0.001, 60_000
"""Polls are counted, because a clock also runs while the process is frozen."""


class Checksummer:
    """Its kernel, stream and buffer last until the process ends.

    All that can wait for the whole device, such as loading a module or pinning memory, happens in the constructor.
    """

    def __init__(self, context: Context, architecture: int) -> None:
        self._context, self._lock = context, threading.Lock()
        context.load("checksum", build_cubin(SOURCE_DIR / SOURCES["checksum"], torch.float32, architecture))
        # torch hands out the streams of a small pool in turn, so one of those could be the stream of the steps.
        unordered = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        (self._stream,) = checked("Making a stream", driver.cuStreamCreate(unordered))
        (host,) = checked("Pinning a checksum", driver.cuMemHostAlloc(8 * _BLOCKS, driver.CU_MEMHOSTALLOC_DEVICEMAP))
        self._sums = (ctypes.c_uint64 * _BLOCKS).from_address(int(host))
        self._sums_address = int(checked("Mapping a checksum", driver.cuMemHostGetDevicePointer(host, 0))[0])

    def checksum(self, address: int, size: int) -> int:
        """Of memory that nothing is writing. Any thread may call this."""
        if (address | size) % _PAIR_BYTES:
            raise ValueError(f"A checksum takes multiples of {_PAIR_BYTES} bytes, and got {size:,} at {address:#x}.")
        with self._lock:
            arguments = self._sums_address, address, size // _PAIR_BYTES
            self._context.launch("checksum", (_BLOCKS, 1), _THREADS, *arguments, stream=self._stream)
            # A wait inside the driver would spin on a core, and could have no deadline.
            for _ in range(_MOST_POLLS):
                if (state := driver.cuStreamQuery(self._stream))[0] != driver.CUresult.CUDA_ERROR_NOT_READY:
                    checked("A checksum", state)
                    return int(sum(self._sums)) % 2**64
                time.sleep(_POLL_S)
        raise TimeoutError(f"The GPU did not finish a checksum within {_MOST_POLLS * _POLL_S:.0f} s.")


def checksum_on_host(data: bytes) -> int:
    """What the kernel must give."""
    words = np.frombuffer(data, np.uint64)
    words = words + np.arange(1, len(words) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for factor in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:
        words = (words ^ words >> np.uint64(32)) * np.uint64(factor)
    return int((words ^ words >> np.uint64(32)).sum())
