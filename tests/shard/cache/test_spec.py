import pytest
import torch

from phalanx.shard.cache.spec import CachePlan, CacheSpec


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
    assert (plan.depth, plan.windows) == (depth, groups)
    found = [(layer, window) for window, layers in zip(plan.windows, plan.layers, strict=True) for layer in layers]
    assert sorted(found) == [(layer, window % 8192) for layer, window in enumerate(windows)]


def test_a_block_has_one_groups_layers_and_a_page_has_every_ranks_heads():
    plan = plan_of([128, 0] * 3)
    assert (plan.row_bytes, plan.block_bytes, plan.page_bytes) == (3 * 2 * 8 * 2, 16 * 2 * 96, 16 * 4 * 96)
