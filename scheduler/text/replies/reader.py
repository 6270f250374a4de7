"""What a format's parser writes to. Whatever is not a call to a known tool stays text."""

import json
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from phalanx.scheduler.text.replies.scanner import Reading, Scanner

Parser = Callable[["Reader"], Reading[None]]


@dataclass(slots=True)
class Part:
    """More of a reply's thought, of its text, or of one call's arguments."""

    kind: Literal["thought", "text", "call"]
    text: str
    index: int = 0
    """A call's place among the reply's calls."""
    id: str = ""
    name: str = ""
    """Only in a call's first part."""


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


_DECODER = json.JSONDecoder(strict=False, parse_constant=_refuse)


def decode_json(text: str) -> Any:
    """Raises ValueError."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("It is nested too deeply.") from None


def encode_json(value: Any) -> str:
    """A model can write half of a surrogate pair as an escape, which has to stay one."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()


class Reader(Scanner):
    """A streamed call counts once its arguments begin, however they end. Any other must be whole and valid."""

    def __init__(
        self, parser: Parser, tools: Mapping[str, Mapping[str, Any]], single: bool = False, streams: bool = False
    ) -> None:
        """`tools` has the schema of each. With `single`, calls after the first are dropped."""
        super().__init__()
        self.tools = tools
        self.calls = 0
        self.is_thinking = False
        """Whether the last that it wrote was thought."""
        self._single, self._streams = single, streams
        self._parts: list[Part] = []
        self._space = {"text": "", "thought": ""}
        """White space that is held back, since that around a thought or before a call is part of neither."""
        self._has_thought = self._is_attempting = False
        self._name, self._arguments = "", list[str]()
        self._parser = parser(self)

    def add(self, new: str, is_last: bool = False) -> None:
        if not self._is_attempting:
            self.text, self.at = self.text[self.at :], 0
        self.text, self.has_ended = self.text + new, is_last
        next(self._parser, None)
        if is_last and not self.calls:
            self._write(Part("text", self._space["text"]))

    def take_parts(self) -> list[Part]:
        parts, self._parts = self._parts, []
        return parts

    # For parsers

    def say(self, text: str) -> None:
        self._write_trimmed("text", text)

    def think(self, text: str) -> None:
        if text := text if self._has_thought else text.lstrip():
            self._has_thought = True
            self._write_trimmed("thought", text)

    def attempt(self, call: Reading[bool]) -> Reading[bool]:
        """Runs the parser of one call. If that is none after all, the text is left as it was."""
        start, self._is_attempting, self._name, self._arguments = self.at, True, "", []
        is_whole = yield from call
        self._is_attempting = False
        if self._name and (self._streams or (is_whole and self._write_whole())):
            return True
        self.at = start
        return False

    def begin(self, name: object) -> bool:
        """Within an attempt. False if there is no such tool."""
        if not isinstance(name, str) or name not in self.tools:
            return False
        self._name = name
        if self._streams:
            self._open_call()
        return True

    def argue(self, text: str) -> None:
        if not self._streams:
            self._arguments.append(text)
        elif self.calls == 1 or not self._single:
            self._write(Part("call", text, self.calls - 1))

    def _write_whole(self) -> bool:
        try:
            arguments = encode_json(decode_json("".join(self._arguments)))
        except (ValueError, RecursionError):
            return False
        self._open_call(arguments)
        return True

    def _open_call(self, arguments: str = "") -> None:
        self._space["text"], self.is_thinking = "", False
        if not (self._single and self.calls):
            self._parts.append(Part("call", arguments, self.calls, f"call_{secrets.token_hex(12)}", self._name))
        self.calls += 1

    def _write_trimmed(self, kind: Literal["thought", "text"], text: str) -> None:
        whole = self._space[kind] + text
        self._write(Part(kind, shown := whole.rstrip()))
        self._space[kind] = whole[len(shown) :]

    def _write(self, part: Part) -> None:
        self.is_thinking = part.kind == "thought" if part.text else self.is_thinking
        if self._parts and ((last := self._parts[-1]).kind, last.index) == (part.kind, part.index):
            last.text += part.text
        elif part.text:
            self._parts.append(part)


def read_text(reader: Reader) -> Reading[None]:
    yield from reader.until(reader.say)
