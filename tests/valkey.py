"""A real valkey-server on a free loopback port, for tests of the KV store."""

import contextlib
import shutil
import signal
import socket
import subprocess
import tempfile

import psutil
import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from phalanx.bench.deployment import wait_for

needs_valkey = pytest.mark.skipif(not shutil.which("valkey-server"), reason="needs valkey-server")


class Valkey:
    """Use it in a `with`. `flags` are the server's own, such as "--maxmemory", "8mb". It keeps nothing on disk."""

    def __init__(self, *flags):
        self._flags = [str(flag) for flag in flags]
        self._popen = None

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            # A socket that is bound and never listens keeps the port ours, also while the server is down.
            keeper = stack.enter_context(socket.socket())
            keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            keeper.bind(("127.0.0.1", 0))
            self.port = keeper.getsockname()[1]
            self.url = f"redis://127.0.0.1:{self.port}"
            self._folder = stack.enter_context(tempfile.TemporaryDirectory())
            self.client = redis.Redis("127.0.0.1", self.port, socket_timeout=60, retry=Retry(NoBackoff(), 1))
            stack.callback(self.client.close)
            stack.callback(self.kill)
            self.start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    @property
    def pid(self):
        return self._popen.pid

    def start(self):
        """After `kill`, starts an empty server on the same port."""
        command = ["valkey-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *self._flags]
        self._popen = subprocess.Popen(command, cwd=self._folder, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        wait_for(self._listens, "valkey-server")

    def kill(self):
        if self._popen:
            self._popen.kill()
            self._popen.wait()

    def freeze(self):
        self._popen.send_signal(signal.SIGSTOP)
        wait_for(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED, "the freeze")

    def thaw(self):
        self._popen.send_signal(signal.SIGCONT)

    def _listens(self):
        assert self._popen.poll() is None, "valkey-server exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
