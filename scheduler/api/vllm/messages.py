"""Between the messages of VllmEngine's Generate and the scheduler's own types."""

from collections.abc import Iterable
from typing import Any

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from phalanx.errors import InvalidRequestError, require
from phalanx.protos import shard_pb2
from phalanx.scheduler.api.grpc.messages import read_sampling
from phalanx.scheduler.frontend.output import Delta
from phalanx.scheduler.frontend.prompts import Prompt
from phalanx.scheduler.sampling import Sampling

# What is known, not what is lacking, so that a field from a later smg-grpc-proto is refused too.
_REQUEST_FIELDS = {"request_id", "tokenized", "text", "sampling_params", "stream", "data_parallel_rank"}
_SAMPLING_FIELDS = {*Sampling.__dataclass_fields__, "json_schema", "json_object", "regex", "grammar", "choice"}
_HARMLESS = {"spaces_between_special_tokens", "grammar_from_first_token"}


def read_request(message: pb.GenerateRequest) -> tuple[Prompt, dict[str, Any]]:
    """The prompt, and the fields of `Sampling` that are set."""
    params = message.sampling_params
    _refuse_others(message, _REQUEST_FIELDS)
    _refuse_others(params, _SAMPLING_FIELDS | _HARMLESS)
    require(not message.data_parallel_rank, "data_parallel_rank", message.data_parallel_rank, "0, the only one")
    # The fields have the names of ours, and a zero means the default, but for skip_special_tokens.
    given = read_sampling(params) | {"skip_special_tokens": params.skip_special_tokens}
    prompt = message.tokenized.input_ids if message.HasField("tokenized") else message.text
    return prompt, {name: value for name, value in given.items() if name in Sampling.__dataclass_fields__}


def _refuse_others(message: Any, known: set[str]) -> None:
    for field, value in message.ListFields():
        is_empty = not (value.ListFields() if hasattr(value, "ListFields") else value)
        if field.name not in known and not is_empty:
            raise InvalidRequestError(f"{field.name} is not supported; leave it unset.", field.name)


def write_chunk(delta: Delta) -> pb.GenerateResponse:
    return pb.GenerateResponse(chunk=pb.GenerateStreamChunk(token_ids=delta.token_ids, **_shared_fields(delta)))


def write_complete(delta: Delta) -> pb.GenerateResponse:
    """In a stream it repeats the last chunk, as vLLM's does: callers add up the chunks."""
    stop = delta.stop_reason
    complete = pb.GenerateComplete(
        output_ids=delta.token_ids,
        finish_reason=delta.finish_reason,
        matched_token_id=stop if isinstance(stop, int) else None,
        matched_stop_str=stop if isinstance(stop, str) else None,
        **_shared_fields(delta),
    )
    return pb.GenerateResponse(complete=complete)


def _shared_fields(delta: Delta) -> dict[str, Any]:
    prompt, sampling = delta.request.prompt, delta.request.sampling
    fields = {
        "index": delta.index,
        "prompt_tokens": len(prompt),
        "completion_tokens": len(delta.token_ids),
        "cached_tokens": delta.cached_tokens,
    }
    if delta.logprobs:
        fields["output_logprobs"] = pb.OutputLogProbs(
            token_ids=delta.token_ids,
            token_logprobs=[entry.logprob for entry in delta.logprobs],
            top_logprobs=_write_tops(delta.logprobs) if sampling.logprobs else [],
        )
    is_first = 0 < len(delta.token_ids) == delta.completion_tokens
    if is_first and sampling.prompt_logprobs is not None:
        # The prompt's first token has an entry, and it is empty.
        fields["input_logprobs"] = pb.InputLogProbs(
            token_ids=prompt,
            token_logprobs=[{}, *({"value": entry.logprob} for entry in delta.prompt_logprobs)],
            top_logprobs=[{}, *_write_tops(delta.prompt_logprobs)] if sampling.prompt_logprobs else [],
        )
    return fields


def _write_tops(entries: Iterable[shard_pb2.Logprobs]) -> list[pb.TopLogProbs]:
    return [pb.TopLogProbs(token_ids=entry.top_token_ids, values=entry.top_logprobs) for entry in entries]
