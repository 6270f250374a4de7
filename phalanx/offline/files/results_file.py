"""The output file of a batch: results in the input's order, from which a later run can resume after any interrupt.

A result that finishes ahead of its turn waits in a pending file. Each result is in the output or the pending file at
every moment, so an interrupt needs no clean-up. The output is changed in place and never replaced by a rename, since
the caller may have it open.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, Protocol

from phalanx.errors import ConfigError
from phalanx.scheduler.frontend.variant import base_id

PENDING_SUFFIX = ".phalanx-pending"
_PENDING_LINE = re.compile(rb"(\d+) ([^\0]+\n)")
_DESCRIPTOR = re.compile(r"/dev/(stdout$|stderr$|fd/)|/proc/")

Record = dict[str, Any]
Identify = Callable[[Record, int], int | None]
"""Maps a saved record and its place in the file to its entry's index, or to None for a failure, which is run again."""


class Records(Protocol):
    """One format of results."""

    def record(self, index: int, outcome: Any) -> Record: ...

    def complaint(self, record: Record) -> str:
        """What to report on standard error about a record, if anything."""


class ForeignError(ConfigError):
    """The output holds something other than this run's results. An `Identify` raises this error."""


class SameWeights:
    """Keeps the results of two models out of one file, even if the two models have the same name.

    Lines may name different adapters, so an adapter is compared only with that of the lines that name the same one.
    """

    def __init__(self) -> None:
        self._bases: set[str] = set()
        self._by_model: dict[str, set[str]] = {}

    def keep(self, weights_id: object, model: str = "") -> None:
        # Earlier releases named weights by a sample of them, in 16 digits, which no server gives any more.
        if isinstance(weights_id, str) and len(weights_id) > 16:
            self._bases.add(base_id(weights_id))
            self._by_model.setdefault(model, set()).add(weights_id)

    def check(self, weights_id: object, model: str = "") -> None:
        """Call this for each new result, before the result is written."""
        found = str(weights_id)
        for own, kept in ((base_id(found), self._bases), (found, self._by_model.get(model))):
            if weights_id and kept and own not in kept:
                raise ForeignError(f"it was made with the weights {min(kept)}, and the server has {own}")


def digest(value: Any, digits: int) -> str:
    """Ignores the order of keys and the spacing. Results store digests, so this must not change between releases."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:digits]


class Results:
    """Writes records in order, to an output that cannot be read back."""

    def __init__(self, output: BinaryIO) -> None:
        self.output = output
        self.kept: set[int] = set()
        self.is_resumed = False
        self.ready = 0
        """Every entry before this one has its result."""
        self._placed = 0
        self._waiting: dict[int, bytes] = {}

    def add(self, index: int, record: Record) -> None:
        self._waiting[index] = f"{json.dumps(record, ensure_ascii=False)}\n".encode(errors="backslashreplace")
        self._advance()
        self._store(index)

    def finish(self) -> None:
        """Call this once every entry has its result."""
        self._place()

    def _advance(self) -> None:
        while self.ready in self._waiting:
            self.ready += 1

    def _store(self, index: int) -> None:
        self._place()

    def _place(self) -> None:
        self.output.writelines(self._waiting.pop(index) for index in range(self._placed, self.ready))
        self.output.flush()
        self._placed = self.ready


class _ResultsFile(Results):
    def __init__(self, output: BinaryIO, pending_path: str) -> None:
        super().__init__(output)
        self._pending_path = pending_path
        self._pending_bytes = self._placed_bytes = 0
        self._has_tail = False
        self._tail: list[int] = []
        """The results that the output has after its first gap or failure."""
        self._tail_end = 0

    def load(self, start: bytes, identify: Identify) -> None:
        """Reads the output and the pending file, and changes neither."""
        self.output.seek(0)
        lines = ((number, text) for number, text in enumerate(self.output, 1) if text.strip())
        for place, (number, text) in enumerate(lines):
            self.is_resumed = True
            if _is_torn(text, start, is_first=not place):
                break
            if (index := _index_of(text, place, identify, f"its line {number}")) in self.kept:
                raise ForeignError(f"its line {number} repeats a result")
            if index == place == self._placed and text.endswith(b"\n"):
                self._placed, self._placed_bytes = place + 1, self.output.tell()
            elif index is not None:
                self._waiting[index] = text.rstrip() + b"\n"
                self._tail.append(index)
            if index is not None:
                self.kept.add(index)
        self._has_tail = self.output.tell() > self._placed_bytes
        self._tail_end = max(self._tail, default=-1) + 1
        if os.path.exists(self._pending_path):
            self._load_pending(identify)
        self.ready = self._placed
        self._advance()

    def finish(self) -> None:
        self._place()
        if os.path.exists(self._pending_path):
            os.fsync(self.output.fileno())
            os.unlink(self._pending_path)

    def _load_pending(self, identify: Identify) -> None:
        with open(self._pending_path, "rb") as pending:
            # What follows a torn line can be computed again.
            while found := _PENDING_LINE.fullmatch(pending.readline()):
                self.is_resumed, self._pending_bytes = True, pending.tell()
                index = _index_of(found[2], int(found[1]), identify, f"a line of {self._pending_path}")
                if index is not None and index not in self.kept:
                    self.kept.add(index)
                    self._waiting[index] = found[2]

    def _store(self, index: int) -> None:
        # The tail stays where it is until all of it can be written back.
        can_place = index < self.ready and self.ready >= self._tail_end
        if self._has_tail or not can_place:
            # The folder may take no new file. The result then waits in memory, and only an interrupt loses it.
            with contextlib.suppress(OSError):
                self._save([index])
        if can_place:
            self._place()

    def _place(self) -> None:
        if self._has_tail:
            if self._tail:
                self._save(self._tail, sync=True)
            self.output.truncate(self._placed_bytes)
            self._has_tail = False
        super()._place()

    def _save(self, indexes: list[int], sync: bool = False) -> None:
        mode = os.fstat(self.output.fileno()).st_mode & 0o666
        with open(self._pending_path, "ab", opener=lambda path, flags: os.open(path, flags, mode)) as pending:
            if pending.tell() > self._pending_bytes:
                pending.truncate(self._pending_bytes)
            pending.writelines(b"%d %b" % (index, self._waiting[index]) for index in indexes)
            pending.flush()
            if sync:
                os.fsync(pending.fileno())
            self._pending_bytes = pending.tell()


def _parse(text: bytes) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _is_torn(text: bytes, start: bytes, is_first: bool) -> bool:
    # A power cut can leave zeros in place of the last bytes.
    head = text.rstrip(b"\0")[: len(start)]
    return not text.endswith(b"\n") and start.startswith(head) and bool(head or not is_first) and _parse(text) is None


def _index_of(text: bytes, place: int, identify: Identify, where: str) -> int | None:
    if not isinstance(record := _parse(text), dict):
        raise ForeignError(f"{where} is not a result")
    try:
        return identify(record, place)
    except ForeignError as error:
        raise ForeignError(f"{where} {error}") from None


@contextlib.contextmanager
def open_results(target: str | None, start: bytes, identify: Identify) -> Iterator[Results]:
    """Every record begins with `start`, which tells a half-written record from an unrelated file of one line."""
    try:
        if target is None or target == "-":
            yield Results(sys.stdout.buffer)
        elif _DESCRIPTOR.match(target) or (os.path.exists(target) and not os.path.isfile(target)):
            with open(target, "ab") as output:
                yield Results(output)
        else:
            pending_path = os.path.realpath(target) + PENDING_SUFFIX
            # Deleting the output is how to start again.
            if not os.path.exists(target) and os.path.exists(pending_path):
                os.unlink(pending_path)
            with open(target, "a+b") as output:
                _lock(output, target)
                results = _ResultsFile(output, pending_path)
                results.load(start, identify)
                yield results
    except ForeignError as error:
        raise ConfigError(
            f"{target} does not hold the results of this run: {error}. It is unchanged; name another --output-file, "
            "or delete it to start again."
        ) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ConfigError(f"Cannot write {error.filename or target or 'the results'}: {error.strerror}.") from None


def _lock(output: BinaryIO, target: str) -> None:
    try:
        fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(f"Another run is writing {target}; wait for it, or name another --output-file.") from None
    except OSError:
        # Some network file systems have no locks.
        pass
