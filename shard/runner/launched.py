"""A step, or a run of steps, that the device may still be running."""

import math
import time
from dataclasses import dataclass, field

from torch import Tensor

from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group
from phalanx.shard.device.staging import Staging
from phalanx.shard.runner.canary import CanaryResult
from phalanx.shard.runner.logprobs import Logprobs

_POLL_S = 0.001


@dataclass
class Launched:
    step: pb.StepRequest
    group: Group
    staging: Staging
    slots: list[int] = field(default_factory=list)
    """The slots that the step writes, in all cache groups. In a run, those of one sequence are together."""
    tables: bytes = b""
    """Every sequence's whole block table."""
    logits: Tensor | None = None
    """Held until they are sampled."""
    input_ids: Tensor | None = None
    hidden: Tensor | None = None
    """For the drafter, until it has run: the step's tokens, and for a head the last hidden states of all of them."""
    drafts: pb.Drafts | None = None
    samples: list[Tensor] = field(default_factory=list)
    """On the device of every rank, for each step of a run so far."""
    sampled: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """On the host of rank 0, likewise: the tokens, and the largest logit of each."""
    ended: set[int] = field(default_factory=set)
    """The sequences of a run that have sampled an end token."""
    logprobs: list[Logprobs] = field(default_factory=list)
    scores: list[Logprobs] = field(default_factory=list)
    lacks_graphs: bool = False
    encoded_pieces: list[int] = field(default_factory=list)
    canary: CanaryResult | None = None
    compute_s: float = 0

    def has_ended(self) -> bool:
        """Whether each sequence of a run has sampled an end token. Ask after each step. A GPU would have to wait."""
        if not ((ends := self.step.run.end_token_ids) and (samples := self.samples[-1]).is_cpu):
            return False
        self.ended.update([index for index, token_id in enumerate(samples.tolist()) if token_id in ends])
        return len(self.ended) == len(samples)

    def leave_out_rest(self) -> None:
        """Ends a run early. The next step may still refer to the missing samples, so the last ones stand in."""
        steps, done = self.step.run.steps, len(self.samples)
        self.slots = [slot for index, slot in enumerate(self.slots) if index % steps < done]
        self.samples += self.samples[-1:] * (steps - done)

    def read(self) -> pb.StepResponse | None:
        """None until the device has finished it."""
        done = self.logits is None and self.staging.is_done()
        # Second, because an aborted collective ends with garbage, not an error.
        self.group.check()
        if not done:
            return None
        response = pb.StepResponse(
            epoch=self.step.epoch,
            step=self.step.step,
            token_ids=self._read_tokens(),
            logprobs=[entry for part in self.logprobs for entry in part.read()],
            scores=[score for part in self.scores for score in part.read()],
            lacks_graphs=self.lacks_graphs,
            encoded_pieces=self.encoded_pieces,
            compute_s=self.compute_s,
            drafts=self.drafts,
        )
        if self.canary:
            self.canary.report(response)
        return response

    def wait(self) -> pb.StepResponse:
        """Polls, so that an abort ends the wait even if a kernel never does."""
        while (response := self.read()) is None:
            time.sleep(_POLL_S)
        return response

    def _read_tokens(self) -> list[int]:
        """-1 for a sample whose logits were not finite. The device keeps a valid id, which the next step may embed."""
        return [
            token_id if math.isfinite(largest) else -1
            for token_ids, largest_logits in self.sampled
            for token_id, largest in zip(token_ids.tolist(), largest_logits.tolist(), strict=True)
        ]
