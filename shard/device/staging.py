"""Copies between the host and the device that wait for neither.

On a CPU a step's weights flush every cache, after which each kind of torch call costs tens of microseconds. So what
plain Python or numpy can do, it does.
"""

from array import array
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

_FIRST_BYTES = 1 << 20
_ALIGNMENT = 64


class Destination:
    """An int32 vector that keeps its address on the device, for `Staging.write`."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.tensor = torch.zeros(size, dtype=torch.int32, device=device)
        self.host = self.tensor.numpy().data if self.tensor.is_cpu else None


class Staging:
    """The pinned memory of one step. None of it is ever freed: that calls the device, which may be broken."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_host = device.type == "cpu"
        self._event = torch.cuda.Event() if device.type == "cuda" else None
        self._buffers = [self._allocate(_FIRST_BYTES)]
        self._used = 0

    def reset(self) -> None:
        """Only once the device has finished the step that used it last."""
        self._used = 0

    def upload(self, values: npt.NDArray[Any]) -> Tensor:
        """The result is a copy that outlives the step."""
        if self._on_host:
            return torch.from_numpy(values.copy())
        return self.pin(values).to(self._device, non_blocking=True)

    def write(self, values: "array[int]", destination: Destination) -> None:
        """Overwrites its start."""
        if destination.host is None:
            destination.tensor[: len(values)].copy_(self.pin(np.frombuffer(values, np.int32)), non_blocking=True)
        else:
            destination.host[: len(values)] = values

    def pin(self, values: npt.NDArray[Any]) -> Tensor:
        view = self._take(values.nbytes).numpy().view(values.dtype).reshape(values.shape)
        view[...] = values
        return torch.from_numpy(view)

    def download(self, tensor: Tensor) -> Tensor:
        """The result holds garbage until `is_done`. It may be the tensor itself, which must not be changed."""
        if self._on_host:
            return tensor
        return self._take(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=True)

    def seal(self) -> None:
        if self._event:
            self._event.record()

    def is_done(self) -> bool:
        """Whether the device has done all that was queued before `seal`."""
        return self._event is None or bool(self._event.query())

    def _take(self, size: int) -> Tensor:
        if self._used + size > len(self._buffers[-1]):
            self._buffers.append(self._allocate(1 << (len(self._buffers[-1]) + size - 1).bit_length()))
            self._used = 0
        start = self._used
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return self._buffers[-1][start : start + size]

    def _allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._device.type == "cuda")
