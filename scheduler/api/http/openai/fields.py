"""The base of every request body, and the fields that are refused."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from phalanx.host.logs import log
from phalanx.scheduler.api.http.errors import FieldError

T = TypeVar("T")

Items = Annotated[list[T], Field(fail_fast=True)]
"""Or a million wrong items would make a million errors."""
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Float32 = Annotated[float, Field(le=3e38)]
TokenIds = Items[Annotated[int, Field(strict=True)]]

UNSUPPORTED: dict[str, tuple[object, ...]] = {
    # Each would change the output, or break a promise, unless it is null, empty or has one of these values.
    # OpenAI's:
    "audio": (),
    "best_of": (1,),
    "function_call": ("none",),
    "functions": (),
    "modalities": (["text"],),
    "suffix": (),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM's:
    "chat_template": (),
    "echo": (False,),
    "guided_whitespace_pattern": (),
    "kv_transfer_params": (),
    "length_penalty": (1,),
    "logits_processors": (),
    "logprob_token_ids": (),
    "prompt_embeds": (),
    "repetition_detection": (),
    "structural_tag": (),
    "truncation_side": ("left",),
    "use_beam_search": (False,),
    "vllm_xargs": (),
    # Ours, for the APIs that give token ids:
    "resume_token_ids": (),
    # Those of SGLang, TGI and llama.cpp:
    "dry_multiplier": (0,),
    "ebnf": (),
    "grammar": (),
    "json_schema": (),
    "lora_path": (),
    "mirostat": (0,),
    "regex": (),
    "repeat_penalty": (1,),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
_HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
_MAX_LOGGED = 100
_logged: set[str] = set()


class Fields(BaseModel):
    model_config = ConfigDict(defer_build=True)
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, given: Any) -> Any:
        if isinstance(given, dict):
            for name in sorted(cls.unsupported.keys() & given.keys()):
                if name not in cls.model_fields and given[name] not in (None, "", [], {}, *cls.unsupported[name]):
                    raise FieldError(name, "is not supported; leave it out")
        return given


class Body(Fields):
    unsupported = UNSUPPORTED

    model: str | None = Field(None, description="One of the names in /v1/models. Default: the first.")
    weights_id: str | None = Field(None, description="A system_fingerprint. Without those weights, the answer is 404.")

    @model_validator(mode="before")
    @classmethod
    def _log_unknown(cls, given: Any) -> Any:
        for name in given.keys() - cls.model_fields.keys() - cls.unsupported.keys() - _HARMLESS:
            if len(_logged) >= _MAX_LOGGED:
                break
            if name[:60] not in _logged:
                _logged.add(name[:60])
                log.info("Ignoring a field of requests", field=name[:60])
        return given
