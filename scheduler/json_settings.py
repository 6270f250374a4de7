"""Reads the flags that are written in JSON."""

import json
import re
from typing import Any

from phalanx.errors import ConfigError

_USUAL_LIMIT = 64


def read_image_limit(given: str | None) -> int:
    """--limit-mm-per-prompt, in any of the ways that vLLM has taken it. Only images are counted."""
    if given and re.fullmatch(r"\w+=\d+(,\w+=\d+)*", given):
        given = json.dumps({kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", given)})
    limit = read_object("--limit-mm-per-prompt", given).get("image", _USUAL_LIMIT)
    limit = limit.get("count", _USUAL_LIMIT) if isinstance(limit, dict) else limit
    if not isinstance(limit, int) or limit < 0:
        raise ConfigError(f"--limit-mm-per-prompt allows {limit!r:.40} images; it must be a number, 0 or more.")
    return limit


def read_object(flag: str, given: str | None) -> dict[str, Any]:
    try:
        value = json.loads(given or "{}")
    except ValueError as error:
        raise ConfigError(f"{flag} is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{flag} must be a JSON object.")
    return value


def read_list(words: tuple[str, ...]) -> list[str]:
    """Each word is an item, or a JSON list of them as vLLM takes it."""
    if not (text := " ".join(words)).startswith("["):
        return list(words)
    try:
        return list(map(str, json.loads(text)))
    except ValueError as error:
        raise ConfigError(f"{text:.80} is not a JSON list: {error}.") from None


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A model's inner configs are changed key by key. Any other value is replaced."""
    inner = {name for name in changes if name.endswith("_config") and isinstance(base.get(name), dict)}
    return base | {k: merged(base[k], v) if k in inner and isinstance(v, dict) else v for k, v in changes.items()}
