"""One completion's tokens, as its caller sees them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from phalanx.errors import InvalidRequestError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.conversation import ToolCall
from phalanx.scheduler.detokenizer import Detokenizer, StopStrings
from phalanx.scheduler.engine import Token
from phalanx.scheduler.request import Request
from phalanx.scheduler.sequence import Sequence
from phalanx.scheduler.text import Text
from phalanx.scheduler.tools.readers import CallReader


@dataclass
class Delta:
    """What is new in a completion."""

    index: int
    """Completion c of prompt p has p * n + c."""
    request: Request
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[pb.Logprobs] = field(default_factory=list)
    prompt_logprobs: list[pb.Logprobs] = field(default_factory=list)
    """In the first delta, for each token of the prompt but its first."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: str = ""
    stop_reason: str | int | None = None
    """The request's stop string or stop token that ended it."""
    completion_tokens: int = 0
    """So far, in all."""
    cached_tokens: int = 0

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.tool_calls += later.tool_calls
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason
        self.completion_tokens = later.completion_tokens


class Completion:
    def __init__(self, index: int, request: Request, text: Text, new_reader: Callable[[], CallReader] | None) -> None:
        self.index = index
        self.request = request
        self._reader = new_reader() if new_reader else None
        hidden = text.special_ids if request.sampling.skip_special_tokens else frozenset()
        if self._reader:
            hidden -= {text.tokenizer.token_to_id(marker) for marker in self._reader.MARKERS}
        self._detokenizer = Detokenizer(text, request.prompt, hidden)
        self._stops = StopStrings(request.sampling.stop, request.sampling.include_stop_str_in_output)
        self._tokens = 0
        self._calls = 0
        # This leaves the same text held back as the first server had.
        if any(self._add(Token(token_id, None, "")).finish_reason for token_id in request.resumed):
            raise InvalidRequestError("resume_token_ids has a stop string, so the completion is over.")

    def add(self, token: Token, sequence: Sequence) -> Delta:
        delta = self._add(token)
        delta.cached_tokens = min(sequence.cached_tokens or 0, len(self.request.prompt))
        if self._tokens == 1:
            delta.prompt_logprobs = sequence.scores
        return delta

    def _add(self, token: Token) -> Delta:
        sampling, reason = self.request.sampling, token.finish_reason
        self._tokens += 1
        delta = Delta(self.index, self.request, token_ids=[token.token_id], completion_tokens=self._tokens)
        if token.logprobs is not None:
            delta.logprobs.append(token.logprobs)

        new = (
            ""
            if reason == "stop" and not sampling.include_stop_str_in_output
            else self._detokenizer.add(token.token_id)
        )
        delta.text = self._stops.add(new) if self._tokens > sampling.min_tokens else new
        if self._stops.found is not None:
            reason, delta.stop_reason = "stop", self._stops.found
        elif reason == "stop" and token.token_id in sampling.stop_token_ids:
            delta.stop_reason = token.token_id
        if reason:
            delta.text += self._stops.held

        if reader := self._reader:
            delta.text = reader.add(delta.text) + (reader.finish() if reason else "")
            delta.tool_calls, self._calls = reader.calls[self._calls :], len(reader.calls)
        delta.finish_reason = "tool_calls" if reason == "stop" and self._calls else reason
        return delta
