"""The state of the group and the engine at one moment. /status, /metrics and the load reports read only this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from phalanx.scheduler.engine.speculator import Acceptance
from phalanx.scheduler.engine.store.counts import StoreCounts
from phalanx.scheduler.group.choices import ChoiceTables
from phalanx.scheduler.group.faults import Fault
from phalanx.scheduler.group.members.shard_view import Missing
from phalanx.scheduler.group.notes import Note
from phalanx.scheduler.group.placement import Placement


@dataclass(frozen=True)
class LoadSnapshot:
    running: int
    waiting: int
    running_prompt_tokens: int
    running_cached_tokens: int
    waiting_tokens: int
    used_blocks: int
    total_blocks: int
    cache_groups: int
    """How many blocks 16 tokens take, until a sliding window frees some."""
    mirrored_blocks: int
    mirror_blocks: int
    used_states: int
    cached_states: int
    total_states: int
    """0 for a model with no recurrent layers."""
    mirrored_states: int
    mirror_states: int
    generated_tokens: int
    preemptions: int
    acceptance: Acceptance
    is_drafting: bool
    store: StoreCounts | None = None
    """None without a KV store."""
    running_adapters: Sequence[str] = ()
    waiting_adapters: Sequence[str] = ()
    adapter_loads: int = 0
    """How often an adapter has been sent to a slot."""

    @property
    def cache_usage(self) -> float:
        return self.used_blocks / max(1, self.total_blocks)


@dataclass(frozen=True)
class GroupSnapshot:
    state: str
    run_id: str
    epoch: int
    placement: Placement | None
    max_seqs: int
    shards: Sequence[Mapping[str, Any]]
    standbys: Sequence[Mapping[str, Any]]
    """Both as /status lists them."""
    idle_standbys: int
    full_size: int
    fewest_shards: int
    missing: Sequence[Missing]
    fallbacks: Mapping[str, str]
    choices: ChoiceTables
    last_fault: Fault | None
    open_fault: Fault | None
    """What the group is being torn down for. The blame may still move."""
    canaries_passed: int
    canary_age_s: float | None
    """The time since a canary last passed, or None if none has."""
    weights_ids: Sequence[str] = ()
    """Those that new calls get, and then any that only open calls use."""
    update: str | None = None
    sleep_level: int = 0
    lora_slots: int = 0

    @property
    def is_degraded(self) -> bool:
        return len(self.shards) < self.full_size


@dataclass(frozen=True)
class Snapshot:
    ready: bool
    group: GroupSnapshot
    load: LoadSnapshot
    notes: Sequence[tuple[str, Note]]
    """The latest, oldest first, each with its time."""
    adapters: Sequence[str] = ()
