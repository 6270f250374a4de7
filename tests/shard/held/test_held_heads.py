"""A prediction head is held with its model."""

import pytest
import torch

from phalanx.protos import shard_pb2 as pb
from tests.shard.held.test_manifest import compare
from tests.shard.models.checkpoints import edit_tensors
from tests.shard.models.heads.reference import save_with_head
from tests.shard.models.heads.rig import MAX_LEN, head_logits

pytestmark = pytest.mark.slow
OPTIONAL = pb.Drafter(is_head=True, is_optional=True, lanes=1, lane_tokens=MAX_LEN)


@pytest.mark.parametrize("case", ["deepseek_v32", pytest.param("qwen3_5_moe", marks=pytest.mark.large)])
def test_a_replacement_maps_the_head(tmp_path, key, case):
    save_with_head(tmp_path, case)
    hidden = torch.randn(20, 96, generator=torch.Generator().manual_seed(0))
    workers = compare(tmp_path, key, drafter=OPTIONAL)
    assert torch.equal(*(head_logits([each.runner.decoder], range(20), hidden, [20]) for each in workers))


def test_a_model_whose_head_is_damaged_is_held_without_it(tmp_path, key):
    save_with_head(tmp_path, "glm4_moe")
    edit_tensors(tmp_path, lambda tensors: tensors | {"model.layers.2.mlp.experts.5.down_proj.weight": torch.ones(2)})
    _, mapper = compare(tmp_path, key, drafter=OPTIONAL)
    assert not mapper.reporter.status.has_drafter
    assert "experts.5.down_proj.weight has shape [2]" in mapper.runner.decoder.head_problem
