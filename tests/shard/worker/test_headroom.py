import psutil
import torch

from phalanx.kernels.cpu.ops import CpuOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.cache.spec import CachePlan, CacheSpec
from phalanx.shard.cache.state_spec import StateSpec
from phalanx.shard.cache.state_store import StateStore
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.collectives.group import Group
from phalanx.shard.mirror.cache_mirror import CacheMirror
from phalanx.shard.worker.headroom import Headroom
from tests.shard.mirror.rig import new_memory
from tests.shard.stand_ins import greedy_step, new_runner, packed


def test_the_mirror_is_committed_ahead_of_its_use_within_its_size_and_no_contents_change(tiny):
    runner, memory = new_runner(tiny, CpuOps(torch.bfloat16, 1)), new_memory()
    runner.join(Group(), 600)
    mirror = CacheMirror(runner.ops, runner.cache.plan, 32)
    mirror.open(memory, 1, runner.cache, lambda: None)
    headroom = Headroom(pb.Epoch(), pb.Join(num_blocks=600, mirror_pages=400), runner.cache, mirror)

    def run(step):
        mirror.before(step)
        mirror.after(step, (launched := runner.launch(step)).slots)
        return (response := launched.wait()).token_ids, response.logprobs

    def committed_pages():
        while headroom.is_short:
            headroom.commit(lambda: True)
        return memory.committed_bytes / runner.cache.plan.page_bytes

    run(greedy_step([range(16)], [16], [[3]], pages=packed(3, 0)))
    expected = run(follower := greedy_step([[5]], [17], [[3, 4]]))
    assert 257 <= committed_pages() < 270
    assert run(follower) == expected
    runner.cache.tensors[0][3].fill_(torch.nan)
    mirror.copier.restore([3], [0])
    assert run(follower) == expected
    run(greedy_step([[1]], [1], [[5]], pages=packed(5, 1, 6, 250)))
    assert 385 < committed_pages() < 410


def test_a_cache_is_committed_a_bounded_way_ahead():
    plan = CachePlan.of({0: CacheSpec(16, (range(16),), 128, torch.bfloat16)}, 64)
    cache, process = CacheStore(plan, CpuOps(torch.bfloat16, 1), 4096), psutil.Process()
    headroom = Headroom(pb.Epoch(), pb.Join(num_blocks=4096), cache, None)
    before = process.memory_info().rss
    headroom.commit(lambda: False)
    assert not headroom.is_short
    assert 28 << 20 < process.memory_info().rss - before < 64 << 20
    headroom.on_step([16 * 100])
    assert headroom.is_short


def test_a_large_pool_of_states_and_its_mirror_are_committed_a_bounded_way_ahead():
    ops, memory, process = CpuOps(torch.bfloat16, 1), new_memory(), psutil.Process()
    plan = CachePlan.of({1: CacheSpec(1, (range(1),), 8, torch.bfloat16)}, 64)
    cache, mirror, before = CacheStore(plan, ops, 1), CacheMirror(ops, plan, 32), process.memory_info().rss
    # A state takes 2 MiB.
    states = StateStore({0: StateSpec(3, 8, (range(8),), 32, range(32), (128, 128))}, ops.device, 512)
    states.tensors[1][1] = 7
    mirror.open(memory, 1, cache, lambda: None, states)
    join = pb.Join(num_blocks=1, mirror_pages=1, num_states=512, mirror_state_pages=20)
    (headroom := Headroom(pb.Epoch(), join, cache, mirror, states)).commit(lambda: False)
    assert 28 << 20 < process.memory_info().rss - before < 64 << 20
    assert (memory.committed_bytes >> 20, headroom.is_short) == (32, False)
    assert states.tensors[1][1].eq(7).all()
    headroom.on_states(pb.StepRequest(state_saves=packed(0, 9)))
    headroom.commit(lambda: False)
    assert memory.committed_bytes >> 20 == 32 + 8
    headroom.on_states(pb.StepRequest(state_stores=packed(0, 3)))
    assert headroom.is_short
    memory.close()


def test_more_is_committed_ahead_for_the_fetches_of_a_kv_store(tiny):
    runner, memory = new_runner(tiny, CpuOps(torch.bfloat16, 1)), new_memory()
    runner.join(Group(), 16)
    mirror = CacheMirror(runner.ops, runner.cache.plan, 32)
    mirror.open(memory, 1, runner.cache, lambda: None)
    join = pb.Join(num_blocks=16, mirror_pages=2000, store=pb.StoreAccess())
    Headroom(pb.Epoch(), join, runner.cache, mirror).commit(lambda: False)
    assert 768 <= memory.committed_bytes / runner.cache.plan.page_bytes < 800
