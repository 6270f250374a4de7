"""Starts, listens to and stops the processes of one `LLM`, or of one `phalanx run-batch`."""

import contextlib
import json
import logging
import os
import signal
import site
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from phalanx.errors import UnavailableError
from phalanx.host.processes import Child
from phalanx.offline.refusals import BadSettingError
from phalanx.offline.settings import with_keywords
from phalanx.scheduler.config import Config

_STOP_S = 10
_LAST_WORDS_S = 2
_LEVELS = logging.getLevelNamesMapping()
_logger = logging.getLogger("phalanx")


class PrivateServer:
    def __init__(
        self, config: Config, data_parallel_size: int = 1, reword: Callable[[str], str] = with_keywords
    ) -> None:
        """`reword` puts the server's messages, which name flags, in the caller's terms."""
        self.address = self.http_address = ""
        self._reword = reword
        self._config, self._data_parallel_size = config, data_parallel_size
        self._owner_pid = os.getpid()
        self._child: Child | None = None
        self._has_shards = self._stopped = False
        self._failure = ""
        self._other_output: deque[str] = deque(maxlen=10)
        # The kernel kills the child when the thread that started it ends, and the caller's thread may end first.
        self._parent = threading.Thread(target=self._run, name="phalanx-server", daemon=True)

    def start(self) -> None:
        """Returns once it serves. The wait has the scheduler's own deadlines."""
        self._parent.start()
        while not self.address:
            time.sleep(0.01)
            if not self._parent.is_alive():
                raise BadSettingError(self._failure or f"The server {self._ending()}")

    def check(self) -> None:
        if self._stopped:
            raise UnavailableError("This LLM is closed.")
        if os.getpid() != self._owner_pid:
            raise UnavailableError("This LLM belongs to the process that made it, and cannot be used in a fork.")
        if ending := self.ending():
            raise UnavailableError(f"The server of this LLM {ending}")

    def ending(self) -> str:
        """How it ended, as the rest of a sentence. Empty while it runs."""
        return "" if self._parent.is_alive() else f"{self._ending()} {self._failure}".strip()

    def explain(self, error: UnavailableError) -> UnavailableError:
        """A broken connection says less than the server's last words."""
        self._parent.join(_LAST_WORDS_S)
        try:
            self.check()
        except UnavailableError as ending:
            return ending
        return UnavailableError(self._reword(f"{error} {self._failure}".strip()))

    def stop(self) -> None:
        """Returns once its processes are gone. In a fork of the caller it does nothing."""
        if os.getpid() != self._owner_pid:
            return
        self._stopped = True
        try:
            # A scheduler that stops by itself reaps its shards, which an init process may not.
            if self._child and self._has_shards:
                self._child.send_signal(signal.SIGTERM)
                _wait(self._child.exit, _STOP_S)
        finally:
            if self._child:
                self._child.kill()
                _wait(self._child.exit, _STOP_S)
        # The garbage collector can call this on any thread.
        if self._parent.is_alive() and self._parent is not threading.current_thread():
            self._parent.join(_STOP_S)

    def _run(self) -> None:
        try:
            reading, writing = os.pipe()
            # Unbuffered: a buffer's lock, held by this thread, would stay locked in a fork.
            with open(reading, "rb", buffering=0) as output:
                try:
                    self._child = child = self._launch(writing)
                finally:
                    os.close(writing)
                if self._stopped:
                    child.kill()
                for line in output:
                    self._on_line(line.decode(errors="replace").rstrip())
            _wait(child.exit, _STOP_S)
        except OSError as error:
            self._failure = f"Cannot run {sys.executable}: {error}."

    def _launch(self, output: int) -> Child:
        # The address is learnt from a line at this level.
        log_level = "debug" if self._config.server.log_level == "debug" else "info"
        environment, root = dict(os.environ), str(Path(__file__).parents[2])
        # The caller may have found this package through its own sys.path.
        if root not in (*site.getsitepackages(), site.getusersitepackages()):
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [root, environment.get("PYTHONPATH")]))
        with open(os.memfd_create("settings"), "w+") as settings:
            own = {"log_level": log_level, "data_parallel_size": self._data_parallel_size}
            json.dump(self._config.flat() | own, settings)
            settings.seek(0)
            streams: dict[str, Any] = {"stdin": settings, "stdout": output, "stderr": output}
            # In a session of its own, since a terminal and Jupyter interrupt the caller's whole process group.
            return Child("phalanx.offline.child", [], [], environment, start_new_session=True, **streams)

    def _on_line(self, line: str) -> None:
        try:
            fields = json.loads(line)
            event, level = fields.pop("event"), _LEVELS[fields.pop("level").upper()]
        except (ValueError, KeyError, TypeError, AttributeError):
            self._other_output.append(line)
            _logger.info("%s", line)
            return
        self._has_shards = True
        fields.pop("timestamp", None)
        message = self._reword(event)
        if level >= logging.ERROR and (self.address or not self._failure):
            report = fields.get("crash_report")
            self._failure = f"{message.rstrip('.')}. The crash report is {report}." if report else message
        # An error during the start becomes the exception.
        wanted = self.address or level < logging.ERROR
        if wanted and not self._stopped and level >= _LEVELS[self._config.server.log_level.upper()]:
            with contextlib.suppress(Exception):
                _logger.log(level, "%s", " ".join([message, *(f"{name}={value}" for name, value in fields.items())]))
        if fields.get("lifecycle") == "serve":
            self._failure = ""
            if not self.address:
                self.http_address, self.address = fields["http"], fields["grpc"]

    def _ending(self) -> str:
        exit = self._child.exit() if self._child else "did not start"
        return "\n".join([f"{exit}.", *([] if self._failure else self._other_output)])


def _wait(is_over: Callable[[], object], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while not is_over() and time.monotonic() < deadline:
        time.sleep(0.005)
