"""A worker with no model, which answers each step at once."""

import random
from typing import Any

from phalanx.protos import shard_pb2 as pb
from phalanx.shard import worker
from phalanx.shard.reporter import Reporter


class InstantRank:
    group = launched = None
    machine = pb.Machine(cores=1, native_cpu_kernels=True)

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._token_ids: list[int] = []

    def load(self, epoch: pb.Epoch, load: pb.Load) -> None:
        if load.slice.rank == 0:
            self._token_ids = random.choices(range(load.slice.vocab_size), k=100_000)
        self._reporter.update(epoch, phase=pb.PHASE_LOADED, max_blocks=1 << 20, kernels="none")

    def join(self, epoch: pb.Epoch, join: pb.Join) -> None:
        self._reporter.update(epoch, phase=pb.PHASE_READY)

    def step(self, step: pb.StepRequest) -> None:
        start = random.randrange(90_000)
        token_ids = self._token_ids[start : start + len(step.sampled) // 4]
        self._reporter.send_step(pb.StepResponse(epoch=step.epoch, step=step.step, token_ids=token_ids))


if __name__ == "__main__":
    new_rank: Any = InstantRank
    worker.main(new_rank)
