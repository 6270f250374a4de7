"""What a gateway's /status says. Every tenant can read it, so it names no request and no tenant."""

from typing import Any

from phalanx import __version__
from phalanx.gateway.routing.snapshot import FleetSnapshot, ReplicaSnapshot
from phalanx.gateway.telemetry.fleet_log import FleetLog
from phalanx.scheduler.telemetry.crash_report import timestamp


def describe(state: str, run_id: str, fleet: FleetSnapshot, history: FleetLog, generated_tokens: int) -> dict[str, Any]:
    return {
        "role": "gateway",
        "state": state,
        "run_id": run_id,
        "time": timestamp(),
        "version": __version__,
        "models": sorted(
            {name for each in fleet.replicas if each.vitals.version for name in each.vitals.version.names}
        ),
        "replicas": [_describe_replica(each) for each in sorted(fleet.replicas, key=lambda each: each.address)],
        "requests": {"running": sum(each.streams for each in fleet.replicas), "waiting": fleet.waiting},
        "generated_tokens": generated_tokens,
        "routes": dict(fleet.routes),
        "moves": {cause.value: count for cause, count in history.moves.items()},
        "timeline": list(history.timeline),
    }


def _describe_replica(replica: ReplicaSnapshot) -> dict[str, Any]:
    vitals = replica.vitals
    return {
        "address": replica.address,
        "state": replica.state.value,
        "state_age_s": round(replica.state_age_s, 1),
        "reason": replica.reason or ("it has missed a change, and is catching up" if vitals.is_catching_up else None),
        "listed": replica.is_listed,
        "models": list(vitals.version.names) if vitals.version else [],
        "weights_id": vitals.version and vitals.version.weights_id,
        "arithmetic": vitals.arithmetic or None,
        "version": vitals.phalanx_version or None,
        "shards": vitals.shards,
        "streams": replica.streams,
        "requests": {"running": vitals.running, "waiting": vitals.waiting},
        "kv_tokens": {"used": vitals.used_tokens, "total": vitals.total_tokens},
        "faults": vitals.faults,
    }
