"""Shares out file descriptors, so that connections never take those that a recovery needs."""

import contextlib
import os
import resource
import socket
import struct
from collections.abc import Iterable

from phalanx.errors import ConfigError

MOST_CONNECTIONS = 8192
LEAST_CONNECTIONS = 64
_KEPT = 128
"""For the model's files, crash reports, child processes, and what gRPC accepts only to close it."""
_KEPT_FOR_A_SHARD = 8
_LAST_DATA_RECEIVED_MS = struct.Struct("52xI")
"""In Linux's struct tcp_info."""


def connections_per_port(ports: int, wanted: int, shards: int = 0, set_aside: int = 0) -> int:
    """Raises this process's limit on open files as far as it needs and may. The result can be less than `wanted`."""
    kept = _KEPT + _KEPT_FOR_A_SHARD * shards + set_aside
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, kept + ports * wanted)), hard))
    limit, least = resource.getrlimit(resource.RLIMIT_NOFILE)[0], kept + ports * LEAST_CONNECTIONS
    if limit < least:
        raise ConfigError(f"This process may open {limit} files, and needs at least {least}; raise `ulimit -n`.")
    return min(wanted, (limit - kept) // ports)


def allow_more_files(count: int) -> None:
    """A large model has hundreds of files, which must not take the descriptors that are meant for connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + count, hard), hard))


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


def silence_s(connection: socket.socket) -> float:
    """Since its peer last sent data, or else connected. Time in the listener's backlog counts."""
    with contextlib.suppress(OSError, struct.error):
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_RECEIVED_MS.size)
        return float(_LAST_DATA_RECEIVED_MS.unpack(info)[0] / 1000)
    return 0
