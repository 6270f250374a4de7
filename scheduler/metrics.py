"""What /metrics says. It is imported by the first scrape, to spare a start."""

import itertools
import math
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from phalanx import __version__
from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.driver import Driver
from phalanx.scheduler.stats import Histogram

_STATES = ("starting", "serving", "recovering", "draining", "stopping")
_OLDER_NAMES = {
    "vllm:kv_cache_usage_perc": "vllm:gpu_cache_usage_perc",
    "vllm:prefix_cache_queries": "vllm:gpu_prefix_cache_queries",
    "vllm:prefix_cache_hits": "vllm:gpu_prefix_cache_hits",
    "vllm:inter_token_latency_seconds": "vllm:time_per_output_token_seconds",
}

Labels = tuple[tuple[str, str], ...]


def render(driver: Driver) -> bytes:
    """In Prometheus's text format. Call it on the event loop, so that its numbers are of one moment."""
    registry = CollectorRegistry()
    registry.register(_Families(driver))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


class _Families(Collector):
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def collect(self) -> Iterator[Metric]:
        for family in itertools.chain(self._load(), self._latencies(), self._sizes(), self._group()):
            yield family
            if older := _OLDER_NAMES.get(family.name):
                alias = Metric(older, f"An older name of {family.name}.", family.type)
                alias.samples = [s._replace(name=s.name.replace(family.name, older)) for s in family.samples]
                yield alias

    def _load(self) -> Iterator[Metric]:
        config, stats, batcher = self._driver.config, self._driver.stats, self._driver.engine.batcher
        pool, gauge, counter = batcher.pool, self._gauge, self._counter
        yield gauge("vllm:num_requests_running", "Completions that hold KV blocks.", len(batcher.running))
        yield gauge("vllm:num_requests_waiting", "Completions in the queue.", len(batcher.waiting))
        used = (pool.size - pool.free) / max(1, pool.size)
        yield gauge("vllm:kv_cache_usage_perc", "The share of KV blocks that are held, from 0 to 1.", used)
        if pool.size:
            cache = (
                ("block_size", str(BLOCK_SIZE)),
                ("num_gpu_blocks", str(pool.size)),
                ("enable_prefix_caching", str(config.enable_prefix_caching)),
                ("gpu_memory_utilization", str(config.gpu_memory_utilization)),
            )
            yield gauge("vllm:cache_config_info", "The KV cache's settings.", {cache: 1})
        yield counter("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache.", stats.prefix_queries)
        yield counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache.", stats.prefix_hits)
        yield counter("vllm:num_preemptions", "Completions queued again for lack of KV blocks.", batcher.preemptions)
        yield counter("vllm:prompt_tokens", "Tokens of prompts that were prefilled.", stats.prompt_tokens)
        yield counter("vllm:generation_tokens", "Tokens generated.", stats.generation_tokens)
        finishes: dict[Labels, float] = {(("finished_reason", k),): n for k, n in stats.finishes.items()}
        yield counter("vllm:request_success", "Completions that ended, by reason.", finishes)

    def _latencies(self) -> Iterator[Metric]:
        stats = self._driver.stats
        for name, meaning, histogram in (
            ("time_to_first_token", "From arrival to the first token.", stats.first_token_s),
            ("inter_token_latency", "From one token to the next.", stats.inter_token_s),
            ("request_time_per_output_token", "A completion's mean time between tokens.", stats.mean_token_s),
            ("e2e_request_latency", "From arrival to the last token.", stats.end_to_end_s),
            ("request_queue_time", "From being queued to the first step.", stats.queue_s),
            ("request_prefill_time", "From the first step to the first token.", stats.prefill_s),
            ("request_decode_time", "From the first token to the last.", stats.decode_s),
            ("request_inference_time", "From the first step to the last token.", stats.inference_s),
        ):
            yield self._histogram(f"vllm:{name}_seconds", meaning, histogram)

    def _sizes(self) -> Iterator[Metric]:
        stats, placement = self._driver.stats, self._driver.lifecycle.placement
        for name, meaning, histogram in (
            ("vllm:request_prompt_tokens", "A completion's prompt tokens.", stats.prompt_length),
            ("vllm:request_generation_tokens", "A completion's generated tokens.", stats.output_length),
            ("vllm:request_max_num_generation_tokens", "A request's longest completion.", stats.longest_output),
            ("vllm:request_params_max_tokens", "A completion's limit on tokens.", stats.max_tokens),
        ):
            yield self._histogram(name, meaning, histogram, placement.max_model_len if placement else 0)
        yield self._histogram("vllm:request_params_n", "A request's n.", stats.choices)
        yield self._histogram("vllm:iteration_tokens_total", "Tokens computed in a step.", stats.step_tokens)

    def _group(self) -> Iterator[Metric]:
        driver, gauge, counter = self._driver, self._gauge, self._counter
        stats, lifecycle, standbys = driver.stats, driver.lifecycle, driver.lifecycle.roster.standbys
        yield gauge("phalanx_build_info", "The version.", {(("version", __version__),): 1})
        yield gauge("phalanx_ready", "1 while health checks pass.", driver.ready)
        states: dict[Labels, float] = {(("state", state),): state == lifecycle.summary for state in _STATES}
        yield gauge("phalanx_state", "1 for the present state.", states)
        yield gauge("phalanx_epoch", "The number of the present group.", lifecycle.epoch.number)
        faults: dict[Labels, float] = {(("cause", cause.value),): n for cause, n in stats.faults.items()}
        yield counter("phalanx_faults", "Groups lost, by cause.", faults)
        yield self._histogram("phalanx_recovery_seconds", "From finding a fault to serving again.", stats.recovery_s)
        idle = sum(standby.is_in(pb.PHASE_IDLE, lifecycle.epoch) for standby in standbys)
        yield gauge("phalanx_standbys_ready", "Standbys that could take over now.", idle)
        yield gauge("phalanx_standbys_configured", "Shards beyond those of the group.", len(standbys))
        yield gauge("phalanx_requests_open", "Requests that have arrived and not ended.", stats.open_requests)
        requests: dict[Labels, float] = {(("api", a), ("outcome", o)): n for (a, o), n in stats.requests.items()}
        yield counter("phalanx_requests", "Requests that ended, by API and outcome.", requests)

    def _gauge(self, name: str, meaning: str, values: float | Mapping[Labels, float]) -> Metric:
        return self._add(Metric(name, meaning, "gauge"), "", values)

    def _counter(self, name: str, meaning: str, values: float | Mapping[Labels, float]) -> Metric:
        return self._add(Metric(name, meaning, "counter"), "_total", values)

    def _histogram(self, name: str, meaning: str, histogram: Histogram, most: float = math.inf) -> Metric:
        family, totals = Metric(name, meaning, "histogram"), list(itertools.accumulate(histogram.counts))
        buckets = [(bound, total) for bound, total in zip(histogram.bounds, totals, strict=False) if bound <= most]
        self._add(family, "_bucket", {(("le", floatToGoString(b)),): n for b, n in [*buckets, (math.inf, totals[-1])]})
        self._add(family, "_count", totals[-1])
        return self._add(family, "_sum", histogram.sum)

    def _add(self, family: Metric, suffix: str, values: float | Mapping[Labels, float]) -> Metric:
        shared = {"model_name": self._driver.config.model_names[0]}
        if family.name.startswith("vllm:"):
            shared["engine"] = "0"
        for labels, value in values.items() if isinstance(values, Mapping) else [((), values)]:
            family.add_sample(family.name + suffix, shared | dict(labels), float(value))
        return family
