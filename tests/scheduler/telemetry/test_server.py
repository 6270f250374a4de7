"""One real server, with a key, a standby and a collector, seen through its metrics, its log and its traces."""

import http.client
import json
import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families
from smg_grpc_proto.generated import vllm_engine_pb2, vllm_engine_pb2_grpc

from phalanx.bench.deployment import Deployment
from phalanx.protos import inference_pb2 as pb
from phalanx.protos import inference_pb2_grpc

ROOT = Path(__file__).parents[3]
KEY = ("authorization", "Bearer sesame")
PROMPT = "a secret of forty characters, no shorter"
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
APIS = ("openai", "grpc", "vllm_grpc")


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = {}
        self.server = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self.server)
        self.port = self.server.add_insecure_port("127.0.0.1:0")
        self.server.start()

    def Export(self, request, context):
        for span in (s for batch in request.resource_spans for scope in batch.scope_spans for s in scope.spans):
            self.spans[attributes(span)["gen_ai.request.id"]] = span
        return trace_service_pb2.ExportTraceServiceResponse()


def attributes(span):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes}


class Scrape:
    def __init__(self, server):
        status, _, text = fetch(server, "/metrics")
        assert status == 200
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        values = [s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        assert values, (name, labels)
        return sum(values)


def growth(server):
    before = Scrape(server)
    return lambda name, **labels: Scrape(server)(name, **labels) - before(name, **labels)


def begin(server, path, body=None, headers=(KEY,)):
    connection = http.client.HTTPConnection(server.address("http"), timeout=60)
    connection.request("POST" if body else "GET", path, body and json.dumps(body), dict(headers))
    return connection


def fetch(server, path, body=None, headers=(KEY,)):
    connection = begin(server, path, body, headers)
    response = connection.getresponse()
    reply = response.status, response.headers["x-request-id"], response.read().decode()
    connection.close()
    return reply


def open_stream(channel, api, headers=(KEY,), max_tokens=None, request_id="", prompt=PROMPT):
    sampling = {"max_tokens": max_tokens, "ignore_eos": True}
    if api == "grpc":
        request = pb.GenerateRequest(prompt=prompt, sampling=sampling, request_id=request_id)
        return inference_pb2_grpc.InferenceServiceStub(channel).GenerateStream(request, metadata=headers)
    request = vllm_engine_pb2.GenerateRequest(text=prompt, sampling_params=sampling, stream=True, request_id=request_id)
    return vllm_engine_pb2_grpc.VllmEngineStub(channel).Generate(request, metadata=headers)


def generate(server, api, headers=(KEY,), prompt=PROMPT):
    """Whether it made its five tokens, and the id in the reply."""
    if api == "openai":
        body = {"prompt": prompt, "max_tokens": 5, "ignore_eos": True}
        status, request_id, _ = fetch(server, "/v1/completions", body, headers)
        return status == 200, request_id
    with grpc.insecure_channel(server.address("grpc")) as channel:
        call = open_stream(channel, api, headers, 5, prompt=prompt)
        try:
            list(call)
        except grpc.RpcError:
            assert not call.initial_metadata()
        return call.code() == grpc.StatusCode.OK, dict(call.trailing_metadata())["x-request-id"]


def wait_idle(server):
    server.wait_for(lambda: Scrape(server)("phalanx_requests_open") == 0, "every request to end", 30)


@pytest.fixture(scope="module")
def collector():
    collector = Collector()
    yield collector
    collector.server.stop(0)


@pytest.fixture(scope="module")
def server(tiny, collector):
    with Deployment({"OTEL_BSP_SCHEDULE_DELAY": "50"}) as deployment:
        server = deployment.serve(
            *(tiny, "--device", "cpu", "--standby", 1, "--api-key", "sesame", "--served-model-name", "tiny"),
            *("--max-model-len", 8000, "--num-gpu-blocks-override", 600, "--max-num-seqs", 8, "--log-level", "info"),
            *("--enable-log-requests", "--otlp-traces-endpoint", f"grpc://127.0.0.1:{collector.port}"),
        )
        server.at_start = Scrape(server)
        server.wait_serving()
        yield server


def test_metrics_answer_from_the_start_and_need_the_key(server):
    assert server.at_start("phalanx_state", state="starting") == 1
    assert server.at_start("phalanx_ready") == server.at_start("vllm:kv_cache_usage_perc") == 0
    assert Scrape(server)("phalanx_ready", model_name="tiny") == 1
    assert Scrape(server)("vllm:cache_config_info", block_size="16", num_gpu_blocks="600", engine="0") == 1
    assert fetch(server, "/metrics", headers=())[0] == 401


@pytest.mark.parametrize("api", APIS)
def test_a_request_is_counted_logged_and_traced(server, collector, api):
    prompt, grown = f"{api:10}{PROMPT[10:]}", growth(server)
    assert generate(server, api, prompt=prompt)[0]
    headers = KEY, ("x-request-id", f"mine-{api}"), ("traceparent", f"00-{TRACE}-{PARENT}-01")
    assert generate(server, api, headers, prompt) == (True, f"mine-{api}")

    line = server.logged(request_id=f"mine-{api}")
    expected = {"api": api, "outcome": "ok", "prompt_tokens": 40, "cached_tokens": 32, "completion_tokens": 5}
    assert expected.items() <= line.items()
    assert 0 <= line["queue_s"] <= line["first_token_s"] <= line["total_s"]

    assert grown("phalanx_requests_total", api=api, outcome="ok") == grown("phalanx_requests_total") == 2
    assert grown("vllm:request_success_total", finished_reason="length") == 2
    assert grown("vllm:prompt_tokens_total") == grown("vllm:prefix_cache_queries_total") == 80
    assert grown("vllm:prefix_cache_hits_total") == grown("vllm:gpu_prefix_cache_hits_total") == 32
    assert grown("vllm:generation_tokens_total") == 10
    # The samples are random, so they may repeat a pair of tokens and set off a guess. A recovery repeats tokens too.
    guessed, accepted = (grown(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted"))
    assert grown("vllm:iteration_tokens_total_sum") == 40 + 4 + 8 + 4 + guessed - accepted, server.complaints()
    assert grown("vllm:inter_token_latency_seconds_count") == grown("vllm:time_per_output_token_seconds_count") == 8
    assert [grown("vllm:request_generation_tokens_bucket", le=le) for le in ("2.0", "5.0", "+Inf")] == [0, 2, 2]
    phases = [grown(f"vllm:{name}_seconds_sum") for name in ("time_to_first_token", "inter_token_latency")]
    assert 0 < sum(phases) == pytest.approx(grown("vllm:e2e_request_latency_seconds_sum"))

    span = server.wait_for(lambda: collector.spans.get(f"mine-{api}"), "its span", 30)
    assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == ("llm_request", TRACE, PARENT)
    found = attributes(span)
    assert (found["gen_ai.usage.prompt_tokens"], found["gen_ai.usage.completion_tokens"]) == (40, 5)
    assert 0 < found["gen_ai.latency.time_to_first_token"] < found["gen_ai.latency.e2e"]
    assert not span.events


@pytest.mark.parametrize("api", APIS)
def test_a_refusal_has_an_id_and_is_counted(server, api):
    grown, bad_parent = growth(server), ("traceparent", "nonsense")
    for outcome, headers, prompt in [("unauthenticated", (), PROMPT), ("invalid", (KEY, bad_parent), PROMPT * 300)]:
        succeeded, request_id = generate(server, api, headers, prompt)
        assert not succeeded and re.fullmatch("[0-9a-f]{16}", request_id)
        assert server.logged(request_id=request_id)["outcome"] == outcome
        assert grown("phalanx_requests_total", api=api, outcome=outcome) == 1
    assert generate(server, api, (KEY, ("x-request-id", "x" * 5000))) == (False, "x" * 128)


def test_an_id_from_a_body_is_escaped_for_its_header(server):
    body = {"prompt": PROMPT, "max_tokens": 3, "ignore_eos": True, "n": 2, "request_id": "é\r\n"}
    assert fetch(server, "/v1/completions", body)[:2] == (200, "%C3%A9%0D%0A")
    line = server.logged(request_id="é\r\n")
    assert (line["prompt_tokens"], line["completion_tokens"]) == (40, 6)
    with grpc.insecure_channel(server.address("grpc")) as channel:
        call = open_stream(channel, "grpc", (KEY, ("x-request-id", "a proxy's")), 1, "é")
        assert [response.request_id for response in call] == ["é"]
        assert dict(call.trailing_metadata())["x-request-id"] == "%C3%A9"


def test_every_line_and_reply_has_the_id(server):
    headers = KEY, ("x-request-id", "other")
    assert fetch(server, "/tokenize", {"prompt": "a" * 40_000, "novel": 1}, headers)[:2] == (200, "other")
    assert server.logged(field="novel")["request_id"] == "other"
    assert all(fetch(server, path)[1] for path in ("/health", "/nowhere", "/v1/models"))


def test_gauges_return_to_zero_after_100_cancellations(server):
    grown, endless = growth(server), {"prompt": PROMPT, "max_tokens": 7000, "ignore_eos": True}
    with grpc.insecure_channel(server.address("grpc")) as channel:
        calls = [open_stream(channel, api) for api in ("grpc", "vllm_grpc") * 30]
        connections = [begin(server, "/v1/completions", endless | {"stream": i < 20}) for i in range(40)]
        server.wait_status(lambda status: sum(status["requests"].values()) == 100, "a full queue", 30)
        busy = Scrape(server)
        assert busy("vllm:num_requests_running") + busy("vllm:num_requests_waiting") == 100
        assert busy("phalanx_requests_open") == 100 and 1 <= busy("vllm:num_requests_running") <= 8
        assert 0 < busy("vllm:kv_cache_usage_perc") == busy("vllm:gpu_cache_usage_perc") <= 1
        for call in calls:
            call.cancel()
        for connection in connections:
            connection.close()
        wait_idle(server)
    idle = Scrape(server)
    assert [idle(f"vllm:{n}") for n in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")] == [
        0
    ] * 3
    assert grown("phalanx_requests_total", outcome="cancelled") == 100
    assert grown("vllm:request_success_total", finished_reason="abort") == 100
    assert grown("vllm:e2e_request_latency_seconds_count") == 0
    assert server.complaints() == []


def test_a_fault_is_counted_and_traced_and_all_that_monitoring_names_exists(server, collector):
    standby = server.wait_serving(standbys=1)["standbys"][0]["pid"]
    assert Scrape(server)("phalanx_standbys_ready") == Scrape(server)("phalanx_standbys_configured") == 1
    with grpc.insecure_channel(server.address("grpc")) as channel:
        call = open_stream(channel, "grpc", request_id="survivor")
        next(call)
        os.kill(server.worker(0), signal.SIGKILL)
        server.wait_for(lambda: Scrape(server)("phalanx_pause_seconds_count"), "a recovery")
        assert server.worker(0) == standby
        call.cancel()
    after = Scrape(server)
    assert after("phalanx_faults_total") == after("phalanx_faults_total", cause="exited") == 1
    assert (after("phalanx_epoch"), after("phalanx_recovery_seconds_count")) == (2, 1)
    assert after("phalanx_recovery_seconds_sum") == server.logged(event="Recovered")["after_s"]
    assert "request_id" not in server.logged(event="Recovered")
    resumed = server.logged(lifecycle="resume")
    assert after("phalanx_pause_seconds_sum") == resumed["pause_s"]
    assert {phase: after("phalanx_last_pause_seconds", phase=phase) for phase in resumed["phases_s"]} == resumed[
        "phases_s"
    ]
    assert after("phalanx_recovery_tokens_total", outcome="kept") == resumed["kept_tokens"] > 0
    assert 0 < after("phalanx_kv_mirror_blocks_used") <= after("phalanx_kv_mirror_blocks")

    fault, recovery = server.wait_for(lambda: collector.spans.get("survivor"), "its span", 30).events
    assert (fault.name, attributes(fault)) == ("fault", {"epoch": 1, "cause": "exited", "rank": 0})
    assert (recovery.name, attributes(recovery)["epoch"]) == ("recovery", 2)

    for path in ("alerts.yml", "grafana/dashboards/phalanx.json"):
        text = (ROOT / "deploy/monitoring" / path).read_text()
        named = re.findall(r'\b((?:vllm:|phalanx_(?!gateway_)|process_)\w+)(?:{[^}]*?(outcome)="(\w+)")?', text)
        assert len(named) >= 10
        for name, label, value in named:
            after(name, **{label: value} if label else {})
    manual = (ROOT / "docs/monitoring.md").read_text()
    ours = [family for family in after.families if not family.name.startswith("process_")]
    assert {f.name + "_total" * (f.type == "counter") for f in ours} == set(
        re.findall(r"`((?:vllm:|phalanx_(?!gateway_))\w+)`", manual)
    )


def test_a_dead_collector_stalls_nothing_and_a_request_cut_short_is_logged(server, collector):
    collector.server.stop(0).wait()
    with socket.create_server(("127.0.0.1", collector.port)), grpc.insecure_channel(server.address("grpc")) as channel:
        assert all(generate(server, api)[0] for api in APIS)
        call = open_stream(channel, "grpc", request_id="cut")
        next(call)
        server.popen.terminate()
        server.logged(event="Stopping")
        server.popen.terminate()
        with pytest.raises(grpc.RpcError):
            list(call)
        # The exporter alone would go on trying for 10 s.
        assert server.wait(8) == 0
    line = server.logged(request_id="cut")
    assert (line["outcome"], line["error"]) == ("failed", "The server stopped before this request finished.")
    assert PROMPT[10:] not in json.dumps(server.log()) + str(collector.spans)
