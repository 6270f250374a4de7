"""What a scheduler's /metrics says. It is imported by the first scrape, to spare a start."""

import time
from collections.abc import Iterator, Mapping

from prometheus_client import Metric

from phalanx import __version__
from phalanx.protos import BLOCK_SIZE
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.store.counts import StoreCounts
from phalanx.scheduler.telemetry.counters import Counters
from phalanx.scheduler.telemetry.families import Families, Labels, process_text, to_text
from phalanx.scheduler.telemetry.snapshot import Snapshot
from phalanx.scheduler.telemetry.usage import TenantUsage

_STATES = ("starting", "serving", "recovering", "changing", "sleeping", "waking", "draining", "stopping")
_STORE_COUNTERS = {
    "lookups": "Prefixes that were looked up in the KV store.",
    "written_pages": "Pages written to the KV store.",
    "fetched_pages": "Pages fetched from the KV store.",
    "fetched_tokens": "Tokens that a fetch spared a prefill.",
    "skipped_fetches": "Prefixes that were computed because that was expected to be quicker.",
    "rejected_values": "Values that failed authentication.",
    "errors": "Jobs in which a rank could not use the KV store.",
    "timeouts": "Look-ups and fetches that a request gave up on.",
    "recalls": "Times that the KV store's contents were given up after a silent fault.",
}


def render(config: Config, snapshot: Snapshot, counters: Counters) -> bytes:
    """In Prometheus's text format. Call it on the event loop, so that its numbers are of one moment."""
    return to_text(_SchedulerMetrics(config, snapshot, counters).all()) + process_text()


def render_usage(config: Config, tenants: Mapping[str, TenantUsage]) -> bytes:
    """More of the same text. It is apart because each reader is shown other tenants."""
    return to_text(Families(config.model.served_names[0]).of_tenants(tenants))


class _SchedulerMetrics:
    def __init__(self, config: Config, snapshot: Snapshot, counters: Counters) -> None:
        self._config = config
        self._snapshot = snapshot
        self._counters = counters
        self._make = Families(config.model.served_names[0])

    def all(self) -> Iterator[Metric]:
        placement = self._snapshot.group.placement
        yield from self._make.of_calls(self._counters)
        yield from self._make.of_completions(self._counters, placement.max_model_len if placement else 0)
        for part in (self._load, self._group, self._weights, self._pauses, self._checks, self._store):
            yield from part()

    def _load(self) -> Iterator[Metric]:
        config, counters, load = self._config, self._counters, self._snapshot.load
        gauge, counter = self._make.gauge, self._make.counter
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
        yield counter("vllm:num_preemptions", "Completions queued again for lack of KV blocks.", load.preemptions)
        yield self._make.histogram("vllm:iteration_tokens_total", "Tokens computed in a step.", counters.step_tokens)
        guesses = load.acceptance
        yield counter("vllm:spec_decode_num_drafts", "Times that a completion had guesses in a step.", guesses.drafts)
        yield counter("vllm:spec_decode_num_draft_tokens", "Tokens guessed.", guesses.guessed)
        yield counter("vllm:spec_decode_num_accepted_tokens", "Tokens guessed right.", sum(guesses.accepted))
        places: dict[Labels, float] = {(("position", str(i)),): n for i, n in enumerate(guesses.accepted)}
        yield counter("vllm:spec_decode_num_accepted_tokens_per_pos", "Those, by place among a step's guesses.", places)
        for name, text, total, drafted in (
            ("phalanx_draft_tokens", "Tokens guessed", guesses.guessed, guesses.drafter_guessed),
            ("phalanx_accepted_draft_tokens", "Tokens guessed right", sum(guesses.accepted), guesses.drafter_accepted),
        ):
            sources: dict[Labels, float] = {(("source", "text"),): total - drafted, (("source", "drafter"),): drafted}
            yield counter(name, f"{text}, by where the guess came from.", sources)
        yield counter("phalanx_drafter_seconds", "Time that the drafter has added to steps.", guesses.drafter_s)
        yield gauge("phalanx_drafter_active", "1 unless there is no drafter, or it does not pay.", load.is_drafting)

    def _group(self) -> Iterator[Metric]:
        counters, group, gauge, counter = self._counters, self._snapshot.group, self._make.gauge, self._make.counter
        yield gauge("phalanx_build_info", "The version.", {(("version", __version__),): 1})
        yield gauge("phalanx_ready", "1 while health checks pass.", self._snapshot.ready)
        states: dict[Labels, float] = {(("state", state),): state == group.state for state in _STATES}
        yield gauge("phalanx_state", "1 for the present state.", states)
        yield gauge("phalanx_epoch", "The number of the present group.", group.epoch)
        faults: dict[Labels, float] = {(("cause", cause.value),): n for cause, n in counters.faults.items()}
        yield counter("phalanx_faults", "Groups lost, by cause.", faults)
        yield self._make.histogram(
            "phalanx_recovery_seconds", "From finding a fault to serving again.", counters.recovery_s
        )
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

    def _weights(self) -> Iterator[Metric]:
        group, load, gauge, counter = self._snapshot.group, self._snapshot.load, self._make.gauge, self._make.counter
        levels: dict[Labels, float] = {
            (("sleep_state", name),): level == group.sleep_level
            for level, name in enumerate(("awake", "weights_offloaded", "discard_all"))
        }
        yield gauge("vllm:engine_sleep_state", "1 for awake, or for the level of a sleep.", levels)
        updates: dict[Labels, float] = {(("outcome", outcome),): n for outcome, n in self._counters.updates.items()}
        yield counter("phalanx_weight_updates", "Updates of the weights that reached the shards, by outcome.", updates)
        yield gauge("phalanx_weight_sets", "Sets of weights that requests may use.", len(group.weights_ids))
        yield gauge("phalanx_adapters", "Adapters that a request can name.", len(self._snapshot.adapters))
        yield counter("phalanx_adapter_slot_fills", "Times that an adapter was sent to a slot.", load.adapter_loads)
        adapters = (
            ("max_lora", str(group.lora_slots)),
            ("running_lora_adapters", ",".join(load.running_adapters)),
            ("waiting_lora_adapters", ",".join(load.waiting_adapters)),
        )
        # Routers take the series with the latest time as the present one.
        in_use: dict[Labels, float] = {adapters: time.time()} if group.lora_slots else {}
        yield gauge("vllm:lora_requests_info", "The adapters in use, and the time.", in_use)

    def _pauses(self) -> Iterator[Metric]:
        counters, load, gauge = self._counters, self._snapshot.load, self._make.gauge
        yield self._make.histogram(
            "phalanx_pause_seconds", "From a fault until every stream has resumed.", counters.pause_s
        )
        phases: dict[Labels, float] = {(("phase", phase),): s for phase, s in counters.last_phases_s.items()}
        yield gauge("phalanx_last_pause_seconds", "The latest pause, by phase.", phases)
        tokens: dict[Labels, float] = {(("outcome", outcome),): n for outcome, n in counters.recovery_tokens.items()}
        yield self._make.counter(
            "phalanx_recovery_tokens", "Tokens of running requests at a fault, by outcome.", tokens
        )
        yield gauge("phalanx_kv_mirror_blocks_used", "KV blocks that the mirror has.", load.mirrored_blocks)
        yield gauge("phalanx_kv_mirror_blocks", "KV blocks that the mirror has room for.", load.mirror_blocks)
        yield gauge("phalanx_kv_mirror_states_used", "Recurrent states that the mirror has.", load.mirrored_states)
        yield gauge("phalanx_kv_mirror_states", "Recurrent states that the mirror has room for.", load.mirror_states)

    def _checks(self) -> Iterator[Metric]:
        group, gauge, counter = self._snapshot.group, self._make.gauge, self._make.counter
        found: dict[Labels, float] = {(("cause", cause.value),): n for cause, n in self._counters.silent_faults.items()}
        yield counter("phalanx_silent_faults", "Faults that only a check could find, by cause.", found)
        yield counter("phalanx_canaries_passed", "Canaries in which every rank was right.", group.canaries_passed)
        for name, meaning, key in (
            ("phalanx_rank_slow", "1 for a rank that is marked slow.", "slow"),
            ("phalanx_rank_weights_held", "1 for a rank whose weights will outlive its worker.", "weights_held"),
        ):
            yield gauge(name, meaning, {(("rank", str(each["rank"])),): bool(each.get(key)) for each in group.shards})

    def _store(self) -> Iterator[Metric]:
        counts, gauge = self._snapshot.load.store or StoreCounts(), self._make.gauge
        yield gauge("phalanx_kv_store_configured", "1 with a KV store.", self._snapshot.load.store is not None)
        yield gauge("phalanx_kv_store_up", "1 while the scheduler can reach the KV store.", counts.is_up)
        yield gauge("phalanx_kv_store_backlog_pages", "Pages that wait to be written.", counts.backlog_pages)
        for name, meaning in _STORE_COUNTERS.items():
            yield self._make.counter(f"phalanx_kv_store_{name}", meaning, getattr(counts, name))
