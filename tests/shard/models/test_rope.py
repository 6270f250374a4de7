"""RoPE at the sizes of real models, and under CUDA graphs."""

import numpy as np
import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from phalanx.errors import ConfigError
from phalanx.kernels.reference import ReferenceOps
from phalanx.shard.collectives.group import Group
from phalanx.shard.models.rope import Rope
from tests.shard.models.cases import save_case
from tests.shard.models.expected import prompt_of
from tests.shard.stand_ins import greedy_step, new_runner, packed, stand_in_for_graphs

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3},
        {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 32768},
        {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "attention_factor": 0.9},
        {"rope_type": "dynamic", "rope_theta": 1e6, "factor": 2.0},
    ],
)
def test_far_positions_match_transformers(settings):
    config = {"max_position_embeddings": 32768, "rope_parameters": settings}
    positions = np.array([0, 1, 4097, 32767, 59999])
    ours = Rope.from_config(config, 128).cos_sin(positions, np.full(5, 60000))
    cos, sin = LlamaRotaryEmbedding(LlamaConfig(**config))(torch.zeros(1), torch.tensor(positions)[None])
    # A frequency that differs in its last bits moves an angle in proportion to the position.
    error = np.abs(ours - torch.cat([cos[0, :, :64], sin[0, :, :64]], 1).numpy()).max(1)
    assert (error < 1e-6 + 3e-7 * positions).all()


def test_attn_factor_multiplies_the_magnitude_of_yarn():
    """DeepSeek-R1-0528-Qwen3-8B has the value that cancels it, so its waves are stretched and stay of size 1."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    positions = np.array([0, 1, 4097, 131071])

    def table(**more):
        config = {"max_position_embeddings": 131072, "rope_theta": 1e6, "rope_scaling": yarn | more}
        return Rope.from_config(config, 128).cos_sin(positions)

    np.testing.assert_allclose(table(attn_factor=0.8782488562869419), table(attention_factor=1.0), atol=1e-6)
    np.testing.assert_allclose(table(attn_factor=0.5), table() / 2, atol=1e-6)
    for wrong in ({"attn_factor": "1"}, {"attn_factor": 0.5, "rope_type": "linear"}):
        with pytest.raises(ConfigError, match="attn_factor"):
            table(**wrong)


def test_a_padded_graph_sees_each_steps_long_rows(tmp_path, monkeypatch):
    save_case(tmp_path, "llama-dynamic-biases")
    history = stand_in_for_graphs(monkeypatch)

    def run(graph_safe):
        ops = ReferenceOps(torch.device("cpu"), torch.float32)
        monkeypatch.setattr(ReferenceOps, "graph_safe", graph_safe)
        runner = new_runner(tmp_path, ops, max_num_batched_tokens=128)
        runner.join(Group(), 9)
        lengths, tokens, logprobs = [40, 5, 30], [prompt_of(40), prompt_of(5), prompt_of(30)], []
        for _ in range(6):
            step = greedy_step(tokens, lengths, [[0, 1, 2], [3, 4, 5], [6, 7, 8]], rope_lens=packed(40, 0, 0))
            (launched := runner.launch(step)).wait()
            logprobs += [entry.logprob for entry in launched.read().logprobs]
            lengths, tokens = [length + 1 for length in lengths], [[-1], [-2], [-3]]
        return logprobs

    assert run(graph_safe=True) == pytest.approx(run(graph_safe=False), abs=1e-4)
    assert history.count("replay") >= 4
