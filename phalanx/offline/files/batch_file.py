"""OpenAI's batch files: checks each line, builds its result, and matches saved results to lines when a run resumes."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

from phalanx.errors import InvalidRequestError
from phalanx.offline.batches.http_transport import GONE, Failure, HttpCall, HttpResult
from phalanx.offline.files.prompt_file import Entry
from phalanx.offline.files.results_file import ForeignError, Record, SameWeights, digest

START = b'{"id": "batch_req_'
_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/score", "/v1/rerank")
_ID = re.compile("batch_req_([0-9a-f]{24})([0-9a-f]{8})")
"""Digests of the line and of the model's name, so that a result needs no field that OpenAI's lacks."""


class BatchFile:
    def __init__(self, entries: Sequence[Entry], model: str) -> None:
        self._entries = entries
        self._model = digest(model, 8)
        self._indexes: dict[str, int] = {}
        self._weights = SameWeights()
        self.problems: dict[int, str] = {}
        """Why each line that cannot be sent is wrong."""
        self.unsent: list[str] = []
        """A message for each line that failed only because the server was gone."""
        for index, (_, entry) in enumerate(entries):
            try:
                self._check(index, entry)
            except InvalidRequestError as error:
                self.problems[index] = str(error)

    def call(self, index: int) -> HttpCall:
        _, entry = self._entries[index]
        # A saved table has NaN for a gap. The field is dropped, because null would lift a completion's token limit.
        body = {k: v for k, v in entry["body"].items() if not (isinstance(v, float) and math.isnan(v))}
        return HttpCall("POST", entry["url"], body)

    def record(self, index: int, outcome: HttpResult | Failure) -> Record:
        line, entry = self._entries[index]
        response, error = None, None
        if isinstance(outcome, HttpResult):
            response = {"status_code": outcome.status, "request_id": outcome.request_id, "body": outcome.body}
            self._weights.check(_weights_of(response), self._named_model(index))
        if failure := outcome.failure() if isinstance(outcome, HttpResult) else outcome:
            error = {"code": failure.code, "message": failure.message, "line": line}
            if failure.code == GONE:
                self.unsent.append(failure.message)
        custom_id = entry.get("custom_id") if isinstance(entry, dict) else None
        return {
            "id": f"batch_req_{self._digest(index)}{self._model}",
            "custom_id": custom_id if isinstance(custom_id, str) else None,
            "response": response,
            "error": error,
        }

    def complaint(self, record: Record) -> str:
        return error["message"] if (error := record["error"]) and error["code"] != GONE else ""

    def identify(self, record: Record, place: int) -> int | None:
        found = _ID.fullmatch(str(record.get("id")))
        if not found or not {"custom_id", "response", "error"} <= record.keys():
            raise ForeignError("is not a result of phalanx run-batch")
        if record["error"] is not None:
            return None
        name = _shown(record["custom_id"])
        if (index := self._indexes.get(str(record["custom_id"]))) is None:
            raise ForeignError(f"has the custom_id {name}, which the input lacks")
        if found[1] != self._digest(index):
            raise ForeignError(f"answers another request than the input's {name}, on line {self._entries[index][0]}")
        if found[2] != self._model:
            raise ForeignError("was made by another model")
        self._weights.keep(_weights_of(record["response"]), self._named_model(index))
        return index

    def _named_model(self, index: int) -> str:
        return "" if index in self.problems else str(self._entries[index][1]["body"].get("model") or "")

    def _digest(self, index: int) -> str:
        _, entry = self._entries[index]
        return digest(index if index in self.problems else [entry["custom_id"], entry["url"], entry["body"]], 24)

    def _check(self, index: int, entry: Any) -> None:
        if isinstance(entry, InvalidRequestError):
            raise entry
        if not isinstance(entry, dict):
            raise InvalidRequestError(f"It is {_shown(entry)}; give an object with custom_id, method, url and body.")
        if not isinstance(custom_id := entry.get("custom_id"), str) or not custom_id:
            raise _wrong(entry, "custom_id", "a string that no other line has")
        if (first := self._indexes.setdefault(custom_id, index)) != index:
            raise InvalidRequestError(
                f"custom_id {_shown(custom_id)} is also on line {self._entries[first][0]}; give each line its own."
            )
        if str(entry.get("method", "POST")).upper() != "POST":
            raise _wrong(entry, "method", "POST")
        if entry.get("url") not in _ROUTES:
            raise _wrong(entry, "url", f"one of {', '.join(_ROUTES)}")
        if not isinstance(body := entry.get("body"), dict):
            raise _wrong(entry, "body", "an object")
        if body.get("stream"):
            raise InvalidRequestError(f"stream is {_shown(body['stream'])}, and a batch cannot stream; leave it out.")


def _weights_of(response: Any) -> Any:
    match response:
        case {"body": {"system_fingerprint": weights_id}}:
            return weights_id
    return None


def _wrong(entry: dict[str, Any], name: str, wanted: str) -> InvalidRequestError:
    found = f"{name} is {_shown(entry[name])}" if name in entry else f"It has no {name}"
    return InvalidRequestError(f"{found}; it must be {wanted}.")


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:80]
