import pytest
import torch

from phalanx.errors import ConfigError
from phalanx.kernels.reference import ReferenceOps
from phalanx.shard.cache.spec import CachePlan, CacheSpec, VectorSpec
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.weights.partition import split_heads


def plan_of(windows, max_model_len=8192):
    specs = [CacheSpec(4, (range(1, 2), range(2, 3)), 8, torch.bfloat16, window) for window in windows]
    return CachePlan.of(dict(enumerate(specs)), max_model_len)


def every_sixth_full(layers):
    return [1024 if (layer + 1) % 6 else 0 for layer in range(layers)]


@pytest.mark.parametrize(
    ("windows", "depth", "groups"),
    [
        ([0] * 30, 30, (0,)),
        ([4096] * 32, 32, (4096,)),
        ([128, 0] * 18, 18, (0, 128)),
        ([8192, 0] * 3, 6, (0,)),
        (every_sixth_full(26), 4, (0, *[1024] * 6)),
        (every_sixth_full(62), 11, (0, *[1024] * 5)),
        ([0] * 27 + [64], 4, (*[0] * 7, 64)),
    ],
)
def test_layers_are_grouped_by_window_with_little_padding(windows, depth, groups):
    plan = plan_of(windows)
    assert (len(plan.shapes[0].layers), plan.windows) == (depth, groups)
    found = [(layer, window) for window, layers in zip(plan.windows, plan.layers, strict=True) for layer in layers]
    assert sorted(found) == [(layer, window % 8192) for layer, window in enumerate(windows)]


def test_a_block_has_one_groups_layers_and_a_page_has_every_ranks_heads():
    plan = plan_of([128, 0] * 3)
    assert (plan.shapes[0].row_bytes, plan.block_bytes, plan.page_bytes) == (3 * 2 * 8 * 2, 16 * 2 * 96, 16 * 4 * 104)


@pytest.mark.parametrize("fp8_cache", [False, True])
def test_only_the_layers_with_an_indexer_take_memory_for_its_keys(fp8_cache):
    ops = ReferenceOps(torch.device("cpu"), torch.bfloat16, fp8_cache)
    specs = {layer: VectorSpec((576, 128) if layer < 21 else (576,), ops.cache_dtype) for layer in range(78)}
    store = CacheStore(plan := CachePlan.of(specs, 8192), ops, 3)
    assert plan.block_bytes == plan.page_bytes - 16 * 8 == 16 * (78 * 576 + 21 * 128) * (1 if fp8_cache else 2)
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in store.tensors}
    assert sum(tensor.nbytes for tensor in store.tensors) == 3 * plan.block_bytes and len(storages) == 2
    assert [cache.vectors.shape for cache in store.vectors_for(20)] == [(48, 576), (48, 128)]
    assert len({cache.vectors.data_ptr() for layer in specs for cache in store.vectors_for(layer)}) == 99


def test_latents_beside_keys_and_values_are_refused():
    with pytest.raises(ConfigError, match="both latent attention and ordinary"):
        CachePlan.of({0: VectorSpec((8,), torch.float32), 1: CacheSpec(1, (range(1),), 8, torch.float32)}, 64)


@pytest.mark.parametrize(("layers", "heads", "most_waste"), [(30, 8, 0.2), (60, 16, 0)])
def test_gemma_4_has_the_same_groups_at_any_shard_count_and_its_full_layers_fill_their_blocks(
    layers, heads, most_waste
):
    def plan_for(size):
        def spec(window):
            kv_heads, head_size = (heads, 256) if window else (heads // 4, 512)
            held = split_heads(2 * heads, kv_heads, size)[0].kv
            return CacheSpec(kv_heads, (held,), head_size, torch.bfloat16, window)

        return CachePlan.of(dict(enumerate(map(spec, every_sixth_full(layers)))), 262_144)

    plans = [plan_for(size) for size in (1, 2, 4, 8)]
    assert len({(plan.layers, plan.shape_numbers, plan.page_bytes) for plan in (*plans, plan_for(3))}) == 1
    for plan in plans:
        assert plan.layers[0] == tuple(range(5, layers, 6))
        assert 16 * plan.shapes[plan.shape_numbers[0]].slot_bytes >= (1 - most_waste) * plan.block_bytes
