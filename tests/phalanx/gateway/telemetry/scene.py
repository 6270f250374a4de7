"""A fleet of two replicas, one of which has just been lost with its streams."""

from phalanx.gateway.routing import events
from phalanx.gateway.routing.events import ModelVersion, MoveCause, ReplicaState, Vitals
from phalanx.gateway.routing.snapshot import ROUTES, FleetSnapshot, ReplicaSnapshot
from phalanx.gateway.telemetry.fleet_log import FleetLog

PRIVATE_ID = "alices-request"
DOWN, READY = ReplicaState.DOWN, ReplicaState.READY


def after_a_loss(model="chat", reason="it is silent"):
    """The snapshot and the log."""
    history, version = FleetLog(), ModelVersion((model,), "f00d")
    for address in ("a:1", "b:1"):
        history.note(events.ReplicaChanged(address, DOWN, READY, "", 0))
    history.note(events.ReplicaChanged("a:1", READY, DOWN, reason, 600))
    for _ in range(300):
        history.note(events.StreamMoved(PRIVATE_ID, "a:1", MoveCause.LOST, 2, 17))
    for pause_s in (0.2, 0.4, 0.3):
        history.note(events.StreamResumed(PRIVATE_ID, "b:1", pause_s))
    history.note(events.RequestBanned(PRIVATE_ID, ("a:1",)))
    busy = Vitals(READY, version, running=256, waiting=344, used_tokens=25, total_tokens=100, shards=2, faults=1)
    replicas = [
        ReplicaSnapshot("b:1", READY, 60, "", True, busy, 598, 256),
        ReplicaSnapshot("a:1", DOWN, 1, reason, True, Vitals(DOWN, version), 0, 0),
    ]
    return FleetSnapshot(replicas, 2, 0, dict.fromkeys(ROUTES, 1)), history
