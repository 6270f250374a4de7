"""Which layers attend over a sliding window."""

from collections.abc import Container, Mapping
from typing import Any

from phalanx.errors import ConfigError

_FULL, _SLIDING = "full_attention", "sliding_attention"


def read_windows(
    config: Mapping[str, Any], window: int | None, sliding: Container[int] | None = None
) -> tuple[int, ...]:
    """Each layer's window, or 0. The `sliding` layers have it, or by default all, unless the config has layer_types."""
    layers = config["num_hidden_layers"]
    if window is not None and (not isinstance(window, int) or window < 0):
        raise ConfigError(f"The model's config.json has {window!r} for sliding_window, which must be a length.")
    sliding = range(layers) if sliding is None else sliding
    kinds = config.get("layer_types") or [_SLIDING if window and i in sliding else _FULL for i in range(layers)]
    if unknown := set(kinds) - {_FULL, _SLIDING}:
        raise ConfigError(f"The layer type {unknown.pop()!r} is not supported; Phalanx has {_FULL} and {_SLIDING}.")
    if len(kinds) != layers:
        raise ConfigError(f"The model's config.json has {len(kinds)} layer_types for {layers} layers.")
    if _SLIDING in kinds and not window:
        raise ConfigError(f"The model's layer_types has {_SLIDING}, and no sliding_window is in use.")
    # Kernels take an int32.
    return tuple(min(window or 0, 2**30) if kind == _SLIDING else 0 for kind in kinds)


def every_nth_full(config: Mapping[str, Any], n: int) -> set[int]:
    """The layers that slide, if the last of each n does not."""
    return {layer for layer in range(config["num_hidden_layers"]) if (layer + 1) % n}
