"""Phalanx: a tensor-parallel LLM inference server that survives the loss of a shard."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from phalanx.offline.llm import LLM
    from phalanx.offline.outputs import CompletionOutput, Logprob, RequestOutput
    from phalanx.offline.params import GuidedDecodingParams, SamplingParams, StructuredOutputsParams
    from phalanx.offline.prompts import TextPrompt, TokensPrompt

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CompletionOutput",
    "GuidedDecodingParams",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]


def __getattr__(name: str) -> Any:
    """Imports on first use, since every Phalanx process imports this module."""
    if name in __all__:
        for part in ("params", "prompts", "outputs", "llm"):
            if found := getattr(importlib.import_module(f"{__name__}.offline.{part}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
