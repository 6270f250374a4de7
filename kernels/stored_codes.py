"""A matrix's codes as its checkpoint has them. Nothing is expanded, joined or shuffled until a back end asks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from phalanx.kernels.uploads import upload, upload_into

_AWQ_ROWS = 8
_LOW_HALVES = 0x0F0F0F0F
_OCTETS_AT_ONCE = 1 << 17
"""Few enough for the passes over them to stay in a core's cache."""


@dataclass(frozen=True)
class StoredCodes:
    """Runs of rows, one after another. They may be views of a file, with any strides.

    A run is uint8 or int32 [rows, any], and an element holds consecutive columns from its low bits up. AWQ's is int32
    [rows / 8, columns], and an element holds rows 0 2 4 6 1 3 5 7 of one column.
    """

    runs: tuple[Tensor, ...]
    bits: int
    is_awq: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        first = self.runs[0]
        columns = first.shape[1] * (1 if self.is_awq else 8 * first.itemsize // self.bits)
        return sum(map(len, self.runs)) * self._rows_per_element, columns

    @property
    def _rows_per_element(self) -> int:
        return _AWQ_ROWS if self.is_awq else 1

    def octets(self, device: torch.device | str) -> Tensor:
        """A new uint8 [rows, columns * bits / 8]. The bytes go to the device as they are, and it shuffles them."""
        rows, columns = self.shape
        out = torch.empty(rows, columns * self.bits // 8, dtype=torch.uint8, device=device)
        for run, part in zip(self.runs, out.split([len(r) * self._rows_per_element for r in self.runs]), strict=True):
            if self.is_awq:
                _from_awq(part, run.T if run.device == out.device else upload(run.T, device))
            elif run.numel():
                upload_into(part.view(run.dtype), run)
        return out

    def expanded(self) -> Tensor:
        """uint8 [rows, columns], where the runs are. It may be a view."""
        first = self.runs[0]
        octets = first if len(self.runs) == 1 and first.dtype == torch.uint8 else self.octets(first.device)
        return octets if self.bits == 8 else split_octets(octets)

    def pieces(self, height: int) -> Iterator["StoredCodes"]:
        """Each has `height` rows, a multiple of 8, but for the last."""
        step = room = height // self._rows_per_element
        runs: list[Tensor] = []
        for rest in self.runs:
            while len(rest) >= room:
                yield replace(self, runs=(*runs, rest[:room]))
                runs, rest, room = [], rest[room:], step
            if len(rest):
                runs.append(rest)
                room -= len(rest)
        if runs:
            yield replace(self, runs=tuple(runs))


def expand(codes: Tensor | StoredCodes) -> Tensor:
    """A byte for each code."""
    return codes if isinstance(codes, Tensor) else codes.expanded()


def join_codes(parts: Sequence[Tensor | StoredCodes]) -> Tensor | StoredCodes:
    """By rows. Parts that are stored alike are not copied."""
    stored = [part for part in parts if isinstance(part, StoredCodes)]
    if len(stored) == len(parts) and len({(part.bits, part.is_awq) for part in stored}) == 1:
        return replace(stored[0], runs=tuple(run for part in stored for run in part.runs))
    return torch.cat(list(map(expand, parts)))


def split_octets(octets: Tensor) -> Tensor:
    """Widens each byte to two, and moves its high code to the second. Every pass is then contiguous."""
    pairs = octets.new_empty(octets.shape, dtype=torch.int16)
    step = max(1, _OCTETS_AT_ONCE // max(1, octets.shape[1]) if octets.is_cpu else len(octets))
    for start in range(0, len(octets), step):
        part = pairs[start : start + step].copy_(octets[start : start + step])
        part.bitwise_or_(part * 16).bitwise_and_(0x0F0F)
    return pairs.view(torch.uint8)


def _from_awq(out: Tensor, words: Tensor) -> None:
    """From [columns, rows / 8]. The words of two columns trade half of their codes, which pairs them within bytes."""
    even, odd = (words[first::2].T.contiguous() for first in (0, 1))
    low = (odd & _LOW_HALVES).bitwise_left_shift_(4).bitwise_or_(even & _LOW_HALVES)
    high = (even >> 4).bitwise_and_(_LOW_HALVES).bitwise_or_(odd & ~_LOW_HALVES)
    rows = out.view(len(even), _AWQ_ROWS, out.shape[1])
    for paired, places in (low, (0, 4, 1, 5)), (high, (2, 6, 3, 7)):
        for place in places:
            # The conversion keeps each word's lowest byte.
            rows[:, place].copy_(paired)
            paired.bitwise_right_shift_(8)
