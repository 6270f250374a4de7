"""structlog on standard error: readable on a terminal, JSON elsewhere, and never blocking."""

import atexit
import contextlib
import logging
import os
import queue
import select
import sys
import threading
from contextvars import ContextVar
from typing import Any, TextIO, cast

import structlog
from structlog.typing import FilteringBoundLogger, Processor

LEVELS = ("debug", "info", "warning", "error")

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


def configure(level: str, **context: Any) -> None:
    """Sets up this process's log, and that of the libraries in it. `context` is added to every line."""
    stream = cast(TextIO, _Stream(sys.stderr.fileno()))
    terminal = sys.stderr.isatty()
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
        processors=[*processors, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(stream),
    )
    handler = logging.StreamHandler(stream)
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=processors))
    logging.basicConfig(handlers=[handler], level=logging.ERROR if level == "error" else logging.WARNING, force=True)
    logging.captureWarnings(True)
