"""Finds a request that crashes replicas, since moving it on and on would take the whole fleet down.

A gateway cannot tell such a crash from a kill. So a suspect is first confined to the replicas that have already failed
with it, which only delays a bystander. It is failed only once chance is no explanation, given how often replicas fail
without it. Gateways tell each other of suspects and bans, so that a retry through another does not start afresh.
"""

import hashlib
import json
import math
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from phalanx.gateway.routing.balance import ReplicaView
from phalanx.scheduler.engine.quarantine import BAN_S

TOKENS_OF_PROGRESS = 4
"""One token proves little: it comes from the prefill that follows each move, and the crash may be in a decode."""
STRIKES_ALONE_TO_CONVICT = 3
CHANCE_TO_CONVICT = 1e-8
CONFINED_S = 30
"""How long a suspect waits for a replica that it has been on, before it may try another."""
_LEAST_RATE = 1 / 600
"""Failures of one replica in a second, in a fleet that has shown none."""
_LEAST_STAY_S = 0.25
_LEAST_SPAN_S = 10
_MOST_RECORDS = 1 << 15
_TOGETHER = {0: 64, 1: 64, 2: 64, 3: 8}
"""By its strikes in a row: with how many suspects, itself included, a suspect may share a replica. Then it is alone."""


@dataclass(eq=False, slots=True)
class Suspicion:
    """What is held against a prompt with its settings and tenant. Retries and all completions share it."""

    fingerprint: bytes
    strikes: int = 0
    """The failures of replicas that had it."""
    in_a_row: int = 0
    """Those since it last made progress."""
    exposed_s: float = 0
    """How long it was on replicas for those, apart from the first."""
    alone_on: list[str] = field(default_factory=list)
    """Where it got the latest of those, for as long as no other suspect was there."""
    victims: dict[str, None] = field(default_factory=dict)
    struck_at: float = 0
    is_guilty: bool = False

    @property
    def is_suspect(self) -> bool:
        """One that makes progress between failures is never failed, but is confined in the end."""
        return self.in_a_row >= 2 or self.strikes >= 4

    @property
    def company(self) -> int:
        return _TOGETHER.get(self.in_a_row, 1)

    @property
    def _delay_s(self) -> float:
        """Before a move. It serves only the verdict, so a stream that makes progress has none.

        It lets failures with one cause all be found first. Once a suspect must have few others beside it, the delay
        differs between suspects, so that those of several gateways do not reach a restarted replica together.
        """
        if self.in_a_row < 3:
            return 0.5 * (self.in_a_row == 2)
        return 0.5 + 2.5 * hashlib.sha256(self.fingerprint + self.strikes.to_bytes(8)).digest()[0] / 255

    def on_progress(self) -> None:
        self.in_a_row, self.exposed_s, self.alone_on, self.is_guilty = 0, 0, [], False

    def notice(self, is_banned: bool = False) -> bytes:
        """Gateways of other versions read this, so a key's meaning never changes."""
        counts = {"strikes": self.strikes, "in_a_row": self.in_a_row, "exposed_s": self.exposed_s}
        places = {"alone_on": self.alone_on, "victims": list(self.victims)[-8:]}
        return json.dumps({"fingerprint": self.fingerprint.hex(), "is_banned": is_banned, **counts, **places}).encode()

    def choose(
        self,
        ready: Sequence[ReplicaView],
        on_trial: Mapping[str, Sequence["Suspicion"]],
        confined_s: float,
        is_only_replica: bool,
        now: float,
    ) -> ReplicaView | None:
        """Where a suspect may run now. `on_trial` has each replica's suspects that have yet to make progress."""
        known = [each for each in ready if each.address in self.victims]
        fresh = [each for each in ready if each.address not in self.victims]
        has_waited = now - self.struck_at >= (confined_s if self.in_a_row >= 2 else confined_s / 3)
        if self.alone_on and not (has_waited or is_only_replica):
            # A replica that crashes on any request must not be the only witness.
            known = [each for each in known if each.address != self.alone_on[-1]]
        is_cheap = len(self.victims) < 2 or (len(self.victims) == 2 and len(fresh) > 2)
        allowed = known + fresh if is_cheap else known or (fresh if has_waited else [])

        latest_s = now - self._delay_s
        key, best, best_rank = int.from_bytes(self.fingerprint[:8]), None, None
        for each in allowed if self.struck_at <= latest_s else ():
            others = [other for other in on_trial.get(each.address, ()) if other is not self]
            if each.since <= latest_s and all(len(others) < suspect.company for suspect in (self, *others)):
                rank = each.load < each.capacity, -len(others), each.address in self.victims, each.score(key)
                if best_rank is None or rank > best_rank:
                    best, best_rank = each, rank
        return best


class Suspects:
    def __init__(self) -> None:
        self._records = OrderedDict[bytes, Suspicion]()
        """In the order of their last strikes."""
        self._banned_until = OrderedDict[bytes, float]()
        self._failures = deque[tuple[float, float]](maxlen=1024)
        """When a replica failed, and its part of the replicas that could have."""

    def find(self, fingerprint: bytes) -> Suspicion | None:
        return self._records.get(fingerprint)

    def open(self, fingerprint: bytes) -> Suspicion:
        return self._records.get(fingerprint) or Suspicion(fingerprint)

    def acquit(self, fingerprint: bytes) -> None:
        """An equal request has finished. Open ones keep their record, since the crash may depend on the seed."""
        self._records.pop(fingerprint, None)

    def ban(self, fingerprint: bytes, now: float) -> None:
        self._banned_until.pop(fingerprint, None)
        self._banned_until[fingerprint] = now + BAN_S
        self.acquit(fingerprint)
        if len(self._banned_until) > _MOST_RECORDS:
            self._banned_until.popitem(last=False)

    def hear(self, notice: bytes, now: float) -> None:
        """Takes another gateway's record over, if it has more strikes. A notice that cannot be read is ignored."""
        try:
            told = json.loads(notice)
            fingerprint, is_banned = bytes.fromhex(told["fingerprint"]), told["is_banned"] is True
            strikes, in_a_row, exposed_s = int(told["strikes"]), int(told["in_a_row"]), float(told["exposed_s"])
            alone_on, victims = list(map(str, told["alone_on"])), dict.fromkeys(map(str, told["victims"]))
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            return
        record = self.open(fingerprint)
        if is_banned:
            self.ban(fingerprint, now)
        elif record.strikes < strikes < 1 << 32 and 0 <= in_a_row <= strikes and 0 <= exposed_s < math.inf:
            record.strikes, record.in_a_row, record.exposed_s, record.alone_on = strikes, in_a_row, exposed_s, alone_on
            record.victims |= victims
            self._keep(record, now)

    def is_banned(self, fingerprint: bytes) -> bool:
        return fingerprint in self._banned_until

    def expire(self, now: float) -> None:
        while self._banned_until and next(iter(self._banned_until.values())) <= now:
            self._banned_until.popitem(last=False)
        while self._records and next(iter(self._records.values())).struck_at + BAN_S <= now:
            self._records.popitem(last=False)
        while self._failures and self._failures[0][0] + BAN_S <= now:
            self._failures.popleft()

    def strike(self, address: str, stays_s: Mapping[Suspicion, float], replicas: int, ready: int, now: float) -> None:
        """A replica has failed. `stays_s` has what was on it, and for how long. The counts are of its version."""
        self._failures.append((now, 1 / max(ready, 1)))
        span_s = max(now - self._failures[0][0], _LEAST_SPAN_S)
        parts = sum(part for _, part in self._failures)
        stalled = [record for record in stays_s if record.in_a_row >= 2]
        for record, stay_s in stays_s.items():
            is_alone = len(stalled) == 1 and stalled[0] is record
            record.alone_on = [*record.alone_on[-7:], address] if is_alone else []
            record.exposed_s += max(stay_s, _LEAST_STAY_S) if record.in_a_row else 0
            record.strikes, record.in_a_row = record.strikes + 1, record.in_a_row + 1
            record.victims[address] = None
            if len(record.alone_on) >= STRIKES_ALONE_TO_CONVICT and len(set(record.alone_on)) >= min(replicas, 2):
                rate = parts * max(1 - record.in_a_row / len(self._failures), 0) / span_s
                expected, count = max(rate, _LEAST_RATE) * record.exposed_s, record.in_a_row - 1
                # Poisson's tail is below expected ** count / count!.
                record.is_guilty = count * math.log(expected) - math.lgamma(count + 1) < math.log(CHANCE_TO_CONVICT)
            self._keep(record, now)

    def _keep(self, record: Suspicion, now: float) -> None:
        self._records.pop(record.fingerprint, None)
        self._records[record.fingerprint], record.struck_at = record, now
        if len(self._records) > _MOST_RECORDS:
            self._records.popitem(last=False)
