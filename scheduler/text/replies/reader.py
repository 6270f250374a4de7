"""What a format's parser writes to. Whatever is not a call to a known tool stays text."""

import json
import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from phalanx.scheduler.text.replies.scanner import Reading, Scanner, Sink
from phalanx.scheduler.text.replies.stops import StopStrings
from phalanx.scheduler.text.replies.tags import ParameterTags

Parser = Callable[["ReplyReader"], Reading[None]]
Syntax = Literal["name", "field", "object", "xml", "python", "gemma"] | ParameterTags
CallIds = Callable[[str, int], str]
"""Makes a call's id from its tool's name and its place among the reply's calls."""

_MAX_REREAD = 1 << 16
"""Characters of failed calls in which a reply is searched for other calls."""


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


@dataclass(slots=True)
class Expected:
    """A stretch of a call that a grammar must hold, because a tool is strict."""

    tool: str
    """Empty for the syntax "name"."""
    syntax: Syntax
    """What comes next. In a call that is a JSON object: "name" is its first key, and "field" is the member with the
    arguments, after the tool's name. In other calls: the arguments alone, as an "object" of JSON, as "xml" or
    in other tags. "python" and "gemma" are either the arguments in their brackets, or more of a longer name."""
    head: str
    """What had come of it already, in the token that began it."""
    is_open: bool = True
    is_whole: bool = False
    """Whether it ended with a call's complete arguments."""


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


class ReplyReader(Scanner):
    """A streamed call counts once its arguments begin, however they end. Any other must be whole and valid."""

    def __init__(
        self,
        parser: Parser,
        tools: Mapping[str, Mapping[str, Any]],
        single: bool = False,
        streams: bool = False,
        strict: Collection[str] = (),
        call_ids: CallIds | None = None,
    ) -> None:
        """`tools` has the schema of each. With `single`, calls after the first are dropped."""
        super().__init__()
        self.tools, self.strict = tools, strict
        self.stops = StopStrings()
        """Looked for only in the answer, which they end. Its caller may replace them before the first text."""
        self.is_in_thought, self.is_in_answer = False, True
        """Where the parser stands. Between the two, as in a message's header, it is in neither."""
        self.is_tagged = False
        """Whether the call being read came after a tag. Without one, it may yet turn out to be an answer in JSON."""
        self.pairs_tags = True
        """For a format with tags: false once a value has had an opening tag that nothing closed."""
        self.may_name_tool = False
        """For a format with no mark after a name: whether any text might now complete the name of a tool."""
        self.calls = 0
        self.is_thinking = False
        """Whether the last that it wrote was thought."""
        self._single, self._streams = single, streams
        self._call_ids = call_ids or (lambda name, index: f"call_{secrets.token_hex(12)}")
        self._parts: list[tuple[Part, list[str]]] = []
        """Each with the pieces of its text."""
        self._space: dict[str, list[str]] = {"text": [], "thought": []}
        """White space that is held back, since that around a thought or before a call is part of neither."""
        self._has_thought = self._is_attempting = False
        self._name, self._id, self._arguments = "", "", list[str]()
        self._failed_at = self._reread = 0
        """How far in the text a failed attempt has come, and how many characters all of them have given back."""
        self._expected: Expected | None = None
        self._untaken: list[Expected] = []
        self._parser = parser(self)
        # So that a parser of thought has left the answer before any text comes.
        next(self._parser, None)

    def add(self, new: str, is_last: bool = False) -> None:
        if not self._is_attempting:
            self.text, self.at, self._failed_at = self.text[self.at :], 0, self._failed_at - self.at
        # An attempt keeps all of its text. CPython extends a string without a copy only if a local is its one holder.
        text, self.text = self.text, ""
        text += self.stops.add(new, is_last) if self.is_in_answer else new
        self.text = text
        self.has_ended = is_last or self.stops.found is not None
        next(self._parser, None)
        if self.has_ended and not self.calls:
            self._write(Part("text", "".join(self._space["text"])))

    def take_parts(self) -> list[Part]:
        parts, self._parts = self._parts, []
        for part, pieces in parts:
            part.text = "".join(pieces)
        return [part for part, _ in parts]

    def take_expected(self) -> list[Expected]:
        """Those that have begun since the last time."""
        expected, self._untaken = self._untaken, []
        return expected

    # For parsers

    def leave_answer(self) -> None:
        self.text, self.stops.held, self.is_in_answer = self.text + self.stops.held, "", False

    def enter_answer(self, passed: str = "") -> None:
        """`passed` is text of the answer that the parser had to pass before it could tell. It is read again."""
        if not self.is_in_answer:
            self.text, self.at = self.stops.add(passed + self.text[self.at :], self.has_ended), 0
            self.is_in_answer, self.has_ended = True, self.has_ended or self.stops.found is not None

    def read_thought(self, *ends: str, is_begun: bool = False, sink: Sink | None = None) -> Reading[str]:
        """Like `until`. White space at its start is kept only if the prompt has begun the thought."""
        self.is_in_thought, self._has_thought = True, self._has_thought or is_begun
        end = yield from self.until(sink or self.think, *ends)
        self.is_in_thought = False
        return end

    def say(self, text: str) -> None:
        self._write_trimmed("text", text)

    def think(self, text: str) -> None:
        if text := text if self._has_thought else text.lstrip():
            self._has_thought = True
            self._write_trimmed("thought", text)

    def take_tag(self, *tags: str) -> Reading[None]:
        """For a format whose calls need no tag. If one of the tags comes next, passes it and sets `is_tagged`."""
        if (yield from self.take(*tags)):
            self.is_tagged = True

    def attempt(self, call: Reading[bool]) -> Reading[bool]:
        """Runs the parser of one call. If that is none after all, the text is left as it was."""
        start, self._is_attempting, self._name, self._arguments = self.at, True, "", []
        is_whole = yield from call
        self._is_attempting = False
        self.end_expected()
        if self._name and (self._streams or (is_whole and self._write_whole())):
            return True
        self._failed_at, self._reread = max(self._failed_at, self.at), self._reread + self.at - start
        self.at = start
        return False

    def say_failed(self, least: int) -> None:
        """After attempts, passes that many characters as text, or in time all that a failed attempt has read.

        Without that limit, a reply of calls that never end would be read to its end once for each call.
        """
        end = max(self.at + least, self._failed_at if self._reread > _MAX_REREAD else 0)
        self.say(self.text[self.at : end])
        self.at = end

    def begin(self, name: object, call_id: str = "") -> bool:
        """Within an attempt. False if there is no such tool. `call_id` is for a model that writes its own."""
        if not isinstance(name, str) or name not in self.tools:
            return False
        self._name, self._id = name, call_id
        if self._streams:
            self._open_call()
        return True

    def expect(self, tool: object, syntax: Syntax) -> None:
        """Within an attempt, as soon as it is known what comes next. It has an effect only if that tool is strict."""
        self.end_expected()
        if (self.strict and self.is_tagged) if syntax == "name" else (isinstance(tool, str) and tool in self.strict):
            self._expected = Expected(str(tool), syntax, self.text[self.at :])
            self._untaken.append(self._expected)

    def end_expected(self, is_whole: bool = False) -> None:
        if self._expected:
            self._expected.is_open, self._expected.is_whole, self._expected = False, is_whole, None

    def json_call(self, name: str | None, call_id: str = "") -> Reading[bool]:
        """Within an attempt, for a format that has the tool's name and then an object of arguments."""
        self.expect(name, "object")
        yield from self.skip()
        has_begun = bool((yield from self.sees("{"))) and self.begin(name, call_id)
        return has_begun and (yield from self.json_arguments())

    def json_arguments(self) -> Reading[bool]:
        """Passes a call's arguments, and says whether they came to their end."""
        is_whole = yield from self.json_value(self.argue)
        self.end_expected(is_whole)
        return is_whole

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
        self._space["text"], self.is_thinking = [], False
        if not (self._single and self.calls):
            call_id = self._id or self._call_ids(self._name, self.calls)
            self._parts.append((Part("call", "", self.calls, call_id, self._name), [arguments]))
        self.calls += 1

    def _write_trimmed(self, kind: Literal["thought", "text"], text: str) -> None:
        if shown := text.rstrip():
            self._write(Part(kind, "".join(self._space[kind]) + shown))
            self._space[kind] = []
        if len(shown) < len(text):
            self._space[kind].append(text[len(shown) :])

    def _write(self, part: Part) -> None:
        self.is_thinking = part.kind == "thought" if part.text else self.is_thinking
        if self._parts and ((last := self._parts[-1][0]).kind, last.index) == (part.kind, part.index):
            self._parts[-1][1].append(part.text)
        elif part.text:
            self._parts.append((part, [part.text]))


def read_text(reader: ReplyReader) -> Reading[None]:
    yield from reader.until(reader.say)
