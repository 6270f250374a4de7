"""Where each tensor lies in a file of safetensors or of torch.save."""

import functools
import json
import math
import mmap
import os
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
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
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "C64": torch.complex64,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_BUFFER_BYTES = 1 << 18
"""Small enough to stay in a core's cache between the read and the hash."""


class ChangedError(ConfigError):
    """The files do not hold the weights that they did. The message is the end of a sentence that says how."""


@dataclass(frozen=True)
class File:
    path: Path
    """Where it was when it was opened."""
    fd: int

    @property
    def link(self) -> Path:
        """Opens the same file wherever it is now. Other processes share `fd`, and so its position."""
        return Path(f"/proc/self/fd/{self.fd}")

    def map(self, start: int, stop: int) -> memoryview:
        """Its pages leave the process with the last view of them."""
        if os.fstat(self.fd).st_size < stop:
            raise self._cut_short()
        first = start - start % mmap.ALLOCATIONGRANULARITY
        return memoryview(mmap.mmap(self.fd, stop - first, access=mmap.ACCESS_COPY, offset=first))[start - first :]

    def read(self, start: int, stop: int) -> Iterator[memoryview]:
        """Each part is overwritten by the next. Through a mapping, a file that is cut short would end the process."""
        view = memoryview(bytearray(min(_BUFFER_BYTES, stop - start)))
        while start < stop:
            if not (count := os.preadv(self.fd, [view[: stop - start]], start)):
                raise self._cut_short()
            yield view[:count]
            start += count

    def _cut_short(self) -> ChangedError:
        return ChangedError(f"{self.path} was cut short while it was being read")


@dataclass(frozen=True)
class Stored:
    file: File
    offset: int
    layout: Tensor
    """On the meta device, unless the file cannot be mapped and this is the tensor itself."""

    @property
    def description(self) -> str:
        layout = self.layout
        return f"{layout.dtype} {list(layout.shape)} {'' if layout.is_contiguous() else layout.stride()}"

    def span(self) -> memoryview:
        """Its bytes, on a mapping of their own. That follows later writes to the file, so keep only copies of it."""
        if not self.span_bytes:
            return memoryview(b"")
        if self.layout.is_meta:
            return self.file.map(self.offset, self.offset + self.span_bytes)
        return self.layout.as_strided([self.span_bytes // self.layout.itemsize], [1]).view(torch.uint8).numpy().data

    def view(self, span: memoryview) -> Tensor:
        layout = self.layout
        if not span:
            return torch.empty(layout.shape, dtype=layout.dtype)
        # Through the storage, since the offset need not be a multiple of the element size.
        storage = torch.frombuffer(span, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=layout.dtype).set_(storage, 0, layout.shape, layout.stride())

    def read(self, start: int, stop: int) -> Iterable[memoryview]:
        """Some of its span, in parts."""
        if self.layout.is_meta:
            return self.file.read(self.offset + start, self.offset + stop)
        return [self.span()[start:stop]]

    @functools.cached_property
    def span_bytes(self) -> int:
        """From its first element to the end of its last."""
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
    with file.link.open("rb") as opened, safe_open(file.link, "np") as checked:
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
    with file.link.open("rb") as opened:
        is_archive = opened.read(2) == b"PK"
    try:
        # What torch wrote before 1.6 has no offsets, and an archive that was packed again may be compressed.
        can_map = is_archive and _is_plain(file.link)
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(file.link, "meta" if can_map else "cpu", weights_only=True)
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
