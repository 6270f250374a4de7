"""Replicas behind several gateways in simulated time, with their clients and the checks on what those get."""

import itertools

from phalanx.gateway.routing.events import Flight
from phalanx.scheduler.request import Limits, new_request
from phalanx.scheduler.sampling import Sampling
from tests.simulation.clock import Clock
from tests.simulation.fleet.gateway import SimulatedCall, SimulatedGateway
from tests.simulation.fleet.replica import VERSION, VOCAB_SIZE, SimulatedReplica, token_at

LIMITS = Limits(4096, VOCAB_SIZE, frozenset())


class SimulatedFleet:
    def __init__(self, seed, sizes, gateways, tokens_a_step=1, restart_s=8, recovery_s=1, **settings):
        """`sizes` has each replica's places. The other settings are the gateways'."""
        self.clock = Clock(seed)
        self.rng = self.clock.rng
        self.tokens_a_step, self.restart_s, self.recovery_s = tokens_a_step, restart_s, recovery_s
        self.calls, self.crashed = [], []
        self.looked_up_tokens = self.cached_tokens = self.uncounted_tokens = 0
        self.replicas = {}
        for index, size in enumerate(sizes):
            address = f"replica-{index}:50051"
            self.replicas[address] = SimulatedReplica(self, address, size)
        self.gateways = [SimulatedGateway(self, **settings) for _ in range(gateways)]
        for gateway in self.gateways:
            gateway.list_replicas(self.replicas)
        self._seeds = itertools.count()
        self.run_for(0.2)

    @property
    def hit_rate(self):
        """Of the prompts without their first `uncounted_tokens`, since a system prompt is a hit on any replica."""
        return self.cached_tokens / self.looked_up_tokens

    def on_prefill(self, request, cached_tokens):
        self.looked_up_tokens += len(request.prompt) - self.uncounted_tokens
        self.cached_tokens += max(cached_tokens - self.uncounted_tokens, 0)

    def run_for(self, duration_s):
        end = self.clock.now + duration_s
        while self.clock.now < end:
            self.clock.advance()

    def run_until_idle(self, limit_s=1000):
        end = self.clock.now + limit_s
        while any(gateway.calls for gateway in self.gateways):
            assert self.clock.now < end, "a call never ends"
            self.run_for(0.5)

    def words(self, count):
        return self.rng.choices(range(10, VOCAB_SIZE), k=count)

    def call(self, prompt, length, on_done=lambda call: None, n=1, tenant="", gateway=None, versions=(VERSION,)):
        gateway = gateway or self.rng.choice(self.gateways)
        request = new_request("", prompt, Sampling(max_tokens=length), LIMITS, self.rng, tenant)
        ready = [version for version in versions for _ in range(gateway.dispatcher.ready_replicas(version))]
        flight = Flight(request, self.rng.choice(ready or versions), n)
        call = SimulatedCall(flight, {next(self._seeds): [] for _ in range(n)}, on_done, self.clock.now)
        self.calls.append(call)
        gateway.submit(call)
        return call

    def chat(self, history, turns, reply_tokens=48):
        """Each turn goes through any gateway, as behind a load balancer."""
        prompt = history + self.words(self.rng.randint(10, 60))

        def go_on(call):
            if turns > 1 and not call.error:
                (reply,) = call.outputs.values()
                self.clock.after(self.rng.uniform(0, 0.4), self.chat, prompt + reply, turns - 1)

        self.call(prompt, reply_tokens, go_on)

    def keep_busy(self, clients, duration_s, lengths=(5, 200), **settings):
        end = self.clock.now + duration_s

        def ask(_=None):
            if self.clock.now < end:
                n, tenant = self.rng.choice([1, 1, 1, 3]), self.rng.choice("abc")
                prompt, length = self.words(20), self.rng.randint(*lengths)
                self.call(prompt, length, lambda _: self.clock.after(0.05, ask), n, tenant, **settings)

        for _ in range(clients):
            self.clock.after(self.rng.uniform(0, 1), ask)

    def check_streams(self, calls=None):
        """Every call has just the tokens of an undisturbed run on its own weights, and nothing is left behind."""
        for call in self.calls if calls is None else calls:
            assert not call.error, f"a call failed: {call.error!r}"
            for seed, output in call.outputs.items():
                expected = [token_at(call.flight.version.weights_id, seed, at) for at in range(call.length)]
                assert output == (expected[: len(output)] if call.is_cancelled else expected), "a stream has changed"
        self.run_for(0.1)
        assert not any(replica.submits for replica in self.replicas.values()), "a replica keeps a request"
        for gateway in self.gateways:
            snapshot = gateway.dispatcher.snapshot(self.clock.now)
            assert not snapshot.waiting and not any(replica.streams for replica in snapshot.replicas)
