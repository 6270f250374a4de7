import pytest
import torch

from phalanx.kernels.ops import KVLayers
from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import BLOCK_SIZE
from tests.kernels.cases import make_layout, random_tables, rope_table


@pytest.mark.parametrize(("kv_heads", "head_size"), [(1, 6), (3, 64), (2, 24), (18, 32)])
def test_blocks_that_were_copied_out_and_in_give_attention_the_same_bits(cached_ops, kv_heads, head_size):
    ops = cached_ops
    (table,), num_blocks = random_tables([48])
    layout, reference = (
        make_layout([(0, 48)], [table]),
        ReferenceOps(ops.device, ops.dtype, ops.cache_dtype != ops.dtype),
    )
    stored, expected = (
        KVLayers([each.new_cache(num_blocks, kv_heads, head_size) for _ in range(2)]) for each in (ops, reference)
    )
    # These layers' blocks alternate in one memory.
    memory = torch.empty(num_blocks, 2, ops.block_bytes(kv_heads, head_size), dtype=torch.uint8)
    moved = KVLayers([ops.cache_in(part, kv_heads, head_size) for part in memory.unbind(1)])
    qkvs = torch.randn(2, 48, 4 * kv_heads * head_size)
    for qkv, cache, plain in zip(qkvs, stored.caches, expected.caches, strict=True):
        ops.rope_store(qkv, rope_table(48, head_size), cache, layout)
        # The keys are rotated already.
        reference.rope_store(qkv.clone(), rope_table(1, head_size).expand(48, -1), plain, layout)
    rows, wanted = torch.empty(2, *stored.rows_shape(48), dtype=ops.cache_dtype)
    ops.copy_out(stored, layout.slots, rows)
    reference.copy_out(expected, layout.slots, wanted)
    assert torch.equal(rows.float(), wanted.float())

    others = [num_blocks - 1 - block for block in table]
    ops.copy_in(moved, torch.tensor(others, dtype=torch.int32), rows)
    for qkv, before, after in zip(qkvs, stored.caches, moved.caches, strict=True):
        found = ops.attention(qkv, after, make_layout([(0, 48)], [others]), 0.2)
        assert torch.equal(found, ops.attention(qkv, before, layout, 0.2))


def test_rows_of_the_wrong_size_are_refused(ops):
    layers = KVLayers([ops.new_cache(2, 1, 16)])
    rows = torch.empty(layers.rows_shape(BLOCK_SIZE - 1), dtype=ops.dtype)
    with pytest.raises(ValueError, match="rows must be"):
        ops.copy_in(layers, torch.zeros(1, dtype=torch.int32), rows)
