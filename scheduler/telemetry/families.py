"""Builds Prometheus's metric families, for a scheduler and for a gateway."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from phalanx.scheduler.telemetry.counters import Counters, Histogram
from phalanx.scheduler.telemetry.usage import TenantUsage

_OLDER_NAMES = {
    "vllm:kv_cache_usage_perc": "vllm:gpu_cache_usage_perc",
    "vllm:prefix_cache_queries": "vllm:gpu_prefix_cache_queries",
    "vllm:prefix_cache_hits": "vllm:gpu_prefix_cache_hits",
    "vllm:inter_token_latency_seconds": "vllm:time_per_output_token_seconds",
}

Labels = tuple[tuple[str, str], ...]


def to_text(families: Iterable[Metric]) -> bytes:
    """Families of one name are joined, since the format allows each name once."""
    joined: dict[str, Metric] = {}
    for family in families:
        if (first := joined.setdefault(family.name, family)) is not family:
            first.samples += family.samples
    return generate_latest(_WithOlderNames(joined.values()))


def process_text() -> bytes:
    return generate_latest(ProcessCollector(registry=None))


@dataclass(eq=False)
class _WithOlderNames(Collector):
    families: Iterable[Metric]

    def collect(self) -> Iterator[Metric]:
        for family in self.families:
            yield family
            if older := _OLDER_NAMES.get(family.name):
                alias = Metric(older, f"An older name of {family.name}.", family.type)
                alias.samples = [s._replace(name=s.name.replace(family.name, older)) for s in family.samples]
                yield alias


@dataclass(frozen=True)
class Families:
    """Labels each sample with a model's name, if it has one."""

    model_name: str = ""

    def gauge(self, name: str, meaning: str, values: float | Mapping[Labels, float]) -> Metric:
        return self._add(Metric(name, meaning, "gauge"), "", values)

    def counter(self, name: str, meaning: str, values: float | Mapping[Labels, float]) -> Metric:
        return self._add(Metric(name, meaning, "counter"), "_total", values)

    def histogram(self, name: str, meaning: str, histogram: Histogram, most: float = math.inf) -> Metric:
        family, totals = Metric(name, meaning, "histogram"), list(itertools.accumulate(histogram.counts))
        buckets = [(bound, total) for bound, total in zip(histogram.bounds, totals, strict=False) if bound <= most]
        self._add(family, "_bucket", {(("le", floatToGoString(b)),): n for b, n in [*buckets, (math.inf, totals[-1])]})
        self._add(family, "_count", totals[-1])
        return self._add(family, "_sum", histogram.sum)

    def of_calls(self, counters: Counters) -> Iterator[Metric]:
        yield self.gauge("phalanx_requests_open", "Requests that have arrived and not ended.", counters.open_requests)
        requests: dict[Labels, float] = {(("api", a), ("outcome", o)): n for (a, o), n in counters.requests.items()}
        yield self.counter("phalanx_requests", "Requests that ended, by API and outcome.", requests)

    def of_completions(self, counters: Counters, max_model_len: float) -> Iterator[Metric]:
        counter = self.counter
        yield counter("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache.", counters.prefix_queries)
        yield counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache.", counters.prefix_hits)
        yield counter("vllm:prompt_tokens", "Tokens of prompts that were prefilled.", counters.prompt_tokens)
        yield counter("vllm:generation_tokens", "Tokens generated.", counters.generation_tokens)
        finishes: dict[Labels, float] = {(("finished_reason", k),): n for k, n in counters.finishes.items()}
        yield counter("vllm:request_success", "Completions that ended, by reason.", finishes)
        for name, meaning, histogram in (
            ("time_to_first_token", "From arrival to the first token.", counters.first_token_s),
            ("inter_token_latency", "From one token to the next.", counters.inter_token_s),
            ("request_time_per_output_token", "A completion's mean time between tokens.", counters.mean_token_s),
            ("e2e_request_latency", "From arrival to the last token.", counters.end_to_end_s),
            ("request_queue_time", "From being queued to the first step.", counters.queue_s),
            ("request_prefill_time", "From the first step to the first token.", counters.prefill_s),
            ("request_decode_time", "From the first token to the last.", counters.decode_s),
            ("request_inference_time", "From the first step to the last token.", counters.inference_s),
        ):
            yield self.histogram(f"vllm:{name}_seconds", meaning, histogram)
        for name, meaning, histogram in (
            ("vllm:request_prompt_tokens", "A completion's prompt tokens.", counters.prompt_length),
            ("vllm:request_generation_tokens", "A completion's generated tokens.", counters.output_length),
            ("vllm:request_max_num_generation_tokens", "A request's longest completion.", counters.longest_output),
            ("vllm:request_params_max_tokens", "A completion's limit on tokens.", counters.max_tokens),
        ):
            yield self.histogram(name, meaning, histogram, max_model_len)
        yield self.histogram("vllm:request_params_n", "A request's n.", counters.choices)

    def of_tenants(self, tenants: Mapping[str, TenantUsage]) -> Iterator[Metric]:
        requests: dict[Labels, float] = {}
        tokens: dict[Labels, float] = {}
        for tenant, usage in tenants.items():
            requests |= {(("tenant", tenant), ("outcome", outcome)): n for outcome, n in usage.requests.items()}
            tokens |= {(("tenant", tenant), ("kind", kind)): n for kind, n in usage.tokens.items()}
        yield self.counter("phalanx_tenant_requests", "Requests that ended, by tenant and outcome.", requests)
        yield self.counter("phalanx_tenant_tokens", "The tokens of those requests, by tenant and kind.", tokens)

    def _add(self, family: Metric, suffix: str, values: float | Mapping[Labels, float]) -> Metric:
        shared = {"model_name": self.model_name} if self.model_name else {}
        if family.name.startswith("vllm:"):
            shared["engine"] = "0"
        for labels, value in values.items() if isinstance(values, Mapping) else [((), values)]:
            family.add_sample(family.name + suffix, shared | dict(labels), float(value))
        return family
