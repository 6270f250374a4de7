"""The repetition, presence and frequency penalties, and the tallies of tokens that they need."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from phalanx.protos import shard_pb2 as pb
from phalanx.shard.inputs import ints, resolve_tokens
from phalanx.shard.staging import Staging


class _Tally:
    """A sequence's distinct tokens, and how often its output has each. It stops growing long before a context does."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self.tokens = array("i", dict.fromkeys(prompt))
        self.counts = array("i", [0]) * len(self.tokens)
        self._places = dict(zip(self.tokens, range(len(self.tokens)), strict=True))

    def count(self, token: int) -> None:
        if (place := self._places.setdefault(token, len(self.tokens))) == len(self.tokens):
            self.tokens.append(token)
            self.counts.append(0)
        self.counts[place] += 1


class Penalties:
    def __init__(self) -> None:
        self._tallies: list[_Tally] = []

    def apply(self, logits: Tensor, penalties: pb.Penalties, previous: Tensor, staging: Staging) -> None:
        """In place, on every sequence at once. It must be given each step that has penalties, in order."""
        (samples, vocab_size), rows = logits.shape, ints(penalties.rows).reshape(-1, 4)
        if rows.min() < 0 or rows[:, 0].max() >= samples or rows[:, 1].max() > len(self._tallies):
            raise ValueError("A step has penalties with an index out of range.")
        tokens, times, lengths = self._extend(rows.tolist(), array("i", penalties.token_ids))
        owners = staging.upload(np.arange(len(rows), dtype=np.int32).repeat(lengths))
        starts = staging.upload(rows[:, 0].astype(np.int64) * vocab_size)
        settings = staging.upload(np.frombuffer(penalties.settings, "<f4").reshape(len(rows), 3))

        places = starts.index_select(0, owners) + resolve_tokens(ints(tokens), previous, vocab_size, staging)
        repetition, presence, frequency = settings.index_select(0, owners).unbind(1)
        flat = logits.view(-1)
        # A token that is still being sampled may repeat one of the tally. Both then write one value to one place.
        counts = torch.zeros_like(flat).index_add_(0, places, staging.upload(ints(times)).float()).gather(0, places)
        values = flat.gather(0, places)
        values = torch.where(values > 0, values / repetition, values * repetition)
        flat.scatter_(0, places, values - (presence * (counts > 0) + frequency * counts))

    def _extend(self, rows: list[list[int]], new: Sequence[int]) -> "tuple[array[int], array[int], list[int]]":
        """The tokens of all rows in turn, their counts, and how many each row has."""
        tokens, counts, lengths, tallies, end = array("i"), array("i"), [], [], 0
        for _, kept, length, prompt_len in rows:
            start, first, end = len(tokens), end, end + length
            tally = self._tallies[kept - 1] if kept else _Tally(new[first : first + prompt_len])
            for token in new[first + prompt_len : end]:
                if token >= 0:
                    tally.count(token)
                else:
                    tokens.append(token)
                    counts.append(1)
            tokens += tally.tokens
            counts += tally.counts
            lengths.append(len(tokens) - start)
            tallies.append(tally)
        self._tallies = tallies
        return tokens, counts, lengths
