"""A cache, a real mirror and a copier between them."""

import contextlib
import io
import os
import threading
import time
from types import SimpleNamespace

import torch

from phalanx.host.mirror_memory import FILES, MirrorMemory
from phalanx.protos import BLOCK_SIZE
from phalanx.shard.cache.spec import CachePlan, CacheSpec
from phalanx.shard.cache.state_spec import StateSpec
from phalanx.shard.cache.state_store import StateStore
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.mirror.files import MirrorFiles
from phalanx.shard.mirror.state_files import StateFiles

LAYERS, HEAD_SIZE, BLOCKS = 3, 24, 12


def new_memory():
    return MirrorMemory("test", [io.FileIO(os.memfd_create("test"), "r+") for _ in range(FILES)])


def stand_in_for_streams(monkeypatch):
    """Returns an event of threading's. While it is clear, the device reaches nothing that has been queued."""
    (is_moving := threading.Event()).set()
    monkeypatch.setattr(torch.cuda, "Event", lambda: SimpleNamespace(record=lambda: None, query=is_moving.is_set))
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    current = threading.local()

    def use_stream(stream):
        assert hasattr(current, "device"), "a thread that has chosen no GPU would make a context on GPU 0"
        return contextlib.nullcontext()

    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(current, "device", device))
    monkeypatch.setattr(torch.cuda, "stream", use_stream)
    return is_moving


def slots_of(blocks):
    return [block * BLOCK_SIZE + offset for block in blocks for offset in range(BLOCK_SIZE)]


def random_rows(dtype, heads, blocks):
    return torch.randn(heads, blocks * BLOCK_SIZE, LAYERS, 2, HEAD_SIZE).to(dtype)


def state_specs(heads):
    """Eleven layers, for some of six value heads. Each three share a query and a key, and some layers have no heads."""
    keys = range(heads.start // 3 * 16, -(-heads.stop // 3) * 16)
    channels = keys, range(32 + keys.start, 32 + keys.stop), range(64 + 40 * heads.start, 64 + 40 * heads.stop)
    with_heads, without = StateSpec(3, 304, channels, 6, heads, (16, 40)), StateSpec(2, 304, channels)
    return {2 * index: with_heads if index % 4 else without for index in range(11)}


def wait_for(copier, step):
    """Returns the steps that were not copied."""
    unmirrored, deadline = [], time.monotonic() + 60
    while True:
        reached, more = copier.progress()
        unmirrored += more
        if reached >= step:
            return unmirrored
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Rig:
    def __init__(self, ops, memory, heads, new_copier):
        self.ops = ops
        spec = CacheSpec(heads.stop, (heads,), HEAD_SIZE, ops.cache_dtype)
        cache = CacheStore(plan := CachePlan.of(dict.fromkeys(range(LAYERS), spec), 64), ops, BLOCKS)
        (self.layers,) = cache.rows[0].runs
        self.copier = new_copier(ops, plan.shapes[0].slot_bytes)
        self.copier.open(MirrorFiles(memory, plan, 1), cache, lambda: None)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.copier.close()

    def add_states(self, memory, heads):
        states = StateStore(state_specs(heads), self.ops.device, 4)
        self.copier.open_states(StateFiles(memory, states.specs), states)
        return states

    def fill(self, blocks, rows):
        self.ops.copy_in(self.layers, self._ints(blocks), rows.contiguous().to(self.ops.device))

    def read(self, blocks):
        shape = self.layers.rows_shape(len(blocks) * BLOCK_SIZE)
        rows = torch.empty(shape, dtype=self.ops.cache_dtype, device=self.ops.device)
        self.ops.copy_out(self.layers, self._ints(slots_of(blocks)), rows)
        return rows.cpu()

    def wait_for(self, step):
        return wait_for(self.copier, step)

    def _ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.ops.device)
