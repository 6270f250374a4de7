"""A request's sampling settings: the options that callers set, and the constraint on the output."""

from dataclasses import dataclass
from typing import Literal

from phalanx.errors import require
from phalanx.formats.sampling_options import SamplingOptions
from phalanx.scheduler.token_sets import token_set

_MAX_CONSTRAINT, _MAX_TOOL_SCHEMAS = 1 << 20, 4 << 20


@dataclass(frozen=True)
class Constraint:
    """What the output must match. The text of a choice is a JSON list, and a grammar is in Lark or GBNF."""

    kind: Literal["json_schema", "regex", "choice", "grammar", "tools", "arguments"]
    """A conversation's tools give the kinds "tools" (whole calls) and "arguments" (those of one strict tool)."""
    text: str
    or_calls: str = ""
    """The text of a constraint of the kind "tools", which the output may match instead."""

    def __post_init__(self) -> None:
        (name, field), size = self.called, len(self.text)
        most = _MAX_TOOL_SCHEMAS if field == "tools" else _MAX_CONSTRAINT
        require(size <= most, f"The length of the {name}", size, f"at most {most:,}", field)

    @property
    def called(self) -> tuple[str, str]:
        """The constraint's name in an error message, and the request field that it came from."""
        if self.kind in ("tools", "arguments"):
            return "tools' parameters", "tools"
        return self.kind.replace("json_schema", "JSON schema"), "constraint"


JSON_OBJECT = Constraint("json_schema", '{"type": "object"}')


@dataclass(frozen=True)
class Sampling(SamplingOptions):
    constraint: Constraint | None = None
    has_strict_calls: bool = False
    """Whether the reply may call a strict tool. This follows from the conversation, and no caller sets it."""

    def with_token_sets(self) -> "Sampling":
        """A copy whose lists of token ids are sets. `replace` would check every field again, for each call."""
        copy = object.__new__(Sampling)
        stops, allowed = token_set(self.stop_token_ids), token_set(self.allowed_token_ids)
        vars(copy).update(vars(self), stop_token_ids=stops, allowed_token_ids=allowed)
        return copy

    @property
    def unmasked_tokens(self) -> int | None:
        """How many tokens of a completion are sure to need no mask. None if no token needs one."""
        if self.constraint or self.is_sifted or self.has_strict_calls:
            return 0
        return None if self.thinking_token_budget == -1 else self.thinking_token_budget

    @property
    def is_sifted(self) -> bool:
        return bool(self.bad_words or self.allowed_token_ids)

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)
