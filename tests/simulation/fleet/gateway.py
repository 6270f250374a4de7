"""A made-up gateway around the real dispatcher. It does just what the actions say, so a wrong one shows in a stream."""

import itertools
from dataclasses import dataclass, field

from phalanx.gateway.routing import events
from phalanx.gateway.routing.dispatcher import TICK_S, Dispatcher
from phalanx.gateway.routing.events import ReplicaState

LATENCY_S = 0.002


@dataclass(eq=False)
class SimulatedCall:
    flight: events.Flight
    outputs: dict
    """By seed."""
    on_done: object
    last_token_at: float
    longest_pause_s: float = 0
    error: Exception | None = None
    is_cancelled: bool = False
    addresses: list = field(default_factory=list)

    @property
    def length(self):
        return self.flight.request.max_len - len(self.flight.request.prompt)

    @property
    def positions(self):
        return {seed: len(output) for seed, output in self.outputs.items() if len(output) < self.length}


class SimulatedLink:
    def __init__(self, gateway, replica):
        self.gateway, self.replica, self.calls = gateway, replica, {}

    def ask(self, call, *args):
        self.gateway.clock.after(LATENCY_S, call, self, *args)

    def tell(self, kind, *args):
        self.gateway.clock.after(LATENCY_S, self.gateway.hear, self, kind, args)


class SimulatedGateway:
    def __init__(self, fleet, max_queued=4096, recovery_timeout_s=300):
        self.fleet, self.clock = fleet, fleet.clock
        self.dispatcher = Dispatcher(max_queued, recovery_timeout_s, move_after_s=2)
        self.links, self.calls, self.notes = {}, {}, []
        self._listed, self._numbers = [], itertools.count(1)
        self.clock.after(self.clock.rng.uniform(0, TICK_S), self._tick)

    def list_replicas(self, addresses):
        self._listed = list(addresses)
        self._perform(self.dispatcher.on_listed(self._listed, self.clock.now))

    def submit(self, call):
        self.calls[call.flight] = call
        self._perform(self.dispatcher.on_submit(call.flight, self.clock.now))

    def cancel(self, call):
        if call.flight in self.calls:
            call.is_cancelled = True
            for link in self.links.values():
                self._withdraw(call, link)
            self._end(call, finished=False)

    def hear(self, link, kind, args):
        address, now = link.replica.address, self.clock.now
        if self.links.get(address) is not link:
            return
        if kind == "vitals":
            self._perform(self.dispatcher.on_vitals(address, *args, now))
        elif kind == "notice":
            self.dispatcher.on_notice(*args, now)
        elif kind == "lost":
            del self.links[address]
            self._perform(self.dispatcher.on_lost(address, "gone", now, *args))
        elif call := link.calls.get(args[0]):
            if kind == "accepted":
                self.dispatcher.on_accepted(call.flight)
            elif kind == "failure":
                del link.calls[args[0]]
                self._perform(self.dispatcher.on_failure(call.flight, args[1], now))
            else:
                self._on_tokens(call, link, *args)

    def _on_tokens(self, call, link, number, tokens):
        flight, now = call.flight, self.clock.now
        for seed, token_ids in tokens:
            call.outputs[seed] += token_ids
            flight.tokens += len(token_ids)
        call.longest_pause_s, call.last_token_at = max(call.longest_pause_s, now - call.last_token_at), now
        self._perform(self.dispatcher.on_resumed(flight, now))
        flight.completions = len(call.positions)
        if not flight.completions:
            del link.calls[number]
            self._end(call, finished=True)

    def _end(self, call, finished):
        if self.calls.pop(call.flight, None):
            self._perform(self.dispatcher.on_end(call.flight, self.clock.now, finished))
            call.on_done(call)

    def _tick(self):
        for address in self._listed:
            if address not in self.links:
                self._connect(self.fleet.replicas[address])
        self._perform(self.dispatcher.on_tick(self.clock.now))
        self.clock.after(TICK_S, self._tick)

    def _connect(self, replica):
        if replica.state is not ReplicaState.DOWN and not replica.is_frozen:
            link = self.links[replica.address] = SimulatedLink(self, replica)
            replica.links.append(link)
            link.tell("vitals", replica.vitals())

    @staticmethod
    def _withdraw(call, link):
        for number in [number for number, each in link.calls.items() if each is call]:
            del link.calls[number]
            link.ask(link.replica.on_cancel, number)

    def _perform(self, actions):
        for action in actions:
            match action:
                case events.Assign(flight, address):
                    call, link, number = self.calls[flight], self.links[address], next(self._numbers)
                    link.calls[number] = call
                    call.addresses.append(address)
                    link.ask(link.replica.on_submit, number, flight.request, call.positions)
                case events.Withdraw(flight, address):
                    self._withdraw(self.calls[flight], self.links[address])
                case events.Reject(flight, error):
                    self.calls[flight].error = error
                    self._end(self.calls[flight], finished=False)
                case events.Notify(address, notice):
                    self.links[address].ask(self.links[address].replica.on_notice, notice)
                case events.Dismiss(address):
                    if link := self.links.pop(address, None):
                        link.ask(link.replica.on_closed)
                case _:
                    self.notes.append(action)
