"""What a real server does not readily show: bugs, the quiet default, and tracing's other settings."""

import asyncio
import http.server
import subprocess
import sys
import threading

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from structlog.testing import capture_logs

from phalanx import errors
from phalanx.protos import inference_pb2 as pb
from phalanx.scheduler.api.grpc import records
from phalanx.scheduler.config import ServerConfig
from phalanx.scheduler.telemetry.call_log import CallLog
from phalanx.scheduler.telemetry.counters import Counters
from phalanx.scheduler.telemetry.tracing import Tracer

PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


@pytest.mark.parametrize(
    ("error", "is_accepted", "outcome", "levels"),
    [
        (errors.InvalidRequestError(), False, "invalid", []),
        (errors.OverloadedError(), False, "overloaded", []),
        (errors.UnavailableError(), False, "unavailable", []),
        (errors.DeadlineError(), True, "timeout", []),
        (errors.UnavailableError(), True, "failed", ["info"]),
        (errors.QuarantinedError(), True, "quarantined", ["info"]),
        (KeyError(), False, "failed", ["error"]),
    ],
)
def test_by_default_only_the_servers_failures_are_logged(error, is_accepted, outcome, levels):
    counters = Counters()
    records = CallLog(ServerConfig(), counters)
    with capture_logs() as lines, pytest.raises(type(error)), records.open("grpc", "/", (), True) as record:
        record.is_accepted = is_accepted
        raise error
    assert [line["log_level"] for line in lines] == levels
    assert {key: count for key, count in counters.requests.items() if count} == {("grpc", outcome): 1}
    assert counters.open_requests == 0


def test_a_bug_in_a_grpc_call_is_internal_and_has_the_id():
    async def method(_, context):
        request = pb.GenerateRequest(request_id="mine")
        async with records.recorded(CallLog(ServerConfig(), Counters()), "/s/Generate", context, request):
            raise KeyError("private")

    async def call():
        handler = grpc.method_handlers_generic_handler("s", {"Generate": grpc.unary_unary_rpc_method_handler(method)})
        server = grpc.aio.server(handlers=[handler])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
                await channel.unary_unary("/s/Generate")(b"")
        finally:
            await server.stop(0)

    with capture_logs() as lines, pytest.raises(grpc.RpcError) as caught:
        asyncio.run(call())
    assert (caught.value.code(), caught.value.trailing_metadata()["x-request-id"]) == (grpc.StatusCode.INTERNAL, "mine")
    assert "private" not in caught.value.details()
    assert [type(line["exc_info"]) for line in lines] == [KeyError]


def test_spans_go_over_http_are_flushed_at_the_end_and_follow_the_callers_sampling(monkeypatch):
    received = []

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            received.append((self.path, ExportTraceServiceRequest.FromString(body)))
            self.send_response(200)
            self.end_headers()

    monkeypatch.setenv(PROTOCOL, "http/protobuf")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "renamed")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        thread = threading.Thread(target=receiver.handle_request, daemon=True)
        thread.start()
        tracer = Tracer(f"http://127.0.0.1:{receiver.server_port}", "fake", [])
        records = CallLog(ServerConfig(), Counters())
        records.trace = tracer.trace
        for trace_id, flags in (("a" * 32, "00"), ("b" * 32, "01")):
            with records.open("openai", "/", [("traceparent", f"00-{trace_id}-{'c' * 16}-{flags}")], True):
                pass
        tracer.close()
        thread.join(4)
    ((path, request),) = received
    (batch,) = request.resource_spans
    assert (path, [span.trace_id.hex() for span in batch.scope_spans[0].spans]) == ("/v1/traces", ["b" * 32])
    assert {a.key: a.value.string_value for a in batch.resource.attributes}["service.name"] == "renamed"


@pytest.mark.parametrize(
    ("protocol", "endpoint", "words"),
    [
        ("grpc", "ftp://127.0.0.1", "grpc://collector:4317"),
        ("grpc", "127.0.0.1:port", "grpc://collector:4317"),
        ("http/protobuf", "grpc://127.0.0.1:4317", "/v1/traces"),
        ("http/json", "http://127.0.0.1:4318", PROTOCOL),
    ],
)
def test_a_bad_endpoint_is_explained(monkeypatch, protocol, endpoint, words):
    monkeypatch.setenv(PROTOCOL, protocol)
    with pytest.raises(errors.ConfigError, match=words):
        Tracer(endpoint, "fake", [])


def test_a_start_imports_neither_library_and_names_the_extra_that_it_lacks():
    program = (
        "import sys; sys.modules['opentelemetry'] = sys.modules['prometheus_client'] = None;"
        "from phalanx.cli import main; sys.exit(main())"
    )
    flags = "--port", "0", "--grpc-port", "0", "--otlp-traces-endpoint", "127.0.0.1:4317"
    command = [sys.executable, "-c", program, "serve", "fake", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "phalanx[tracing]" in done.stderr and "Traceback" not in done.stderr
