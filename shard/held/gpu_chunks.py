"""Chunks on a GPU: allocations of the driver's virtual memory API, which lie outside torch's allocator.

Chunks are made, sealed and unmapped only on the compute thread, or while it waits for a turn of staging.
"""

import contextlib
import functools
import os
import random
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from phalanx.errors import first_line
from phalanx.kernels.cuda import virtual_memory
from phalanx.kernels.cuda.checksum import Checksummer, checksum_on_host
from phalanx.kernels.cuda.driver import Context, DriverError
from phalanx.shard.held.chunks import CannotHoldError, Chunk, ChunkSource

_WHAT = "held weights"
_LEAST_BYTES, _MOST_BYTES = 256 << 20, 4 << 30
"""Between these, a chunk is a quarter of what came before it. So 75 GiB take a few dozen descriptors."""
_PROBED_BYTES = 4096

_dropped: list[tuple[Context, torch.device, contextlib.ExitStack]] = []
"""The mappings that no tensor uses any more."""


def unmap_dropped() -> None:
    """A last tensor can die on any thread, with kernels still queued or during a capture. So unmapping waits for this.

    The device must be in no collective, and no graph may be replayed that used the tensors.
    """
    while _dropped:
        context, device, undo = _dropped.pop()
        context.activate()
        torch.cuda.synchronize(device)
        undo.close()


class GpuChunks(ChunkSource):
    piece_bytes = 256 << 20

    def __init__(self, device: torch.device) -> None:
        self.device = device
        with _refusing():
            self.context, self.checksummer = _open(device.index)
            self.granularity = virtual_memory.granularity(device.index)

    def allocate(self, least: int, filled: int) -> Chunk:
        if not filled:
            with _refusing():
                self._probe()
        unmap_dropped()
        if torch.cuda.mem_get_info(self.device)[0] < least + 4 * _MOST_BYTES:
            torch.cuda.empty_cache()
        # The rest of the free memory is for the tensors that are being packed.
        wanted = min(max(filled // 4, _LEAST_BYTES), _MOST_BYTES, torch.cuda.mem_get_info(self.device)[0] // 4)
        # Layers repeat, so more tensors of this size are likely to follow.
        return self._new_chunk(least * max(wanted // least, 1) if least else wanted)

    def map(self, fd: int, size: int) -> Chunk:
        unmap_dropped()
        self.context.activate()
        with _refusing(), virtual_memory.imported(_WHAT, fd) as handle:
            return GpuChunk(self, size, handle)

    def round_up(self, size: int) -> int:
        return -(-max(size, 1) // self.granularity) * self.granularity

    def _new_chunk(self, size: int) -> Chunk:
        self.context.activate()
        with _refusing():
            return GpuChunk(self, self.round_up(size))

    def _probe(self) -> None:
        """Takes a few bytes through a chunk's whole life, so that a driver which cannot is known before any weight."""
        pattern = random.Random(0).randbytes(_PROBED_BYTES)
        written, expected = self._new_chunk(2 * self.granularity), torch.tensor(list(pattern), dtype=torch.uint8)
        written.data[:_PROBED_BYTES].copy_(expected)
        fd = written.seal(_PROBED_BYTES)
        try:
            chunks = written, self.map(fd, len(written.data))
        finally:
            os.close(fd)
        if not all(torch.equal(chunk.data[:_PROBED_BYTES].cpu(), expected) for chunk in chunks):
            raise CannotHoldError("shared GPU memory does not keep what was written to it")
        if chunks[1].checksum(0, _PROBED_BYTES) != checksum_on_host(pattern):
            raise CannotHoldError("the GPU's checksum differs from the host's")


class _Range:
    """Addresses on the GPU. A tensor's storage keeps this object alive, and so the addresses mapped."""

    def __init__(self, address: int, size: int) -> None:
        # torch refuses the flag for read-only memory.
        self.__cuda_array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}


class GpuChunk(Chunk):
    def __init__(self, source: GpuChunks, size: int, sealed: Any = None) -> None:
        """Maps the handle `sealed` read-only, or else new memory."""
        self._source, self._index = source, source.device.index
        with contextlib.ExitStack() as undo:
            self._address = undo.enter_context(virtual_memory.reserved(size))
            self._memory = undo.enter_context(contextlib.ExitStack())
            """What is behind the addresses. Sealing replaces it."""
            self._unsealed = None
            if sealed is None:
                self._unsealed = self._memory.enter_context(virtual_memory.created(_WHAT, self._index, size))
                self._map(self._unsealed, size, is_writable=True)
            else:
                self._map(sealed, size, is_writable=False)
            self.data = _as_tensor(whole := _Range(self._address, size), source.device)
            weakref.finalize(whole, _dropped.append, (source.context, source.device, undo.pop_all()))

    def seal(self, used: int) -> int:
        """Also frees the unused end, and shortens `data`. An allocation cannot shrink, so the rest is copied."""
        assert self._unsealed is not None
        self._source.context.activate()
        handle, size = self._unsealed, len(self.data)
        with contextlib.ExitStack() as temporary, contextlib.ExitStack() as on_failure:
            if (needed := self._source.round_up(used)) < size:
                # With no room for a copy, the end stays.
                with contextlib.suppress(DriverError):
                    handle, size = temporary.enter_context(self._copied(needed)), needed
            torch.cuda.synchronize(self._source.device)
            with _refusing():
                on_failure.callback(os.close, fd := virtual_memory.export(_WHAT, handle))
                sealed = temporary.enter_context(virtual_memory.imported(_WHAT, fd))
            # A failure from here on is no refusal, because the tensors are left without memory.
            self._memory.close()
            self._map(sealed, size, is_writable=False)
            on_failure.pop_all()
        self.data, self._unsealed = self.data[:size], None
        return fd

    def checksum(self, start: int, stop: int) -> int:
        if not 0 <= start <= stop <= len(self.data):
            raise ValueError(f"Bytes {start:,} to {stop:,} are not within a chunk of {len(self.data):,}.")
        return self._source.checksummer.checksum(self._address + start, stop - start)

    def _map(self, handle: Any, size: int, is_writable: bool) -> None:
        self._memory.enter_context(virtual_memory.mapped(_WHAT, self._index, handle, self._address, size, is_writable))

    @contextlib.contextmanager
    def _copied(self, size: int) -> Iterator[Any]:
        """The handle of new memory with the first `size` bytes."""
        device = self._source.device
        with virtual_memory.created(_WHAT, self._index, size) as handle:
            with (
                virtual_memory.reserved(size) as address,
                virtual_memory.mapped(_WHAT, self._index, handle, address, size),
            ):
                # The weights may have been written on other streams.
                torch.cuda.synchronize(device)
                _as_tensor(_Range(address, size), device).copy_(self.data[:size])
                torch.cuda.synchronize(device)
            yield handle


@functools.cache
def _open(index: int) -> tuple[Context, Checksummer]:
    (context := Context(index)).activate()
    if not virtual_memory.can_share(index):
        raise CannotHoldError("this GPU or its driver cannot share memory by file descriptor")
    gpu = torch.cuda.get_device_properties(index)
    return context, Checksummer(context, 10 * gpu.major + gpu.minor)


def _as_tensor(addresses: _Range, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(addresses, device=device)
    if (tensor.data_ptr(), False) != addresses.__cuda_array_interface__["data"]:
        raise CannotHoldError("torch copies shared GPU memory instead of using it")
    return tensor


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    """A lack of memory would stop a private load too, so that is no refusal."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        if "CUDA_ERROR_OUT_OF_MEMORY" in str(error):
            raise torch.OutOfMemoryError(str(error)) from None
        raise CannotHoldError(first_line(error).rstrip(".")) from None
