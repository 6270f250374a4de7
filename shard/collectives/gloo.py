"""CPU ranks on different hosts exchange activations over Gloo."""

import contextlib
import os
import threading
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroupGloo, TCPStore

from phalanx.errors import first_line
from phalanx.shard.collectives.distributed import JOIN_TIMEOUT, DistributedGroup
from phalanx.shard.collectives.group import POLL_S, PeerLostError


class GlooGroup(DistributedGroup):
    def all_reduce(self, x: Tensor) -> Tensor:
        # Gloo's own order of summation depends on the tensor's size, and so on the batch.
        total, *rest = self._all_gather(x)
        for part in rest:
            total += part
        return total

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

    def _wait(self, work: Any) -> None:
        # Gloo cannot abort, and a wait that times out cancels nothing.
        while not work.is_completed():
            self.check()
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(seconds=POLL_S))
        try:
            work.wait()
        except RuntimeError as error:
            raise PeerLostError(first_line(error)) from error
