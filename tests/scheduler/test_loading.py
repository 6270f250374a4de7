"""What the scheduler makes of a model's folder."""

import json
import shutil

import pytest

from phalanx.errors import ConfigError
from phalanx.scheduler.config import Config, ModelConfig
from phalanx.scheduler.loading import load_model
from phalanx.scheduler.text.conversation import Conversation, Message
from phalanx.shard import models
from phalanx.shard.weights.quantization.scheme import read_scheme
from tests.shard.models.checkpoints import edit_config

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_link_is_resolved_once(folder, tmp_path):
    (link := tmp_path / "current").symlink_to(folder)
    model, _ = load_model(ModelConfig(str(link)))
    assert (model.name, model.folder) == (str(link), str(folder))


def test_the_identity_covers_what_decides_the_output_and_nothing_else(tiny, folder):
    def digest(**flags):
        return load_model(Config.of(str(folder), **flags).model)[0].settings_digest

    edit_config(folder, _name_or_path="elsewhere", transformers_version="1")
    found = [digest(dtype="float32", kv_cache_dtype="float16", max_model_len=64, tensor_parallel_size=2)]
    assert found == [load_model(ModelConfig(str(tiny)))[0].settings_digest]
    found += [digest(quantization="int8"), digest(chat_template=CHATML), digest(hf_overrides='{"rms_norm_eps": 0.1}')]
    found.append(digest(kv_cache_dtype="fp8"))
    assert digest(kv_cache_dtype="fp8_e4m3") == found[-1]
    for name, change in (
        ("config.json", {"rms_norm_eps": 0.01}),
        ("generation_config.json", {"temperature": 0.3}),
        ("generation_config.json", {"eos_token_id": [256, 10]}),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}),
    ):
        edit(folder / name, **change)
        found.append(digest())
    assert len(set(found)) == len(found)


def test_molmo_is_not_prompted_with_the_template_that_its_tokenizer_inherited(folder):
    def prompt(**flags):
        _, tokenizer = load_model(ModelConfig(str(folder), language_model_only=True, **flags))
        return tokenizer.render(Conversation([Message("user", "Hi")]))

    edit_config(folder, model_type="molmo")
    edit(folder / "tokenizer_config.json", chat_template=CHATML)
    assert prompt().endswith(" User: Hi Assistant:")
    assert "<|im_start|>user\nHi" in prompt(chat_template=CHATML)


def test_a_nested_language_model_gets_as_far_as_the_refusal_that_explains_it(folder):
    config = {"model_type": "lfm2_vl", "text_config": {"vocab_size": 400, "full_attn_idxs": [2]}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match="it has conv layers"):
        models.describe(load_model(ModelConfig(str(folder)))[0].config_json, "auto")


def test_a_checkpoint_that_names_its_format_only_in_modelopts_file_is_refused_by_that_name(folder):
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(ConfigError, match="modelopt with quant_algo W4A8_AWQ"):
        read_scheme(json.loads(load_model(ModelConfig(str(folder)))[0].config_json), "")
