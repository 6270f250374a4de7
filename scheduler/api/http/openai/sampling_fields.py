"""The sampling fields that every generation body has, derived from `SamplingOptions`."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field, create_model, field_validator

from phalanx.formats import sampling_options as declared
from phalanx.scheduler.api.http.openai.fields import Fields, Float32, Int32, Items, TokenIds

_JSON_TYPES: dict[Any, Any] = {
    declared.Int32: Int32,
    declared.Float32: Float32,
    Sequence[str]: Items[str],
    Collection[int]: TokenIds,
    Mapping[int, float]: dict[int, float],
}
# Every field defaults to None, which leaves it to the model's generation config. Each API has its own logprobs.
_FIELDS: dict[str, Any] = {
    name: (_JSON_TYPES.get(option.kind, option.kind) | None, Field(None, description=option.description))
    for name, option in declared.OPTIONS.items()
    if name != "logprobs"
}

if TYPE_CHECKING:

    class _DerivedFields(Fields):
        """mypy cannot see derived fields, so this lists the ones that code reads by name."""

        max_tokens: int | None
        prompt_logprobs: int | None
        truncate_prompt_tokens: int | None
else:
    _DerivedFields = create_model("_DerivedFields", __base__=Fields, **_FIELDS)


class SamplingFields(_DerivedFields):
    stop: str | Items[str] | None = Field(None, description=declared.OPTIONS["stop"].description)

    @field_validator("priority", mode="before")
    @classmethod
    def _ignore_other_priorities(cls, given: Any) -> Any:
        """Gateways send words here, such as high."""
        return given if type(given) is int else None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _bound_errors(cls, given: Any) -> Any:
        """Checks the size first, because pydantic would make an error for each wrong entry of a huge map."""
        if isinstance(given, dict):
            declared.check_bias_count(given)
        return given

    def sampling(self) -> dict[str, Any]:
        """The fields of `Sampling` that are set."""
        given = {name: getattr(self, name) for name in _FIELDS}
        given |= {"stop": [self.stop] if isinstance(self.stop, str) else self.stop} | self._own_sampling()
        return {name: value for name, value in given.items() if value is not None}

    def _own_sampling(self) -> dict[str, Any]:
        """The fields of `Sampling` that this API names or reads in a way of its own."""
        raise NotImplementedError
