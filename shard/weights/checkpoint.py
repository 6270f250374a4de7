"""Reads slices of a checkpoint."""

import ctypes
import hashlib
import re
import zlib
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.formats import hub
from phalanx.shard.weights.formats import File, Stored, list_tensors

INTEGER_TYPES = (torch.int32, torch.int64)
_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_WINDOW_BYTES = 4 << 20
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda pad: 0)
_HARMLESS = (
    r"\.rotary_emb\.(inv_freq|cos_cached|sin_cached)$|\.(attn|attention)\.(masked_)?bias$|^v_head\."
    r"|\.(weight_shape|(input|output)_(scale(_ub)?|zero_point)|[qkv]_(scale|zero_point)|kv_scale|activation_scale)$"
)
"""Tables and masks that follow from the config, the value head that reinforcement learning leaves, and the scales of
activations and of the cache, which we do not quantise."""


class Checkpoint:
    """Only the pages of a slice come from disk, and they stay in the process no longer than the slice does."""

    is_dummy = False
    """Whether it makes up every float tensor that it is asked for."""

    def __init__(self, files: list[Path], progress: hub.Progress) -> None:
        self.unused = _HARMLESS
        """A pattern for the tensors that need not be read."""
        self._progress = progress
        self._read: set[str] = set()
        self._bytes_read = self._trimmed_at = 0
        self._files = [File(path) for path in files]
        self._tensors: dict[str, Stored] = {}
        for file in self._files:
            for name, stored in list_tensors(file).items():
                first = self._tensors.setdefault(name, stored)
                if first is not stored and first.sample() != stored.sample():
                    raise ConfigError(f"{first.file.path} and {file.path} hold different values of {name}.")

    @property
    def names(self) -> Collection[str]:
        return self._tensors.keys()

    def has(self, name: str) -> bool:
        return name in self._tensors

    def layout(self, name: str) -> Tensor:
        """A tensor of its shape and type, on the meta device."""
        if name not in self._tensors:
            raise ConfigError(f"The checkpoint lacks {name}, which its config.json calls for.")
        return self._tensors[name].layout

    def read(self, name: str, shape: tuple[int, ...], *ranges: range, dtypes: Collection[torch.dtype] = ()) -> Tensor:
        """Part of a tensor that must have `shape`, with a range for each leading dimension. It may be a view."""
        layout, stored = self.layout(name), self._tensors[name]
        if layout.shape != shape:
            raise ConfigError(f"{name} has shape {list(layout.shape)}, and config.json calls for {list(shape)}.")
        if layout.dtype not in (dtypes or _FLOAT_TYPES):
            raise ConfigError(f"{name} is stored as {layout.dtype}, which its config.json does not call for.")
        self._read.add(name)
        self._progress(len(self._read), len(self._tensors))

        index = tuple(slice(r.start, r.stop) for r in ranges)
        part = stored.view()[index]
        # What may be wasted grows with what is held, so a large model is seldom trimmed and has few copies made.
        spare = max(_WINDOW_BYTES, self._bytes_read // 16)
        if self._bytes_read - self._trimmed_at > spare:
            # glibc keeps the freed temporaries of earlier matrices, in holes that would add up to 0.4 of the slice.
            _trim_heap(0)
            self._trimmed_at = self._bytes_read
        self._bytes_read += part.nbytes
        if stored.offset % layout.itemsize == 0 and (part.is_contiguous() or layout.nbytes <= spare):
            return part
        if not part.dim():
            return part.clone()
        # Columns bring their whole rows into memory, so a window of rows is mapped at a time.
        copy = torch.empty(part.shape, dtype=part.dtype)
        step = max(1, spare // max(1, layout.stride(0) * layout.itemsize))
        for start in range(0, len(copy), step):
            copy[start : start + step] = stored.view()[index][start : start + step]
        return copy

    def fingerprint(self) -> str:
        """A hash of each tensor's name, type, shape and a sample of its values, however they are spread over files."""
        digest = hashlib.sha256()
        for name, stored in sorted(self._tensors.items()):
            digest.update(f"{name} {stored.layout.dtype} {list(stored.layout.shape)}".encode() + stored.sample())
        return digest.hexdigest()[:16]

    def has_changed(self) -> bool:
        return any(file.has_changed() for file in self._files)

    def refuse_unread(self) -> None:
        """For rank 0 once it has loaded, since that reads a part of every tensor that the model uses."""
        if names := [name for name in sorted(self._tensors.keys() - self._read) if not self._is_harmless(name)]:
            listed = ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
            raise ConfigError(f"The checkpoint has {listed}, which its config.json does not call for.")

    def _is_harmless(self, name: str) -> bool:
        stored = self._tensors[name]
        if re.search(self.unused, name):
            return True
        if name.endswith(".bias"):
            # GPTQ writes one for each matrix.
            return not stored.view().any()
        if name.removeprefix("language_model.") in ("lm_head.weight", "output.weight"):
            return any(_is_copy(stored, self._tensors[other]) for other in self._read)
        return False


def _is_copy(first: Stored, second: Stored) -> bool:
    """Judged by a few rows, and in either's precision."""
    if first.layout.shape != second.layout.shape:
        return False
    rows = range(0, len(first.layout), len(first.layout) // 16 + 1)
    return all(torch.allclose(first.view()[i].float(), second.view()[i].float(), 2**-7, 1e-6) for i in rows)


class DummyCheckpoint(Checkpoint):
    """Each value depends only on its tensor's name and its place there, so all ranks and all epochs agree."""

    is_dummy = True

    def __init__(self, progress: hub.Progress) -> None:
        super().__init__([], progress)

    def read(self, name: str, shape: tuple[int, ...], *ranges: range, dtypes: Collection[torch.dtype] = ()) -> Tensor:
        self._read.add(name)
        self._progress(len(self._read), 0)
        # Each row is the one before, moved along by a place: a rank draws a vector, and not the whole matrix.
        noise = torch.rand(sum(shape), generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))) * 2 - 1
        is_norm = len(shape) == 1 and not name.endswith(".bias")
        values: Tensor = (noise * shape[-1] ** -0.5 + is_norm).bfloat16()
        return values.as_strided(shape, [1] * len(shape))[tuple(slice(r.start, r.stop) for r in ranges)].contiguous()
