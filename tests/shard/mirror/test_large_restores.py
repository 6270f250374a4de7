"""A large restore runs on several threads, and reads a mirror that has moved onto huge pages."""

import os
import threading
from types import SimpleNamespace

import pytest
import torch

from phalanx.host.huge_pages import HUGE_PAGE
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.cache.spec import CachePlan, CacheSpec, VectorSpec
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.mirror import files, host_copier
from phalanx.shard.mirror.cache_mirror import CacheMirror
from phalanx.shard.mirror.host_copier import HostCopier
from phalanx.shard.mirror.ledger import SlotDigests
from phalanx.shard.worker import headroom as headroom_module
from phalanx.shard.worker.headroom import Headroom
from tests.shard.mirror.rig import HEAD_SIZE, LAYERS, Rig, random_rows, slots_of
from tests.shard.mirror.test_checksums import flip, memory  # noqa: F401
from tests.shard.stand_ins import packed

# ruff: noqa: F811
DTYPE, THREADS = torch.bfloat16, 3


@pytest.fixture
def rig(memory, monkeypatch):
    monkeypatch.setattr(host_copier, "_THREAD_PIECE_BYTES", 1)
    monkeypatch.setattr(host_copier, "_BYTES_FOR_A_THREAD", 1)
    monkeypatch.setattr(host_copier, "available_cores", lambda: THREADS)
    with Rig(CpuOps(DTYPE, 2), memory, range(4), HostCopier) as rig:
        yield rig


def test_threads_restore_every_block_and_find_the_damaged_ones(rig, memory, monkeypatch):
    rows, pages = random_rows(DTYPE, 4, 6), [3, 4, 0, 9, 1, 2]
    rig.fill(range(6), rows)
    rig.copier.save(1, slots_of(range(6)), slots_of(pages))
    # Every read waits for those of the other threads, so they all overlap.
    read, together = files.read, threading.Barrier(THREADS, timeout=60)
    monkeypatch.setattr(files, "read", lambda transfers: (read(transfers), together.wait()))
    assert rig.copier.restore(range(6, 12), pages) == {}
    assert torch.equal(rig.read(range(6, 12)), rows)
    for block in range(6, 12):
        slots = slots_of([block])
        assert rig.copier.digests.get(slots) == SlotDigests.of(rig.copier.look(0, slots)(), len(slots))
    for head, place in (0, 3 * 16 + 5), (3, 2 * 16 + 9), (2, 2 * 16 + 11):
        flip(memory.files[head].fileno(), place * (LAYERS * 2 * HEAD_SIZE * DTYPE.itemsize + 8))
    assert rig.copier.restore(range(6, 12), pages) == {6: 5, 11: 9}


def test_an_error_on_another_thread_ends_the_restore(rig, monkeypatch):
    has_failed, before = threading.Event(), threading.active_count()

    def read(_):
        if threading.current_thread() is not threading.main_thread():
            has_failed.set()
            raise OSError("lost")
        assert has_failed.wait(60)

    monkeypatch.setattr(files, "read", read)
    with pytest.raises(OSError, match="lost"):
        rig.copier.restore(range(12), range(12))
    assert threading.active_count() <= before


@pytest.mark.parametrize("spec", [CacheSpec(2, (range(2),), 4096, DTYPE), VectorSpec((16384,), DTYPE)])
def test_whole_huge_pages_are_collapsed_once_most_of_them_when_idle_and_no_byte_changes(memory, monkeypatch, spec):
    ops, plan, count = CpuOps(DTYPE, 1), CachePlan.of({0: spec}, 64), 36
    cache, mirror = CacheStore(plan, ops, 1), CacheMirror(ops, plan, 64)
    cache.tensors[0].normal_()
    mirror.open(memory, 1, cache, lambda: None)
    headroom = Headroom(pb.Epoch(), pb.Join(num_blocks=1, mirror_pages=count), cache, mirror)
    collapse, collapsed = files._collapse, []
    # The kernel may have no huge pages to give, which must change nothing either.
    monkeypatch.setattr(files, "_collapse", lambda *where: [collapsed.append(where), collapse(*where)])
    # Each move takes a second.
    monkeypatch.setattr(headroom_module, "time", SimpleNamespace(monotonic=lambda: len(collapsed)))
    for page in range(count):
        mirror.before(step := pb.StepRequest(step=page + 1, pages=packed(0, page)))
        mirror.after(step, slots_of([0]))
        headroom.on_step(slots_of([0]))
    assert len(collapsed) == 1
    headroom.commit(lambda: False)
    assert not headroom.is_short
    whole = [(fd := file.fileno(), os.fstat(fd).st_size // HUGE_PAGE) for file in memory.files]
    assert sorted(collapsed) == sorted((fd, n * HUGE_PAGE) for fd, pieces in whole for n in range(pieces)) != []
    assert memory.committed_bytes < 1.01 * count * plan.page_bytes
    assert not any(mirror.copier.restore([0], [page]) for page in range(count))
    mirror.close()
