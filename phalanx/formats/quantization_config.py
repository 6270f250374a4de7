"""Finds a checkpoint's quantisation settings, wherever its tool wrote them. A worker gets only config.json."""

from collections.abc import Mapping
from typing import Any

from phalanx.errors import ConfigError
from phalanx.formats import hub

_QUANTIZER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


def with_quantization(config: Mapping[str, Any], model: str, revision: str | None) -> dict[str, Any]:
    """The config, with all of the settings in its outer `quantization_config`. Where they differ, the config's win.

    AutoGPTQ, AutoAWQ and ModelOpt write a file of their own, and some checkpoints say nothing in config.json.
    """
    settings = quantization_of(config)
    for file, method in _QUANTIZER_FILES.items():
        if settings and not (isinstance(settings, Mapping) and settings.get("quant_method", method) == method):
            continue
        if path := hub.fetch(model, revision, file):
            own = hub.read_json(path)
            settings = {"quant_method": method} | (_flat(own) if method == "modelopt" else own) | (settings or {})
            break
    return {**config, "quantization_config": settings} if settings else dict(config)


def quantization_of(config: Mapping[str, Any]) -> Any:
    """What the config itself says, which may be anything. ModelOpt's settings are made flat, and given its name."""
    inner = config.get("text_config")
    settings = config.get("quantization_config") or (isinstance(inner, Mapping) and inner.get("quantization_config"))
    if not isinstance(settings, Mapping):
        return settings or None
    method = settings.get("quant_method")
    is_unnamed = not method and ("quant_algo" in settings or "quantization" in settings)
    if is_unnamed or str(method).lower().startswith("modelopt"):
        return _flat(settings) | {"quant_method": "modelopt"}
    return settings


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(inner := settings.get("quantization") or {}, Mapping):
        raise ConfigError(f"ModelOpt's settings have {inner!r} for quantization, which must be an object.")
    return {**inner, **{key: value for key, value in settings.items() if key != "quantization"}}
