"""Reads slices of a checkpoint."""

import ctypes
import re
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from phalanx.errors import ConfigError
from phalanx.formats import hub
from phalanx.host.pins import Pin
from phalanx.shard.weights.digests import Digests, digest_of
from phalanx.shard.weights.formats import File, Stored, list_tensors
from phalanx.shard.weights.indices import Indices, span_of

INTEGER_TYPES = (torch.int32, torch.int64)
FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_WINDOW_BYTES = 4 << 20
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda pad: 0)
_HARMLESS = "|".join(
    (
        # Tables and masks that follow from the config, and Transformer Engine's bookkeeping.
        r"\.rotary_emb\.((original_)?inv_freq|cos_cached|sin_cached)$",
        r"\.(attn|attention)\.(masked_)?bias$|\.(position_ids|causal_mask|_extra_state)$",
        # Scales of activations, which we do not quantise, and of a cache, which a 16-bit cache does not need.
        r"[._]((input|output)_((global_)?scale(_ub)?|zero_point)|activation_scale)$",
        r"\.(weight_shape|[qkv]_(scale|zero_point)|(kv|prob)_scale)$",
        # Further heads, which only read the last hidden state: for training, and for guessing later tokens.
        r"^(model\.)?(v_head|value_head|reward_head|score|classifier|medusa_heads?|mtp|mtp_layers)\.",
    )
)
"""Tensors that cannot change a model's output. Any other that the config does not call for suggests a wrong config."""
_OF_OTHER_MEDIA = (
    r"^(model\.)?((vision_tower|vision_model|visual|audio_tower|mm_projector|multi_modal_projector)\.|image_newline$)"
)
"""Text does not pass through these."""
_MAY_BE_INFINITE = r"\.(input|output)_(min|max)$"
"""The bounds of a clamp."""


class Checkpoint:
    """Only the pages of a slice come from disk, and they stay in the process no longer than the slice does."""

    is_dummy = False
    """Whether it makes up every float tensor that it is asked for."""

    def __init__(
        self, files: Pin | Sequence[Path], progress: hub.Progress, threads: int = 1, modules: Sequence[str] = ()
    ) -> None:
        """`threads` digest what is read.

        `modules` are the folders of the last files, whose tensors get names such as `2_Dense/linear.weight`.
        """
        self.unused = _HARMLESS
        """A pattern for the tensors that need not be read."""
        self.must_fit: torch.dtype | None = None
        """If set, a tensor is refused as it is read unless it is finite, and a matrix unless it is so in this type."""
        self._progress = progress
        self._read: set[str] = set()
        self._bytes_read = self._trimmed_at = 0
        pin = files if isinstance(files, Pin) else Pin.open(files)
        self._tensors: dict[str, Stored] = {}
        prefixes = [""] * (len(pin.paths) - len(modules)) + [f"{folder}/" for folder in modules]
        for file, prefix in zip(map(File, pin.paths, pin.file_fds), prefixes, strict=True):
            for name, stored in list_tensors(file).items():
                first = self._tensors.setdefault(prefix + name, stored)
                if first is not stored and _summary(first) != _summary(stored):
                    raise ConfigError(f"{first.file.path} and {file.path} hold different values of {name}.")
        self.digests = Digests(self._tensors, pin, threads)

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
        if layout.dtype not in (dtypes or FLOAT_TYPES):
            raise ConfigError(f"{name} is stored as {layout.dtype}, which its config.json does not call for.")
        self._read.add(name)
        self._progress(len(self._read), len(self._tensors))

        index = tuple(slice(r.start, r.stop) for r in ranges)
        part = stored.view(span := stored.span())[index]
        # What may be wasted grows with what is held, so a large model is seldom trimmed and has few copies made.
        spare = max(_WINDOW_BYTES, self._bytes_read // 16)
        if self._bytes_read - self._trimmed_at > spare:
            # glibc keeps the freed temporaries of earlier matrices, in holes that would add up to 0.4 of the slice.
            _trim_heap(0)
            self._trimmed_at = self._bytes_read
        self._bytes_read += part.nbytes
        if stored.offset % layout.itemsize == 0 and (part.is_contiguous() or layout.nbytes <= spare):
            return self._digested(name, span, part)
        if not part.dim():
            return self._digested(name, span, part).clone()
        # Columns bring their whole rows into memory, so a window of rows is mapped at a time.
        copy = torch.empty(part.shape, dtype=part.dtype)
        step = max(1, spare // max(1, layout.stride(0) * layout.itemsize))
        for start in range(0, len(copy), step):
            window = stored.view(span := stored.span())[index][start : start + step]
            copy[start : start + step] = self._digested(name, span, window)
        return copy

    def gather(
        self, name: str, shape: tuple[int, ...], *indices: Indices, dtypes: Collection[torch.dtype] = ()
    ) -> Tensor:
        """`read`, where a dimension may also have a tensor of indices."""
        spans = list(map(span_of, indices))
        part = self.read(name, shape, *spans, dtypes=dtypes)
        for dimension, (wanted, span) in enumerate(zip(indices, spans, strict=True)):
            part = part if isinstance(wanted, range) else part.index_select(dimension, wanted - span.start)
        return part

    def _digested(self, name: str, span: memoryview, part: Tensor) -> Tensor:
        """`part` is a view of `span`."""
        if part.numel():
            first, size = int(part.storage_offset()), part.itemsize
            last = first + sum((count - 1) * stride for count, stride in zip(part.shape, part.stride(), strict=True))
            self.digests.cover(name, span, first * size, (last + 1) * size)
            if self.must_fit and part.is_floating_point() and not re.search(_MAY_BE_INFINITE, name):
                _refuse_not_finite(name, part, self.must_fit)
        return part

    def has_same_rows(self, first: str, second: str, shape: tuple[int, int], rows: range, dtype: torch.dtype) -> bool:
        """Whether two matrices agree in all of these rows, once they are of `dtype`."""
        step = max(1, _WINDOW_BYTES // (shape[1] * dtype.itemsize))
        windows = (rows[start : start + step] for start in range(0, max(len(rows), 1), step))
        return all(torch.equal(*(self.read(name, shape, w).to(dtype) for name in (first, second))) for w in windows)

    def digest(self) -> bytes:
        """Of every tensor's name, type, shape and values. Raises ChangedError if what was read is not as it was."""
        read, count = len(self._read), len(self._tensors)
        return self.digests.finish(lambda done, total: self._progress(read + done, count + total))

    def refuse_unread(self, takes_images: bool = False) -> None:
        """For rank 0 once it has loaded, since that reads a part of every tensor that the model uses."""
        unused = self.unused if takes_images else f"{self.unused}|{_OF_OTHER_MEDIA}"
        unread = sorted(self._tensors.keys() - self._read)
        if names := [name for name in unread if not (re.search(unused, name) or self._is_zero_bias(name))]:
            listed = ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
            raise ConfigError(f"The checkpoint has {listed}, which its config.json does not call for.")

    def _is_zero_bias(self, name: str) -> bool:
        """GPTQ writes one for each matrix."""
        stored = self._tensors[name]
        return name.endswith(".bias") and not stored.view(stored.span()).any()


def _refuse_not_finite(name: str, part: Tensor, dtype: torch.dtype) -> None:
    rows = torch.atleast_1d(part)
    for window in rows.split(max(1, _WINDOW_BYTES // rows[0].nbytes)):
        # torch has no reductions for 8-bit floats. Both bounds are NaN if any value is.
        bounds = torch.stack(torch.aminmax(window.float() if window.itemsize == 1 else window))
        if not bounds.isfinite().all():
            raise ConfigError(f"{name} has values that are not finite.")
        # A matrix in 8 bits is not converted, and scales and vectors may be kept in a wider type.
        if part.dim() > 1 and part.itemsize > 1 and "scale" not in name and not bounds.to(dtype).isfinite().all():
            kind = str(dtype).removeprefix("torch.")
            raise ConfigError(f"{name} has values up to {bounds.abs().max():.3g}, which are too large for {kind}.")


def _summary(stored: Stored) -> tuple[str, bytes]:
    return stored.description, digest_of(stored.read(0, stored.span_bytes))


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
