"""A draft model runs on CudaOps, with graphs of its own."""

from unittest import mock

import pytest
import torch

from phalanx.shard.collectives.group import Group
from tests.kernels.cuda.test_llama import VOCABULARY, one_layer
from tests.shard.runner.drafting.rig import draft_model
from tests.shard.stand_ins import greedy_step, new_runner, packed, stand_in_for_graphs

pytestmark = pytest.mark.gpu


def test_a_model_that_drafts_for_itself_guesses_its_next_samples(make_ops, tmp_path, monkeypatch):
    one_layer("llama", hidden_size=32, intermediate_size=32, num_key_value_heads=1).save_pretrained(tmp_path)
    if (ops := make_ops(torch.float16, True)).device.type == "cpu":
        stand_in_for_graphs(monkeypatch)
    runner = new_runner(tmp_path, ops, vocab_size=VOCABULARY, max_num_seqs=1, drafter=draft_model(tmp_path, lanes=1))
    runner.join(Group(), 1, findings=(findings := mock.Mock()))
    tokens, length = [3, 1, 4], 3
    for count in (1, 4):
        settings = {"temperatures": packed(*[0.8] * count, kind="f"), "top_ps": packed(*[1] * count, kind="f")}
        step = greedy_step([tokens], [length], [[0]], [0] * count, **settings)
        step.drafting.entries.add(most_guesses=3)
        response = runner.launch(step).wait()
        assert response.token_ids[:-1] == tokens[len(tokens) - count + 1 :]
        tokens, length = [response.token_ids[-1], *response.drafts.runs[0].token_ids], length + 4
        assert (len(tokens), response.drafts.runs[0].position) == (4, length - 3)
    findings.failed.assert_not_called()
    assert {"draft-decode:1:1", "draft-prefill:8:1"} <= {size for (size,), _ in findings.proven.call_args_list}
    runner.leave()
