"""A prediction head on CudaOps gives the logits that it does on the reference kernels."""

import pytest
import torch

from phalanx.kernels.reference import ReferenceOps
from tests.shard.models.expected import prompt_of
from tests.shard.models.heads.reference import save_with_head
from tests.shard.models.heads.rig import head_logits, load

pytestmark = pytest.mark.gpu
_SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
_SPARSE = {"q_lora_rank": 32, "qk_nope_head_dim": 16, "v_head_dim": 16, "index_head_dim": 16, "index_topk": 3}
_SPARSE |= {"moe_intermediate_size": 16, "n_routed_experts": 4, "n_group": 2}


@pytest.mark.parametrize(
    ("case", "sizes"), [("qwen3_5", {}), pytest.param("deepseek_v32", _SPARSE, marks=pytest.mark.large)]
)
def test_a_head_follows_a_prefill_and_then_guesses(make_ops, tmp_path, case, sizes):
    save_with_head(tmp_path, case, **_SHAPE, **sizes)
    hidden = torch.randn(7, 32, generator=torch.Generator().manual_seed(0))
    ours, expected = (
        head_logits([load(tmp_path, ops=ops)], prompt_of(7), hidden, (4, 2, 1), follows=1)
        for ops in (make_ops(torch.float32), ReferenceOps(torch.device("cpu"), torch.float32))
    )
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)
