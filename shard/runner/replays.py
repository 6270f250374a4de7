"""Saves a step the cost of calling each op from Python."""

import functools
import time
from collections.abc import Callable

from torch import Tensor

from phalanx.kernels.ops import Ops
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group
from phalanx.shard.device.staging import Staging
from phalanx.shard.runner.graph_sizes import Size
from phalanx.shard.runner.inputs import Inputs, Variant

Forward = Callable[[Inputs, Tensor | None], Tensor]
"""Runs the model, and returns the last hidden states of the given rows, or of all."""
Head = Callable[[Tensor], Tensor]
"""Turns those into logits. Given all rows it scores a prompt too, which cannot be recorded."""


def wait_for_device(staging: Staging, group: Group, poll_s: float = 0.0002) -> None:
    """Polls, so that an abort can end the wait."""
    staging.seal()
    while not staging.is_done():
        group.check()
        time.sleep(poll_s)
    # An aborted collective ends with garbage.
    group.check()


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

    def run_all(self, inputs: Inputs, staging: Staging) -> Tensor:
        """Returns the last hidden states of all rows, which are valid until the next run."""
        return self.run(inputs, None, lambda hidden: hidden, staging)

    def next_missing(self, weights: int) -> tuple[Size, Variant] | None:
        """What to record for that set of weights while the group is idle."""
        return None

    def destroy(self) -> None:
        """Lets go of the group."""


class Recordings(Eager):
    """Leaves the replay to the back end, with a recording for each shape."""

    def __init__(self, forward: Forward, ops: Ops) -> None:
        super().__init__(forward)
        self._ops = ops
        self._key = object()
        """A model and its drafter share the back end, and must not share a recording."""

    def run(self, inputs: Inputs, rows: Tensor | None, head: Head, staging: Staging) -> Tensor:
        # With the head, or each step would take new pages for its logits.
        run = functools.partial(super().run, inputs, rows, head, staging)
        return run() if rows is None else self._ops.replay((self._key, inputs.variant, inputs.shape), run)

    def run_all(self, inputs: Inputs, staging: Staging) -> Tensor:
        key = self._key, inputs.variant, inputs.shape[:2]
        return self._ops.replay(key, functools.partial(self._forward, inputs, None))

    def destroy(self) -> None:
        self._ops.forget_replays()
