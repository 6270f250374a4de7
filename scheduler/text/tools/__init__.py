"""The formats in which models write tool calls, by their names in --tool-call-parser."""

import pkgutil

from phalanx.scheduler.parser_names import TOOL_PARSERS
from phalanx.scheduler.text.tools import deepseek_v3, gemma4, lfm2, mistral
from phalanx.scheduler.text.tools.syntax.format import ToolFormat

FORMATS: dict[str, ToolFormat] = {
    names[0]: pkgutil.resolve_name(f"{__name__}.{place}") for place, names in TOOL_PARSERS.items()
}
_VARIANTS = {
    "mistral": mistral.NAMED,
    "lfm2": lfm2.UNESCAPED,
    "deepseek_v3": deepseek_v3.ONE_BLOCK,
    "gemma4": gemma4.WITH_THOUGHT,
}
"""Each takes its format's place under a template that has the variant's sign."""


def detect_format(chat_template: object) -> str | None:
    text = str(chat_template)
    shown = (name for name, found in FORMATS.items() if any(sign in text for sign in (found.sign, *found.other_signs)))
    return next(shown, None)


def find_format(flag: str | None, chat_template: object) -> ToolFormat | None:
    """The format that --tool-call-parser names, or else the format that the chat template shows."""
    chosen = next((names[0] for names in TOOL_PARSERS.values() if flag in names), None)
    name = chosen or detect_format(chat_template) or ""
    variant = _VARIANTS.get(name)
    return variant if variant and variant.sign in str(chat_template) else FORMATS.get(name)
