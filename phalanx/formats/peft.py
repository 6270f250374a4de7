"""LoRA adapters, as PEFT saves them."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from phalanx.errors import ConfigError, first_line
from phalanx.formats import hub

CONFIG = hub.ADAPTER_CONFIG
_WEIGHTS = "adapter_model.safetensors"
_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_EXPONENTS = {"float32": ("<u4", 0x7F80_0000), "bfloat16": ("<u2", 0x7F80), "float16": ("<u2", 0x7C00)}
"""A number is infinite or NaN if it has all of these bits."""
_READ = ("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
_SEEN_IN_TENSORS = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out")
_WITHOUT_EFFECT = (
    *("base_model_name_or_path", "revision", "task_type", "peft_version", "auto_mapping", "inference_mode"),
    *("lora_dropout", "eva_config", "runtime_config", "megatron_core", "qalora_group_size"),
)
_NEUTRAL: tuple[Any, ...] = (None, False, "", [], {})
_ALSO_NEUTRAL = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora")}
"""The other ways to initialise an adapter also rewrite the base model."""
_MERGE = "Merge it with PEFT's merge_and_unload(), and serve the result."


@dataclass(frozen=True)
class AdapterModule:
    """What an adapter adds to one matrix: `scale * B @ A @ x`, also where the base is stored transposed."""

    name: str
    """As in the base model that PEFT wrapped, such as `model.layers.0.self_attn.q_proj`."""
    rank: int
    scale: float
    inputs: int
    """For an embedding, the tokens."""
    outputs: int
    dtype: str
    """Of both A and B: float32, bfloat16 or float16."""
    a: bytes = field(repr=False)
    """[rank, inputs], by rows."""
    b: bytes = field(repr=False)
    """[outputs, rank], by rows."""


@dataclass(frozen=True)
class Adapter:
    name: str
    """What requests give as `model`."""
    digest: str
    """SHA-256 of the modules, in hex. It does not depend on the name or the path."""
    modules: tuple[AdapterModule, ...] = field(repr=False, compare=False)
    """Sorted by name. A gateway's copy of an adapter has none."""

    @cached_property
    def rank(self) -> int:
        return max((module.rank for module in self.modules), default=0)

    @cached_property
    def size_bytes(self) -> int:
        return sum(len(module.a) + len(module.b) for module in self.modules)


class _SavedMatrix(NamedTuple):
    dtype: str
    shape: list[int]
    data: bytes


def read_adapter(name: str, path: str, source: str, revision: str | None, max_bytes: int) -> Adapter:
    """`path` is as the user gave it, and `source` is what to give `hub.fetch`."""
    if not (config_path := hub.fetch(source, revision, CONFIG)):
        raise ConfigError(f"{path!r} has no {CONFIG}; give the folder that PEFT's save_pretrained() wrote.")
    settings = hub.read_json(config_path)
    try:
        _check_settings(settings)
        matrices = dict(_read_matrices(_fetch_weights(source, revision), max_bytes))
        modules = tuple(_join(module, matrices, settings) for module in sorted({module for module, _ in matrices}))
        if not modules:
            raise ConfigError(f"its {_WEIGHTS} has no tensors.")
    except ConfigError as error:
        raise ConfigError(f"The adapter {path!r} cannot be used: {error}") from None
    digest = hashlib.sha256()
    for each in modules:
        digest.update(json.dumps([each.name, each.rank, each.scale, each.inputs, each.outputs, each.dtype]).encode())
        digest.update(each.a)
        digest.update(each.b)
    return Adapter(name, digest.hexdigest(), modules)


def read_base(config_path: Path) -> tuple[str, str | None]:
    """The model that an adapter was trained on, and its revision."""
    settings = hub.read_json(config_path)
    base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not (base and isinstance(base, str)):
        raise ConfigError(f"{config_path} names no base model. Serve the base, with --enable-lora and --lora-modules.")
    return base, str(revision) if revision else None


def _check_settings(settings: Mapping[str, Any]) -> None:
    if (kind := settings.get("peft_type")) != "LORA":
        raise ConfigError(f"its peft_type is {kind!r:.40}, and only LORA is supported. {_MERGE}")
    for name, value in settings.items():
        is_neutral = value in (*_NEUTRAL, *_ALSO_NEUTRAL.get(name, ()))
        if not (is_neutral or name in (*_READ, *_SEEN_IN_TENSORS, *_WITHOUT_EFFECT)):
            raise ConfigError(f"it sets {name} to {json.dumps(value):.80}, which is not supported. {_MERGE}")
    if not isinstance(scaling := settings.get("use_rslora") or False, bool):
        raise ConfigError(f"its use_rslora is {scaling!r:.40}; it must be true or false.")


def _fetch_weights(source: str, revision: str | None) -> Path:
    if path := hub.fetch(source, revision, _WEIGHTS):
        return path
    if "adapter_model.bin" in hub.list_files(source, revision):
        raise ConfigError("it has only adapter_model.bin, a pickle. Load it with PEFT, and save it again.")
    raise ConfigError(f"it has no {_WEIGHTS}.")


def _read_matrices(path: Path, max_bytes: int) -> Iterator[tuple[tuple[str, str], _SavedMatrix]]:
    """Each by its module's name and its letter. The library only checks the file, since numpy lacks bfloat16."""
    try:
        with path.open("rb") as file:
            if (size := os.fstat(file.fileno()).st_size) > max_bytes:
                raise ConfigError(f"it has {size:,} bytes, and --lora-memory-bytes is {max_bytes:,}.")
            with safe_open(f"/proc/self/fd/{file.fileno()}", "np"):
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            first = file.tell()
            for name, entry in header.items():
                key, dtype = _read_name(name), _TYPES.get(entry["dtype"])
                if not dtype or len(entry["shape"]) != 2 or 0 in entry["shape"]:
                    raise ConfigError(
                        f"its {name} is {entry['dtype']} {entry['shape']}; it must be a matrix of 16 or 32-bit floats."
                    )
                start, stop = entry["data_offsets"]
                file.seek(first + start)
                if len(data := file.read(stop - start)) < stop - start:
                    raise ConfigError(f"its {_WEIGHTS} was cut short while it was being read.")
                bits, exponent = _EXPONENTS[dtype]
                if ((np.frombuffer(data, bits) & exponent) == exponent).any():
                    raise ConfigError(f"its {name} has values that are NaN or infinite.")
                yield key, _SavedMatrix(dtype, entry["shape"], data)
    except (OSError, ValueError, SafetensorError) as error:
        raise ConfigError(f"its {_WEIGHTS} cannot be read ({first_line(error)}).") from None


def _read_name(tensor: str) -> tuple[str, str]:
    if found := _TENSOR_NAME.fullmatch(tensor):
        return found[1], found[2] or found[3]
    if ".base_layer." in tensor:
        module = tensor.removeprefix("base_model.model.").partition(".base_layer.")[0]
        raise ConfigError(f"it changes {module:.200}, which cannot take an adapter. {_MERGE}")
    raise ConfigError(
        f"its tensor {tensor:.200} is not a LoRA matrix. If that is an embedding which training did not change, save "
        f"the adapter with save_embedding_layers=False. If not: {_MERGE}"
    )


def _join(name: str, matrices: Mapping[tuple[str, str], _SavedMatrix], settings: Mapping[str, Any]) -> AdapterModule:
    a, b = matrices.get((name, "A")), matrices.get((name, "B"))
    if not (a and b):
        raise ConfigError(f"it has no lora_{'B' if a else 'A'} for {name}.")
    rank, alpha = _setting(name, settings, "r", "rank_pattern"), _setting(name, settings, "lora_alpha", "alpha_pattern")
    if not a.shape[0] == b.shape[1] == rank:
        raise ConfigError(f"its {name} has the shapes {a.shape} and {b.shape}, and {CONFIG} gives it the rank {rank}.")
    if a.dtype != b.dtype:
        raise ConfigError(f"its {name} has lora_A in {a.dtype} and lora_B in {b.dtype}; save both in one type.")
    scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    return AdapterModule(name, a.shape[0], scale, a.shape[1], b.shape[0], a.dtype, a.data, b.data)


def _setting(module: str, settings: Mapping[str, Any], usual: str, patterns: str) -> float:
    """A pattern is a regular expression for the end of a module's name, from a dot. The first match wins."""
    if not isinstance(by_pattern := settings.get(patterns) or {}, dict):
        raise ConfigError(f"its {patterns} must be a JSON object.")
    try:
        key = next((key for key in by_pattern if _compile(key).fullmatch(module)), None)
    except re.error as error:
        raise ConfigError(f"its {patterns} has a key that is not a regular expression ({error}).") from None
    # 8 is PEFT's default for both.
    source, value = (usual, settings.get(usual, 8)) if key is None else (patterns, by_pattern[key])
    if type(value) not in (int, float) or not abs(value) < 1e9:
        raise ConfigError(f"its {source} gives {module} the value {value!r:.40}; it must be a number.")
    return value  # type: ignore[no-any-return]


@lru_cache(4096)
def _compile(pattern: str) -> re.Pattern[str]:
    """An adapter can have a pattern for each of its modules, which is more than `re` remembers."""
    return re.compile(rf"(.*\.)?({pattern})")
