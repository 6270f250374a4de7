"""A shard's worker that, after SIGUSR2, records when its device is busy in a stretch of steps.

The times are those of the kernels and copies themselves, inside graphs too, from torch's profiler. Until the signal it
is the usual worker.
"""

import json
import os
import signal
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from phalanx.protos import shard_pb2 as pb
from phalanx.shard.reporter import Reporter
from phalanx.shard.worker import worker

if TYPE_CHECKING:
    from phalanx.shard.worker.rank import Rank

ORDER_VARIABLE = "PHALANX_PROFILE_ORDER"
"""Names the file from which each signal reads its `Order`."""

LONG_GAP_US = 20
"""Far more than lies between two kernels that were both queued in time."""


class Order(NamedTuple):
    batch: int | None
    """Only steps that decode this many sequences count. With None, every step of a request does."""
    steps: int
    """Steps are timed without the profiler for this long, and then with it for twice as long."""
    device: str
    path: str


def summarise(spans_us: Sequence[Sequence[float]]) -> dict[str, float]:
    """Of the middle half of the spans, which the profiler's start and stop do not disturb."""
    middle = sorted(spans_us)[len(spans_us) // 4 : 3 * len(spans_us) // 4]
    if not middle:
        raise RuntimeError("The profiler saw no work on the device; CUPTI may not be allowed here.")
    first = busy_until = middle[0][0]
    gaps = []
    for start, end in middle:
        gaps.append(max(0, start - busy_until))
        busy_until = max(busy_until, end)
    return {
        "share": sum(gaps) / (busy_until - first),
        "long_gap_share": sum(gap for gap in gaps if gap > LONG_GAP_US) / (busy_until - first),
    }


class _Recording:
    def __init__(self, order: Order) -> None:
        from torch.profiler import ProfilerActivity, profile

        self._order = order
        self._profiler = profile(activities=[getattr(ProfilerActivity, order.device.upper())])
        self._times: list[tuple[int, float]] = []
        """For each step or run, the steps before it, and when it came."""
        self._profiled_from: int | None = None
        """An index into `_times`."""
        self._query_lens: list[list[int]] = []

    def note(self, query_lens: list[int], steps: int) -> bool:
        """Called before each step or run. Returns whether the order has been carried out."""
        order = self._order
        # A step with no sequence captures a graph while the server is idle.
        if not query_lens or (order.batch and query_lens != [1] * order.batch):
            return False
        self._times.append((len(self._query_lens), time.perf_counter()))
        self._query_lens += [query_lens] * steps
        if (first := self._profiled_from) is None:
            if len(self._query_lens) >= order.steps and len(self._times) > 1:
                self._profiled_from = len(self._times) - 1
                self._profiler.start()
        elif len(self._query_lens) >= 3 * order.steps:
            self._profiler.stop()
            self._write(first)
            return True
        return False

    def _step_s(self, first: int, last: int) -> float:
        """Over the second half of these steps or runs."""
        (steps_before, began_at), (steps, ended_at) = self._times[(first + last) // 2], self._times[last]
        return (ended_at - began_at) / (steps - steps_before)

    def _write(self, first: int) -> None:
        from torch.autograd import DeviceType

        order, times = self._order, self._times
        kind = getattr(DeviceType, order.device.upper())
        events = [event.time_range for event in self._profiler.events() if event.device_type == kind]
        profiled = self._query_lens[times[first][0] :]
        record = {
            "spans_us": [(span.start, span.end) for span in events],
            "step_s": self._step_s(0, first),
            "profiled_step_s": self._step_s(first, len(times) - 1),
            "sequences_per_step": statistics.fmean(map(len, profiled)),
            "prefill_step_share": statistics.fmean(max(lens) > 1 for lens in profiled),
        }
        # The benchmark takes the file's existence to mean that it is whole.
        (partial := Path(f"{order.path}.partial")).write_text(json.dumps(record))
        partial.rename(order.path)


def _new_rank(reporter: Reporter) -> "Rank":
    from phalanx.shard.runner.inputs import ints
    from phalanx.shard.worker.rank import Rank

    # As torch does for graphs of its own, which can crash once CUPTI is torn down.
    os.environ["TEARDOWN_CUPTI"] = "0"
    order_file, orders = Path(os.environ[ORDER_VARIABLE]), list[Order]()
    signal.signal(signal.SIGUSR2, lambda *_: orders.append(Order(*json.loads(order_file.read_text()))))

    class ProfiledRank(Rank):
        recording: _Recording | None = None

        def step(self, step: pb.StepRequest) -> None:
            if orders and not self.recording:
                self.recording = _Recording(orders.pop())
            if self.recording and self.recording.note(ints(step.query_lens).tolist(), step.run.steps or 1):
                self.recording = None
            super().step(step)

    return ProfiledRank(reporter)


if __name__ == "__main__":
    worker.main(_new_rank)
