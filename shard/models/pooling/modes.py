"""Folds the hidden states of a sequence into one vector, a chunk at a time.

Rows are added in float32 and in the order of their positions, so no bit depends on where a prompt was cut.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from phalanx.kernels.ops import Ops, PoolMode
from phalanx.shard.device.staging import Staging

_FOLDS: dict[str, PoolMode] = {"max": "max", "weightedmean": "weighted"}
_COUNTS = struct.Struct("<qq")
"""Running sums start with how many rows they hold, and the sum of those rows' weights in `weightedmean`."""


class PooledChunk(NamedTuple):
    """What one step adds to one sequence's running sums."""

    rows: range
    """In the step's hidden states. It may be empty."""
    position: int
    """Of the first of those rows."""
    sums: bytes
    """Empty if nothing has been added."""
    finishes: bool


class RunningSums:
    """The sums of some sequences on the device, after one step's chunks."""

    def __init__(
        self, ops: Ops, modes: Sequence[str], hidden: Tensor, chunks: Sequence[PooledChunk], staging: Staging
    ) -> None:
        self._modes, self._staging = modes, staging
        earlier = np.zeros((len(modes), len(chunks), hidden.shape[1]), np.float32)
        earlier[[mode == "max" for mode in modes]] = -np.inf
        counts = np.zeros((len(chunks), 2), np.int64)
        for index, chunk in enumerate(chunks):
            if chunk.sums:
                if len(chunk.sums) != _COUNTS.size + earlier[:, index].nbytes:
                    raise ValueError("A step has running sums of the wrong size.")
                counts[index] = _COUNTS.unpack_from(chunk.sums)
                earlier[:, index] = np.frombuffer(chunk.sums, "<f4", offset=_COUNTS.size).reshape(len(modes), -1)
        spans = np.array([(chunk.rows.start, len(chunk.rows), chunk.position) for chunk in chunks], np.int64)
        first_rows, lengths, positions = spans.T
        self.totals = [staging.upload(each) for each in earlier]
        """For each mode, [sequences, hidden size]."""
        for mode, totals in zip(modes, self.totals, strict=True):
            own = spans.astype(np.int32)
            # One row that is added to zeros is that row.
            if mode == "cls":
                own[:, 1] = (lengths > 0) & (counts[:, 0] == 0)
            elif mode == "lasttoken":
                own[:, 0] = first_rows + np.maximum(lengths - 1, 0)
                own[:, 1] = (lengths > 0) & [chunk.finishes for chunk in chunks]
            ops.pool_rows(hidden, staging.upload(own), totals, _FOLDS.get(mode, "sum"))
        self._counts = counts + np.stack([lengths, lengths * (2 * positions + lengths + 1) // 2], 1)

    def vectors(self) -> Tensor:
        """float32 [sequences, modes * hidden size], as if every sequence ended here. No rows give zeros."""
        rows, weights = np.maximum(self._counts, 1).T[..., None].astype(np.float32)
        divisors = {"mean": rows, "mean_sqrt_len_tokens": np.sqrt(rows), "weightedmean": weights}
        parts = []
        for mode, totals in zip(self._modes, self.totals, strict=True):
            if mode in divisors:
                totals = totals / self._staging.upload(divisors[mode])
            elif mode == "max":
                totals = totals.masked_fill(self._staging.upload(self._counts[:, :1] == 0), 0)
            parts.append(totals)
        return torch.cat(parts, 1)

    def header(self, index: int) -> bytes:
        """With a row of each of `totals` after it, this is the next `PooledChunk.sums` of that sequence."""
        return _COUNTS.pack(*self._counts[index].tolist())
