"""The probes, as the doctor sees them. Nothing that they do can make it wait past a deadline."""

import contextlib
import json
import math
import socket
import time
from collections.abc import Mapping
from typing import Any

import psutil

from phalanx.errors import PhalanxError
from phalanx.host.clock import WatchClock
from phalanx.host.frames import FrameBuffer, frame
from phalanx.host.processes import Child

_POLL_S = 0.01
_FROZEN_S = 2
_EXIT_S = 10
_AFTER_ERROR_S = 10
"""The time that the other ranks have once one has failed, since they may be waiting for it."""


class ProbeError(PhalanxError):
    """A rank raised an error. All ranks are still in step, and can take another task."""


class ProbeLostError(PhalanxError):
    """A rank ended, froze or ran out of time, or left its peers waiting. The ranks can only be closed."""


class _Rank:
    def __init__(self, number: int) -> None:
        self.wire, theirs = socket.socketpair()
        with theirs:
            self.child = Child("phalanx.doctor.probe", [str(theirs.fileno())], [theirs.fileno()])
        self.wire.setblocking(False)
        self.name = f"rank {number} (pid {self.child.pid})"
        self._received = FrameBuffer()

    def send(self, task: str, arguments: Mapping[str, Any]) -> None:
        # If it has ended, the wait for its answer will say how.
        with contextlib.suppress(ConnectionError):
            self.wire.sendall(frame(0, json.dumps([task, arguments]).encode()))

    def answer(self) -> dict[str, Any] | None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            for answer in self._received.feed(self.wire.recv(1 << 16)):
                return dict(json.loads(answer.payload))
        return None


class Ranks:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._ranks: list[_Rank] = []

    def grow(self, size: int) -> None:
        while len(self._ranks) < size:
            self._ranks.append(_Rank(len(self._ranks)))

    def ask(self, phase: str, task: str, *, ranked: bool = False, **arguments: Any) -> list[Any]:
        """Each rank's result of a task. `phase` follows "while" in errors, and `ranked` adds the argument `rank`."""
        for number, rank in enumerate(self._ranks):
            rank.send(task, arguments | ({"rank": number} if ranked else {}))
        clock = WatchClock(1)
        answers: dict[_Rank, dict[str, Any]] = {}
        running_at = dict.fromkeys(self._ranks, 0.0)
        failed_at = math.inf
        while waiting := [rank for rank in self._ranks if rank not in answers]:
            time.sleep(_POLL_S)
            now = clock()
            for rank in waiting:
                if answer := rank.answer():
                    answers[rank] = answer
                    failed_at = min(failed_at, now) if "error" in answer else failed_at
                elif exit := rank.child.exit():
                    raise ProbeLostError(f"{rank.name} {exit} while {phase}")
                elif not rank.child.is_stopped():
                    running_at[rank] = now
                elif now - running_at[rank] > _FROZEN_S:
                    raise ProbeLostError(f"{rank.name} froze while {phase}: a signal or a debugger stopped it")
            limit_s = min(self._timeout_s, failed_at + _AFTER_ERROR_S)
            if now > limit_s and (late := [rank.name for rank in waiting if rank not in answers]):
                lateness = f"{', '.join(late)} did not finish {phase} in {limit_s:.0f} s"
                raise ProbeLostError("\n".join([*_errors(answers, phase), lateness]))
        if errors := _errors(answers, phase):
            raise ProbeError("\n".join(errors))
        return [answers[rank]["result"] for rank in self._ranks]

    def close(self) -> list[str]:
        """Kills the probes and their compilers. Returns those that even this did not end, as in a stuck driver."""
        ranks, self._ranks = self._ranks, []
        compilers = []
        for rank in ranks:
            with contextlib.suppress(psutil.Error):
                compilers += [] if rank.child.exit() else psutil.Process(rank.child.pid).children(recursive=True)
            rank.child.kill()
            rank.wire.close()
        for compiler in compilers:
            with contextlib.suppress(psutil.Error):
                compiler.kill()
        clock = WatchClock(1)
        while (left := [rank.name for rank in ranks if not rank.child.exit()]) and clock() < _EXIT_S:
            time.sleep(_POLL_S)
        return left


def _errors(answers: Mapping[_Rank, Mapping[str, Any]], phase: str) -> list[str]:
    """In the order in which they came, and each text once."""
    names: dict[str, list[str]] = {}
    for rank, answer in answers.items():
        if "error" in answer:
            names.setdefault(answer["error"].strip(), []).append(rank.name)
    return [f"{', '.join(ranks)} failed while {phase}: {error}" for error, ranks in names.items()]
