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
from itertools import islice
from pathlib import Path
from typing import Any

import grpc

from phalanx import __version__
from phalanx.host.flags import without_secrets
from phalanx.host.logs import log
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.batch import Chunk
from phalanx.scheduler.engine.engine import Step
from phalanx.scheduler.group.events import Report
from phalanx.scheduler.sampling import Sampling

FORMAT_VERSION = 1

_LISTS = ("stop", "stop_token_ids", "logit_bias", "constraint", "bad_words", "allowed_token_ids", "cache_salt")
_MAX_LISTED, _MAX_CHARACTERS, _MAX_PROMPT_TOKENS = 32, 4096, 131_072
_MAX_FOLDER_BYTES = 256 << 20
_MAX_WRITERS = 8
_ABANDONED_S = 60


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def describe_steps(steps: Sequence[Step], with_prompts: bool) -> list[dict[str, Any]]:
    """Small whatever the requests hold: what is long is cut, and given only with the first chunk that has it."""
    seen: set[int] = set()
    tokens_left = _MAX_PROMPT_TOKENS

    def is_new(shared: object) -> bool:
        was_seen = id(shared) in seen
        seen.add(id(shared))
        return not was_seen

    def describe(chunk: Chunk) -> dict[str, Any]:
        nonlocal tokens_left
        request = chunk.sequence.request
        lists = _describe_lists(request.sampling, with_prompts) if is_new(request.shared) else {}
        described = {
            "request_id": request.id,
            "prompt_tokens": len(request.prompt),
            "output_tokens": len(chunk.sequence.output),
            "positions": [chunk.start, chunk.stop],
            "sampling": vars(request.sampling) | {"seed": request.seed} | dict.fromkeys(_LISTS) | lists,
        }
        if with_prompts and is_new(request.prompt):
            described["prompt_token_ids"] = kept = request.prompt[:tokens_left]
            tokens_left -= len(kept)
        return described

    return [
        {
            "step": step.number,
            "steps": step.batch.steps,
            "answered_by": sorted(step.results),
            "batch": [describe(chunk) for chunk in step.batch],
        }
        for step in steps
    ]


def _describe_lists(sampling: Sampling, with_prompts: bool) -> dict[str, Any]:
    lists: dict[str, Any] = {
        "stop_token_ids": sorted(islice(sampling.stop_token_ids, _MAX_LISTED)),
        "stop_token_count": len(sampling.stop_token_ids),
        "logit_bias": dict(islice(sampling.logit_bias.items(), _MAX_LISTED)),
        "logit_bias_count": len(sampling.logit_bias),
    }
    # These are the user's text too.
    if with_prompts:
        lists["stop"] = [stop[:_MAX_LISTED] for stop in sampling.stop]
        if constraint := sampling.constraint:
            lists["constraint"] = {"kind": constraint.kind, "text": constraint.text[:_MAX_CHARACTERS]}
    return lists


class CrashReports:
    """Writes on threads of their own: a full, read-only or hung directory must not hold up a teardown."""

    def __init__(self, config: Config, run_id: str) -> None:
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        self._directory = Path(os.path.expanduser(config.recovery.crash_dir or f"{state}/phalanx/crashes")).absolute()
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
            "config": without_secrets(Config, self._config.flat()),
            "versions": {"phalanx": __version__, "python": platform.python_version(), "grpcio": grpc.__version__},
        }
        name = f"crash-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{self._run_id}-{report.details['epoch']}.json"
        writer = threading.Thread(target=_write, args=(self._directory / name, content, decode), daemon=True)
        self._writers = list(filter(threading.Thread.is_alive, self._writers))
        if len(self._writers) < _MAX_WRITERS:
            self._writers.append(writer)
            writer.start()
        else:
            log.warning("Cannot write the crash report; check --crash-dir", reason="earlier ones are stuck")
        return self._directory / name

    def wait(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        for writer in self._writers:
            writer.join(max(0, deadline - time.monotonic()))


def _write(path: Path, content: dict[str, Any], decode: Callable[[list[int]], str]) -> None:
    for step in content["steps_in_flight"]:
        for chunk in step["batch"]:
            if "prompt_token_ids" in chunk:
                chunk["prompt_token_ids"] = chunk["prompt_token_ids"].tolist()
                chunk["prompt"] = decode(chunk["prompt_token_ids"])
    text = json.dumps(content, indent=2)
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _make_room(path.parent, len(text))
        with open(partial, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.rename(path)
    except OSError as error:
        log.warning("Cannot write the crash report; check --crash-dir", path=str(path), reason=error.strerror)
        with contextlib.suppress(OSError):
            partial.unlink()


def _make_room(folder: Path, needed_bytes: int) -> None:
    """Deletes the oldest reports, and the drafts of writers that died. Other servers may share the folder."""
    for draft in folder.glob(".crash-*.json.partial"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_S:
                draft.unlink()
    # A name begins with its time.
    for report in sorted(folder.glob("crash-*Z-*.json"), reverse=True):
        with contextlib.suppress(OSError):
            needed_bytes += report.stat().st_size
            if needed_bytes > _MAX_FOLDER_BYTES:
                report.unlink()
