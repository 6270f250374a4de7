"""Reads the flags about images that are written in JSON."""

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
