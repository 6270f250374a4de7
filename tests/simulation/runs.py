"""A rank that takes runs, for a model that knows only single steps."""

from array import array

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.cache_groups import blocks_for
from tests.simulation.memory import GARBAGE
from tests.simulation.model import PagedModel, chunks


def _packed(values):
    return array("i", values).tobytes()


class Running:
    """Mixed into a model, which then gets a run as single steps that keep nothing from each other.

    It computes the steps that a real rank leaves out too, and then spoils what they wrote. Only the same sequences, in
    the next request, get to read that, and what they write is spoiled in turn.
    """

    ends_early = True
    _left_out = ()
    """After a run whose sequences all ended: for each, the slots and the states that its later steps wrote."""

    def step(self, step, masks=None):
        if not (step.run.steps or self._left_out):
            return super().step(step, masks)
        assert not (step.run.steps and (step.awaits_masks or step.restores or step.state_restores)), (
            "a run has masks or restores"
        )
        groups, steps = len(self._windows), step.run.steps or 1
        spans = [(start, stop - steps + 1, table) for start, stop, table in chunks(step, self._tables, groups)]
        tokens, histories = self._resolve(step.token_ids), self._read_penalties(step.penalties)
        tallies, dead, rows = self._histories, self._lend_left_out(step, spans), len(tokens)
        result, ended, counted = pb.StepResponse(), set(), steps
        sources, stores = step.state_sources, list(zip(*[iter(array("i", step.state_stores))] * 2, strict=True))
        samples, written, used, used_states = [], [], [], []
        for later in range(steps):
            own = [(row % rows, state) for row, state in stores if row // rows == later]
            assert steps == 1 or self._states is None or [row for row, _ in own] == list(range(rows))
            answer = super().step(self._single(step, spans, later, tokens, histories, sources, own), masks)
            tokens, sources = self.samples, _packed(state for _, state in own)
            samples += tokens
            used.append(self.used)
            used_states.append([(None, [])] * len(spans) if self._states is None else self._states.used)
            if later < counted:
                result.MergeFrom(answer)
                written += self.written
            histories = {sample: [*history, tokens[sample]] for sample, history in histories.items()}
            ended.update(index for index, token in enumerate(tokens) if token in step.run.end_token_ids)
            if self.ends_early and len(spans) in (len(ended), len(dead)):
                counted = min(counted, later + 1)

        def writes(index, first_step):
            parts = [part for each in used[first_step:] for part in each[index * groups : (index + 1) * groups]]
            states = [state for each in used_states[first_step:] for state in each[index][1]]
            return [slot for slots, old in parts for slot in slots[old:]], states

        has_ended = counted < steps or (self.ends_early and step.run.steps and len(ended) == len(spans))
        self._left_out = [self._spoil(*writes(index, counted)) for index in range(len(spans))] if has_ended else ()
        for index, (slots, states) in dead.items():
            if slots:
                self._spoil(slots, states)
                self._spoil(*writes(index, 0))
        # A run counts as one chunk of each sequence.
        self.samples, self.written, self._histories = samples, written, tallies
        self.used = [(first + [new[-1] for new, _ in rest], old) for (first, old), *rest in zip(*used, strict=True)]
        if self._states is not None:
            self._states.used = [(read, writes(index, 0)[1]) for index, (read, _) in enumerate(used_states[0])]
        return result

    def _lend_left_out(self, step, spans):
        """Returns what was put back for each of the step's sequences that had ended."""
        dead, row, tokens = {}, 0, array("i", step.token_ids)
        for index, (start, stop, _) in enumerate(spans if self._left_out else ()):
            if tokens[row] < 0:
                dead[index] = slots, states = self._left_out[(-1 - tokens[row]) % len(self._left_out)]
                self._cache.update(slots)
                (self._states if states else {}).update(states)
            row += stop - start
        return dead

    def _single(self, step, spans, later, tokens, histories, sources, stores):
        single, groups = pb.StepRequest(), len(self._windows)
        single.CopyFrom(step)
        for name in ("run", "kept_tables", "penalties"):
            single.ClearField(name)
        single.token_ids, single.context_lens = _packed(tokens), _packed(stop + later for _, stop, _ in spans)
        single.block_tables = b"".join(table[: groups * blocks_for(stop + later)].tobytes() for _, stop, table in spans)
        single.penalties.rows = _packed(n for sample, own in histories.items() for n in (sample, 0, len(own), 0))
        single.penalties.token_ids = _packed(token for own in histories.values() for token in own)
        single.state_sources, single.state_stores = sources, _packed(n for pair in stores for n in pair)
        return single

    def _spoil(self, slots, states):
        """Returns what they held."""
        held = {slot: self._cache[slot] for slot in slots}, {state: self._states[state] for state in states}
        self._cache.update(dict.fromkeys(slots, GARBAGE))
        (self._states if states else {}).update(dict.fromkeys(states, GARBAGE))
        return held


class RunningModel(Running, PagedModel):
    pass
