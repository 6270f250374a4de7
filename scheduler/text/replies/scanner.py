"""Reads text that is still arriving.

A format's parser is a generator, which these methods suspend until enough text has come. So it is written as if it had
the whole reply, and its result cannot depend on how the text was cut.
"""

import functools
import json
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]


@functools.cache
def _any_tag(tags: tuple[str, ...]) -> re.Pattern[str]:
    """One search for all tags. A search for each would read to the end of the text for every tag that is not there."""
    return re.compile("|".join(map(re.escape, sorted(tags))) or "(?!)")


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.has_ended = False

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text) and not self.has_ended:
            yield
        return self.text[self.at : self.at + 1]

    def skip(self, characters: str = " \t\r\n") -> Reading[str]:
        """Returns what it passed."""
        passed: list[str] = []
        while (found := (yield from self.peek())) and found in characters:
            passed.append(found)
            self.at += 1
        return "".join(passed)

    def sees(self, *tags: str) -> Reading[str]:
        """The one that comes next, if any. None may be the start of another."""
        while not (found := next((tag for tag in tags if self.text.startswith(tag, self.at)), "")):
            if self.has_ended or not self.may_begin(tags, self.at):
                break
            yield
        return found

    def take(self, *tags: str) -> Reading[str]:
        """Likewise, after any white space, and passes it."""
        yield from self.skip()
        found = yield from self.sees(*tags)
        self.at += len(found)
        return found

    def until(self, sink: Sink, *tags: str) -> Reading[str]:
        """Gives the sink all that comes before one of the tags, and returns that tag, unpassed. Nothing at the end."""
        while True:
            end, tag = self._find(tags)
            if not self.has_ended:
                tail = range(max(self.at, len(self.text) - max(map(len, tags), default=0) + 1), end)
                end, tag = next(((place, "") for place in tail if self.may_begin(tags, place)), (end, tag))
            sink(self.text[self.at : end])
            self.at = end
            if tag or self.has_ended:
                return tag
            yield

    def word(self, *tags: str) -> Reading[str | None]:
        """All that comes before one of the tags, which is not passed. None if no tag comes."""
        parts: list[str] = []
        return "".join(parts) if (yield from self.until(parts.append, *tags)) else None

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Passes and returns the longest run of characters. The pattern is one class of them, with a plus."""
        parts: list[str] = []
        while (yield from self.peek()) and (part := self._match(characters)):
            parts.append(part)
            self.at += len(part)
        return "".join(parts)

    def json_value(self, sink: Sink) -> Reading[bool]:
        """Gives the sink the text of one, and says whether that came to its end. Only its brackets are checked."""
        if (yield from self.peek()) not in ("{", "[", '"'):
            return bool((yield from self.until(sink, ",", "}", "]")))
        depth, in_string, is_escaped = 0, False, False
        while (found := (yield from self.peek())) and (in_string or found != "<"):
            self.at += 1
            # Models write line breaks in strings as they are.
            sink(json.dumps(found)[1:-1] if in_string and found < " " else found)
            if in_string:
                in_string, is_escaped = is_escaped or found != '"', found == "\\" and not is_escaped
            else:
                in_string, depth = found == '"', depth + (found in "{[") - (found in "}]")
            if not (depth or in_string):
                return True
        return False

    def may_begin(self, tags: tuple[str, ...], place: int) -> bool:
        """Whether the text from that place on is the start of one of the tags."""
        left = len(self.text) - place
        return any(left < len(tag) and tag.startswith(self.text[place:]) for tag in tags)

    # A match that a suspended parser held would keep the text from growing in place.

    def _find(self, tags: tuple[str, ...]) -> tuple[int, str]:
        found = _any_tag(tags).search(self.text, self.at)
        return (found.start(), found[0]) if found else (len(self.text), "")

    def _match(self, pattern: re.Pattern[str]) -> str:
        return found[0] if (found := pattern.match(self.text, self.at)) else ""
