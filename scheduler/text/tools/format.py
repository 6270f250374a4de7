"""What a format of tool calls must say of itself."""

from collections.abc import Callable
from typing import NamedTuple

from phalanx.scheduler.text.replies.reader import Parser, ReplyReader
from phalanx.scheduler.text.replies.scanner import Reading
from phalanx.scheduler.text.templates.rewrites import Chat


class ToolCallLayout(NamedTuple):
    """How a grammar makes a model write calls. Each string is a special token or else text, and NAME is the tool's."""

    before: tuple[str, ...] = ('{"name": "NAME", "arguments": ',)
    after: tuple[str, ...] = ("}",)
    """Those around each call's arguments."""
    separator: str = "; "
    opening: tuple[str, ...] = ()
    closing: tuple[str, ...] = ()
    """Those around all the calls."""
    lead: str = ""
    """One that may come first."""
    arguments: str = ""
    """A regex whose shortest match they are, if they are not JSON."""


class ToolFormat(NamedTuple):
    sign: str
    """What a chat template of this format has in it."""
    markers: tuple[str, ...]
    """Tokens that the parser must see, even if they are special."""
    read: Parser
    layout: ToolCallLayout | None
    rewrite: Callable[[Chat], Chat] | None = None
    """Writes earlier calls as the model does, for a template that would leave some out."""
    prepare: Callable[[Chat], Chat] | None = None
    """Brings every conversation into the only shape that the format's own template takes."""


def read_tagged(
    reader: ReplyReader, tags: tuple[str, ...], calls: Callable[[ReplyReader], Reading[bool]]
) -> Reading[None]:
    """Text, in which each of the tags may begin calls. If `calls` finds none, it must leave the text as it was."""
    while tag := (yield from reader.until(reader.say, *tags)):
        reader.is_tagged = True
        if not (yield from calls(reader)):
            reader.say(tag)
            reader.at += len(tag)
