"""How a conversation's reply is sampled and read: its tools, its thought, and the grammar that follows from them."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from phalanx.errors import InvalidRequestError
from phalanx.scheduler.sampling import Constraint, Sampling
from phalanx.scheduler.text.conversation import Conversation
from phalanx.scheduler.text.replies.reader import Parser, Reader, read_text
from phalanx.scheduler.text.replies.reasoning import HARMONY, Prelude, Think
from phalanx.scheduler.text.tools import FORMATS, gpt_oss, json_calls
from phalanx.scheduler.text.tools.format import Layout, ToolFormat


class ReplyPlan:
    def __init__(
        self, chat: Conversation, sampling: Sampling, tool_format: ToolFormat | None, reasoning: Think | None
    ) -> None:
        """With `reasoning`, thought is set apart from the text."""
        self.sampling = sampling
        self._tools = {tool.name: tool.parameters for tool in chat.callable_tools}
        self._single = bool(chat.tool_name or not chat.parallel_tool_calls)
        self._streams, self._is_continued = chat.stream_tool_calls, chat.continue_final_message
        self._is_forced = bool(chat.tool_name or chat.tool_choice == "required")
        self._reasoning = reasoning
        self._format = self._plan_calls(tool_format) if self._tools else None
        self.markers = {*(self._format.markers if self._format else ()), *(reasoning.markers if reasoning else ())}
        """Tokens that a reader must see, even if they are special."""

    def reader(self, tail: str) -> Reader | None:
        """`tail` is the end of the prompt."""
        parser: Parser | None = self._format and self._format.read
        if self._reasoning:
            is_read_there = self._reasoning is HARMONY and self._format is gpt_oss.FORMAT
            parser = self._reasoning.parser(tail, parser if parser and not is_read_there else read_text)
        return parser and Reader(parser, self._tools, self._single, self._streams)

    def prelude(self, tail: str) -> Prelude | None:
        # gpt-oss cannot call a tool without its channels, whether or not its thought is set apart.
        reasoning = self._reasoning or (HARMONY if self._format is gpt_oss.FORMAT else None)
        if not (reasoning and self.sampling.constraint):
            return None
        prelude = reasoning.prelude(tail, self._tools if self._format is gpt_oss.FORMAT else ())
        return None if prelude and prelude.opening and self._is_continued else prelude

    def _plan_calls(self, tool_format: ToolFormat | None) -> ToolFormat:
        constraint = self.sampling.constraint
        if self._is_forced:
            if constraint:
                raise InvalidRequestError(
                    "A forced tool call has a grammar of its own; drop the other output constraint.", "tool_choice"
                )
            schemas = {name: schema or {"additionalProperties": False} for name, schema in self._tools.items()}
            forced = Constraint("tools", self._describe_calls(Layout(), schemas))
            self.sampling = replace(self.sampling, constraint=forced)
            return json_calls.FORMAT
        if not tool_format:
            raise InvalidRequestError(
                "The format of this model's tool calls is unknown, so tool_choice cannot be auto; make it required or "
                f"name a tool, or set --tool-call-parser to one of {', '.join(FORMATS)}.",
                "tool_choice",
            )
        if constraint and tool_format.layout:
            # As in any call that the model chooses to make, the arguments need only be an object.
            calls = self._describe_calls(tool_format.layout, {name: {} for name in self._tools})
            self.sampling = replace(self.sampling, constraint=replace(constraint, or_calls=calls))
        return tool_format

    def _describe_calls(self, layout: Layout, schemas: Mapping[str, Any]) -> str:
        """What grammars/sources.py makes a grammar from."""
        return json.dumps({"schemas": schemas, "single": self._single, **layout._asdict()})
