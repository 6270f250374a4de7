from types import SimpleNamespace

import pytest
import torch

from phalanx.errors import ConfigError
from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.runner.inputs import SPARE_BLOCKS, ints
from phalanx.shard.runner.warmup import largest_step
from phalanx.shard.worker import memory
from tests.shard.stand_ins import new_runner

GIB = 1 << 30


class Gpu(ReferenceOps):
    """20 GiB, with 8 of weights. A step takes a sixteenth of a GiB for each token."""

    def __init__(self, monkeypatch, free_gib, held_gib=0):
        super().__init__(torch.device("cpu"), torch.float32)
        self.peak, self.free = 0, free_gib * GIB
        self.held_bytes = held_gib * GIB
        for name, function in {
            "reset_peak_memory_stats": lambda _: None,
            "memory_reserved": lambda _: 8 * GIB - self.held_bytes,
            "max_memory_reserved": lambda _: 8 * GIB - self.held_bytes + self.peak,
            "mem_get_info": lambda _: (self.free, 20 * GIB),
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)

    def linear(self, x, weight):
        self.peak = max(self.peak, len(x) * GIB // 16)
        if self.peak > self.free:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return super().linear(x, weight)


@pytest.mark.parametrize("held_gib", [0, 7])
@pytest.mark.parametrize(("size", "free_gib", "left_gib"), [(1, 12, 8), (2, 12, 7), (1, 5, 3)])
def test_the_cache_gets_what_the_largest_step_leaves(tiny, monkeypatch, size, free_gib, left_gib, held_gib):
    runner = new_runner(tiny, Gpu(monkeypatch, free_gib, held_gib), size=size)
    left = left_gib * GIB - memory.INBOX_BYTES * (size > 1)
    assert memory.gpu_cache_bytes(runner, 0.9) == left - SPARE_BLOCKS * runner.decoder.cache_plan.block_bytes


@pytest.mark.parametrize(
    ("free_gib", "utilization", "advice"),
    [
        (1, 0.9, "largest step .CUDA out of memory.*lower --max-num-batched-tokens"),
        (2, 0.9, "weights take 8.0 GiB and a step 2.0, of the 10.0 available; stop what else"),
        (12, 0.5, "raise --gpu-memory-utilization"),
    ],
)
def test_a_shortage_says_what_to_change(tiny, monkeypatch, free_gib, utilization, advice):
    with pytest.raises(ConfigError, match=advice):
        memory.gpu_cache_bytes(new_runner(tiny, Gpu(monkeypatch, free_gib)), utilization)


@pytest.mark.parametrize(("seqs", "tokens", "lengths"), [(2, 7, [4, 3]), (5, 3, [1, 1, 1]), (2, 100, [8, 8])])
def test_the_profiled_step_is_the_largest_within_the_limits(seqs, tokens, lengths):
    step = largest_step(pb.Slice(max_num_seqs=seqs, max_num_batched_tokens=tokens, max_model_len=8))
    assert ints(step.query_lens).tolist() == lengths


@pytest.mark.parametrize(
    ("back_at_s", "wanted_gib", "waited_s"), [(0, 79, 0), (15, 79, 15), (99, 79, 20), (99, 5, 0), (99, 0, 0)]
)
def test_a_replacement_waits_for_the_memory_that_the_first_group_had(monkeypatch, back_at_s, wanted_gib, waited_s):
    """Nothing comes back for a long time, and then all at once."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, sleep=lambda s: setattr(clock, "now", clock.now + s))
    monkeypatch.setattr(memory, "time", clock)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: ((78.9 if clock.now >= back_at_s else 5) * GIB, 80 * GIB))
    free = memory.wait_for_release(torch.device("cuda"), wanted_gib * GIB)
    assert (clock.now, free > 5 * GIB) == (pytest.approx(waited_s, abs=0.1), back_at_s < 20)


def test_held_weights_are_not_waited_for_and_leave_a_replacement_the_same_room(monkeypatch):
    monkeypatch.setattr(memory.time, "sleep", lambda _: pytest.fail("waited"))
    gpu, load = torch.device("cuda"), pb.Load(gpu_memory_utilization=0.9)
    for held_bytes in 0, 7 * GIB:
        Gpu(monkeypatch, 12, held_bytes // GIB)
        assert memory.spare_bytes(gpu, load, GIB, 0, held_bytes) == 2 * GIB
    assert memory.wait_for_release(gpu, 19 * GIB, 7 * GIB) == 19 * GIB


def test_a_replacement_still_fits_once_its_neighbours_have_filled_their_caches(monkeypatch):
    load, cpu, left = pb.Load(local_ranks=4), torch.device("cpu"), 4 * GIB
    monkeypatch.setattr(memory, "available_memory", lambda: left)
    first = memory.cpu_cache_bytes(1, 4)
    left -= 3 * first
    later = memory.cpu_cache_bytes(1, 4)
    assert later < first <= later + memory.spare_bytes(cpu, load, later)


@pytest.mark.parametrize(("left_gib", "states_gib", "share_gib"), [(64, 0, 2), (64, 5, 7), (16, 5, 4)])
def test_states_raise_the_cap_of_a_cpu_cache_within_half_of_the_memory(monkeypatch, left_gib, states_gib, share_gib):
    monkeypatch.setattr(memory, "available_memory", lambda: left_gib * GIB)
    assert memory.cpu_cache_bytes(1, 2, states_gib * GIB) == share_gib * GIB
