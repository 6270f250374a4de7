"""Reads a request's JSON, within limits."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, from_json
from starlette.requests import Request

from phalanx.errors import DeadlineError, InvalidRequestError, OverloadedError
from phalanx.scheduler.api.frontends import Frontends
from phalanx.scheduler.api.http.connection import patience_s
from phalanx.scheduler.api.http.errors import FieldError, TooLargeError
from phalanx.scheduler.api.http.params import CONSTRAINT_PARAM, param_of

Model = TypeVar("Model", bound=BaseModel)

MAX_BYTES = 32 << 20
MAX_DEPTH = 64
MAX_VALUES = 1_100_000
MAX_CONTAINERS_AND_KEYS = 300_000
_MAX_DIGITS = 100
_MAX_HELD_BYTES = 256 << 20
_SMALL_BYTES = 64 << 10
_LEAST_BYTES_PER_S = 64 << 10
_LONGEST_PAUSE_S = 30

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class Bodies:
    def __init__(self, frontends: Frontends) -> None:
        self._frontends = frontends
        self._held_bytes = 0

    @contextlib.asynccontextmanager
    async def read(self, request: Request, validate: Callable[[Any], Model]) -> AsyncIterator[Model]:
        """The body counts against the limit on all bodies until the block ends. Refusals in it get their `param`."""
        _check_size(int(request.headers.get("content-length", 0)))
        data, size = bytearray(), 0
        now = asyncio.get_running_loop().time
        due = now() + patience_s(self._frontends.flags)
        try:
            try:
                async with asyncio.timeout_at(due) as deadline:
                    async for chunk in request.stream():
                        size += len(chunk)
                        self._held_bytes += len(chunk)
                        _check_size(size)
                        # Small bodies have room of their own, so that large ones cannot shut them out.
                        if self._held_bytes > _MAX_HELD_BYTES * (1 if size > _SMALL_BYTES else 2):
                            raise OverloadedError("Too many large requests are being read; try later.")
                        data += chunk
                        # What came quickly earns no right to stall, or 31 MiB would be held for minutes.
                        deadline.reschedule(min(due + size / _LEAST_BYTES_PER_S, now() + _LONGEST_PAUSE_S))
            except TimeoutError:
                raise DeadlineError(f"The body came too slowly, and was given up after {size:,} bytes.") from None
            # Parsing costs far less for each byte than the tokenising that off_loop's measure is made for.
            request.state.cost = size // 16
            body = await self._frontends.off_loop(request.state.cost, lambda: _parse(data, validate))
            # A gateway hears of a bad grammar only from a replica, once the body is gone.
            request.scope[CONSTRAINT_PARAM] = param_of("constraint", body)
            try:
                yield body
            except InvalidRequestError as error:
                if not isinstance(error, FieldError):
                    error.field = param_of(error.field or "", body)
                raise
        finally:
            self._held_bytes -= size


class Shape:
    """Measures JSON in pieces. The parser holds the GIL, for a time that follows these counts and not the size."""

    def __init__(self) -> None:
        self._escape = self._digits = b""
        self._in_string = 0
        self._depth = self._values = self._containers_and_keys = 0

    def add(self, chunk: bytes) -> None:
        plain = (self._escape + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if plain.endswith(b"\\") else b""
        parts = plain.split(b'"')
        bare = b"".join(parts[self._in_string :: 2]).translate(_DIGITS_TO_ZERO)
        self._in_string ^= (len(parts) - 1) % 2

        self._values += bare.count(b",")
        _at_most(self._values, MAX_VALUES, "values")
        brackets = bare.translate(None, _NOT_BRACKETS)
        self._containers_and_keys += len(brackets) + 2 * bare.count(b":")
        _at_most(self._containers_and_keys // 2, MAX_CONTAINERS_AND_KEYS, "arrays, objects and keys")
        depths = list(itertools.accumulate((1 if byte in b"[{" else -1 for byte in brackets), initial=self._depth))
        _at_most(max(depths), MAX_DEPTH, "levels of nesting")
        self._depth = depths[-1]
        digits = self._digits + bare
        if b"0" * (_MAX_DIGITS + 1) in digits:
            raise InvalidRequestError(f"The body has a number of over {_MAX_DIGITS} digits.")
        self._digits = digits[-_MAX_DIGITS:]


def _at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InvalidRequestError(f"The body has over {limit:,} {what}.")


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise TooLargeError(f"The body is over {MAX_BYTES >> 20} MiB.")


def _parse(data: bytearray, validate: Callable[[Any], Model]) -> Model:
    shape = Shape()
    for start in range(0, len(data), _SMALL_BYTES):
        shape.add(bytes(data[start : start + _SMALL_BYTES]))
    try:
        value = from_json(data, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise InvalidRequestError(f"The body is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidRequestError("The body must be a JSON object.")
    try:
        return validate(value)
    except ValidationError as error:
        found = [(_path(value, detail), detail["msg"]) for detail in error.errors(include_url=False)]
    # Each member of a union has its own complaint, and the deepest is from the member that was meant.
    path = max((path for path, _ in found if path.startswith(found[0][0])), key=len)
    reasons = dict.fromkeys(reason[0].lower() + reason[1:] for where, reason in found if where == path)
    raise FieldError(path, f"is wrong: {', or '.join(reasons)}")


def _path(value: Any, detail: ErrorDetails) -> str:
    """Such as messages[0].role. pydantic's own location also has the names of union members."""
    path = ""
    for key in detail["loc"]:
        if isinstance(value, list) and isinstance(key, int):
            path, value = f"{path}[{key}]", value[key]
        elif isinstance(value, dict) and (key in value or (detail["type"], key) == ("missing", detail["loc"][-1])):
            path, value = f"{path}.{key:.40}", value.get(key)
    return path.removeprefix(".")
