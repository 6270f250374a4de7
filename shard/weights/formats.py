"""Where each tensor lies in a file of safetensors or of torch.save."""

import json
import math
import os
import re
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from phalanx.errors import ConfigError, first_line

_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_SAMPLES, _SAMPLE_BYTES = 4, 1024


class File:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = self._take_stamp()

    def has_changed(self) -> bool:
        return self._take_stamp() != self._stamp

    def check_unchanged(self) -> None:
        if self.has_changed():
            raise ConfigError(f"{self.path} changed while it was being read.")

    def _take_stamp(self) -> tuple[int, int] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Stored:
    file: File
    offset: int
    layout: Tensor
    """On the meta device, unless the file cannot be mapped and this is the tensor itself."""

    def view(self) -> Tensor:
        """On a mapping of its own, whose pages leave the process with the last view of it."""
        layout = self.layout
        if not layout.is_meta:
            return layout
        self.file.check_unchanged()
        data = torch.from_file(str(self.file.path), False, self.offset + self._bytes, dtype=torch.uint8)
        # Through the storage, since the offset need not be a multiple of the element size.
        storage = data.untyped_storage()[self.offset :]
        return torch.empty(0, dtype=layout.dtype).set_(storage, 0, layout.shape, layout.stride())

    def sample(self) -> bytes:
        """Its first and last bytes, and some between. Not through a mapping, which would read far ahead."""
        size = min(_SAMPLE_BYTES, self._bytes)
        starts = [(self._bytes - size) * index // (_SAMPLES - 1) for index in range(_SAMPLES)]
        if not self.layout.is_meta:
            data = self.layout.contiguous().view(-1).view(torch.uint8).numpy()
            return b"".join(data[start : start + size].tobytes() for start in starts)
        with self.file.path.open("rb", buffering=0) as file:
            return b"".join(os.pread(file.fileno(), size, self.offset + start) for start in starts)

    @property
    def _bytes(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.layout.shape, self.layout.stride(), strict=True))
        return (last + 1) * self.layout.itemsize if math.prod(self.layout.shape) else 0


def list_tensors(file: File) -> dict[str, Stored]:
    try:
        return _list_safetensors(file) if file.path.name.endswith(".safetensors") else _list_pickled(file)
    except PermissionError:
        raise ConfigError(f"Cannot read {file.path}: permission denied.") from None
    except (SafetensorError, OSError) as error:
        raise _damaged(file, first_line(error)) from None


def _list_safetensors(file: File) -> dict[str, Stored]:
    # The library checks the header against the file, and does not tell the offsets.
    with file.path.open("rb") as opened, safe_open(file.path, "np") as checked:
        size = int.from_bytes(opened.read(8), "little")
        header, names = json.loads(opened.read(size)), checked.keys()
    tensors = {}
    for name in names:
        entry = header[name]
        if entry["dtype"] not in _TYPES:
            raise ConfigError(f"{name} is stored as {entry['dtype']}, which is not supported.")
        layout = torch.empty(entry["shape"], dtype=_TYPES[entry["dtype"]], device="meta")
        tensors[name] = Stored(file, 8 + size + entry["data_offsets"][0], layout)
    return tensors


def _list_pickled(file: File) -> dict[str, Stored]:
    with file.path.open("rb") as opened:
        is_archive = opened.read(2) == b"PK"
    try:
        # What torch wrote before 1.6 has no offsets, and an archive that was packed again may be compressed.
        can_map = is_archive and _is_plain(file.path)
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(file.path, "meta" if can_map else "cpu", weights_only=True)
    except Exception as error:
        if called := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise ConfigError(f"{file.path} would run code ({called[1]}) if it were loaded, so it is not.") from None
        # torch's words for a broken pickle advise turning weights_only off.
        raise _damaged(file, "torch cannot read it") from None
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) and tensor.layout == torch.strided
        for name, tensor in content.items()
    ):
        raise ConfigError(f"{file.path} is not a dictionary of tensors.")
    tensors = {}
    for name, tensor in content.items():
        # torch's notes on serialization describe this attribute, under "Layout Control".
        start = tensor.untyped_storage()._checkpoint_offset if can_map else 0
        if start is None or tensor.is_meta != can_map:
            raise ConfigError(f"{file.path} has no values for {name}.")
        tensors[name] = Stored(file, start + tensor.storage_offset() * tensor.itemsize, tensor.detach())
    return tensors


def _is_plain(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return all(
            entry.compress_type == zipfile.ZIP_STORED
            and not (entry.filename.endswith("/byteorder") and archive.read(entry) != b"little")
            for entry in archive.infolist()
        )


def _damaged(file: File, reason: str) -> ConfigError:
    return ConfigError(f"{file.path} is damaged or incomplete ({reason}); download it again.")
