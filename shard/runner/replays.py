"""Saves a step the cost of calling each op from Python."""

import functools
from collections.abc import Callable

from torch import Tensor

from phalanx.kernels.ops import Ops
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.device.staging import Staging
from phalanx.shard.runner.graph_sizes import Size
from phalanx.shard.runner.inputs import Inputs

Forward = Callable[[Inputs, Tensor | None], Tensor]
"""Runs the model, and returns the last hidden states of the given rows, or of all."""
Head = Callable[[Tensor], Tensor]
"""Turns those into logits. Given all rows it scores a prompt too, which cannot be recorded."""


class Eager:
    """Replays nothing. Like its subclasses it lasts one epoch, because a recording holds that group's collectives."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward

    def padding(self, step: pb.StepRequest) -> Size | None:
        """The size that the step's inputs must have, if it is not their own."""
        return None

    def run(self, inputs: Inputs, rows: Tensor | None, head: Head, staging: Staging) -> Tensor:
        """Returns the logits, which are valid until the next run."""
        return head(self._forward(inputs, rows))

    def next_missing(self) -> Size | None:
        """What to record while the group is idle."""
        return None

    def destroy(self) -> None:
        """Lets go of the group."""


class Recordings(Eager):
    """Leaves the replay to the back end, with a recording for each shape."""

    def __init__(self, forward: Forward, ops: Ops) -> None:
        super().__init__(forward)
        self._ops = ops

    def run(self, inputs: Inputs, rows: Tensor | None, head: Head, staging: Staging) -> Tensor:
        # With the head, or each step would take new pages for its logits.
        run = functools.partial(super().run, inputs, rows, head, staging)
        return run() if rows is None else self._ops.replay(inputs.shape, run)

    def destroy(self) -> None:
        self._ops.forget_replays()
