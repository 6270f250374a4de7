"""A model with the vocabulary and context that the largest requests need, and next to no arithmetic."""

import itertools
import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 50_000
_END = "<end>"


def write_model(folder: Path) -> Path:
    """It has no weights, and is served with `--load-format dummy`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = list(itertools.islice(itertools.product(alphabet, alphabet), VOCAB_SIZE - len(alphabet) - 1))
    tokens = [*alphabet, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    config = {
        "model_type": "mistral",
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": 1 << 17,
        # So that a long prompt costs only in proportion to its length.
        "sliding_window": 64,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
    }
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
