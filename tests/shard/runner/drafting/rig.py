"""Asks the ranks of `Ranks` for guesses in its steps, and keeps them instead of using them."""

from array import array
from typing import NamedTuple

from phalanx.protos import shard_pb2 as pb
from tests.shard.models.ranks import MAX_LEN, Ranks


def draft_model(folder, **fields):
    config = (folder / "config.json").read_text()
    fields = {"lanes": 6, "lane_tokens": MAX_LEN} | fields
    return pb.Drafter(model=str(folder), folder=str(folder), config_json=config, **fields)


class Guessed(NamedTuple):
    prompt: list[int]
    output: list[int]
    """What the sequence had before the guesses."""
    run: pb.Drafts.Run


class DraftingRanks(Ranks):
    def __init__(self, folder, size, drafter, **options):
        super().__init__(folder, size, drafter=drafter, **options)
        self.most_guesses, self.least_confidence, self.catch_up_tokens = 4, 0, 512
        self.is_named = lambda: True
        """Whether the next sequence of a step gets an entry."""
        self.guessed: list[Guessed] = []
        self.drafts: list[pb.Drafts] = []
        self._drafter, self._lanes, self._named = drafter, {}, {}
        self._next_step, self._on_result = self.engine.next_step, self.engine.on_result
        self.engine.next_step, self.engine.on_result = self._ask, self._keep

    def _open_epoch(self):
        super()._open_epoch()
        self._lanes.clear()

    def _ask(self):
        if not ((step := self._next_step()) and step.query_lens):
            return step
        named = self._named[step.epoch.number, step.step] = []
        step.drafting.least_confidence, step.drafting.catch_up_tokens = self.least_confidence, self.catch_up_tokens
        self._lanes = {sequence: held for sequence, held in self._lanes.items() if not sequence.finished}
        for index, (sequence, start, stop, samples, _) in enumerate(self.engine.in_flight[-1].batch):
            if not ((samples or self._drafter.is_head) and self.is_named()):
                continue
            free = set(range(self._drafter.lanes)) - {lane for lane, _ in self._lanes.values()}
            is_new = sequence not in self._lanes
            lane, told = (min(free), 0) if is_new else self._lanes[sequence]
            entry = step.drafting.entries.add(sequence=index, lane=lane, is_new=is_new)
            entry.most_guesses = self.most_guesses * samples
            if not self._drafter.is_head:
                entry.earlier_token_ids = array("i", sequence.token_range(min(told, start), start)).tobytes()
            elif not samples:
                entry.next_token_id = sequence.token_range(stop, stop + 1)[0]
            self._lanes[sequence] = lane, start
            named.append(sequence)
        return step

    def _keep(self, rank, result):
        if (step := self._on_result(rank, result)) and step.batch:
            self.drafts.append(drafts := step.results[0].drafts)
            for sequence, run in zip(self._named[result.epoch.number, step.number], drafts.runs, strict=True):
                if run.token_ids and not sequence.finished:
                    assert run.position == sequence.length
                    self.guessed.append(Guessed(list(sequence.request.prompt), list(sequence.output), run))
        return step
