"""Draws a step's tokens, on rank 0. Nothing here waits for the device."""

from array import array
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from phalanx.formats.step_columns import COLUMNS
from phalanx.kernels.ops import Ops, SamplingTensors
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.device.staging import Destination, Staging
from phalanx.shard.runner.inputs import indices, ints, rows_from_end
from phalanx.shard.runner.launched import Samples
from phalanx.shard.runner.sampling.penalties import Penalties, later_in_run

_SHORT_LIST = 1024
_KERNEL_COLUMNS = [column for column in COLUMNS if column.name in SamplingTensors.__dataclass_fields__]
_settings_of = attrgetter("sampled", *(column.name for column in _KERNEL_COLUMNS))


class BoundSampler(NamedTuple):
    """Samples one tensor of logits with one set of settings, in a single native call."""

    logits: Tensor
    run: Callable[[], Tensor]
    positions: memoryview
    largest: "array[float]"
    """What `Logits.largest` would return, as of the last `run`."""


class Sampler:
    """Keeps the last step's settings on the device, because most steps repeat them."""

    def __init__(self, ops: Ops, max_samples: int) -> None:
        self._ops = ops
        self._positions = Destination(max_samples, ops.device)
        self.penalties = Penalties()
        self._last: tuple[tuple[bytes, ...], SamplingTensors] | None = None
        self._bound: BoundSampler | None = None
        """A CPU's replays leave their logits in one tensor, so one prepared call samples them all."""

    def sample(
        self, logits: Tensor, step: pb.StepRequest, masks: pb.Masks, previous: Tensor, staging: Staging
    ) -> Tensor:
        """float32 [R, vocabulary] -> int32 [R]. The logits stay as they are. The next call may overwrite the result."""
        return self.draw(self.adjust(logits, step, masks, previous, staging), step, staging)

    def sample_later(
        self, logits: Tensor, step: pb.StepRequest, previous: Tensor, drawn: Samples, staging: Staging
    ) -> Tensor:
        """Like `sample`, for the step of a run that follows those which have `drawn` these samples."""
        if step.biases or step.penalties.rows:
            adjusting = pb.StepRequest(biases=step.biases)
            if step.penalties.rows:
                adjusting.penalties.CopyFrom(later_in_run(step.penalties, len(previous), len(logits), drawn.steps))
                previous = torch.cat([previous, drawn.joined()])
            logits = self.adjust(logits, adjusting, pb.Masks(), previous, staging)
        staging.write(array("i", [length + drawn.steps for length in array("i", step.context_lens)]), self._positions)
        return self._run(logits)

    def adjust(
        self, logits: Tensor, step: pb.StepRequest, masks: pb.Masks, previous: Tensor, staging: Staging
    ) -> Tensor:
        """The logits after biases, penalties and masks, in a copy if there are any."""
        if step.biases or step.penalties.rows or masks.samples:
            logits = logits.clone(memory_format=torch.contiguous_format)
        if step.biases:
            _bias(logits, step, staging)
        if step.penalties.rows:
            self.penalties.apply(logits, step.penalties, previous, staging)
        if masks.samples:
            _mask(logits, masks, staging)
        return logits

    def draw(self, logits: Tensor, step: pb.StepRequest, staging: Staging) -> Tensor:
        key = _settings_of(step)
        if not self._last or self._last[0] != key:
            self._last, self._bound = (key, self._upload(step, staging)), None
        lengths, sampled = array("i", step.context_lens), array("i", step.sampled)
        positions = [lengths[index] - after for index, after in zip(sampled, rows_from_end(sampled), strict=True)]
        staging.write(array("i", positions), self._positions)
        return self._run(logits)

    def bound_to(self, logits: Tensor) -> BoundSampler | None:
        """What drew the last samples, if that was from these very logits: with no biases, penalties or masks."""
        return self._bound if self._bound and self._bound.logits is logits else None

    def _run(self, logits: Tensor) -> Tensor:
        assert self._last
        if not self.bound_to(logits) and (positions := self._positions.host) is not None:
            largest = array("f", [0]) * len(logits)
            run = self._ops.bind_sample(logits, self._last[1], torch.frombuffer(largest, dtype=torch.float32))
            self._bound = BoundSampler(logits, run, positions, largest) if run else None
        return self._bound.run() if self._bound else self._ops.sample(logits, self._last[1])

    def _upload(self, step: pb.StepRequest, staging: Staging) -> SamplingTensors:
        samples, tensors = len(ints(step.sampled)), {}
        for column in _KERNEL_COLUMNS:
            values = np.frombuffer(getattr(step, column.name), column.dtype)
            if len(values) != samples:
                raise ValueError(f"Step {step.step} has {len(values)} settings for {samples} samples.")
            tensors[column.name] = staging.upload(values)
        return SamplingTensors(**tensors, positions=self._positions.tensor[:samples])


class Logits:
    """Views of a step's logits. Each kind of torch call is costly after a CPU's step, so a replay's are made once."""

    def __init__(self, whole: Tensor, vocab_size: int) -> None:
        self.whole = whole
        self.values = whole[:, :vocab_size].float()
        """In float32, without the embedding's padding."""
        self._host = self.values.numpy() if whole.is_cpu and whole.dtype is torch.float32 else None

    @property
    def is_reusable(self) -> bool:
        """Whether these follow the contents of `whole`, and keeping them holds no memory of a GPU."""
        return self._host is not None

    def largest(self, staging: Staging) -> "Tensor | npt.NDArray[np.float32]":
        """The largest logit of each row, on the host once `staging` is done. A NaN anywhere in the row gives NaN.

        A row whose largest logit is not finite gives no distribution. Biases and masks must not have been applied,
        because they add minus infinity on purpose and can hide a NaN.
        """
        return staging.download(self.values.amax(1)) if self._host is None else np.maximum.reduce(self._host, 1)


def _bias(logits: Tensor, step: pb.StepRequest, staging: Staging) -> None:
    """Joins short lists of biases into one launch. A long list is added row by row, to avoid a copy for each row."""
    (rows, vocab_size), places, values = logits.shape, [], []
    for biases in step.biases:
        samples, token_ids = indices(biases.samples, rows).astype(np.int64), indices(biases.token_ids, vocab_size)
        added = np.frombuffer(biases.values, "<f4")
        if len(token_ids) <= _SHORT_LIST:
            places.append((samples[:, None] * vocab_size + token_ids).ravel())
            values.append(np.tile(added, len(samples)))
        else:
            uploaded = staging.upload(token_ids), staging.upload(added)
            for sample in samples.tolist():
                logits[sample].index_add_(0, *uploaded)
    if places:
        logits.view(-1).index_add_(0, staging.upload(np.concatenate(places)), staging.upload(np.concatenate(values)))


def _mask(logits: Tensor, masks: pb.Masks, staging: Staging) -> None:
    rows = staging.upload(indices(masks.samples, len(logits)).astype(np.int64))
    bits = staging.upload(np.frombuffer(masks.bits, np.uint8).reshape(len(rows), -1, 1))
    forbidden = (bits & staging.upload(1 << np.arange(8, dtype=np.uint8))).flatten(1)[:, : logits.shape[1]] == 0
    # What the grammar allows must beat what it forbids, even if a bias or a penalty has ruled it out.
    allowed = logits.index_select(0, rows).nan_to_num_(torch.finfo(logits.dtype).min)
    logits.index_copy_(0, rows, allowed.masked_fill_(forbidden, -torch.inf))
