"""Reads the folder of an update, and checks that only its weights differ from those of the served model."""

import copy
import hashlib
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from phalanx.errors import ConfigError
from phalanx.formats import hub
from phalanx.formats.sentence_model import MODULES
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.loading import ModelFiles, find_pooling, read_config, read_own_adapter
from phalanx.scheduler.model import Model
from phalanx.scheduler.text.tokenizer import Tokenizer
from phalanx.scheduler.text.tokenizer_files import VOCABULARIES, load_tokenizer

_WITHOUT_EFFECT = {
    *("_name_or_path", "transformers_version", "transformers.js_config", "auto_map", "architectures"),
    *("dtype", "torch_dtype", "use_cache", "gradient_checkpointing", "initializer_range", "task_specific_params"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id", "problem_type"),
    *("output_router_logits", "router_aux_loss_coef", "sentence_transformers", "sbert_ce_default_activation_function"),
}
"""Keys of config.json that trainers change, and that change no tensor's meaning."""
_TOKENIZER_FILES = (*VOCABULARIES, "tokenizer_config.json", "added_tokens.json", "chat_template.jinja")


def load_new_weights(
    path: str, model: Model, tokenizer: Tokenizer, settings: ModelConfig, revision: str | None = None
) -> Model:
    """`model`, with the files of `path`, a folder or a hub name. It blocks. The shards check the tensors."""
    if not (path and path.isprintable()):
        raise ConfigError("model_path must be a folder on the server, or a hub name.")
    settings = replace(settings, model=os.path.expanduser(path), revision=revision, lora_modules=())
    files = read_config(settings)
    text_files = _digest_tokenizer_files(files)
    needs_check = text_files not in ("", model.checked_tokenizer_files) and not settings.tokenizer
    difference = (
        _compare_configs(model, files)
        or _compare_adapters(model, files, settings)
        or _compare_pooling(model, files, tokenizer, settings)
        or (needs_check and _compare_tokenizers(tokenizer, files, settings))
    )
    if difference:
        raise ConfigError(
            f"{path!r} is not the served model with new weights: {difference}. An update changes only the values of "
            "tensors; start a new server for any other change."
        )
    return replace(
        model,
        name=files.name,
        revision=files.revision or "",
        folder=str(files.folder),
        pin_key=b"" if settings.load_format == "dummy" else secrets.token_bytes(16),
        checked_tokenizer_files=text_files or model.checked_tokenizer_files,
    )


def _compare_configs(model: Model, files: ModelFiles) -> str:
    served, new = json.loads(model.config_json), files.as_written
    # RoBERTa counts its positions from the padding token's id.
    counts_from_padding = model.pooling and model.pooling.is_encoder and model.model_type != "bert"
    ignored = _WITHOUT_EFFECT - ({"pad_token_id"} if counts_from_padding else set())
    if not any(_differences(served, new, ignored)):
        return ""
    if served.get("model_type") != new.get("model_type"):
        return f"its model_type is {new.get('model_type')!r:.40}, and the served model's is {model.model_type!r}"
    return next(_differences(_with_defaults(served), _with_defaults(new), ignored), "")


def _differences(
    served: Mapping[str, Any], new: Mapping[str, Any], ignored: set[str], where: str = ""
) -> Iterator[str]:
    for key in sorted((served.keys() | new.keys()) - ignored):
        ours, theirs = served.get(key), new.get(key)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from _differences(ours, theirs, ignored, f"{where}{key}.")
        elif ours != theirs and not key.endswith(("dropout", "dropout_prob", "pdrop")) and "unsloth" not in key:
            yield (
                f"its config.json has {json.dumps(theirs):.80} for {where}{key}, and the served model has "
                f"{json.dumps(ours):.80}"
            )


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Versions of transformers differ in which defaults they write, and in how they spell RoPE's settings."""
    from transformers import AutoConfig

    # Without torch, transformers cannot read a type.
    plain = {key: value for key, value in copy.deepcopy(config).items() if key not in ("dtype", "torch_dtype")}
    try:
        return dict(json.loads(AutoConfig.for_model(**plain).to_json_string(use_diff=False)))
    except Exception:
        # transformers has no class for this model, or rejects a value. The configs are then compared as written.
        return config


def _compare_adapters(model: Model, files: ModelFiles, settings: ModelConfig) -> str:
    if files.adapter and not model.adapter:
        return "it has a PEFT adapter, which /v1/load_lora_adapter would load"
    new = read_own_adapter(files, settings)
    if model.adapter and not (new and new.digest == model.adapter.digest):
        return "it lacks the adapter that came with the served model"
    return ""


def _compare_pooling(model: Model, files: ModelFiles, tokenizer: Tokenizer, settings: ModelConfig) -> str:
    """A trainer may save the transformer alone, and the served model's modules then stay."""
    if not (model.pooling and hub.fetch(files.source, files.revision, MODULES)):
        return ""
    new = find_pooling(files, settings, tokenizer.backend.token_to_id)
    # Later versions of sentence-transformers write empty prompts.
    ours, theirs = (
        asdict(replace(each, prompts={name: text for name, text in each.prompts.items() if text})) if each else {}
        for each in (model.pooling, new)
    )
    changed = [name for name in ours if ours[name] != theirs.get(name)]
    return f"its sentence-transformers files differ in {', '.join(changed)}" if changed else ""


def _digest_tokenizer_files(files: ModelFiles) -> str:
    """Empty if there is no tokenizer."""
    paths = {name: path for name in _TOKENIZER_FILES if (path := hub.fetch(files.source, files.revision, name))}
    if not paths.keys() & VOCABULARIES:
        return ""
    digest = hashlib.sha256()
    for name, path in paths.items():
        try:
            digest.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    return digest.hexdigest()


def _compare_tokenizers(tokenizer: Tokenizer, files: ModelFiles, settings: ModelConfig) -> str:
    """The rules that split text are not compared, because transformers rewrites them when it saves a tokenizer."""
    new = load_tokenizer(files.source, files.revision, settings.trust_remote_code)
    backends = tokenizer.backend, new.backend_tokenizer
    ours, theirs = (backend.get_vocab() for backend in backends)
    if ours != theirs:
        token_id = min(token_id for _, token_id in ours.items() ^ theirs.items())
        served, other = (backend.id_to_token(token_id) for backend in backends)
        return f"token {token_id} is {other!r:.40} in its tokenizer, and {served!r:.40} in the served one"
    is_own_template = not (settings.chat_template or tokenizer.image_side)
    templates = {str(each.chat_template).strip() for each in (new, tokenizer.pretrained)}
    return "its chat template differs" if is_own_template and new.chat_template and len(templates) > 1 else ""
