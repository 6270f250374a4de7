"""What the OpenAPI page says of responses. Nothing is built from these; tests hold the real responses to them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from phalanx.scheduler.api.http.openai.chats import ChatToolCall


class _Shape(BaseModel):
    model_config = ConfigDict(defer_build=True, extra="forbid")


class PromptDetails(_Shape):
    cached_tokens: int


class Usage(_Shape):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class PromptLogprob(_Shape):
    logprob: float
    rank: int
    decoded_token: str


class _AboutPrompt(_Shape):
    prompt_logprobs: list[dict[str, PromptLogprob] | None] | None = None
    prompt_token_ids: list[int] | None = None


class _Choice(_Shape):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None
    token_ids: list[int] | None = None
    seed: int | None = None


class _Reply(_Shape):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: Usage
    service_tier: None
    kv_transfer_params: None


class CompletionLogprobs(_Shape):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_AboutPrompt, _Choice):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(_Reply):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class TopLogprob(_Shape):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(_Shape):
    content: list[TokenLogprob]


class AssistantMessage(_Shape):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: list[ChatToolCall] | None = None


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(_AboutPrompt, _Reply):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ModelCard(_Shape):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int


class ModelList(_Shape):
    object: Literal["list"]
    data: list[ModelCard]


class Tokenized(_Shape):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(_Shape):
    prompt: str


class Version(_Shape):
    version: str


class Error(_Shape):
    message: str
    type: str
    param: str | None
    code: int


class ErrorResponse(_Shape):
    error: Error
    type: Literal["error"] | None = None


class Response(_Shape):
    """As in OpenAI's Responses API. It also repeats the request's settings."""

    model_config = ConfigDict(extra="allow")

    id: str
    object: Literal["response"]
    status: Literal["completed", "incomplete"]
    output: list[dict[str, Any]]
    usage: dict[str, Any]


class AnthropicMessage(_Shape):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[dict[str, Any]]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: dict[str, int]


class TokenCount(_Shape):
    input_tokens: int


class InputUsage(_Shape):
    prompt_tokens: int
    total_tokens: int


class _PooledReply(_Shape):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: InputUsage


class EmbeddingItem(_Shape):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(_PooledReply):
    object: Literal["list"]
    data: list[EmbeddingItem]


class ScoreItem(_Shape):
    object: Literal["score"]
    index: int
    score: float


class ScoreList(_PooledReply):
    object: Literal["list"]
    data: list[ScoreItem]


class RerankResult(_Shape):
    index: int
    relevance_score: float
    document: dict[Literal["text"], str] | None = None


class Reranked(_PooledReply):
    results: list[RerankResult]


class Updated(_Shape):
    success: Literal[True]
    message: str
    weights_id: str


class IsSleeping(_Shape):
    is_sleeping: bool
