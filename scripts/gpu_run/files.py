"""Text that is read and written as it appears, so that a run that is killed has lost none of it."""

import contextlib
import os
import queue
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

MAX_FILE_BYTES = 15 << 20

_DRAIN_S = 2
_GAP = b"\n[The middle of this file was dropped, to keep it small.]\n"


class BoundedFile:
    """When full, it keeps its first and last quarters: how the run began, and what happened last."""

    def __init__(self, path: Path, max_bytes: int = MAX_FILE_BYTES) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._head = b""
        path.touch()

    def set_head(self, text: str) -> None:
        """Replaces the text above all that `write` was given. The file is renamed into place, so a kill loses none."""
        body = self._path.read_bytes()[len(self._head) :]
        self._head = text.encode(errors="replace")[: self._max_bytes // 8]
        (draft := self._path.with_suffix(".new")).write_bytes(self._head + body)
        draft.replace(self._path)

    def write(self, text: str) -> None:
        data, quarter = text.encode(errors="replace"), self._max_bytes // 4
        if self._path.stat().st_size + len(data) <= self._max_bytes:
            with self._path.open("ab") as file:
                file.write(data)
            return
        content = self._path.read_bytes() + data
        with self._path.open("r+b") as file:
            file.write(content[:quarter] + _GAP + content[-quarter:])
            file.truncate()


class Terminal:
    """Writes from a thread, since a pipe that nobody reads would otherwise keep the runner from its deadline."""

    def __init__(self) -> None:
        self._texts: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._drain, daemon=True)
        self._thread.start()

    def write(self, text: str) -> None:
        self._texts.put(text)

    def close(self) -> None:
        self._texts.put(None)
        self._thread.join(_DRAIN_S)

    def _drain(self) -> None:
        # Not through sys.stdout, whose lock the interpreter needs in order to exit.
        with contextlib.suppress(OSError):
            for text in iter(self._texts.get, None):
                data = text.encode(errors="replace")
                while data:
                    data = data[os.write(1, data) :]


class Follower:
    """Reads the files in a folder that match some patterns. It holds them open, as a test deletes its servers' logs."""

    def __init__(self, folder: Path, patterns: Sequence[str]) -> None:
        self._folder = folder
        self._patterns = patterns
        self._files: dict[Path, BinaryIO] = {}
        self._unfinished: dict[Path, bytes] = {}

    def read(self, is_last: bool = False) -> Iterator[tuple[Path, str]]:
        """The new lines. One that has no end yet is held back until the last read."""
        for pattern in self._patterns:
            with contextlib.suppress(OSError):
                for path in self._folder.glob(pattern):
                    if path not in self._files:
                        self._files[path] = path.open("rb")
        for path, file in self._files.items():
            # Bounded, so that a step that prints without end cannot hold up the runner.
            *lines, rest = (self._unfinished.pop(path, b"") + file.read(MAX_FILE_BYTES // 4)).split(b"\n")
            if rest and (is_last or len(rest) > MAX_FILE_BYTES // 4):
                lines.append(rest)
            else:
                self._unfinished[path] = rest
            yield from ((path, line.decode(errors="replace")) for line in lines)

    def close(self) -> None:
        for file in self._files.values():
            file.close()


def read_end(path: Path, max_bytes: int = 200_000) -> str:
    with path.open("rb") as file:
        skipped = file.seek(max(0, path.stat().st_size - max_bytes))
        return ("[The start is left out.]\n" if skipped else "") + file.read(max_bytes).decode(errors="replace")
