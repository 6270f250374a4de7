"""Chat messages in OpenAI's shape, as both a client and the server take them."""

from collections.abc import Mapping
from typing import Any

from phalanx.errors import InvalidRequestError


def text_of(content: Any, where: str) -> str:
    """A message's content, which may be a list of parts. `where` names the message."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise InvalidRequestError(f"{where}.content must be a string or a list of parts.")
    texts = []
    for index, part in enumerate(content):
        kind = part.get("type", "text") if isinstance(part, Mapping) else "text"
        if kind not in ("text", "refusal"):
            raise InvalidRequestError(f"{where}.content[{index}] is of type {kind!r:.40}; only text is supported.")
        if not isinstance(text := part.get(kind) if isinstance(part, Mapping) else part, str):
            raise InvalidRequestError(f"{where}.content[{index}] has no {kind}.")
        texts.append(text)
    return "\n".join(texts)
