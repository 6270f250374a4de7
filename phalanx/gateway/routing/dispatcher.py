"""Places each prompt on a replica, and moves it when that replica fails or drains. No I/O and no clock."""

from collections.abc import Collection

from phalanx.errors import InvalidRequestError, OverloadedError, PhalanxError, QuarantinedError, UnavailableError
from phalanx.gateway.routing import events
from phalanx.gateway.routing.balance import ReplicaView, choose_replica
from phalanx.gateway.routing.events import FleetAction, Flight, ModelVersion, MoveCause, ReplicaState, Vitals
from phalanx.gateway.routing.prefixes import PrefixTree
from phalanx.gateway.routing.snapshot import ROUTES, FleetSnapshot, ReplicaSnapshot
from phalanx.gateway.routing.suspects import CONFINED_S, Suspects, Suspicion
from phalanx.gateway.routing.trips import Trip, WaitingTrips, in_fair_order
from phalanx.scheduler.engine.shares import has_room

TICK_S = 0.1
RETRY_S = 1
"""How long a flight that every replica has refused waits before it asks again."""
WAKING_S = 10
"""After an outage, the first replica back gets no more than it can run for so long, since others may follow."""
REPLACED_S = 30
"""How long a flight waits for weights that no replica has any more, while others serve its model's name."""
_MOST_REFUSALS = 8
"""Asking every replica of a large fleet would multiply an overload."""
_PROMPTS_A_REPLICA = 64
"""Times the replicas, the prompts in which a prefix's forks are counted. A rarer prefix is left on one replica."""
ASLEEP = "The server is asleep; call /wake_up, and try again."
_CAUSES = {
    ReplicaState.READY: MoveCause.REMOVED,
    ReplicaState.DRAINING: MoveCause.DRAINING,
    ReplicaState.SLEEPING: MoveCause.DRAINING,
}
_GUILTY = "This request crashed replicas repeatedly, and will not be run again."


class Dispatcher:
    """Each `on_` method returns actions, which the caller performs in order."""

    def __init__(self, max_queued: int, recovery_timeout_s: float, move_after_s: float) -> None:
        self._max_queued, self._timeout_s, self._move_after_s = max_queued, recovery_timeout_s, move_after_s
        self._confined_s = min(CONFINED_S, recovery_timeout_s / 2)
        self._replicas: dict[str, ReplicaView] = {}
        self._aboard: dict[str, dict[Trip, None]] = {}
        self._known: dict[ModelVersion, list[ReplicaView]] = {}
        self._ready: dict[ModelVersion, list[ReplicaView]] = {}
        """Both are of the listed replicas. A version with none has no entry."""
        self._asleep: set[ModelVersion] = set()
        self._down_since: dict[ModelVersion, float] = {}
        self._waking_until: dict[ModelVersion, float] = {}
        self._trips: dict[Flight, Trip] = {}
        self._waiting = WaitingTrips()
        self._prefixes = PrefixTree()
        self._suspects = Suspects()
        self._on_trial: dict[str, list[Suspicion]] | None = None
        """By replica, the suspects that have yet to make progress there. It is worked out at most once an event."""
        self._routes = dict.fromkeys(ROUTES, 0)
        self._actions: list[FleetAction] = []

    def on_listed(self, addresses: Collection[str], now: float) -> list[FleetAction]:
        """The fleet is now these replicas. One that is left out drains."""
        for address in addresses:
            if address not in self._replicas:
                self._replicas[address], self._aboard[address] = ReplicaView(address, now), {}
        listed = set(addresses)
        for replica in self._replicas.values():
            replica.is_listed = replica.address in listed
        self._regroup(now)
        return self.on_tick(now)

    def on_vitals(self, address: str, vitals: Vitals, now: float) -> list[FleetAction]:
        if not (replica := self._replicas.get(address)):
            return []
        before, aboard = replica.vitals, self._aboard[address]
        if not vitals.version:
            # Until a restarted replica says what it serves, flights wait for it as for its last version.
            state = ReplicaState.STARTING if vitals.state is ReplicaState.READY else vitals.state
            vitals = vitals._replace(state=state, version=before.version, max_model_len=before.max_model_len)
            vitals = vitals._replace(older_weights_ids=before.older_weights_ids, adapters=before.adapters)
        if vitals.crashes > before.crashes and before.state is not ReplicaState.DOWN:
            self._strike(replica, now)
        for trip in aboard:
            trip.counted = trip.flight.completions
        replica.update(vitals, sum([trip.counted for trip in aboard]))
        is_same = (vitals.older_weights_ids, vitals.adapters) == (before.older_weights_ids, before.adapters)
        if is_same and (vitals.state, vitals.version) == (before.state, before.version):
            return self._take_actions()
        self._note_change(replica, before.state, "", now)
        return self.on_tick(now)

    def on_lost(self, address: str, reason: str, now: float, blameless: bool = False) -> list[FleetAction]:
        """The link has ended, and with it all requests on it. `blameless` says that the replica did not fail."""
        if not (replica := self._replicas.get(address)):
            return []
        before = replica.vitals
        if before.state is ReplicaState.DOWN:
            replica.reason = reason
            return []
        # A replica that was recovering ran no request, and its fault has been counted.
        if not blameless and before.state in (ReplicaState.READY, ReplicaState.DRAINING):
            self._strike(replica, now)
        replica.update(before._replace(state=ReplicaState.DOWN, running=0, waiting=0, used_tokens=0), replica.own)
        self._note_change(replica, before.state, reason, now)
        trips = in_fair_order(list(self._aboard[address]))
        for trip in trips:
            self._move_off(trip, MoveCause.LOST, now)
        for trip in trips:
            self._place_or_hold(trip, now)
        return self._take_actions()

    def on_submit(self, flight: Flight, now: float) -> list[FleetAction]:
        request, version = flight.request, flight.version
        if self._suspects.is_banned(request.fingerprint):
            return [events.Reject(flight, QuarantinedError(_GUILTY))]
        route = self._prefixes.add(request, version, _PROMPTS_A_REPLICA * max(len(self._replicas), 2))
        trip = self._trips[flight] = Trip(flight, route)
        self._place_or_hold(trip, now)
        return self._take_actions()

    def on_accepted(self, flight: Flight) -> None:
        if trip := self._trips.get(flight):
            trip.is_owed, trip.waiting_since = True, None
            trip.refused_by.clear()

    def on_failure(self, flight: Flight, error: PhalanxError, now: float) -> list[FleetAction]:
        """The flight's replica has refused it, or has ended it with an error."""
        if not (trip := self._trips.get(flight)) or not (replica := trip.replica):
            return []
        # What one replica has accepted, another may refuse because of its own limits.
        is_local = isinstance(error, InvalidRequestError) and (flight.tokens > 0 and trip.moved_at is not None)
        if isinstance(error, QuarantinedError):
            self._ban(trip, error, now)
        elif is_local or isinstance(error, OverloadedError | UnavailableError):
            if replica.vitals.state is ReplicaState.RECOVERING and trip.waiting_since is None:
                trip.waiting_since = max(replica.since, trip.stay_began_at)
            trip.refused_by.add(replica.address)
            self._move_off(trip, MoveCause.REFUSED, now)
            self._place_or_hold(trip, now, error)
        else:
            self._reject(trip, error)
        return self._take_actions()

    def on_resumed(self, flight: Flight, now: float) -> list[FleetAction]:
        """The flight has its first token from its present replica."""
        if not (trip := self._trips.get(flight)) or trip.moved_at is None or not trip.replica:
            return []
        pause_s, trip.moved_at = now - trip.moved_at, None
        return [events.StreamResumed(flight.request.id, trip.replica.address, pause_s)]

    def on_end(self, flight: Flight, now: float, finished: bool) -> list[FleetAction]:
        """No completion is open any more. `finished` is false if any was cancelled."""
        if trip := self._trips.get(flight):
            self._forget(trip)
            if finished:
                self._suspects.acquit(flight.request.fingerprint)
        return self._take_actions()

    def on_notice(self, notice: bytes, now: float) -> None:
        """Another gateway has a suspect, or has banned a request."""
        self._suspects.hear(notice, now)

    def on_tick(self, now: float) -> list[FleetAction]:
        self._suspects.expire(now)
        if self._waiting:
            self._serve_waiting(now)
        for replica in [each for each in self._replicas.values() if not each.takes_work]:
            if self._aboard[replica.address]:
                self._evacuate(replica, now)
            if not (replica.is_listed or self._aboard[replica.address]):
                del self._replicas[replica.address], self._aboard[replica.address]
                self._actions.append(events.Dismiss(replica.address))
        return self._take_actions()

    def ready_replicas(self, version: ModelVersion) -> int:
        return len(self._ready.get(version, ()))

    def snapshot(self, now: float) -> FleetSnapshot:
        replicas = [
            ReplicaSnapshot(
                address,
                each.vitals.state,
                now - each.since,
                each.reason,
                each.is_listed,
                each.vitals,
                sum(trip.flight.completions for trip in self._aboard[address]),
                each.capacity,
            )
            for address, each in sorted(self._replicas.items())
        ]
        suspects = sum(trip.is_suspect and not (trip.replica and trip.has_progressed) for trip in self._trips.values())
        return FleetSnapshot(replicas, self._waiting.by_tenant.total(), suspects, dict(self._routes))

    def _take_actions(self) -> list[FleetAction]:
        """Rejects come last, because each makes its caller cancel the call's other flights."""
        actions, self._actions, self._on_trial = self._actions, [], None
        return sorted(actions, key=lambda action: isinstance(action, events.Reject)) if len(actions) > 1 else actions

    def _note_change(self, replica: ReplicaView, before: ReplicaState, reason: str, now: float) -> None:
        if (state := replica.vitals.state) is not before:
            replica.since, replica.reason = now, reason
            streams = sum(trip.flight.completions for trip in self._aboard[replica.address])
            self._actions.append(events.ReplicaChanged(replica.address, before, state, reason, streams))
        self._regroup(now)

    def _regroup(self, now: float) -> None:
        was_ready, self._known, self._ready = self._ready, {}, {}
        asleep = set()
        for replica in self._replicas.values():
            for version in replica.vitals.versions if replica.is_listed else ():
                self._known.setdefault(version, []).append(replica)
                if replica.takes_work:
                    self._ready.setdefault(version, []).append(replica)
                elif replica.vitals.state is ReplicaState.SLEEPING:
                    asleep.add(version)
        self._asleep = asleep - self._ready.keys()
        down = self._known.keys() - self._ready.keys() - asleep
        self._down_since = {each: self._down_since.get(each, now) for each in down}
        woken = dict.fromkeys(self._ready.keys() - was_ready.keys() if self._waiting else (), now + WAKING_S)
        self._waking_until = {each: until for each, until in self._waking_until.items() if until > now} | woken

    def _strike(self, replica: ReplicaView, now: float) -> None:
        stays_s: dict[Suspicion, float] = {}
        opened: dict[bytes, Suspicion] = {}
        for trip in self._aboard[replica.address]:
            if not (record := trip.suspicion):
                fingerprint = trip.flight.request.fingerprint
                record = trip.suspicion = opened.setdefault(fingerprint, self._suspects.open(fingerprint))
            stays_s[record] = max(stays_s.get(record, 0), now - trip.stay_began_at)
            self._end_stay(trip, replica)
            trip.stay_began_at = now
        if version := replica.vitals.version:
            known = len(self._known.get(version, ()))
            self._suspects.strike(replica.address, stays_s, known, self.ready_replicas(version), now)
        for record in stays_s:
            if record.is_suspect:
                self._notify(record.notice(), replica)

    def _notify(self, notice: bytes, failed: ReplicaView | None = None) -> None:
        """Through two replicas, in case one is about to fail."""
        linked = [each for each in self._replicas.values() if each.vitals.state is not ReplicaState.DOWN]
        for replica in [each for each in linked if each is not failed][:2]:
            self._actions.append(events.Notify(replica.address, notice))

    @staticmethod
    def _end_stay(trip: Trip, replica: ReplicaView) -> None:
        if trip.suspicion and trip.has_progressed:
            trip.suspicion.on_progress()
        if trip.flight.tokens > trip.tokens_before and not trip.arithmetic:
            trip.arithmetic = replica.vitals.arithmetic
        trip.tokens_before = trip.flight.tokens

    def _evacuate(self, replica: ReplicaView, now: float) -> None:
        """Moves what another replica can take. The rest stays, since it may still finish here."""
        state, unready_s = replica.vitals.state, now - replica.since
        is_working = state in (ReplicaState.READY, ReplicaState.DRAINING)
        if not self._ready or (not is_working and unready_s < self._move_after_s):
            return
        cause = _CAUSES.get(state, MoveCause.RECOVERING)
        for trip in in_fair_order(
            [each for each in self._aboard[replica.address] if each.flight.version in self._ready]
        ):
            # A suspect stays with the replica's own quarantine, which needs several recoveries to convict it.
            if trip.is_suspect and not trip.has_progressed and (is_working or unready_s < self._confined_s):
                continue
            if trip.flight.tokens > trip.tokens_before:
                trip.arithmetic = trip.arithmetic or replica.vitals.arithmetic
            if target := self._choose(trip, now, needs_place=is_working):
                self._actions.append(events.Withdraw(trip.flight, replica.address))
                self._move_off(trip, cause, now)
                self._assign(trip, target, now)

    def _serve_waiting(self, now: float) -> None:
        due = [trip for trip in self._waiting if trip.flight.version in self._ready and trip.retry_at <= now]
        full: set[ModelVersion] = set()
        for trip in in_fair_order(due):
            if trip.flight.version not in full and not self._place(trip, now) and self._is_full(trip.flight, now):
                full.add(trip.flight.version)
        served = {name for version in self._ready for name in version.names}
        for trip in list(self._waiting):
            if trip.flight.version in self._asleep:
                trip.waiting_since = now
            version, waited_s = trip.flight.version, now - (now if trip.waiting_since is None else trip.waiting_since)
            if waited_s >= self._timeout_s:
                reason = f"No replica could take the request within {self._timeout_s:g} s (--recovery-timeout)."
            elif waited_s >= REPLACED_S and version not in self._known and served.issuperset(version.names):
                lacking = "weights and adapter" if version.adapter else "weights"
                reason = f"The model has been replaced, and no replica has the {lacking} that this request began with."
            else:
                continue
            self._actions.append(events.WaitExpired(trip.flight.request.id, waited_s))
            self._reject(trip, UnavailableError(reason))

    def _is_waking(self, version: ModelVersion, now: float) -> bool:
        return self._waking_until.get(version, now) > now and len(self._ready[version]) < len(self._known[version])

    def _is_full(self, flight: Flight, now: float) -> bool:
        ready = self._ready[flight.version]
        return self._is_waking(flight.version, now) and all(each.load >= each.capacity for each in ready)

    def _place_or_hold(self, trip: Trip, now: float, refusal: PhalanxError | None = None) -> None:
        if self._place(trip, now):
            return
        flight = trip.flight
        if refusal:
            if isinstance(refusal, InvalidRequestError) or (isinstance(refusal, OverloadedError) and not trip.is_owed):
                return self._reject(trip, refusal)
            trip.retry_at = now + RETRY_S
        trip.refused_by.clear()
        if not trip.is_owed:
            if flight.version in self._asleep:
                return self._reject(trip, UnavailableError(ASLEEP))
            if now - self._down_since.get(flight.version, now) > self._timeout_s:
                reason = f"No replica of the model has been ready for {self._timeout_s:g} s (--recovery-timeout)."
                return self._reject(trip, UnavailableError(reason))
            waiting = self._waiting.by_tenant
            if not has_room(self._max_queued, waiting, flight.request.shared.tenant, flight.completions):
                reason = f"{waiting.total():,} requests wait for a replica; try later, or raise --max-queued-requests."
                return self._reject(trip, OverloadedError(reason))
        trip.is_owed, trip.waiting_since = True, now if trip.waiting_since is None else trip.waiting_since
        self._waiting.add(trip)
        self._actions.append(events.Hold(flight))

    def _place(self, trip: Trip, now: float) -> bool:
        """Returns false if the flight must wait."""
        fingerprint = trip.flight.request.fingerprint
        trip.suspicion = trip.suspicion or self._suspects.find(fingerprint)
        if self._suspects.is_banned(fingerprint):
            self._reject(trip, QuarantinedError(_GUILTY))
        elif trip.suspicion and trip.suspicion.is_guilty:
            self._ban(trip, QuarantinedError(_GUILTY), now)
        elif target := self._choose(trip, now):
            self._assign(trip, target, now)
        else:
            return False
        return True

    def _choose(self, trip: Trip, now: float, needs_place: bool = False) -> ReplicaView | None:
        version, max_len = trip.flight.version, trip.flight.positions
        if version not in self._ready or len(trip.refused_by) >= _MOST_REFUSALS:
            return None
        ready, known = self._ready[version], self._known[version]
        # If no replica could ever hold the request, one of them says why.
        if trip.replica or any(each.vitals.max_model_len >= max_len for each in known):
            ready = [each for each in ready if each.vitals.max_model_len >= max_len]
        if trip.refused_by:
            ready = [each for each in ready if each.address not in trip.refused_by]
        if trip.arithmetic:
            ready = [each for each in ready if each.vitals.arithmetic == trip.arithmetic] or ready
        if needs_place or self._is_waking(version, now):
            ready = [each for each in ready if each.load < each.capacity]
        if not ready:
            return None
        if trip.suspicion and trip.suspicion.is_suspect and not (trip.replica and trip.has_progressed):
            return trip.suspicion.choose(ready, self._trials(), self._confined_s, len(known) == 1, now)
        target, why = choose_replica(ready, trip.route.key, trip.route.address)
        self._routes[why] += 1
        return target

    def _trials(self) -> dict[str, list[Suspicion]]:
        if self._on_trial is None:
            self._on_trial = {}
            for trip in self._trips.values():
                if trip.suspicion and trip.replica and not trip.has_progressed:
                    self._begin_trial(trip.suspicion, trip.replica)
        return self._on_trial

    def _begin_trial(self, suspicion: Suspicion, replica: ReplicaView) -> None:
        if self._on_trial is None or not suspicion.is_suspect:
            return
        if suspicion not in (suspects := self._on_trial.setdefault(replica.address, [])):
            suspects.append(suspicion)

    def _assign(self, trip: Trip, replica: ReplicaView, now: float) -> None:
        self._waiting.discard(trip)
        trip.replica, trip.counted = replica, trip.flight.completions
        trip.stay_began_at, trip.tokens_before = now, trip.flight.tokens
        trip.route.went_to(replica.address)
        replica.own += trip.counted
        self._aboard[replica.address][trip] = None
        if trip.suspicion:
            self._begin_trial(trip.suspicion, replica)
        self._actions.append(events.Assign(trip.flight, replica.address))

    def _move_off(self, trip: Trip, cause: MoveCause, now: float) -> None:
        assert trip.replica
        flight, address = trip.flight, trip.replica.address
        # A refusal at the door moves nothing: no replica had the flight.
        if cause is not MoveCause.REFUSED or (trip.is_owed and trip.moved_at is None and flight.tokens):
            self._actions.append(
                events.StreamMoved(flight.request.id, address, cause, flight.completions, flight.tokens)
            )
            trip.moved_at = now if trip.moved_at is None else trip.moved_at
        self._leave(trip)

    def _leave(self, trip: Trip) -> None:
        if replica := trip.replica:
            self._end_stay(trip, replica)
            replica.own -= trip.counted
            del self._aboard[replica.address][trip]
            trip.replica = None

    def _ban(self, trip: Trip, error: QuarantinedError, now: float) -> None:
        request, victims = trip.flight.request, dict(trip.suspicion.victims if trip.suspicion else {})
        if trip.replica:
            victims[trip.replica.address] = None
        if not self._suspects.is_banned(request.fingerprint):
            self._suspects.ban(request.fingerprint, now)
            self._actions.append(events.RequestBanned(request.id, tuple(victims)))
            self._notify(Suspicion(request.fingerprint).notice(is_banned=True))
        self._reject(trip, error)

    def _reject(self, trip: Trip, error: PhalanxError) -> None:
        self._forget(trip)
        self._actions.append(events.Reject(trip.flight, error))

    def _forget(self, trip: Trip) -> None:
        self._leave(trip)
        self._waiting.discard(trip)
        del self._trips[trip.flight]
