"""A shard's worker that, after SIGUSR2, records when its device is busy in a run of full decode steps.

The times are those of the kernels and copies themselves, inside graphs too, from torch's profiler. Until the signal it
is the usual worker.
"""

import json
import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from phalanx.protos import shard_pb2 as pb
from phalanx.shard import worker
from phalanx.shard.reporter import Reporter

if TYPE_CHECKING:
    from phalanx.shard.rank import Rank

ORDER_VARIABLE = "PHALANX_PROFILE_ORDER"

LONG_GAP_US = 20
"""Far more than lies between two kernels that were both queued in time."""


class Order(NamedTuple):
    batch: int
    steps: int
    """Steps are timed without the profiler for this long, and then with it for twice as long."""
    device: str
    path: str


def summarise(spans_us: Sequence[Sequence[float]], step_s: float, profiled_step_s: float) -> dict[str, float]:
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
        "step_s": step_s,
        "profiled_step_s": profiled_step_s,
    }


def _new_rank(reporter: Reporter) -> "Rank":
    from torch.autograd import DeviceType
    from torch.profiler import ProfilerActivity, profile

    from phalanx.shard.inputs import ints
    from phalanx.shard.rank import Rank

    # As torch does for graphs of its own, which can crash once CUPTI is torn down.
    os.environ["TEARDOWN_CUPTI"] = "0"
    order = Order(*json.loads(os.environ[ORDER_VARIABLE]))
    profiler = profile(activities=[getattr(ProfilerActivity, order.device.upper())])
    signals: list[int] = []
    signal.signal(signal.SIGUSR2, lambda number, _: signals.append(number))
    times: list[float] = []

    def note_full_step() -> None:
        times.append(time.perf_counter())
        if len(times) == order.steps:
            profiler.start()
        elif len(times) == 3 * order.steps:
            profiler.stop()
            signals.clear()
            kind, half = getattr(DeviceType, order.device.upper()), order.steps // 2
            events = [event.time_range for event in profiler.events() if event.device_type == kind]
            record = {
                "spans_us": [(span.start, span.end) for span in events],
                "step_s": (times[order.steps - 1] - times[order.steps - 1 - half]) / half,
                "profiled_step_s": (times[-1] - times[-1 - order.steps]) / order.steps,
            }
            Path(order.path).write_text(json.dumps(record))

    class ProfiledRank(Rank):
        def step(self, step: pb.StepRequest) -> None:
            if signals and ints(step.query_lens).tolist() == [1] * order.batch:
                note_full_step()
            super().step(step)

    return ProfiledRank(reporter)


if __name__ == "__main__":
    worker.main(_new_rank)
