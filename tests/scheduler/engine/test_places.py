"""One call with many completions, and others beside it."""

from dataclasses import replace

import pytest

from tests.simulation.model import alone, make_request
from tests.simulation.world import World


def submit(world, request, n):
    return [world.submit(replace(request, seed=index)) for index in range(n)]


@pytest.mark.parametrize(
    "scarce",
    [{"max_num_seqs": 32}, {"max_num_batched_tokens": 32}, {"num_gpu_blocks_override": 32}],
    ids=["places", "tokens", "blocks"],
)
def test_a_small_request_does_not_wait_for_a_large_call(scarce):
    world = World(**{"max_num_seqs": 64, "max_model_len": 128} | scarce).serve()
    large = submit(world, make_request("large", max_tokens=40), 100)
    world.run_until(lambda: sum(bool(call.tokens) for call in large) >= 30)
    small = world.submit(make_request("small", max_tokens=2))
    world.run_until(lambda: small.end)
    assert not any(call.end for call in large)
    assert max(len(call.tokens) for call in large) < 16
    world.run_until(lambda: all(call.end for call in large))
    assert all(call.tokens == alone(call.request) for call in [small, *large])


def test_a_call_alone_has_every_place():
    world = World(max_num_seqs=32).serve()
    submit(world, make_request("large", max_tokens=40), 100)
    assert (len(world.run_for(0.2).engine.batcher.running), world.engine.batcher.preemptions) == (32, 0)


def test_a_large_call_ends_although_others_keep_every_place_wanted():
    world = World(max_num_seqs=4).serve()
    large = submit(world, make_request("large"), 6)
    while not all(call.end for call in large):
        assert len(world.calls) < 200, "the large call starves"
        if len(world.engine.sequences) < 16:
            world.submit(make_request("other"))
        else:
            world.run_for(0.02)
    assert all(call.tokens == alone(call.request) for call in large)
