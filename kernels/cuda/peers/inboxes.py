"""The memory of the one-shot collectives: every rank's inbox, and the word that aborts a wait.

Inboxes come from the driver's virtual memory API, which frees an allocation only when its last mapping and handle are
gone, in whichever process. So a rank can still write to a dead peer's inbox, and can leave without waiting for any.
With CUDA IPC handles, freeing memory that a peer has open is undefined.
"""

import contextlib
import ctypes
import threading
from collections.abc import Mapping
from typing import Any

import torch
from cuda.bindings import driver

from phalanx.kernels.cuda import virtual_memory
from phalanx.kernels.cuda.driver import checked
from phalanx.kernels.cuda.peers import HEADER_BYTES, INBOX_BYTES

_WHAT = "an inbox"


def gpu_uuid(index: int) -> bytes:
    (device,) = checked(f"Finding GPU {index}", driver.cuDeviceGet(index))
    return bytes(checked(f"Naming GPU {index}", driver.cuDeviceGetUuid(device))[0].bytes)


def can_reach(index: int, uuid: bytes) -> bool:
    """Whether GPU `index` can write to the GPU with this UUID. That takes a GPU which this process can see."""
    (count,) = checked("Counting the GPUs", driver.cuDeviceGetCount())
    peer = next((other for other in range(count) if gpu_uuid(other) == uuid), None)
    if peer is None or peer == index:
        return peer == index
    return bool(checked("Asking for peer access", driver.cuDeviceCanAccessPeer(index, peer))[0])


class Inboxes:
    """Only `abort` may be used from another thread. The others need the GPU's context to be current."""

    def __init__(self, index: int, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        self.address = self.aborted_address = 0
        """As the GPU sees them. The inboxes lie side by side, in rank order."""
        self._index = index
        self._undo = contextlib.ExitStack()
        self._word: ctypes.c_uint | None = None
        self._word_lock = threading.Lock()

    def create(self) -> int:
        """Makes this rank's inbox, and returns a file descriptor for it, which the caller must close.

        The inbox is cleared on torch's stream. No peer may write to it until that is done.
        """
        (host,) = checked("Pinning the abort flag", driver.cuMemHostAlloc(4, driver.CU_MEMHOSTALLOC_DEVICEMAP))
        self._undo.callback(lambda: checked("Freeing the abort flag", driver.cuMemFreeHost(host)))
        self._word = ctypes.c_uint.from_address(int(host))
        self._word.value = 0
        self.aborted_address = int(checked("Mapping the abort flag", driver.cuMemHostGetDevicePointer(host, 0))[0])

        self.address = self._undo.enter_context(virtual_memory.reserved(self.ranks * INBOX_BYTES))
        handle = self._undo.enter_context(virtual_memory.created(_WHAT, self._index, INBOX_BYTES))
        start = self._map(self.rank, handle)
        stream = driver.CUstream(torch.cuda.current_stream(self._index).cuda_stream)
        checked("Clearing the inbox", driver.cuMemsetD8Async(start, 0, HEADER_BYTES, stream))
        return virtual_memory.export(_WHAT, handle)

    def map_peers(self, descriptors: Mapping[int, int]) -> None:
        """Takes each other rank's descriptor, which the caller may then close."""
        for rank, descriptor in descriptors.items():
            self._map(rank, self._undo.enter_context(virtual_memory.imported(_WHAT, descriptor)))

    def abort(self) -> None:
        """Ends every present and later wait of a kernel. It makes no CUDA call, which could wait for that kernel."""
        with self._word_lock:
            if self._word is not None:
                self._word.value = 1

    def close(self) -> None:
        """Only once the device is idle and no graph holds the kernels, because an unmapped address faults."""
        with self._word_lock:
            self._word = None
        self._undo.close()

    def _map(self, rank: int, handle: Any) -> int:
        start = self.address + rank * INBOX_BYTES
        self._undo.enter_context(virtual_memory.mapped(_WHAT, self._index, handle, start, INBOX_BYTES))
        return start
