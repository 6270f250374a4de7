"""Puts a slice's tensors into chunks while it loads, so that no matrix is ever held twice for long."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from phalanx.kernels.experts import Experts
from phalanx.kernels.ops import Weight
from phalanx.shard.held.chunks import CannotHoldError, Chunk, ChunkSource
from phalanx.shard.held.places import Places

T = TypeVar("T")

ALIGNMENT = 256


class ChunkPacker:
    """Implements `WeightHome`. Once a chunk has been refused, tensors stay where their back end puts them."""

    def __init__(self, device: torch.device, open_source: Callable[[torch.device], ChunkSource]) -> None:
        self.chunks: list[Chunk] = []
        self.used: list[int] = []
        self.places = Places([])
        self.problem = ""
        self._device, self._open_source = device, open_source

    def empty(self, count: int, dtype: torch.dtype) -> Tensor | None:
        taken = self._take(count * dtype.itemsize, self._device) if count else None
        return None if taken is None else taken.view(dtype)

    def keep(self, packed: T) -> T:
        return cast(T, self._moved(packed, {}))

    def _moved(self, part: Any, copies: dict[int, Tensor | None]) -> Any:
        """`part` itself if none of its tensors has to move. `copies` has the storages that have moved, by address."""
        if isinstance(part, Tensor):
            return self._moved_tensor(part, copies)
        if isinstance(part, list):
            items = [self._moved(item, copies) for item in part]
            return part if all(new is old for new, old in zip(items, part, strict=True)) else items
        if isinstance(part, Mapping):
            return {name: self._moved(item, copies) for name, item in part.items()}
        if not is_dataclass(part) or isinstance(part, type):
            return part
        names = [field.name for field in fields(part) if not (isinstance(part, Experts) and field.name == "addresses")]
        changes = {n: new for n in names if (new := self._moved(old := getattr(part, n), copies)) is not old}
        if isinstance(part, Experts) and "weights" in changes and part.addresses.numel():
            pairs = zip(part.weights, changes["weights"], strict=True)
            new = {a: b for old, moved in pairs for a, b in zip(_addresses(old), _addresses(moved), strict=True)}
            rows = [[new[address] if address else 0 for address in row] for row in part.addresses.tolist()]
            changes["addresses"] = part.addresses.new_tensor(rows)
        return replace(part, **changes) if changes else part

    def _moved_tensor(self, tensor: Tensor, copies: dict[int, Tensor | None]) -> Tensor:
        """The whole storage moves, so views keep their strides, their padding and what they share."""
        if not tensor.numel() or self.places.of(tensor.data_ptr()):
            return tensor
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in copies:
            taken = self._take(_padded(storage.nbytes()), tensor.device)
            if taken is not None:
                taken[: storage.nbytes()].copy_(tensor.new_empty(0, dtype=torch.uint8).set_(storage))
            copies[storage.data_ptr()] = taken
        if (copy := copies[storage.data_ptr()]) is None:
            return tensor
        copy = copy.view(tensor.dtype)
        return copy.as_strided(tensor.shape, tensor.stride(), copy.storage_offset() + tensor.storage_offset())

    def _take(self, size: int, device: torch.device) -> Tensor | None:
        """From the first chunk with room."""
        if self.problem:
            return None
        own = [index for index, chunk in enumerate(self.chunks) if chunk.data.device.type == device.type]
        index = next((i for i in own if self.used[i] + size <= len(self.chunks[i].data)), len(self.chunks))
        if index == len(self.chunks):
            try:
                chunk = self._open_source(device).allocate(size, sum(len(self.chunks[i].data) for i in own))
            except CannotHoldError as error:
                self.problem = str(error)
                return None
            self.chunks.append(chunk)
            self.used.append(0)
            self.places = Places(self.chunks)
        chunk, start = self.chunks[index], self.used[index]
        self.used[index] += _padded(size)
        chunk.populate(self.used[index])
        return chunk.data[start : start + size]


def _padded(size: int) -> int:
    return size + -size % ALIGNMENT


def _addresses(weight: Weight) -> list[int]:
    return [part.data_ptr() for part in vars(weight).values() if isinstance(part, Tensor)]
