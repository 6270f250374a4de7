"""Child processes that cannot outlive their parent."""

import asyncio
import atexit
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
PARENT_PID_VARIABLE = "_PHALANX_PARENT_PID"
_PR_SET_PDEATHSIG = 1


class Child:
    """A Python module run as a child, which must call `bind_to_parent` first.

    Create it on the event loop's thread: the kernel kills the child when the thread that started it ends.
    """

    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        pass_fds: Sequence[int],
        environment: Mapping[str, str] = os.environ,
        **popen_options: Any,
    ) -> None:
        # Blocked from before the exec, so that a Ctrl-C cannot catch the child while Python starts.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *arguments],
                pass_fds=pass_fds,
                env={**environment, PARENT_PID_VARIABLE: str(os.getpid())},
                **{"stdin": subprocess.DEVNULL, **popen_options},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.pid = self._process.pid
        self._cpu_ticks = -1

    def kill(self) -> None:
        self._process.kill()

    def exit(self) -> str:
        """How the child ended, as the rest of a sentence; empty while it runs."""
        code = self._process.poll()
        if code is None:
            return ""
        if code >= 0:
            return f"exited with code {code}"
        return f"was killed by {signal.Signals(-code).name if -code < signal.SIGRTMIN else f'signal {-code}'}"

    @property
    def succeeded(self) -> bool:
        return self._process.poll() == 0

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    async def wait(self, timeout_s: float) -> str:
        """Like `exit`, after waiting a while for it. Polls, as sandboxed kernels have no pidfd."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout_s
        while not self.exit() and loop.time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.002)
        return self.exit()

    def has_run(self) -> bool:
        """Whether it used the CPU since the last call, or is waiting for the CPU or a disk. Needs no GIL of its."""
        previous = self._cpu_ticks
        state, self._cpu_ticks = self._stat()
        # One tick proves nothing: threads that wait for the GIL wake often enough to use that much.
        return state in "RD" or (state == "S" and self._cpu_ticks > previous + 1)

    def is_stopped(self) -> bool:
        return self._stat()[0] in "Tt"

    def _stat(self) -> tuple[str, int]:
        """The main thread's state, and the clock ticks that all threads have used."""
        try:
            fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        except OSError:
            return "X", 0
        return fields[0], int(fields[11]) + int(fields[12])


def bind_to_parent() -> None:
    """Has the kernel kill this process when its parent ends, which works even if it is frozen or stuck.

    Stop signals are ignored: a terminal and systemd send them to every process, and only the parent knows when the
    open requests have drained.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != int(os.environ.pop(PARENT_PID_VARIABLE)):
        os._exit(1)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def on_stop_signals(stop: Callable[[], object]) -> None:
    """Has the event loop call `stop` for each, and unblocks them.

    SIGHUP counts only as a first signal: a closing terminal sends two, and systemd can send one after SIGTERM.
    """
    is_stopping = False

    def on_signal(number: int) -> None:
        nonlocal is_stopping
        if number != signal.SIGHUP or not is_stopping:
            is_stopping = True
            stop()

    for number in _heeded_signals():
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def interrupt_on_stop_signals() -> None:
    """Each raises KeyboardInterrupt, so that a command ends the processes that it started."""
    for number in _heeded_signals() - {signal.SIGINT}:
        signal.signal(number, signal.default_int_handler)


def _heeded_signals() -> set[signal.Signals]:
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return {number for number in STOP_SIGNALS if not (number == signal.SIGHUP and is_under_nohup)}


def exit_without_finalisers(code: Callable[[], int]) -> None:
    """Has the interpreter's exit skip them: gRPC's can wait for ever for a thread that has already been stopped.

    Call it first, so that it acts last: after profilers and the log have written.
    """

    def leave() -> None:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        os._exit(code())

    atexit.register(leave)
