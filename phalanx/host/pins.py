"""A pin is a checkpoint's files, held open so that renaming, replacing or deleting them changes nothing.

The first worker of a network namespace that opens the files offers its pin. Shards' services, and the scheduler of
`phalanx serve`, then hold it for later workers.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import socket
import threading
import time
import weakref
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Self

from phalanx.errors import ConfigError
from phalanx.host.descriptors import allow_more_files, close_all
from phalanx.host.handover import RETRY_S, Handover

_OFFER_S = 30
"""A worker hands its pin out only until the holders have surely taken it."""
_LONGEST_POLL_S = 2
_MOST_FILES = 1024
_SUBJECT = "weights"

Stamp = tuple[int, ...]

_offers: dict[bytes, Future[None]] = {}
"""This process's, by key. A result ends the offer."""


class Pin:
    def __init__(self, fds: Sequence[int]) -> None:
        """Takes over the descriptors: a memory file with the paths, the table of digests, and then the files."""
        self.fds = list(fds)
        self.close = weakref.finalize(self, close_all, self.fds)
        names, self.table_fd, *self.file_fds = fds
        self.paths = [Path(path) for path in json.loads(os.pread(names, os.fstat(names).st_size, 0))]

    @classmethod
    def open(cls, paths: Sequence[Path]) -> Self:
        """Its table is empty."""
        allow_more_files(2 * len(paths))
        with contextlib.ExitStack() as cleanup:
            fds = [os.memfd_create("phalanx-paths"), os.memfd_create("phalanx-digests")]
            cleanup.callback(close_all, fds)
            os.write(fds[0], json.dumps(list(map(str, paths))).encode())
            for path in paths:
                try:
                    fds.append(os.open(path, os.O_RDONLY))
                except OSError as error:
                    raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
            cleanup.pop_all()
        return cls(fds)

    @property
    def inodes(self) -> list[tuple[int, int]]:
        return [(status.st_dev, status.st_ino) for status in map(os.fstat, self.file_fds)]

    @property
    def stamps(self) -> list[Stamp]:
        """They include the inode's change time, which a program that puts the modification time back cannot set."""
        return [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.fstat, self.file_fds)]


def drafter_key(key: bytes) -> bytes:
    """Names the pin of a draft model, given the key of the model's own. Empty if that is."""
    return key and hashlib.sha256(b"drafter" + key).digest()[: len(key)]


def fetch(key: bytes) -> Pin | None:
    """The pin that this namespace holds under the key, if there is one."""
    allow_more_files(_MOST_FILES)
    fds = Handover(_SUBJECT, key).borrow()
    return Pin(fds) if fds else None


def offer(key: bytes, pin: Pin) -> bool:
    """Makes it this namespace's pin, unless there is one already. The caller may close `pin` afterwards."""
    if not (listener := Handover(_SUBJECT, key).claim()):
        return False
    fds, withdrawn = list(map(os.dup, pin.fds)), Future[None]()
    _offers[key] = withdrawn

    async def hand_out() -> None:
        with listener:
            handing = asyncio.create_task(Handover(_SUBJECT, key).hand_out(listener, b"", fds))
            await asyncio.wait([asyncio.wrap_future(withdrawn)], timeout=_OFFER_S)
            handing.cancel()
            await asyncio.wait([handing])
        close_all(fds)

    threading.Thread(target=asyncio.run, args=(hand_out(),), name="pin", daemon=True).start()
    return True


def withdraw_others(keys: Collection[bytes]) -> None:
    """Ends this process's other offers. A trainer's deleted checkpoints would otherwise pile up on its disk."""
    for key in _offers.keys() - keys:
        _offers.pop(key).set_result(None)


class PinHolder:
    """Holds one pin for each set of weights that may be loaded again. It is used from an event loop."""

    def __init__(self) -> None:
        self._tasks: dict[bytes, asyncio.Task[None]] = {}

    def add(self, keys: Iterable[bytes]) -> None:
        """An empty key names no pin."""
        for key in keys:
            if key and key not in self._tasks:
                self._tasks[key] = asyncio.create_task(hold(key))

    def keep_only(self, keys: Iterable[bytes]) -> None:
        """Holds these pins and no others. A deleted checkpoint takes disk space until every holder has let go."""
        self.add(kept := set(keys))
        for key in self._tasks.keys() - kept:
            self._tasks.pop(key).cancel()


async def hold(key: bytes) -> None:
    """Waits for a worker's offer. Then keeps the files open and hands them on, until it is cancelled."""
    allow_more_files(_MOST_FILES)
    handover, started = Handover(_SUBJECT, key), time.monotonic()

    def ask() -> tuple[socket.socket, Pin]:
        """A pin closes its files when it is dropped, as it is if the holding has been cancelled meanwhile."""
        listener, _, fds = handover.ask()
        return listener, Pin(fds)

    while True:
        with contextlib.suppress(OSError):
            listener, pin = await asyncio.to_thread(ask)
            break
        # The offer comes within moments, unless the weights are being downloaded.
        await asyncio.sleep(min(RETRY_S + (time.monotonic() - started) / 20, _LONGEST_POLL_S))
    try:
        await handover.hand_out(listener, b"", pin.fds)
    finally:
        listener.close()
        # Closing a deleted file frees its blocks, which can take longer than a heartbeat may be late.
        threading.Thread(target=pin.close, name="pin", daemon=True).start()
