"""A rank's recurrent states. Each holds its position, and an entry that depends on every token before it."""

from array import array

from phalanx.scheduler.engine import batcher
from phalanx.scheduler.engine.cache import sequence_states
from tests.simulation.memory import GARBAGE

STATE_BYTES = 128 << 20
"""Of all ranks together. It is so large that copies and restores take several steps."""


def shorten_intervals(patch):
    """Simulated sequences have under 100 tokens, and should still pass several saved states."""
    for name, tokens in {"SAVE_INTERVAL": 32, "_OUTPUT_INTERVAL": 16, "_GUESS_REACH": 28}.items():
        patch(sequence_states, name, tokens)
    patch(batcher, "SAVE_INTERVAL", 32)


def _pairs(packed):
    values = array("i", packed)
    return list(zip(values[::2], values[1::2], strict=True))


class States(dict):
    def __init__(self, size):
        super().__init__()
        self.size = size
        self.used = []
        """For each sequence of the last step, what it read, and the states that it stored."""

    def spoil(self, step):
        self.update({state: GARBAGE for _, state in _pairs(step.state_stores)})

    def advance(self, step, chunks):
        """`chunks` has each sequence's start, its entries from the position before that on, and its kind."""
        sources, stores = array("i", step.state_sources), dict(_pairs(step.state_stores))
        assert len(set(stores.values())) == len(_pairs(step.state_stores)), "a row or a state is stored twice"
        assert all(0 <= state < self.size for state in stores.values()), "a step wrote past the cache"
        row, self.used = 0, []
        for index, (source, (start, entries, kind)) in enumerate(zip(sources, chunks, strict=True)):
            is_sound = self.get(source) == (start, entries[0], kind) if start else source == -1
            assert is_sound, "a step read a state that is stale or garbage"
            self.used.append((self.get(source), stored := []))
            for position, entry in enumerate(entries[1:], start + 1):
                if (state := stores.pop(row, None)) is not None:
                    assert state not in sources[:index] + sources[index + 1 :], "a state is stored and read in one step"
                    self[state] = position, entry, kind
                    stored.append(state)
                row += 1
        assert not stores, "a state is stored after a row that the step lacks"
