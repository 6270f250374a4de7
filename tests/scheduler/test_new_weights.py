"""Which folders an update may bring."""

import json
import shutil
from dataclasses import replace

import pytest

from phalanx.errors import ConfigError
from phalanx.scheduler import new_weights
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.loading import load_model
from tests.scheduler.test_adapter_folders import save_adapter
from tests.scheduler.test_loading import edit


@pytest.fixture(scope="module")
def served(tiny):
    settings = ModelConfig(str(tiny))
    return *load_model(settings), settings


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "new")


def test_a_trainer_may_save_the_config_its_own_way_and_leave_the_tokenizer_out(served, folder):
    config = json.loads((folder / "config.json").read_text())
    older = {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_scaling": None, "torch_dtype": "float16"}
    del config["mlp_bias"], config["head_dim"]
    trained = {"use_cache": False, "pad_token_id": 3, "attention_dropout": 0.1, "transformers_version": "4.40.0"}
    (folder / "config.json").write_text(json.dumps(config | older | trained))
    (folder / "tokenizer.json").unlink()
    old, new = served[0], new_weights.load_new_weights(str(folder), *served)
    assert new == replace(old, name=str(folder), folder=str(folder), pin_key=new.pin_key)
    assert new.pin_key != old.pin_key


def test_tokenizer_files_are_compared_only_once(served, folder, monkeypatch):
    new = new_weights.load_new_weights(str(folder), *served)
    monkeypatch.delattr(new_weights, "load_tokenizer")
    assert new_weights.load_new_weights(str(folder), new, *served[1:]).folder == str(folder)


def swap_tokens(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda folder: edit(folder / "config.json", rms_norm_eps=0.1), "0.1 for rms_norm_eps"),
        (lambda folder: edit(folder / "config.json", rope_parameters={"rope_theta": 5}), "rope_parameters.rope_theta"),
        (lambda folder: edit(folder / "config.json", model_type="mistral"), "its model_type is 'mistral'"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}"), "its chat template differs"),
        (swap_tokens, "token 64 is 'b' in its tokenizer, and 'a' in the served one"),
        (save_adapter, "it has a PEFT adapter"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_any_other_difference_is_named(served, folder, change, said):
    change(folder)
    with pytest.raises(ConfigError, match=said):
        new_weights.load_new_weights(str(folder), *served)


def test_a_model_keeps_its_own_adapter_and_its_way_of_pooling(tiny, folder):
    save_adapter(folder)
    settings = ModelConfig(str(folder), runner="pooling")
    served = *load_model(settings), settings
    with pytest.raises(ConfigError, match="lacks the adapter"):
        new_weights.load_new_weights(str(tiny), *served)
    modules = [("Transformer", ""), ("Pooling", "1")]
    listed = [{"type": f"sentence_transformers.{kind}", "path": path} for kind, path in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1").mkdir()
    (folder / "1/config.json").write_text('{"pooling_mode": "max"}')
    with pytest.raises(ConfigError, match="differ in modes"):
        new_weights.load_new_weights(str(folder), *served)
