"""The body of each route. These models check only types, because `Sampling` checks the ranges for every API."""

from collections.abc import Sequence
from typing import Any, cast

from pydantic import Field

from phalanx.errors import InvalidRequestError
from phalanx.formats.chat_content import parts_of, text_of
from phalanx.scheduler.api.http.errors import FieldError
from phalanx.scheduler.api.http.openai.chats import ChatFields, ChatTurn
from phalanx.scheduler.api.http.openai.constraints import ConstraintFields
from phalanx.scheduler.api.http.openai.fields import Body, Fields, Int32, Items, TokenIds
from phalanx.scheduler.api.http.openai.sampling_fields import SamplingFields
from phalanx.scheduler.frontend.prompts import Prompt
from phalanx.scheduler.text.conversation import Conversation


class StreamOptions(Fields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationRequest(SamplingFields, ConstraintFields, Body):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    request_id: str | None = Field(None, description="Used if there is no X-Request-Id header.")

    def prompts(self) -> Sequence[Prompt]:
        raise NotImplementedError

    def sampling(self) -> dict[str, Any]:
        return super().sampling() | {"constraint": self.constraint()}


class ResumableRequest(GenerationRequest):
    resume_token_ids: TokenIds | None = Field(
        None, description="Carries on a stream that broke: the token_ids received so far. Send its seed too."
    )

    def resumed(self) -> Sequence[int]:
        return self.resume_token_ids or ()


class CompletionRequest(ResumableRequest):
    prompt: str | TokenIds | Items[str] | Items[TokenIds] = Field(examples=["Once upon a time"])
    max_tokens: Int32 | None = Field(16, description="null sets no limit. 0 needs echo.")
    max_completion_tokens: Int32 | None = None
    echo: bool | None = None
    logprobs: int | None = None

    @property
    def only_echoes(self) -> bool:
        return bool(self.echo) and self._max_tokens == 0

    def prompts(self) -> Sequence[Prompt]:
        if not self.prompt:
            raise InvalidRequestError("The prompt is empty.", "prompt")
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        if self.resume_token_ids and not is_one and len(self.prompt) > 1:
            raise FieldError("resume_token_ids", "is for one completion; send only the prompt that it belongs to")
        return cast(Sequence[Prompt], [self.prompt] if is_one else self.prompt)

    @property
    def _max_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def _own_sampling(self) -> dict[str, Any]:
        # A prompt is scored by the step that draws its first token.
        own = {"logprobs": self.logprobs, "max_tokens": 1 if self.only_echoes else self._max_tokens}
        if self.echo and self.logprobs is not None:
            own["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        return own


class ChatRequest(ResumableRequest, ChatFields):
    messages: Items[ChatTurn]
    max_completion_tokens: Int32 | None = Field(None, description="Takes the place of max_tokens.")
    logprobs: bool | None = None
    top_logprobs: int | None = None
    echo: bool | None = Field(None, description="If the last message is the assistant's, the reply begins with it.")
    include_reasoning: bool | None = Field(None, description="false leaves the model's thought out of the reply.")

    def echoed(self) -> str:
        last = self.messages[-1]
        return text_of(parts_of(last.content, "")) if self.echo and last.role == "assistant" else ""

    def prompts(self) -> Sequence[Prompt]:
        return [self.conversation(self.messages)]

    def _own_sampling(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true")
        return {
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
            "max_tokens": self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
        }


class TokenizeRequest(Body, ChatFields):
    prompt: str | None = None
    messages: Items[ChatTurn] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    def input(self) -> str | Conversation:
        if self.messages is not None and self.prompt is None:
            return self.conversation(self.messages)
        if self.prompt is not None and self.messages is None:
            return self.prompt
        raise InvalidRequestError("Set one of prompt and messages.", "prompt")


class DetokenizeRequest(Body):
    tokens: TokenIds
