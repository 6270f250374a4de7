"""Between the messages of Embed, Score and Rerank and the scheduler's own types."""

from collections.abc import Iterable, Sequence
from typing import Any

from phalanx.errors import InvalidRequestError
from phalanx.protos import inference_pb2 as pb
from phalanx.scheduler.frontend.pooler import PoolCall, PoolOptions
from phalanx.scheduler.frontend.vectors import Vector


def read_options(message: pb.EmbedRequest | pb.ScoreRequest | pb.RerankRequest) -> PoolOptions:
    """The fields have the names of ours, and one that is not set has our default."""
    given = {field.name: value for part in (message, message.params) for field, value in part.ListFields()}
    return PoolOptions(**{name: given[name] for name in given.keys() & PoolOptions.__dataclass_fields__})


def read_inputs(message: pb.EmbedRequest) -> Sequence[str] | Sequence[Sequence[int]]:
    if message.inputs and message.token_inputs:
        raise InvalidRequestError("Set only one of inputs and token_inputs.", "token_inputs")
    return message.inputs or [each.token_ids for each in message.token_inputs]


def write_embeddings(call: PoolCall[Vector], vectors: Sequence[Vector]) -> pb.EmbedResponse:
    response = pb.EmbedResponse(**about_call(call))
    for vector, request in zip(vectors, call.requests, strict=True):
        response.embeddings.add(values=vector.tolist(), prompt_token_ids=request.prompt.tolist())
    return response


def write_scores(call: PoolCall[float], scores: Sequence[float], order: Iterable[int]) -> list[pb.DocumentScore]:
    return [pb.DocumentScore(index=i, score=scores[i], prompt_token_ids=call.token_ids(i)) for i in order]


def about_call(call: PoolCall[Any]) -> dict[str, Any]:
    return {"usage": pb.Usage(**call.record.counts()), "request_id": call.record.id, "weights_id": call.weights_id}
