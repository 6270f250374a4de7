"""The ways in which models think before they answer."""

import re
from collections.abc import Collection
from typing import NamedTuple

from phalanx.scheduler.text.replies.reader import Parser, ReplyReader
from phalanx.scheduler.text.replies.scanner import Reading
from phalanx.scheduler.text.tools import gpt_oss


class Prelude(NamedTuple):
    """What a reply has before a grammar takes over."""

    opening: str
    """Empty if the prompt has opened the thought."""
    is_optional: bool
    closing: str
    """Empty if the prompt has closed it too."""
    to_answer: str
    to_calls: tuple[str, ...] = ()
    """What follows the thought. After any of these in place of `to_answer`, no grammar holds."""


class Think:
    """Qwen3, DeepSeek-R1 and the like. Either the template or the model writes the opening tag."""

    sign = "</think>"
    markers: tuple[str, ...] = ("<think>", "</think>")
    opening, closing = "<think>", "</think>"

    def is_unfinished(self, turn: str) -> bool:
        """Whether the text of an assistant's turn is a thought that has not been closed."""
        return turn.startswith(self.opening) and self.closing not in turn

    def reopen(self, prompt: str, turn: str) -> str:
        """For a prompt that continues a turn. Qwen's templates put an empty thought before one that is unfinished."""
        start = prompt.rfind(turn.strip())
        if start < 0 or not self.is_unfinished(turn.lstrip()):
            return prompt
        before = re.sub(r"<think>\s*</think>\s*\Z", "", prompt[:start])
        return before + prompt[start:]

    def closings(self, has_tools: bool, leads_on: bool) -> tuple[str, ...]:
        """The texts, one of which ends a thought that is cut short. With `leads_on`, they go on to the answer."""
        return ("\n</think>\n\n" if leads_on else "\n</think>",)

    def silence(self, prompt: str, template: str) -> str:
        """For a prompt that was rendered with enable_thinking off, which not every template heeds."""
        if self._is_open(prompt):
            return f"{prompt}\n</think>\n\n"
        is_off = "enable_thinking" in template or prompt.rstrip().endswith("</think>")
        return prompt if is_off else f"{prompt}<think>\n\n</think>\n\n"

    def parser(self, tail: str, then: Parser, is_within: bool = False) -> Parser:
        """`tail` is the end of the prompt. With `is_within`, the prompt has left a thought unfinished."""
        is_fresh = self._is_open(tail)
        is_open = is_fresh or is_within

        def read(reader: ReplyReader) -> Reading[None]:
            reader.leave_answer()
            space = "" if is_open else (yield from reader.skip())
            if is_open or (yield from reader.take("<think>")):
                yield from reader.read_thought("</think>", is_begun=is_within and not is_fresh)
                yield from reader.take("</think>")
                yield from reader.skip("\r\n")
                space = ""
            reader.enter_answer(space)
            yield from then(reader)

        return read

    def prelude(self, tail: str, tools: Collection[str], is_within: bool = False) -> Prelude | None:
        if tail.rstrip().endswith("</think>"):
            return None
        return Prelude("" if is_within or self._is_open(tail) else "<think>", True, "</think>", "\n\n")

    def _is_open(self, tail: str) -> bool:
        return tail.rstrip().endswith("<think>")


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

    def parser(self, tail: str, then: Parser, is_within: bool = False) -> Parser:
        return lambda reader: gpt_oss.read_messages(reader, True, then, is_within)

    def prelude(self, tail: str, tools: Collection[str], is_within: bool = False) -> Prelude | None:
        start, is_closed = self._start, tail.endswith("<|end|>")
        calls = tuple(f"{start}commentary to=functions.{name} <|constrain|>json<|message|>" for name in tools)
        opening, closing = ("", "") if is_closed else ("" if is_within else self.opening, "<|end|>")
        return Prelude(opening, False, closing, f"{start}final<|message|>", calls)


THINK, HARMONY = Think(), Harmony()


def find_reasoning(flag: str | None, chat_template: object) -> Think | None:
    """By --reasoning-parser, or else by the template. With none the model still thinks, so that can be limited."""
    if flag not in (None, "auto", "none"):
        return HARMONY if flag == "openai_gptoss" else THINK
    return next((found for found in (HARMONY, THINK) if found.sign in str(chat_template)), None)
