"""What --speculative-config and a draft model's files must be, and what the ranks are told of them."""

import json
import shutil
from dataclasses import replace

import pytest

from phalanx.errors import ConfigError
from phalanx.offline.settings import make_config
from phalanx.scheduler.config import Config
from phalanx.scheduler.group.placement import locate_weights
from phalanx.scheduler.loading import load_models
from phalanx.scheduler.model import DraftModel
from phalanx.scheduler.speculation_settings import read_speculation_settings
from tests.scheduler.group.test_placement import _plan, _shard
from tests.scheduler.test_loading import edit
from tests.simulation.world import MODEL


@pytest.mark.parametrize(
    ("given", "method"),
    [
        ({"model": "a/b", "num_speculative_tokens": 5, "draft_tensor_parallel_size": 1}, "draft_model"),
        ({"method": "draft_model", "model": "a/b", "revision": "v2", "parallel_drafting": False}, "draft_model"),
        *(({"method": name}, "mtp") for name in ("mtp", "deepseek_mtp", "qwen3_next_mtp", "glm4_moe_mtp")),
    ],
)
def test_vllms_settings_are_read_also_by_llm(given, method):
    settings = make_config({"model": "a/c", "speculative_config": given}).batch.speculation_settings
    assert settings.method == method
    assert (settings.model, settings.revision) == (given.get("model", ""), given.get("revision", ""))


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"method": "draft_model"}, "and no model"),
        ({"method": "ngram", "model": "a/b"}, "takes no model"),
        ({"method": "gemma4_mtp", "model": "a/b"}, "has gemma4_mtp"),
        ({"method": ["mtp"]}, "the methods are"),
        ({"model": 5}, "model is 5"),
        ({"method": "mtp", "quantization": "int8"}, "only for a draft model"),
        ({"model": "a/b", "rejection_sample_method": "synthetic"}, 'must be "standard"'),
        ({"model": "a/b", "adaptive": "no"}, "true or false"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(given, complaint):
    with pytest.raises(ConfigError, match=complaint):
        read_speculation_settings(json.dumps(given))


@pytest.mark.parametrize(
    ("gpus", "flags", "expected"),
    [
        ("", {}, "optional"),
        ("a", {"deterministic": True}, "optional"),
        ("a", {}, None),
        ("", {"speculation": False}, None),
        ("", {"speculative_config": '{"method": "ngram"}'}, None),
        ("a", {"speculative_config": '{"method": "mtp"}'}, "needed"),
    ],
)
def test_a_head_is_loaded_by_default_only_where_it_changes_no_token(gpus, flags, expected):
    _, (load,) = _plan([_shard(gpus)], **flags)
    drafter = load.slice.drafter
    assert (("optional" if drafter.is_optional else "needed") if drafter.is_head else None) == expected


def test_a_draft_model_with_a_shorter_context_gets_shorter_lanes():
    model = replace(MODEL, drafter=DraftModel("a/b", "commit", "/b", "{}", 512))
    placement, (load,) = _plan([_shard()], model, speculative_config='{"model": "a/b", "quantization": "int8"}')
    drafter = load.slice.drafter
    assert (drafter.is_head, drafter.revision, drafter.quantization) == (False, "commit", "int8")
    assert (drafter.lane_tokens, placement.positions) == (512, 4096)
    assert locate_weights(Config.of("fake").model, model).drafter.folder == "/b"


@pytest.mark.parametrize(
    ("gpus", "given", "expected"), [("", {}, "int8"), ("", {"quantization": "none"}, ""), ("a", {}, "")]
)
def test_a_draft_model_is_int8_by_default_on_the_cpu(gpus, given, expected):
    model = replace(MODEL, drafter=DraftModel("a/b", "commit", "/b", "{}", 512))
    _, (load,) = _plan([_shard(gpus)], model, speculative_config=json.dumps({"model": "a/b"} | given))
    assert load.slice.drafter.quantization == expected


def test_a_draft_model_must_be_a_language_model_with_the_same_vocabulary(tiny, tmp_path):
    def load(**settings):
        return load_models(Config.of(str(tiny), speculative_config=json.dumps({"model": str(small)} | settings)))[0]

    small = shutil.copytree(tiny, tmp_path / "small")
    assert load().drafter.folder == str(small)
    with pytest.raises(ConfigError, match="must be in the served checkpoint"):
        load(method="mtp")
    with pytest.raises(ConfigError, match=r"The draft model .* cannot be read"):
        load(model=str(tmp_path))

    rules = json.loads((small / "tokenizer.json").read_text())
    vocab = rules["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (small / "tokenizer.json").write_text(json.dumps(rules))
    with pytest.raises(ConfigError, match=f"'{small}' has another vocabulary than '{tiny}': token .* is 'b' in it"):
        load()
    (small / "tokenizer.json").unlink()
    assert load().drafter
    edit(small / "config.json", vocab_size=5000)
    with pytest.raises(ConfigError, match="no tokenizer, and its vocab_size is 5,000"):
        load()
    edit(small / "config.json", architectures=["LlamaForCausalLMEagle3"])
    with pytest.raises(ConfigError, match=r"Eagle3.*a whole language model"):
        load()
