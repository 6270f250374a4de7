"""Makes the requests for embeddings, scores and rankings from Python values."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from phalanx.client.field_types import RULES, check_type
from phalanx.client.messages import Request, message_of
from phalanx.errors import InvalidRequestError
from phalanx.protos import inference_pb2 as pb

Texts = str | Iterable[str]
Inputs = Texts | Sequence[int] | Iterable[Sequence[int]]
"""One or more texts, or one or more lists of the model's token ids."""

_PARAMS = {field.name for field in pb.PoolingParams.DESCRIPTOR.fields}


def embed_request(inputs: Inputs, options: Mapping[str, Any], model: str | None = None) -> pb.EmbedRequest:
    listed = _listed("inputs", inputs)
    if not listed or isinstance(listed[0], str):
        return _request(pb.EmbedRequest, options, model, inputs=listed)
    lists = [listed] if isinstance(listed[0], numbers.Integral) else listed
    for index, token_ids in enumerate(lists):
        check_type(f"inputs[{index}]", token_ids, RULES["token_ids"])
    return _request(pb.EmbedRequest, options, model, token_inputs=[{"token_ids": token_ids} for token_ids in lists])


def score_request(
    queries: Texts, documents: Texts, options: Mapping[str, Any], model: str | None = None
) -> pb.ScoreRequest:
    texts = {"queries": _listed("queries", queries), "documents": _listed("documents", documents)}
    return _request(pb.ScoreRequest, options, model, **texts)


def rerank_request(
    query: str, documents: Texts, options: Mapping[str, Any], model: str | None = None
) -> pb.RerankRequest:
    return _request(pb.RerankRequest, options, model, query=query, documents=_listed("documents", documents))


def _request(kind: type[Request], options: Mapping[str, Any], model: str | None, **inputs: Any) -> Request:
    params = message_of(pb.PoolingParams, **{name: options[name] for name in _PARAMS.intersection(options)})
    others = {name: value for name, value in options.items() if name not in _PARAMS and value is not None}
    return message_of(kind, **{"model": model, **others, **inputs, "params": params})


def _listed(name: str, given: Any) -> list[Any]:
    if isinstance(given, str):
        return [given]
    if isinstance(given, bytes | Mapping) or not isinstance(given, Iterable):
        raise InvalidRequestError(f"{name} is {given!r:.80}; it must be a string or a list.")
    return list(given.tolist() if hasattr(given, "tolist") else given)
