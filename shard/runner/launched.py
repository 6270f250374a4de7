"""A step that the device may still be running."""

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
    """The slots that the step writes, in all cache groups."""
    tables: bytes = b""
    """Every sequence's whole block table."""
    logits: Tensor | None = None
    """Held until they are sampled."""
    input_ids: Tensor | None = None
    hidden: Tensor | None = None
    """For the drafter, until it has run: the step's tokens, and for a head the last hidden states of all of them."""
    drafts: pb.Drafts | None = None
    token_ids: Tensor | None = None
    largest_logits: Tensor | None = None
    logprobs: Logprobs | None = None
    scores: list[Logprobs] = field(default_factory=list)
    lacks_graphs: bool = False
    encoded_pieces: list[int] = field(default_factory=list)
    canary: CanaryResult | None = None
    compute_s: float = 0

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
            logprobs=self.logprobs.read() if self.logprobs else [],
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
        if self.token_ids is None or self.largest_logits is None:
            return []
        samples = zip(self.token_ids.tolist(), self.largest_logits.tolist(), strict=True)
        return [token_id if math.isfinite(largest) else -1 for token_id, largest in samples]
