"""Loads a tokenizer from the files that were published with it."""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from phalanx.errors import ConfigError, first_line
from phalanx.formats import hub
from phalanx.scheduler.text import sentencepiece, tiktoken_model
from phalanx.scheduler.text.templates import deepseek_v32

_COMPLETE_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
"""A tiktoken.model does not say how to cut text, and transformers would guess."""
VOCABULARIES = (*_COMPLETE_VOCABULARIES, "tiktoken.model")
_USUAL_TOKENS = {
    "bos_token": ("<s>", "<|endoftext|>"),
    "eos_token": ("</s>", "<|endoftext|>"),
    "unk_token": ("<unk>", "<|endoftext|>"),
}
"""Llama's and GPT-2's, whose files may leave them to the tokenizer's class."""
_SETTINGS = "tokenizer_config.json"
_EXTRAS = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja")


def load_tokenizer(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    """One of transformers', with a back end from tokenizers."""
    pretrained = _load(name, revision, trust_remote_code)
    if not pretrained.chat_template and _is_deepseek_v32(pretrained.backend_tokenizer, name, revision):
        pretrained.chat_template = deepseek_v32.CHAT_TEMPLATE
    return pretrained


def _is_deepseek_v32(tokenizer: Tokenizer, name: str, revision: str | None) -> bool:
    """V4 has the same tokens and no template either, but another format. A tokenizer may come without a config."""
    if tokenizer.token_to_id(deepseek_v32.ASSISTANT) is None:
        return False
    model_type = None
    with contextlib.suppress(ConfigError):
        model_type = hub.read_json(path).get("model_type") if (path := hub.fetch(name, revision, hub.CONFIG)) else None
    has_dsml = tokenizer.token_to_id(deepseek_v32.DSML) is not None
    return model_type == "deepseek_v32" or (has_dsml and not str(model_type).startswith("deepseek_v4"))


def _load(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    # transformers would take a Git LFS pointer for a template, or for a list of merges.
    for file in (*_EXTRAS, "vocab.json", "merges.txt") if os.path.isdir(name) else ():
        hub.fetch(name, revision, file)
    settings = hub.read_json(path) if (path := hub.fetch(name, revision, _SETTINGS)) else {}
    kind = str(settings.get("tokenizer_class") or "LlamaTokenizer").removesuffix("Fast")
    # InternLM2's own code does not run under transformers 5, and all that it does is known.
    is_known = kind == "InternLM2Tokenizer"
    # Molmo's names only a processor, and AutoTokenizer would then run the code of the model's config.
    has_code = bool(code := settings.get("auto_map")) and (not isinstance(code, dict) or "AutoTokenizer" in code)
    is_plain = kind == "LlamaTokenizer" and not has_code
    try:
        # Kimi's own code would give a tokenizer in Python, so --trust-remote-code makes no difference.
        if tiktoken_model.is_kimi(settings) and (ranks := hub.fetch(name, revision, "tiktoken.model")):
            return _from_converted(tiktoken_model.convert(ranks, settings), name, revision, settings)
        serialized = None if is_known else hub.fetch(name, revision, "tokenizer.json")
        if (is_known or (is_plain and not serialized)) and (pieces := hub.fetch(name, revision, "tokenizer.model")):
            return _from_converted(sentencepiece.convert(pieces, settings), name, revision, settings)
        if is_known:
            raise ConfigError(f"The model {name!r} has no tokenizer.model.")
        if tiktoken_model.is_kimi(settings) and not serialized:
            raise ConfigError(f"The model {name!r} has no tiktoken.model.")
        if serialized and (tiktoken_model.is_kimi(settings) or not (has_code and trust_remote_code)):
            return _as_serialized(name, revision, settings)
        if has_code and not trust_remote_code:
            raise _needs_trust(name)
        if not (has_code or any(hub.fetch(name, revision, file) for file in _COMPLETE_VOCABULARIES)):
            raise ConfigError(
                f"The model {name!r} has no tokenizer; it needs tokenizer.json, tokenizer.model, or vocab.json with "
                "merges.txt. Add them, or name the model that it was made from with --tokenizer."
            )
        # With mistral-common installed, transformers would prefer that to a back end from tokenizers.
        options = {"trust_remote_code": trust_remote_code, "mistral_format": False}
        pretrained = AutoTokenizer.from_pretrained(name, revision=revision, **options)
    except ConfigError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error) and not trust_remote_code:
            raise _needs_trust(name) from None
        # transformers does not say which file it could not parse.
        for file in ("tokenizer.json", "vocab.json", *_EXTRAS):
            if file.endswith(".json") and (path := hub.fetch(name, revision, file)):
                hub.read_json(path)
        raise ConfigError(f"Cannot load the tokenizer of {name!r}: {first_line(error)}") from None
    if not hasattr(pretrained, "backend_tokenizer"):
        raise ConfigError(f"The tokenizer of {name!r} is written in Python; Phalanx needs a tokenizer.json.")
    return pretrained


def _needs_trust(name: str) -> ConfigError:
    return ConfigError(f"The tokenizer of {name!r} needs its own code; read that, and then set --trust-remote-code.")


def _as_serialized(name: str, revision: str | None, settings: dict[str, Any]) -> Any:
    """The class that AutoTokenizer picks would keep only the file's vocabulary, and split text by rules of its own."""
    from transformers import PreTrainedTokenizerFast

    pretrained = PreTrainedTokenizerFast.from_pretrained(name, revision=revision or "main")
    special = {token.content for token in pretrained.added_tokens_decoder.values() if token.special}
    for role, usual in _USUAL_TOKENS.items():
        if role not in settings and role not in pretrained.special_tokens_map:
            setattr(pretrained, role, next((token for token in usual if token in special), None))
    return pretrained


def _from_converted(tokenizer: Tokenizer, name: str, revision: str | None, settings: dict[str, Any]) -> Any:
    from transformers import PreTrainedTokenizerFast

    usual = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    usual = {key: token for key, token in usual.items() if tokenizer.token_to_id(token) is not None}
    spent = ("auto_map", "tokenizer_class", "add_bos_token", "add_eos_token", "add_prefix_space")
    # From a folder, so that transformers reads the other files as it does for any model.
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(str(Path(folder, "tokenizer.json")))
        Path(folder, _SETTINGS).write_text(json.dumps(usual | {k: v for k, v in settings.items() if k not in spent}))
        for path in filter(None, (hub.fetch(name, revision, file) for file in _EXTRAS)):
            shutil.copyfile(path, Path(folder, path.name))
        pretrained = PreTrainedTokenizerFast.from_pretrained(folder)
    # A normalised token would get the leading space too, and then match only after one.
    for token in pretrained.backend_tokenizer.get_added_tokens_decoder().values():
        if token.normalized:
            pretrained.backend_tokenizer.add_tokens([AddedToken(**token.__getstate__() | {"normalized": False})])
    return pretrained
