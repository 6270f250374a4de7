"""What the scheduler makes of the folders that PEFT writes."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import save_file

from phalanx.errors import ConfigError
from phalanx.scheduler.config import Config, ModelConfig
from phalanx.scheduler.loading import load_adapter, load_model

QUERY, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"
WIDTHS = {QUERY: (96, 96), DOWN: (200, 96)}


def save_adapter(folder, ranks=(4, 4), seed=0, tensors=None, dtype=torch.float32, **settings):
    """For the tiny Llama. A tensor that is None is left out."""
    generator, made = torch.Generator().manual_seed(seed), {}
    for (name, (inputs, outputs)), rank in zip(WIDTHS.items(), ranks, strict=True):
        for letter, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            made[f"{name}.lora_{letter}.weight"] = (torch.randn(shape, generator=generator) / 4).to(dtype)
    made = {f"base_model.model.{name}": each for name, each in (made | (tensors or {})).items() if each is not None}
    folder.mkdir(exist_ok=True)
    save_file(made, folder / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "bias": "none", "lora_dropout": 0.1, "loftq_config": {}}
    (folder / "adapter_config.json").write_text(json.dumps(usual | settings))
    return str(folder)


@pytest.fixture(scope="module")
def load(tiny):
    settings = ModelConfig(str(tiny), served_model_name=("base",), enable_lora=True, lora_memory_bytes=100_000)
    model, _ = load_model(settings)
    return lambda path, name="tune": load_adapter(name, str(path), model, settings)


def test_each_module_has_its_own_rank_and_scale(load, tmp_path):
    patterns = {"rank_pattern": {"proj": 9, r"layers\.1\..*": 2, "down_proj": 3}, "alpha_pattern": {f"^{QUERY}": 3}}
    adapter = load(
        save_adapter(tmp_path, (4, 2), dtype=torch.bfloat16, use_rslora=True, a_new_setting=None, **patterns)
    )
    found = [(each.name, each.rank, each.scale, each.inputs, each.outputs, len(each.a)) for each in adapter.modules]
    assert found == [(QUERY, 4, 1.5, 96, 96, 768), (DOWN, 2, 8 / math.sqrt(2), 200, 96, 800)]


def test_the_digest_follows_the_maths_alone(load, tmp_path):
    same = [{}, {"lora_dropout": 0, "base_model_name_or_path": "elsewhere"}]
    other = [{"seed": 1}, {"lora_alpha": 4}, {"use_rslora": True}]
    digests = [load(save_adapter(tmp_path / str(i), **each), str(i)).digest for i, each in enumerate(same + other)]
    assert digests[0] == digests[1] and len(set(digests)) == 4


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"use_dora": True}, "sets use_dora to true"),
        ({"bias": "all"}, 'sets bias to "all"'),
        ({"modules_to_save": ["lm_head"]}, "sets modules_to_save"),
        ({"init_lora_weights": "pissa_niter_4"}, "sets init_lora_weights"),
        ({"a_new_setting": 2}, "sets a_new_setting"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"r": 8}, "gives it the rank 8"),
        ({"lora_alpha": "8"}, "lora_alpha gives .* the value '8'"),
        ({"rank_pattern": {"(": 1}}, "not a regular expression"),
        ({"r": 32, "ranks": (32, 32)}, "has rank 32, and --max-lora-rank is 16"),
        ({"r": 64, "ranks": (64, 64)}, "--lora-memory-bytes is 100,000"),
        ({"tensors": {f"{DOWN}.lora_B.weight": None}}, f"no lora_B for {DOWN}"),
        ({"tensors": {f"{DOWN}.lora_B.weight": torch.full((96, 4), math.inf).bfloat16()}}, "NaN or infinite"),
        ({"tensors": {f"{DOWN}.lora_B.weight": torch.full((96, 4), math.nan)}}, "NaN or infinite"),
        ({"tensors": {"lm_head.weight": torch.zeros(2, 2)}}, "lm_head.weight is not a LoRA matrix"),
        ({"tensors": {"lm_head.base_layer.weight": torch.zeros(2, 2)}}, "it changes lm_head, which cannot take"),
    ],
)
def test_what_cannot_be_applied_exactly_is_refused_by_name(load, tmp_path, changes, said):
    with pytest.raises(ConfigError, match=said):
        load(save_adapter(tmp_path, **changes))


def test_bad_files_paths_and_names_are_refused(load, tmp_path):
    weights = tmp_path / "adapter_model.safetensors"
    for name, path, said in [("a", tmp_path, "has no adapter_config"), ("a", weights, "is not a folder on the server")]:
        with pytest.raises(ConfigError, match=said):
            load(path, name)
    save_adapter(tmp_path)
    for name, said in [("base", "a name of the model"), ("a\nb", "printable")]:
        with pytest.raises(ConfigError, match=said):
            load(tmp_path, name)
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(ConfigError, match="cannot be read"):
        load(tmp_path)
    weights.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(ConfigError, match="a pickle"):
        load(tmp_path)


def test_an_adapter_beside_its_base_or_naming_it_is_part_of_the_model(tiny, tmp_path):
    save_adapter(beside := shutil.copytree(tiny, tmp_path / "beside"), (20, 20), r=20)
    alone = save_adapter(tmp_path / "alone", (20, 20), r=20, base_model_name_or_path=str(tiny))
    plain, first, second = (load_model(ModelConfig(str(folder)))[0] for folder in (tiny, beside, alone))
    assert (plain.lora_slots, first.lora_slots, first.max_lora_rank, second.folder) == (0, 1, 20, str(tiny))
    assert plain.settings_digest != first.settings_digest == second.settings_digest
    with pytest.raises(ConfigError, match="whose base '/nowhere' cannot be read"):
        load_model(ModelConfig(save_adapter(tmp_path / "lost", base_model_name_or_path="/nowhere")))


def test_an_adapter_that_names_its_base_pools_as_its_own_folder_says(tiny, tmp_path):
    def describe(**modules):
        listed = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
        for kind, settings in modules.items():
            (tmp_path / kind).mkdir(exist_ok=True)
            (tmp_path / kind / "config.json").write_text(json.dumps(settings))
            listed.append({"type": f"sentence_transformers.models.{kind}", "path": kind})
        (tmp_path / "modules.json").write_text(json.dumps(listed))
        return load_model(ModelConfig(save_adapter(tmp_path, base_model_name_or_path=str(tiny))))[0]

    assert describe(Pooling={"pooling_mode": "max"}).pooling.modes == ("max",)
    with pytest.raises(ConfigError, match="an adapter with Dense modules"):
        describe(Pooling={"pooling_mode": "max"}, Dense={"in_features": 96, "out_features": 4})


def test_lora_modules_takes_both_of_vllms_forms(tiny, tmp_path):
    path = save_adapter(tmp_path / "a=b")
    modules = f"one={path}", json.dumps({"name": "two", "path": path, "base_model_name": "m"})
    model, _ = load_model(ModelConfig(str(tiny), enable_lora=True, lora_modules=modules))
    assert [adapter.name for adapter in model.first_adapters] == ["one", "two"]
    with pytest.raises(ConfigError, match="raise --lora-memory-bytes"):
        load_model(ModelConfig(str(tiny), enable_lora=True, lora_modules=modules, lora_memory_bytes=10_000))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"lora_modules": ("a=b",)}, "needs --enable-lora"),
        ({"lora_modules": ("b",), "enable_lora": True}, "write NAME=PATH"),
        ({"lora_modules": ("a=b", "a=c"), "enable_lora": True}, "twice"),
        ({"lora_modules": ("m=b",), "enable_lora": True}, "a name of the model"),
        ({"api_key": ("ann:", "key"), "admin_key": "key"}, "also in --api-key"),
    ],
)
def test_flags_that_contradict_each_other(flags, said):
    with pytest.raises(ConfigError, match=said):
        Config.of("m", **flags)
