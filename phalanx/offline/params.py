"""vLLM's SamplingParams."""

import copy
import dataclasses
import enum
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from phalanx.client.field_types import BOOLEAN, RULES, check_type
from phalanx.client.messages import generate_request
from phalanx.formats.sampling_options import OPTIONS, Float32, Option
from phalanx.offline.refusals import ANY, BadArgumentError, as_bad_argument, refuse_others
from phalanx.scheduler.sampling import Sampling

_CONSTRAINTS = {"json": "json_schema", **{name: name for name in ("regex", "choice", "grammar", "json_object")}}
_HARMLESS_IN_CONSTRAINTS: dict[str, Collection[Any]] = {
    "backend": ANY,
    "disable_fallback": ANY,
    **dict.fromkeys(("disable_any_whitespace", "disable_additional_properties"), (False,)),
    **dict.fromkeys(("whitespace_pattern", "structural_tag"), (None,)),
}
_HARMLESS: dict[str, Collection[Any]] = {
    **dict.fromkeys(("output_kind", "skip_clone", "skip_reading_prefix_cache", "stream_interval"), ANY),
    **dict.fromkeys(("logits_processors", "logprob_token_ids"), ([], ())),
    **dict.fromkeys(("use_beam_search", "flat_logprobs"), (False,)),
    # Only slow tokenizers heed it.
    "spaces_between_special_tokens": ANY,
    "extra_args": ({},),
}


@dataclass(init=False)
class StructuredOutputsParams:
    """What the output must match. Set one field."""

    json: Any = None
    """A JSON schema: text, a dict or a pydantic model."""
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None

    def __init__(self, json: Any = None, **given: Any) -> None:
        self.json = json
        for name in _CONSTRAINTS.keys() & given:
            setattr(self, name, given.pop(name))
        refuse_others(given, _HARMLESS_IN_CONSTRAINTS, _CONSTRAINTS)
        self.options()

    def options(self) -> dict[str, Any]:
        """The fields as keyword arguments of phalanx.client."""
        given = [(name, value) for name in _CONSTRAINTS if (value := getattr(self, name)) not in (None, False)]
        if len(given) != 1:
            raise BadArgumentError(f"Set exactly one of {', '.join(_CONSTRAINTS)}.")
        name, value = given[0]
        if hasattr(value, "model_json_schema"):
            value = value.model_json_schema()
        with as_bad_argument():
            check_type(name, value, RULES[_CONSTRAINTS[name]])
        return {_CONSTRAINTS[name]: value}


GuidedDecodingParams = StructuredOutputsParams


class RequestOutputKind(enum.Enum):
    """For `output_kind`, which has no effect: `LLM` returns only finished results."""

    CUMULATIVE, DELTA, FINAL_ONLY = range(3)


def _vllm_default(option: Option) -> Any:
    """vLLM's floats default to floats, and its lists and maps to None."""
    if isinstance(option.default, tuple | dict):
        return None
    return float(option.default) if option.kind in (float, Float32) and option.default is not None else option.default


if TYPE_CHECKING:

    class _DerivedParams:
        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...
else:
    # vLLM takes cache_salt with the prompt, and priority with the call.
    _DerivedParams = dataclasses.make_dataclass(
        "_DerivedParams",
        [
            (name, o.kind | None, _vllm_default(o))
            for name, o in OPTIONS.items()
            if name not in ("cache_salt", "priority")
        ],
    )


@dataclass(init=False)
class SamplingParams(_DerivedParams):
    """Has the fields of `SamplingOptions`, and those below. None means the default, but in max_tokens no limit."""

    max_tokens: int | None = 16
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    detokenize: bool = True
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    """vLLM's older name for `structured_outputs`."""

    def __init__(self, n: int = 1, **given: Any) -> None:
        given["n"], fields = n, {field.name: field.default for field in dataclasses.fields(self)}
        for name, default in fields.items():
            value = given.pop(name, default)
            setattr(self, name, default if value is None and name != "max_tokens" else value)
        refuse_others(given, {**_HARMLESS, "best_of": (self.n,)}, fields)
        self.checked()
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        self.stop_token_ids = [] if self.stop_token_ids is None else self.stop_token_ids

    @classmethod
    def from_optional(cls, **given: Any) -> Self:
        return cls(**given)

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def options(self) -> dict[str, Any]:
        """The fields as keyword arguments of phalanx.client."""
        if self.structured_outputs and self.guided_decoding:
            raise BadArgumentError("Set only one of structured_outputs and guided_decoding.")
        constraint: Any = self.structured_outputs or self.guided_decoding
        if isinstance(constraint, dict):
            constraint = StructuredOutputsParams(**constraint)
        if constraint and not isinstance(constraint, StructuredOutputsParams):
            name = "structured_outputs" if self.structured_outputs else "guided_decoding"
            raise BadArgumentError(f"{name} is {constraint!r:.80}; it must be a phalanx.StructuredOutputsParams.")
        return self._sampling() | (constraint.options() if constraint else {})

    def checked(self) -> Sampling:
        """Checks the fields by the server's rules. `LLM` calls this before each use, because fields can be assigned."""
        with as_bad_argument():
            check_type("detokenize", self.detokenize, BOOLEAN)
            generate_request("", "", self.options())
            return Sampling(**self._sampling())

    def _sampling(self) -> dict[str, Any]:
        given = {name: getattr(self, name, None) for name in OPTIONS}
        given["stop"] = [self.stop] if isinstance(self.stop, str) else self.stop
        given["seed"] = None if self.seed == -1 else self.seed
        return {name: value for name, value in given.items() if value is not None}
