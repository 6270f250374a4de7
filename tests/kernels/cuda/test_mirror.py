"""The copy kernel, and the way from a GPU's cache to the mirror and back."""

import pytest
import torch

from phalanx.kernels.ops import KVLayers
from phalanx.protos import BLOCK_SIZE
from phalanx.shard.mirror.device_copier import DeviceCopier
from phalanx.shard.mirror.host_copier import HostCopier
from tests.kernels.cuda.compare import reference
from tests.shard.mirror.rig import Rig, new_memory, random_rows, slots_of, stand_in_for_streams

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("kv_heads", "head_size", "count"), [(1, 6, 1), (3, 64, 2), (1, 128, 20)])
def test_copy(make_ops, dtype, kv_heads, head_size, count):
    ops, plain = make_ops(dtype), reference(dtype)
    ours, expected = (KVLayers([each.new_cache(4, kv_heads, head_size) for _ in range(count)]) for each in (ops, plain))
    blocks = torch.tensor([3, 1], dtype=torch.int32)
    rows = torch.randn(ours.rows_shape(2 * BLOCK_SIZE)).to(dtype)
    ops.copy_in(ours, blocks.to(ops.device), rows.to(ops.device))
    plain.copy_in(expected, blocks, rows)
    for found, wanted in zip(ours.caches, expected.caches, strict=True):
        assert torch.equal(found.keys.cpu()[blocks], wanted.keys[blocks])
        assert torch.equal(found.values.cpu()[blocks], wanted.values[blocks])
    out = torch.empty(ours.rows_shape(3), dtype=dtype, device=ops.device)
    ops.copy_out(ours, torch.tensor([17, 63, 48], dtype=torch.int32, device=ops.device), out)
    assert torch.equal(out.cpu(), rows[:, [17, 15, 0]])


def test_a_state_reaches_the_mirror_with_no_wait_and_comes_back(make_ops, monkeypatch):
    ops, memory = make_ops(torch.float16), new_memory()
    if not (on_gpu := ops.device.type == "cuda"):
        stand_in_for_streams(monkeypatch)
    monkeypatch.setattr(DeviceCopier, "piece_bytes", 10_000)
    with Rig(ops, memory, range(2), lambda ops, slot_bytes: DeviceCopier(ops, slot_bytes, max_step_slots=64)) as rig:
        tensors = rig.add_states(memory, range(1, 5)).tensors
        values = [torch.randn_like(tensor.zero_()[3]) for tensor in tensors]
        for tensor, value in zip(tensors, values, strict=True):
            tensor[0] = value
        if on_gpu:
            torch.cuda._sleep(2_000_000_000)
        for tensor in tensors:
            tensor[3] = tensor[0]
        rig.copier.save(1, [], [], {3: 5})
        assert not on_gpu or not torch.cuda.current_stream().query()
        assert rig.wait_for(1) == []
        rig.copier.restore_states([1], [5])
        assert all(torch.equal(tensor[1], value) for tensor, value in zip(tensors, values, strict=True))
    memory.close()


@pytest.mark.parametrize("avoided", [(), ("copy_kv",)], ids=["tuned", "safe"])
def test_steps_reach_the_mirror_with_no_wait_and_come_back(make_ops, monkeypatch, avoided):
    ops, memory = make_ops(torch.float16, avoided=avoided), new_memory()
    if not (on_gpu := ops.device.type == "cuda"):
        stand_in_for_streams(monkeypatch)
    monkeypatch.setattr(DeviceCopier, "piece_bytes", 10_000)
    rows, blocks, pages = random_rows(ops.dtype, 2, 5), [7, 2, 3, 11, 0], [4, 5, 90, 0, 2]

    def new_copier(ops, slot_bytes):
        return DeviceCopier(ops, slot_bytes, max_step_slots=64)

    with Rig(ops, memory, range(2), new_copier) as rig:
        if on_gpu:
            rig.fill(blocks, torch.zeros_like(rows))
            # The copy must wait for the step, which this holds up, and the host must not.
            staged, indices = rows.to(ops.device), torch.tensor(blocks, dtype=torch.int32, device=ops.device)
            torch.cuda._sleep(2_000_000_000)
            ops.copy_in(rig.layers, indices, staged)
        else:
            rig.fill(blocks, rows)
        for step, part in enumerate((slice(37), slice(37, None)), 1):
            rig.copier.save(step, slots_of(blocks)[part], slots_of(pages)[part])
        assert not on_gpu or not torch.cuda.current_stream().query()
        assert rig.wait_for(2) == []
    for other, copier in (ops, new_copier), (reference(ops.dtype), HostCopier):
        with Rig(other, memory, range(2), copier) as rig:
            rig.copier.restore([1, 2, 3, 4, 9], pages)
            assert torch.equal(rig.read([1, 2, 3, 4, 9]), rows)
    memory.close()
