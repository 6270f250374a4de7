"""GPU ranks exchange activations over NCCL."""

import contextlib
import ctypes
import ipaddress
import math
import os
import threading
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from phalanx.host.logs import log
from phalanx.shard.collectives import libnccl
from phalanx.shard.collectives.distributed import JOIN_TIMEOUT, DistributedGroup
from phalanx.shard.collectives.group import GroupAbortedError, PeerLostError

_DEFAULTS = {
    # Connect while joining. Otherwise the first use of each algorithm waits for the peers, perhaps inside a capture.
    "NCCL_RUNTIME_CONNECT": "0",
    # Registering a graph's buffers with the peers would make a capture wait for them too.
    "NCCL_GRAPH_REGISTER": "0",
    # NCCL's own health service, which listens on a fixed port.
    "NCCL_RAS_ENABLE": "0",
}

_SPIN_S = 0.002
_LAUNCH_GRACE_S = 0.2


class NcclGroup(DistributedGroup):
    """Collectives are queued on torch's current stream, so a CUDA graph can record them.

    The communicator is non-blocking: a call hands its work to a thread of NCCL's, and is then polled. An abort frees
    the communicator, so a lock keeps the two apart, and whoever holds that lock watches for the abort.

    Destroy every graph that recorded a collective, finished or not, between `abort` and `close`: NCCL's abort ends
    stuck kernels at once, and then waits for the graphs.
    """

    def __init__(self, device: torch.device, rank: int, peers: Sequence[str], deterministic: bool = False) -> None:
        super().__init__(rank, peers)
        self.transports: list[str] = []
        self._nccl = libnccl.load()
        self._device = device
        self._deterministic = deterministic
        self._communicator = ctypes.c_void_p()
        self._calling = threading.Lock()
        self._first_abort = threading.Lock()
        self._ended = threading.Event()
        self._abort_result = 0

    def open(self) -> str:
        self._configure()
        libnccl.check(self._nccl.ncclGetUniqueId(unique_id := libnccl.UniqueId()))
        return bytes(unique_id).hex()

    def join(self, rendezvous: str) -> None:
        self._configure()
        torch.cuda.set_device(self._device)
        unique_id = libnccl.UniqueId.from_buffer_copy(bytes.fromhex(rendezvous))
        arguments = self._communicator, self.size, unique_id, self.rank, libnccl.NON_BLOCKING
        self._call(self._nccl.ncclCommInitRankConfig, *arguments, timeout_s=JOIN_TIMEOUT.total_seconds())
        self.transports = libnccl.read_transports()
        log.info("NCCL is connected", rank=self.rank, version=libnccl.version(), transports=self.transports)

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._deterministic:
            return super().all_reduce(x)
        x = x.contiguous()
        return self._queue(self._nccl.ncclAllReduce, x, x, libnccl.SUM)

    def broadcast(self, x: Tensor) -> Tensor:
        # Not in place, because an aborted collective writes garbage.
        return self._queue(self._nccl.ncclBroadcast, x.contiguous(), x.new_empty(x.shape), 0)

    def abort(self) -> None:
        super().abort()
        if self._first_abort.acquire(blocking=False):
            threading.Thread(target=self._end, name="nccl-abort", daemon=True).start()

    def close(self) -> None:
        # If this never returns the rank fails to confirm, and its parent kills it.
        self.abort()
        self._ended.wait()
        libnccl.check(self._abort_result)

    def _end(self) -> None:
        with self._calling:
            if self._communicator:
                # NCCL selects this thread's GPU when it is done, and the default would get a context on GPU 0.
                with contextlib.suppress(RuntimeError):
                    torch.cuda.set_device(self._device)
                self._abort_result = self._nccl.ncclCommAbort(self._communicator)
        self._ended.set()

    def _configure(self) -> None:
        # The variable overrides the communicator's own setting, and a blocking one cannot be aborted safely.
        os.environ["NCCL_COMM_BLOCKING"] = "0"
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        if ipaddress.ip_address(self._own_ip()).is_loopback:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        libnccl.capture_log()

    def _all_gather(self, x: Tensor) -> list[Tensor]:
        return list(self._queue(self._nccl.ncclAllGather, x.contiguous(), x.new_empty(self.size, *x.shape)))

    def _queue(self, collective: Callable[..., int], x: Tensor, out: Tensor, *options: int) -> Tensor:
        self._enter()
        buffers = x.data_ptr(), out.data_ptr(), x.numel(), libnccl.DTYPES[x.dtype]
        stream = torch.cuda.current_stream(self._device).cuda_stream
        self._call(collective, *buffers, *options, self._communicator, stream)
        return out

    def _call(self, function: Callable[..., int], *arguments: object, timeout_s: float = math.inf) -> None:
        """Returns once NCCL's thread is done: for a collective, once it is on the stream, ahead of what follows."""
        # The abort keeps the lock until the graphs are gone, and it is this thread that destroys them.
        if not self._calling.acquire(blocking=False):
            raise GroupAbortedError
        try:
            self.check()
            state = ctypes.c_int(function(*arguments))
            started = unaborted_at = time.monotonic()
            while state.value == libnccl.IN_PROGRESS:
                now = time.monotonic()
                if not self.aborted.is_set():
                    unaborted_at = now
                elif now - unaborted_at > _LAUNCH_GRACE_S:
                    # Not at once: a capture must not end while NCCL's thread adds to it. Only a wait lasts this long.
                    raise GroupAbortedError
                if now - started > timeout_s:
                    raise PeerLostError(f"NCCL did not connect within {timeout_s:g} s; NCCL_DEBUG=INFO shows why")
                if now - started > _SPIN_S:
                    time.sleep(_SPIN_S)
                else:
                    os.sched_yield()
                libnccl.check(self._nccl.ncclCommGetAsyncError(self._communicator, state))
            self.check()
            libnccl.check(state.value)
        finally:
            self._calling.release()
