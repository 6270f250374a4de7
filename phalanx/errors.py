"""The one family of errors that Phalanx raises on purpose. Their messages are whole, and need no traceback."""


class PhalanxError(Exception):
    """The base of the family."""


class ConfigError(PhalanxError):
    """A flag, a model or an address cannot be used."""


class InvalidRequestError(PhalanxError):
    """The request is wrong, and will be wrong again."""


class UnavailableError(PhalanxError):
    """The server is starting, stopping or without shards. Another try may work."""


class OverloadedError(PhalanxError):
    """The queue is full."""


class QuarantinedError(PhalanxError):
    """The request crashed the shards repeatedly, even when run alone."""


class UnauthenticatedError(PhalanxError):
    """The API key is missing or wrong."""


class DeadlineError(PhalanxError):
    """The caller's deadline passed."""


def first_line(error: BaseException) -> str:
    """The headline of another library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
