"""Hides from a template whatever in a user's or a tool's text could become part of a control token.

Looking for whole tokens would not be enough. A template can complete one, as Qwen3-Coder's does when it writes a
schema's key between < and >, or join two halves by cutting something out. So every character that can begin or end a
control token is replaced by a code, and so is any text that is a control token but for those ends. The control tokens
that the template then writes are all its own.
"""

import functools
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from typing import Any

from phalanx.scheduler.text.templates.rewrites import Arguments, Turn, calls_of, function_of, with_function

# A code is this rare ideograph and one more. Unlike private characters, ideographs pass through `repr` unchanged.
_ESCAPE, _FIRST_CODE = "\U0002a6d5", 0x28000
_CALLERS_ROLES = ("system", "developer", "assistant")
_KNOWN_ROLES = {*_CALLERS_ROLES, "user", "tool", "function", "ipython", "observation"}
_KEYWORDS = {
    "type",
    "function",
    "name",
    "description",
    "parameters",
    "properties",
    "required",
    "items",
    "title",
    "text",
}
"""Keys that templates look up in a tool or a document."""
_ENDS = re.compile(r"\A[\W_]+|[\W_]+\Z")
_ESCAPES_JSON = re.compile(r"ensure_ascii\s*=\s*[Tt]rue")


class Masking:
    def __init__(self, controls: Collection[str], has_lookalikes: bool, placeholder: str | None) -> None:
        """`has_lookalikes` says that the tokenizer normalises text before it looks for some of the tokens."""
        self._controls, self._placeholder = {control.strip() for control in controls}, placeholder
        self._cores = set(map(_core, self._controls))
        self._longest = max(map(len, self._controls), default=0)
        ends = {end for control in self._controls for end in (control[0], control[-1]) if _can_mask(end)}
        ends |= {control for control in self._controls if len(control) == 1}
        self._words = sorted(control for control in self._controls if not {control[0], control[-1]} <= ends)
        """Tokens that begin or end with a letter or a quote. Masking each of those would hide too much."""
        if has_lookalikes:
            ends |= {char for char, parts in _decompositions().items() if not ends.isdisjoint(parts)}
        # The escape must be masked first, and unmasked last. The code for no character breaks a word apart.
        self._codes = {char: _ESCAPE + chr(_FIRST_CODE + n) for n, char in enumerate([_ESCAPE, *sorted(ends), ""])}
        self._break = self._codes.pop("")
        self._spelling = re.compile(_any_of(self._controls))

    def mask(self, arguments: Mapping[str, Any], template: str, has_images: bool) -> tuple[dict[str, Any], bool]:
        """The arguments of apply_chat_template, masked, and whether they had a whole control token to hide."""
        spelled: list[str] = []

        def untrusted(text: str) -> str:
            if not spelled and self._spelling.search(text):
                spelled.append(text)
            return self._mask_text(text)

        def trusted(text: str) -> str:
            text = text.replace(_ESCAPE, self._codes[_ESCAPE])
            # A model can quote the placeholder, and there would then be more of them than images.
            return self._broken(text, self._placeholder) if has_images and self._placeholder else text

        def mask_call(call: Mapping[str, Any]) -> Mapping[str, Any]:
            """The arguments are the model's. A name and an id also appear beside the tool's result."""
            masked = with_function(_map_texts(call, trusted), name=_map_texts(function_of(call).get("name"), untrusted))
            return {**masked, "id": _map_texts(call["id"], untrusted)} if "id" in call else masked

        def mask_turn(turn: Turn) -> Turn:
            role, is_callers = turn["role"], turn["role"] in _CALLERS_ROLES
            masked = {
                key: _map_texts(value, trusted if is_callers and key not in ("name", "tool_call_id") else untrusted)
                for key, value in turn.items()
                if key != "role" and (key != "tool_calls" or not (is_callers and value))
            }
            if is_callers and calls_of(turn):
                masked["tool_calls"] = list(map(mask_call, calls_of(turn)))
            # Many templates write any role between the halves of a token, as in <|user|>.
            is_known = role in _KNOWN_ROLES or f"'{role}'" in template or f'"{role}"' in template
            masked["role"] = role if is_known and not self._spelling.search(role) else untrusted(role) + self._break
            return {key: masked[key] for key in turn}

        masked = {
            name: list(map(mask_turn, value))
            if name == "conversation"
            else _map_texts(value, untrusted if name == "documents" or name.endswith("tools") else trusted)
            for name, value in arguments.items()
        }
        return masked, bool(spelled)

    def unmask(self, text: str, template: str = "") -> str:
        is_escaped = bool(_ESCAPES_JSON.search(template))
        for char, code in (("", self._break), *reversed(self._codes.items())):
            text = text.replace(code, char)
            if is_escaped:
                text = text.replace(json.dumps(code)[1:-1], json.dumps(char)[1:-1])
        return text

    def _mask_text(self, text: str) -> str:
        is_core = len(text.strip()) <= self._longest and text not in _KEYWORDS and _core(text) in self._cores
        for char, code in self._codes.items():
            text = text.replace(char, code)
        for word in self._words:
            text = self._broken(text, "".join(self._codes.get(char, char) for char in word))
        return re.sub(r"(?<=[A-Za-z0-9])|\Z", self._break, text, count=1) if is_core and text.strip() else text

    def _broken(self, text: str, word: str) -> str:
        """A word that has a code in it is broken already."""
        return text if _ESCAPE in word else text.replace(word, word[0] + self._break + word[1:])


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of JSON-like data with each string changed, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(_map_texts(item, change) for item in value)
    if not isinstance(value, Mapping):
        return value
    changed = {_map_texts(key, change): _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, Arguments):
        changed = Arguments(changed)
        changed.text = change(value.text)
    return changed


def _can_mask(char: str) -> bool:
    """Not a character that JSON escapes, since its code would come through `tojson` bare."""
    return not char.isalnum() and char >= " " and char not in "\"'\\_"


def _core(text: str) -> str:
    return _ENDS.sub("", text).casefold()


def _any_of(texts: Collection[str]) -> str:
    """A pattern that branches on shared beginnings, since a tokenizer can have thousands of control tokens."""
    if "" in texts:
        return ""
    rests: dict[str, list[str]] = {}
    for text in sorted(texts):
        rests.setdefault(text[0], []).append(text[1:])
    branches = [
        re.escape(first + own[0]) if len(own) == 1 else re.escape(first) + _any_of(own) for first, own in rests.items()
    ]
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"


@functools.cache
def _decompositions() -> dict[str, str]:
    """Such as the full-width less-than sign, which a normaliser turns into the usual one."""
    chars = (char for char in map(chr, range(0x80, 0x10000)) if unicodedata.decomposition(char))
    return {char: unicodedata.normalize("NFKD", char) for char in chars}
