"""Reads what a plan starts from: the size of a GPU, and a model's config."""

import contextlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from phalanx.errors import ConfigError
from phalanx.formats import hub, rope_config
from phalanx.scheduler.config import Config, ModelConfig
from phalanx.scheduler.images.side_files import find_side
from phalanx.scheduler.loading import find_pooling, read_config, read_drafter, read_own_adapter, with_adapters
from phalanx.scheduler.model import DraftModel, Model

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) ?(?:([mgt])(ib|i|b)?|b?)", re.IGNORECASE)
_USABLE_SHARE = Decimal("0.98")
"""CUDA gets 79.2 GiB of a card that is sold as 80 GB, and 139.8 of one that is sold as 141."""
_LEAST_GPU, _MOST_GPU = 1 << 20, 1 << 50
_LIMITS = {
    r"num_hidden_layers|n_layer|depth": 4096,
    r".*heads?|n_groups": 4096,
    r".*head_(dim|size)|.*state_size|mamba_d_state|.*conv_kernel(_dim)?|mamba_d_conv|conv_L_cache": 8192,
    r"(num|n)_\w*experts": 1 << 16,
    r".*(hidden|intermediate|latent)_size.*|.*lora_rank|n_embd|n_inner": 1 << 20,
    r"vocab_size.*": 1 << 24,
}
"""Far above any real model. A mistyped size would otherwise take minutes, or all of the machine's memory."""


def read_gpu_memory(text: str) -> int:
    """80G and 80GB are a card as it is sold. GiB, MiB and plain bytes are exact."""
    if found := _SIZE.fullmatch(text.strip()):
        number, letter, suffix = found[1], (found[2] or "").lower(), (found[3] or "").lower()
        size = Decimal(number) * 1024 ** (2 + "mgt".index(letter) if letter else 0)
        size *= _USABLE_SHARE if letter == "g" and not suffix.startswith("i") else 1
        if _LEAST_GPU <= size <= _MOST_GPU:
            return int(size)
    raise ConfigError(
        f"--gpu-memory is {text!r:.40}; give one card's size as it is sold, such as 80G, or exactly, such as 81559MiB."
    )


def read_model(settings: ModelConfig) -> Model:
    """All of `load_model` that needs no tokenizer. The model may also be a config file."""
    with _as_folder(settings.model) as name, explaining_wrong_kinds():
        try:
            files = read_config(replace(settings, model=name))
            _refuse_absurd(files.as_written)
            side = find_side(files.as_written, settings, files.source, files.revision)
            # No size depends on which tokens a reranker compares.
            pooling = find_pooling(files, settings, lambda word: 0)
            positions = (pooling and pooling.max_length) or rope_config.max_positions(files.config)
            own_adapter = read_own_adapter(files, settings)
        except ConfigError as error:
            raise ConfigError(str(error).replace(str(Path(name, hub.CONFIG)), _config_file(settings.model))) from None
    model = Model(
        name=settings.model,
        revision=files.revision or "",
        folder="",
        config_json=json.dumps(files.as_written),
        model_type=str(files.config.get("model_type")),
        checkpoint_dtype=str(files.config.get("dtype") or files.config.get("torch_dtype")),
        max_positions=positions,
        vocab_size=files.config["vocab_size"],
        eos_token_ids=frozenset(),
        image_settings=json.dumps(side.settings) if side and settings.image_limit and not pooling else "",
        pooling=pooling,
    )
    # Slots have the same size whichever adapters they hold.
    return with_adapters(model, replace(settings, lora_modules=()), own_adapter)


def read_draft_model(config: Config) -> DraftModel | None:
    with explaining_wrong_kinds():
        if drafter := read_drafter(config):
            _refuse_absurd(json.loads(drafter.config_json))
    return drafter


@contextlib.contextmanager
def explaining_wrong_kinds() -> Iterator[None]:
    """For code that takes a config's values as they come."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ConfigError(f"The model's config.json has a value of the wrong kind: {error}.") from None


def _config_file(model: str) -> str:
    return model if Path(model).is_file() else str(Path(model, hub.CONFIG))


@contextlib.contextmanager
def _as_folder(model: str) -> Iterator[str]:
    """A config.json stands for its folder, whose other files may hold the quantisation. Another file stands alone."""
    path = Path(model)
    if not path.is_file():
        if model.endswith(".json") and not path.exists():
            raise ConfigError(f"There is no file {model}.")
        yield model
    elif path.name == hub.CONFIG:
        yield str(path.absolute().parent)
    else:
        # Reading it here lets an error name this file.
        hub.read_json(path)
        with tempfile.TemporaryDirectory() as folder:
            shutil.copyfile(path, Path(folder, hub.CONFIG))
            yield str(Path(folder).resolve())


def _refuse_absurd(config: Mapping[str, Any]) -> None:
    for name, value in config.items():
        if name in ("text_config", "vision_config") and isinstance(value, Mapping):
            _refuse_absurd(value)
        most = next((most for pattern, most in _LIMITS.items() if re.fullmatch(pattern, name)), None)
        if most and isinstance(value, int | float) and value > most:
            raise ConfigError(f"The model's config.json has {value:,} for {name}, and no model has over {most:,}.")
