"""The settings of a ModelOpt checkpoint. Its lists of modules can be incomplete, so a loader goes by the tensors."""

from collections.abc import Iterator, Mapping
from typing import Any

from phalanx.errors import ConfigError
from phalanx.kernels.quantized import NVFP4_GROUP

FP8_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
NVFP4_ALGORITHMS = ("NVFP4", "W4A16_NVFP4")
_MIXED = "MIXED_PRECISION"
_FP8_BLOCK = 128

Settings = Mapping[str, Any]


def check_settings(settings: Settings) -> None:
    """With no quant_algo, only the KV cache was quantised."""
    known = *FP8_ALGORITHMS, *NVFP4_ALGORITHMS
    for place, own in _by_module(settings):
        if (algorithm := _algorithm(own)) and algorithm not in known:
            raise ConfigError(
                f"The checkpoint is modelopt with quant_algo {algorithm}{place}, which is not supported; "
                f"Phalanx has {', '.join(known)} and mixtures of them."
            )
        if own.get("pre_quant_scale"):
            raise ConfigError(f"The checkpoint is modelopt with pre_quant_scale{place}, which is not supported.")
        size = own.get("group_size")
        if size and (not isinstance(size, int) or (algorithm in NVFP4_ALGORITHMS and size != NVFP4_GROUP)):
            raise ConfigError(f"The checkpoint is {algorithm} with group_size {size!r}{place}, which is not supported.")


def flag_names(settings: Settings) -> tuple[str, ...]:
    """The values of --quantization that fit, the most exact first. `modelopt` fits any checkpoint of ModelOpt's."""
    mixed = ("modelopt_mixed",) if _algorithm(settings) == _MIXED else ()
    return *mixed, *(("modelopt_fp4",) if has_nvfp4(settings) else ()), "modelopt"


def has_nvfp4(settings: Settings) -> bool:
    return any(_algorithm(own) in NVFP4_ALGORITHMS for _, own in _by_module(settings))


def fp8_inputs(settings: Settings) -> set[bool]:
    """For each FP8 algorithm in use, whether it rounds activations too. `_WO` stands for weights only."""
    algorithms = {_algorithm(own) for _, own in _by_module(settings)}
    return {not algorithm.endswith("_WO") for algorithm in algorithms.intersection(FP8_ALGORITHMS)}


def fp8_block(settings: Settings) -> int:
    """The side of the square of weights that shares a scale in FP8_PB_WO. It is 0 if no module has that algorithm."""
    blocks = (own for _, own in _by_module(settings) if _algorithm(own) == "FP8_PB_WO")
    sizes = {own.get("group_size") or _FP8_BLOCK for own in blocks}
    if len(sizes) > 1:
        raise ConfigError(f"The checkpoint is FP8_PB_WO with blocks of {sorted(sizes)}; Phalanx takes only one size.")
    return max(sizes, default=0)


def _algorithm(settings: Settings) -> str:
    return str(settings.get("quant_algo") or "").upper()


def _by_module(settings: Settings) -> Iterator[tuple[str, Settings]]:
    """Each module's settings, after the words that name the module in an error."""
    if _algorithm(settings) != _MIXED:
        return iter([("", settings)])
    layers = settings.get("quantized_layers") or {}
    if not isinstance(layers, Mapping) or not all(isinstance(own, Mapping) for own in layers.values()):
        raise ConfigError("The checkpoint is modelopt, and its quantized_layers does not map modules to settings.")
    return ((f" for {module}", own) for module, own in layers.items())
