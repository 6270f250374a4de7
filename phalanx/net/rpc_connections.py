"""Makes room on a gRPC port that is filling up.

gRPC can only refuse new connections at a limit. Idle ones would then shut out health checks, clients and, on a shard,
the scheduler. It does not show its sockets either, so they are found among the process's descriptors.
"""

import asyncio
import contextlib
import os
import socket
import time
from collections import Counter
from collections.abc import Iterator
from urllib.parse import unquote

from phalanx.host.descriptors import silence_s
from phalanx.host.logs import log
from phalanx.net.addresses import join_address

_INTERVAL_S = 0.5
_CROWDED = 0.75


class Connections:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._calls: Counter[str] = Counter()

    @contextlib.contextmanager
    def in_use(self, peer: str) -> Iterator[None]:
        """Spares a connection. `peer` is gRPC's name for it, such as ipv4:127.0.0.1:40000."""
        address = unquote(peer).partition(":")[2]
        self._calls[address] += 1
        try:
            yield
        finally:
            self._calls[address] -= 1
            if not self._calls[address]:
                del self._calls[address]

    async def keep_room(self, port: int) -> None:
        crowd, took_s = int(_CROWDED * self._limit), 0.0
        while True:
            # Looking at thousands of descriptors must not take much of the process's time.
            await asyncio.sleep(max(_INTERVAL_S, 20 * took_s))
            began_s = time.process_time()
            with contextlib.suppress(OSError):
                if len(fds := os.listdir("/proc/self/fd")) > crowd:
                    self._thin(port, await asyncio.to_thread(_accepted, fds, port), crowd)
            took_s = min(0.1, time.process_time() - began_s)

    def _thin(self, port: int, accepted: list[tuple[float, int, str]], crowd: int) -> None:
        unused = [(fd, peer) for _, fd, peer in sorted(accepted, reverse=True) if peer not in self._calls]
        if surplus := unused[: max(0, len(accepted) - crowd)]:
            log.warning("Closing idle gRPC connections to make room", count=len(surplus), limit=self._limit)
        for fd, peer in surplus:
            with contextlib.suppress(OSError), _copy(fd) as connection:
                if _peer(connection, port) == peer and peer not in self._calls:
                    # gRPC sees the end of the stream, and closes its descriptor.
                    connection.shutdown(socket.SHUT_RDWR)


def _accepted(fds: list[str], port: int) -> list[tuple[float, int, str]]:
    """The silence, descriptor and peer of each connection to the port."""
    found = []
    for fd in map(int, fds):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{fd}").startswith("socket:"):
                with _copy(fd) as connection:
                    if peer := _peer(connection, port):
                        found.append((silence_s(connection), fd, peer))
    return found


def _copy(fd: int) -> socket.socket:
    """gRPC's threads may close the original at any moment, and its number be given to something else."""
    copy = os.dup(fd)
    try:
        return socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise


def _peer(connection: socket.socket, port: int) -> str:
    if connection.family not in (socket.AF_INET, socket.AF_INET6) or connection.getsockname()[1] != port:
        return ""
    ip, its_port, *_ = connection.getpeername()
    return join_address(ip.removeprefix("::ffff:"), its_port)
