"""Packs a batch into the message that every rank gets.

This runs for every token of every stream, so a plain decode does as little as it can.
"""

import math
import struct
from array import array

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.batcher import Chunk
from phalanx.scheduler.request import Request
from phalanx.scheduler.sequence import Sequence

_HOTTEST = 1e30
"""Still finite as a float32."""

_SETTINGS = struct.Struct("<fiffi4xQ")
_COLUMNS = ("temperatures", "top_ks", "top_ps", "min_ps", "logprobs")


def encode_step(epoch: pb.Epoch, number: int, batch: list[Chunk]) -> pb.StepRequest:
    """Also records in each sequence where its token and its table are, for the next step to refer to."""
    step = pb.StepRequest(epoch=epoch, step=number)
    token_ids, block_tables = array("i"), array("i")
    kept_tables, sampled, settings = list[int](), list[int](), list[bytes]()
    extras = _Extras(step)
    for index, (sequence, start, stop, samples, scored) in enumerate(batch):
        if scored:
            extras.score(batch[index], len(token_ids))
        if start == len(sequence.tokens):
            token_ids.append(-1 - sequence.sample_index)
        else:
            token_ids += sequence.token_range(start, stop)

        is_kept = sequence.sent_in == number - 1
        kept_tables.append(sequence.sent_index if is_kept else -1)
        if not is_kept or stop > sequence.sent_blocks * BLOCK_SIZE:
            first, sequence.sent_blocks = sequence.sent_blocks * is_kept, -(-stop // BLOCK_SIZE)
            block_tables += sequence.blocks[first : sequence.sent_blocks]
        sequence.sent_in, sequence.sent_index = number, index

        if samples:
            if not sequence.is_plain:
                extras.adjust(batch[index], len(sampled))
            sequence.settings = sequence.settings or _pack_settings(sequence.request)
            settings.append(sequence.settings)
            sequence.sample_index = len(sampled)
            sampled.append(index)

    step.token_ids, step.block_tables = token_ids.tobytes(), block_tables.tobytes()
    step.kept_tables, step.sampled = _packed(kept_tables), _packed(sampled)
    step.query_lens = _packed([chunk.stop - chunk.start for chunk in batch])
    step.context_lens = _packed([chunk.stop for chunk in batch])
    if batch[0].sequence.rope_switch:
        step.rope_lens = _packed([chunk.sequence.rope_len for chunk in batch])
    if rows := memoryview(b"".join(settings)):
        for column, name in enumerate(_COLUMNS):
            setattr(step, name, rows.cast("i")[column :: _SETTINGS.size // 4].tobytes())
        step.seeds = rows.cast("Q")[3 :: _SETTINGS.size // 8].tobytes()
    extras.finish()
    return step


def _packed(values: list[int]) -> bytes:
    return array("i", values).tobytes()


def _pack_settings(request: Request) -> bytes:
    sampling = request.sampling
    temperature = 0 if sampling.is_greedy else min(sampling.temperature, _HOTTEST)
    top_k, logprobs = min(max(sampling.top_k, 0), 2**31 - 1), -1 if sampling.logprobs is None else sampling.logprobs
    return _SETTINGS.pack(temperature, top_k, sampling.top_p, sampling.min_p, logprobs, request.seed % 2**64)


class _Extras:
    """The parts of a step that most sequences do without."""

    def __init__(self, step: pb.StepRequest) -> None:
        self._step = step
        self._rows, self._next_ids, self._tops = array("i"), array("i"), array("i")
        self._biased, self._biased_ids, self._biases = array("i"), array("i"), array("f")

    def score(self, chunk: Chunk, first_row: int) -> None:
        sequence, start, _, _, scored = chunk
        self._rows.extend(first_row + position - start for position in scored)
        self._next_ids += sequence.tokens[scored.start + 1 : scored.stop + 1]
        self._tops.extend([sequence.request.sampling.prompt_logprobs or 0] * len(scored))

    def adjust(self, chunk: Chunk, sample: int) -> None:
        request, sampling = chunk.sequence.request, chunk.sequence.request.sampling
        too_short = chunk.stop - len(request.prompt) < sampling.min_tokens
        biases = {**sampling.logit_bias, **dict.fromkeys(request.end_token_ids if too_short else (), -math.inf)}
        self._biased.extend([sample] * len(biases))
        self._biased_ids.extend(biases)
        self._biases.extend(biases.values())
        if sampling.has_penalties:
            self._penalise(chunk.sequence, chunk.stop, sample)
        self._step.awaits_masks |= bool(sampling.constraint)

    def _penalise(self, sequence: Sequence, stop: int, sample: int) -> None:
        step, sampling = self._step, sequence.request.sampling
        tallied_in, place, length = sequence.tallied
        is_kept = tallied_in == step.step - 1
        step.penalties.add(
            sample=sample,
            presence=sampling.presence_penalty,
            frequency=sampling.frequency_penalty,
            repetition=sampling.repetition_penalty,
            token_ids=sequence.token_range(length * is_kept, stop).tobytes(),
            prompt_len=0 if is_kept else len(sequence.request.prompt),
            kept=place * is_kept,
        )
        sequence.tallied = step.step, len(step.penalties), len(sequence.tokens)

    def finish(self) -> None:
        step = self._step
        step.scored_rows, step.scored_token_ids = self._rows.tobytes(), self._next_ids.tobytes()
        step.scored_logprobs, step.bias_samples = self._tops.tobytes(), self._biased.tobytes()
        step.bias_token_ids, step.bias_values = self._biased_ids.tobytes(), self._biases.tobytes()
