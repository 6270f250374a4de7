"""A worker with no model, which answers each step at once, with tokens of English text."""

import random
from pydoc_data.topics import topics
from typing import Any

from tokenizers import Tokenizer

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
            tokenizer = Tokenizer.from_file(f"{load.slice.folder}/tokenizer.json")
            self._token_ids = tokenizer.encode("\n".join(topics.values())).ids
        self._reporter.update(epoch, phase=pb.PHASE_LOADED, max_blocks=1 << 20, kernels="none")

    def join(self, epoch: pb.Epoch, join: pb.Join) -> None:
        self._reporter.update(epoch, phase=pb.PHASE_READY)

    def step(self, step: pb.StepRequest) -> None:
        start = random.randrange(max(1, len(self._token_ids) - len(step.sampled)))
        token_ids = self._token_ids[start : start + len(step.sampled) // 4]
        self._reporter.send_step(pb.StepResponse(epoch=step.epoch, step=step.step, token_ids=token_ids))


if __name__ == "__main__":
    new_rank: Any = InstantRank
    worker.main(new_rank)
