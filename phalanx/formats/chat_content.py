"""Chat messages in OpenAI's shape, as both a client and the server take them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from phalanx.errors import InvalidRequestError

_TEXT_KEYS = dict.fromkeys(("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text")
_TEXT_KEYS["refusal"] = "refusal"
_IMAGE_KEYS = {"image_url": "image_url", "input_image": "image_url", "image": "image", "image_pil": "image_pil"}


@dataclass(frozen=True)
class ImagePart:
    source: Any = field(repr=False)
    """In a server, a URL or a file's bytes. A client also takes paths and Pillow's pictures."""
    where: str
    """What an error calls it."""


def parts_of(content: Any, where: str) -> list[str | ImagePart]:
    """A message's content, which may be a list of parts. `where` names the message."""
    if content is None or isinstance(content, str):
        return [content or ""]
    if not isinstance(content, list | tuple):
        raise InvalidRequestError(f"{where}.content must be a string or a list of parts.", f"{where}.content")
    return [_read_part(part, f"{where}.content[{index}]") for index, part in enumerate(content)]


def text_of(parts: Sequence[str | ImagePart], marker: str = "") -> str:
    """Texts that follow each other are lines. The marker stands for each image."""
    joined, follows_text = [], False
    for part in parts:
        joined.append("\n" * follows_text + part if isinstance(part, str) else marker)
        follows_text = isinstance(part, str)
    return "".join(joined)


def _read_part(part: Any, where: str) -> str | ImagePart:
    if not isinstance(part, Mapping):
        part = {"text": part}
    kind = str(part.get("type") or next((key for key in _IMAGE_KEYS if key in part), "text"))
    if key := _TEXT_KEYS.get(kind):
        if not isinstance(text := part.get(key), str):
            raise InvalidRequestError(f"{where} has no {key}.", where)
        return text
    if not (key := _IMAGE_KEYS.get(kind)):
        raise InvalidRequestError(f"{where} is of type {kind!r:.40}; only text and images are supported.", where)
    source = part.get(key, part.get("url"))
    if (source := source.get("url") if isinstance(source, Mapping) else source) is None:
        raise InvalidRequestError(f"{where} has no {key}.", where)
    return ImagePart(source, where)
