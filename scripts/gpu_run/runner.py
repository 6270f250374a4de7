"""Runs steps side by side until a deadline, and reports on each as it goes."""

import json
import math
import signal
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpu_run.files import Follower, read_end
from gpu_run.job import Job
from gpu_run.verdicts import FAILED, Verdict, judge_command, judge_tests

Sink = Callable[[str], object]

_POLL_S = 0.1
_RESULT = "Result: "
"""A line of a step's output that starts with this goes into the summary."""
_MOST_ERRORS, _ERROR_LENGTH = 2, 200
_OUTPUT, _RECORDS = "output.txt", "records.jsonl"
# Where a `Deployment` keeps the logs and crash reports of its servers.
_SERVER_FILES = ("phalanx-bench-*/*.log", "phalanx-bench-*/crashes/*.json")


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    is_pytest: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)
    limit_s: float = math.inf
    """The step is interrupted after this long, so that a hang leaves time for the steps after it."""


@dataclass
class _Running:
    step: Step
    job: Job
    folder: Path
    follower: Follower
    started: float
    records: list[dict[str, str]] = field(default_factory=list)
    stopped_for: str = ""
    kill_at: float = math.inf


class Runner:
    """`report` gets verdicts, failures and each step's output as it ends. `log` gets every line as it is written.

    `on_summary` gets the summary whenever that changes. The run is over `limit_s` after the runner was made, plus the
    moment that it takes to kill what is left.
    """

    def __init__(
        self, root: Path, scratch: Path, limit_s: float, report: Sink, log: Sink, on_summary: Sink = lambda _: None
    ) -> None:
        self.verdicts: dict[str, Verdict] = {}
        self._highlights: dict[str, list[str]] = {}
        """The results and first errors of each step so far, in the order in which the steps started."""
        self._on_summary = on_summary
        self._root, self._scratch = root, scratch
        self._report, self._log = report, log
        self._limit_s = limit_s
        self._grace_s = min(15, limit_s / 4)
        self._started = time.monotonic()
        self._stop_reason = ""

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started

    def stop_on_signals(self) -> None:
        def stop(number: int, _: object) -> None:
            self._stop_reason = f"the run was stopped by {signal.Signals(number).name}"
            # Whoever sent it may not wait long before killing this process, which would leave its servers running.
            self._grace_s = min(self._grace_s, 3)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, stop)

    def ask(self, command: Sequence[str], environment: Mapping[str, str], limit_s: float) -> tuple[int | None, str]:
        """A command's exit code and output. The code is None if it did not end in time."""
        output = Path(tempfile.mkdtemp(dir=self._scratch)) / _OUTPUT
        deadline = time.monotonic() + limit_s
        job = Job(command, environment, self._root, output)
        try:
            while job.exit_code() is None and time.monotonic() < deadline and not self._reason_to_stop():
                time.sleep(_POLL_S / 5)
            return job.exit_code(), read_end(output)
        finally:
            job.kill()

    def run(self, steps: Sequence[Step], environment: Mapping[str, str], lanes: int) -> None:
        waiting, running = list(steps), list[_Running]()
        try:
            while waiting or running:
                reason = self._reason_to_stop()
                # A slow step may yet pass, so it is not stopped early. It gives up its lane, in case it has hung.
                busy = sum(time.monotonic() - one.started < self._limit_s / 3 for one in running)
                if waiting and reason:
                    self.conclude(waiting.pop(0).name, Verdict(FAILED, f"not started, as {reason}"))
                elif waiting and busy < lanes:
                    running += self._start(waiting.pop(0), environment)
                else:
                    time.sleep(_POLL_S)
                    running = [one for one in running if not self._tend(one, reason)]
        finally:
            for one in running:
                one.job.kill()

    def conclude(self, name: str, verdict: Verdict, output: str = "") -> None:
        self.verdicts[name] = verdict
        self._report(f"\n=== {_line(name, verdict)} (at {self.elapsed_s:.0f} s)\n{output}")
        self._highlight(name)

    def summary(self) -> str:
        lines = [""]
        for name, highlights in self._highlights.items():
            verdict = self.verdicts.get(name, Verdict("RUNNING"))
            if not verdict.is_empty:
                lines += [_line(name, verdict), *(f"    {text}" for text in highlights)]
        return "\n".join(lines) + "\n"

    def _highlight(self, name: str, *texts: str) -> None:
        self._highlights.setdefault(name, []).extend(texts)
        self._on_summary(self.summary())

    def _reason_to_stop(self) -> str:
        late = self.elapsed_s > self._limit_s - self._grace_s
        return self._stop_reason or (f"the limit of {self._limit_s:g} s was reached" if late else "")

    def _start(self, step: Step, environment: Mapping[str, str]) -> list[_Running]:
        folder, command = Path(tempfile.mkdtemp(dir=self._scratch)), list(step.command)
        if step.is_pytest:
            command += ["-p", "gpu_run.recorder", f"--record-to={folder / _RECORDS}", f"--basetemp={folder / 'pytest'}"]
        self._report(f"Started {step.name}\n")
        self._highlight(step.name)
        try:
            job = Job(command, {**environment, **step.environment, "TMPDIR": str(folder)}, self._root, folder / _OUTPUT)
        except OSError as error:
            self.conclude(step.name, Verdict(FAILED, f"cannot be started: {error}"))
            return []
        return [_Running(step, job, folder, Follower(folder, (_OUTPUT, _RECORDS, *_SERVER_FILES)), time.monotonic())]

    def _tend(self, one: _Running, reason_to_stop: str) -> bool:
        """Returns whether the step is over."""
        code = one.job.exit_code()
        if not reason_to_stop and time.monotonic() - one.started > one.step.limit_s:
            reason_to_stop = f"the step's limit of {one.step.limit_s:.0f} s was reached"
        if code is None and reason_to_stop and not one.stopped_for:
            one.stopped_for, one.kill_at = reason_to_stop, time.monotonic() + self._grace_s
            one.job.interrupt()
        if code is None and time.monotonic() < one.kill_at:
            self._copy_lines(one)
            return False

        survivors = one.job.kill()
        self._copy_lines(one, is_last=True)
        one.follower.close()
        code = -signal.SIGKILL if code is None else code
        verdict = judge_tests(code, one.records) if one.step.is_pytest else judge_command(code)
        if one.stopped_for:
            verdict = Verdict(FAILED, "; ".join(filter(None, [f"not finished, as {one.stopped_for}", verdict.detail])))
        if survivors:
            verdict = Verdict(FAILED, f"SIGKILL has not ended processes {survivors}; {verdict.detail}")
        self.conclude(one.step.name, verdict, read_end(one.folder / _OUTPUT))
        return True

    def _copy_lines(self, one: _Running, is_last: bool = False) -> None:
        lines = []
        for path, line in one.follower.read(is_last):
            if path.name != _RECORDS:
                source = one.step.name if path.name == _OUTPUT else f"{one.step.name} {path.name}"
                lines.append(f"[{source}] {line}\n")
                if path.name == _OUTPUT and line.startswith(_RESULT):
                    self._highlight(one.step.name, line.removeprefix(_RESULT))
            # A kill may have cut the last record short.
            elif line.endswith('"}'):
                one.records.append(record := json.loads(line))
                lines.append(f"[{one.step.name}] {record['outcome']} {record['test']} at {self.elapsed_s:.1f} s\n")
                if record["outcome"] == "failed":
                    self._report(f"\n--- {FAILED} {record['test']}\n{record['text']}\n")
                    if sum(each["outcome"] == "failed" for each in one.records) <= _MOST_ERRORS:
                        self._highlight(one.step.name, _error(record["text"]))
        if lines:
            self._log("".join(lines))


def _error(traceback: str) -> str:
    """pytest marks the lines of an exception with E."""
    marked = [line[1:].strip() for line in traceback.splitlines() if line.startswith("E ")]
    return (" ".join(marked) or traceback.strip().rpartition("\n")[2])[:_ERROR_LENGTH]


def _line(name: str, verdict: Verdict) -> str:
    return f"{verdict.word} {name}" + (f": {verdict.detail}" if verdict.detail else "")
