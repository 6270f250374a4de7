"""What Gloo and NCCL share: this rank's address, and collectives built on an all-gather."""

import contextlib
import ipaddress
import socket
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor
from torch.nn import functional

from phalanx.net.addresses import resolve, split_address
from phalanx.shard.collectives.group import Group, PeerLostError

JOIN_TIMEOUT = timedelta(minutes=2)
"""Ends a join that nothing else does."""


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

    def __init__(self, rank: int, peers: Sequence[str]) -> None:
        super().__init__(rank, len(peers))
        self._peers = list(peers)

    def all_reduce(self, x: Tensor) -> Tensor:
        # In rank order. A back end's own order depends on an element's place in the tensor, and so on the batch.
        total, *rest = self._all_gather(x)
        for part in rest:
            total += part
        return total

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        parts = self._uneven_gather(x, widths)
        return x if self.rank else torch.cat(parts, 1)

    def all_gather(self, parts: Sequence[Tensor], widths: Sequence[int]) -> Tensor:
        return torch.cat(self._uneven_gather(torch.cat(list(parts), 1) if len(parts) > 1 else parts[0], widths), 1)

    def _uneven_gather(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        if padding := max(widths) - x.shape[1]:
            x = functional.pad(x, (0, padding))
        return [part[:, :width] for part, width in zip(self._all_gather(x), widths, strict=True)]

    def _own_ip(self) -> str:
        try:
            return own_ip(self._peers, self.rank)
        except OSError as error:
            raise PeerLostError(f"cannot resolve or route to {', '.join(self._peers)}: {error}") from error

    def _all_gather(self, x: Tensor) -> list[Tensor]:
        """Each rank's x, in new memory."""
        raise NotImplementedError
