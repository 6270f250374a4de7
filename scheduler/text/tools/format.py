"""Describes a format of tool calls. scheduler/parser_names.py lists the formats."""

from collections.abc import Callable
from typing import NamedTuple

from phalanx.scheduler.text.replies.reader import Parser, ReplyReader
from phalanx.scheduler.text.replies.scanner import Reading
from phalanx.scheduler.text.templates.rewrites import Chat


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


def read_tagged(
    reader: ReplyReader, tags: tuple[str, ...], calls: Callable[[ReplyReader], Reading[bool]]
) -> Reading[None]:
    """Reads text in which any of the tags may begin calls. If `calls` finds no call, it must consume nothing."""
    while tag := (yield from reader.until(reader.say, *tags)):
        reader.is_tagged = True
        reader.say_failed(0 if (yield from calls(reader)) else len(tag))
