"""Hands open files to the other processes of a network namespace, so that the files outlive any one process.

Every holder also has a copy of one listening socket, and answers on it. So the socket's name is taken for exactly as
long as some process holds the files, and whoever finds the name free may offer new ones.
"""

import asyncio
import contextlib
import errno
import hmac
import os
import secrets
import socket
import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, TypeVar

T = TypeVar("T")

ANSWER_S = 0.5
RETRY_S = 0.01
PATIENCE_S = 2
"""For holders that exist and do not answer, such as frozen ones."""
FDS_AT_ONCE = 250
"""Linux takes at most 253 descriptors in a message."""

_NONCE_BYTES = 16
_PROOF_BYTES = 32
_PEER_USER = struct.Struct("4xI4x")
"""In Linux's struct ucred."""


class Received(NamedTuple):
    listener: socket.socket
    label: bytes
    fds: list[int]


@dataclass(frozen=True)
class Handover:
    subject: str
    key: bytes
    user: int | None = None
    """If set, the key is not enough: the other side must also run as this user."""

    @property
    def address(self) -> str:
        return f"\0phalanx-{self.subject}-{self._proof(b'name').hex()[:16]}"

    def claim(self) -> socket.socket | None:
        """The listening socket, or None if another process has the name."""
        with contextlib.ExitStack() as cleanup:
            listener = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            try:
                listener.bind(self.address)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    return None
                raise
            listener.listen()
            cleanup.pop_all()
        return listener

    def ask(self) -> Received:
        """Raises ConnectionRefusedError if there is no holder, and another OSError if none answers properly in time."""
        fds: list[int] = []
        with contextlib.ExitStack() as cleanup, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as holder:
            holder.settimeout(ANSWER_S)
            holder.connect(self.address)
            self._check_user(holder)
            nonce = secrets.token_bytes(_NONCE_BYTES)
            holder.send(self._proof(b"ask" + holder.recv(_NONCE_BYTES)) + nonce)
            has_more = True
            while has_more:
                answer, batch, flags, _ = socket.recv_fds(holder, 256, FDS_AT_ONCE)
                for fd in batch:
                    cleanup.callback(os.close, fd)
                    os.set_inheritable(fd, False)
                if flags & socket.MSG_CTRUNC:
                    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
                if not (batch and hmac.compare_digest(answer[:_PROOF_BYTES], self._proof(b"give" + nonce))):
                    raise PermissionError
                fds += batch
                has_more = bool(answer[_PROOF_BYTES])
            cleanup.pop_all()
        return Received(socket.socket(fileno=fds[0]), answer[_PROOF_BYTES + 1 :], fds[1:])

    async def create_or_join(
        self, create: Callable[[], T], adopt: Callable[[bytes, list[int]], T]
    ) -> tuple[socket.socket, T]:
        """Makes this process a holder: of what `create` makes if the name is free, and else of the holders' files.

        `adopt` gets their label and descriptors. What it returns must close them when it is dropped, since this call
        may have been cancelled by then. Raises OSError if the socket or the files cannot be made.
        """

        def join() -> tuple[socket.socket, T] | None:
            try:
                listener, label, fds = self.ask()
            except OSError:
                return None
            return listener, adopt(label, fds)

        wait_s = RETRY_S
        while not (listener := self.claim()):
            if joined := await asyncio.to_thread(join):
                return joined
            # The last holder may have just ended. But one that is frozen can keep the name for long.
            await asyncio.sleep(wait_s)
            wait_s = min(2 * wait_s, ANSWER_S)
        try:
            return listener, create()
        except OSError:
            listener.close()
            raise

    def borrow(self) -> list[int] | None:
        """For a process that does not hand the files on. None at once if there is no holder, or if none answers."""
        deadline = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            try:
                listener, _, fds = self.ask()
            except ConnectionRefusedError:
                break
            except OSError:
                time.sleep(RETRY_S)
            else:
                listener.close()
                return fds
        return None

    async def hand_out(self, listener: socket.socket, label: bytes, fds: Sequence[int]) -> NoReturn:
        """Answers all who know the key, until it is cancelled."""
        loop, fds = asyncio.get_running_loop(), [listener.fileno(), *fds]
        listener.setblocking(False)
        while True:
            try:
                asker, _ = await loop.sock_accept(listener)
                with asker:
                    self._check_user(asker)
                    async with asyncio.timeout(ANSWER_S):
                        asker.send(nonce := secrets.token_bytes(_NONCE_BYTES))
                        answer = await loop.sock_recv(asker, 256)
                    if hmac.compare_digest(answer[:_PROOF_BYTES], self._proof(b"ask" + nonce)):
                        proof = self._proof(b"give" + answer[_PROOF_BYTES:])
                        for start in range(0, len(fds), FDS_AT_ONCE):
                            end = start + FDS_AT_ONCE
                            socket.send_fds(asker, [proof + bytes([end < len(fds)]) + label], fds[start:end])
            except OSError:
                await asyncio.sleep(RETRY_S)

    def _check_user(self, peer: socket.socket) -> None:
        if self.user is not None:
            (user,) = _PEER_USER.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_USER.size))
            if user != self.user:
                raise PermissionError

    def _proof(self, nonce: bytes) -> bytes:
        """Any local process can see the socket, or take its name once that is free. So each side proves itself."""
        return hmac.digest(self.key, nonce, "sha256")
