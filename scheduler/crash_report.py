"""Crash reports. They come from the scheduler's own state, so they need nothing of the shard that failed."""

import contextlib
import dataclasses
import json
import os
import platform
import threading
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import grpc

from phalanx import __version__
from phalanx.flags import without_secrets
from phalanx.logs import log
from phalanx.scheduler.batch import Chunk
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine import Step
from phalanx.scheduler.events import Report

FORMAT_VERSION = 1


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def describe_steps(steps: Sequence[Step], with_prompts: bool) -> list[dict[str, Any]]:
    # These are the user's text too.
    withheld = {} if with_prompts else {"stop": None, "constraint": None}

    def describe(chunk: Chunk) -> dict[str, Any]:
        request = chunk.sequence.request
        described = {
            "request_id": request.id,
            "prompt_tokens": len(request.prompt),
            "output_tokens": len(chunk.sequence.tokens) - len(request.prompt),
            "positions": [chunk.start, chunk.stop],
            "sampling": dataclasses.asdict(request.sampling) | {"seed": request.seed} | withheld,
        }
        return described | ({"prompt_token_ids": list(request.prompt)} if with_prompts else {})

    return [
        {"step": step.number, "answered_by": sorted(step.results), "batch": [describe(chunk) for chunk in step.batch]}
        for step in steps
    ]


class CrashReports:
    """Writes on threads of their own: a full, read-only or hung directory must not hold up a teardown."""

    def __init__(self, config: Config, run_id: str) -> None:
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        self._directory = Path(os.path.expanduser(config.crash_dir or f"{state}/phalanx/crashes")).absolute()
        self._config = config
        self._run_id = run_id
        self._writers: list[threading.Thread] = []

    def write(self, report: Report, timeline: list[dict[str, Any]], decode: Callable[[list[int]], str]) -> Path:
        """Returns at once, with the path that the report will have."""
        content = {
            "format_version": FORMAT_VERSION,
            "time": timestamp(),
            "run_id": self._run_id,
            "fault": dataclasses.asdict(report.fault),
            "outcome": report.outcome,
            **report.details,
            "timeline": timeline,
            "config": without_secrets(Config, dataclasses.asdict(self._config)),
            "versions": {"phalanx": __version__, "python": platform.python_version(), "grpcio": grpc.__version__},
        }
        name = f"crash-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{self._run_id}-{report.details['epoch']}.json"
        writer = threading.Thread(target=_write, args=(self._directory / name, content, decode), daemon=True)
        self._writers = [*filter(threading.Thread.is_alive, self._writers), writer]
        writer.start()
        return self._directory / name

    def wait(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        for writer in self._writers:
            writer.join(max(0, deadline - time.monotonic()))


def _write(path: Path, content: dict[str, Any], decode: Callable[[list[int]], str]) -> None:
    for step in content["steps_in_flight"]:
        for chunk in step["batch"]:
            if "prompt_token_ids" in chunk:
                chunk["prompt"] = decode(chunk["prompt_token_ids"])
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            json.dump(content, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        partial.rename(path)
    except OSError as error:
        log.warning("Cannot write the crash report; check --crash-dir", path=str(path), reason=error.strerror)
        with contextlib.suppress(OSError):
            partial.unlink()
