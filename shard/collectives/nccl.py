"""GPU ranks exchange activations over NCCL."""

import functools
import ipaddress
import os
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import TCPStore

from phalanx.errors import ConfigError, first_line
from phalanx.shard.collectives.distributed import JOIN_TIMEOUT, NO_TIMEOUT, DistributedGroup
from phalanx.shard.collectives.group import PeerLostError

_ENVIRONMENT = {
    # Only the scheduler ends a group. torch's watchdog and its monitor would kill the process instead.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # The first collective waits for the connection while holding the lock that an abort needs.
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(int(JOIN_TIMEOUT.total_seconds())),
}


class NcclGroup(DistributedGroup):
    def __init__(self, device: torch.device, rank: int, peers: Sequence[str]) -> None:
        super().__init__(rank, peers)
        if not distributed.is_nccl_available():
            raise ConfigError("This build of torch has no NCCL; install one for CUDA, or use --device cpu.")
        self._device = device
        self._aborter: threading.Thread | None = None
        self._lock = threading.Lock()

    def join(self, rendezvous: str) -> None:
        super().join(rendezvous)
        try:
            self._abortable(functools.partial(self._create_communicator, self._backend))
        except distributed.DistError as error:
            raise PeerLostError(first_line(error)) from error

    def all_reduce(self, x: Tensor) -> Tensor:
        self._run("allreduce", x)
        return x

    def abort(self) -> None:
        super().abort()
        with self._lock:
            # The abort frees stuck kernels first, but can then wait on peers.
            if self._backend is not None and not self._aborter:
                self._aborter = threading.Thread(target=self._backend.abort, name="nccl-abort", daemon=True)
                self._aborter.start()

    def close(self) -> None:
        # If this never returns the rank fails to confirm, and its parent kills it.
        self.abort()
        if self._aborter:
            self._aborter.join()
        self._store = self._backend = None

    def _connect(self, store: TCPStore, ip: str) -> Any:
        os.environ.update(_ENVIRONMENT)
        if ipaddress.ip_address(ip).is_loopback:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        options = distributed.ProcessGroupNCCL.Options()
        # A blocking communicator cannot be aborted safely.
        options.config.blocking = 0
        options._timeout = NO_TIMEOUT
        return distributed.ProcessGroupNCCL(store, self.rank, self.size, options)

    def _create_communicator(self, backend: Any) -> None:
        torch.cuda.set_device(self._device)
        backend.eager_connect_single_device(self._device)
        # An abort that came while the ranks exchanged ids found no communicator to end.
        if self.aborted.is_set():
            backend.abort()

    def _run(self, collective: str, *arguments: Any) -> None:
        try:
            super()._run(collective, *arguments)
        except distributed.DistError as error:
            raise PeerLostError(first_line(error)) from error

    def _wait(self, work: Any) -> None:
        # Orders the streams; the host does not wait.
        work.wait()
