"""Makes the scheduler's Config from the keywords of `LLM`."""

import json
import numbers
import os
import re
import secrets
from collections.abc import Mapping
from typing import Any

import pydantic

from phalanx.errors import ConfigError
from phalanx.gateway.config import ParallelConfig
from phalanx.host.flags import all_fields, flag_fields, flag_name, kind_of, read_count
from phalanx.offline.refusals import BadSettingError, refuse_others
from phalanx.scheduler.config import JSON_FLAGS, Config
from phalanx.scheduler.vllm_flags import HARMLESS_VALUES, RULES, check_cache_scales

PRIVATE: tuple[str, ...] = ("host", "port", "grpc_port", "health_port", "api_key", "watched_key_file")
PRIVATE += ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "admin_key")
_FIELDS = {field.name: field for field in (*all_fields(Config), *all_fields(ParallelConfig))}
_KEYWORDS = {flag_name(field): field.name for field in (*flag_fields(Config), *flag_fields(ParallelConfig))}


def private_settings() -> dict[str, Any]:
    """Free loopback ports, a random key and no TLS."""
    key = secrets.token_urlsafe(32)
    return dict.fromkeys(PRIVATE) | {"host": "127.0.0.1", "port": 0, "grpc_port": 0, "api_key": (key,)}


def make_config(given: Mapping[str, Any]) -> Config:
    if taken := sorted(given.keys() & PRIVATE):
        raise BadSettingError(f"The server of an LLM is private, so it takes no {taken[0]}; use `phalanx serve`.")
    refuse_others(dict.fromkeys(given.keys() - _FIELDS.keys() - RULES.keys()), {}, [*_FIELDS, *RULES], BadSettingError)
    values, ignored = dict[str, Any](), list[str]()
    for name, value in given.items():
        if (rule := RULES.get(name)) and not rule.allows(value):
            raise BadSettingError(f"Phalanx does not support {name}={value!r:.80}: {with_keywords(rule.advice)}.")
        if value is not None and (
            rule or (name, value) == ("hf_token", True) or value in HARMLESS_VALUES.get(name, ())
        ):
            ignored.append(name)
        elif value is not None and value != {}:
            values[name] = _checked(name, value)
    values.pop("data_parallel_size", None)
    values["ignored_flags"] = tuple(ignored)
    if "model" not in values:
        raise BadSettingError("Name a model, such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    # The caller may change its directory before it asks for the tokenizer.
    for name in ("model", "tokenizer", "chat_template", "allowed_local_media_path", "download_dir"):
        if os.path.exists(values.get(name, "")):
            values[name] = os.path.abspath(values[name])
    try:
        check_cache_scales(bool(given.get("calculate_kv_scales")), values.get("kv_cache_dtype", ""))
        private = private_settings() | {"admin_key": secrets.token_urlsafe(32)}
        return Config.of(**{"drain_timeout_s": 0, **values, **private})
    except ConfigError as error:
        raise BadSettingError(with_keywords(str(error))) from None


def data_parallel_size(given: Mapping[str, Any]) -> int:
    size = given.get("data_parallel_size")
    try:
        return 1 if size is None else ParallelConfig(_checked("data_parallel_size", size)).data_parallel_size
    except ConfigError as error:
        raise BadSettingError(with_keywords(str(error))) from None


def with_keywords(message: str) -> str:
    """Rewrites the flags in a message of the server's as keywords of `LLM`."""
    return re.sub(r"--[a-z-]+", lambda flag: _KEYWORDS.get(flag[0], flag[0]), message)


def _checked(name: str, value: Any) -> Any:
    kind = kind_of(_FIELDS[name])
    try:
        return pydantic.TypeAdapter(kind).validate_python(_converted(name, kind, value), strict=True)
    except ValueError:
        raise BadSettingError(f"{name} is {value!r:.80}; it must be of type {kind.__name__}.") from None


def _converted(name: str, kind: type, value: Any) -> Any:
    """Converts the other forms that vLLM takes, such as a path, a torch dtype, "32k" or a numpy number."""
    match value:
        case Mapping() if name == "lora_modules":
            return tuple(f"{adapter}={path}" for adapter, path in value.items())
        case _ if kind is tuple:
            return tuple(map(str, value if isinstance(value, list | tuple) else [value]))
        case _ if name in ("dtype", "kv_cache_dtype"):
            return str(value).removeprefix("torch.")
        case dict() if name in JSON_FLAGS:
            return json.dumps(value, default=str)
        case str() if name in ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes"):
            return read_count(value)
        case os.PathLike():
            return os.fspath(value)
        case numbers.Integral() if kind is not bool:
            return int(value)
    return value
