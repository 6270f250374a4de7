"""The ways in which models think before they answer."""

import pkgutil
import re
from collections.abc import Collection
from typing import NamedTuple

from phalanx.scheduler.parser_names import REASONING_PARSERS
from phalanx.scheduler.text.replies.reader import Parser, Part, ReplyReader
from phalanx.scheduler.text.replies.scanner import Reading, Sink
from phalanx.scheduler.text.templates.switches import has_thinking_switch
from phalanx.scheduler.text.tools import gpt_oss


class Prelude(NamedTuple):
    """What a reply has before a grammar takes over."""

    opening: str
    """Empty if the prompt has opened the thought."""
    is_optional: bool
    closing: str
    """Empty if the prompt has also closed the thought."""
    to_answer: str
    to_calls: tuple[str, ...] = ()
    """`to_answer` or one of `to_calls` follows the thought. No grammar applies after one of `to_calls`."""


class Think:
    """Qwen3, DeepSeek-R1 and the like. Either the template or the model writes the opening tag.

    A format that differs only in its tags is a subclass with its own `sign`, `markers`, `opening` and `closing`.
    """

    sign = "</think>"
    markers: tuple[str, ...] = ("<think>", "</think>")
    opening, closing = "<think>", "</think>"
    to_answer = "\n\n"
    """What the model writes between the closing tag and its answer."""
    needs_markers = False
    """Whether a chat's text keeps the markers when thought is not set apart, though they are special tokens."""
    stays_in_text = False
    """Whether the thought is given as text, tags and all."""

    def is_unfinished(self, turn: str) -> bool:
        """Whether the text of an assistant's turn is a thought that has not been closed."""
        return turn.startswith(self.opening) and self.closing not in turn

    def reopen(self, prompt: str, turn: str) -> str:
        """Removes the empty thought that Qwen's templates put before a continued turn's unfinished thought."""
        start = prompt.rfind(turn.strip())
        if start < 0 or not self.is_unfinished(turn.lstrip()):
            return prompt
        before = re.sub(rf"{re.escape(self.opening)}\s*{re.escape(self.closing)}\s*\Z", "", prompt[:start])
        return before + prompt[start:]

    def closings(self, has_tools: bool, leads_on: bool) -> tuple[str, ...]:
        """The texts that may end a thought that is cut short. With `leads_on`, each goes on to the answer."""
        return (f"\n{self.closing}{self.to_answer}" if leads_on else f"\n{self.closing}",)

    def silence(self, prompt: str, template: str) -> str:
        """Closes the thought in a prompt rendered with enable_thinking off, which some templates ignore."""
        if self._is_open(prompt):
            return f"{prompt}\n{self.closing}{self.to_answer}"
        is_off = has_thinking_switch(template) or prompt.rstrip().endswith(self.closing)
        return prompt if is_off else f"{prompt}{self.opening}\n\n{self.closing}{self.to_answer}"

    def parser(self, tail: str, then: Parser, is_within: bool = False, call_tags: tuple[str, ...] = ()) -> Parser:
        """`tail` is the end of the prompt. With `is_within`, the prompt has left a thought unfinished.

        `call_tags` begin the calls that `then` reads.
        """
        is_fresh = self._is_open(tail)
        is_open = is_fresh or is_within

        def read(reader: ReplyReader) -> Reading[None]:
            reader.leave_answer()
            passed = "" if is_open else (yield from reader.skip())
            if is_open or (yield from reader.take(self.opening)):
                passed, is_begun = "", is_within and not is_fresh
                sink, ends = reader.say if self.stays_in_text else reader.think, (self.closing, *call_tags)
                reader.say(self.opening if self.stays_in_text and not is_begun else "")
                while (yield from reader.read_thought(*ends, is_begun=is_begun, sink=sink)) in call_tags:
                    passed = yield from self._final_calls(reader, then, sink)
                closing = (yield from reader.take(self.closing)) + (yield from reader.skip("\r\n"))
                reader.say(closing if self.stays_in_text else "")
            reader.enter_answer(passed)
            yield from then(reader)

        return read

    def prelude(self, tail: str, tools: Collection[str], is_within: bool = False) -> Prelude | None:
        if tail.rstrip().endswith(self.closing):
            return None
        return Prelude("" if is_within or self._is_open(tail) else self.opening, True, self.closing, self.to_answer)

    def _final_calls(self, reader: ReplyReader, then: Parser, sink: Sink) -> Reading[str]:
        """At a call's tag in a thought. Returns the rest of the reply if that is all calls, or else passes thought.

        A model may call tools and end its turn with its thought still open. A call with more after it is a draft.
        """
        trial, held, parts = ReplyReader(then, reader.tools), list[str](), list[Part]()
        # A character at a time, so that the place at which the trial fails does not depend on how the text was cut.
        while not (trial.has_ended or (yield from reader.sees(self.closing))):
            held.append(character := (yield from reader.peek()))
            reader.at += len(character)
            trial.add(character, is_last=not character)
            parts += (new := trial.take_parts())
            if any(part.kind == "text" for part in new):
                break
        # No grammar holds in a thought, so a strict tool's arguments could be wrong.
        if trial.has_ended and all(part.kind == "call" and part.name not in reader.strict for part in parts):
            return "".join(held)
        sink("".join(held))
        return ""

    def _is_open(self, tail: str) -> bool:
        return tail.rstrip().endswith(self.opening)


class ThinkInText(Think):
    """For clients of MiniMax that send back only a reply's text. The template finds the thought there by its tags."""

    stays_in_text = True


class ThoughtChannel(Think):
    """Gemma 4, whose tags are special tokens. Without them, the word that names the channel would begin the text."""

    sign, markers = "<channel|>", ("<|channel>", "<channel|>")
    opening, closing, to_answer = "<|channel>thought", "<channel|>", ""
    needs_markers = True


class Harmony(Think):
    """gpt-oss, whose thought is a message on a channel of its own."""

    sign, markers = gpt_oss.FORMAT.sign, gpt_oss.FORMAT.markers
    opening, closing = "<|channel|>analysis<|message|>", "<|end|>"
    _start = "<|start|>assistant<|channel|>"

    def closings(self, has_tools: bool, leads_on: bool) -> tuple[str, ...]:
        # Left to choose the next channel, the model would begin another thought.
        channels = ("final<|message|>", "commentary") if has_tools else ("final<|message|>",)
        return tuple(f"<|end|>{self._start}{channel}" for channel in channels) if leads_on else ("<|end|>",)

    def silence(self, prompt: str, template: str) -> str:
        return f"{prompt}{self.opening}<|end|>"

    def parser(self, tail: str, then: Parser, is_within: bool = False, call_tags: tuple[str, ...] = ()) -> Parser:
        return lambda reader: gpt_oss.read_messages(reader, True, then, is_within)

    def prelude(self, tail: str, tools: Collection[str], is_within: bool = False) -> Prelude | None:
        start, is_closed = self._start, tail.endswith("<|end|>")
        calls = tuple(f"{start}commentary to=functions.{name} <|constrain|>json<|message|>" for name in tools)
        opening, closing = ("", "") if is_closed else ("" if is_within else self.opening, "<|end|>")
        return Prelude(opening, False, closing, f"{start}final<|message|>", calls)


THINK, THINK_IN_TEXT, THOUGHT_CHANNEL, HARMONY = Think(), ThinkInText(), ThoughtChannel(), Harmony()


def find_reasoning(flag: str | None, chat_template: object) -> Think | None:
    """The format that --reasoning-parser names, or else the format that the chat template shows.

    The flag's value `none` also goes by the template, because the model still thinks and its thought can have a budget.
    """
    formats: dict[Think, tuple[str, ...]] = {
        pkgutil.resolve_name(f"{__package__}.{place}"): names for place, names in REASONING_PARSERS.items()
    }
    named = next((found for found, names in formats.items() if flag in names), None)
    return named or next((found for found in formats if found.sign in str(chat_template)), None)
