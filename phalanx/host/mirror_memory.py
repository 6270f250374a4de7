"""The memory of the KV mirror: files with no name, which the processes of one network namespace hand to each other.

Every holder also has a copy of one listening socket, and answers on it. So the socket's name is taken for exactly as
long as the memory exists, and whoever finds the name free makes new memory.
"""

import asyncio
import contextlib
import errno
import hmac
import io
import os
import secrets
import socket
import threading
import time
from dataclasses import dataclass
from typing import NoReturn

from phalanx.host.logs import log

FILES = 8
"""The kernel lets one process at a time write to a file, so KV heads are spread over several."""

_NONCE_BYTES = 16
_PROOF_BYTES = 32
_ANSWER_S = 0.5
_RETRY_S = 0.01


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
    while not (found := _ask(key)):
        if time.monotonic() > deadline:
            return None
        time.sleep(_RETRY_S)
    memory, listener = found
    listener.close()
    return memory


async def hold(key: bytes) -> None:
    """Keeps the memory alive, and hands it to all who know the key, until it is cancelled."""
    try:
        while not (found := _create(key) or await asyncio.to_thread(_ask, key)):  # noqa: ASYNC110
            await asyncio.sleep(_ANSWER_S)
    except OSError as error:
        log.warning(f"Cannot make the KV mirror: {error.strerror}")
        return
    memory, listener = found
    try:
        await _hand_out(key, memory, listener)
    finally:
        listener.close()
        # The last holder's close frees every page, which can take longer than a heartbeat may be late.
        threading.Thread(target=memory.close, name="mirror", daemon=True).start()


def _address(key: bytes) -> str:
    return f"\0phalanx-mirror-{_proof(key, b'name').hex()[:16]}"


def _proof(key: bytes, nonce: bytes) -> bytes:
    """Any local process can see the socket, or take its name once that is free. So each side proves itself."""
    return hmac.digest(key, nonce, "sha256")


def _create(key: bytes) -> tuple[MirrorMemory, socket.socket] | None:
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        try:
            listener.bind(_address(key))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return None
            raise
        listener.listen()
        files = [cleanup.enter_context(io.FileIO(os.memfd_create("phalanx-mirror"), "r+")) for _ in range(FILES)]
        cleanup.pop_all()
    return MirrorMemory(secrets.token_hex(8), files), listener


def _ask(key: bytes) -> tuple[MirrorMemory, socket.socket] | None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as holder:
        holder.settimeout(_ANSWER_S)
        holder.connect(_address(key))
        holder.send(_proof(key, b"ask" + holder.recv(_NONCE_BYTES)) + (nonce := secrets.token_bytes(_NONCE_BYTES)))
        answer, fds, _, _ = socket.recv_fds(holder, 256, 1 + FILES)
        if len(fds) == 1 + FILES and hmac.compare_digest(answer[:_PROOF_BYTES], _proof(key, b"give" + nonce)):
            for fd in fds:
                os.set_inheritable(fd, False)
            files = [io.FileIO(fd, "r+") for fd in fds[1:]]
            return MirrorMemory(answer[_PROOF_BYTES:].decode(), files), socket.socket(fileno=fds[0])
        for fd in fds:
            os.close(fd)
    return None


async def _hand_out(key: bytes, memory: MirrorMemory, listener: socket.socket) -> NoReturn:
    loop, fds = asyncio.get_running_loop(), [listener.fileno(), *(file.fileno() for file in memory.files)]
    listener.setblocking(False)
    while True:
        try:
            asker, _ = await loop.sock_accept(listener)
            with asker:
                async with asyncio.timeout(_ANSWER_S):
                    asker.send(nonce := secrets.token_bytes(_NONCE_BYTES))
                    answer = await loop.sock_recv(asker, 256)
                if hmac.compare_digest(answer[:_PROOF_BYTES], _proof(key, b"ask" + nonce)):
                    socket.send_fds(asker, [_proof(key, b"give" + answer[_PROOF_BYTES:]) + memory.id.encode()], fds)
        except OSError:
            await asyncio.sleep(_RETRY_S)
