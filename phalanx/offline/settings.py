"""Makes the scheduler's Config from the keywords of `LLM`."""

import dataclasses
import json
import numbers
import os
import re
import secrets
import typing
from collections.abc import Collection, Mapping
from typing import Any

from phalanx.errors import ConfigError
from phalanx.host.flags import flag_fields, flag_name
from phalanx.offline.refusals import ANY, BadSettingError, refuse_others
from phalanx.scheduler.config import Config

_HARMLESS: dict[str, Collection[Any]] = {
    **dict.fromkeys(("disable_log_stats", "use_tqdm_on_load", "swap_space", "block_size", "max_logprobs"), ANY),
    **dict.fromkeys(("compilation_config", "max_seq_len_to_capture", "distributed_executor_backend"), ANY),
    **dict.fromkeys(("disable_custom_all_reduce", "disable_async_output_proc", "async_scheduling"), ANY),
    **dict.fromkeys(("enable_chunked_prefill", "guided_decoding_backend", "num_scheduler_steps"), ANY),
    **dict.fromkeys(("task", "runner"), ("auto", "generate")),
    **dict.fromkeys(("tokenizer_mode", "kv_cache_dtype"), ("auto",)),
    **dict.fromkeys(("pipeline_parallel_size", "data_parallel_size"), (1,)),
    **dict.fromkeys(("skip_tokenizer_init", "enable_lora", "enable_sleep_mode", "cpu_offload_gb"), (False,)),
    **dict.fromkeys(("hf_overrides", "rope_scaling"), ({},)),
    **dict.fromkeys(("tokenizer_revision", "download_dir", "hf_token"), (None,)),
}
_OF_A_PUBLIC_SERVER = ("health_port", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs")
_FIELDS = {field.name: field for field in dataclasses.fields(Config)}
_KEYWORDS = {flag_name(field): field.name for field in flag_fields(Config)}


def make_config(given: Mapping[str, Any]) -> Config:
    private = {"host": "127.0.0.1", "port": 0, "grpc_port": 0, "api_key": (secrets.token_urlsafe(32),)}
    if taken := sorted({*private, *_OF_A_PUBLIC_SERVER}.intersection(given)):
        raise BadSettingError(f"The server of an LLM is private, so it takes no {taken[0]}; use `phalanx serve`.")
    ours = _FIELDS.keys() - {"enable_chunked_prefill"}
    refuse_others({name: given[name] for name in given if name not in ours}, _HARMLESS, ours, BadSettingError)
    values = {name: _typed(name, value) for name, value in given.items() if name in ours and value is not None}
    if values.get("speculative_config") == "{}":
        del values["speculative_config"]
    if "model" not in values:
        raise BadSettingError("Name a model, such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    if values.get("max_model_len") == -1:
        del values["max_model_len"]
    # The caller may change its directory before it asks for the tokenizer.
    for name in ("model", "tokenizer", "chat_template", "allowed_local_media_path"):
        if os.path.exists(values.get(name, "")):
            values[name] = os.path.abspath(values[name])
    try:
        return Config(**{"drain_timeout_s": 0, **values, **private})
    except ConfigError as error:
        raise BadSettingError(with_keywords(str(error))) from None


def with_keywords(message: str) -> str:
    """The server's advice names flags."""
    return re.sub(r"--[a-z-]+", lambda flag: _KEYWORDS.get(flag[0], flag[0]), message)


def _typed(name: str, value: Any) -> Any:
    declared: Any = _FIELDS[name].type
    if typing.get_origin(declared) is tuple:
        return tuple(map(str, value)) if isinstance(value, list | tuple) else (str(value),)
    kind = next(iter(typing.get_args(declared)), declared)
    if name in ("speculative_config", "limit_mm_per_prompt", "mm_processor_kwargs") and isinstance(value, dict):
        return json.dumps(value, default=str)
    if name == "dtype" or (kind is str and isinstance(value, os.PathLike)):
        return str(value).removeprefix("torch.") if name == "dtype" else os.fspath(value)
    if not isinstance(value, {int: numbers.Integral, float: numbers.Real}.get(kind, kind)):
        raise BadSettingError(f"{name} is {value!r:.80}; it must be of type {kind.__name__}.")
    return kind(value)
