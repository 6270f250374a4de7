"""Real Phalanx processes, with their logs, and a record of what they leave behind."""

import contextlib
import http.client
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil

from phalanx.client import Client
from phalanx.errors import PhalanxError, UnavailableError
from phalanx.net.api_keys import VLLM_KEY_VARIABLE, first_key, key_words
from phalanx.net.status import read_status

T = TypeVar("T")
P = TypeVar("P", bound="Process")

_MARKER = "_PHALANX_DEPLOYMENT"
SHARD_SECRET = secrets.token_hex(16)
_SHARED_MEMORY = Path("/dev/shm")


def wait_for(condition: Callable[[], T | None], what: str, timeout_s: float = 120, every_s: float = 0.02) -> T:
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise PhalanxError(f"Gave up after {timeout_s:g} s of waiting for {what}.")
        time.sleep(every_s)
    return result


_reservations: list[socket.socket] = []


def reserve_port() -> int:
    """A loopback port that refuses connections until a server is told to listen on it.

    It stays bound for as long as this process lives. A port that was merely found free can go to the next server that
    asks for any port.
    """
    _reservations.append(reservation := socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return int(reservation.getsockname()[1])


class Process:
    """One `phalanx` command, in a process group of its own."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log_path: Path) -> None:
        self._log_path = log_path
        self.started_at = time.time()
        with log_path.open("wb") as log:
            self.popen = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )
        self.pid = self.popen.pid

    def log(self, **having: object) -> list[dict[str, Any]]:
        """The lines so far that have these values. One that is not JSON has the level "raw"."""
        lines = []
        for line in self._log_path.read_text(errors="replace").split("\n")[:-1]:
            try:
                lines.append({**json.loads(line)})
            except (ValueError, TypeError):
                lines.append({"level": "raw", "event": line})
        return [line for line in lines if having.items() <= line.items()]

    def log_bytes(self) -> int:
        return self._log_path.stat().st_size

    def complaints(self) -> list[dict[str, Any]]:
        return [line for line in self.log() if line["level"] not in ("debug", "info")]

    def wait_for(self, condition: Callable[[], T | None], what: str, timeout_s: float = 120) -> T:
        """Fails at once, with the process's own words, if it exits first."""

        def checked() -> T | None:
            exited = self.popen.poll() is not None
            if not (result := condition()) and exited:
                said = "; ".join(line["event"] for line in self.complaints()) or "nothing"
                raise PhalanxError(
                    f"The server exited with code {self.popen.returncode} before {what}. It said: {said}"
                )
            return result

        return wait_for(checked, what, timeout_s)

    def logged(self, **having: object) -> dict[str, Any]:
        return self.wait_for(lambda: self.log(**having), f"logging {having}")[0]

    def wait(self, timeout_s: float = 120) -> int:
        wait_for(lambda: self.popen.poll() is not None, "the process to exit", timeout_s, every_s=0.005)
        return self.popen.returncode


class Server(Process):
    """`phalanx serve`, `phalanx scheduler` or `phalanx gateway`."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log_path: Path) -> None:
        super().__init__(command, environment, log_path)
        self._addresses: dict[str, Any] | None = None
        words = [part for word in command for part in (word.split("=", 1) if word.startswith("--") else [word])]
        keys = words[words.index("--api-key") + 1 :] if "--api-key" in words else []
        keys += key_words(environment.get("PHALANX_API_KEY", "")) + environment.get(VLLM_KEY_VARIABLE, "").split()
        self.api_key = first_key(keys)

    def address(self, api: str) -> str:
        self._addresses = self._addresses or self.logged(event="Starting")
        return str(self._addresses[api])

    def client(self) -> Client:
        """It makes no second attempt, so that what the server does is seen."""
        return Client(self.address("grpc"), api_key=self.api_key, failover_s=0)

    def status(self) -> dict[str, Any]:
        return read_status(self.address("http"), timeout_s=30, api_key=self.api_key)

    def metric(self, name: str) -> float:
        """The sum of the samples that have this name, whatever their labels."""
        headers = {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        with contextlib.closing(http.client.HTTPConnection(self.address("http"), timeout=30)) as connection:
            connection.request("GET", "/metrics", headers=headers)
            lines = connection.getresponse().read().decode().splitlines()
        if not (samples := [line for line in lines if line.startswith((f"{name} ", f"{name}{{"))]):
            raise PhalanxError(f"The server at {self.address('http')} has no metric {name}.")
        return sum(float(sample.rpartition(" ")[2]) for sample in samples)

    def wait_status(
        self, holds: Callable[[dict[str, Any]], object], what: str, timeout_s: float = 600
    ) -> dict[str, Any]:
        def check() -> dict[str, Any] | None:
            with contextlib.suppress(UnavailableError):
                if holds(status := self.status()):
                    return status
            return None

        return self.wait_for(check, what, timeout_s)

    def wait_serving(self, epoch: int = 1, standbys: int = 0, timeout_s: float = 600) -> dict[str, Any]:
        def serving(status: dict[str, Any]) -> bool:
            idle = sum(standby["state"] == "idle" for standby in status["standbys"])
            return status["state"] == "serving" and status["epoch"] >= epoch and idle >= standbys

        return self.wait_status(serving, f"serving epoch {epoch}", timeout_s)

    def worker(self, rank: int) -> int:
        return int(self.status()["shards"][rank]["pid"])


def restore_signals_for_children() -> None:
    """A shell's `&` and nohup have signals ignored, and children inherit that. They do not inherit a handler."""
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


class Deployment:
    """Everything started through it, however indirectly, is found by a mark in its environment and ends with it."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        if threading.current_thread() is threading.main_thread():
            restore_signals_for_children()
        self.folder = Path(tempfile.mkdtemp(prefix="phalanx-bench-"))
        self.crash_dir = self.folder / "crashes"
        self._scratch = self.folder / "tmp"
        self._scratch.mkdir()
        self._mark = secrets.token_hex(8)
        self._shared_before = set(_SHARED_MEMORY.glob("*"))
        self._started: list[Process] = []
        self.environment = {
            **os.environ,
            **(environment or {}),
            _MARKER: self._mark,
            "TMPDIR": str(self._scratch),
            "PHALANX_CRASH_DIR": str(self.crash_dir),
            "PHALANX_LOG_LEVEL": "debug",
            "PHALANX_SHARD_SECRET": SHARD_SECRET,
            "PHALANX_PORT": "0",
            "PHALANX_GRPC_PORT": "0",
        }

    def serve(self, model: str | Path, *flags: object, prefix: Sequence[str] = ()) -> Server:
        return self._start(Server, ["serve", model, *flags], prefix)

    def scheduler(self, model: str | Path, shards: Sequence[str], *flags: object) -> Server:
        return self._start(Server, ["scheduler", model, "--shards", ",".join(shards), *flags])

    def gateway(self, replicas: Sequence[str], *flags: object) -> Server:
        return self._start(Server, ["gateway", "--replicas", ",".join(replicas), *flags])

    def shard(self, listen: str = "127.0.0.1:0", prefix: Sequence[str] = ()) -> Process:
        return self._start(Process, ["shard", "--listen", listen], prefix)

    def processes(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARKER) == self._mark:
                    found.append(process)
        return found

    def leftovers(self) -> list[str]:
        files = [*self._scratch.rglob("*"), *set(_SHARED_MEMORY.glob("*")) - self._shared_before]
        return [f"process {process.pid}" for process in self.processes()] + [f"file {path}" for path in files]

    def crash_reports(self) -> list[dict[str, Any]]:
        reports = [json.loads(path.read_text()) for path in self.crash_dir.glob("crash-*.json")]
        return sorted(reports, key=lambda report: report["epoch"])

    def signal_all(self, number: signal.Signals) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def close(self) -> None:
        for process in self._started:
            process.popen.kill()
            process.popen.wait()
        self.signal_all(signal.SIGKILL)
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # The logs go with the folder, and often they alone explain the error.
        for process in self._started if error and not isinstance(error, PhalanxError) else ():
            for line in process.complaints()[-5:]:
                error.add_note(f"Process {process.pid} said: {line['event']}")  # type: ignore[union-attr]
        self.close()

    def _start(self, kind: type[P], arguments: Sequence[object], prefix: Sequence[str] = ()) -> P:
        command = [*prefix, sys.executable, "-P", "-m", "phalanx", *map(str, arguments)]
        process = kind(command, self.environment, self.folder / f"{secrets.token_hex(4)}.log")
        self._started.append(process)
        return process
