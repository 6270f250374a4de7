"""The ways in which models think before they answer."""

from collections.abc import Collection
from typing import NamedTuple

from phalanx.scheduler.text.replies.reader import Parser, Reader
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

    def silence(self, prompt: str, template: str) -> str:
        """For a prompt that was rendered with enable_thinking off, which not every template heeds."""
        if self._is_open(prompt):
            return f"{prompt}\n</think>\n\n"
        is_off = "enable_thinking" in template or prompt.rstrip().endswith("</think>")
        return prompt if is_off else f"{prompt}<think>\n\n</think>\n\n"

    def parser(self, tail: str, then: Parser) -> Parser:
        """`tail` is the end of the prompt."""
        is_open = self._is_open(tail)

        def read(reader: Reader) -> Reading[None]:
            space = "" if is_open else (yield from reader.skip())
            if is_open or (yield from reader.take("<think>")):
                yield from reader.until(reader.think, "</think>")
                yield from reader.take("</think>")
                yield from reader.skip("\r\n")
            else:
                reader.say(space)
            yield from then(reader)

        return read

    def prelude(self, tail: str, tools: Collection[str]) -> Prelude | None:
        if tail.rstrip().endswith("</think>"):
            return None
        return Prelude("" if self._is_open(tail) else "<think>", True, "</think>", "\n\n")

    def _is_open(self, tail: str) -> bool:
        return tail.rstrip().endswith("<think>")


class Harmony(Think):
    """gpt-oss, whose thought is a message on a channel of its own."""

    sign, markers = gpt_oss.FORMAT.sign, gpt_oss.FORMAT.markers
    _opening = "<|channel|>analysis<|message|>"

    def silence(self, prompt: str, template: str) -> str:
        return f"{prompt}{self._opening}<|end|>"

    def parser(self, tail: str, then: Parser) -> Parser:
        return lambda reader: gpt_oss.read_messages(reader, reader.think, then)

    def prelude(self, tail: str, tools: Collection[str]) -> Prelude | None:
        start, is_closed = "<|start|>assistant<|channel|>", tail.endswith("<|end|>")
        calls = tuple(f"{start}commentary to=functions.{name} <|constrain|>json<|message|>" for name in tools)
        opening, closing = ("", "") if is_closed else (self._opening, "<|end|>")
        return Prelude(opening, False, closing, f"{start}final<|message|>", calls)


THINK, HARMONY = Think(), Harmony()


def find_reasoning(flag: str | None, chat_template: object) -> Think | None:
    """By --reasoning-parser, or else by the template."""
    if flag not in (None, "auto"):
        return HARMONY if flag == "openai_gptoss" else THINK
    return next((found for found in (HARMONY, THINK) if found.sign in str(chat_template)), None)
