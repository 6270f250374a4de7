"""Collectives between the CPU shards of one host, through an anonymous shared buffer. See csrc/exchange.h."""

import mmap
import os
from collections.abc import Sequence

import torch
from torch import Tensor

import phalanx.kernels.cpu._native as _native
from phalanx.host.huge_pages import HUGE_PAGE, AlignedMapping
from phalanx.kernels.cpu.memory import round_up
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.cpu.stream import check

_BOARD_BYTES = 32 << 20
"""Room for a step of the largest dense models. Only the pages that steps write take memory."""


class Exchange:
    """One rank's end. Every rank must make the same calls, on tensors of the same sizes; each can be captured.

    A wait has no deadline: whoever watches the group ends it with `abort`. A buffer serves one group once, so a new
    epoch needs a new one.
    """

    def __init__(self, ops: CpuOps, fd: int, rank: int, size: int) -> None:
        """Maps `fd`, which holds `buffer_bytes(size)` zeros and stays the caller's. A lone rank does not use it."""
        if not 0 <= rank < size:
            raise ValueError(f"There is no rank {rank} in a group of {size}.")
        if size > 1 and (held := os.fstat(fd).st_size) < self.buffer_bytes(size):
            raise ValueError(f"{size} ranks need a buffer of {self.buffer_bytes(size)} bytes, not {held}.")
        self.rank = rank
        self.size = size
        self._stream = ops.stream
        self._handle = _native.new_exchange(fd, rank, size)
        self.boards: Sequence[Tensor] = ()
        """Two flat float32 tensors that all ranks share. A `barrier` orders their writes and reads."""
        if size > 1:
            mapping = AlignedMapping(2 * _BOARD_BYTES)
            mapping.map(fd, mmap.PROT_READ | mmap.PROT_WRITE, self.buffer_bytes(size) - 2 * _BOARD_BYTES)
            both = torch.frombuffer(mapping.reservation, dtype=torch.float32, offset=mapping.start)
            self.boards = both.split(_BOARD_BYTES // 4)[:2]

    @staticmethod
    def buffer_bytes(size: int) -> int:
        return round_up(_native.exchange_bytes(size), HUGE_PAGE) + 2 * _BOARD_BYTES

    @property
    def entered(self) -> int:
        """How many collectives this rank has entered. Any thread may read it, during a replay too."""
        return _native.entered(self._handle)

    @property
    def waited_s(self) -> float:
        """How long this rank has waited for the others, in replays too."""
        return _native.waited_s(self._handle)

    def abort(self) -> None:
        """Makes this rank's present wait and all its later collectives raise `Aborted`. Any thread may call it."""
        _native.abort_exchange(self._handle)

    def all_reduce(self, x: Tensor) -> None:
        """Sums a float32 tensor in place, in rank order, so every rank gets the same bits."""
        check("x", x, torch.float32, *x.shape)
        self._stream.call("all_reduce", self._handle, x, x.numel())

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """float32 [R, widths[rank]] -> [R, sum(widths)] on rank 0. Other ranks get their own x back."""
        table = self._check_widths([x], widths)
        out = self._place([x], widths) if self.rank == 0 else None
        self._stream.call("gather", self._handle, x if self.rank else None, x.shape[1], len(x), table, out)
        return x if out is None else out

    def all_gather(self, parts: Sequence[Tensor], widths: Sequence[int]) -> Tensor:
        """float32 parts that side by side are [T, widths[rank]] -> [T, sum(widths)]."""
        table = self._check_widths(parts, widths)
        out = self._place(parts, widths)
        self._stream.call("gather", self._handle, out[:, sum(widths[: self.rank]) :], sum(widths), len(out), table, out)
        return out

    def barrier(self) -> None:
        self._stream.call("barrier", self._handle)

    def broadcast(self, x: Tensor) -> None:
        """Overwrites an int32 tensor with rank 0's."""
        check("x", x, torch.int32, *x.shape)
        self._stream.call("broadcast", self._handle, x, x.numel())

    def _check_widths(self, parts: Sequence[Tensor], widths: Sequence[int]) -> Tensor:
        if len(widths) != self.size or min(widths) < 0:
            raise ValueError(f"Each of the {self.size} ranks needs a width, and {list(widths)} is not that.")
        width = sum(check("x", part, torch.float32, len(parts[0]), None)[1] for part in parts)
        if width != widths[self.rank]:
            raise ValueError(f"Rank {self.rank} must give {widths[self.rank]} columns, not {width}.")
        return torch.tensor(widths, dtype=torch.int32, device="cpu")

    def _place(self, parts: Sequence[Tensor], widths: Sequence[int]) -> Tensor:
        """The result of a gather, with only this rank's columns filled."""
        if self.size == len(parts) == 1:
            return parts[0]
        out, column = self._stream.empty(len(parts[0]), sum(widths)), sum(widths[: self.rank])
        for part in parts:
            self._stream.call("place", part, *part.shape, out[:, column:], sum(widths))
            column += part.shape[1]
        return out
