"""Each request to any API, from its arrival to its outcome: the one place where it is counted, logged and traced."""

import asyncio
import contextlib
import secrets
import string
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote

from phalanx import errors
from phalanx.host import logs
from phalanx.host.logs import log
from phalanx.scheduler.config import ServerConfig
from phalanx.scheduler.sampling import Sampling
from phalanx.scheduler.telemetry.call_timing import RequestTiming
from phalanx.scheduler.telemetry.counters import Counters
from phalanx.scheduler.telemetry.usage import UsageByTenant

ID_HEADER = "x-request-id"

_LONGEST_ID = 128
_TRACE_HEADERS = ("traceparent", "tracestate")
_OUTCOMES: dict[type, str] = {
    asyncio.CancelledError: "cancelled",
    errors.DeadlineError: "timeout",
    errors.InvalidRequestError: "invalid",
    errors.UnauthenticatedError: "unauthenticated",
    errors.ForbiddenError: "unauthenticated",
    errors.OverloadedError: "overloaded",
    errors.UnavailableError: "unavailable",
    errors.QuarantinedError: "quarantined",
    errors.NotFiniteError: "not_finite",
}


class CallRecord:
    def __init__(self, api: str, route: str, headers: Iterable[tuple[str, Any]]) -> None:
        self.api = api
        self.route = route
        self.tenant = ""
        """The name of the caller's API key. Empty on a server with no keys."""
        self.model = ""
        """Set only on a gateway, which can have several."""
        self.arrived_at = time.monotonic()
        self.trace_headers: dict[str, list[str]] = {}
        self.id = ""
        for name, value in headers:
            if name == ID_HEADER:
                self.id = self.id or value
            elif name in _TRACE_HEADERS:
                self.trace_headers.setdefault(name, []).append(value)
        self.has_header_id = bool(self.id)
        self.id = self.id or secrets.token_hex(8)
        self.sampling: Sampling | None = None
        self.timings: list[RequestTiming] = []
        """One for each request that was queued."""
        self.is_accepted = False
        self.outcome = ""
        self.error: BaseException | None = None
        """Only if it is the server's fault. The messages of the others may quote a prompt."""

    @property
    def short_id(self) -> str:
        """A longer id is refused, and that too is logged and answered."""
        return self.id[:_LONGEST_ID]

    @property
    def header_id(self) -> str:
        return quote(self.short_id, string.punctuation + " ", errors="replace").strip()

    def rename(self, request_id: str | None) -> None:
        """To the id in its body, if there is one."""
        self.id = request_id or self.id
        logs.request_id.set(self.short_id)

    def end(self, outcome: str) -> None:
        """The first ending stands: the rest follow from it."""
        self.outcome = self.outcome or outcome

    def fail(self, error: BaseException) -> None:
        outcome = next((_OUTCOMES[base] for base in type(error).__mro__ if base in _OUTCOMES), "failed")
        if outcome == "unavailable" and self.is_accepted:
            outcome = "failed"
        if outcome in ("failed", "quarantined", "not_finite") and not self.outcome:
            self.error = error
        self.end(outcome)

    def counts(self) -> dict[str, int]:
        """A prompt counts once, however many completions it has."""
        firsts = self.timings[:: self.sampling.n if self.sampling else 1]
        return {
            "prompt_tokens": sum(timing.prompt_tokens for timing in firsts),
            "cached_tokens": sum(min(timing.cached_tokens, timing.prompt_tokens) for timing in firsts),
            "completion_tokens": sum(timing.tokens for timing in self.timings),
        }

    def times(self) -> dict[str, float]:
        """Seconds in each phase that the call reached, from its first request's start to its last one's end."""
        times = {"total_s": time.monotonic() - self.arrived_at}
        if scheduled_at := min((t.scheduled_at for t in self.timings if t.scheduled_at), default=0):
            times["queue_s"] = scheduled_at - self.timings[0].queued_at
        if first_at := min((t.first_token_at for t in self.timings if t.tokens), default=0):
            times["first_token_s"] = first_at - self.arrived_at
            times["prefill_s"] = first_at - scheduled_at
            times["decode_s"] = max(timing.last_token_at for timing in self.timings) - first_at
        return times

    @property
    def finish_reasons(self) -> list[str]:
        return sorted({timing.finish_reason for timing in self.timings} - {""})


_current: ContextVar[CallRecord | None] = ContextVar("call", default=None)


def current_tenant() -> str:
    """Of the call that this task works for."""
    return record.tenant if (record := _current.get()) else ""


def note_model(name: str) -> None:
    """On a gateway: the model that serves the call that this task works for."""
    if record := _current.get():
        record.model = name


class CallLog:
    def __init__(self, config: ServerConfig, counters: Counters) -> None:
        self.trace: Callable[[CallRecord], None] | None = None
        self.usage = UsageByTenant()
        self._counters = counters
        self._logs_all = config.enable_log_requests
        self._logs_any = config.enable_log_requests or config.log_level == "debug"

    @contextlib.contextmanager
    def open(self, api: str, route: str, headers: Iterable[tuple[str, Any]], generates: bool) -> Iterator[CallRecord]:
        """A request that does not generate has its id, and is logged if the server fails it, but is not counted."""
        record = CallRecord(api, route, headers)
        outer, outer_call = logs.request_id.set(record.short_id), _current.set(record)
        self._counters.open_requests += generates
        try:
            yield record
        except BaseException as error:
            record.fail(error)
            raise
        finally:
            self._counters.open_requests -= generates
            record.end("ok" if all(timing.finish_reason for timing in record.timings) else "cancelled")
            if record.error or (generates and self._logs_any):
                self._log(record)
            if generates:
                self._count(record)
                if self.trace:
                    self.trace(record)
            logs.request_id.reset(outer)
            _current.reset(outer_call)

    def _count(self, record: CallRecord) -> None:
        counters = self._counters
        counters.requests[record.api, record.outcome] += 1
        if record.tenant:
            self.usage.add(record.tenant, record.outcome, record.counts())
        if record.outcome in ("cancelled", "timeout"):
            counters.finishes["abort"] += sum(not timing.finish_reason for timing in record.timings)
        elif record.outcome == "ok" and record.sampling and record.timings:
            counters.choices.observe(record.sampling.n)
            counters.longest_output.observe(max(timing.tokens for timing in record.timings))

    def _log(self, record: CallRecord) -> None:
        fields: dict[str, Any] = {"api": record.api, "route": record.route, "outcome": record.outcome}
        fields |= {"tenant": record.tenant} if record.tenant else {}
        fields |= record.counts() | {name: round(value, 4) for name, value in record.times().items()}
        if isinstance(record.error, errors.PhalanxError):
            # The fault behind it has the one error line, however many requests it takes with it.
            log.info("A request failed", **fields, error=str(record.error))
        elif record.error:
            log.error("A request failed", **fields, exc_info=record.error)
        else:
            write = log.info if self._logs_all else log.debug
            write("A request ended", **fields, finish_reasons=record.finish_reasons)
