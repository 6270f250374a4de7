"""Errors on the wire. A gateway raises what the replica raised, so its caller gets the same status."""

from phalanx import errors
from phalanx.protos import fleet_pb2 as pb

_ERRORS: dict[pb.FailureKind, type[errors.PhalanxError]] = {
    pb.FAILURE_KIND_INVALID: errors.InvalidRequestError,
    pb.FAILURE_KIND_UNAVAILABLE: errors.UnavailableError,
    pb.FAILURE_KIND_OVERLOADED: errors.OverloadedError,
    pb.FAILURE_KIND_QUARANTINED: errors.QuarantinedError,
    pb.FAILURE_KIND_NOT_FINITE: errors.NotFiniteError,
}
_LONGEST = 4000


def write_failure(number: int, error: Exception) -> pb.Failure:
    for kind, known in _ERRORS.items():
        if isinstance(error, known):
            field = getattr(error, "field", None) or ""
            return pb.Failure(number=number, kind=kind, message=_as_utf8(str(error)), field=_as_utf8(field))
    return pb.Failure(number=number, message="A replica failed to run the request; its log has the cause.")


def read_failure(failure: pb.Failure) -> Exception:
    """A kind of error from a later version is a reason to try another replica. A bug is not: it would happen again."""
    if failure.kind == pb.FAILURE_KIND_UNSPECIFIED:
        return RuntimeError(failure.message)
    if failure.kind == pb.FAILURE_KIND_INVALID:
        return errors.InvalidRequestError(failure.message, failure.field or None)
    return _ERRORS.get(failure.kind, errors.UnavailableError)(failure.message)


def _as_utf8(text: str) -> str:
    """A message may quote half of a surrogate pair, which protobuf refuses."""
    return text[:_LONGEST].encode(errors="replace").decode()
