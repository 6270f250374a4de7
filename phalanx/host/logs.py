"""structlog on standard error: readable on a terminal, JSON elsewhere, and never blocking."""

import atexit
import contextlib
import logging
import os
import queue
import re
import select
import sys
import threading
import time
from contextvars import ContextVar
from typing import Any, TextIO, cast

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor

LEVELS = ("debug", "info", "warning", "error")
_MOST_REPEATS = 20
_REPEATS_S = 60
_MOST_KINDS = 1000

log: FilteringBoundLogger = structlog.get_logger()
request_id: ContextVar[str] = ContextVar("request_id", default="")
"""Of the request that this task works for, if any. It is added to every line."""


class _Stream:
    """Writes from a thread, and drops lines when that falls behind: a full pipe must not stall a teardown."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._lines: queue.Queue[bytes | None] = queue.Queue(10_000)
        self._thread = threading.Thread(target=self._run, name="log", daemon=True)
        self._thread.start()
        atexit.register(self._close)

    def write(self, text: str) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(text.encode(errors="backslashreplace"))

    def flush(self) -> None:
        """Lines are written as soon as they can be."""

    def _run(self) -> None:
        while (line := self._lines.get()) is not None:
            with contextlib.suppress(OSError):
                while line:
                    select.select([], [self._fd], [])
                    line = line[os.write(self._fd, line) :]

    def _close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(None)
        self._thread.join(0.25)


class _Repeats:
    """Thins warnings and errors that differ only in numbers. The next one that is written says how many were not."""

    def __init__(self) -> None:
        self._kinds: dict[str, tuple[float, int]] = {}
        """When each kind's period began, and its lines since."""
        self._lock = threading.RLock()

    def of_ours(self, _logger: object, method: str, event: EventDict) -> EventDict:
        # Each line about the group is wanted, and restarts have their own limit.
        if method in ("debug", "info") or "epoch" in event:
            return event
        if (fields := self._count(f"{event['event']} {type(event.get('exc_info')).__name__}")) is None:
            raise structlog.DropEvent
        return {**event, **fields}

    def of_libraries(self, record: logging.LogRecord) -> bool:
        fields = self._count(f"{record.name} {record.getMessage()}")
        vars(record).update(fields or {})
        return fields is not None

    def _count(self, message: str) -> dict[str, int] | None:
        """Fields to add to the line, or None to drop it."""
        kind, now = re.sub(r"0x[0-9a-f]+|\d+", "", message[:200].partition("\n")[0]), time.monotonic()
        with self._lock:
            began_at, count = self._kinds.pop(kind, (now, 0))
            is_over = now - began_at >= _REPEATS_S
            self._kinds[kind] = (now, 1) if is_over else (began_at, count + 1)
            if len(self._kinds) > _MOST_KINDS:
                del self._kinds[next(iter(self._kinds))]
        if is_over and count > _MOST_REPEATS:
            return {"repeats_dropped": count - _MOST_REPEATS}
        return {} if is_over or count < _MOST_REPEATS else None


def configure(level: str, **context: Any) -> None:
    """Sets up this process's log, and that of the libraries in it. `context` is added to every line."""
    stream = cast(TextIO, _Stream(sys.stderr.fileno()))
    terminal, repeats = sys.stderr.isatty(), _Repeats()
    processors: list[Processor] = [
        lambda _logger, _method, event: {**event, **context},
        lambda _logger, _method, event: {**event, "request_id": request_id.get()} if request_id.get() else event,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S" if terminal else "iso", utc=not terminal),
        structlog.processors.format_exc_info,
    ]
    renderer: Processor = structlog.processors.JSONRenderer()
    if terminal:
        renderer = structlog.dev.ConsoleRenderer(
            colors="NO_COLOR" not in os.environ, sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        )
    structlog.configure(
        processors=[repeats.of_ours, *processors, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(stream),
    )
    handler = logging.StreamHandler(stream)
    handler.addFilter(repeats.of_libraries)
    foreign: list[Processor] = [structlog.stdlib.ExtraAdder(["repeats_dropped"]), *processors]
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=foreign))
    logging.basicConfig(handlers=[handler], level=logging.ERROR if level == "error" else logging.WARNING, force=True)
    logging.captureWarnings(True)
