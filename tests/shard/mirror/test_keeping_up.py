"""What lets the mirror keep up with a GPU: pages that are committed ahead, and downloads that overlap writes."""

import mmap
import threading
import time
from pathlib import Path

import pytest
import torch

from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.cache.spec import CachePlan, CacheSpec
from phalanx.shard.cache.state_spec import StateSpec
from phalanx.shard.cache.state_store import StateStore
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.mirror import committer, files
from phalanx.shard.mirror.cache_mirror import CacheMirror
from phalanx.shard.mirror.committer import Committer, Lookahead
from phalanx.shard.mirror.device_copier import DeviceCopier, _Pinned
from phalanx.shard.mirror.files import MirrorFiles
from phalanx.shard.mirror.row_buffer import RowBuffer
from phalanx.shard.worker.headroom import Headroom
from tests.shard.mirror.rig import Rig, new_memory, random_rows, slots_of, stand_in_for_streams
from tests.shard.stand_ins import packed

OPS = ReferenceOps(torch.device("cpu"), torch.bfloat16)
WIDE, NARROW = (CacheSpec(2, (range(2),), size, torch.bfloat16) for size in (128, 64))


@pytest.fixture
def memory(monkeypatch):
    stand_in_for_streams(monkeypatch)
    monkeypatch.setattr(DeviceCopier, "piece_bytes", 20_000)
    yield (memory := new_memory())
    memory.close()


def test_pages_are_taken_only_as_far_ahead_as_the_mirror_has_just_grown():
    pages = Lookahead(5000, 1 << 20, commit=None)

    def wanted(now):
        return [page for taken in iter(lambda: pages.take(now), range(0)) for page in taken]

    assert not pages.use(100, 0, now=0) and not wanted(0), "a restore is no growth"
    assert pages.use(140, 40, now=1) and wanted(1) == list(range(140, 180))
    assert not pages.use(140, 40, now=1.1), "nor are pages that are used again"
    pages.use(200, 60, now=1.2)
    assert pages.take(1.2) == range(200, 216)
    assert not wanted(2), "the load has ended"
    pages.use(2700, 2500, now=3)
    assert wanted(3) == list(range(2700, 2700 + 2048))
    pages.use(4900, 2200, now=3.1)
    assert wanted(3.1) == list(range(4900, 5000))


@pytest.mark.parametrize("specs", [[WIDE], [WIDE, NARROW]])
def test_steps_alone_get_the_next_blocks_and_states_committed(memory, monkeypatch, specs):
    monkeypatch.setattr(committer, "_WINDOW_S", 3600)
    plan = CachePlan.of(dict(enumerate(specs)), 64)
    cache, mirror = CacheStore(plan, OPS, 8), CacheMirror(OPS, plan, 64)
    mirror.copier = DeviceCopier(OPS, plan.block_bytes // 16, 64)
    states = StateStore({9: StateSpec(2, 512, (range(512),), 4, range(4), (32, 32))}, OPS.device, 2)
    mirror.open(memory, 1, cache, lambda: None, states)
    Headroom(pb.Epoch(), pb.Join(mirror_pages=5, mirror_state_pages=9), cache, mirror, states)
    mirror.before(pb.StepRequest(pages=packed(1, 0, 2, 1, 3, 2), state_saves=packed(0, 0, 1, 1)))
    expected, deadline = 2 * plan.page_bytes + 2 * 4 * (32 * 32 * 4 + 8), time.monotonic() + 60
    while memory.committed_bytes < expected:
        assert time.monotonic() < deadline
        time.sleep(0.002)
    mirror.close()
    # A range need not begin or end with a page of memory. Each head has one range at most in each of two pages.
    assert memory.committed_bytes <= expected + 2 * 3 * mmap.PAGESIZE
    assert "mirror-commit" not in {thread.name for thread in threading.enumerate()}


def test_leaving_does_not_wait_for_the_pages_that_were_to_be_committed(monkeypatch):
    monkeypatch.setattr(committer, "_WINDOW_S", 3600)
    has_begun = threading.Event()

    def endless(pages):
        while True:
            yield has_begun.set()

    threads = Committer(Lookahead(9, 1, endless), Lookahead(0, 0, endless))
    threads.use(threads.blocks, 1, 1)
    assert has_begun.wait(60)
    threads.close()


def test_a_commit_keeps_the_contents_and_the_lock_on_the_epoch(memory):
    mirror, fd = MirrorFiles(memory, CachePlan.of({0: WIDE}, 64), epoch=7), memory.files[0].fileno()
    rows, found, (shape,) = bytes(range(256)) * 4, bytearray(1024), CachePlan.of({0: WIDE}, 64).shapes
    files.write(mirror.transfers(RowBuffer(memoryview(rows), shape, 0), [20]))
    assert len(list(mirror.commit(range(300)))) == 2 * 3
    files.read(mirror.transfers(RowBuffer(memoryview(found), shape, 0), [20]))
    assert found == rows
    assert "POSIX" in Path(f"/proc/self/fdinfo/{fd}").read_text()


def test_the_next_piece_is_on_its_way_into_another_buffer_while_one_is_written(memory, monkeypatch):
    events, upload, share_out = [], _Pinned.upload_indices, DeviceCopier._share_out
    monkeypatch.setattr(_Pinned, "upload_indices", lambda *given: (events.append(given[0]), upload(*given)))
    monkeypatch.setattr(DeviceCopier, "_share_out", lambda *given: (events.append("write"), share_out(*given)))
    with Rig(OPS, memory, range(4), lambda ops, slot_bytes: DeviceCopier(ops, slot_bytes, 64)) as rig:
        rig.fill([0, 1, 2], rows := random_rows(torch.bfloat16, 4, 3))
        rig.copier.save(1, slots_of([0, 1, 2]), slots_of([5, 3, 4]))
        assert rig.wait_for(1) == []
        first, second = events[:2]
        assert first is not second and events == [first, second, "write", first, "write", "write"]
        rig.copier.restore([6, 7, 8], [5, 3, 4])
        assert torch.equal(rig.read([6, 7, 8]), rows)
