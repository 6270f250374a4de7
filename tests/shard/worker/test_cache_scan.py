import os
from types import SimpleNamespace

import pytest
import torch

from phalanx.protos import shard_pb2 as pb
from phalanx.shard.mirror.cache_mirror import CacheMirror
from phalanx.shard.mirror.row_buffer import RowBuffer
from phalanx.shard.worker import cache_scan
from phalanx.shard.worker.cache_scan import CacheScan, DamagedCacheError
from tests.shard.mirror.rig import slots_of, wait_for
from tests.shard.mirror.test_checksums import each_layout, flip, is_moving, memory, new_group, records  # noqa: F401
from tests.shard.stand_ins import packed

# ruff: noqa: F811
INTERVAL_S = 30


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Each look takes `look_s`."""
    clock = SimpleNamespace(now=0.0, spent=0.0, look_s=0.0, looked=[])
    look = CacheMirror.look

    def timed(*arguments):
        slots, compare = look(*arguments)
        clock.spent += clock.look_s
        clock.looked += [slot // 16 for slot in slots[::16]]
        return slots, compare

    monkeypatch.setattr(CacheMirror, "look", timed)
    stand_in = SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.spent)
    monkeypatch.setattr(cache_scan, "time", stand_in)
    return clock


def new_scan(shard):
    return CacheScan(pb.Epoch(), shard.mirror, INTERVAL_S)


def idle(scan, clock):
    clock.now += scan.wait_s
    scan.on_idle(lambda: False)


def flip_slot(shard, slot):
    """In the last byte of the slot's last row."""
    rows, block = shard.cache.rows[shard.shape], torch.tensor([slot // 16], dtype=torch.int32)
    data = torch.zeros(16 * (shape := shard.cache.plan.shapes[shard.shape]).slot_bytes, dtype=torch.uint8)
    rows.read(torch.tensor(slots_of([slot // 16]), dtype=torch.int32), views := rows.views(data, 16))
    data.view(-1, 16, shape.row_bytes)[-1, slot % 16, -1] ^= 1
    rows.write(block, views)


@each_layout
@pytest.mark.parametrize(("size", "on_device"), [(1, False), (3, True)])
def test_each_rank_finds_a_flip_in_its_cache_but_not_in_the_mirror_or_past_a_context(
    new_group, clock, layout, size, on_device
):
    group = new_group(layout, size, on_device)
    for shard in group:
        shard.run(slots_of([2, 3])[:25], pages=packed(2, 0, 3, 1))
        # The draft tokens in slots 6 to 8 were wrong.
        shard.run([3 * 16 + 6])
    flip(*records(group[0], 0)[0][0])
    for shard in group:
        flip_slot(shard, 3 * 16 + 7)
        idle(scan := new_scan(shard), clock)
        assert clock.looked[-2:] == [2, 3] and scan.wait_s == INTERVAL_S
        flip_slot(shard, 3 * 16 + 6)
        with pytest.raises(DamagedCacheError, match="Slot 6 of block 3"):
            idle(scan, clock)


def test_a_flip_that_a_second_look_does_not_find_is_no_fault(new_group, clock):
    (shard,) = new_group("heads")
    shard.run(slots_of([2]), pages=packed(2, 0))
    scan, clock.look_s = new_scan(shard), 1
    flip_slot(shard, 40)
    idle(scan, clock)
    flip_slot(shard, 40)
    clock.now += INTERVAL_S
    idle(scan, clock)
    assert clock.looked == [2, 2]


@pytest.mark.parametrize("survives", [False, True])
def test_restored_blocks_are_checked_as_far_as_they_were_kept(new_group, clock, survives):
    (shard,) = new_group("heads")
    shard.run(slots_of([2, 3, 4]), pages=packed(2, 0, 3, 1, 4, 2))
    # An aborted step's writes.
    for slot in 3 * 16 + 9, 4 * 16:
        flip_slot(shard, slot)
    shard.reopen(keeps_cache=survives)
    shard.run([3 * 16 + 8], restores=packed(2, 0, 3, 1))
    idle(scan := new_scan(shard), clock)
    flip_slot(shard, 3 * 16 + 7)
    with pytest.raises(DamagedCacheError, match="Slot 7 of block 3"):
        idle(scan, clock)


def test_blocks_that_steps_change_without_a_copy_raise_no_alarm(new_group, clock, is_moving, monkeypatch):
    (shard,) = new_group("shapes", 1, True)
    shard.run(slots_of([1, 2, 3, 4, 5]), pages=packed(1, 0, 2, 1, 3, 2, 4, 3, 5, 4))
    shard.cache.tensors[0][1:5] = 2
    # Block 1 loses its page, and block 2 gets another shape.
    shard.run([16], pages=packed(1, -1))
    shard.run(shape=0, pages=packed(2, 1))
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", lambda *_: 0)
        patch.setattr(RowBuffer, "seal", lambda _, places: [0] * 3 * len(places))
        step = shard.launch([48])
        while shard.mirror.settle() < step.step:
            os.sched_yield()
    shard.mirror.report(response := pb.StepResponse())
    assert response.unmirrored_steps == [step.step]
    # Block 4's copy has not been made, and the device is slow to read block 5.
    is_moving.clear()
    step, scan = shard.launch([64]), new_scan(shard)
    for _ in range(3):
        idle(scan, clock)
    is_moving.set()
    assert wait_for(shard.mirror.copier, step.step) == []
    idle(scan, clock)
    assert clock.looked == [5]
    idle(scan, clock)
    assert clock.looked == [5, 4, 5]


def test_ranks_that_began_at_different_times_scan_after_the_same_steps(new_group, clock, monkeypatch):
    scans, times = [], {}
    monkeypatch.setattr(CacheScan, "_find_hits", lambda scan: times.setdefault(scan, []).append(clock.now))
    for shard in new_group("heads", 2):
        scans.append(new_scan(shard))
        clock.now += 0.07
    for _ in range(100):
        clock.now += 0.01
        for scan in scans:
            scan.on_step(b"", b"")
    assert times[scans[0]] == times[scans[1]] and len(times[scans[0]]) == 5


def test_under_load_it_keeps_to_its_share_and_takes_running_sequences_and_prefix_hits_first(new_group, clock):
    (shard,) = new_group("heads")
    shard.run(slots_of(range(8)), pages=packed(*(block // 2 for block in range(16))))
    scan, clock.look_s, shard.mirror.copier.look_blocks = new_scan(shard), 0.0011, 1
    scan.on_step(packed(6), packed(6))
    clock.now = INTERVAL_S

    def run(steps):
        for _ in range(steps):
            scan.on_step(b"", packed(6))
            clock.now += 0.01

    run(1)
    assert clock.looked[0] == 6 and 7 not in clock.looked
    before = len(clock.looked)
    run(25)
    assert len(clock.looked) == before + 1
    scan.on_step(packed(7), packed(7))
    flip_slot(shard, 7 * 16)
    with pytest.raises(DamagedCacheError, match="block 7"):
        run(110)
