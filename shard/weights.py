"""Reads slices of a safetensors checkpoint."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from phalanx import hub
from phalanx.errors import ConfigError

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


def find_weights(model: str, revision: str, folder: str, progress: hub.Progress) -> list[Path]:
    """The checkpoint's files: from `folder` if they are all there, and otherwise from the model's own source."""
    files = _list_files(lambda name: path if (path := Path(folder, name)).is_file() else None)
    if isinstance(files, str):
        files = _list_files(lambda name: hub.fetch(model, revision or None, name, progress))
    if isinstance(files, str):
        raise ConfigError(f"The model {model!r} has no {files}; Phalanx reads safetensors checkpoints.")
    return files


def _list_files(find: Callable[[str], Path | None]) -> list[Path] | str:
    """The files, or the name of one that is missing."""
    names = [_SINGLE]
    if index := find(_INDEX):
        try:
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ConfigError(f"{index} is not a safetensors index; download it again.") from None
    files = []
    for name in names:
        if not (path := find(name)):
            return name
        files.append(path)
    return files


class Checkpoint:
    """Files are mapped, so only the pages of the slices that are read come from disk."""

    is_dummy = False
    """Whether it makes up every float tensor that it is asked for."""

    def __init__(self, files: list[Path], progress: hub.Progress) -> None:
        self._progress = progress
        self._read: set[str] = set()
        self._files: dict[str, Any] = {}
        for path in files:
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"{path} is damaged or incomplete ({error}); download it again.") from None
            self._files.update(dict.fromkeys(file.keys(), file))

    def has(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: tuple[int, ...], *ranges: range, integers: bool = False) -> Tensor:
        """Part of a tensor that must have `shape`, with a range for each leading dimension. It may be a view."""
        if name not in self._files:
            raise ConfigError(f"The checkpoint lacks {name}, which its config.json calls for.")
        stored = self._files[name].get_slice(name)
        if tuple(stored.get_shape()) != shape:
            raise ConfigError(f"{name} has shape {stored.get_shape()}, and config.json calls for {list(shape)}.")
        if stored.get_dtype() not in (("I32", "I64") if integers else _FLOAT_TYPES):
            raise ConfigError(f"{name} is stored as {stored.get_dtype()}, which its config.json does not call for.")
        self._read.add(name)
        self._progress(len(self._read), len(self._files))
        part: Tensor = stored[tuple(slice(r.start, r.stop) for r in ranges) or slice(None)]
        return part
