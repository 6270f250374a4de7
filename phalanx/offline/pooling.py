"""`LLM.embed` and `LLM.score`. Inputs go to the server in parcels, because a call costs more than a short text."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from phalanx.client.pooling import embed_request, score_request
from phalanx.errors import InvalidRequestError, PhalanxError
from phalanx.offline.calls import ServerCalls
from phalanx.offline.outputs import EmbeddingOutput, EmbeddingRequestOutput, ScoringOutput, ScoringRequestOutput
from phalanx.offline.prompts import list_prompts, one_for_each, read_images, read_prompt
from phalanx.offline.refusals import BadArgumentError, as_bad_argument, refuse_others

_PARCEL_INPUTS = 32
_PARCEL_SIZE = 1 << 20
"""Characters or tokens."""


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """None leaves a setting as the model's folder has it."""

    dimensions: int | None = None
    use_activation: bool | None = None
    """Whether a vector is normalised, and whether a reranker's logit goes through its activation."""
    normalize: bool | None = None
    """For vectors, the same as `use_activation`."""
    truncate_prompt_tokens: int | None = None
    prompt_name: str | None = None
    """One of the model's prompts, such as "query". vLLM has no such field."""


PoolingParamsList = PoolingParams | Sequence[PoolingParams] | None


class Entry(NamedTuple):
    value: Any
    """A text, a list of token ids, or a query and its document."""
    options: dict[str, Any]


def read_truncation(tokens: int | None, tokenization_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """vLLM takes the limit as an argument, or among the tokenizer's arguments."""
    given = dict(tokenization_kwargs or {})
    options = {name: given.pop(name, None) for name in ("truncate_prompt_tokens", "truncation_side")}
    cuts, most = given.pop("truncation", False), given.pop("max_length", None)
    refuse_others(given, {"add_special_tokens": (True,)})
    if tokens is not None or cuts:
        options["truncate_prompt_tokens"] = (most or -1) if tokens is None else tokens
    return options


def embed_entries(prompts: Any, params: Any, truncation: Mapping[str, Any]) -> list[Entry]:
    listed, entries = list_prompts(prompts), []
    for index, (prompt, own) in enumerate(zip(listed, _list_params(params, len(listed)), strict=True)):
        with as_bad_argument(index):
            text, token_ids = read_prompt(prompt)
            if read_images(prompt):
                raise InvalidRequestError("It has an image, and only text is embedded.")
        options = {
            "dimensions": own.dimensions,
            "normalize": own.use_activation if own.normalize is None else own.normalize,
            "prompt_name": own.prompt_name,
            "cache_salt": prompt.get("cache_salt") if isinstance(prompt, Mapping) else None,
        }
        entries.append(Entry(text if token_ids is None else token_ids, options | _cut(own, truncation)))
    return entries


def score_entries(queries: Any, documents: Any, params: Any, truncation: Mapping[str, Any]) -> list[Entry]:
    queries, documents = _texts(queries), _texts(documents)
    if len(queries) not in (1, len(documents)):
        raise BadArgumentError(
            f"There are {len(queries):,} queries and {len(documents):,} documents; give one query, or one for each."
        )
    pairs = zip(queries * len(documents) if len(queries) == 1 else queries, documents, strict=True)
    listed = _list_params(params, len(documents))
    if any(own.dimensions or own.prompt_name for own in listed):
        raise BadArgumentError("dimensions and prompt_name are for embed, and not for score.")
    return [
        Entry(pair, {"use_activation": own.use_activation} | _cut(own, truncation))
        for pair, own in zip(pairs, listed, strict=True)
    ]


class Pooler:
    def __init__(self, calls: ServerCalls, max_queued_requests: int) -> None:
        self._calls = calls
        self._parcel_inputs = min(_PARCEL_INPUTS, max_queued_requests)

    def embed(self, entries: Sequence[Entry], models: Sequence[str], bar: Any) -> list[EmbeddingRequestOutput]:
        return [
            EmbeddingRequestOutput(
                response.request_id,
                EmbeddingOutput(list(each.values)),
                list(each.prompt_token_ids),
                response.weights_id,
            )
            for response in self._run("Embed", entries, models, bar)
            for each in response.embeddings
        ]

    def score(self, entries: Sequence[Entry], models: Sequence[str], bar: Any) -> list[ScoringRequestOutput]:
        return [
            ScoringRequestOutput(
                response.request_id, ScoringOutput(each.score), list(each.prompt_token_ids), response.weights_id
            )
            for response in self._run("Score", entries, models, bar)
            for each in response.scores
        ]

    def _run(self, method: str, entries: Sequence[Entry], models: Sequence[str], bar: Any) -> list[Any]:
        """A response for each parcel, in order."""

        def request(parcel: range) -> Any:
            values, options = [entries[index].value for index in parcel], entries[parcel[0]].options
            try:
                if method == "Embed":
                    return embed_request(values, options, models[parcel[0]])
                queries, documents = zip(*values, strict=True)
                return score_request(queries, documents, options, models[parcel[0]])
            except InvalidRequestError as error:
                return error

        def send(parcels: Sequence[range]) -> tuple[dict[int, Any], tuple[range, PhalanxError] | None]:
            responses = dict[int, Any]()
            window = max(2 * self._calls.window // self._parcel_inputs, 4)
            with contextlib.closing(self._calls.outcomes(method, enumerate(map(request, parcels)), window)) as outcomes:
                for number, outcome in outcomes:
                    if isinstance(outcome, PhalanxError):
                        return responses, (parcels[number], outcome)
                    responses[number] = outcome
                    bar.update(len(parcels[number]))
            return responses, None

        responses, failure = send(list(self._parcels(entries, models)))
        if failure:
            # The server counts within the parcel, so its inputs are sent singly to find the one at fault.
            if isinstance(failure[1], InvalidRequestError) and len(failure[0]) > 1:
                failure = send([range(index, index + 1) for index in failure[0]])[1] or failure
            parcel, error = failure
            where = f"Prompt {parcel[0]}" if len(parcel) == 1 else f"Prompts {parcel[0]} to {parcel[-1]}"
            raise self._calls.explain(error, f"{where}: ")
        return [responses[number] for number in range(len(responses))]

    def _parcels(self, entries: Sequence[Entry], models: Sequence[str]) -> Iterator[range]:
        """Neighbours share a parcel if they have the same form, options and model."""
        start, size, previous = 0, 0, None
        for index, ((value, options), model) in enumerate(zip(entries, models, strict=True)):
            own = sum(map(len, value)) if isinstance(value, tuple) else len(value)
            is_full = index - start == self._parcel_inputs or size + own > _PARCEL_SIZE
            if index and (is_full or (type(value), options, model) != previous):
                yield range(start, index)
                start, size = index, 0
            size, previous = size + own, (type(value), options, model)
        if entries:
            yield range(start, len(entries))


def _cut(params: PoolingParams, truncation: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in truncation.items() if value is not None}
    return {"truncate_prompt_tokens": params.truncate_prompt_tokens, **given}


def _list_params(given: Any, count: int) -> list[PoolingParams]:
    return one_for_each(PoolingParams() if given is None else given, count, "pooling_params", PoolingParams)


def _texts(prompts: Any) -> list[str]:
    texts = []
    for index, prompt in enumerate(list_prompts(prompts)):
        with as_bad_argument(index):
            if (text := read_prompt(prompt)[0]) is None or read_images(prompt):
                raise InvalidRequestError("score takes only text.")
        texts.append(text)
    return texts
