import errno
import os
import subprocess
import sys

import pytest
import torch

from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.cache.spec import CachePlan, CacheSpec
from phalanx.shard.cache.state_store import StateStore
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.mirror.cache_mirror import CacheMirror
from phalanx.shard.mirror.device_copier import DeviceCopier
from phalanx.shard.mirror.files import MirrorFiles
from phalanx.shard.mirror.host_copier import HostCopier
from tests.shard.mirror.rig import Rig, new_memory, random_rows, slots_of, stand_in_for_streams, state_specs
from tests.shard.stand_ins import packed

REFERENCE = ReferenceOps(torch.device("cpu"), torch.bfloat16)


def on_device(ops, slot_bytes):
    return DeviceCopier(ops, slot_bytes, max_step_slots=4)


each_copier = pytest.mark.parametrize("new_copier", [HostCopier, on_device])


@pytest.fixture
def memory():
    yield (memory := new_memory())
    memory.close()


@pytest.fixture(autouse=True)
def is_moving(monkeypatch):
    # Pieces of one or two blocks.
    for copier in (HostCopier, DeviceCopier):
        monkeypatch.setattr(copier, "piece_bytes", 40_000)
    return stand_in_for_streams(monkeypatch)


@each_copier
def test_what_some_ranks_save_is_restored_by_other_ranks_on_another_back_end(memory, new_copier):
    rows, blocks, pages = random_rows(torch.bfloat16, 11, 5), [7, 2, 3, 11, 0], [4, 5, 900, 0, 2]
    for heads in range(4), range(3, 11):
        with Rig(CpuOps(torch.bfloat16, 2), memory, heads, new_copier) as rig:
            rig.fill(blocks, rows[heads.start : heads.stop])
            # A prefill, and then decodes of several sequences.
            for step, part in enumerate((slice(37), slice(37, None, 2), slice(38, None, 2)), 1):
                rig.copier.save(step, slots_of(blocks)[part], slots_of(pages)[part])
                assert rig.wait_for(step) == []
    assert memory.committed_bytes < 2 * rows.nbytes
    with Rig(REFERENCE, memory, range(1, 10), new_copier) as rig:
        assert rig.copier.restore([1, 2, 3, 4, 9], pages) == {}
        assert torch.equal(rig.read([1, 2, 3, 4, 9]), rows[1:10])


@each_copier
def test_a_step_that_finds_no_memory_is_reported_and_the_next_is_copied(memory, monkeypatch, new_copier):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with Rig(REFERENCE, memory, range(2), new_copier) as rig:
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwritev", refuse)
            rig.copier.save(1, [0], [0])
            assert rig.wait_for(1) == [1]
        rig.copier.save(2, [1], [1])
        assert rig.wait_for(2) == []
    assert memory.committed_bytes


def test_a_step_never_waits_for_a_copy_and_a_backlog_is_bounded(memory, is_moving):
    with Rig(REFERENCE, memory, range(2), on_device) as rig:
        is_moving.clear()
        for step in range(1, 6):
            rig.copier.save(step, slots_of([step]), slots_of([step]))
        assert rig.copier.progress() == (0, [4, 5])
        assert not memory.committed_bytes
        is_moving.set()
        assert rig.wait_for(5) == []
        rig.copier.save(6, [0], [0])
        assert rig.wait_for(6) == []


def test_a_rank_can_leave_while_its_device_is_stuck_and_then_writes_nothing(memory, is_moving):
    is_moving.clear()
    with Rig(REFERENCE, memory, range(2), on_device) as rig:
        rig.copier.save(1, [0], [0])
    is_moving.set()
    assert (rig.copier.progress(), memory.committed_bytes) == ((0, []), 0)


def held_parts(whole, states):
    """For each of a rank's tensors of states, its part of the whole model's."""
    for layer, spec in states.specs.items():
        (inputs, heads), own = whole.by_layer[layer], states.by_layer[layer]
        yield own.inputs, inputs[:, :, [channel for run in spec.held_channels for channel in run]]
        yield own.heads, heads[:, list(spec.held_heads)]


@pytest.mark.parametrize(("saver", "restorer"), [(HostCopier, on_device), (on_device, HostCopier)])
def test_states_that_three_ranks_save_are_restored_by_two_and_leave_the_blocks_alone(memory, saver, restorer):
    whole, rows = StateStore(state_specs(range(6)), REFERENCE.device, 4), random_rows(torch.bfloat16, 8, 1)
    for tensor in whole.tensors:
        tensor.normal_()
    for heads in range(2), range(2, 5), range(5, 6):
        with Rig(REFERENCE, memory, range(8), saver) as rig:
            for own, part in held_parts(whole, rig.add_states(memory, heads)):
                own.copy_(part)
            rig.fill([0], rows)
            rig.copier.save(1, slots_of([0]), slots_of([0]), {3: 0, 0: 1, 1: 700})
            assert rig.wait_for(1) == []
    for heads in range(4), range(4, 6):
        with Rig(REFERENCE, memory, range(8), restorer) as rig:
            states = rig.add_states(memory, heads)
            assert rig.copier.restore_states([2, 0, 1], [1, 700, 0]) == []
            rig.copier.restore([1], [0])
            assert all(torch.equal(own[[2, 0, 1]], part[[0, 1, 3]]) for own, part in held_parts(whole, states))
            assert torch.equal(rig.read([1]), rows)
    checksums = sum(4 * spec.channels + 8 * spec.heads for spec in whole.specs.values())
    page_bytes = sum(spec.page_bytes for spec in whole.specs.values())
    assert page_bytes == sum(tensor[0].nbytes for tensor in whole.tensors) + checksums
    assert sum(spec.held_bytes for spec in states.specs.values()) == sum(tensor[0].nbytes for tensor in states.tensors)


@each_copier
def test_a_state_from_past_the_end_of_the_mirror_is_damaged(memory, new_copier):
    with Rig(REFERENCE, memory, range(2), new_copier) as rig:
        rig.add_states(memory, range(6))
        rig.copier.save(1, [], [], {0: 0})
        assert rig.wait_for(1) == []
        assert rig.copier.restore_states([1, 2], [0, 1]) == [1]


@each_copier
def test_a_state_that_finds_no_memory_is_reported(memory, monkeypatch, new_copier):
    monkeypatch.setattr(os, "pwritev", lambda *_: 0)
    with Rig(REFERENCE, memory, range(2), new_copier) as rig:
        rig.add_states(memory, range(6))
        rig.copier.save(1, [], [], {0: 0})
        assert rig.wait_for(1) == [1]


def test_a_state_that_changes_before_it_is_copied_is_reported(memory, is_moving):
    plan = CachePlan.of({1: CacheSpec(1, (range(1),), 8, torch.bfloat16)}, 64)
    mirror, states = CacheMirror(REFERENCE, plan, 4), StateStore(state_specs(range(6)), REFERENCE.device, 4)
    with Rig(REFERENCE, memory, range(1), lambda ops, _: on_device(ops, plan.shapes[0].slot_bytes)) as rig:
        rig.copier.close()
        mirror.copier = rig.copier
        mirror.open(memory, 1, CacheStore(plan, REFERENCE, 1), lambda: None, states)
        is_moving.clear()
        for step in 1, 2, 3:
            rig.copier.save(step, [], [], {step: step})
        mirror.before(pb.StepRequest(step=4, state_stores=packed(1, 0, 3, 2)))
        is_moving.set()
        assert rig.wait_for(3) == [2]


def test_a_worker_is_a_straggler_from_its_join_until_it_dies(memory):
    fd = memory.files[0].fileno()
    code = "import fcntl, sys; fcntl.lockf(int(sys.argv[1]), fcntl.LOCK_SH, 1, int(sys.argv[2])); print(); input()"
    options = {"pass_fds": [fd], "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    commands = [[sys.executable, "-u", "-c", code, str(fd), str(epoch)] for epoch in (5, 2, 7)]
    with (
        subprocess.Popen(commands[0], **options) as fifth,
        subprocess.Popen(commands[1], **options) as second,
        subprocess.Popen(commands[2], **options) as peer,
    ):
        assert all(process.stdout.readline() for process in (fifth, second, peer))
        files = MirrorFiles(memory, CachePlan.of({0: CacheSpec(1, (range(1),), 8, torch.bfloat16)}, 64), epoch=7)
        assert files.stragglers() == [2, 5]
        for process, left in (second, [5]), (fifth, []), (peer, []):
            process.kill()
            process.wait()
            assert files.stragglers() == left
