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

    def apply(self, logits: Tensor, entries: Sequence[pb.Penalties], previous: Tensor, staging: Staging) -> None:
        """In place, on every sequence at once. It must be given each step that has penalties, in order."""
        rows, vocab_size = logits.shape
        if any(entry.sample >= rows or entry.kept > len(self._tallies) for entry in entries):
            raise ValueError("A step has penalties with an index out of range.")
        tokens, times, lengths = self._extend(entries)
        owners = staging.upload(np.arange(len(entries), dtype=np.int32).repeat(lengths))
        starts = staging.upload(np.array([entry.sample * vocab_size for entry in entries], np.int64))
        settings = staging.upload(np.array([(e.repetition, e.presence, e.frequency) for e in entries], np.float32))

        places = starts.index_select(0, owners) + resolve_tokens(ints(tokens), previous, vocab_size, staging)
        repetition, presence, frequency = settings.index_select(0, owners).unbind(1)
        flat = logits.view(-1)
        # A token that is still being sampled may repeat one of the tally. Both then write one value to one place.
        counts = torch.zeros_like(flat).index_add_(0, places, staging.upload(ints(times)).float()).gather(0, places)
        values = flat.gather(0, places)
        values = torch.where(values > 0, values / repetition, values * repetition)
        flat.scatter_(0, places, values - (presence * (counts > 0) + frequency * counts))

    def _extend(self, entries: Sequence[pb.Penalties]) -> "tuple[array[int], array[int], list[int]]":
        """The tokens of all entries in turn, their counts, and how many each entry has."""
        tokens, counts, lengths, tallies = array("i"), array("i"), [], []
        for entry in entries:
            new, start = array("i", entry.token_ids), len(tokens)
            tally = self._tallies[entry.kept - 1] if entry.kept else _Tally(new[: entry.prompt_len])
            for token in new[entry.prompt_len :]:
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
