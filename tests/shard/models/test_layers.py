from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from phalanx.shard import models
from tests.shard.models.cases import save_case
from tests.shard.models.expected import prompt_of
from tests.shard.models.ranks import Ranks


def results(folder, size=1, fail_at=(), **options):
    with Ranks(folder, size, **options) as ranks:
        found = ranks.generate([prompt_of(70), prompt_of(9), prompt_of(70)], 20, fail_at)
    return [(sequence.output, logprobs) for sequence, logprobs in found]


def test_padded_cache_groups_survive_faults_and_preemption(tmp_path):
    kinds = (["sliding_attention"] * 5 + ["full_attention"]) * 2 + ["sliding_attention"]
    save_case(tmp_path, "gemma3", num_hidden_layers=13, layer_types=kinds)
    assert results(tmp_path, 3, fail_at=(2, 5, 14), num_blocks=6) == results(tmp_path)


@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize(("part", "matrix"), [("mixer", "self_attn.o_proj"), ("mlp", "mlp.down_proj")])
def test_a_layer_without_a_part_equals_one_whose_part_gives_zeros(tmp_path, monkeypatch, layer, part, matrix):
    save_case(tmp_path, "llama3", num_hidden_layers=3)
    path = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors[f"model.layers.{layer}.{matrix}.weight"].zero_()
    save_file(tensors, path, {"format": "pt"})
    expected, model = results(tmp_path), models.describe((tmp_path / "config.json").read_text())
    layers = list(model.layers)
    layers[layer] = replace(layers[layer], **{part: None})
    monkeypatch.setattr(models, "describe", lambda *_, **__: replace(model, layers=tuple(layers)))
    assert results(tmp_path) == expected
