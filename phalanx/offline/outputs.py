"""vLLM's result shapes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from phalanx.offline.adapters import LoRARequest
from phalanx.offline.params import SamplingParams
from phalanx.protos import inference_pb2 as pb


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: LoRARequest | None = None
    reasoning: str | None = None
    """From `LLM.chat`, the model's thought, which is then no part of `text`. vLLM has no such field."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool = True
    metrics: None = None
    lora_request: LoRARequest | None = None
    num_cached_tokens: int | None = None
    weights_id: str = ""
    """Names the weights that answered, and the adapter. vLLM has no such field."""


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    weights_id: str = ""
    finished: bool = True


@dataclass
class ScoringOutput:
    score: float


@dataclass
class ScoringRequestOutput:
    request_id: str
    outputs: ScoringOutput
    prompt_token_ids: list[int]
    weights_id: str = ""
    finished: bool = True


def scored_token_ids(response: pb.GenerateResponse, prompt: Sequence[int]) -> Iterator[int]:
    """The tokens whose text `request_output` needs."""
    if response.prompt_logprobs:
        yield from prompt
    for completion in (response, *response.others):
        if completion.logprobs:
            yield from completion.token_ids
        for entry in (*completion.logprobs, *completion.prompt_logprobs):
            yield from entry.top_token_ids


def request_output(
    response: pb.GenerateResponse,
    text: str | None,
    prompt: list[int],
    params: SamplingParams,
    adapter: LoRARequest | None,
    pieces: Mapping[int, str],
) -> RequestOutput:
    pieces = pieces if params.detokenize else {}
    scores = None
    if params.prompt_logprobs is not None:
        scores = [None, *_logprobs(prompt[1:], response.prompt_logprobs, pieces)]
    outputs = [_completion(completion, params, adapter, pieces) for completion in (response, *response.others)]
    return RequestOutput(
        response.request_id,
        text,
        prompt,
        scores,
        outputs,
        lora_request=adapter,
        num_cached_tokens=response.usage.cached_tokens,
        weights_id=response.weights_id,
    )


def _completion(
    response: pb.GenerateResponse, params: SamplingParams, adapter: LoRARequest | None, pieces: Mapping[int, str]
) -> CompletionOutput:
    scored, stop = params.logprobs is not None, response.WhichOneof("stop_reason")
    return CompletionOutput(
        index=response.index,
        text=response.text if params.detokenize else "",
        token_ids=list(response.token_ids),
        cumulative_logprob=sum(entry.logprob for entry in response.logprobs) if scored else None,
        logprobs=_logprobs(response.token_ids, response.logprobs, pieces) if scored else None,
        finish_reason=response.finish_reason,
        stop_reason=getattr(response, stop) if stop else None,
        lora_request=adapter,
        reasoning=response.reasoning if params.detokenize and response.reasoning else None,
    )


def _logprobs(
    token_ids: Sequence[int], entries: Sequence[pb.TokenLogprobs], pieces: Mapping[int, str]
) -> list[dict[int, Logprob]]:
    """At each position the token that stands there comes first, and then the likeliest."""
    positions = []
    for token_id, entry in zip(token_ids, entries, strict=True):
        position = {token_id: Logprob(entry.logprob, entry.rank, pieces.get(token_id))}
        for rank, (other, logprob) in enumerate(zip(entry.top_token_ids, entry.top_logprobs, strict=True), 1):
            position[other] = Logprob(logprob, rank, pieces.get(other))
        positions.append(position)
    return positions
