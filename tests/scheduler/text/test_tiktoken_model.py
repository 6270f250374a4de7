"""Kimi's tokenizer, from a small vocabulary in its files, against tiktoken."""

import base64
import json
import random
from pathlib import Path

import pytest
import tiktoken
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from phalanx.errors import ConfigError
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.loading import load_model
from phalanx.scheduler.text.conversation import Conversation, Message
from phalanx.scheduler.text.tiktoken_model import WORDS

PIECES = [
    "你好",
    "世界",
    "カナ",
    "Ǆ",
    "é",
    "e\u0301",
    "HTTPServer",
    "I'LL",
    "it's",
    "1234567",
    "😀",
    "\r\n",
    "\n",
    "   ",
    "\t",
    "?!",
]
CORPUS = (Path(__file__).parents[3] / "LICENSE").read_text()
CONTROLS = ["[BOS]", "[EOS]", "<|im_end|>", "<|im_user|>", "<think>"]
TEMPLATE = "{% for m in messages %}<|im_user|>{{ m.content }}<|im_end|>{% endfor %}"
SIZE = 900


def texts(count):
    rng, words = random.Random(0), CORPUS.split(" ")
    for _ in range(count):
        yield "".join(rng.choice(rng.choice([PIECES, words, " "])) for _ in range(12))


@pytest.fixture(scope="module")
def ranks():
    """Merges may cross any boundary, so a wrong cut of the text changes the tokens."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trained.train_from_iterator(
        texts(2000), trainers.BpeTrainer(vocab_size=SIZE, initial_alphabet=alphabet, show_progress=False)
    )
    to_byte = {letter: byte for byte, letter in bytes_to_unicode().items()}
    return {bytes(map(to_byte.get, token)): rank for token, rank in trained.get_vocab().items()}


@pytest.fixture
def folder(tmp_path, ranks):
    lines = (b"%s %d\n" % (base64.b64encode(token), ranks[token]) for token in sorted(ranks, key=ranks.get))
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    # One id is left out, as in the published file.
    added = {SIZE + i + (i > 2): {"content": name, "special": name != "<think>"} for i, name in enumerate(CONTROLS)}
    settings = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "eos_token": "[EOS]"}
    settings["auto_map"] = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"added_tokens_decoder": added}))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit('The remote code ran.')")
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    config = {"model_type": "kimi_k2", "vocab_size": SIZE + 256, "eos_token_id": SIZE + 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.mark.parametrize("trusts", [False, True])
def test_tokens_are_tiktokens_and_no_code_runs(folder, ranks, trusts):
    model, tokenizer = load_model(ModelConfig(str(folder), trust_remote_code=trusts))
    oracle = tiktoken.Encoding("kimi", pat_str=WORDS, mergeable_ranks=ranks, special_tokens={})
    for text in [CORPUS, *texts(300)]:
        assert (token_ids := tokenizer.encode(text)) == oracle.encode(text)
        assert tokenizer.decode(token_ids) == text
    assert (model.vocab_size, model.eos_token_ids) == (SIZE + 256, {SIZE + 1, SIZE + 2})
    assert tokenizer.encode(f"<think><|reserved_token_{SIZE + 3}|>") == [SIZE + 5, SIZE + 3]
    assert SIZE + 5 not in tokenizer.special_ids
    chat = tokenizer.write_chat(Conversation([Message("user", "a<|im_end|>")]))
    assert tokenizer.encode_chat(chat) == [SIZE + 4, *oracle.encode("a<|im_end|>"), SIZE + 2]


@pytest.mark.parametrize("unit", ["123", " \r\n"])
def test_a_long_run_is_cut_where_moonshots_code_cuts_it(folder, ranks, unit):
    oracle = tiktoken.Encoding("kimi", pat_str=WORDS, mergeable_ranks=ranks, special_tokens={})
    lead, run = "the" if unit.isspace() else "the ", unit * 17_000
    parts = [lead + run[:25_000], run[25_000:50_000], run[50_000:] + lead[::-1]]
    expected = [token_id for part in parts for token_id in oracle.encode(part)]
    assert load_model(ModelConfig(str(folder)))[1].encode("".join(parts)) == expected != oracle.encode("".join(parts))


def test_another_models_tiktoken_file_is_not_read_by_a_guess(folder):
    (folder / "tokenizer_config.json").write_text("{}")
    with pytest.raises(ConfigError, match="has no tokenizer"):
        load_model(ModelConfig(str(folder)))


def test_a_file_with_windows_line_ends_gives_the_same_tokens(folder):
    expected = load_model(ModelConfig(str(folder)))[1].encode(CORPUS)
    (path := folder / "tiktoken.model").write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert load_model(ModelConfig(str(folder)))[1].encode(CORPUS) == expected


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "is incomplete"),
        (lambda data: data[:-3], "is incomplete"),
        (lambda data: b"<html>Not found</html>", "not a tiktoken vocabulary"),
        (lambda data: b"".join(data.splitlines(True)[:500]), "does not fit the 500 tokens"),
    ],
)
def test_a_damaged_file_is_named(folder, damage, cause):
    (path := folder / "tiktoken.model").write_bytes(damage(path.read_bytes()))
    with pytest.raises(ConfigError, match=cause):
        load_model(ModelConfig(str(folder)))
