"""CPU ranks on different hosts exchange activations over Gloo. It carries GPU tensors too, through the host."""

import contextlib
import os
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroupGloo, TCPStore

from phalanx.errors import first_line
from phalanx.net.addresses import join_address, listen, split_address
from phalanx.shard.collectives.distributed import JOIN_TIMEOUT, DistributedGroup
from phalanx.shard.collectives.group import POLL_S, PeerLostError


class GlooGroup(DistributedGroup):
    capturable = False

    def __init__(self, rank: int, peers: Sequence[str]) -> None:
        super().__init__(rank, peers)
        self._store: TCPStore | None = None
        self._backend: Any = None

    def open(self) -> str:
        # Given only a port, the store would listen on every interface.
        listener = listen(self._own_ip(), 0, "--listen")
        ip, port = listener.getsockname()[:2]
        self._store = TCPStore(
            ip, port, is_master=True, timeout=JOIN_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return join_address(ip, port)

    def join(self, rendezvous: str) -> None:
        def connect() -> Any:
            store = self._store or TCPStore(*split_address(rendezvous), timeout=JOIN_TIMEOUT)
            return self._connect(store, self._own_ip())

        try:
            self._backend = self._abortable(connect)
        except RuntimeError as error:
            raise PeerLostError(first_line(error)) from error

    def broadcast(self, x: Tensor) -> Tensor:
        # A copy, because an abandoned collective may still write to its tensor.
        staged = x.to("cpu", copy=True)
        self._run("broadcast", staged, 0)
        return staged.to(x.device)

    def close(self) -> None:
        # Dropping a back end waits for its collectives, and so for a frozen peer.
        doomed = [self._store, self._backend]
        self._store = self._backend = None
        threading.Thread(target=doomed.clear, name="gloo-reaper", daemon=True).start()

    def _connect(self, store: TCPStore, ip: str) -> Any:
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "")
        options = ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [ProcessGroupGloo.create_device(hostname="" if interface else ip, interface=interface)]
        options._timeout = JOIN_TIMEOUT
        options._threads = 1
        backend = ProcessGroupGloo(store, self.rank, self.size, options)
        # Long enough for any one layer, and short enough to end the reaper of a group whose network was cut.
        backend.set_timeout(timedelta(minutes=10))
        return backend

    def _all_gather(self, x: Tensor) -> list[Tensor]:
        parts = x.new_empty(self.size, *x.shape, device="cpu")
        self._run("allgather", list(parts), x.cpu())
        return list(parts.to(x.device))

    def _run(self, collective: str, *arguments: Any) -> None:
        self._enter()
        started = time.monotonic()
        work = getattr(self._backend, collective)(*arguments)
        # Gloo cannot abort, and a wait that times out cancels nothing.
        while not work.is_completed():
            self.check()
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(seconds=POLL_S))
        self._waited_s += time.monotonic() - started
        try:
            work.wait()
        except RuntimeError as error:
            raise PeerLostError(first_line(error)) from error
