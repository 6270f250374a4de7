"""What is read from Gemma 4's configs, and what is refused."""

import asyncio
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import AutoConfig

from phalanx.errors import ConfigError, InvalidRequestError
from phalanx.formats.rope_config import max_positions
from phalanx.formats.text_config import text_config
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.frontend.prompts import Prompts, WithImages
from phalanx.scheduler.loading import load_model
from phalanx.scheduler.runtime.door import Served
from phalanx.shard import models
from tests.shard.models.gemma4.variants import FULL, SLIDING

_LARGE = {
    "attention_k_eq_v": True,
    "final_logit_softcapping": 30.0,
    "global_head_dim": 512,
    "head_dim": 256,
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
A4B = _LARGE | {
    "num_hidden_layers": 30,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
DENSE_31B = _LARGE | {
    "num_hidden_layers": 60,
    "hidden_size": 5376,
    "intermediate_size": 21_504,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "enable_moe_block": False,
    "num_experts": None,
    "top_k_experts": None,
}


def whole(text):
    return {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"], "text_config": text}


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize(("text", "kv_heads", "experts"), [(A4B, (8, 2), (128, 8, 704)), (DENSE_31B, (16, 4), None)])
def test_the_published_sizes(text, kv_heads, experts, saved_again):
    config = whole(text)
    if saved_again:
        config = json.loads(AutoConfig.for_model(**json.loads(json.dumps(config))).to_json_string())
        assert "global_head_dim" not in config["text_config"]
    model = models.describe(json.dumps(config))
    five_and_one = [(kv_heads[0], 256, 1024, "v_proj")] * 5 + [(kv_heads[1], 512, 0, "k_proj")]
    found = [(each.kv_heads, each.head_size, each.window, each.qkv[2][-6:]) for each in model.mixers.values()]
    assert found == five_and_one * (text["num_hidden_layers"] // 6)
    mixture = model.extension.experts
    assert (mixture and (mixture.count, mixture.choices, mixture.width)) == experts
    assert (model.logit_cap, model.norm_offset, model.tied_embeddings, model.extension.input_width) == (30, 0, True, 0)
    np.testing.assert_allclose(model.mixers[5].rope.frequencies, [*1e6 ** -(np.arange(64) / 256), *[0] * 192])
    np.testing.assert_allclose(model.mixers[0].rope.frequencies, 1e4 ** -(np.arange(128) / 128))
    flat = text_config(config)
    assert (max_positions(flat), flat["vocab_size"], text_config(flat)) == (262_144, 262_144, flat)


def test_the_last_layer_has_full_attention_as_in_transformers():
    model = models.describe(json.dumps(whole({"num_hidden_layers": 2, "layer_types": [SLIDING, SLIDING]})))
    assert [(each.window, each.head_size) for each in model.mixers.values()] == [(512, 256), (0, 512)]


DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
NO_FACTOR = {"rope_type": "proportional", "factor": 0}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"use_bidirectional_attention": "all"}, "sets use_bidirectional_attention"),
        ({"per_layer_config": {"3": {"intermediate_size": 64}}}, "per_layer_config sets intermediate_size"),
        ({"per_layer_config": {"30": {"head_dim": 64}}}, "names layer 30, and there are 30 layers"),
        ({"num_kv_shared_layers": 30}, "30 for num_kv_shared_layers"),
        ({"num_kv_shared_layers": 27}, "leaves layer 5 with no earlier layer of its kind"),
        ({"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 1000}, "have no per-layer input"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "a RoPE for each kind of layer"),
        ({"rope_parameters": {"rope_theta": 10_000}}, "a RoPE for each kind of layer"),
        ({"rope_parameters": {FULL: DYNAMIC, SLIDING: DYNAMIC}}, "depends on a sequence's length"),
        ({"rope_parameters": {FULL: NO_FACTOR, SLIDING: NO_FACTOR}}, "a positive factor"),
        ({"top_k_experts": None}, "choose None of 128 experts"),
        ({"hidden_activation": "relu"}, "activation 'relu' is not supported"),
    ],
)
def test_what_is_not_implemented_or_cannot_be_is_refused(changes, reason):
    with pytest.raises(ConfigError, match=reason):
        models.describe(json.dumps(whole(A4B | changes)))


def test_transformers_code_is_refused_for_heads_of_two_sizes():
    with pytest.raises(ConfigError, match=r"cannot run through transformers.*256 in some layers"):
        models.describe(json.dumps(whole({"head_dim": 256, "global_head_dim": 512})), "transformers")


def test_an_image_is_refused_although_the_config_has_a_tower(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(whole(A4B) | {"vision_config": {}, "image_token_id": 258_880}))
    model, tokenizer = load_model(flags := ModelConfig(str(tmp_path)))
    prompts = Prompts(flags, lambda: Served(model, None, tokenizer))
    with pytest.raises(InvalidRequestError, match="is an image, and this model takes none: it reads only text"):
        asyncio.run(prompts.load_images(WithImages("Hi", [SimpleNamespace(where="images[0]")])))
