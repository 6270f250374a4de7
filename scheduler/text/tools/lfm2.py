"""LFM2 and LFM2.5: a list of calls in Python's syntax, between two tags.

Some of their templates do not escape a string's quotes, and so neither do the models. A quote ends a string only if the
call goes on properly after it. Each such look ahead stops at the next quote, so reading takes linear time.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from phalanx.scheduler.text.replies.reader import ReplyReader, encode_json
from phalanx.scheduler.text.replies.scanner import Reading
from phalanx.scheduler.text.templates.rewrites import Chat, Turn, calls_in_content, calls_of, function_of
from phalanx.scheduler.text.tools.syntax.format import (
    LONGEST_NAME,
    NAME_CHARACTERS,
    ToolCallLayout,
    ToolFormat,
    read_name,
    read_tagged,
)
from phalanx.scheduler.text.tools.syntax.json_calls import read_call
from phalanx.scheduler.text.tools.syntax.python_values import Leniency, read_value, write_keywords
from phalanx.scheduler.text.tools.syntax.xml_values import parameters_of

_START, _END = "<|tool_call_start|>", "<|tool_call_end|>"
_KEY = re.compile(r"""[^\s=,'"()\[\]{}<>]+""")
_MISREAD = re.compile(rf"\\|\A'|'\s*[,)]|{re.escape(_END)}")
"""Finds what might be read differently if a string were put between single quotes as it is."""
_STRINGS = "|".join(rf"{quote}([^{quote}\\]|\\(?s:.)|{quote}[^,:)\]}}])*{quote}" for quote in "'\"")


def _calls(reader: ReplyReader) -> Reading[bool]:
    def call(lead: str) -> Reading[bool]:
        if not (yield from reader.take(lead)):
            return False
        if lead == _START:
            yield from reader.take("[")
        yield from reader.skip()
        return (yield from read_call(reader) if (yield from reader.sees("{")) else _call(reader))

    reader.may_name_tool = True
    if has_calls := (yield from reader.attempt(call(_START))):
        while (yield from reader.attempt(call(","))):
            pass
        yield from _close(reader)
    reader.may_name_tool = False
    return has_calls


def _close(reader: ReplyReader) -> Reading[None]:
    """Passes the end of the list. These models may then repeat the list with only its closing tag, which is dropped."""
    held = [(yield from reader.skip(", \t\r\n"))]
    if (yield from reader.take("]")):
        held = [(yield from reader.skip())]
    if (yield from reader.take(_END)):
        held = [(yield from reader.skip())]
        if (yield from reader.sees("[")) and (yield from reader.until(held.append, _START, _END)) == _END:
            held, reader.at = [], reader.at + len(_END)
    reader.say("".join(held))


def _call(reader: ReplyReader) -> Reading[bool]:
    name = yield from read_name(reader, "python")
    if not ((yield from reader.sees("(")) and reader.begin(name)):
        return False
    reader.at += 1
    reader.may_name_tool = name not in reader.strict
    is_whole = yield from _Keywords(reader, name).read()
    reader.may_name_tool = True
    reader.end_expected(is_whole)
    return is_whole


class _Keywords:
    """The arguments of one call."""

    def __init__(self, reader: ReplyReader, name: str) -> None:
        self._reader, self._listed, self._given = reader, parameters_of(reader.tools[name]), set[str]()
        self._odd_keys = [f"{key}=" for key in self._listed if not _KEY.fullmatch(key)]
        # A strict tool's grammar has every quote escaped, and ends a string at the first that is not.
        self._leniency = None if name in reader.strict else Leniency(self._is_end, _END)

    def read(self) -> Reading[bool]:
        reader = self._reader
        reader.argue("{")
        while not (yield from reader.take(")")):
            if (key := (yield from self._key())) is None:
                return False
            reader.argue(f"{', ' if self._given else ''}{encode_json(key)}: ")
            self._given.add(key)
            if not (yield from read_value(reader, self._leniency)):
                return False
            if not ((yield from reader.take(",")) or (yield from reader.sees(")"))):
                return False
        reader.argue("}")
        return True

    def _key(self) -> Reading[str | None]:
        """Passes the equals sign too."""
        if odd := (yield from self._reader.take(*self._odd_keys)):
            return odd[:-1]
        key = yield from self._reader.run(_KEY)
        return key if key and (yield from self._reader.take("=")) else None

    def _is_end(self, quotes: int, parentheses: int) -> Reading[bool]:
        """Within a call that the string quotes, as in 'print('a', end='')', only a name that we know ends it."""
        reader, is_quoted = self._reader, quotes % 2 == 1 and parentheses > 0
        has_comma = yield from reader.take(",")
        if (yield from reader.take(")")):
            if (yield from reader.take(",")) and (name := (yield from self._next_name())):
                if name in reader.strict or (yield from reader.sees("(")):
                    return name in reader.tools or not is_quoted
            else:
                yield from reader.take("]")
                if (yield from reader.take(_END)):
                    return True
        elif has_comma and (key := (yield from self._key())) is not None and not (yield from reader.sees("=")):
            return not quotes or (key not in self._given and (key in self._listed or not is_quoted))
        return not (is_quoted or (yield from reader.peek()))

    def _next_name(self) -> Reading[str]:
        """Stops at a strict tool's name, since that tool's grammar must hold from the next token."""
        reader, name = self._reader, ""
        yield from reader.skip()
        while name not in reader.strict and len(name) < LONGEST_NAME:
            if (character := (yield from reader.peek())) not in NAME_CHARACTERS:
                break
            name, reader.at = name + character, reader.at + 1
        return name


def _escape_history(chat: Chat) -> Chat:
    """A model copies its earlier calls. So we write those that the template would write with another meaning."""

    def is_misread(call: Mapping[str, Any]) -> bool:
        arguments = function_of(call).get("arguments", {})
        return isinstance(arguments, str) or any(isinstance(v, str) and _MISREAD.search(v) for v in arguments.values())

    def write(calls: Sequence[Mapping[str, Any]]) -> str:
        written = (f"{each['name']}({write_keywords(each.get('arguments', {}))})" for each in map(function_of, calls))
        return f"{_START}[{', '.join(written)}]{_END}"

    def rewrite(turn: Turn) -> Turn:
        return calls_in_content(Chat([turn], None), write).turns[0] if any(map(is_misread, calls_of(turn))) else turn

    return chat._replace(turns=list(map(rewrite, chat.turns)))


FORMAT = ToolFormat(
    sign=f"{_START}[",
    # The first templates of both generations have no place for calls.
    other_signs=("<|tool_list_start|>", "List of tools: ["),
    markers=(_START, _END),
    read=lambda reader: read_tagged(reader, (_START,), _calls),
    layout=ToolCallLayout(("NAME(",), (), ", ", (_START, "["), ("]", _END), arguments=rf"""([^'"()]|{_STRINGS})*\)"""),
    write_arguments=lambda arguments: f"{write_keywords(arguments)})",
)
UNESCAPED = FORMAT._replace(sign='''"'" + arg_value + "'"''', prepare=_escape_history)
