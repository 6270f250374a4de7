"""The one family of errors that Phalanx raises on purpose. Their messages are whole, and need no traceback."""

import contextlib
from collections.abc import Iterator


class PhalanxError(Exception):
    """The base of the family."""


class ConfigError(PhalanxError):
    """A flag, a model or an address cannot be used."""


class InvalidRequestError(PhalanxError):
    """The request is wrong, and will be wrong again."""

    def __init__(self, message: str = "", field: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        """The field at fault, if it is known."""


class NotFoundError(InvalidRequestError):
    """The request names a model that is not served here, or a stored response."""


class UnavailableError(PhalanxError):
    """The server is starting, stopping, asleep or without shards. Another try may work."""


class OverloadedError(PhalanxError):
    """The queue is full."""


class QuarantinedError(PhalanxError):
    """The request crashed the shards repeatedly, even when run alone."""


class NotFiniteError(PhalanxError):
    """The model's logits, or its vector, for the request are NaN or infinite."""


class UnauthenticatedError(PhalanxError):
    """The API key is missing or wrong."""


class ForbiddenError(PhalanxError):
    """The call comes from a web page that the server was not told to allow."""


class DeadlineError(PhalanxError):
    """The caller's deadline passed."""


def require(holds: bool, name: str, value: object, rule: str, field: str = "") -> None:
    """Refuses the request unless `holds`. The field at fault defaults to the last word of `name`."""
    if not holds:
        shown = f"{value:g}" if isinstance(value, float) else value
        raise InvalidRequestError(f"{name} is {shown}; it must be {rule}.", field or name.rpartition(" ")[2])


@contextlib.contextmanager
def about(field: str) -> Iterator[None]:
    """Names the field in any refusal that does not."""
    try:
        yield
    except InvalidRequestError as error:
        error.field = error.field or field
        raise


def first_line(error: BaseException) -> str:
    """The headline of another library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
