"""Finds a model's image side, and proves it before any request does."""

import os
from collections.abc import Mapping
from typing import Any

from phalanx.errors import ConfigError, first_line
from phalanx.formats import hub
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.text.tokenizer import Tokenizer
from phalanx.vision import SIDES
from phalanx.vision.side import ImageSide

_WRONG = "The settings of the model's image processor, or --mm-processor-kwargs, are wrong"


def find_side(config: Mapping[str, Any], flags: ModelConfig, name: str, revision: str | None) -> ImageSide | None:
    if not (side := SIDES.get(str(config.get("model_type")))):
        return None
    older, newer = (
        hub.read_json(path) if (path := hub.fetch(name, revision, file)) else {}
        for file in ("preprocessor_config.json", "processor_config.json")
    )
    overrides = flags.json["mm_processor_kwargs"]
    try:
        return side(config, newer.get("image_processor", older) | overrides)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{_WRONG}: {error}.") from None


def check_side(tokenizer: Tokenizer, flags: ModelConfig) -> None:
    from PIL import Image

    side, folder = tokenizer.image_side, flags.allowed_local_media_path
    assert side
    if folder and not os.path.isdir(folder):
        raise ConfigError(f"--allowed-local-media-path {folder} is not a folder.")
    for token in (side.placeholder, side.patch_token):
        if len(tokenizer.encode(token, add_special_tokens=False)) != 1:
            raise ConfigError(f"The tokenizer lacks {token}, which images need; or set --language-model-only.")
    try:
        side.cut(Image.new("RGB", (64, 64)))
    except Exception as error:
        raise ConfigError(f"{_WRONG}: {first_line(error)}") from None
