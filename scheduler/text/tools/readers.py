"""Finds tool calls in text as it streams. Whatever is not a whole call to a known tool stays text."""

import json
import secrets
from collections.abc import Collection
from typing import Any, NamedTuple, NoReturn

from phalanx.scheduler.text.conversation import ToolCall


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


_DECODER = json.JSONDecoder(strict=False, parse_constant=_refuse)


class Layout(NamedTuple):
    """How a grammar makes a model write calls in a format."""

    lead: str = ""
    """A tag that may come before the first call."""
    tags: tuple[str, ...] = ()
    """The two around each call, on lines of their own."""
    arguments_key: str = "arguments"
    separator: str = "; "


class CallReader:
    LAYOUT = Layout()
    SIGN = ""
    """What a chat template of this format has in it."""
    MARKERS: tuple[str, ...] = ()
    """Tokens that the reader must see, even if they are special."""

    def __init__(self, names: Collection[str], single: bool) -> None:
        self.calls: list[ToolCall] = []
        self._names = names
        self._single = single
        self._held = ""

    def add(self, new: str) -> str:
        """Returns the text that is now known to be no call. Calls are appended to `calls`."""
        raise NotImplementedError

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held if held.strip() or not self.calls else ""

    def _take_call(self, text: str) -> int:
        """Reads a call at the start of the text. Returns its length, or 0."""
        try:
            call, length = _DECODER.raw_decode(text)
            name, arguments = call["name"], _arguments(call)
            if name not in self._names or not isinstance(arguments, dict):
                return 0
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (ValueError, TypeError, KeyError, RecursionError):
            return 0
        if not (self._single and self.calls):
            written = written.encode(errors="backslashreplace").decode()
            self.calls.append(ToolCall(f"call_{secrets.token_hex(12)}", name, written))
        return length


def _arguments(call: dict[str, Any]) -> Any:
    arguments = call.get("arguments", call.get("parameters", {}))
    return _DECODER.decode(arguments) if isinstance(arguments, str) else arguments


class JsonReader(CallReader):
    """A reply that is nothing but calls: {"name": ..., "arguments": ...}, with semicolons between them."""

    _is_text = False

    def add(self, new: str) -> str:
        self._held += new
        while not self._is_text:
            rest = self._without_lead()
            if not rest or any(marker.startswith(rest) for marker in self.MARKERS):
                return ""
            if not rest.startswith("{"):
                self._is_text = True
            elif "}" in new and (length := self._take_call(rest)):
                self._held = rest[length:]
            else:
                return ""
        held, self._held = self._held, ""
        return held

    def finish(self) -> str:
        return "" if self.calls and not self._without_lead() else super().finish()

    def _without_lead(self) -> str:
        rest = self._held.lstrip("; \n" if self.calls else None)
        for marker in self.MARKERS:
            rest = rest.removeprefix(marker).lstrip()
        return rest


class Llama3Reader(JsonReader):
    """Calls as JSON objects, perhaps after a tag."""

    SIGN = "ipython"
    MARKERS = ("<|python_tag|>",)
    LAYOUT = Layout(lead=MARKERS[0], arguments_key="parameters")


class HermesReader(CallReader):
    """Text, with each call between <tool_call> and </tool_call>. Qwen writes these too."""

    SIGN = "<tool_call>"
    MARKERS = _OPEN, _CLOSE = "<tool_call>", "</tool_call>"
    LAYOUT = Layout(tags=MARKERS, separator="\n")

    def add(self, new: str) -> str:
        self._held += new
        given = ""
        while True:
            before, opened, inside = self._held.partition(self._OPEN)
            if not opened:
                before = before[: len(before) - _overlap(before, self._OPEN)]
            # White space before a call is part of it.
            text = before.rstrip()
            given, self._held = given + text, self._held[len(text) :]
            if not (opened and ">" in new and self._CLOSE in inside and (rest := self._after_call(inside)) is not None):
                return given
            self._held = rest

    def finish(self) -> str:
        given = ""
        while self._held.lstrip().startswith(self._OPEN):
            before, opened, inside = self._held.partition(self._OPEN)
            # Models also end their turn in place of closing the last call.
            if (rest := self._after_call(inside + self._CLOSE * (self._CLOSE not in inside))) is None:
                given, rest = given + before + opened, inside
            self._held = ""
            given += self.add(rest)
        return given + super().finish()

    def _after_call(self, inside: str) -> str | None:
        """Only the JSON says where a call ends: a string in it can hold the closing tag."""
        inside, known = inside.lstrip(), len(self.calls)
        if (length := self._take_call(inside)) and (rest := inside[length:].lstrip()).startswith(self._CLOSE):
            return rest.removeprefix(self._CLOSE)
        del self.calls[known:]
        return None


def _overlap(text: str, tag: str) -> int:
    """How much of the tag the text ends with."""
    return next((length for length in range(len(tag) - 1, 0, -1) if text.endswith(tag[:length])), 0)
