"""Latents, and layers of several shapes, from the caches of some ranks through the mirror to those of others."""

import os
from collections import Counter

import pytest
import torch

from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.cache.spec import CachePlan, CacheSpec, VectorSpec
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.mirror.cache_mirror import CacheMirror
from phalanx.shard.mirror.device_copier import DeviceCopier
from phalanx.shard.mirror.host_copier import HostCopier
from phalanx.shard.mirror.mirror import Turn
from phalanx.shard.weights.partition import split_heads
from tests.shard.mirror.rig import new_memory, slots_of, stand_in_for_streams, wait_for
from tests.shard.stand_ins import packed

BLOCKS, PAGES, RESTORED = [7, 2, 3, 11, 0, 5], [4, 5, 6, 7, 8, 900], [1, 2, 3, 4, 9, 10]

pytestmark = pytest.mark.parametrize(("on_device", "fp8_cache"), [(False, False), (False, True), (True, True)])


@pytest.fixture
def memory():
    yield (memory := new_memory())
    memory.close()


@pytest.fixture
def new_rank(memory, monkeypatch, on_device):
    stand_in_for_streams(monkeypatch)
    for copier in (HostCopier, DeviceCopier):
        monkeypatch.setattr(copier, "piece_bytes", 20_000)
    mirrors = []

    def new(ops, specs, rank, size):
        cache = CacheStore(plan := CachePlan.of(dict(enumerate(specs)), 64), ops, 12)
        mirrors.append(mirror := CacheMirror(ops, plan, 64))
        if on_device:
            mirror.copier = DeviceCopier(ops, plan.block_bytes // BLOCK_SIZE, 64)
        mirror.open(memory, 1, cache, lambda: None, turn=Turn(rank, size))
        return cache, mirror

    yield new
    for mirror in mirrors:
        mirror.close()


def pairs(firsts, seconds):
    return packed(*(value for pair in zip(firsts, seconds, strict=True) for value in pair))


def save(mirror, shapes=b""):
    """A prefill, decodes of several sequences, and then a block that is saved whole."""
    slots = slots_of(BLOCKS[:-1])
    steps = [pb.StepRequest(step=1, pages=pairs(BLOCKS, PAGES), block_shapes=shapes), pb.StepRequest(step=2)]
    steps.append(pb.StepRequest(step=3, saves=packed(BLOCKS[-1])))
    for step, written in zip(steps, (slots[:37], slots[37::2], slots[38::2]), strict=True):
        mirror.before(step)
        mirror.after(step, written)
    assert wait_for(mirror.copier, 3) == []


@pytest.mark.parametrize("size", [1, 3])
def test_each_byte_of_a_latent_is_written_once_and_every_rank_restores_all(new_rank, monkeypatch, fp8_cache, size):
    ops, written, pwrite = ReferenceOps(torch.device("cpu"), torch.bfloat16, fp8_cache), Counter(), os.pwritev
    specs = [VectorSpec(widths, ops.cache_dtype) for widths in ((40, 18), (40,), (40,), (40, 18))]

    def counted(fd, parts, offset):
        written.update({rank: sum(part.nbytes for part in parts)})
        return pwrite(fd, parts, offset)

    monkeypatch.setattr(os, "pwritev", counted)
    contents = []
    for rank in range(size):
        cache, mirror = new_rank(ops, specs, rank, size)
        contents = contents or [torch.randint_like(tensor.view(torch.uint8), 256) for tensor in cache.tensors]
        for tensor, values in zip(cache.tensors, contents, strict=True):
            tensor.view(torch.uint8).copy_(values)
        save(mirror)
    assert len(written) == size and written.total() == len(PAGES) * cache.plan.page_bytes
    for rank in range(2):
        cache, mirror = new_rank(ops, specs, rank, 2)
        mirror.before(pb.StepRequest(restores=pairs(RESTORED, PAGES)))
        for tensor, values in zip(cache.tensors, contents, strict=True):
            assert torch.equal(tensor.view(torch.uint8)[RESTORED], values[BLOCKS])


def test_two_shapes_share_blocks_and_pages_and_are_restored_by_another_number_of_ranks(new_rank, memory, fp8_cache):
    heads, shapes = [(2, 48), (6, 16)], [0, 1, 1, 0, 1, 0]

    def open_rank(ops, rank, size):
        held = [split_heads(6, count, size)[rank].kv for count, _ in heads]
        full, sliding = (
            CacheSpec(count, (ours,), width, ops.cache_dtype, window)
            for (count, width), ours, window in zip(heads, held, (0, 8), strict=True)
        )
        return new_rank(ops, [sliding, sliding, full, sliding, sliding, full], rank, size)

    def rows_of(cache, index):
        """The rank's part of what that one of BLOCKS holds, as bytes."""
        shape = cache.plan.shapes[shapes[index]]
        whole = torch.randn(shape.heads * BLOCK_SIZE * shape.row_bytes // dtype.itemsize, generator=seeded(index))
        return whole.to(dtype).view(torch.uint8).view(shape.heads, -1)[list(shape.held_heads)].flatten()

    def seeded(seed):
        return torch.Generator().manual_seed(seed)

    ops = CpuOps(torch.bfloat16, 1, fp8_cache=fp8_cache)
    dtype = ops.cache_dtype
    for rank in range(3):
        cache, mirror = open_rank(ops, rank, 3)
        for index, block in enumerate(BLOCKS):
            rows = cache.rows[shapes[index]]
            rows.write(torch.tensor([block], dtype=torch.int32), rows.views(rows_of(cache, index), BLOCK_SIZE))
        save(mirror, pairs(BLOCKS, shapes))
    assert len(cache.tensors) == 1
    assert memory.committed_bytes <= len(PAGES) * (cache.plan.page_bytes + 8192)
    for rank in range(2):
        cache, mirror = open_rank(ReferenceOps(torch.device("cpu"), torch.bfloat16, fp8_cache), rank, 2)
        mirror.before(pb.StepRequest(restores=pairs(RESTORED, PAGES), block_shapes=pairs(RESTORED, shapes)))
        for index, block in enumerate(RESTORED):
            rows, found = cache.rows[shapes[index]], torch.zeros_like(expected := rows_of(cache, index))
            rows.read(torch.tensor(slots_of([block]), dtype=torch.int32), rows.views(found, BLOCK_SIZE))
            assert torch.equal(found, expected)
