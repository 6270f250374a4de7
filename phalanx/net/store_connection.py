"""A pipelined connection to Valkey or Redis, with a bound on the size of each reply and on each wait."""

import contextlib
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import redis
from redis.connection import parse_url

SILENCE_S = 3.0
"""A store that says nothing for this long is down."""

_BATCH_BYTES, _BATCH_COMMANDS = 1 << 20, 256
"""Two batches are in flight, so the store works on one while this process reads the other."""
_READ_BYTES = 256 << 10
_LINE_BYTES = 1024
_ELEMENT_BYTES = 8
"""What the parser allocates for each element as soon as an array is announced."""

Tag = TypeVar("Tag")


class Command(NamedTuple, Generic[Tag]):
    tag: Tag
    """Comes back with the reply."""
    words: Sequence[bytes | memoryview | int]
    sent_bytes: int = 0
    reply_bytes: int = 0
    """The most that the reply may take beyond one line."""


class WrongType:
    """The reply for a name that holds something other than a hash."""


class OversizedReplyError(Exception):
    def __init__(self, tag: object = None) -> None:
        self.tag = tag


class _MeteredSocket:
    """Shows the parser each of a reply's headers only if what it announces fits the allowance.

    The parser would buffer a value of any size, and allocate an array of any length while it holds the GIL.
    """

    def __init__(self, inner: socket.socket, check: Callable[[], None]) -> None:
        self.allowance = _LINE_BYTES
        self._inner, self._file, self._check = inner, inner.makefile("rb"), check
        self._payload = 0
        """The bytes before the next header."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def recv_into(self, buffer: bytearray) -> int:
        self._check()
        if self._payload:
            count = self._file.readinto1(memoryview(buffer)[: self._payload])
            self._payload -= count
            return count
        if not (line := self._file.readline(_LINE_BYTES)).endswith(b"\n") and len(line) < _LINE_BYTES:
            return 0
        kind, number = line[:1], line[1:-2]
        if not line.endswith(b"\r\n") or line.count(b"\r") > 1 or kind not in b"+-:$*":
            raise redis.InvalidResponse
        announced = 0
        if kind in b"$*" and number != b"-1":
            if not number.isdigit():
                raise redis.InvalidResponse
            announced = int(number) + 2 if kind == b"$" else int(number) * _ELEMENT_BYTES
        self.allowance -= len(line) + announced
        if self.allowance < 0:
            raise OversizedReplyError
        self._payload = announced if kind == b"$" else 0
        buffer[: len(line)] = line
        return len(line)

    def recv(self, size: int) -> bytes:
        """For the parser that redis uses without hiredis."""
        return bytes(memoryview(buffer := bytearray(size))[: self.recv_into(buffer)])

    def close(self) -> None:
        self._file.close()
        self._inner.close()


class StoreConnection:
    """For one thread at a time. It connects when it is used, and drops the socket after any error."""

    def __init__(self, url: str, check: Callable[[], None] = lambda: None) -> None:
        """`check` is called throughout a reply, and raises to end the wait."""
        options = parse_url(url)
        options |= {"socket_timeout": SILENCE_S, "socket_connect_timeout": SILENCE_S, "socket_read_size": _READ_BYTES}
        self._connection = options.pop("connection_class", redis.Connection)(**options | {"protocol": 2})
        self._socket: _MeteredSocket | None = None
        connect = self._connection._connect

        def connect_metered() -> _MeteredSocket:
            self._socket = _MeteredSocket(connect(), check)
            return self._socket

        self._connection._connect = connect_metered

    @property
    def is_open(self) -> bool:
        return self._socket is not None

    def ask(self, commands: Iterable[Command[Tag]]) -> Iterator[tuple[Tag, object]]:
        """Takes commands only as there is room for them. Any error of the store's but `WrongType` is raised."""
        try:
            awaited: list[tuple[Tag, int]] = []
            for batch in _batches(commands):
                self._connection.send_packed_command(self._connection.pack_commands(each.words for each in batch))
                yield from self._replies(awaited)
                awaited = [(each.tag, each.reply_bytes) for each in batch]
            yield from self._replies(awaited)
        except BaseException:
            self.close()
            raise

    def run(self, commands: Iterable[Sequence[bytes | int]]) -> None:
        for _ in self.ask(Command(None, words) for words in commands):
            pass

    def close(self) -> None:
        self._socket = None
        with contextlib.suppress(OSError):
            self._connection.disconnect()

    def _replies(self, awaited: Iterable[tuple[Tag, int]]) -> Iterator[tuple[Tag, object]]:
        for tag, reply_bytes in awaited:
            assert self._socket
            self._socket.allowance = reply_bytes + _LINE_BYTES
            try:
                reply = self._connection.read_response()
            except OversizedReplyError:
                raise OversizedReplyError(tag) from None
            except redis.ResponseError as error:
                if not str(error).startswith("WRONGTYPE"):
                    raise
                reply = WrongType
            yield tag, reply


def explain(error: Exception) -> str:
    """Why the store could not be used. Never in its own words, since those can quote a password."""
    match error:
        case redis.AuthenticationError():
            return "it refuses the password in --kv-store, or wants one"
        case redis.exceptions.OutOfMemoryError():
            return "it is full; give it the maxmemory-policy allkeys-lru"
        case redis.TimeoutError():
            return f"it was silent for {SILENCE_S:g} s"
        case redis.ConnectionError():
            cause = error.__cause__ or error.__context__
            return (cause.strerror if isinstance(cause, OSError) else None) or "it closed the connection"
        case redis.ResponseError():
            return f"it refused a command, with a {type(error).__name__}"
        case redis.InvalidResponse() | OversizedReplyError():
            return "it does not answer as Valkey or Redis does"
        case OSError():
            return f"the KV mirror could not be used: {error.strerror or error}"
    return type(error).__name__


def _batches(commands: Iterable[Command[Tag]]) -> Iterator[list[Command[Tag]]]:
    batch, size = [], 0
    for command in commands:
        batch.append(command)
        size += command.sent_bytes + command.reply_bytes
        if size >= _BATCH_BYTES or len(batch) == _BATCH_COMMANDS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
