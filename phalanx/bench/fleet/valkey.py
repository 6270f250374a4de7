"""A real valkey-server on a loopback port, to be the KV store."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from typing import Self

import psutil
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from phalanx.bench.deployment import reserve_port, wait_for
from phalanx.errors import PhalanxError

PROGRAM = "valkey-server"


def is_installed() -> bool:
    return bool(shutil.which(PROGRAM))


class Valkey:
    """Use it in a `with`. `flags` are the server's own, such as "--maxmemory", "8mb". It keeps nothing on disk."""

    _popen: subprocess.Popen[bytes]

    def __init__(self, *flags: object) -> None:
        self._flags = list(map(str, flags))
        self.port = reserve_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, socket_timeout=60, retry=Retry(NoBackoff(), 1))

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory()
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.client.close()
        self._folder.cleanup()

    @property
    def pid(self) -> int:
        return self._popen.pid

    def start(self) -> None:
        """After `kill`, starts an empty server on the same port."""
        command = [PROGRAM, "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *self._flags]
        self._popen = subprocess.Popen(
            command, cwd=self._folder.name, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        )
        try:
            wait_for(self._listens, PROGRAM)
        except BaseException:
            self.kill()
            raise

    def kill(self) -> None:
        self._popen.kill()
        self._popen.wait()

    def freeze(self) -> None:
        os.kill(self.pid, signal.SIGSTOP)
        wait_for(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED, "the freeze")

    def thaw(self) -> None:
        os.kill(self.pid, signal.SIGCONT)

    def _listens(self) -> bool:
        if self._popen.poll() is not None:
            raise PhalanxError(f"{PROGRAM} exited with code {self._popen.returncode}.")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
