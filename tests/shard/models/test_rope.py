"""RoPE at the sizes of real models, and under CUDA graphs."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextRotaryEmbedding
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextRotaryEmbedding

from phalanx.errors import ConfigError
from phalanx.kernels.reference import ReferenceOps
from phalanx.shard.collectives.group import Group
from phalanx.shard.device.staging import Staging
from phalanx.shard.models.rope import Rope
from phalanx.shard.models.rope_table import RopeTable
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


def test_a_table_of_many_pieces_has_the_bits_of_the_whole_formula():
    settings = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    rope = Rope.from_config({"rope_parameters": settings, "max_position_embeddings": 1500}, 512)
    angles = np.arange(1500, dtype=np.float32)[:, None] * rope.frequencies.astype(np.float32)
    table = RopeTable(rope, 1500, 16, torch.device("cpu"))
    assert table.cos_sin.numpy().tobytes() == np.hstack([np.cos(angles), np.sin(angles)]).tobytes()


@pytest.mark.parametrize(
    ("family", "head_size", "settings"),
    [
        ("qwen3_vl", 128, {}),
        ("qwen3_vl", 128, {"mrope_section": [40, 16, 8], "mrope_interleaved": True}),
        ("qwen3_vl", 16, {}),
        ("qwen3_5", 256, {"partial_rotary_factor": 0.25}),
        ("qwen3_5", 256, {"partial_rotary_factor": 0.5}),
        ("qwen3_5", 256, {"partial_rotary_factor": 0.25, "rope_type": "yarn", "factor": 4.0}),
    ],
)
def test_interleaved_axes_match_transformers(family, head_size, settings):
    # With so low a base, the slowest pair still tells one axis from another.
    rope = {"rope_type": "default", "rope_theta": 50.0} | settings
    config = {"model_type": f"{family}_text", "head_dim": head_size, "max_position_embeddings": 64}
    config["rope_parameters"] = rope
    places, device = np.random.default_rng(0).integers(0, 64, (9, 3)), torch.device("cpu")
    table = RopeTable(Rope.from_config(config, head_size, may_be_partial=True), 64, 16, device)
    rows = table.place_on_axes(np.arange(9), np.column_stack([np.arange(9), places]), Staging(device))
    ours = table.cos_sin[rows].view(9, 2, -1)

    theirs = {"qwen3_vl": Qwen3VLTextRotaryEmbedding, "qwen3_5": Qwen3_5TextRotaryEmbedding}[family]
    cos, sin = theirs(AutoConfig.for_model(**config))(torch.zeros(1), torch.tensor(places.T)[:, None])
    pairs = cos.shape[2] // 2
    torch.testing.assert_close(ours[..., :pairs], torch.stack([cos[0], sin[0]], 1)[..., :pairs], atol=2e-5, rtol=0)
    assert (ours[..., pairs:] == torch.tensor([[1], [0]])).all()


@pytest.mark.parametrize(
    ("family", "settings", "said"),
    [
        ("qwen3_vl", {"mrope_section": [32, 32]}, "must be three counts"),
        ("qwen3_vl_moe", {"mrope_section": [24, -1, 20]}, "must be three counts"),
        ("qwen3_5", {"mrope_section": "abc"}, "must be three counts"),
        ("qwen3_5_moe", {"mrope_interleaved": False}, "turns mrope_interleaved off"),
        ("qwen3_5", {"rope_type": "dynamic", "factor": 2.0}, "depends on a sequence's length"),
        ("qwen3", {"mrope_section": [24, 20, 20]}, "have mrope_section, which is not supported"),
    ],
)
def test_wrong_axes_are_refused(family, settings, said):
    with pytest.raises(ConfigError, match=said):
        Rope.from_config({"model_type": family, "rope_parameters": settings}, 128)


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
