"""Reads vLLM's --speculative-config."""

import json
import sys
from typing import NamedTuple

from phalanx.errors import ConfigError

_METHODS = ("ngram", "[ngram]", "ngram_gpu")
_KEYS = {
    "num_speculative_tokens": "most_guesses",
    "prompt_lookup_min": "shortest_match",
    "prompt_lookup_max": "longest_match",
    "disable_by_batch_size": "most_sequences",
}


class NgramSettings(NamedTuple):
    most_guesses: int = 15
    """For one sequence in one step."""
    shortest_match: int = 2
    longest_match: int = 16
    """The search stops at a match of this many tokens."""
    most_sequences: int = sys.maxsize


def read_ngram_settings(text: str | None) -> NgramSettings:
    if text is None:
        return NgramSettings()
    try:
        given = json.loads(text)
    except ValueError:
        given = None
    if not isinstance(given, dict):
        raise ConfigError(f'--speculative-config is {text!r:.80}; it must be JSON, such as {{"method": "ngram"}}.')
    given = {key: value for key, value in given.items() if value is not None}
    named = [given.pop(key) for key in ("method", "model") if key in given]
    if others := [name for name in named or ["no method"] if name not in _METHODS]:
        raise ConfigError(f"--speculative-config has {others[0]}; the only method is ngram, with no draft model.")
    for key, value in given.items():
        if key not in _KEYS:
            raise ConfigError(f"--speculative-config has {key}; it takes method, {', '.join(_KEYS)}.")
        if type(value) is not int or value < 1:
            raise ConfigError(f"In --speculative-config, {key} is {value!r}; it must be a whole number, 1 or more.")
    settings = NgramSettings(**{_KEYS[key]: value for key, value in given.items()})
    if settings.shortest_match <= settings.longest_match:
        return settings
    if "prompt_lookup_min" in given and "prompt_lookup_max" in given:
        raise ConfigError("In --speculative-config, prompt_lookup_min is more than prompt_lookup_max.")
    length = given.get("prompt_lookup_min", settings.longest_match)
    return settings._replace(shortest_match=length, longest_match=length)
