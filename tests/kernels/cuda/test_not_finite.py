"""On the CUDA kernels too, NaN is reported and never crosses from one sequence to another."""

import pytest
import torch

from tests.models import save_tiny
from tests.shard.runner.not_finite import check_only_the_bad_sequence_is_spoiled, damage
from tests.shard.stand_ins import stand_in_for_graphs

pytestmark = pytest.mark.gpu


def test_a_nan_in_an_embedding_row_of_a_model_with_experts(make_ops, tmp_path, monkeypatch):
    ops = make_ops(torch.float16)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    save_tiny(tmp_path, "mixtral", num_hidden_layers=1, num_local_experts=3, vocab_size=257, **sizes)
    damage(tmp_path)
    if ops.device.type == "cpu":
        stand_in_for_graphs(monkeypatch)
    check_only_the_bad_sequence_is_spoiled(tmp_path, ops, tolerance=0.03)
