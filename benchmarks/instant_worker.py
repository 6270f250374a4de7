"""A worker with no model, which answers each step with tokens of English text: at once, or in a set time."""

import os
import random
import time
from collections import deque
from pydoc_data.topics import topics
from typing import Any

from tokenizers import Tokenizer

from phalanx.protos import shard_pb2 as pb
from phalanx.shard.reporter import Reporter
from phalanx.shard.worker import worker
from phalanx.shard.worker.jobs import Jobs

STEP_MS_VARIABLE = "INSTANT_WORKER_STEP_MS"

_arrivals: deque[float] = deque()


class InstantRank:
    group = launched = headroom = scan = stager = None
    machine = pb.Machine(cores=1, native_cpu_kernels=True, instruction_sets=["portable"])

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._token_ids: list[int] = []
        self._step_s = float(os.environ.get(STEP_MS_VARIABLE, 0)) / 1e3
        self._free_at = 0.0

    def load(self, epoch: pb.Epoch, load: pb.Load) -> None:
        if load.slice.rank == 0:
            tokenizer = Tokenizer.from_file(f"{load.slice.folder}/tokenizer.json")
            self._token_ids = tokenizer.encode("\n".join(topics.values())).ids
        # So that the scheduler keeps track of a mirror, as it does by default.
        mirror = pb.MirrorStatus(id="none", page_bytes=1, room_bytes=1 << 30)
        self._reporter.update(
            epoch, phase=pb.PHASE_LOADED, max_blocks=1 << 20, capacity_blocks=1 << 20, kernels="none", mirror=mirror
        )

    def join(self, epoch: pb.Epoch, join: pb.Join) -> None:
        self._reporter.update(epoch, phase=pb.PHASE_READY)

    def step(self, step: pb.StepRequest) -> None:
        arrived_at, steps = _arrivals.popleft(), step.run.steps or 1
        if self._step_s:
            # As on a device, a step that was queued in time starts the moment that the last one ends.
            self._free_at = max(self._free_at, arrived_at) + steps * self._step_s
            time.sleep(max(0, self._free_at - time.monotonic()))
        count = steps * len(step.sampled) // 4
        start = random.randrange(max(1, len(self._token_ids) - count))
        token_ids = self._token_ids[start : start + count]
        response = pb.StepResponse(epoch=step.epoch, step=step.step, token_ids=token_ids, mirrored_step=step.step)
        if step.runs_canary:
            # So that the scheduler records and compares digests, as it does by default.
            response.canary_digest = b"instant"
        self._reporter.send_step(response)


class TimingJobs(Jobs):
    def take_step(self, step: pb.StepRequest) -> None:
        _arrivals.append(time.monotonic())
        super().take_step(step)


if __name__ == "__main__":
    new_rank: Any = InstantRank
    worker.Jobs = TimingJobs
    worker.main(new_rank)
