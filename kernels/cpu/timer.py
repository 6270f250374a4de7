"""Times an op on the CPU as a step runs it: from a recording, after other weights have pushed its own out of cache."""

import contextlib
import functools
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from phalanx.kernels.cpu.memory import reserve
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.ops import Weight
from phalanx.kernels.tuning.timer import Timer
from phalanx.protos import shard_pb2 as pb

_COLUMNS = 1024
_USUAL_CACHE_BYTES = 32 << 20
_MOST_BYTES = 128 << 20
"""A large processor divides its cache, and no core's part is larger than this."""
_PEAK_TOKENS = 96


def _cache_bytes() -> int:
    with contextlib.suppress(OSError, ValueError):
        sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return max(int(size.read_text().strip().removesuffix("K")) << 10 for size in sizes)
    return _USUAL_CACHE_BYTES


class CpuTimer(Timer):
    """The limits that it finds are those of our own dense product, with this rank's threads."""

    samples = 5

    def __init__(self, ops: CpuOps, weight_bytes: int) -> None:
        self._ops = ops
        self._large_bytes = min(2 * _cache_bytes(), _MOST_BYTES)
        # A step reads all of its weights between two uses of one, so a model that fits in the cache stays there.
        self._flush = self._product(1, min(weight_bytes, self._large_bytes))

    def measure(self, run: Callable[[], Tensor], is_replayed: bool) -> tuple[list[float], Tensor]:
        replay, times = self._ops.capture(run) or run, []
        # The first run takes the page faults of its output.
        result = replay()
        for _ in range(self.samples):
            self._flush()
            times.append(_seconds(replay))
        return times, result

    def limits(self) -> pb.Card:
        rows = self._large_bytes // (_COLUMNS * self._ops.dtype.itemsize)
        read, multiply = self._product(1, self._large_bytes), self._product(_PEAK_TOKENS, self._large_bytes // 8)
        read_s, multiply_s = (min(_seconds(run) for _ in range(4)) for run in (read, multiply))
        flops = 2 * _PEAK_TOKENS * rows // 8 * _COLUMNS
        return pb.Card(bytes_per_s=self._large_bytes / read_s, flops_per_s=flops / multiply_s)

    def _product(self, tokens: int, size_bytes: int) -> Callable[[], object]:
        """Ones are the same in any layout, so they need no packing, which would put them in the model's slabs."""
        ops = self._ops
        rows = max(size_bytes // (_COLUMNS * ops.dtype.itemsize) // 16, 1) * 16
        weight = Weight(reserve((rows * _COLUMNS,), ops.dtype).fill_(1), None, rows, _COLUMNS)
        if "linear" in ops.avoided:
            weight = Weight(weight.data.view(rows, _COLUMNS), None, rows, _COLUMNS)
        return functools.partial(ops.linear, torch.ones(tokens, _COLUMNS), weight)


def _seconds(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started
