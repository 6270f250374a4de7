"""Copies weights to a device. A GPU gets them through a few pinned buffers, which are used in turn.

A copy from pageable memory blocks its caller. Here the host reads the next piece of the file into one buffer while the
bus takes the piece before from another.
"""

import functools
from collections import deque

import torch
from torch import Tensor

_BUFFERS, _BUFFER_BYTES = 4, 8 << 20


class Uploader:
    """For one thread. It works on the device's current stream, so later work on that stream sees what was sent."""

    def __init__(self, device: torch.device, buffer_bytes: int = _BUFFER_BYTES) -> None:
        self._device, self._buffer_bytes = device, buffer_bytes
        # The buffers outlive any inference mode that the first caller is in.
        with torch.inference_mode(False):
            self._buffers = deque(
                (torch.empty(buffer_bytes, dtype=torch.uint8, pin_memory=device.type == "cuda"), torch.cuda.Event())
                for _ in range(_BUFFERS)
            )

    def send(self, out: Tensor, source: Tensor) -> None:
        """`out` is contiguous. `source` may have any strides and type, and may be freed once this returns."""
        if out.nbytes > self._buffer_bytes:
            step = self._buffer_bytes // out[0].nbytes
            for parts in zip(*(whole.split(step) if step else whole.unbind() for whole in (out, source)), strict=True):
                self.send(*parts)
        elif out.nbytes:
            self._buffers.rotate()
            buffer, sent = self._buffers[0]
            sent.synchronize()
            out.copy_(buffer[: out.nbytes].view(out.dtype).view(out.shape).copy_(source), non_blocking=True)
            sent.record(torch.cuda.current_stream(self._device))


@functools.cache
def _uploader_to(device: torch.device) -> Uploader | None:
    return Uploader(device) if device.type == "cuda" else None


def upload(source: Tensor, device: torch.device | str, dtype: torch.dtype | None = None) -> Tensor:
    """A new contiguous tensor."""
    upload_into(out := torch.empty(source.shape, dtype=dtype or source.dtype, device=device), source)
    return out


def upload_into(out: Tensor, source: Tensor) -> None:
    """`out` is contiguous. A transposed matrix is sent in the order of its bytes, and turned on the GPU."""
    if not (source.is_cpu and (uploader := _uploader_to(out.device))):
        out.copy_(source)
    elif source.dim() == 2 and source.stride(0) == 1 < source.stride(1):
        uploader.send(turned := out.new_empty(source.T.shape), source.T)
        out.copy_(turned.T)
    else:
        uploader.send(out, source)
