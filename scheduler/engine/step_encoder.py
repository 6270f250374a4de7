"""Packs a batch into the message that every rank gets."""

import struct
from array import array

from phalanx.formats.step_columns import ROW_SLICES, pack_row
from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.cache_groups import blocks_for
from phalanx.scheduler.engine.batch import Batch
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.image import rope_axes
from phalanx.scheduler.request import Biases

_WEAKEST_PENALTY, _STRONGEST_PENALTY = 1e-30, 1e30
"""A logit that a repetition penalty within these multiplies or divides is still finite as a float32."""


class _Sent:
    """What the ranks kept of a sequence from the last step, which the next one refers to in place of repeating."""

    __slots__ = (
        *("blocks", "cache", "has_axes", "index", "penalties"),
        *("sample", "settings", "stride", "tallied_tokens", "tally"),
    )

    def __init__(self, sequence: Sequence) -> None:
        assert sequence.cache
        self.cache = sequence.cache
        """A preempted sequence gets another cache, so comparing this one shows whether the other fields still hold."""
        self.index, self.blocks, self.sample = -1, 0, 0
        """Its place among the sequences, the blocks of its table, and its last place among the samples."""
        self.stride = 0
        """How far apart its samples are, in a run."""
        self.tally, self.tallied_tokens = 0, 0
        """Its place among the penalties, from 1, and the tokens that were known."""
        self.has_axes = any(placed.image.grid[0] for placed in sequence.request.images)
        sampling = sequence.request.sampling
        self.settings = pack_row(sampling, sequence.request.seed)
        repetition = min(max(sampling.repetition_penalty, _WEAKEST_PENALTY), _STRONGEST_PENALTY)
        penalties = repetition, sampling.presence_penalty, sampling.frequency_penalty
        self.penalties = array("f", penalties).tobytes() if sampling.has_penalties else b""

    def tokens(self, sequence: Sequence, start: int, stop: int) -> "array[int]":
        """A token that the last step or run is still sampling is given as a reference to that sample."""
        tokens = sequence.token_range(start, stop)
        for later in reversed(range(stop - max(start, sequence.length))):
            tokens.append(-1 - self.sample + later * self.stride)
        return tokens


class StepEncoder:
    """For the steps of one epoch, in order."""

    def __init__(self, groups: int = 1) -> None:
        self.groups = groups
        """The number of cache groups, which is the number of table entries for each 16 tokens."""
        self._last: dict[Sequence, _Sent] = {}

    def shards_hold(self, sequence: Sequence) -> tuple[bool, bool]:
        """Whether the next step can leave out its block table, and the tokens that its penalties count."""
        sent = self._last.get(sequence)
        return (True, sent.tally > 0) if sent and sent.cache is sequence.cache else (False, False)

    def encode(self, step: pb.StepRequest, batch: Batch) -> None:
        last, extras, self._last = self._last, _Extras(step), (present := dict[Sequence, _Sent]())
        token_ids, block_tables = array("i"), array("i")
        kept_tables, sampled, settings = list[int](), list[int](), list[bytes]()
        guesses, has_axes, later, count = batch.guesses, False, batch.steps - 1, len(batch)
        for index, (sequence, start, stop, samples, scored) in enumerate(batch.entries()):
            if (sent := last.get(sequence)) is None or sent.cache is not sequence.cache:
                sent = _Sent(sequence)
            present[sequence] = sent
            has_axes |= sent.has_axes
            if scored:
                extras.score(sequence, scored, len(token_ids) - start)
            guessed, end, stop = None, stop, stop - later
            if start >= sequence.length:
                token_ids.append(-1 - sent.sample)
            elif guessed := guesses.get(sequence):
                stop -= len(guessed)
                token_ids += sent.tokens(sequence, start, stop) + guessed
            else:
                token_ids += sent.tokens(sequence, start, stop)
            kept_tables.append(sent.index)
            sent.index = index
            # After wrong guesses, a context can be shorter than it was.
            if not 0 <= sent.blocks * BLOCK_SIZE - end < BLOCK_SIZE:
                block_tables += sent.cache.entries(sent.blocks, blocks := blocks_for(end))
                sent.blocks = blocks
            if not samples:
                sent.tally = 0
                continue
            if not sequence.is_plain or stop >= sequence.masked_from:
                extras.adjust(sequence, stop, len(sampled))
            if sent.penalties:
                extras.penalise(sequence, sent, stop, len(sampled))
            sent.sample, sent.stride = len(sampled) + later * count, count
            settings.append(sent.settings)
            sampled.append(index)
            if guessed:
                extras.guess(sequence, sent, guessed, len(sampled))
                settings += [sent.settings] * len(guessed)
                sampled += [index] * len(guessed)

        step.token_ids, step.block_tables = token_ids.tobytes(), block_tables.tobytes()
        step.kept_tables, step.sampled = _packed(kept_tables), _packed(sampled)
        step.query_lens, step.context_lens = _packed(batch.query_lens), _packed(batch.context_lens)
        if next(iter(present)).rope_switch:
            step.rope_lens = _packed([sequence.rope_len for sequence in present])
        if rows := memoryview(b"".join(settings)):
            for name, code, part in ROW_SLICES:
                setattr(step, name, rows.cast(code)[part].tobytes())
        if has_axes:
            _place_on_axes(step, batch)
        extras.finish()


def _place_on_axes(step: pb.StepRequest, batch: Batch) -> None:
    axes, first_row, shifts = array("i"), 0, array("i")
    for sequence, start, stop, *_ in batch.entries():
        request = sequence.request
        shifts.append(request.rope_shift)
        if start < request.images_end:
            for row, place in enumerate(rope_axes(request.images, start, stop), first_row):
                axes.extend((row, *place))
        first_row += stop - start
    step.rope_shifts, step.rope_axes = shifts.tobytes(), axes.tobytes()


def _packed(values: list[int]) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)


class _Extras:
    """The parts of a step that most sequences do without."""

    def __init__(self, step: pb.StepRequest) -> None:
        self._step = step
        self._rows, self._next_ids, self._tops = array("i"), array("i"), array("i")
        self._biases: dict[int, tuple[Biases, list[int]]] = {}
        """By identity: the completions of a call share theirs."""
        self._penalised, self._penalties, self._tallied_ids = list[int](), list[bytes](), array("i")

    def score(self, sequence: Sequence, positions: range, row_of_position_0: int) -> None:
        self._rows.extend(row_of_position_0 + position for position in positions)
        self._next_ids += sequence.request.prompt[positions.start + 1 : positions.stop + 1]
        self._tops.extend([sequence.request.sampling.prompt_logprobs or 0] * len(positions))

    def adjust(self, sequence: Sequence, stop: int, sample: int) -> None:
        if biases := sequence.biases_at(stop):
            self._biases.setdefault(id(biases), (biases, []))[1].append(sample)
        self._step.awaits_masks |= stop >= sequence.masked_from

    def penalise(self, sequence: Sequence, sent: _Sent, stop: int, sample: int) -> None:
        if sent.tally:
            start = sent.tallied_tokens
            self._penalised += sample, sent.tally, stop - start, 0
        else:
            start, of_prompt = len(sequence.request.prompt), sequence.request.penalised_prompt
            self._penalised += sample, 0, len(of_prompt) + stop - start, len(of_prompt)
            self._tallied_ids += of_prompt
        self._penalties.append(sent.penalties)
        self._tallied_ids += sent.tokens(sequence, start, stop)
        sent.tally, sent.tallied_tokens = len(self._penalties), sequence.length

    def guess(self, sequence: Sequence, sent: _Sent, tokens: "array[int]", first_sample: int) -> None:
        for sample, token in enumerate(tokens, first_sample):
            self.adjust(sequence, sequence.length, sample)
            if sent.penalties:
                self._penalised += sample, -1, 1, 0
                self._penalties.append(sent.penalties)
                self._tallied_ids.append(token)

    def finish(self) -> None:
        step = self._step
        step.scored_rows, step.scored_token_ids = self._rows.tobytes(), self._next_ids.tobytes()
        step.scored_logprobs = self._tops.tobytes()
        for biases, samples in self._biases.values():
            step.biases.add(samples=_packed(samples), token_ids=biases.token_ids, values=biases.values)
        if self._penalties:
            step.penalties.rows, step.penalties.settings = _packed(self._penalised), b"".join(self._penalties)
            step.penalties.token_ids = self._tallied_ids.tobytes()
