"""Reads vLLM's --speculative-config."""

import json
import sys
from typing import Any, NamedTuple

from phalanx.errors import ConfigError

_NGRAM_NAMES = ("ngram", "[ngram]", "ngram_gpu")
_COUNTS = {
    "num_speculative_tokens": "most_guesses",
    "prompt_lookup_min": "shortest_match",
    "prompt_lookup_max": "longest_match",
    "disable_by_batch_size": "most_sequences",
    "max_model_len": "longest_context",
}
_OF_A_DRAFT_MODEL = ("revision", "quantization")
_IGNORED = (
    *("draft_tensor_parallel_size", "code_revision", "enforce_eager", "attention_backend", "moe_backend"),
    *("disable_padded_drafter_batch", "use_local_argmax_reduction", "draft_sample_method", "disable_logprobs"),
)
"""These choose how vLLM runs a drafter, and change no token."""
_ONLY_VALUES = {"rejection_sample_method": ("standard", "strict"), "parallel_drafting": (False,)}


class SpeculationSettings(NamedTuple):
    most_guesses: int = 15
    """For one sequence in one step."""
    shortest_match: int = 2
    longest_match: int = 16
    """The search stops at a match of this many tokens."""
    most_sequences: int = sys.maxsize
    method: str = "auto"
    """ngram, draft_model or mtp. auto is mtp if the checkpoint has a prediction head, and otherwise ngram."""
    model: str = ""
    revision: str = ""
    quantization: str = ""
    longest_context: int = 4096
    """The most tokens of a sequence that the drafter sees."""
    adaptive: bool = True
    """If false, the drafter makes all the guesses that fit, whether or not they pay."""


def read_speculation_settings(text: str | None) -> SpeculationSettings:
    if text is None:
        return SpeculationSettings()
    try:
        given = json.loads(text)
    except ValueError:
        given = None
    if not isinstance(given, dict):
        raise ConfigError(f'--speculative-config is {text!r:.80}; it must be JSON, such as {{"method": "ngram"}}.')
    given = {key: value for key, value in given.items() if value is not None and key not in _IGNORED}
    method = _read_method(given)
    for key, value in given.items():
        _check(key, value, method)
    named = {_COUNTS.get(key, key): value for key, value in given.items() if key not in _ONLY_VALUES}
    settings = SpeculationSettings(method=method, **named)
    if settings.shortest_match <= settings.longest_match:
        return settings
    if "prompt_lookup_min" in given and "prompt_lookup_max" in given:
        raise ConfigError("In --speculative-config, prompt_lookup_min is more than prompt_lookup_max.")
    length = given.get("prompt_lookup_min", settings.longest_match)
    return settings._replace(shortest_match=length, longest_match=length)


def _read_method(given: dict[str, Any]) -> str:
    """Removes the method from `given`, and also the model if that only names the method."""
    if given.get("model") in (*_NGRAM_NAMES, "mtp"):
        given.setdefault("method", given.pop("model"))
    method = given.pop("method", "draft_model" if "model" in given else "no method")
    if method in _NGRAM_NAMES:
        if "model" in given:
            raise ConfigError("--speculative-config has the method ngram, which takes no model.")
        return "ngram"
    # vLLM once had a name for each family's head. Gemma 4's is a separate model, which reads the main model's cache.
    if method == "mtp" or (str(method).endswith("_mtp") and method != "gemma4_mtp"):
        return "mtp"
    if method != "draft_model":
        raise ConfigError(f"--speculative-config has {method!s:.40}; the methods are ngram, draft_model and mtp.")
    if "model" not in given:
        raise ConfigError("--speculative-config has the method draft_model, and no model.")
    return "draft_model"


def _check(key: str, value: Any, method: str) -> None:
    if key in _COUNTS:
        is_valid, wanted = type(value) is int and value >= 1, "a whole number, 1 or more"
    elif key in ("model", *_OF_A_DRAFT_MODEL):
        is_valid, wanted = isinstance(value, str) and value != "", "a name"
    elif key in _ONLY_VALUES:
        is_valid, wanted = value in _ONLY_VALUES[key], json.dumps(_ONLY_VALUES[key][0])
    elif key == "adaptive":
        is_valid, wanted = isinstance(value, bool), "true or false"
    else:
        keys = ", ".join((*_COUNTS, "model", *_OF_A_DRAFT_MODEL, "adaptive"))
        raise ConfigError(f"--speculative-config has {key:.40}; it takes method, {keys}.")
    if not is_valid:
        raise ConfigError(f"In --speculative-config, {key} is {value!r:.80}; it must be {wanted}.")
    if key in _OF_A_DRAFT_MODEL and method != "draft_model":
        raise ConfigError(f"In --speculative-config, {key} is only for a draft model, and the method is {method}.")
