"""One request's tokens, as its caller sees them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from phalanx.errors import InvalidRequestError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.engine import Started, Token
from phalanx.scheduler.request import Request
from phalanx.scheduler.text.conversation import ToolCall
from phalanx.scheduler.text.detokenizer import Detokenizer, StopStrings
from phalanx.scheduler.text.tokenizer import Tokenizer
from phalanx.scheduler.text.tools.readers import CallReader

_LONGEST_BACKLOG = 64


@dataclass(slots=True)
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


class Output:
    """Tokens are added as they come, and taken in deltas of any number."""

    def __init__(
        self, index: int, request: Request, tokenizer: Tokenizer, new_reader: Callable[[], CallReader] | None
    ) -> None:
        sampling = request.sampling
        self.index = index
        self.request = request
        self.started = Started(0, 0, [])
        self.is_unread = False
        """For its reader to set. Taking a delta clears it."""
        self._reader = new_reader() if new_reader else None
        hidden = tokenizer.special_ids if sampling.skip_special_tokens else frozenset()
        if self._reader:
            hidden -= {tokenizer.backend.token_to_id(marker) for marker in self._reader.MARKERS}
        self._detokenizer = Detokenizer(tokenizer, request.prompt, hidden)
        self._stops = StopStrings(sampling.stop, sampling.include_stop_str_in_output)
        self._is_plain = not (sampling.stop or self._reader or sampling.logprobs is not None)
        self._delta, self._texts, self._calls = Delta(index, request), list[str](), 0
        self._backlog: list[int] = []
        """Tokens that are not in the delta yet. If their text cannot end the completion, it is made when wanted."""
        # This leaves the same text held back as the first server had.
        if any(self.add(Token(token_id, None, "")) for token_id in request.resumed):
            raise InvalidRequestError("resume_token_ids has a stop string, so the completion is over.")
        self._take()

    def add(self, token: Token) -> str:
        """Returns the finish reason, if this is the end."""
        token_id, logprobs, reason = token
        if self._is_plain and not reason and len(self._backlog) < _LONGEST_BACKLOG:
            self._backlog.append(token_id)
            return ""

        self._catch_up()
        sampling, delta = self.request.sampling, self._delta
        delta.token_ids.append(token_id)
        if logprobs is not None:
            delta.logprobs.append(logprobs)
        text = "" if reason == "stop" and not sampling.include_stop_str_in_output else self._detokenizer.add(token_id)
        if delta.completion_tokens + len(delta.token_ids) > sampling.min_tokens:
            text = self._stops.add(text)
        if self._stops.found is not None:
            reason, delta.stop_reason = "stop", self._stops.found
        elif reason == "stop" and token_id in sampling.stop_token_ids:
            delta.stop_reason = token_id
        if reason:
            text += self._stops.held
        if reader := self._reader:
            text = reader.add(text) + (reader.finish() if reason else "")
        self._texts.append(text)
        delta.finish_reason = "tool_calls" if reason == "stop" and reader and reader.calls else reason
        return delta.finish_reason

    def take(self) -> Delta:
        delta, self.is_unread = self._take(), False
        delta.cached_tokens = min(self.started.cached_tokens, len(self.request.prompt))
        if delta.completion_tokens == len(delta.token_ids):
            delta.prompt_logprobs = self.started.prompt_scores
        return delta

    def _catch_up(self) -> None:
        if backlog := self._backlog:
            self._delta.token_ids += backlog
            self._texts += map(self._detokenizer.add, backlog)
            backlog.clear()

    def _take(self) -> Delta:
        self._catch_up()
        delta = self._delta
        delta.text, self._texts = "".join(self._texts), []
        delta.completion_tokens += len(delta.token_ids)
        if self._reader:
            delta.tool_calls, self._calls = self._reader.calls[self._calls :], len(self._reader.calls)
        self._delta = Delta(self.index, self.request, completion_tokens=delta.completion_tokens)
        return delta
