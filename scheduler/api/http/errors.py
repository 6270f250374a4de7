"""The HTTP status of each error, and its shape in OpenAI's API and in Anthropic's."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from phalanx import errors
from phalanx.scheduler.api.http.encoding import encode

_LONGEST_MESSAGE = 1000


class FieldError(errors.InvalidRequestError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}.", field)


class TooLargeError(errors.InvalidRequestError):
    """The body is over the limit."""


STATUSES: dict[type, tuple[int, str]] = {
    errors.InvalidRequestError: (400, "invalid_request_error"),
    errors.QuarantinedError: (400, "quarantined_error"),
    errors.UnauthenticatedError: (401, "authentication_error"),
    errors.ForbiddenError: (403, "permission_error"),
    errors.NotFoundError: (404, "not_found_error"),
    errors.DeadlineError: (408, "timeout_error"),
    TooLargeError: (413, "invalid_request_error"),
    errors.OverloadedError: (429, "rate_limit_error"),
    errors.NotFiniteError: (500, "not_finite_error"),
    errors.UnavailableError: (503, "unavailable_error"),
}
_ANTHROPIC_TYPES = {400: "invalid_request_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


def is_overflow(error: Exception) -> bool:
    """Whether a prompt was refused for being longer than the context."""
    return isinstance(error, errors.InvalidRequestError) and str(error).startswith(
        "This model's maximum context length"
    )


def error_body(error: Exception) -> dict[str, Any]:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        kind = "not_found_error" if status == 404 else "invalid_request_error"
    elif known := next((STATUSES[base] for base in type(error).__mro__ if base in STATUSES), None):
        (status, kind), message = known, str(error)
    else:
        status, kind, message = 500, "server_error", "The server failed; its log has the cause."
    field = error.field if isinstance(error, errors.InvalidRequestError) else None
    return {"error": {"message": message[:_LONGEST_MESSAGE], "type": kind, "param": field, "code": status}}


def anthropic_error_body(error: Exception) -> dict[str, Any]:
    said = error_body(error)["error"]
    if is_overflow(error):
        # Anthropic's clients know an overflow by these words, and shorten the conversation.
        said["message"] = f"prompt is too long. {said['message']}"
    return {"type": "error", "error": said | {"type": _ANTHROPIC_TYPES.get(said["code"], said["type"])}}


def error_response(error: Exception, path: str = "") -> Response:
    body = (anthropic_error_body if path.startswith("/v1/messages") else error_body)(error)
    status = body["error"]["code"]
    headers = error.headers if isinstance(error, HTTPException) else _HEADERS.get(status)
    return Response(encode(body), status, headers, "application/json")
