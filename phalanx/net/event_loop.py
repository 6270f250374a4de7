"""An event loop on which gRPC keeps up with a burst.

grpc.aio's poller writes a byte to a socket for each finished operation, and the loop reads one byte a turn. After a few
hundred writes to streams the socket is full and the poller blocks, with steps and heartbeats queued behind it.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def run(main: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=_Loop) as runner:
        return runner.run(main)


class _Loop(asyncio.SelectorEventLoop):
    def add_reader(self, fd: Any, callback: Callable[..., object], *args: Any) -> None:  # type: ignore[override]
        def skip_to_last_byte() -> None:
            # gRPC reads that one itself, and then handles every finished operation.
            with contextlib.suppress(BlockingIOError):
                if surplus := len(fd.recv(4096, socket.MSG_PEEK)[1:]):
                    fd.recv(surplus)
            callback(*args)

        owner = getattr(getattr(callback, "func", None), "__self__", None)
        if isinstance(fd, socket.socket) and type(owner).__name__ == "PollerCompletionQueue":
            super().add_reader(fd, skip_to_last_byte)
        else:
            super().add_reader(fd, callback, *args)
