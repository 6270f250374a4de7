"""Ranks on one machine hand each other a file descriptor, with no wait for any of them."""

import contextlib
import os
import secrets
import socket
import struct

_CREDENTIALS = struct.Struct("iII")


class Handover:
    """A rank listens on an abstract socket, so nothing is left behind by any death.

    A message waits in the socket's backlog. So once every rank is known to have sent, `receive` finds all messages
    there. Any local process can see the socket, so each side deals only with processes of its own user.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.token = secrets.token_bytes(16)
        """What another rank needs to reach this one."""
        self._rank, self._size = rank, size
        self._held = contextlib.ExitStack()
        self._listener: socket.socket | None = None

    def listen(self) -> None:
        self._listener = self._held.enter_context(_new_socket())
        self._listener.bind(_address(self.token))
        self._listener.listen()

    def send(self, token: bytes, descriptor: int) -> None:
        """Raises ConnectionRefusedError if the rank with that token is in another network namespace."""
        with _new_socket() as peer:
            peer.connect(_address(token))
            if not _is_own_user(peer):
                raise PermissionError("another rank runs as another user")
            socket.send_fds(peer, [bytes([self._rank])], [descriptor])

    def receive(self) -> dict[int, int]:
        """Each other rank's descriptor. They stay open until `close`."""
        assert self._listener
        received: dict[int, int] = {}
        while len(received) < self._size - 1:
            with self._listener.accept()[0] as peer, contextlib.suppress(BlockingIOError):
                peer.setblocking(False)
                if _is_own_user(peer):
                    rank, descriptors, _, _ = socket.recv_fds(peer, 1, 1)
                    for descriptor in descriptors:
                        self._held.callback(os.close, descriptor)
                        received[rank[0]] = descriptor
        return received

    def close(self) -> None:
        self._held.close()


def _new_socket() -> socket.socket:
    made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    made.setblocking(False)
    return made


def _address(token: bytes) -> str:
    return f"\0phalanx-{token.hex()}"


def _is_own_user(peer: socket.socket) -> bool:
    _, user, _ = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.geteuid())
