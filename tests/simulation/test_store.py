"""What a replica writes to the KV store and fetches from it, case by case."""

import dataclasses
import gc
import weakref
from types import SimpleNamespace

import pytest

from phalanx.protos import BLOCK_SIZE
from phalanx.scheduler.config import StoreKeys
from phalanx.scheduler.engine.store.generation import Generation
from phalanx.scheduler.group import notes
from tests.simulation.model import alone, make_request, scores_alone
from tests.simulation.store import FLAGS, Store
from tests.simulation.worker import PAGE_BYTES
from tests.simulation.world import World

BLOCKS = 10
PROMPT = list(range(BLOCKS * BLOCK_SIZE + 5))
CACHED = BLOCKS * BLOCK_SIZE


def _replica(store, network=None, prepare=lambda world: None, **flags):
    world = World(0, network, **FLAGS | {"kv_store_timeout_s": 1, "max_model_len": 512} | flags).use_store(store)
    prepare(world)
    return world.serve().run_for(0.1)


def _counts(world):
    return world.engine.store.counts


def _finish(world, *calls):
    world.run_until(lambda: all(call.end for call in calls))
    assert [call.tokens for call in calls] == [alone(call.request) for call in calls]
    return [call.sequence.cached_tokens for call in calls]


def _cached(world, prompt=PROMPT, **settings):
    """The simulation's usual weights go unnamed."""
    weights_id = world.lifecycle.placement.weights_id.removeprefix("weights")
    request = make_request("a", prompt, weights_id=weights_id, **{"max_tokens": 2} | settings)
    return _finish(world, world.submit(request))[0]


def _filled(**options):
    world = _replica(store := Store(), **options)
    assert _cached(world) == 0
    world.run_until(lambda: not _counts(world).backlog_pages)
    return store, world


@pytest.fixture
def store():
    return _filled(tensor_parallel_size=1)[0]


@pytest.mark.parametrize(("windows", "is_hybrid", "pages"), [((0,), False, 10), ((0, 20), False, 12), ((0,), True, 11)])
def test_one_shards_prompt_is_a_hit_for_three_on_other_machines_which_fetch_only_what_they_need(
    windows, is_hybrid, pages
):
    def prepare(world):
        world.cluster.windows, world.cluster.is_hybrid = windows, is_hybrid

    # With a lag, the mirror confirms an idle replica's last steps only if it is sent more.
    store, _ = _filled(tensor_parallel_size=1, network={"lag": 3}, prepare=prepare)
    world = _replica(store, {"remote": True}, prepare, tensor_parallel_size=3)
    assert _cached(world) == CACHED
    assert (_counts(world).fetched_tokens, _counts(world).fetched_pages) == (CACHED, pages)
    world.run_for(0.2)
    assert not store.seen["writes of what it had"]


def test_a_stream_that_moves_computes_only_its_last_block_again():
    world = _replica(store := Store(), {"lag": 2})
    call = world.submit(make_request("a", PROMPT, max_tokens=100))
    world.run_until(lambda: len(call.tokens) == 50)
    assert _cached(_replica(store), PROMPT + call.tokens) == CACHED + 3 * BLOCK_SIZE


@pytest.mark.parametrize(("entry_s", "are_together"), [(0.002, True), (0.02, False)])
def test_streams_that_move_to_an_idle_cpu_replica_start_together_unless_that_takes_long(entry_s, are_together):
    store, first = _filled()
    prompts = [PROMPT[: 2 * BLOCK_SIZE + 1], [7, *PROMPT * 3]]
    _cached(first, prompts[1])
    first.run_for(0.2)
    world, store.entry_s = _replica(store, kv_store_timeout_s=5), entry_s
    requests = [dataclasses.replace(make_request("a", each, 512, max_tokens=3), resumed=(1,)) for each in prompts]
    calls = [world.submit(request) for request in requests]
    world.run_until(lambda: calls[0].tokens)
    assert (_counts(world).fetched_pages == 2 + 31) == are_together


def test_streams_go_on_from_the_store_when_a_machine_is_lost():
    world = _replica(Store(), {"remote": True}, standby=1)
    call = world.submit(make_request("a", PROMPT, max_tokens=60))
    world.run_until(lambda: len(call.tokens) == 50).members[1].inject("lose_node")
    _finish(world, call)
    assert world.noted(notes.CacheLost)
    assert _counts(world).fetched_tokens == CACHED + 3 * BLOCK_SIZE


def test_a_preempted_request_fetches_what_was_evicted():
    world = _replica(Store(), num_gpu_blocks_override=12, max_model_len=192)
    calls = [world.submit(make_request(name, [name] * 70, max_tokens=100)) for name in (1, 2)]
    assert _finish(world, *calls) == [0, 0]
    assert world.engine.batcher.preemptions and _counts(world).fetched_tokens >= 4 * BLOCK_SIZE


def test_requests_with_one_prefix_fetch_it_once_and_look_up_a_miss_once(store):
    world = _replica(store)
    calls = [world.submit(make_request(seed, PROMPT + [seed] * seed, seed=seed)) for seed in range(8)]
    assert _finish(world, *calls) == [CACHED] * 8
    _finish(world, *[world.submit(make_request(seed, PROMPT[::-1], seed=seed)) for seed in range(8)])
    assert (_counts(world).lookups, _counts(world).fetched_pages) == (2, BLOCKS)


@pytest.mark.parametrize("settings", [{"tenant": "another"}, {"cache_salt": "salt"}, {"prompt_logprobs": 0}])
def test_the_store_gives_nothing_that_the_prefix_cache_would_not(store, settings):
    world = _replica(store)
    assert (_cached(world, **settings), _counts(world).fetched_pages) == (0, 0)
    (call,) = world.calls
    assert [score.rank for score in call.sequence.scores] == scores_alone(call.request)


def _other_weights(world):
    for host in world.hosts:
        host.weights_id = "newer"


@pytest.mark.parametrize(
    "options",
    [
        {"kv_store_secret": "that-of-another-fleet"},
        {"prepare": _other_weights},
        {"kernels": "reference"},
        {"exchange": "all-reduce"},
        {"cpu_arithmetic": "portable"},
        {"dtype": "float32"},
        {"kv_cache_dtype": "fp8"},
        {"quantization": "int8"},
        {"enable_prefix_caching": False},
        {"kv_mirror_memory_bytes": 0},
        {"kv_mirror_memory_bytes": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_replica_with_other_bits_or_no_cache_gets_no_hit(store, options):
    assert _cached(_replica(store, **options)) == 0


def test_a_fetch_holds_up_only_its_own_request_and_only_until_its_deadline(store):
    world = _replica(store, kv_store_timeout_s=0.5)
    store.entry_s = 0.2
    waiting, other = world.submit(make_request("a", PROMPT)), world.submit(make_request("b"))
    assert _finish(world, other) == [0] and not waiting.tokens
    assert _finish(world, waiting) == [0] and _counts(world).timeouts == 1
    assert len(world.engine.pages.lent) >= BLOCKS, "the late fetch may still write its pages"


def test_a_store_that_is_slower_than_prefill_is_passed_over_and_later_measured_again():
    store, first = _filled()
    prompts = [[number, *PROMPT] for number in range(3)]
    for prompt in prompts:
        _cached(first, prompt)
    first.run_for(0.2)
    world, store.entry_s = _replica(store, kv_store_timeout_s=None), 0.01
    _cached(world, PROMPT[::-1])
    assert (_cached(world), _cached(world, prompts[0]), _counts(world).skipped_fetches) == (CACHED, 0, 1)
    store.entry_s = 0.0001
    assert [_cached(world.run_for(31), prompts[1]), _cached(world, prompts[2])] == [CACHED] * 2


@pytest.mark.parametrize("mood", ["gone", "full"])
def test_what_could_not_be_written_is_written_when_the_store_is_back(mood):
    world = _replica(store := Store())
    store.mood = mood
    _cached(world)
    world.run_for(3)
    assert not store.values and _counts(world).errors <= 5
    store.mood = "well"
    world.run_until(lambda: not _counts(world).backlog_pages)
    assert [note.level for note in world.noted(notes.StoreChanged)] == ["warning", "info"]
    assert _cached(_replica(store)) == CACHED


def test_a_store_that_never_answers_holds_a_bounded_part_of_the_mirror():
    world = _replica(store := Store(), kv_store_timeout_s=None, kv_mirror_memory_bytes=40 * PAGE_BYTES)
    store.mood = "mute"
    _finish(world, *[world.submit(make_request(name, [name] * 17, max_tokens=1)) for name in range(300)])
    assert len(world.engine.pages.lent) == 1 and _counts(world).backlog_pages <= 257


def test_running_streams_are_written_again_to_a_store_that_has_restarted():
    world = _replica(store := Store())
    call = world.submit(make_request("a", PROMPT, max_tokens=100))
    world.run_until(lambda: len(call.tokens) == 20)
    store.restart()
    world.run_for(0.8)
    assert not call.end and _cached(_replica(store)) == CACHED


def test_a_forged_value_is_a_miss_and_is_replaced(store):
    store.values[list(store.values)[4 * 5]] = "forged"
    world = _replica(store)
    assert (_cached(world), _counts(world).rejected_values) == (4 * BLOCK_SIZE, 1)
    world.run_for(0.2)
    assert _cached(_replica(store)) == CACHED


def test_the_blocks_of_a_request_whose_logits_are_not_finite_leave_the_store():
    store, world = _filled()
    call = world.submit(make_request("a", PROMPT, max_tokens=20))
    world.run_until(lambda: call.tokens).engine._on_not_finite(call.sequence)
    _finish(world, call)
    assert not store.values


@pytest.mark.parametrize("fault", ["wrong_result", "damaged_weights"])
def test_what_a_wrong_rank_wrote_leaves_the_store_and_the_replicas_that_fetched_it(fault):
    wrong = _replica(store := Store(), check_interval_s=5)
    wrong.members[1].inject(fault)
    _cached(wrong)
    wrong.run_until(lambda: not _counts(wrong).backlog_pages)
    assert not wrong.reports
    # Its ranks now follow what is computed from a wrong page.
    other = _replica(store, prepare=lambda world: setattr(world.cluster, "tainted_steps", set()))
    call = other.submit(make_request("a", PROMPT, max_tokens=100))
    other.run_until(lambda: len(call.tokens) == 20)
    assert other.wrong_tokens_at

    store.mood = "gone"
    wrong.run_until(lambda: wrong.reports).run_for(1)
    store.mood = "well"
    wrong.run_until(lambda: _counts(wrong).recalls)
    other.run_until(lambda: _counts(other).recalls)
    recalled_at = other.clock.now
    _finish(other, call)
    _cached(other)
    assert max(other.wrong_tokens_at) <= recalled_at < call.ended_at

    fresh = _replica(store, prepare=lambda world: setattr(world.cluster, "tainted_steps", set()))
    assert _cached(fresh) == CACHED and not fresh.wrong_tokens_at


def test_a_recall_outlasts_a_store_that_is_emptied_before_others_have_seen_it():
    keys, store = StoreKeys(b"a", b"b", b"c"), Store()
    wrong, other = Generation(keys), Generation(keys)
    wrong.accept(store.settle(wrong))
    other.accept(store.settle(other))
    wrong.recall()
    wrong.accept(store.settle(wrong))
    store.restart()
    assert not other.accept(store.settle(other))
    assert not wrong.accept(store.settle(wrong))
    assert other.accept(store.settle(other)) and other.value == wrong.value


def test_a_store_that_replays_loses_or_forges_generations_makes_no_replica_prefill_again(store):
    world, generations = _replica(store), [b"", b"forged", store.generation]
    _cached(world, PROMPT[::-1])
    world.run_for(0.2).engine.store.recall()
    world.run_for(1)
    _cached(world)
    reader, recalled = _replica(store), generations[-1]
    call = reader.run_for(0.2).submit(make_request("a", PROMPT, max_tokens=300))
    reader.run_until(lambda: call.tokens)
    assert _counts(reader).fetched_pages
    generations.append(store.generation)
    for turn in range(600):
        store.generation = generations[turn % len(generations)]
        assert not reader.engine.store.on_generation(store.settle(reader.engine.store.generation))
        assert reader.engine.store.generation.value != recalled
    _finish(reader, call)
    assert not _counts(reader).recalls


def test_the_backlog_keeps_no_request_alive_while_the_store_is_gone():
    world = _replica(store := Store())
    store.mood = "gone"
    _cached(world)
    request = weakref.ref(world.calls.pop().request)
    world._calls.clear()
    world.cluster.batches.clear()
    _cached(world, [1])
    world.run_for(1)
    gc.collect()
    assert world.engine.store.writer.has_backlog and not request()


def test_a_generation_that_is_forged_or_was_recalled_is_replaced():
    keys, store = StoreKeys(b"a", b"b", b"c"), Store()
    replicas = SimpleNamespace(wrong=Generation(keys), other=Generation(keys))

    def settle(generation):
        return generation.accept(store.settle(generation))

    assert not settle(replicas.wrong) and not settle(replicas.other)
    first = store.generation
    replicas.wrong.recall()
    assert not replicas.wrong.accept(first) and not replicas.wrong.value, "an answer that was already on its way"
    assert settle(replicas.wrong) and settle(replicas.other)
    for lie in first, b"\1" * len(first):
        store.generation = lie
        settle(replicas.other)
        assert replicas.other.value == store.generation != lie
