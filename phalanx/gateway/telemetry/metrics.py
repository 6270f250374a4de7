"""What a gateway's /metrics says. It is imported by the first scrape, to spare a start."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import Metric

from phalanx import __version__
from phalanx.gateway.routing.events import ReplicaState
from phalanx.gateway.routing.snapshot import FleetSnapshot, ReplicaSnapshot
from phalanx.gateway.telemetry.fleet_log import FleetLog
from phalanx.scheduler.telemetry.counters import Counters
from phalanx.scheduler.telemetry.families import Families, Labels, process_text, to_text
from phalanx.scheduler.telemetry.usage import TenantUsage

_OF_EACH_REPLICA: dict[str, tuple[str, Callable[[ReplicaSnapshot], float]]] = {
    "up": ("1 while this gateway has a link to the replica.", lambda each: each.state is not ReplicaState.DOWN),
    "ready": ("1 while the replica is ready.", lambda each: each.state is ReplicaState.READY),
    "streams": ("This gateway's completions on the replica.", lambda each: each.streams),
    "shards": ("Shards in the replica's group.", lambda each: each.vitals.shards),
    "faults": ("Groups that the replica has lost since it started.", lambda each: each.vitals.faults),
}
_plain = Families()


def render(
    ready: bool, fleet: FleetSnapshot, history: FleetLog, counters: Counters, tenants: Mapping[str, TenantUsage]
) -> bytes:
    """In Prometheus's text format. Call it on the event loop, so that its numbers are of one moment."""
    names = {each.vitals.version.names[0] for each in fleet.replicas if each.vitals.version}
    # Calls are counted together, so they have a model's name only while there is one model.
    calls = Families(min(names) if len(names) == 1 else "")
    families = [
        _plain.gauge("phalanx_build_info", "The version.", {(("version", __version__),): 1}),
        _plain.gauge("phalanx_gateway_ready", "1 while health checks pass.", ready),
        *_of_replicas(fleet),
        *_of_moves(fleet, history),
        *calls.of_calls(counters),
        *calls.of_completions(counters, max((each.vitals.max_model_len for each in fleet.replicas), default=0)),
        *calls.of_tenants(tenants),
    ]
    return to_text(families) + process_text()


def _of_replicas(fleet: FleetSnapshot) -> Iterator[Metric]:
    counts = Counter(each.state for each in fleet.replicas)
    states: dict[Labels, float] = {(("state", state.value),): counts[state] for state in ReplicaState}
    yield _plain.gauge("phalanx_gateway_replicas", "Replicas, by state.", states)
    for name, (meaning, read) in _OF_EACH_REPLICA.items():
        values: dict[Labels, float] = {(("replica", each.address),): read(each) for each in fleet.replicas}
        yield _plain.gauge(f"phalanx_gateway_replica_{name}", meaning, values)
    for each in fleet.replicas:
        if version := (vitals := each.vitals).version:
            gauge, labels = Families(version.names[0]).gauge, (("replica", each.address),)
            about = (*labels, ("weights_id", version.weights_id), ("version", vitals.phalanx_version))
            yield gauge("phalanx_gateway_replica_info", "What the replica serves.", {about: 1})
            yield gauge("vllm:num_requests_running", "Completions that hold KV blocks.", {labels: vitals.running})
            yield gauge("vllm:num_requests_waiting", "Completions in the queue.", {labels: vitals.waiting})
            usage = vitals.used_tokens / max(1, vitals.total_tokens)
            yield gauge("vllm:kv_cache_usage_perc", "The share of KV blocks that are held.", {labels: usage})


def _of_moves(fleet: FleetSnapshot, history: FleetLog) -> Iterator[Metric]:
    gauge, counter = _plain.gauge, _plain.counter
    routes: dict[Labels, float] = {(("reason", reason),): count for reason, count in fleet.routes.items()}
    moves: dict[Labels, float] = {(("reason", cause.value),): count for cause, count in history.moves.items()}
    yield counter("phalanx_gateway_routes", "Prompts given to a replica, by the reason for the choice.", routes)
    yield counter("phalanx_gateway_moves", "Completions taken off a replica, by reason.", moves)
    yield _plain.histogram("phalanx_gateway_pause_seconds", "From a move to the next token.", history.pause_s)
    yield gauge("phalanx_gateway_streams_waiting", "Completions that are on no replica.", fleet.waiting)
    yield gauge("phalanx_gateway_suspects", "Open prompts that may be what crashes replicas.", fleet.suspects)
    yield counter("phalanx_gateway_replica_losses", "Replicas lost with no drain.", history.losses)
    yield counter("phalanx_gateway_bans", "Requests found to crash replicas.", history.bans)
    yield counter("phalanx_gateway_expired_waits", "Prompts that failed for lack of a replica.", history.expired_waits)
