"""Packs a batch into the message that every rank gets."""

import struct
from array import array

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.batch import Batch, Chunk
from phalanx.scheduler.request import Biases, Request
from phalanx.scheduler.sequence import Sequence

_HOTTEST = 1e30
"""Still finite as a float32."""

_SETTINGS = struct.Struct("<fiffi4xQ")
_COLUMNS = ("temperatures", "top_ks", "top_ps", "min_ps", "logprobs")


def encode_step(epoch: pb.Epoch, number: int, batch: Batch) -> pb.StepRequest:
    """Also records in each sequence where its token and its table are, for the next step to refer to."""
    step = pb.StepRequest(epoch=epoch, step=number)
    followers, stops, chunks = batch.followers, batch.stops, batch.chunks
    token_ids = array("i", [-1 - sequence.sample_index for sequence in followers])
    kept_tables = [sequence.sent_index for sequence in followers]
    settings = [sequence.settings for sequence in followers]
    sampled, block_tables, extras = list(range(len(followers))), array("i"), _Extras(step)
    for index, sequence in enumerate(followers):
        if sequence.penalties:
            extras.penalise(sequence, stops[index], index)
        sequence.sent_in = number
        sequence.sent_index = sequence.sample_index = index
        if stops[index] % BLOCK_SIZE == 1:
            block_tables.append(sequence.blocks[sequence.sent_blocks])
            sequence.sent_blocks += 1

    for index, chunk in enumerate(chunks, len(followers)):
        sequence, start, stop, samples, scored = chunk
        if scored:
            extras.score(chunk, len(token_ids))
        token_ids += sequence.token_range(start, stop)

        is_kept = sequence.sent_in == number - 1
        kept_tables.append(sequence.sent_index if is_kept else -1)
        first, sequence.sent_blocks = sequence.sent_blocks * is_kept, -(-stop // BLOCK_SIZE)
        block_tables += sequence.blocks[first : sequence.sent_blocks]
        sequence.sent_in, sequence.sent_index = number, index

        if samples:
            if not sequence.is_plain:
                extras.adjust(chunk, len(sampled))
            if sequence.penalties:
                extras.penalise(sequence, stop, len(sampled))
            sequence.settings = sequence.settings or _pack_settings(sequence.request)
            settings.append(sequence.settings)
            sequence.sample_index = len(sampled)
            sampled.append(index)

    step.token_ids, step.block_tables = token_ids.tobytes(), block_tables.tobytes()
    step.kept_tables, step.sampled = _packed(kept_tables), _packed(sampled)
    step.query_lens = _packed([1]) * len(followers) + _packed([chunk.stop - chunk.start for chunk in chunks])
    step.context_lens = _packed(stops + [chunk.stop for chunk in chunks])
    if next(iter(batch)).sequence.rope_switch:
        step.rope_lens = _packed([sequence.rope_len for sequence in followers + [c.sequence for c in chunks]])
    if rows := memoryview(b"".join(settings)):
        for column, name in enumerate(_COLUMNS):
            setattr(step, name, rows.cast("i")[column :: _SETTINGS.size // 4].tobytes())
        step.seeds = rows.cast("Q")[3 :: _SETTINGS.size // 8].tobytes()
    extras.finish()
    return step


def _packed(values: list[int]) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)


def _pack_settings(request: Request) -> bytes:
    sampling = request.sampling
    temperature = 0 if sampling.is_greedy else min(sampling.temperature, _HOTTEST)
    top_k, logprobs = min(max(sampling.top_k, 0), 2**31 - 1), -1 if sampling.logprobs is None else sampling.logprobs
    return _SETTINGS.pack(temperature, top_k, sampling.top_p, sampling.min_p, logprobs, request.seed % 2**64)


class _Extras:
    """The parts of a step that most sequences do without."""

    def __init__(self, step: pb.StepRequest) -> None:
        self._step, self._number = step, step.step
        self._rows, self._next_ids, self._tops = array("i"), array("i"), array("i")
        self._biases: dict[int, tuple[Biases, list[int]]] = {}
        """By identity: the completions of a call share theirs."""
        self._penalised, self._penalties, self._tallied_ids = list[int](), list[bytes](), array("i")

    def score(self, chunk: Chunk, first_row: int) -> None:
        sequence, start, _, _, scored = chunk
        self._rows.extend(first_row + position - start for position in scored)
        self._next_ids += sequence.request.prompt[scored.start + 1 : scored.stop + 1]
        self._tops.extend([sequence.request.sampling.prompt_logprobs or 0] * len(scored))

    def adjust(self, chunk: Chunk, sample: int) -> None:
        if biases := chunk.sequence.biases_at(chunk.stop):
            self._biases.setdefault(id(biases), (biases, []))[1].append(sample)
        self._step.awaits_masks |= bool(chunk.sequence.request.sampling.constraint)

    def penalise(self, sequence: Sequence, stop: int, sample: int) -> None:
        tallied_in, place, start = sequence.tallied
        if tallied_in == self._number - 1:
            self._penalised += sample, place, stop - start, 0
        else:
            start, of_prompt = len(sequence.request.prompt), sequence.request.penalised_prompt
            self._penalised += sample, 0, len(of_prompt) + stop - start, len(of_prompt)
            self._tallied_ids += of_prompt
        self._penalties.append(sequence.penalties)
        self._tallied_ids += sequence.token_range(start, stop)
        sequence.tallied = self._number, len(self._penalties), sequence.length

    def finish(self) -> None:
        step = self._step
        step.scored_rows, step.scored_token_ids = self._rows.tobytes(), self._next_ids.tobytes()
        step.scored_logprobs = self._tops.tobytes()
        for biases, samples in self._biases.values():
            step.biases.add(samples=_packed(samples), token_ids=biases.token_ids, values=biases.values)
        if self._penalties:
            step.penalties.rows, step.penalties.settings = _packed(self._penalised), b"".join(self._penalties)
            step.penalties.token_ids = self._tallied_ids.tobytes()
