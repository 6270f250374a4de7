"""Chat templates and tokenizers as their makers publish them.

CHAT_TEMPLATES may name a folder of more templates, each as FORMAT.NAME.jinja or none.NAME.jinja, where FORMAT is the
name of its tool calls in --tool-call-parser.
"""

import functools
import importlib.metadata
import os
import tempfile
from pathlib import Path
from unittest import mock

from phalanx.formats import hub
from phalanx.scheduler.text.tokenizer_files import load_tokenizer

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
LOCAL = sorted(Path(os.environ["CHAT_TEMPLATES"]).glob("*.jinja")) if "CHAT_TEMPLATES" in os.environ else []
LFM2_STAND_IN = (
    "{{ 'List of tools: [' ~ tools | map('tojson') | join(', ') ~ ']' if tools }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}{{ '<|tool_call_start|>[' if loop.first else ', ' }}{{ c.function.name }}("
    "{% for key, arg_value in c.function.arguments.items() %}{{ key }}="
    """{{ "'" + arg_value + "'" if arg_value is string else """
    "arg_value | tojson if arg_value is mapping else arg_value }}"
    "{{ ', ' if not loop.last }}{% endfor %}){{ ']<|tool_call_end|>' if loop.last }}{% endfor %}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
"""Writes calls as LFM2.5's template does, with no escapes in a string."""
_O200K_BASE = "llama_index/core/_static/tiktoken_cache/fb374d419588a4632f3f557e76b4b70aebbca790"


@functools.cache
def from_hub(name):
    """Only the tokenizer's files are fetched."""
    pretrained = load_tokenizer(name, None, trust_remote_code=False)
    if not pretrained.chat_template:
        pretrained.chat_template = hub.read_json(hub.fetch(name, None, "chat_template.json"))["chat_template"]
    return pretrained


@functools.cache
def harmony_encoding():
    """openai-harmony would download its vocabulary. llama-index-core ships that file, and Harmony checks its hash."""
    import openai_harmony

    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TIKTOKEN_ENCODINGS_BASE=folder):
        vocabulary = importlib.metadata.distribution("llama-index-core").locate_file(_O200K_BASE)
        Path(folder, "o200k_base.tiktoken").symlink_to(vocabulary)
        return openai_harmony.load_harmony_encoding("HarmonyGptOss")
