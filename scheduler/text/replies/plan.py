"""How a reply is sampled and read: its tools, its thought, and the grammar that follows from them."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.errors import InvalidRequestError
from phalanx.scheduler.sampling import Constraint, Sampling
from phalanx.scheduler.text.conversation import Conversation
from phalanx.scheduler.text.replies.reader import Parser, ReplyReader, read_text
from phalanx.scheduler.text.replies.reasoning import HARMONY, Prelude, Think
from phalanx.scheduler.text.tools import FORMATS, gpt_oss
from phalanx.scheduler.text.tools.syntax import json_calls
from phalanx.scheduler.text.tools.syntax.format import ToolCallLayout, ToolFormat

NO_ARGUMENTS = {"additionalProperties": False}
"""The schema of a tool that has none."""


class ReplyPlan:
    """In its methods, `tail` is the end of the prompt, and `is_within` says that the prompt has left a thought open."""

    def __init__(
        self,
        chat: Conversation | None,
        sampling: Sampling,
        tool_format: ToolFormat | None,
        reasoning: Think | None,
        separates: bool = True,
    ) -> None:
        """`chat` is None for a plain prompt. `reasoning` is how the model thinks, and `separates` sets that apart."""
        tools = chat.callable_tools if chat else []
        self.sampling = sampling
        self.tools = {tool.name: tool.parameters for tool in tools}
        self._single = bool(chat and (chat.tool_name or not chat.parallel_tool_calls))
        self._streams = bool(chat and chat.stream_tool_calls)
        self._is_continued = bool(chat and chat.continue_final_message)
        self._is_forced = bool(chat and (chat.tool_name or chat.tool_choice == "required"))
        self._strict = frozenset(tool.name for tool in tools if tool.strict and not self._is_forced)
        self._separated = reasoning if separates else None
        self._format = self._plan_calls(tool_format) if tools else None
        # These ids are the model's even in a forced call, which is not written in the model's format.
        earlier = (call.id for message in (chat.messages if chat else ()) for call in message.tool_calls)
        self._call_ids = tool_format.call_ids(earlier) if tools and tool_format and tool_format.call_ids else None
        # gpt-oss cannot call a tool without its channels, whether or not its thought is set apart.
        self._gated = self._separated or (HARMONY if self._format is gpt_oss.FORMAT else None)
        # A constraint that holds from the first token leaves no room for thought.
        is_limited = sampling.thinking_token_budget not in (None, -1) and (self._gated or not self.sampling.constraint)
        self.limited = reasoning if is_limited else None
        """How the model thinks, if its thought has a budget."""
        budget = sampling.thinking_token_budget if self.limited else None
        if self._strict or budget != sampling.thinking_token_budget:
            self.sampling = replace(self.sampling, has_strict_calls=bool(self._strict), thinking_token_budget=budget)
        shown = self._separated or (reasoning if chat and reasoning and reasoning.needs_markers else None)
        self.markers = {marker for each in (self._format, shown) if each for marker in each.markers}
        """Tokens that decoding must keep, even if they are special."""

    def reader(self, tail: str, is_within: bool = False) -> ReplyReader | None:
        """None if the reply is nothing but text."""
        parser: Parser | None = self._format and self._format.read
        if self._separated:
            is_read_there = self._separated is HARMONY and self._format is gpt_oss.FORMAT
            then = parser if parser and not is_read_there else read_text
            parser = self._separated.parser(tail, then, is_within, self._format.markers[:1] if self._format else ())
        return parser and ReplyReader(parser, self.tools, self._single, self._streams, self._strict, self._call_ids)

    def prelude(self, tail: str, is_within: bool = False) -> Prelude | None:
        if not (self._gated and self.sampling.constraint):
            return None
        prelude = self._gated.prelude(tail, self.tools if self._format is gpt_oss.FORMAT else (), is_within)
        return None if prelude and prelude.opening and self._is_continued else prelude

    def _plan_calls(self, tool_format: ToolFormat | None) -> ToolFormat:
        constraint = self.sampling.constraint
        if self._is_forced:
            if constraint:
                raise InvalidRequestError(
                    "A forced tool call has a grammar of its own; drop the other output constraint.", "tool_choice"
                )
            schemas = {name: schema or NO_ARGUMENTS for name, schema in self.tools.items()}
            forced = Constraint("tools", self._describe_calls(ToolCallLayout(), schemas))
            self.sampling = replace(self.sampling, constraint=forced)
            return json_calls.FORMAT
        if not tool_format:
            raise InvalidRequestError(
                "The format of this model's tool calls is unknown, so tool_choice cannot be auto; make it required or "
                f"name a tool, or set --tool-call-parser to one of {', '.join(FORMATS)}.",
                "tool_choice",
            )
        if constraint and tool_format.layout:
            # The arguments need only be an object here. A strict tool's schema is a mask of its own.
            calls = self._describe_calls(tool_format.layout, {name: {} for name in self.tools})
            self.sampling = replace(self.sampling, constraint=replace(constraint, or_calls=calls))
        return tool_format

    def _describe_calls(self, layout: ToolCallLayout, schemas: Mapping[str, Any]) -> str:
        """What grammars/sources.py makes a grammar from."""
        return json.dumps({"schemas": schemas, "single": self._single, **layout._asdict()})
