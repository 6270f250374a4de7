"""Phalanx: a tensor-parallel LLM inference server that survives the loss of a shard."""

import importlib

__version__ = "0.1.0"

_MODULES = {
    "LLM": "llm",
    "EngineArgs": "engine_args",
    **dict.fromkeys(("CompletionOutput", "Logprob", "RequestOutput"), "outputs"),
    **dict.fromkeys(("EmbeddingOutput", "EmbeddingRequestOutput", "ScoringOutput", "ScoringRequestOutput"), "outputs"),
    "LoRARequest": "adapters",
    "PoolingParams": "pooling",
    **dict.fromkeys(("GuidedDecodingParams", "SamplingParams", "StructuredOutputsParams"), "params"),
    **dict.fromkeys(("TextPrompt", "TokensPrompt"), "prompts"),
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    """Imports on first use, since every Phalanx process imports this module."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.offline.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
