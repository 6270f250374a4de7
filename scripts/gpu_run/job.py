"""A command that can be ended with everything that it started, and that is never waited for without a deadline."""

import contextlib
import os
import secrets
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

_KILL_PATIENCE_S = 1


class Job:
    """Its output goes to a file, because a pipe stays open for as long as any descendant lives."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], folder: Path, output: Path) -> None:
        # Servers leave the process group, and orphans leave the tree, but both keep their environment.
        mark = f"_PHALANX_JOB_{secrets.token_hex(8)}"
        self._mark = mark.encode()
        with output.open("wb") as file:
            self._process = subprocess.Popen(
                command,
                env={**environment, mark: "1"},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                process_group=0,
            )

    def exit_code(self) -> int | None:
        return self._process.poll()

    def interrupt(self) -> None:
        """pytest and the benchmark then stop their servers, and report what they have."""
        self._process.send_signal(signal.SIGINT)

    def kill(self) -> list[int]:
        """Returns the processes that outlast it, as one does that is stuck in a driver."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        deadline = time.monotonic() + _KILL_PATIENCE_S
        while (alive := self._marked()) and time.monotonic() < deadline:
            for pid in alive:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.02)
        self._process.poll()
        return alive

    def _marked(self) -> list[int]:
        found: list[int] = []

        def search() -> None:
            for path in Path("/proc").glob("[0-9]*"):
                with contextlib.suppress(OSError):
                    if self._mark in (path / "environ").read_bytes():
                        found.append(int(path.name))

        # Reading the environment of a process that is stuck in a driver can block for as long as it is stuck.
        thread = threading.Thread(target=search, daemon=True)
        thread.start()
        thread.join(_KILL_PATIENCE_S)
        return list(found)
