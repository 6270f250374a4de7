"""Builds each prompt's result record, and matches saved records to their prompts when a run resumes."""

import bisect
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from google.protobuf.json_format import MessageToDict

from phalanx.client import Client
from phalanx.errors import InvalidRequestError, PhalanxError
from phalanx.offline.batches.grpc_transport import GrpcTransport
from phalanx.offline.batches.run_loop import run_requests
from phalanx.offline.files.prompt_entry import IDS, model_of, own_fields
from phalanx.offline.files.prompt_file import Entry
from phalanx.offline.files.results_file import ForeignError, Record, SameWeights, digest
from phalanx.protos import inference_pb2 as pb

START = b'{"line": '
_WINDOW = 64
_LABELS = ("line", *IDS, "extra")


class PromptResults:
    def __init__(self, entries: Sequence[Entry], settings: Mapping[str, Any]) -> None:
        self._entries = entries
        # Unset flags stay out of the digest, so that a flag added by a later release leaves saved results valid.
        given = {name: value for name, value in settings.items() if value is not None and value is not False}
        self._settings = digest(given, 8)
        self._older_lengths: dict[int, Any] = {}
        self._weights = SameWeights()

    def record(self, index: int, outcome: pb.GenerateResponse | PhalanxError) -> Record:
        fingerprint = {"fingerprint": f"{digest(self._entries[index][1], 16)}-{self._settings}"}
        if isinstance(outcome, PhalanxError):
            return self._label(index) | {"error": str(outcome)} | fingerprint
        self._weights.check(outcome.weights_id, model_of(self._entries[index][1]))
        first = {"text": "", **MessageToDict(outcome, preserving_proto_field_name=True)}
        for completion in (first, *first.get("others", ())):
            completion.setdefault("text", "")
            completion.pop("request_id", None)
            # This count depends on what else the server has run, and results should be repeatable.
            completion["usage"].pop("cached_tokens", None)
        return self._label(index) | first | fingerprint

    def complaint(self, record: Record) -> str:
        return str(record.get("error", ""))

    def identify(self, record: Record, place: int) -> int | None:
        is_failure = "error" in record and record.keys() <= {*_LABELS, "error", "fingerprint"}
        is_answer = "text" in record and isinstance(record.get("usage"), dict)
        if not isinstance(line := record.get("line"), int) or not (is_failure or is_answer):
            raise ForeignError("is not a result of phalanx generate")
        if is_failure and "fingerprint" in record:
            return None
        # An array can have many entries on one line.
        index = place if self._line(place) == line else bisect.bisect_left(self._entries, line, key=lambda e: e[0])
        other = ForeignError(f"answers another prompt than the input has on line {line}")
        if self._line(index) != line:
            raise other
        if is_failure:
            return None
        if "fingerprint" in record:
            entry, _, settings = str(record["fingerprint"]).partition("-")
            if entry != digest(self._entries[index][1], 16):
                raise other
            if settings != self._settings:
                raise ForeignError("was made with other flags or another model")
        else:
            if digest({name: record[name] for name in _LABELS if name in record}, 16) != digest(self._label(index), 16):
                raise other
            self._older_lengths[index] = record["usage"].get("prompt_tokens")
        self._weights.keep(record.get("weights_id"), model_of(self._entries[index][1]))
        return index

    def check_older(self, connect: Callable[[], Client], request_of: Callable[[int], Any]) -> None:
        """Matches the results of earlier releases, which have no fingerprint, to their prompts by token count."""

        def requests() -> Iterator[tuple[int, pb.TokenizeRequest]]:
            for index in self._older_lengths:
                if isinstance(request := request_of(index), InvalidRequestError):
                    raise self._other_prompt(index)
                if not request.sampling.truncate_prompt_tokens:
                    names = pb.TokenizeRequest.DESCRIPTOR.fields_by_name
                    yield index, pb.TokenizeRequest(**{f.name: v for f, v in request.ListFields() if f.name in names})

        if not self._older_lengths:
            return
        finished = run_requests(lambda: GrpcTransport(connect, "Tokenize"), requests(), _WINDOW)
        with contextlib.closing(finished):
            for index, outcome in finished:
                # A failure to tokenise, as when an image is gone, does not show that the saved result is wrong.
                if not isinstance(outcome, PhalanxError) and len(outcome.token_ids) != self._older_lengths[index]:
                    raise self._other_prompt(index)

    def _line(self, index: int) -> int | None:
        return self._entries[index][0] if index < len(self._entries) else None

    def _other_prompt(self, index: int) -> ForeignError:
        return ForeignError(f"its result for line {self._entries[index][0]} answers another prompt")

    def _label(self, index: int) -> Record:
        line, entry = self._entries[index]
        own = own_fields(entry)
        return {"line": line, **{name: own.pop(name) for name in IDS if name in own}, **({"extra": own} if own else {})}
