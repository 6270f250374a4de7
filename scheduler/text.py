"""Loads a model's config and tokenizer, and turns prompts and conversations into tokens."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from phalanx import hub
from phalanx.errors import ConfigError, InvalidRequestError, first_line
from phalanx.scheduler.model import Model

_ROLES = ("system", "developer", "user", "assistant", "tool")


class Text:
    """Safe to use from several threads."""

    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        self.tokenizer: Tokenizer = pretrained.backend_tokenizer
        # A saved tokenizer may be set to cut or pad its input, in silence.
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        added = self.tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.has_chat_template = bool(pretrained.chat_template)

    def encode(self, prompt: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike encode, this releases the GIL.
        token_ids: list[int] = self.tokenizer.encode_batch_fast([prompt], add_special_tokens=add_special_tokens)[0].ids
        return token_ids

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        if not self.has_chat_template:
            raise InvalidRequestError("This model has no chat template; send a prompt in place of messages.")
        for index, message in enumerate(messages):
            if (role := message["role"]) not in _ROLES:
                raise InvalidRequestError(f"messages[{index}] has the role {role[:40]!r}; use {', '.join(_ROLES)}.")
        try:
            prompt = self._pretrained.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True)
        except Exception as error:
            raise InvalidRequestError(f"The model's chat template refuses the messages: {first_line(error)}") from None
        return self.encode(prompt, add_special_tokens=False)


def load_model(name: str, revision: str | None) -> tuple[Model, Text]:
    """Fetches everything but the weights. It blocks, for seconds."""
    if (config_path := hub.fetch(name, revision, hub.CONFIG)) is None:
        raise ConfigError(f"The model {name!r} has no config.json.")
    # A hub snapshot is named for its commit, which pins every shard to the same files.
    name, revision = (str(config_path.parent), None) if os.path.isdir(name) else (name, config_path.parent.name)
    config = _read_json(config_path)
    if not isinstance(config.get("vocab_size"), int):
        raise ConfigError(
            f"{config_path} has no vocab_size; it is not the config of a language model that Phalanx runs."
        )
    generation_path = hub.fetch(name, revision, "generation_config.json")
    generation = _read_json(generation_path) if generation_path else {}

    from transformers import AutoTokenizer

    try:
        pretrained: Any = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        text = Text(pretrained)
    except Exception as error:
        raise ConfigError(f"Cannot load the tokenizer of {name!r}: {first_line(error)}") from None
    vocabulary = text.tokenizer.get_vocab()
    # Given no files, transformers makes a tokenizer of the special tokens alone.
    if len(vocabulary) <= len(text.special_ids):
        raise ConfigError(f"The model {name!r} has no tokenizer; it needs tokenizer.json.")

    eos_token_ids: set[int] = set()
    for found in (config.get("eos_token_id"), generation.get("eos_token_id"), pretrained.eos_token_id):
        eos_token_ids.update([found] if isinstance(found, int) else found or [])
    model = Model(
        name=name,
        revision=revision or "",
        folder=str(config_path.parent),
        config_json=json.dumps(config),
        model_type=str(config.get("model_type")),
        checkpoint_dtype=str(config.get("dtype") or config.get("torch_dtype")),
        max_positions=config.get("max_position_embeddings", 2048),
        vocab_size=min(config["vocab_size"], max(vocabulary.values()) + 1),
        eos_token_ids=frozenset(eos_token_ids),
    )
    return model, text


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}: {error}.") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object.")
    return content
