"""One request's tokens, as its caller sees them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from phalanx.errors import InvalidRequestError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.engine import Started, Token
from phalanx.scheduler.request import Request
from phalanx.scheduler.text.detokenizer import Detokenizer, hidden_ids
from phalanx.scheduler.text.replies.reader import Part, ReplyReader
from phalanx.scheduler.text.replies.stops import StopStrings
from phalanx.scheduler.text.tokenizer import Tokenizer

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
    parts: list[Part] = field(default_factory=list)
    """Thought, text and calls in their order, if the reply can have more than text."""
    finish_reason: str = ""
    stop_reason: str | int | None = None
    """The request's stop string or stop token that ended it."""
    completion_tokens: int = 0
    """So far, in all."""
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    """Those of the completion so far that came before anything but thought did."""

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "thought")

    @property
    def tool_calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call"]


class Output:
    """Tokens are added as they come, and taken in deltas of any number."""

    def __init__(
        self,
        index: int,
        request: Request,
        tokenizer: Tokenizer,
        reader: ReplyReader | None,
        markers: Collection[str] = (),
    ) -> None:
        sampling = request.sampling
        self.index = index
        self.request = request
        self.started = Started(0, 0, [])
        self.is_unread = False
        """For its reader to set. Taking a delta clears it."""
        self._reader = reader
        self.begins_in_thought = bool(reader and reader.is_in_thought)
        hidden = hidden_ids(tokenizer, markers, sampling.skip_special_tokens)
        self._detokenizer = Detokenizer(tokenizer, request.prompt, hidden)
        self._stops = StopStrings(sampling.stop, sampling.include_stop_str_in_output)
        if reader:
            reader.stops = self._stops
        self._is_plain = not (sampling.stop or self._reader or sampling.logprobs is not None)
        self._delta, self._texts, self._reasoning_tokens = Delta(index, request), list[str](), 0
        self._backlog: list[int] = []
        """Tokens that are not in the delta yet. If their text cannot end the completion, it is made when wanted."""
        # This leaves the same text held back as the first server had.
        if self.extend(request.resumed):
            raise InvalidRequestError(
                "resume_token_ids has a stop string, so the completion is over.", "resume_token_ids"
            )
        self._take()

    @property
    def finish_reason(self) -> str:
        """Until the last delta has been taken."""
        return self._delta.finish_reason

    def add(self, token: Token) -> str:
        """Returns the finish reason, if this is the end."""
        self._catch_up()
        return self._add(*token)

    def extend(self, token_ids: Sequence[int]) -> int:
        """Takes tokens that have no finish reason. If a stop string ends the completion, returns how many count."""
        if self._is_plain:
            self._backlog += token_ids
            if len(self._backlog) > _LONGEST_BACKLOG:
                self._catch_up()
            return 0
        for count, token_id in enumerate(token_ids, start=1):
            if self._add(token_id, None, ""):
                return count
        return 0

    def take(self) -> Delta:
        delta, self.is_unread = self._take(), False
        delta.cached_tokens = min(self.started.cached_tokens, len(self.request.prompt))
        if delta.completion_tokens == len(delta.token_ids):
            delta.prompt_logprobs = self.started.prompt_scores
        return delta

    def _add(self, token_id: int, logprobs: pb.Logprobs | None, reason: str) -> str:
        sampling, delta = self.request.sampling, self._delta
        delta.token_ids.append(token_id)
        if logprobs is not None:
            delta.logprobs.append(logprobs)
        text = "" if reason == "stop" and not sampling.include_stop_str_in_output else self._detokenizer.add(token_id)
        count = delta.completion_tokens + len(delta.token_ids)
        self._stops.is_active = count > sampling.min_tokens
        if reader := self._reader:
            reader.add(text, is_last=bool(reason))
            if reader.is_thinking:
                self._reasoning_tokens = count
        else:
            self._texts.append(self._stops.add(text, is_last=bool(reason)))
        if self._stops.found is not None:
            reason, delta.stop_reason = "stop", self._stops.found
        elif reason == "stop" and token_id in sampling.stop_token_ids:
            delta.stop_reason = token_id
        delta.finish_reason = "tool_calls" if reason == "stop" and reader and reader.calls else reason
        return delta.finish_reason

    def _catch_up(self) -> None:
        if backlog := self._backlog:
            self._delta.token_ids += backlog
            self._texts.append(self._detokenizer.extend(backlog))
            backlog.clear()

    def _take(self) -> Delta:
        self._catch_up()
        delta = self._delta
        delta.text, self._texts = "".join(self._texts), []
        delta.completion_tokens += len(delta.token_ids)
        if self._reader:
            delta.parts, delta.reasoning_tokens = self._reader.take_parts(), self._reasoning_tokens
            delta.text = "".join(part.text for part in delta.parts if part.kind == "text")
        self._delta = Delta(self.index, self.request, completion_tokens=delta.completion_tokens)
        return delta
