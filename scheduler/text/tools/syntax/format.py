"""Describes a format of tool calls. scheduler/parser_names.py lists the formats."""

import json
import string
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from phalanx.scheduler.text.replies.reader import CallIds, Parser, ReplyReader, Syntax
from phalanx.scheduler.text.replies.scanner import Reading
from phalanx.scheduler.text.templates.rewrites import Chat

NUMBER = "NUMBER"
"""In a layout, stands for a call's number."""
NAME_CHARACTERS, LONGEST_NAME = frozenset(f"{string.ascii_letters}{string.digits}_.:/-"), 128


class ToolCallLayout(NamedTuple):
    """How a grammar makes a model write calls. Each string is a special token or else text, and NAME is the tool's."""

    before: tuple[str, ...] = ('{"name": "NAME", "arguments": ',)
    after: tuple[str, ...] = ("}",)
    """`before` and `after` surround each call's arguments."""
    separator: str = "; "
    opening: tuple[str, ...] = ()
    closing: tuple[str, ...] = ()
    """`opening` and `closing` surround the whole list of calls."""
    lead: str = ""
    """An optional string before everything else."""
    arguments: str = ""
    """If the arguments are not JSON, a regex whose shortest match is the arguments."""
    syntax: Syntax | None = None
    """In place of `arguments`, if those can have special tokens among them, which no regex matches."""


def write_json(arguments: Mapping[str, Any] | str) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


class ToolFormat(NamedTuple):
    sign: str
    """Text by which a chat template of this format is recognised."""
    markers: tuple[str, ...]
    """Tokens that the parser must see, even if they are special. The first begins a call."""
    read: Parser
    layout: ToolCallLayout | None
    rewrite: Callable[[Chat], Chat] | None = None
    """Writes earlier calls as the model does, for a template that would leave some out."""
    prepare: Callable[[Chat], Chat] | None = None
    """Brings every conversation into the only shape that the format's own template takes."""
    other_signs: tuple[str, ...] = ()
    """For templates that lack `sign`."""
    write_arguments: Callable[[Mapping[str, Any] | str], str] = write_json
    """What goes between the layout's `before` and `after`. It is given text if the arguments are no JSON object."""
    declare: Callable[[Chat], Chat] | None = None
    """Shows the model its tools, for a template that has no place for them."""
    call_ids: Callable[[Iterable[str]], CallIds] | None = None
    """For a model that reads its calls' ids. It is given the ids of the conversation's earlier calls."""


def read_tagged(
    reader: ReplyReader, tags: tuple[str, ...], calls: Callable[[ReplyReader], Reading[bool]]
) -> Reading[None]:
    """Reads text in which any of the tags may begin calls. If `calls` finds no call, it must consume nothing."""
    while tag := (yield from reader.until(reader.say, *tags)):
        reader.is_tagged = True
        reader.say_failed(0 if (yield from calls(reader)) else len(tag))


def read_blocks(
    reader: ReplyReader, opening: str, start: str, closing: str, call: Callable[[], Reading[bool]]
) -> Reading[None]:
    """Reads text with blocks of calls in it. Each call begins with `start`, and counts even outside a block."""

    def first() -> Reading[bool]:
        yield from reader.take(opening)
        return (yield from call())

    def block(_: ReplyReader) -> Reading[bool]:
        if not (yield from reader.attempt(first())):
            return False
        while (yield from reader.attempt(call())):
            pass
        yield from reader.take(closing)
        return True

    return read_tagged(reader, (opening, start), block)


def read_name(reader: ReplyReader, syntax: Syntax) -> Reading[str]:
    """Within an attempt. Passes a tool's name that the arguments follow with no mark between.

    The token after the name may already have part of the arguments, so a grammar holds as soon as the name is a tool's.
    The caller sets `may_name_tool` at the last tag before the name.
    """
    name = ""
    while len(name) < LONGEST_NAME and (character := (yield from reader.peek())) in NAME_CHARACTERS:
        name, reader.at = name + character, reader.at + 1
        reader.expect(name, syntax)
    return name
