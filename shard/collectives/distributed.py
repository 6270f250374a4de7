"""What the torch.distributed transports share: the rendezvous store, and collectives built on a back end."""

import contextlib
import ipaddress
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import TCPStore
from torch.nn import functional

from phalanx.addresses import join_address, listen, resolve, split_address
from phalanx.errors import first_line
from phalanx.shard.collectives.group import Group, PeerLostError

JOIN_TIMEOUT = timedelta(minutes=2)
"""Ends the thread of a join that was aborted."""

NO_TIMEOUT = timedelta(days=1)
"""For collectives, whose deadline is the scheduler's."""


def own_ip(peers: Sequence[str], rank: int) -> str:
    """The address of this machine that the other ranks can reach. It is loopback if all of theirs are."""
    found = [resolve(split_address(peer)[0]) for peer in peers]
    remote = [(family, ip) for family, ip in found if not ipaddress.ip_address(ip).is_loopback]
    if not remote or found[rank] in remote:
        with socket.socket(found[rank][0], socket.SOCK_DGRAM) as trial, contextlib.suppress(OSError):
            trial.bind((found[rank][1], 0))
            return found[rank][1]
    # The scheduler knows us by loopback or a translated address. Connecting picks a route, and sends nothing.
    family, ip = next((peer for peer in remote if peer != found[rank]), found[rank])
    with socket.socket(family, socket.SOCK_DGRAM) as trial:
        trial.connect((ip, 9))
        return str(trial.getsockname()[0])


class DistributedGroup(Group):
    """Back ends are built directly, so that there is no global process group to outlive an epoch."""

    capturable = False

    def __init__(self, rank: int, peers: Sequence[str]) -> None:
        super().__init__(rank, len(peers))
        self._peers = list(peers)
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

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        parts = self._all_gather(functional.pad(x, (0, max(widths) - x.shape[1])))
        return (
            torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1) if not self.rank else x
        )

    def broadcast(self, x: Tensor) -> Tensor:
        # A copy, because an abandoned collective may still write to its tensor.
        x = x.clone()
        self._run("broadcast", x, 0)
        return x

    def _all_gather(self, x: Tensor) -> list[Tensor]:
        parts = list(x.new_empty(self.size, *x.shape))
        self._run("allgather", parts, x)
        return parts

    def _run(self, collective: str, *arguments: Any) -> None:
        self._enter()
        self._wait(getattr(self._backend, collective)(*arguments))

    def _own_ip(self) -> str:
        try:
            return own_ip(self._peers, self.rank)
        except OSError as error:
            raise PeerLostError(f"cannot resolve or route to {', '.join(self._peers)}: {error}") from error

    def _connect(self, store: TCPStore, ip: str) -> Any:
        raise NotImplementedError

    def _wait(self, work: Any) -> None:
        raise NotImplementedError
