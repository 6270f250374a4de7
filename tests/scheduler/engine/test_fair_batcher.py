"""One tenant wants the whole server, and others come."""

import math
import random
from collections import Counter
from dataclasses import replace

import pytest

from phalanx.errors import OverloadedError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.engine import Engine
from phalanx.scheduler.engine.shares import has_room
from tests.simulation.model import PagedModel, alone, make_request


class Server:
    """An engine with two steps in flight."""

    def __init__(self, blocks=400, step_tokens=64, places=8, **flags):
        self.engine = Engine(Config.of("fake", **flags))
        self.engine.refusal = ""
        self.engine.clear_cache(blocks)
        self.engine.open_epoch(pb.Epoch(run_id="run", number=1), step_tokens, places)
        self.sequences, self.computed = [], Counter()
        self._model, self._sent = PagedModel({}), []

    def submit(self, tenant, count=1, length=3, max_tokens=200, n=1, **sampling):
        new = []
        for _ in range(count):
            prompt = [len(self.sequences) + len(new)] * length
            request = make_request(tenant, prompt, tenant=tenant, max_tokens=max_tokens, **sampling)
            new += [self.engine.submit(replace(request, seed=seed), 0) for seed in range(n)]
        self.sequences += new
        return new

    def run(self, steps):
        for _ in range(steps):
            self._sent += iter(self.engine.next_step, None)
            if self._sent:
                for chunk in self.engine.in_flight[0].batch:
                    self.computed[chunk.sequence.request.id] += chunk.stop - chunk.start
                self.engine.on_result(0, self._model.step(self._sent.pop(0)))
        return self

    @property
    def places(self):
        return Counter(sequence.request.id for sequence in self.engine.batcher.running)


def test_a_full_queue_still_takes_another_tenant_up_to_an_equal_share():
    server = Server(max_queued_requests=12)
    for tenant, share in (("hog", 12), ("second", 6), ("third", 4)):
        server.submit(tenant, share)
        with pytest.raises(OverloadedError, match="--max-queued-requests"):
            server.submit(tenant)


def test_the_queue_stays_bounded_whoever_asks():
    rng, held = random.Random(0), Counter()
    for tenants in range(1, 21):
        for _ in range(500):
            if has_room(100, held, tenant := rng.randrange(tenants)):
                held[tenant] += 1
        assert len(held) == tenants and held.total() <= 100 * (1 + math.log(tenants))


@pytest.mark.parametrize(
    ("limits", "load"),
    [
        ({}, {"count": 50}),
        ({}, {"n": 50}),
        ({"scheduling_policy": "priority"}, {"count": 50, "priority": -(2**63)}),
        ({"blocks": 40, "places": 64}, {"count": 50, "length": 100, "max_tokens": 60}),
        ({"step_tokens": 16}, {"count": 4, "length": 1500}),
        ({"step_tokens": 4}, {"count": 50}),
    ],
    ids=["places", "n", "priority", "blocks", "prefill", "tokens"],
)
def test_a_newcomer_is_served_at_once(limits, load):
    server = Server(**limits)
    server.submit("hog", **load)
    (newcomer,) = server.run(20).submit("new", length=30, max_tokens=10)
    # With every second step, if steps are too small for both.
    server.run(2 * (10 + math.ceil(30 / limits.get("step_tokens", 64))) + 4)
    assert newcomer.output.tolist() == alone(newcomer.request)


def test_places_are_shared_equally_and_go_back_to_a_tenant_that_is_left_alone():
    server = Server(places=12)
    server.submit("a", 40)
    assert server.run(5).places == {"a": 12}
    others = server.submit("b", 40)
    assert server.run(10).places == {"a": 6, "b": 6}
    others += server.submit("c", 2)
    assert server.run(10).places == {"a": 5, "b": 5, "c": 2}
    assert server.run(50).engine.batcher.preemptions == 8
    for sequence in others:
        server.engine.cancel(sequence)
    assert server.run(10).places == {"a": 12}


def test_tenants_with_deep_queues_get_equal_work_and_seldom_preempt_each_other():
    server = Server(places=9)
    for tenant, max_tokens in (("a", 7), ("b", 20), ("c", 50)):
        server.submit(tenant, 200, length=1, max_tokens=max_tokens)
    computed = server.run(300).computed
    assert min(computed.values()) > 0.75 * max(computed.values()) and computed.total() > 0.9 * 9 * 300
    assert server.engine.batcher.preemptions == 0


def test_prefill_is_shared_equally_and_does_not_slow_another_tenants_stream():
    server = Server(blocks=2000, places=32)
    (stream,) = server.submit("stream")
    server.run(50).submit("long", 3, length=3000, max_tokens=1)
    server.submit("short", 300, length=20, max_tokens=1)
    before = len(stream.output)
    computed = server.run(60).computed
    assert len(stream.output) - before == 60
    assert computed["long"] == pytest.approx(computed["short"], rel=0.15) and computed["long"] > 0.45 * 60 * 60


def test_with_one_place_tenants_take_turns():
    server = Server(places=1)
    for tenant in "abc":
        server.submit(tenant, 3, max_tokens=4)
    order = [sequence.request.id for sequence, token in server.run(60).engine.outputs if token.finish_reason]
    assert "".join(order) == "abcabcabc"


def test_a_request_that_needs_the_whole_cache_is_not_starved_by_small_ones():
    server = Server(blocks=20)
    server.submit("small", 300, max_tokens=9)
    (large,) = server.run(5).submit("large", length=250, max_tokens=60)
    server.run(150)
    assert large.output.tolist() == alone(large.request) and server.engine.queued > 100


def test_completions_still_compute_their_prompt_once():
    server = Server(places=32, step_tokens=32)
    server.submit("other", 8)
    server.run(5).submit("many", n=8, length=321, max_tokens=1)
    assert server.run(40).computed["many"] == 320 + 8
