"""From a drafter's logits to guesses, on rank 0."""

from array import array
from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional

from phalanx.formats.step_columns import COLUMNS
from phalanx.kernels.ops import Ops
from phalanx.kernels.reference import gumbel_noise_of
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.device.staging import Staging
from phalanx.shard.runner.drafting.asks import Ask
from phalanx.shard.runner.inputs import ints
from phalanx.shard.runner.sampling.sampler import Sampler

_RIVALS = 16
"""A guess's confidence is judged against this many of the likeliest tokens."""
_FAINTEST_RIVAL = 6
"""How far a logit may be below the guess's and still matter."""
_WIDTHS = {column.name: np.dtype(column.dtype).itemsize for column in COLUMNS}


class GuessSampler:
    """Draws a guess just as the model will draw its token, with the same noise, so that the two often agree."""

    def __init__(self, ops: Ops, limits: pb.Slice, served: Sampler) -> None:
        self._vocab_size, self._served = limits.vocab_size, served
        self._sampler = Sampler(ops, limits.max_num_seqs)
        self._no_tokens = torch.zeros(0, dtype=torch.int32, device=ops.device)

    def sample(
        self, logits: Tensor, step: pb.StepRequest, asks: Sequence[Ask], staging: Staging, wait: Callable[[], None]
    ) -> None:
        """Adds a guess to each ask, from its row of logits. `step` must be the last that the model sampled."""
        if (missing := self._vocab_size - logits.shape[1]) > 0:
            logits = functional.pad(logits, (0, missing), value=-torch.inf)
        elif missing:
            logits = logits[:, : self._vocab_size]
        positions = array("i", [ask.position + len(ask.guesses) for ask in asks])
        own, untallied = _settings(step, asks), self._no_tokens
        own.sampled, own.context_lens = array("i", range(len(asks))).tobytes(), positions.tobytes()
        if step.penalties.rows and (tokens := _add_penalties(own, step, asks)):
            self._sampler.penalties.borrow(self._served.penalties)
            untallied = staging.upload(ints(tokens))
        logits = logits if logits.dtype is torch.float32 else logits.float()
        logits = self._sampler.adjust(logits, own, pb.Masks(), untallied, staging)
        chosen = self._sampler.draw(logits, own, staging)
        if logits.is_cpu:
            contests = list(map(_contest, logits.numpy(), chosen.tolist()))
        else:
            rivals = logits.topk(min(_RIVALS, self._vocab_size), sorted=False).indices
            ids = torch.cat([chosen.long()[:, None], rivals], 1)
            ids, values = staging.download(ids), staging.download(logits.gather(1, ids))
            wait()
            contests = list(zip(ids.numpy(), values.numpy(), strict=True))
        settings = zip(array("f", own.temperatures), array("q", own.seeds), positions, strict=True)
        for ask, (row, scores), (temperature, seed, position) in zip(asks, contests, settings, strict=True):
            if temperature:
                scores = scores + temperature * gumbel_noise_of(seed, position, row).numpy()
            ask.guesses.append(int(row[0]))
            ask.confidences.append(_confidence(row, scores))


def _contest(logits: npt.NDArray[np.float32], guess: int) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.float32]]:
    """The ids and the logits of the guess and then of its rivals. On a CPU, torch's topk takes a tenth of a pass."""
    near = (logits > logits[guess] - _FAINTEST_RIVAL).nonzero()[0]
    if len(near) > _RIVALS:
        near = near[logits[near].argpartition(-_RIVALS)[-_RIVALS:]]
    token_ids = np.array([guess, *near.tolist()])
    return token_ids, logits[token_ids]


def _confidence(token_ids: npt.NDArray[np.int64], scores: npt.NDArray[np.floating]) -> float:
    """The first token's share of the softmax. A rival that scores more was ruled out by top-k, top-p or min-p."""
    if not np.isfinite(scores[0]):
        return 0
    rivals = scores[(token_ids != token_ids[0]) & (scores <= scores[0])]
    return float(1 / (1 + np.exp(rivals - scores[0]).sum()))


def _settings(step: pb.StepRequest, asks: Sequence[Ask]) -> pb.StepRequest:
    """A step with a sample for each ask, which has the settings and biases of the last that counts."""
    own, samples = pb.StepRequest(), [ask.samples[-1] for ask in asks]
    for name, width in _WIDTHS.items():
        column = getattr(step, name)
        setattr(own, name, b"".join([column[sample * width : (sample + 1) * width] for sample in samples]))
    for biases in step.biases:
        biased = array("i", biases.samples)
        if rows := array("i", [row for row, sample in enumerate(samples) if sample in biased]):
            own.biases.add(samples=rows.tobytes(), token_ids=biases.token_ids, values=biases.values)
    return own


def _add_penalties(own: pb.StepRequest, step: pb.StepRequest, asks: Sequence[Ask]) -> "array[int]":
    """Refers to the step's tallies. Returns the tokens that those lack, which `own` refers to as samples."""
    places = {sample: place for place, sample in enumerate(array("i", step.penalties.rows)[::4])}
    rows, settings, tokens = array("i"), array("f"), array("i")
    for row, ask in enumerate(asks):
        if (place := places.get(ask.samples[0])) is not None:
            rows.extend((row, place + 1, ask.untallied + len(ask.guesses), 0))
            settings += array("f", step.penalties.settings)[3 * place : 3 * place + 3]
            tokens.extend(ask.tokens[-ask.untallied :] + ask.guesses)
    own.penalties.rows, own.penalties.settings = rows.tobytes(), settings.tobytes()
    own.penalties.token_ids = array("i", range(-1, -1 - len(tokens), -1)).tobytes()
    return tokens
