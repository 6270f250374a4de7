"""The repetition, presence and frequency penalties, and the tallies of tokens that they need."""

from array import array
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from phalanx.protos import shard_pb2 as pb
from phalanx.shard.device.staging import Staging
from phalanx.shard.runner.inputs import ints, resolve_tokens

_ENTRIES_AT_ONCE = 1 << 19
"""Applying a penalty takes some 60 bytes of the device, and a step can have one for each of its logits."""


class _Tally:
    """A sequence's distinct tokens, and how often its output has each. It stops growing long before a context does.

    A token of both the prompt and the output has an entry for each.
    """

    def __init__(self, prompt: "array[int]") -> None:
        self.tokens = prompt
        self.counts = array("i", [0]) * len(prompt)
        self._places: dict[int, int] = {}

    def count(self, token: int) -> None:
        if (place := self._places.setdefault(token, len(self.tokens))) == len(self.tokens):
            self.tokens.append(token)
            self.counts.append(0)
        self.counts[place] += 1


def later_in_run(penalties: pb.Penalties, first: int, samples: int, steps: int) -> pb.Penalties:
    """The penalties of a run's step that follows `steps` others, each with that many samples, from those of its first.

    They leave the tallies as they are, and refer to the run's own samples as if those began at sample `first`.
    """
    rows, given, token_ids, end = array("i", penalties.rows), array("i", penalties.token_ids), array("i"), 0
    for place, row in enumerate(range(0, len(rows), 4), 1):
        sample, start, end = rows[row], end, end + rows[row + 2]
        passing = [token for token in given[start:end] if token < 0]
        passing += [-1 - (first + index * samples + sample) for index in range(steps)]
        rows[row + 1 : row + 4] = array("i", (place, len(passing), 0))
        token_ids.extend(passing)
    return pb.Penalties(rows=rows.tobytes(), settings=penalties.settings, token_ids=token_ids.tobytes())


class Penalties:
    def __init__(self) -> None:
        self._tallies: list[_Tally] = []

    def borrow(self, other: "Penalties") -> None:
        """Lets the next `apply` refer to the other's tallies. It leaves them as they are if it has only references."""
        self._tallies = other._tallies

    def apply(self, logits: Tensor, penalties: pb.Penalties, previous: Tensor, staging: Staging) -> None:
        """In place, on many sequences at once. It must be given each step that has penalties, in order."""
        (samples, vocab_size), rows = logits.shape, ints(penalties.rows).reshape(-1, 4)
        is_negative = (rows < (0, -1, 0, 0)).any() or rows[0, 1] < 0
        if is_negative or rows[:, 0].max() >= samples or rows[:, 1].max() > len(self._tallies):
            raise ValueError("A step has penalties with an index out of range.")
        all_starts = rows[:, 0].astype(np.int64) * vocab_size
        all_settings = np.frombuffer(penalties.settings, "<f4").reshape(len(rows), 3)
        flat, end = logits.view(-1), 0
        totals = torch.zeros_like(flat)
        for tokens, times, lengths in self._extend(rows.tolist(), array("i", penalties.token_ids)):
            part = slice(end, end := end + len(lengths))
            if not tokens:
                continue
            owners = staging.upload(np.arange(len(lengths), dtype=np.int32).repeat(lengths))
            starts, settings = staging.upload(all_starts[part]), staging.upload(all_settings[part])
            places = starts.index_select(0, owners) + resolve_tokens(ints(tokens), previous, vocab_size, staging)
            repetition, presence, frequency = settings.index_select(0, owners).unbind(1)
            # A token can have several entries. They all then write one value to one place.
            counts = totals.index_add_(0, places, staging.upload(ints(times)).float()).gather(0, places)
            values = flat.gather(0, places)
            values = torch.where(values > 0, values / repetition, values * repetition)
            flat.scatter_(0, places, values - (presence * (counts > 0) + frequency * counts))

    def _extend(self, rows: list[list[int]], new: "array[int]") -> "Iterator[tuple[array[int], array[int], list[int]]]":
        """For some rows at a time: their tokens in turn, the counts of those, and how many each row has."""
        tokens, counts, lengths, tallies, end = array("i"), array("i"), [], [], 0
        # Samples that are still unknown, and guesses: they count for this step only.
        passing = array("i")
        for _, kept, length, prompt_len in rows:
            start, first, end = len(tokens), end, end + length
            if kept < 0:
                passing += new[first:end]
            else:
                tally = self._tallies[kept - 1] if kept else _Tally(new[first : first + prompt_len])
                passing = array("i")
                for token in new[first + prompt_len : end]:
                    if token >= 0:
                        tally.count(token)
                    else:
                        passing.append(token)
            tokens += passing
            counts += array("i", [1]) * len(passing)
            tokens += tally.tokens
            counts += tally.counts
            lengths.append(len(tokens) - start)
            tallies.append(tally)
            if len(tokens) >= _ENTRIES_AT_ONCE:
                yield tokens, counts, lengths
                tokens, counts, lengths = array("i"), array("i"), []
        self._tallies = tallies
        yield tokens, counts, lengths
