"""A made-up replica: a batch, a prefix cache, a quarantine, and the ways in which a real one fails."""

import itertools
from collections import Counter, OrderedDict
from dataclasses import dataclass

from phalanx.errors import OverloadedError, QuarantinedError, UnavailableError
from phalanx.gateway.routing.events import ModelVersion, ReplicaState, Vitals
from phalanx.protos import BLOCK_SIZE
from phalanx.scheduler.engine.quarantine import STRIKES_TO_CONVICT

VERSION = ModelVersion(("model",), "old")
VOCAB_SIZE = 50_000
STEP_S, HEARTBEAT_S = 0.1, 0.5
CRASHES_SCHEDULER, CRASHES_WORKER, CRASHES_IN_DECODE, CRASHES_NOW_AND_THEN = POISONS = range(4)
"""A prompt that ends with one of these tokens crashes replicas. No other prompt has them."""


def token_at(weights_id, seed, position):
    return 10 + hash((weights_id == "old", seed, position)) % (VOCAB_SIZE - 10)


@dataclass(eq=False)
class SimulatedSubmit:
    link: object
    number: int
    request: object
    positions: dict
    """By seed, how many tokens each open completion has."""
    steps: int = 0


class SimulatedReplica:
    def __init__(self, fleet, address, max_seqs=16, version=VERSION, cache_tokens=None, max_queued=64):
        self.fleet, self.clock, self.address, self.version = fleet, fleet.clock, address, version
        self.max_seqs, self.max_queued = max_seqs, max_queued
        self.cache_tokens = cache_tokens or 2048 * max_seqs
        self.state, self.is_frozen = ReplicaState.READY, False
        self.links, self.submits = [], []
        self.served = self.crashes = self.life = 0
        self._cache, self._strikes, self._is_stepping = OrderedDict(), Counter(), False
        self._beat()

    @property
    def load(self):
        return sum(len(submit.positions) for submit in self.submits)

    def vitals(self):
        return Vitals(
            self.state, self.version, "", 8192, self.max_seqs, self.load, 0, 0, self.cache_tokens, crashes=self.crashes
        )

    def on_submit(self, link, number, request, positions):
        if self.is_frozen or link not in self.links:
            return
        if self._strikes[request.fingerprint] >= STRIKES_TO_CONVICT:
            link.tell("failure", number, QuarantinedError())
        elif self.state is ReplicaState.DRAINING:
            link.tell("failure", number, UnavailableError())
        elif self.load >= self.max_seqs + self.max_queued:
            link.tell("failure", number, OverloadedError())
        else:
            self.submits.append(SimulatedSubmit(link, number, request, positions))
            self.served += 1
            link.tell("accepted", number)
            self._wake()

    def on_cancel(self, link, number):
        self.submits = [each for each in self.submits if (each.link, each.number) != (link, number)]

    def on_notice(self, link, notice):
        for other in self.links:
            if other is not link:
                other.tell("notice", notice)

    def on_closed(self, link):
        self.links = [each for each in self.links if each is not link]
        self.submits = [each for each in self.submits if each.link is not link]

    def kill(self, down_s, blameless=False, version=None):
        """A frozen replica's links have timed out by the time that it is killed."""
        if self.state is ReplicaState.DOWN:
            return
        for link in self.links:
            link.tell("lost", blameless)
        self.state, self.is_frozen, self.life = ReplicaState.DOWN, False, self.life + 1
        self.links, self.submits, self.crashes, self.version = [], [], 0, version or self.version
        self._cache.clear()
        self._strikes.clear()
        self._later(down_s, self._set_state, ReplicaState.READY)

    def freeze(self, frozen_s):
        if self.state is not ReplicaState.DOWN and not self.is_frozen:
            self.is_frozen = True
            for link in self.links:
                self.clock.after(2, link.tell, "lost", False)
            self.links, self.submits = [], []
            self._later(frozen_s, setattr, self, "is_frozen", False)

    def lose_worker(self, recovery_s, is_crash=False):
        if self.state is ReplicaState.READY:
            self.crashes += is_crash
            self._set_state(ReplicaState.RECOVERING)
            self._later(recovery_s, self._recover)

    def drain(self, down_s, version=None, timeout_s=30):
        if self.state is ReplicaState.READY:
            self._set_state(ReplicaState.DRAINING)
            self._later(STEP_S, self._stop_if_drained, down_s, version, self.clock.now + timeout_s)

    def _stop_if_drained(self, down_s, version, deadline):
        if self.submits and self.clock.now < deadline:
            self._later(STEP_S, self._stop_if_drained, down_s, version, deadline)
        else:
            self.kill(down_s, blameless=not self.is_frozen, version=version)

    def _later(self, delay_s, call, *args):
        life = self.life
        self.clock.after(delay_s, lambda: life == self.life and call(*args))

    def _recover(self):
        if self.state is ReplicaState.RECOVERING:
            self._set_state(ReplicaState.READY)

    def _set_state(self, state):
        self.state = state
        self._report()
        self._wake()

    def _beat(self):
        self._report()
        self.clock.after(HEARTBEAT_S * self.clock.rng.uniform(0.9, 1.1), self._beat)

    def _report(self):
        vitals = self.vitals()
        for link in self.links:
            link.tell("vitals", vitals)

    def _wake(self):
        if self.submits and not self._is_stepping:
            self._is_stepping = True
            self.clock.after(STEP_S, self._step)

    def _step(self):
        self._is_stepping = False
        if self.state not in (ReplicaState.READY, ReplicaState.DRAINING):
            return
        places = itertools.accumulate((len(submit.positions) for submit in self.submits), initial=0)
        batch = [submit for submit, before in zip(self.submits, places, strict=False) if before < self.max_seqs]
        if not any(map(self._crashes, batch)):
            for submit in batch:
                self._advance(submit)
            self.submits = [submit for submit in self.submits if submit.positions]
            self._wake()

    def _crashes(self, submit):
        poison, fingerprint = submit.request.prompt[-1], submit.request.fingerprint
        if submit.steps != {0: 0, 1: 0, CRASHES_IN_DECODE: 1, CRASHES_NOW_AND_THEN: 20}.get(poison):
            return False
        self.fleet.crashed.append(self.address)
        if poison != CRASHES_WORKER:
            self.kill(self.fleet.restart_s)
            return True
        self._strikes[fingerprint] += 1
        if self._strikes[fingerprint] >= STRIKES_TO_CONVICT:
            for guilty in [each for each in self.submits if each.request.fingerprint == fingerprint]:
                self.submits.remove(guilty)
                guilty.link.tell("failure", guilty.number, QuarantinedError())
        self.lose_worker(self.fleet.recovery_s, is_crash=True)
        return True

    def _advance(self, submit):
        request, tokens = submit.request, []
        if not submit.steps:
            self.fleet.on_prefill(request, self._use_cache(request.prompt, request))
        submit.steps += 1
        length = request.max_len - len(request.prompt)
        for seed, position in list(submit.positions.items()):
            stop = submit.positions[seed] = min(position + self.fleet.tokens_a_step, length)
            tokens.append((seed, [token_at(self.version.weights_id, seed, at) for at in range(position, stop)]))
            if stop == length:
                del submit.positions[seed]
                output = [token_at(self.version.weights_id, seed, at) for at in range(length)]
                self._use_cache([*request.prompt, *output], request)
        submit.link.tell("tokens", submit.number, tokens)

    def _use_cache(self, token_ids, request):
        """Caches the tokens, and returns how many were cached before."""
        blocks = zip(*[iter(token_ids)] * BLOCK_SIZE, strict=False)
        keys = list(itertools.accumulate(blocks, lambda *pair: hash(pair), initial=hash(request.shared.salt)))[1:]
        hits = len(list(itertools.takewhile(self._cache.__contains__, keys)))
        for key in reversed(keys):
            self._cache[key] = None
            self._cache.move_to_end(key)
        while len(self._cache) * BLOCK_SIZE > self.cache_tokens:
            self._cache.popitem(last=False)
        return hits * BLOCK_SIZE
