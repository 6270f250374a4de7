"""Loads and faults for a simulated fleet. Each function returns what it measured, or asserts what must hold."""

import statistics

from phalanx.errors import QuarantinedError
from phalanx.gateway.routing.events import ModelVersion, ReplicaState
from tests.simulation.fleet.replica import VERSION
from tests.simulation.fleet.world import SimulatedFleet

NEW_VERSION = ModelVersion(VERSION.names, "new")
SYSTEM_TOKENS = 500


def run_chats(seed, sizes, gateways, chats, turns=6, system_prompts=1):
    """The chats share long system prompts. About a third of the fleet's places are in use at the peak."""
    fleet = SimulatedFleet(seed, sizes, gateways, tokens_a_step=16)
    systems, fleet.uncounted_tokens = [fleet.words(SYSTEM_TOKENS) for _ in range(system_prompts)], SYSTEM_TOKENS
    span_s = chats * turns / sum(sizes)
    for _ in range(chats):
        fleet.clock.after(fleet.rng.uniform(0, span_s), fleet.chat, fleet.rng.choice(systems), turns)
    fleet.run_for(span_s + turns)
    fleet.run_until_idle()
    fleet.check_streams()
    assert len(fleet.calls) == chats * turns
    return fleet


def check_chats(seed, sizes, gateways, chats, **settings):
    fleet, large = (
        run_chats(seed, sizes, gateways, chats, **settings),
        run_chats(seed, [sum(sizes)], 1, chats, **settings),
    )
    # The busiest tenth, since a single replica's share of a few chats is mostly chance.
    served = sorted((replica.served for replica in fleet.replicas.values()), reverse=True)
    assert statistics.mean(served[: max(len(sizes) // 10, 1)]) < 2 * statistics.mean(served), "the chats do not spread"
    assert fleet.hit_rate > 0.9 * large.hit_rate, "the hit rate is too low"
    return fleet.hit_rate, large.hit_rate


def run_burst(seed, sizes, gateways, is_one_prompt=False):
    """Fills half of the fleet's places with calls that do not end. Returns each replica's usage."""
    fleet = SimulatedFleet(seed, sizes, gateways, tokens_a_step=0)
    hot, span_s = fleet.words(64), sum(sizes) / 200
    for _ in range(sum(sizes) // 2):
        fleet.clock.after(fleet.rng.uniform(0, span_s), fleet.call, hot if is_one_prompt else fleet.words(64), 100)
    fleet.run_for(span_s + 0.1)
    return [replica.load / replica.max_seqs for replica in fleet.replicas.values()]


def check_balance(seed, replicas=100, gateways=4):
    """Returns the usage of replicas of each of three sizes, and the highest of any."""
    usages = run_burst(seed, [(8, 16, 32)[index % 3] for index in range(replicas)], gateways)
    by_size = [statistics.mean(usages[first::3]) for first in range(3)]
    assert all(0.4 < usage < 0.6 for usage in by_size), "load is not in proportion to size"
    assert max(usages) <= 1.25, "a replica is overloaded"
    return by_size, max(usages)


def check_hot_prompt(seed, replicas=100, gateways=4):
    """Gateways hear of each other's prompts only with the next heartbeat, so the bound holds only for each of them."""
    fullest = max(run_burst(seed, [16] * replicas, gateways, is_one_prompt=True))
    assert fullest <= gateways, "a replica is overloaded"
    return fullest


def check_faults(seed, replicas, gateways, faults, clients, interval_s):
    """Kills, freezes, drains, recoveries, changes of the list and cancels, all at random. No call may fail."""
    fleet = SimulatedFleet(seed, [16] * replicas, gateways, tokens_a_step=2)
    rng, addresses = fleet.rng, list(fleet.replicas)
    fleet.keep_busy(clients, faults * interval_s)
    for _ in range(faults):
        fleet.run_for(rng.expovariate(1 / interval_s))
        replica, gateway = rng.choice(list(fleet.replicas.values())), rng.choice(fleet.gateways)
        kind = rng.choice(["kill", "kill", "kill", "freeze", "drain", "lose_worker", "crash", "unlist"])
        if kind == "unlist":
            gateway.list_replicas([address for address in addresses if address != replica.address])
            fleet.clock.after(rng.uniform(0, 5), gateway.list_replicas, addresses)
        elif kind == "crash":
            replica.lose_worker(rng.uniform(0.1, 6), is_crash=True)
        else:
            getattr(replica, kind)(rng.uniform(0.1, 6))
        if gateway.calls:
            gateway.cancel(rng.choice(list(gateway.calls.values())))
    fleet.run_until_idle()
    fleet.check_streams()
    assert sum(len(set(call.addresses)) > 1 for call in fleet.calls) > faults / 4
    return fleet


def check_upgrade(seed, replicas=6):
    """Each replica in turn drains and comes back with new weights."""
    fleet = SimulatedFleet(seed, [16] * replicas, 2, tokens_a_step=4)
    fleet.keep_busy(3 * replicas, 8 * replicas + 10, versions=(VERSION, NEW_VERSION))
    for replica in fleet.replicas.values():
        fleet.run_for(8)
        replica.drain(2, NEW_VERSION)
    fleet.run_for(10)
    fleet.run_until_idle()
    fleet.check_streams()
    return fleet


def run_poison(seed, poison, replicas, gateways, clients, retries=12, patience_s=1000, n=3, **settings):
    """A client retries a request that crashes replicas, through each gateway in turn, while others keep them busy.

    Returns the fleet, the client's calls, and the most replicas that were not ready at one time.
    """
    fleet = SimulatedFleet(seed, [16] * replicas, gateways, **settings)
    fleet.keep_busy(clients, 20, lengths=(5, 60))
    fleet.run_for(2)
    prompt, tries, most_down = [*fleet.words(40), poison], [], 0
    for attempt in range(retries):
        gateway, deadline = fleet.gateways[attempt % gateways], fleet.clock.now + patience_s
        tries.append(call := fleet.call(prompt, 200, n=n, gateway=gateway))
        while call.flight in gateway.calls and fleet.clock.now < deadline:
            fleet.run_for(0.2)
            most_down = max(most_down, sum(each.state is not ReplicaState.READY for each in fleet.replicas.values()))
        gateway.cancel(call)
    fleet.run_for(max(21 - fleet.clock.now, 0))
    fleet.run_until_idle()
    fleet.check_streams([call for call in fleet.calls if call not in tries])
    return fleet, tries, most_down


def check_poison(seed, poison, replicas, gateways, clients, most_reached, **settings):
    fleet, tries, most_down = run_poison(seed, poison, replicas, gateways, clients, **settings)
    assert len(set(fleet.crashed)) <= most_reached, "the request reached too many replicas"
    assert most_down < replicas, "the whole fleet was down"
    assert isinstance(tries[-1].error, QuarantinedError), "the request was not convicted"
    return fleet
