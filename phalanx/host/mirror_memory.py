"""The memory of the KV mirror: files with no name, which the processes of a network namespace hand to each other."""

import contextlib
import io
import os
import secrets
import socket
import threading
import time
from dataclasses import dataclass
from typing import NoReturn

from phalanx.host.handover import RETRY_S, Handover
from phalanx.host.logs import log

FILES = 8
"""The kernel lets one process at a time write to a file, so KV heads are spread over several."""


@dataclass(frozen=True)
class MirrorMemory:
    id: str
    files: list[io.FileIO]

    @property
    def committed_bytes(self) -> int:
        return sum(512 * os.fstat(file.fileno()).st_blocks for file in self.files)

    def close(self) -> None:
        for file in self.files:
            file.close()


def fetch(key: bytes, timeout_s: float) -> MirrorMemory | None:
    """For a process that uses the memory and does not hand it on. None if no holder answers in time."""
    deadline = time.monotonic() + timeout_s
    while True:
        with contextlib.suppress(OSError):
            listener, label, fds = _handover(key).ask()
            listener.close()
            return _adopt(label, fds)
        if time.monotonic() > deadline:
            return None
        time.sleep(RETRY_S)


async def hold(key: bytes) -> None:
    """Keeps the memory alive, and hands it to all who know the key, until it is cancelled."""
    try:
        listener, memory = await _handover(key).create_or_join(_create, _adopt)
    except OSError as error:
        log.warning(f"Cannot make the KV mirror: {error.strerror}")
        return
    try:
        await _hand_out(key, memory, listener)
    finally:
        listener.close()
        # The last holder's close frees every page, which can take longer than a heartbeat may be late.
        threading.Thread(target=memory.close, name="mirror", daemon=True).start()


def _handover(key: bytes) -> Handover:
    return Handover("mirror", key)


def _create() -> MirrorMemory:
    with contextlib.ExitStack() as cleanup:
        files = [cleanup.enter_context(io.FileIO(os.memfd_create("phalanx-mirror"), "r+")) for _ in range(FILES)]
        cleanup.pop_all()
    return MirrorMemory(secrets.token_hex(8), files)


def _adopt(label: bytes, fds: list[int]) -> MirrorMemory:
    return MirrorMemory(label.decode(), [io.FileIO(fd, "r+") for fd in fds])


async def _hand_out(key: bytes, memory: MirrorMemory, listener: socket.socket) -> NoReturn:
    await _handover(key).hand_out(listener, memory.id.encode(), [file.fileno() for file in memory.files])
