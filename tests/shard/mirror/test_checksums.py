"""Damage to the mirror is reported when a step would read it, and only then."""

import os

import pytest
import torch

from phalanx.host.mirror_memory import FILES
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.cache.spec import CachePlan, CacheSpec, VectorSpec
from phalanx.shard.cache.state_spec import StateSpec
from phalanx.shard.cache.state_store import StateStore
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.mirror.cache_mirror import CacheMirror
from phalanx.shard.mirror.device_copier import DeviceCopier
from phalanx.shard.mirror.host_copier import HostCopier
from phalanx.shard.mirror.mirror import Turn
from phalanx.shard.mirror.state_files import _FIRST_BYTE
from phalanx.shard.weights.partition import split_heads
from tests.shard.mirror.rig import new_memory, slots_of, stand_in_for_streams, wait_for
from tests.shard.stand_ins import packed

DTYPE, PAGE = torch.bfloat16, 1
each_layout = pytest.mark.parametrize("layout", ["heads", "latents", "shapes"])
# Each copier reads what the other wrote, at another number of ranks or the same.
each_change = pytest.mark.parametrize(("before", "after"), [((1, False), (3, True)), ((3, True), (1, False))])


class Shard:
    """One rank's cache, states and mirror. Blocks are all of its plan's last shape."""

    def __init__(self, memory, layout, rank=0, size=1, on_device=False):
        def heads(count, width, window=0):
            return CacheSpec(count, (split_heads(6, count, size)[rank].kv,), width, DTYPE, window)

        specs = {
            "heads": [heads(2, 16)] * 2,
            "latents": [VectorSpec((24, 8), DTYPE)] * 2,
            "shapes": [heads(3, 16, 8), heads(2, 32)],
        }[layout]
        ops, plan = CpuOps(DTYPE, 1), CachePlan.of(dict(enumerate(specs)), 64)
        self.cache, self.mirror = CacheStore(plan, ops, 8), CacheMirror(ops, plan, 64)
        held = range(rank * 6 // size, (rank + 1) * 6 // size)
        spec = StateSpec(2, 8, (range(2), range(2 + held.start, 2 + held.stop)), 6, held, (2, 2))
        self.states = StateStore({0: spec}, ops.device, 2)
        for tensor in (*self.cache.tensors, *self.states.tensors):
            tensor.fill_(1.5)
        if on_device:
            self.mirror.copier = DeviceCopier(ops, plan.block_bytes // BLOCK_SIZE, 64)
        self.shape, self._memory, self._turn, self._epoch = len(plan.shapes) - 1, memory, Turn(rank, size), 0
        self.reopen()

    def reopen(self, keeps_cache=True):
        self.mirror.close()
        self.mirror.carry_on(self._epoch + 1, self._epoch if keeps_cache else 0)
        self._epoch, self._steps = self._epoch + 1, 0
        self.mirror.open(self._memory, self._epoch, self.cache, lambda: None, self.states, self._turn)

    def launch(self, written=(), shape=None, **fields):
        self._steps += 1
        step = pb.StepRequest(step=self._steps, **fields)
        if shape := self.shape if shape is None else shape:
            blocks = memoryview(step.restores + step.pages).cast("i")[::2]
            step.block_shapes = packed(*(value for block in blocks for value in (block, shape)))
        self.mirror.before(step)
        self.mirror.after(step, written)
        return step

    def run(self, written=(), **fields):
        self.launch(written, **fields)
        assert wait_for(self.mirror.copier, self._steps) == []
        self.mirror.report(response := pb.StepResponse())
        return response


@pytest.fixture
def memory():
    yield (memory := new_memory())
    memory.close()


@pytest.fixture
def is_moving(monkeypatch):
    for copier in (HostCopier, DeviceCopier):
        monkeypatch.setattr(copier, "piece_bytes", 10_000)
    return stand_in_for_streams(monkeypatch)


@pytest.fixture
def new_group(memory, is_moving):
    shards = []

    def new(layout, size=1, on_device=False):
        shards.extend(Shard(memory, layout, rank, size, on_device) for rank in range(size))
        return shards[-size:]

    yield new
    for shard in shards:
        shard.mirror.close()


def flip(fd, offset, bit=0):
    os.pwrite(fd, bytes([os.pread(fd, 1, offset)[0] ^ 1 << bit]), offset)


def records(shard, page):
    """Where each head's 16 rows begin in the mirror, and the size of a row with its checksum."""
    plan, fds = shard.cache.plan, [file.fileno() for file in shard._memory.files]
    shape = plan.shapes[shard.shape]
    size, heads = shape.row_bytes + 8, range(shape.heads)
    if plan.has_vectors or len(plan.shapes) > 1:
        return [(fds[page % FILES], page // FILES * plan.page_bytes + n * BLOCK_SIZE * size) for n in heads], size
    return [(fds[head], page * BLOCK_SIZE * size) for head in heads], size


def damaged(group, written=(), page=PAGE):
    """The ranks that report the page, when they have lost their caches."""
    for shard in group:
        shard.mirror.distrust_cache()
    reports = [list(shard.run(written, restores=packed(5, page)).damaged_pages) for shard in group]
    assert all(report in ([], [page]) for report in reports)
    return [rank for rank, report in enumerate(reports) if report]


@each_layout
@each_change
def test_a_flipped_bit_in_a_row_or_its_checksum_is_found_by_the_ranks_of_that_head(new_group, layout, before, after):
    for shard in new_group(layout, *before):
        shard.run(slots_of([2]), pages=packed(2, PAGE))
    group = new_group(layout, *after)
    starts, size = records(group[0], PAGE)
    for head, (fd, start) in enumerate(starts):
        holders = [rank for rank, each in enumerate(group) if head in each.cache.plan.shapes[each.shape].held_heads]
        for bit, at in enumerate((0, size - 9, size - 8, size - 1, 7 * size + 30, BLOCK_SIZE * size - 1)):
            flip(fd, start + at, bit + 2)
            assert damaged(group) == holders != []
            flip(fd, start + at, bit + 2)
    assert damaged(group) == []


@each_change
def test_a_flipped_bit_in_any_word_of_a_state_is_found(new_group, memory, before, after):
    for shard in new_group("heads", *before):
        shard.run(state_saves=packed(0, PAGE))
    group, fd = new_group("heads", *after), memory.files[0].fileno()
    size = group[0].states.specs[0].page_bytes

    def reported():
        return {page for shard in group for page in shard.run(state_restores=packed(1, PAGE)).damaged_state_pages}

    for at in range(0, size, 5):
        flip(fd, _FIRST_BYTE + PAGE * size + at, at % 8)
        assert reported() == {PAGE}, at
        flip(fd, _FIRST_BYTE + PAGE * size + at, at % 8)
    assert reported() == set()
    os.pwrite(fd, os.pread(fd, size, _FIRST_BYTE + PAGE * size), _FIRST_BYTE)
    assert all(shard.run(state_restores=packed(1, 0)).damaged_state_pages == [0] for shard in group)


@each_layout
def test_whole_rows_in_the_wrong_place_fail(new_group, layout):
    (shard,) = group = new_group(layout)
    shard.run(slots_of([2, 3]), pages=packed(2, PAGE, 3, 9))
    (starts, size), (others, _) = records(shard, PAGE), records(shard, 9)
    fd, start = starts[0]
    own = os.pread(fd, size, start)
    # Every row has the same bytes. These are the next slot's, another page's and another head's.
    for other_fd, offset in (fd, start + size), others[0], *starts[1:2]:
        os.pwrite(fd, moved := os.pread(other_fd, size, offset), start)
        assert moved[:-8] == own[:-8] and damaged(group) == [0]
    os.pwrite(fd, own, start)
    assert (damaged(group), damaged(group, page=0), damaged(group, page=800)) == ([], [0], [0])


@each_layout
@pytest.mark.parametrize("on_device", [False, True])
def test_only_the_slots_before_the_first_that_the_step_writes_must_pass(new_group, layout, on_device):
    (shard,) = group = new_group(layout, 1, on_device)
    shard.run(slots_of([2])[:6], pages=packed(2, PAGE))
    ((fd, start), *_), size = records(shard, PAGE)
    # A writer was killed within slot 5, and nothing has written the slots after it.
    os.pwrite(fd, b"torn", start + 5 * size)
    assert damaged(group, slots_of([5])[6:7]) == [0]
    assert damaged(group, slots_of([5])[5:7]) == []
    assert damaged(group, slots_of([5])[7:8]) == []
    assert damaged(group) == [0]


def test_a_rank_reports_a_damaged_page_again_in_the_next_epoch(new_group):
    (writer,), (shard,) = new_group("heads"), new_group("heads")
    writer.run(slots_of([2, 3]), pages=packed(2, PAGE, 3, 2))
    flip(*records(shard, PAGE)[0][0])
    for _ in range(2):
        assert shard.run(restores=packed(2, PAGE, 3, 2)).damaged_pages == [PAGE]
        # The rank has this block by now, and does not read its page again.
        flip(*records(shard, 2)[0][0])
        shard.reopen()
