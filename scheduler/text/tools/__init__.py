"""The formats in which models write tool calls, by their names in --tool-call-parser."""

from phalanx.scheduler.text.tools import gpt_oss, granite, hermes, llama3, mistral, qwen3_coder
from phalanx.scheduler.text.tools.format import ToolFormat

FORMATS = {
    "openai": gpt_oss.FORMAT,
    "granite": granite.FORMAT,
    "mistral": mistral.FORMAT,
    # Before Hermes, whose tags it shares.
    "qwen3_coder": qwen3_coder.FORMAT,
    "hermes": hermes.FORMAT,
    "llama3_json": llama3.FORMAT,
}
_OTHER_NAMES = {"qwen3_xml": "qwen3_coder", "granite4": "hermes", "llama4_json": "llama3_json"}


def detect_format(chat_template: object) -> str | None:
    # GLM has Hermes's outer tags around a format of its own. Read as Hermes's, its calls would stay in the text.
    if "<arg_key>" in str(chat_template):
        return None
    return next((name for name, found in FORMATS.items() if found.sign in str(chat_template)), None)


def find_format(flag: str | None, chat_template: object) -> ToolFormat | None:
    """By --tool-call-parser, or else by the template."""
    found = FORMATS.get(_OTHER_NAMES.get(flag or "", flag) or detect_format(chat_template) or "")
    return mistral.NAMED if found is mistral.FORMAT and mistral.NAMED.sign in str(chat_template) else found
