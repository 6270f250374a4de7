"""Reads the lifecycle and the engine into a snapshot."""

import copy
from typing import Any

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.engine import Engine
from phalanx.scheduler.group.lifecycle import Lifecycle
from phalanx.scheduler.group.members.shard_view import ShardView
from phalanx.scheduler.telemetry.snapshot import GroupSnapshot, LoadSnapshot


def read_group(lifecycle: Lifecycle, now: float) -> GroupSnapshot:
    roster, passed_at = lifecycle.roster, lifecycle.canary_passed_at

    def describe(shard: ShardView) -> dict[str, Any]:
        problem = lifecycle.resizer.problem(shard)
        return shard.describe() | ({"problem": problem} if problem else {})

    return GroupSnapshot(
        state=lifecycle.summary,
        run_id=lifecycle.epoch.run_id,
        epoch=lifecycle.epoch.number,
        placement=lifecycle.placement,
        max_seqs=lifecycle.max_seqs,
        shards=[
            {
                "rank": rank,
                **describe(member),
                "kernels": member.beat.worker.kernels or None,
                **_describe_weights(member.beat.worker, lifecycle.holds_weights),
            }
            for rank, member in enumerate(roster.members)
        ],
        standbys=list(map(describe, roster.standbys)),
        idle_standbys=sum(standby.is_in(pb.PHASE_IDLE, lifecycle.epoch) for standby in roster.standbys),
        full_size=len(roster.seats),
        fewest_shards=lifecycle.resizer.fewest,
        missing=lifecycle.missing(now),
        fallbacks=dict(lifecycle.fallbacks.reasons),
        choices=lifecycle.choices.tables(lifecycle.placement.device if lifecycle.placement else ""),
        last_fault=lifecycle.last_fault,
        open_fault=lifecycle.open_fault,
        canaries_passed=lifecycle.canaries_passed,
        canary_age_s=None if passed_at is None else max(now - passed_at, 0),
        weights_ids=[version.id for version in lifecycle.weights.usable if version.id],
        update=lifecycle.updater.state,
        sleep_level=lifecycle.sleeper.level,
        lora_slots=lifecycle.model.lora_slots if lifecycle.model else 0,
    )


def _describe_weights(worker: pb.WorkerStatus, is_meant_to_hold: bool) -> dict[str, Any]:
    if not worker.weights_origin:
        return {"weights": None, "weights_held": None}
    reason = worker.unheld_reason if is_meant_to_hold else "--no-hold-weights is set"
    origin = pb.WeightsOrigin.Name(worker.weights_origin).removeprefix("WEIGHTS_ORIGIN_").lower()
    return {"weights": origin, "weights_held": not reason} | ({"unheld_reason": reason} if reason else {})


def read_load(engine: Engine) -> LoadSnapshot:
    running, waiting, pool = (
        engine.batcher.running,
        [*engine.batcher.waiting, *engine.batcher.too_long],
        engine.batcher.pool,
    )
    states, state_mirror = engine.batcher.states, engine.batcher.state_mirror
    running_adapters, waiting_adapters = engine.adapter_names()
    return LoadSnapshot(
        running=len(running),
        waiting=len(waiting),
        running_prompt_tokens=sum(len(sequence.request.prompt) for sequence in running),
        running_cached_tokens=sum(sequence.cached_tokens or 0 for sequence in running),
        waiting_tokens=sum(sequence.length for sequence in waiting),
        used_blocks=pool.size - pool.free,
        total_blocks=pool.size,
        cache_groups=len(engine.batcher.groups),
        mirrored_blocks=engine.batcher.mirror.saved_blocks if engine.batcher.mirror else 0,
        mirror_blocks=min(engine.pages.size, pool.size),
        used_states=states.used if states else 0,
        cached_states=states.cached if states else 0,
        total_states=states.size if states else 0,
        mirrored_states=state_mirror.used_pages if state_mirror else 0,
        mirror_states=engine.state_pages.size,
        generated_tokens=engine.generated_tokens,
        preemptions=engine.batcher.preemptions,
        acceptance=copy.deepcopy(engine.speculator.acceptance),
        is_drafting=engine.speculator.drafts.is_active,
        store=copy.copy(engine.store.counts) if engine.store else None,
        running_adapters=running_adapters,
        waiting_adapters=waiting_adapters,
        adapter_loads=engine.adapters.loads,
    )
