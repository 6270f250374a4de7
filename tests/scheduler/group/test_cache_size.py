"""How one budget of memory is divided between KV blocks and recurrent states."""

import random

import pytest

from phalanx.errors import ConfigError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.scheduler.group import notes
from phalanx.scheduler.group.cache_size import Budget, CacheSize, divide_mirror
from phalanx.scheduler.group.placement import size_cache
from phalanx.scheduler.runtime.snapshots import read_group, read_load
from phalanx.scheduler.telemetry import metrics, status
from phalanx.scheduler.telemetry.counters import Counters
from phalanx.scheduler.telemetry.snapshot import Snapshot
from tests.scheduler.group.test_placement import _plan, _shard
from tests.simulation.model import alone, make_request
from tests.simulation.world import World


def _sized(max_blocks, **flags):
    """A state is as large as 10 blocks, and the model's context takes 256 blocks."""
    members = [_shard(max_blocks=max_blocks)]
    members[0].beat.worker.block_bytes, members[0].beat.worker.state_bytes = 100, 1000
    return size_cache(Config.of("fake", **flags), _plan(members, **flags)[0], members)


@pytest.mark.parametrize(
    ("max_blocks", "flags", "blocks", "states", "warning"),
    [
        (10_000, {"max_num_seqs": 6}, 9500, 50, ""),
        (1000, {}, 500, 50, ""),
        (1000, {"max_num_seqs": 26}, 500, 50, "running requests to 25;"),
        (400, {}, 260, 14, "running requests to 7;"),
        (400, {"max_num_seqs": 7}, 260, 14, ""),
        (280, {"max_num_seqs": 3}, 210, 7, "limited to the 3,360 tokens"),
        (280, {"max_model_len": 4096}, 260, 2, "running requests to 1;"),
        (280, {"max_model_len": 1024}, 140, 14, "running requests to 7;"),
        (400, {"num_gpu_blocks_override": 300}, 300, 10, "running requests to 5;"),
        (1000, {"num_gpu_blocks_override": 24, "max_model_len": 384}, 24, 50, ""),
    ],
)
def test_the_kv_cache_gets_one_context_and_states_up_to_half(max_blocks, flags, blocks, states, warning):
    placement = _sized(max_blocks, **flags)
    assert (placement.num_blocks, placement.num_states) == (blocks, states)
    assert [warning in each for each in placement.warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("max_blocks", "flags", "message"),
    [
        (20, {}, "2 recurrent states of 1,000 bytes.*raise --kv-cache-memory-bytes\\."),
        (400, {"num_gpu_blocks_override": 390}, "2 recurrent states.*lower --num-gpu-blocks-override"),
        (270, {"max_model_len": 4096}, "holds 4,000 tokens; lower --max-model-len"),
    ],
)
def test_too_little_memory_is_refused(max_blocks, flags, message):
    with pytest.raises(ConfigError, match=message):
        _sized(max_blocks, **flags)


def test_no_rank_and_no_mirror_gets_more_than_it_has_room_for():
    rng = random.Random(0)
    for _ in range(500):
        ranks = [
            pb.WorkerStatus(max_blocks=rng.randint(2001, 9999), block_bytes=rng.randint(1, 99), state_bytes=size)
            for size in (rng.randint(1, 999), rng.randrange(999), rng.randrange(999))
        ]
        cache = Budget(ranks).divide(rng.randrange(5000), rng.randint(1, 256), rng.randrange(50))
        for rank in ranks:
            assert cache.states * rank.state_bytes <= (rank.max_blocks - cache.blocks) * rank.block_bytes
        mirror = pb.MirrorStatus(page_bytes=rng.randint(1, 99), state_page_bytes=rng.randint(1, 999))
        pages = divide_mirror(room := rng.choice((500, 50_000, 5_000_000)), mirror, cache)
        assert pages.blocks * mirror.page_bytes + pages.states * mirror.state_page_bytes <= room
        assert bool(pages.blocks) == bool(pages.states) == (room >= mirror.page_bytes + mirror.state_page_bytes)


@pytest.mark.parametrize(("room", "pages"), [(10**6, (200, 20)), (32_000, (160, 16)), (10_000, (50, 5))])
def test_states_get_half_of_a_small_mirror(room, pages):
    assert divide_mirror(room, pb.MirrorStatus(page_bytes=100, state_page_bytes=1000), CacheSize(100, 10)) == pages


def _serving_a_hybrid(**flags):
    """Each rank has room for 256 blocks, and a state is as large as 2."""
    world = World(standby=1, max_model_len=1600, **flags)
    world.cluster.is_hybrid = True
    return world


def test_the_log_the_status_and_the_metrics_show_states():
    world = _serving_a_hybrid().serve()
    call = world.submit(make_request("a", range(60), max_tokens=50))
    world.run_until(lambda: len(call.tokens) > 5)
    details = world.noted(notes.Serving)[0].details
    assert [details[key] for key in ("kv_blocks", "states", "kv_mirror_states")] == [128, 64, 128]
    snapshot = Snapshot(True, read_group(world.lifecycle, 0), read_load(world.engine), [])
    assert details["max_running_requests"] == snapshot.group.max_seqs == 32
    described = status.describe(world.config, snapshot)
    assert described["states"] == {"used": 1, "cached": 1, "total": 64}
    assert described["kv_mirror_states"] == {"used": 1, "total": 128}
    assert b'phalanx_recurrent_states{model_name="fake"} 64.0' in metrics.render(world.config, snapshot, Counters())


def test_a_replacement_with_less_memory_gives_up_states_before_the_longest_request():
    world = _serving_a_hybrid()
    world.hosts[2].max_blocks = 108
    world.serve()
    calls = [world.submit(make_request(n, [n] * 40, max_tokens=30)) for n in range(5)]
    world.run_until(lambda: all(call.tokens for call in calls)).hosts[1].service.die()
    world.run_until(lambda: all(call.end for call in calls))
    assert [call.tokens for call in calls] == [alone(call.request) for call in calls]
    assert (world.engine.batcher.pool.size, world.engine.batcher.states.size) == (100, 4)
    assert [(note.states, note.before) for note in world.noted(notes.StatesShrunk)] == [(4, 64)]
