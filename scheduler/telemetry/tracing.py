"""OpenTelemetry traces. Only --otlp-traces-endpoint imports this, since it needs the extra `tracing`."""

import os
import threading
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from phalanx import __version__
from phalanx.errors import ConfigError, PhalanxError
from phalanx.scheduler.telemetry.call_log import CallRecord
from phalanx.scheduler.telemetry.group_log import Incident

_PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
_FLUSH_S = 1
_LATENCIES = {
    "total_s": "e2e",
    "queue_s": "time_in_queue",
    "first_token_s": "time_to_first_token",
    "prefill_s": "time_in_model_prefill",
    "decode_s": "time_in_model_decode",
}


class Tracer:
    """Makes a request's span once it has ended. A thread sends spans, and they are dropped when it falls behind."""

    def __init__(self, endpoint: str, model_name: str, incidents: Sequence[Incident]) -> None:
        ours = Resource.create({"service.name": "phalanx", "service.version": __version__})
        # The SDK's own hook would hold up an exit for as long as a dead collector is tried.
        self._provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("phalanx", __version__)
        self._propagator = TraceContextTextMapPropagator()
        self._model_name = model_name
        self._incidents = incidents

    def trace(self, record: CallRecord) -> None:
        offset_ns = time.time_ns() - time.monotonic_ns()
        parent = self._propagator.extract(record.trace_headers, Context())
        start_ns = offset_ns + int(record.arrived_at * 1e9)
        span = self._tracer.start_span("llm_request", parent, SpanKind.SERVER, start_time=start_ns)
        if span.is_recording():
            span.set_attributes(self._attributes(record))
            for incident in self._incidents:
                if incident.at >= record.arrived_at:
                    span.add_event(incident.name, incident.details, offset_ns + int(incident.at * 1e9))
            if error := record.error:
                span.set_status(StatusCode.ERROR, str(error) if isinstance(error, PhalanxError) else None)
                span.set_attribute("error.type", type(error).__name__)
        span.end()

    def close(self) -> None:
        flush = threading.Thread(target=self._provider.shutdown, name="traces", daemon=True)
        flush.start()
        flush.join(_FLUSH_S)

    def _attributes(self, record: CallRecord) -> dict[str, Any]:
        counts, times = record.counts(), record.times()
        attributes: dict[str, Any] = {
            "gen_ai.request.id": record.short_id,
            "gen_ai.response.model": record.model or self._model_name,
            "gen_ai.response.finish_reasons": record.finish_reasons,
            "gen_ai.usage.prompt_tokens": counts["prompt_tokens"],
            "gen_ai.usage.completion_tokens": counts["completion_tokens"],
            "gen_ai.usage.num_sequences": len(record.timings),
            **{f"gen_ai.latency.{_LATENCIES[name]}": value for name, value in times.items()},
            "phalanx.api": record.api,
            "phalanx.outcome": record.outcome,
        }
        if record.tenant:
            attributes["phalanx.tenant"] = record.tenant
        if "decode_s" in times:
            attributes["gen_ai.latency.time_in_model_inference"] = times["prefill_s"] + times["decode_s"]
        if sampling := record.sampling:
            attributes["gen_ai.request.n"] = sampling.n
            attributes["gen_ai.request.temperature"] = float(sampling.temperature)
            attributes["gen_ai.request.top_p"] = float(sampling.top_p)
            if sampling.max_tokens:
                attributes["gen_ai.request.max_tokens"] = sampling.max_tokens
        return attributes


def _exporter(endpoint: str) -> SpanExporter:
    protocol = os.environ.get(_PROTOCOL) or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") or "grpc"
    if protocol not in ("grpc", "http/protobuf"):
        raise ConfigError(f"The OTLP protocol is {protocol!r}; set {_PROTOCOL} to grpc or http/protobuf.")
    schemes = ("grpc", "http", "https") if protocol == "grpc" else ("http", "https")
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"grpc://{endpoint}")
        is_valid = url.scheme in schemes and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        example = "grpc://collector:4317" if protocol == "grpc" else "http://collector:4318/v1/traces"
        raise ConfigError(f"--otlp-traces-endpoint must be a URL such as {example}.")

    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter

        return GrpcExporter(url.geturl(), insecure=url.scheme != "https")
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter

    return HttpExporter(url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl())
