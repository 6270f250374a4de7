"""How a model's weights are quantised, or are to be."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from phalanx.errors import ConfigError
from phalanx.formats.quantization_config import quantization_of
from phalanx.kernels.quantized import MXFP4_GROUP, NVFP4_GROUP
from phalanx.shard.weights.quantization import modelopt


@dataclass(frozen=True)
class Scheme:
    format: str
    """awq, gptq, gptq_v2 or scaled for what a checkpoint holds, and int8 for what is made while loading."""
    bits: int
    group_size: int
    """The inputs that share a scale; -1 is all of them. NVFP4 and MXFP4 matrices have their own sizes."""
    rounds_dense: bool = False
    """Whether the matrices that the checkpoint holds dense become int8, the output matrix among them."""
    block_rows: int = 0
    """The outputs that share a scale, if it is that of a block."""
    other_group_sizes: frozenset[int] = frozenset()
    """Those that GPTQ's `dynamic` rules give some modules. A module's tensors show which size, and how many bits."""
    fp8_inputs: bool = False
    """Whether the checkpoint has FP8 matrices, and all of them were made to multiply FP8 activations."""


_METHODS = ("awq", "gptq", "fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4", "modelopt")
_COMPRESSED_FORMATS = (
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack")),
    "mixed-precision",
    None,
)


def read_scheme(config: Mapping[str, Any], requested: str) -> Scheme | None:
    """From a config.json and --quantization."""
    settings, requested = quantization_of(config), requested.removesuffix("_marlin")
    if not settings:
        if requested not in ("", "int8"):
            raise ConfigError(
                f"--quantization is {requested}, and the checkpoint is not quantised; drop it or use int8."
            )
        return Scheme("int8", 8, 128, rounds_dense=True) if requested else None
    method = str(settings.get("quant_method")).lower() if isinstance(settings, Mapping) else None
    if method not in _METHODS:
        raise ConfigError(
            f"The checkpoint is quantised with {method}, which is not supported; Phalanx has {', '.join(_METHODS)}."
        )
    # ModelOpt can requantise a part of an FP8 checkpoint, and then leaves its quant_method as it was.
    is_modelopt = method == "modelopt" or (method == "fp8" and "quant_algo" in settings)
    names = (*modelopt.flag_names(settings), method) if is_modelopt else (method,)
    if requested not in ("", "int8", *names):
        raise ConfigError(f"--quantization is {requested}, and the checkpoint is {names[0]}; drop the flag.")
    if is_modelopt:
        modelopt.check_settings(settings)

    def setting(names: tuple[str, ...], default: Any, allowed: Any) -> Any:
        name = next((name for name in names if settings.get(name) is not None), names[0])
        value = default if settings.get(name) is None else settings[name]
        if (value := value.lower() if isinstance(value, str) else value) not in allowed:
            raise ConfigError(f"The checkpoint is {method} with {name} {value!r}, which is not supported.")
        return value

    if method == "mxfp4":
        return Scheme("scaled", 4, MXFP4_GROUP, requested == "int8")
    if method == "modelopt":
        block, bits = modelopt.fp8_block(settings), 4 if modelopt.has_nvfp4(settings) else 8
        fp8_inputs = modelopt.fp8_inputs(settings) == {True}
        return Scheme("scaled", bits, block or -1, requested == "int8", block, fp8_inputs=fp8_inputs)
    if method in ("fp8", "fbgemm_fp8"):
        setting(("fmt",), "e4m3", ("e4m3", "float8_e4m3fn"))
        rows, columns = settings.get("weight_block_size") or (0, -1)
        fp8_inputs = method == "fbgemm_fp8" or str(settings.get("activation_scheme")).lower() in ("dynamic", "static")
        fp8_inputs &= not (is_modelopt and False in modelopt.fp8_inputs(settings))
        return Scheme("scaled", 8, columns, requested == "int8", rows, fp8_inputs=fp8_inputs)
    if method == "compressed-tensors":
        setting(("format",), None, _COMPRESSED_FORMATS)
        setting(("transform_config",), None, (None, {}))
        return _compressed_scheme(settings, requested == "int8")
    group_size = setting(("group_size", "q_group_size"), 128, (-1, *range(32, 1025, 32)))
    if method == "awq":
        setting(("version", "format"), "gemm", ("gemm",))
        setting(("zero_point",), True, (True,))
        if str(settings.get("backend")).lower() == "llm-awq":
            raise ConfigError("The checkpoint is in llm-awq's own layout, which is not supported; use AutoAWQ's.")
        return Scheme("awq", setting(("bits", "w_bit"), 4, (4,)), group_size, requested == "int8")
    # Adapters, rotated weights and other packings.
    for name in ("adapter", "rotation", "is_marlin_format"):
        setting((name,), None, (None, False, {}))
    setting(("pack_dtype",), "int32", ("int32",))
    layout = setting(("checkpoint_format", "format"), "gptq", ("gptq", "gptq_v2"))
    bits = setting(("bits",), None, (4, 8))
    return Scheme(layout, bits, group_size, requested == "int8", other_group_sizes=_dynamic_group_sizes(settings))


def _dynamic_group_sizes(settings: Mapping[str, Any]) -> frozenset[int]:
    """Each rule of `dynamic` overrides the settings for some modules, or if it begins with "-:" leaves them dense."""
    rules = settings.get("dynamic") or {}
    if not isinstance(rules, Mapping):
        raise ConfigError(f"The checkpoint is gptq with dynamic {rules!r}; it must map patterns to settings.")
    sizes = set()
    for pattern, changes in rules.items():
        if pattern.startswith("-:") or not isinstance(changes, Mapping):
            continue
        try:
            own = read_scheme({"quantization_config": {**settings, **changes, "dynamic": None}}, "")
        except ConfigError as error:
            raise ConfigError(f"{error} That is for the modules of its dynamic rule {pattern!r}.") from None
        assert own
        sizes.add(own.group_size)
    return frozenset(sizes)


def _compressed_scheme(settings: Mapping[str, Any], rounds_dense: bool) -> Scheme:
    """Which matrices are quantised, and to how many bits, their tensors show."""
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ConfigError(
            f"The checkpoint is compressed-tensors with the sparsity {sparsity!r}, which is not supported."
        )
    scheme, fp8_inputs = Scheme("scaled", 8, -1, rounds_dense), set()
    for group in (settings.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        kind, bits, size = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("group_size") or -1
        if kind not in ("int", "float") or bits not in (4, 8) or group.get("format") not in _COMPRESSED_FORMATS:
            raise ConfigError(
                f"The checkpoint is compressed-tensors with {kind}{bits} weights in the format "
                f"{group.get('format') or settings.get('format')}, which is not supported; "
                "Phalanx has int4, int8, float4 and float8."
            )
        if (kind, bits) == ("float", 4):
            if size not in (NVFP4_GROUP, MXFP4_GROUP):
                raise ConfigError(
                    f"The checkpoint is compressed-tensors with float4 weights in groups of {size}, which is not "
                    f"supported; NVFP4 has groups of {NVFP4_GROUP}, and MXFP4 of {MXFP4_GROUP}."
                )
            scheme = replace(scheme, bits=4)
            continue
        if kind == "float":
            inputs = group.get("input_activations")
            fp8_inputs.add(isinstance(inputs, Mapping) and (inputs.get("type"), inputs.get("num_bits", 8)) == (kind, 8))
        rows, columns = weights.get("block_structure") or (scheme.block_rows, max(size, scheme.group_size))
        scheme = Scheme("scaled", min(bits, scheme.bits), columns, rounds_dense, rows)
    return replace(scheme, fp8_inputs=fp8_inputs == {True})
