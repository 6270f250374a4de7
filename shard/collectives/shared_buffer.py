"""CPU ranks on one host exchange activations through anonymous shared memory."""

import contextlib
import hmac
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from phalanx.kernels.cpu.exchange import Exchange
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.shard.collectives.group import POLL_S, Group, PeerLostError

T = TypeVar("T")


class SharedBufferGroup(Group):
    """Rank 0 makes a memfd and hands it out over an abstract socket, so nothing is left behind by any death.

    Any local process can see that socket, so a rank must show the secret that is part of the rendezvous.
    """

    def __init__(self, ops: CpuOps, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._ops = ops
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(POLL_S)
        self._exchange: Exchange | None = None

    @property
    def entered(self) -> int:
        exchange = self._exchange
        return exchange.entered if exchange else self._entered

    @property
    def waited_s(self) -> float:
        return self._exchange.waited_s if self._exchange else 0

    def has_boards(self, words: int) -> bool:
        return self.size == 1 or words <= len(self._joined.boards[0])

    def board(self, index: int, tokens: int, words: int) -> Tensor | None:
        return self._joined.boards[index].as_strided((tokens, words), (words, 1)) if self.size > 1 else None

    def open(self) -> str:
        name = f"phalanx-{secrets.token_hex(8)}"
        self._socket.bind(f"\0{name}")
        self._socket.listen()
        return f"{name}/{secrets.token_hex(16)}"

    def join(self, rendezvous: str) -> None:
        name, secret = rendezvous.split("/")
        with self._socket, contextlib.ExitStack() as cleanup:
            fd = os.memfd_create("phalanx-exchange") if self.rank == 0 else self._receive(name, secret.encode())
            cleanup.callback(os.close, fd)
            if self.rank == 0:
                os.ftruncate(fd, Exchange.buffer_bytes(self.size))
                self._hand_out(fd, secret.encode())
            self._exchange = Exchange(self._ops, fd, self.rank, self.size)
        # An abort that came before the assignment did not reach the exchange.
        self.check()

    def all_reduce(self, x: Tensor) -> Tensor:
        self._joined.all_reduce(x)
        return x

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        return self._joined.gather(x, widths)

    def all_gather(self, parts: Sequence[Tensor], widths: Sequence[int]) -> Tensor:
        return self._joined.all_gather(parts, widths)

    def publish(self, own: Tensor, whole: Tensor) -> None:
        self._joined.barrier()

    def broadcast(self, x: Tensor) -> Tensor:
        self._joined.broadcast(x)
        return x

    def bind_broadcast(self, x: Tensor) -> Callable[[], Tensor]:
        return self._ops.stream.capture(lambda: self.broadcast(x), in_arena=False)

    def abort(self) -> None:
        super().abort()
        if exchange := self._exchange:
            exchange.abort()

    def close(self) -> None:
        self._socket.close()
        self._entered, self._exchange = self.entered, None

    @property
    def _joined(self) -> Exchange:
        assert self._exchange is not None
        return self._exchange

    def _hand_out(self, fd: int, secret: bytes) -> None:
        waiting = self.size - 1
        while waiting:
            peer, _ = self._poll(self._socket.accept)
            with peer, contextlib.suppress(ConnectionError):
                peer.settimeout(POLL_S)
                if hmac.compare_digest(self._poll(peer.recv, 64), secret):
                    socket.send_fds(peer, [b"."], [fd])
                    waiting -= 1

    def _receive(self, name: str, secret: bytes) -> int:
        try:
            self._socket.connect(f"\0{name}")
            self._socket.send(secret)
            return self._poll(socket.recv_fds, self._socket, 1, 1)[1][0]
        except (ConnectionError, IndexError) as error:
            raise PeerLostError("rank 0 left before it shared its buffer") from error

    def _poll(self, call: Callable[..., T], *arguments: object) -> T:
        while True:
            self.check()
            with contextlib.suppress(TimeoutError):
                return call(*arguments)
