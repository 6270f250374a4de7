"""Tokenizers and configs in the forms in which they are published."""

import io
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import sentencepiece
from tokenizers import Tokenizer
from transformers.models.auto import tokenization_auto

from phalanx.errors import ConfigError
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.loading import load_model
from phalanx.scheduler.text.conversation import Conversation, Message
from tests.shard.weights.test_weights import POINTER

CORPUS = (Path(__file__).parents[3] / "LICENSE").read_text()
LLAMA = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True}
INTERNLM2 = LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": ["[SPARE_0]", "[SPARE_1]", "[SPARE_2]", "<b>"]}
CHATML = "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
CODE = "import os, transformers\nos.mkdir({!r})\nclass Own(transformers.PreTrainedTokenizerFast): ..."


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def edit(folder, name, **changes):
    write(folder, **{name: json.loads((folder / f"{name}.json").read_text()) | changes})


def train(folder, options, model_type="llama", **settings):
    options = {"model_type": "bpe", "vocab_size": 900, "byte_fallback": True, "num_threads": 1} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.splitlines()), model_writer=(model := io.BytesIO()), minloglevel=2, **options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    config = {"model_type": model_type, "vocab_size": 1024, "max_position_embeddings": 64}
    write(folder, config=config, tokenizer_config=settings)
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def load(folder, **flags):
    return load_model(ModelConfig(model=str(folder), **flags))


@pytest.mark.parametrize("options", [LLAMA, INTERNLM2, {}])
def test_ids_and_text_are_those_of_sentencepiece(tmp_path, options):
    oracle = train(tmp_path, options, tokenizer_class="LlamaTokenizer")
    model, text = load(tmp_path)
    assert (model.vocab_size, model.eos_token_ids) == (900, {2})
    generator = random.Random(0)
    parts = [*CORPUS.split()[:300], *[" ", "  ", "       ", "\n", "\t", "世界", "🙂", "é", "2024", "<b>", "\0"] * 20]
    for prompt in [CORPUS, *("".join(generator.choices(parts, k=generator.randrange(12))) for _ in range(500))]:
        assert text.encode(prompt) == [1, *oracle.encode(prompt)], prompt
        assert text.decode(text.encode(prompt)[1:]) == oracle.decode(oracle.encode(prompt))


@pytest.mark.parametrize("legacy", [True, False])
def test_llama_2_with_and_without_a_tokenizer_json(tmp_path, legacy):
    token = {"__type": "AddedToken", "content": "<s>", "lstrip": False, "normalized": False, "rstrip": False}
    train(tmp_path, LLAMA, tokenizer_class="LlamaTokenizer", bos_token=token, legacy=legacy, add_bos_token=True)
    write(tmp_path, added_tokens={"<pad>": 900})
    prompt, text = "<s>[INST] the Work [/INST] License</s><s>any<pad>", load(tmp_path)[1]
    text.backend.save(str(tmp_path / "tokenizer.json"))
    assert text.encode(prompt) == load(tmp_path)[1].encode(prompt)
    assert text.encode(prompt)[-1] == 900


@pytest.mark.parametrize("settings", [{}, {"legacy": False, "bos_token": "<s>", "eos_token": "</s>"}])
def test_a_tokenizer_json_is_followed_whatever_class_is_named(tmp_path, settings):
    """Like Llama 2's, this one puts a space after a special token, which transformers' LlamaTokenizer does not."""
    oracle = train(tmp_path, LLAMA, tokenizer_class="LlamaTokenizer")
    load(tmp_path)[1].backend.save(path := str(tmp_path / "tokenizer.json"))
    edit(tmp_path, "tokenizer_config", chat_template="{{ bos_token }}the Work{{ eos_token }}", **settings)
    model, text = load(tmp_path)
    prompt = text.render(Conversation([Message("user", "Hi")]))
    assert text.encode(prompt, add_special_tokens=False) == [1, *oracle.encode("the Work"), 2]
    for prompt in ("<s>[INST] Hi", " a</s> b <s>"):
        assert text.encode(prompt) == Tokenizer.from_file(path).encode(prompt).ids
    assert model.eos_token_ids == {2}


@pytest.mark.parametrize("trusted", [False, True])
def test_internlm2_needs_none_of_its_code(tmp_path, trusted):
    names = {0: "<unk>", 1: "<s>", 2: "</s>", 4: "<|im_end|>", 5: "<|im_start|>"}
    oracle = train(
        tmp_path,
        INTERNLM2,
        "internlm2",
        tokenizer_class="InternLM2Tokenizer",
        auto_map={"AutoTokenizer": ["own.InternLM2Tokenizer", "own.InternLM2TokenizerFast"]},
        added_tokens_decoder={i: {"content": name, "normalized": False, "special": True} for i, name in names.items()},
        additional_special_tokens=["<|im_start|>", "<|im_end|>"],
        chat_template=CHATML,
        add_bos_token=True,
    )
    (tmp_path / "own.py").write_text(CODE.format(str(tmp_path / "ran")))
    write(tmp_path, generation_config={"eos_token_id": [2, 4]})
    model, text = load(tmp_path, trust_remote_code=trusted)
    token_ids = text.encode(text.render(Conversation([Message("user", "the Work 世界")])), add_special_tokens=False)
    assert token_ids == [1, *oracle.encode("[SPARE_2]user\nthe Work 世界[SPARE_1]")]
    assert text.decode(token_ids) == "<s><|im_start|>user\nthe Work 世界<|im_end|>"
    assert (model.vocab_size, model.eos_token_ids, text.special_ids) == (900, {2, 4}, set(names))
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))


def test_mistrals_own_library_is_passed_over(folder, monkeypatch):
    """transformers is made to believe that mistral-common is installed."""
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    edit(folder, "config", model_type="mistral")
    edit(folder, "tokenizer_config", tokenizer_class="PreTrainedTokenizerFast")
    write(folder, tekken={})
    assert load(folder)[1].encode("Hi") == Tokenizer.from_file(str(folder / "tokenizer.json")).encode("Hi").ids


@pytest.mark.parametrize("kept", [None, "tokenizer_config.json"])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "gpt2"])
def test_a_model_with_no_tokenizer_is_told_which_files_it_needs(folder, model_type, kept):
    edit(folder, "config", model_type=model_type)
    for name in {"tokenizer.json", "tokenizer_config.json"} - {kept}:
        (folder / name).unlink()
    with pytest.raises(ConfigError, match=r"needs tokenizer\.json, tokenizer\.model, or vocab\.json.*--tokenizer"):
        load(folder)


def test_other_code_runs_only_when_trusted(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "own.py").write_text(CODE.format(str(tmp_path / "ran")))
    edit(folder, "config", model_type="internlm2")
    edit(folder, "tokenizer_config", tokenizer_class="Own", auto_map={"AutoTokenizer": [None, "own.Own"]})
    assert load(folder)[0].vocab_size == 257
    (folder / "tokenizer.json").rename(tmp_path / "tokenizer.json")
    with pytest.raises(ConfigError, match="set --trust-remote-code"):
        load(folder)
    (tmp_path / "tokenizer.json").rename(folder / "tokenizer.json")
    assert not (tmp_path / "ran").exists()
    assert load(folder, trust_remote_code=True)[0].vocab_size == 257
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["config", "generation_config", "tokenizer", "tokenizer_config", "tokenizer.model"])
def test_a_bad_file_is_named(folder, name):
    if name == "tokenizer.model":
        (folder / "tokenizer.json").unlink()
        train(folder, LLAMA)
    path = folder / (name if "." in name else f"{name}.json")
    for size in (path.stat().st_size // 2, 0):
        os.truncate(path, size)
        with pytest.raises(ConfigError, match=f"Cannot read {path}|{path} is incomplete"):
            load(folder)
    path.write_text(POINTER)
    with pytest.raises(ConfigError, match=f"{path} is a Git LFS pointer"):
        load(folder)


def test_end_tokens_come_from_both_configs_and_the_tokenizer(folder):
    edit(folder, "config", eos_token_id=[3, 399])
    edit(folder, "generation_config", eos_token_id=None)
    assert load(folder)[0].eos_token_ids == {3, 256}
    # Token 3 is ordinary text, so the generation config overrules it.
    edit(folder, "generation_config", eos_token_id=0)
    assert load(folder)[0].eos_token_ids == {0, 256}
    edit(folder, "config", eos_token_id=256)
    edit(folder, "tokenizer_config", eos_token=None)
    assert load(folder)[0].eos_token_ids == {0, 256}
    edit(folder, "generation_config", eos_token_id="2")
    with pytest.raises(ConfigError, match="eos_token_id is '2'"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "settings", "in_config", "method"),
    [
        ("quantize_config", {"bits": 4, "group_size": 32, "desc_act": True}, None, "gptq"),
        ("quantize_config", {"checkpoint_format": "gptq_v2"}, {"quant_method": "gptq", "bits": 4}, "gptq"),
        ("quant_config", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}, None, "awq"),
    ],
)
def test_quantisation_in_a_file_of_its_own(folder, name, settings, in_config, method):
    write(folder, **{name: settings})
    edit(folder, "config", quantization_config=in_config)
    found = json.loads(load(folder)[0].config_json)["quantization_config"]
    assert found == settings | (in_config or {}) | {"quant_method": method}
