"""A step, or a run of steps, that the device may still be running."""

import math
import time
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group
from phalanx.shard.device.staging import Staging
from phalanx.shard.models.pooling.pooler import PooledResults
from phalanx.shard.runner.canary import CanaryResult
from phalanx.shard.runner.sampling.logprobs import Logprobs

_POLL_S = 0.001

_Floats: TypeAlias = "Tensor | npt.NDArray[np.float32] | array[float]"


class Samples:
    """What a step, or each step of a run so far, has sampled. Every rank has them, on its device."""

    def __init__(self) -> None:
        self.steps = 0
        self.last: Tensor
        """Valid until the next step is sampled."""
        self._on_host, self._on_device = array("i"), list[Tensor]()

    def add(self, token_ids: Tensor) -> None:
        self.steps, self.last = self.steps + 1, token_ids
        if token_ids.is_cpu:
            self._on_host.extend(token_ids.tolist())
        else:
            self._on_device.append(token_ids)

    def extend(self, token_ids: "array[int]") -> None:
        """Adds whole steps on a CPU, after the first. `last` must hold the last of them."""
        self.steps += len(token_ids) * self.steps // len(self._on_host)
        self._on_host += token_ids

    def joined(self) -> Tensor:
        """Those of each step in turn. There must be some."""
        if self._on_host:
            return torch.frombuffer(self._on_host[:], dtype=torch.int32)
        return torch.cat(self._on_device) if self.steps > 1 else self.last

    def have_ended(self, end_token_ids: Iterable[int]) -> bool:
        """Whether every sequence has sampled one of these. Never on a GPU, which would have to be waited for."""
        found, count, ends = self._on_host, len(self._on_host) // self.steps, set(end_token_ids)
        return bool(found) and not any(ends.isdisjoint(found[sequence::count]) for sequence in range(count))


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
    samples: Samples = field(default_factory=Samples)
    logprobs: list[Logprobs] = field(default_factory=list)
    scores: list[Logprobs] = field(default_factory=list)
    lacks_graphs: bool = False
    encoded_pieces: list[int] = field(default_factory=list)
    canary: CanaryResult | None = None
    pooled: PooledResults | None = None
    compute_s: float = 0
    _token_ids: list[int] = field(default_factory=list)
    _unread: list[tuple[Tensor, _Floats]] = field(default_factory=list)

    def add_tokens(self, token_ids: Tensor, largest_logits: _Floats) -> None:
        """On rank 0, for each step. A CPU's tokens are read at once, because the next step overwrites them."""
        if token_ids.is_cpu:
            self.add_host_tokens(token_ids.tolist(), largest_logits.tolist())
        else:
            self._unread.append((self.staging.download(token_ids), largest_logits))

    def add_host_tokens(self, token_ids: Iterable[int], largest_logits: Iterable[float]) -> None:
        """-1 for a sample whose logits were not finite. The device keeps a valid id, which the next step may embed."""
        samples = zip(token_ids, largest_logits, strict=True)
        self._token_ids += [token_id if math.isfinite(largest) else -1 for token_id, largest in samples]

    def leave_out_rest(self) -> None:
        """Ends a run, if early. The next step may still refer to the missing samples, so the last ones stand in."""
        if (done := self.samples.steps) == (steps := self.step.run.steps):
            return
        self.slots = [slot for index, slot in enumerate(self.slots) if index % steps < done]
        for _ in range(done, steps):
            self.samples.add(self.samples.last)

    def read(self) -> pb.StepResponse | None:
        """None until the device has finished it."""
        done = self.logits is None and self.staging.is_done()
        # Second, because an aborted collective ends with garbage, not an error.
        self.group.check()
        if not done:
            return None
        for token_ids, largest_logits in self._unread:
            self.add_host_tokens(token_ids.tolist(), largest_logits.tolist())
        self._unread.clear()
        response = pb.StepResponse(
            epoch=self.step.epoch,
            step=self.step.step,
            token_ids=self._token_ids,
            logprobs=[entry for part in self.logprobs for entry in part.read()],
            scores=[score for part in self.scores for score in part.read()],
            lacks_graphs=self.lacks_graphs,
            encoded_pieces=self.encoded_pieces,
            compute_s=self.compute_s,
            drafts=self.drafts,
        )
        if self.canary:
            self.canary.report(response)
        if self.pooled:
            response.pooled.extend(self.pooled.read())
        return response

    def wait(self) -> pb.StepResponse:
        """Polls, so that an abort ends the wait even if a kernel never does."""
        while (response := self.read()) is None:
            time.sleep(_POLL_S)
        return response
