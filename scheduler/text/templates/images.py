"""Images in a conversation. Until a template is called, each is a marker in its message's text."""

import contextlib
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from phalanx.scheduler.text.templates.rewrites import Turn

MARKER = f"\ufffc{secrets.token_hex(8)}\ufffc"
_PROBE = "73915"

Adapter = Callable[[Sequence[Turn]], list[Turn]]


def find_adapter(pretrained: Any, template: str, placeholder: str, markup: str) -> Adapter:
    """Tries the template: it may take content as a string, as a list of parts, or as either."""

    def shows(content: Any, *wanted: str) -> bool:
        with contextlib.suppress(Exception):
            turns = [{"role": "user", "content": content}]
            prompt = pretrained.apply_chat_template(turns, chat_template=template, tokenize=False)
            return all(text in prompt for text in wanted)
        return False

    takes_parts, takes_text = shows(_as_parts(MARKER + _PROBE), placeholder, _PROBE), shows(_PROBE, _PROBE)

    def adapt(text: str) -> Any:
        if takes_parts and (MARKER in text or not takes_text):
            return _as_parts(text)
        return "\n".join(filter(None, text.replace(MARKER, MARKER + markup + MARKER).split(MARKER)))

    return lambda turns: [{**turn, "content": adapt(turn["content"])} for turn in turns]


def _as_parts(text: str) -> list[dict[str, str]]:
    parts = [part for run in text.split(MARKER) for part in ({"type": "image"}, {"type": "text", "text": run})][1:]
    return [part for part in parts if part.get("text") != ""] or parts
