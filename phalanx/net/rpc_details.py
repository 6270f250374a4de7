"""An error's google.rpc details."""

import re
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from phalanx import errors

_KEY = "grpc-status-details-bin"
_LONGEST_TEXT, _LONGEST_BYTES = 600, 1000
"""A status travels in headers, three times over and escaped, and clients drop a call whose headers pass 8 KiB."""
_INPUTS = ("messages", "token_ids", "tokenized", "text", "prompt")
_POOLED = {"input": ("inputs", "token_inputs", "tokenized"), "query": ("queries",)}


def describe(error: errors.PhalanxError, code: grpc.StatusCode, request: Any) -> tuple[str, tuple[str, bytes]]:
    """The status's text, and its entry of the trailing metadata."""
    text = str(error)[:_LONGEST_TEXT].encode(errors="replace")[:_LONGEST_BYTES].decode(errors="ignore")
    reason = re.sub("(?<=.)(?=[A-Z])", "_", type(error).__name__.removesuffix("Error")).upper()
    details: list[Any] = [error_details_pb2.ErrorInfo(reason=reason, domain="phalanx")]
    if isinstance(error, errors.InvalidRequestError) and request and (path := _find(error.field or "", request)):
        details.append(error_details_pb2.BadRequest(field_violations=[{"field": path, "description": text}]))
    if isinstance(error, errors.OverloadedError | errors.UnavailableError):
        details.append(error_details_pb2.RetryInfo(retry_delay={"seconds": 1}))
    status = status_pb2.Status(code=code.value[0], message=text)
    for detail in details:
        status.details.add().Pack(detail)
    return text, (_KEY, status.SerializeToString())


def _find(field: str, request: Any) -> str:
    """The path of the scheduler's field in the caller's own message."""
    given = {found.name for found, _ in request.ListFields()}
    if field == "prompt":
        field = next((name for name in _INPUTS if name in given), field)
    field = next((name for name in _POOLED.get(field, ()) if name in given), field)
    name, fields = re.split(r"\W", field)[0], request.DESCRIPTOR.fields_by_name
    if name in fields:
        return field
    for outer in {"sampling", "sampling_params", "chat", "params"}.intersection(fields):
        inner = getattr(request, outer)
        if name in inner.DESCRIPTOR.oneofs_by_name:
            return f"{outer}.{inner.WhichOneof(name)}"
        if name in inner.DESCRIPTOR.fields_by_name:
            return f"{outer}.{field}"
    return ""
