"""What /metrics says. It is imported by the first scrape, to spare a start."""

import itertools
import math
from collections.abc import Iterator, Mapping

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from phalanx import __version__
from phalanx.protos import BLOCK_SIZE
from phalanx.scheduler.config import Config
from phalanx.scheduler.telemetry.counters import Counters, Histogram
from phalanx.scheduler.telemetry.snapshot import Snapshot
from phalanx.scheduler.telemetry.usage import TenantUsage

_STATES = ("starting", "serving", "recovering", "changing", "draining", "stopping")
_OLDER_NAMES = {
    "vllm:kv_cache_usage_perc": "vllm:gpu_cache_usage_perc",
    "vllm:prefix_cache_queries": "vllm:gpu_prefix_cache_queries",
    "vllm:prefix_cache_hits": "vllm:gpu_prefix_cache_hits",
    "vllm:inter_token_latency_seconds": "vllm:time_per_output_token_seconds",
}

Labels = tuple[tuple[str, str], ...]


def render(config: Config, snapshot: Snapshot, counters: Counters) -> bytes:
    """In Prometheus's text format. Call it on the event loop, so that its numbers are of one moment."""
    return generate_latest(_Families(config, snapshot, counters)) + generate_latest(ProcessCollector(registry=None))


def render_usage(config: Config, tenants: Mapping[str, TenantUsage]) -> bytes:
    """More of the same text. It is apart because each reader is shown other tenants."""
    return generate_latest(_UsageFamilies(config.model.served_names[0], tenants))


class _UsageFamilies(Collector):
    def __init__(self, model_name: str, tenants: Mapping[str, TenantUsage]) -> None:
        self._model_name = model_name
        self._tenants = tenants

    def collect(self) -> Iterator[Metric]:
        requests = Metric("phalanx_tenant_requests", "Requests that ended, by tenant and outcome.", "counter")
        tokens = Metric("phalanx_tenant_tokens", "The tokens of those requests, by tenant and kind.", "counter")
        for tenant, usage in self._tenants.items():
            labels = {"model_name": self._model_name, "tenant": tenant}
            for outcome, count in usage.requests.items():
                requests.add_sample(f"{requests.name}_total", labels | {"outcome": outcome}, count)
            for kind, count in usage.tokens.items():
                tokens.add_sample(f"{tokens.name}_total", labels | {"kind": kind}, count)
        yield from (requests, tokens)


class _Families(Collector):
    def __init__(self, config: Config, snapshot: Snapshot, counters: Counters) -> None:
        self._config = config
        self._snapshot = snapshot
        self._counters = counters

    def collect(self) -> Iterator[Metric]:
        parts = self._load(), self._latencies(), self._sizes(), self._group(), self._pauses(), self._checks()
        for family in itertools.chain(*parts):
            yield family
            if older := _OLDER_NAMES.get(family.name):
                alias = Metric(older, f"An older name of {family.name}.", family.type)
                alias.samples = [s._replace(name=s.name.replace(family.name, older)) for s in family.samples]
                yield alias

    def _load(self) -> Iterator[Metric]:
        config, counters, load = self._config, self._counters, self._snapshot.load
        gauge, counter = self._gauge, self._counter
        yield gauge("vllm:num_requests_running", "Completions that hold KV blocks.", load.running)
        yield gauge("vllm:num_requests_waiting", "Completions in the queue.", load.waiting)
        yield gauge("vllm:kv_cache_usage_perc", "The share of KV blocks that are held, from 0 to 1.", load.cache_usage)
        if load.total_blocks:
            cache = (
                ("block_size", str(BLOCK_SIZE)),
                ("num_gpu_blocks", str(load.total_blocks // load.cache_groups)),
                ("enable_prefix_caching", str(config.batch.enable_prefix_caching)),
                ("gpu_memory_utilization", str(config.device.gpu_memory_utilization)),
            )
            yield gauge("vllm:cache_config_info", "The KV cache's settings.", {cache: 1})
        yield gauge("phalanx_recurrent_states_used", "States that running completions hold.", load.used_states)
        yield gauge("phalanx_recurrent_states_cached", "Saved states that the shards have.", load.cached_states)
        yield gauge("phalanx_recurrent_states", "States that the shards have room for.", load.total_states)
        yield counter("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache.", counters.prefix_queries)
        yield counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache.", counters.prefix_hits)
        yield counter("vllm:num_preemptions", "Completions queued again for lack of KV blocks.", load.preemptions)
        yield counter("vllm:prompt_tokens", "Tokens of prompts that were prefilled.", counters.prompt_tokens)
        yield counter("vllm:generation_tokens", "Tokens generated.", counters.generation_tokens)
        finishes: dict[Labels, float] = {(("finished_reason", k),): n for k, n in counters.finishes.items()}
        yield counter("vllm:request_success", "Completions that ended, by reason.", finishes)
        guesses = load.acceptance
        yield counter("vllm:spec_decode_num_drafts", "Times that a completion had guesses in a step.", guesses.drafts)
        yield counter("vllm:spec_decode_num_draft_tokens", "Tokens guessed.", guesses.guessed)
        yield counter("vllm:spec_decode_num_accepted_tokens", "Tokens guessed right.", sum(guesses.accepted))
        places: dict[Labels, float] = {(("position", str(i)),): n for i, n in enumerate(guesses.accepted)}
        yield counter("vllm:spec_decode_num_accepted_tokens_per_pos", "Those, by place among a step's guesses.", places)

    def _latencies(self) -> Iterator[Metric]:
        counters = self._counters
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
            yield self._histogram(f"vllm:{name}_seconds", meaning, histogram)

    def _sizes(self) -> Iterator[Metric]:
        counters, placement = self._counters, self._snapshot.group.placement
        for name, meaning, histogram in (
            ("vllm:request_prompt_tokens", "A completion's prompt tokens.", counters.prompt_length),
            ("vllm:request_generation_tokens", "A completion's generated tokens.", counters.output_length),
            ("vllm:request_max_num_generation_tokens", "A request's longest completion.", counters.longest_output),
            ("vllm:request_params_max_tokens", "A completion's limit on tokens.", counters.max_tokens),
        ):
            yield self._histogram(name, meaning, histogram, placement.max_model_len if placement else 0)
        yield self._histogram("vllm:request_params_n", "A request's n.", counters.choices)
        yield self._histogram("vllm:iteration_tokens_total", "Tokens computed in a step.", counters.step_tokens)

    def _group(self) -> Iterator[Metric]:
        counters, group, gauge, counter = self._counters, self._snapshot.group, self._gauge, self._counter
        yield gauge("phalanx_build_info", "The version.", {(("version", __version__),): 1})
        yield gauge("phalanx_ready", "1 while health checks pass.", self._snapshot.ready)
        states: dict[Labels, float] = {(("state", state),): state == group.state for state in _STATES}
        yield gauge("phalanx_state", "1 for the present state.", states)
        yield gauge("phalanx_epoch", "The number of the present group.", group.epoch)
        faults: dict[Labels, float] = {(("cause", cause.value),): n for cause, n in counters.faults.items()}
        yield counter("phalanx_faults", "Groups lost, by cause.", faults)
        yield self._histogram("phalanx_recovery_seconds", "From finding a fault to serving again.", counters.recovery_s)
        yield counter("phalanx_planned_changes", "Changes of the group that were no fault.", counters.planned_changes)
        yield gauge("phalanx_shards", "Shards in the group.", len(group.shards))
        yield gauge("phalanx_shards_configured", "Shards in the full group.", group.full_size)
        yield gauge("phalanx_degraded", "1 while the group has fewer.", group.is_degraded)
        missing = {each.rank for each in group.missing}
        ranks: dict[Labels, float] = {(("rank", str(rank)),): rank in missing for rank in range(group.full_size)}
        yield gauge("phalanx_rank_missing", "1 for a rank of the full group that has no shard.", ranks)
        spare = max(len(group.shards) + len(group.standbys) - group.full_size, 0)
        yield gauge("phalanx_standbys_ready", "Standbys that could take over now.", group.idle_standbys)
        yield gauge("phalanx_standbys_configured", "Shards beyond those of the full group.", spare)
        yield gauge("phalanx_requests_open", "Requests that have arrived and not ended.", counters.open_requests)
        requests: dict[Labels, float] = {(("api", a), ("outcome", o)): n for (a, o), n in counters.requests.items()}
        yield counter("phalanx_requests", "Requests that ended, by API and outcome.", requests)

    def _pauses(self) -> Iterator[Metric]:
        counters, load, gauge = self._counters, self._snapshot.load, self._gauge
        yield self._histogram("phalanx_pause_seconds", "From a fault until every stream has resumed.", counters.pause_s)
        phases: dict[Labels, float] = {(("phase", phase),): s for phase, s in counters.last_phases_s.items()}
        yield gauge("phalanx_last_pause_seconds", "The latest pause, by phase.", phases)
        tokens: dict[Labels, float] = {(("outcome", outcome),): n for outcome, n in counters.recovery_tokens.items()}
        yield self._counter("phalanx_recovery_tokens", "Tokens of running requests at a fault, by outcome.", tokens)
        yield gauge("phalanx_kv_mirror_blocks_used", "KV blocks that the mirror has.", load.mirrored_blocks)
        yield gauge("phalanx_kv_mirror_blocks", "KV blocks that the mirror has room for.", load.mirror_blocks)
        yield gauge("phalanx_kv_mirror_states_used", "Recurrent states that the mirror has.", load.mirrored_states)
        yield gauge("phalanx_kv_mirror_states", "Recurrent states that the mirror has room for.", load.mirror_states)

    def _checks(self) -> Iterator[Metric]:
        group, gauge, counter = self._snapshot.group, self._gauge, self._counter
        found: dict[Labels, float] = {(("cause", cause.value),): n for cause, n in self._counters.silent_faults.items()}
        yield counter("phalanx_silent_faults", "Faults that only a check could find, by cause.", found)
        yield counter("phalanx_canaries_passed", "Canaries in which every rank was right.", group.canaries_passed)
        for name, meaning, key in (
            ("phalanx_rank_slow", "1 for a rank that is marked slow.", "slow"),
            ("phalanx_rank_weights_held", "1 for a rank whose weights will outlive its worker.", "weights_held"),
        ):
            yield gauge(name, meaning, {(("rank", str(each["rank"])),): bool(each.get(key)) for each in group.shards})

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
        shared = {"model_name": self._config.model.served_names[0]}
        if family.name.startswith("vllm:"):
            shared["engine"] = "0"
        for labels, value in values.items() if isinstance(values, Mapping) else [((), values)]:
            family.add_sample(family.name + suffix, shared | dict(labels), float(value))
        return family
