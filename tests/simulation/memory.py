"""What each slot of a rank's cache and of a machine's mirror holds, and a copier for the real Mirror."""

import itertools
from collections import deque

from phalanx.protos import BLOCK_SIZE

GARBAGE = "garbage"


class Tainted(int):
    """Marks a slot or a state that is wrong, or was computed from a wrong one. A step can still run on it."""


def tainted(held):
    return (Tainted(held[0]), *held[1:]) if isinstance(held, tuple) else held


def is_tainted(held):
    return isinstance(held, tuple) and isinstance(held[0], Tainted)


class Machine:
    """The shards that share a mirror. It is lost with the last of its holders."""

    _ids = itertools.count()

    def __init__(self):
        self.id = f"mirror{next(self._ids)}"
        self.damaged_weights = set()
        """The held weights that no longer match their checksums, by rank and size."""
        self.pins = {}
        """The id of each pinned checkpoint, by its key."""
        self.rows = {}
        """By KV head and place."""
        self.shapes = {}
        """For each page, the latest epoch and step that has written it, and the shape that it wrote."""
        self.states = {}
        """By head and page."""
        self.damaged, self.damaged_states = set(), set()
        """The pages that fail their checksums, until they are written from their start."""
        self.writers = {}
        """The epoch of each copier that is open."""


class Copier:
    """With a lag it copies as a GPU's does: later, and whatever the slot holds by then."""

    def __init__(self, cache, machine, parts, epoch, rng, seen, lag=0, skips=0, states=None):
        """`parts` has, for each shape, the parts of a page that this rank holds. Those of shape 0 are its heads."""
        self._parts = parts
        self._states = states
        self._cache, self._machine, self._heads, self._epoch = cache, machine, parts[0], epoch
        self._rng, self._seen, self._lag, self._skips = rng, seen, lag, skips
        self._saves, self._mirrored_step, self._unmirrored = deque(), 0, []
        machine.writers[self] = epoch

    def close(self):
        self._machine.writers.pop(self, None)

    def restore(self, blocks, pages, shapes):
        self._seen["restores"] += 1
        first_failed = {}
        for block, page, shape in zip(blocks, pages, shapes or [0] * len(blocks), strict=True):
            is_its_shape = self._machine.shapes.get(page, [shape])[-1] == shape
            for offset in range(BLOCK_SIZE):
                row, *others = {
                    self._machine.rows.get((part, page * BLOCK_SIZE + offset)) for part in self._parts[shape]
                }
                self._cache[block * BLOCK_SIZE + offset] = GARBAGE if others or not is_its_shape else row
                if page in self._machine.damaged:
                    slot, first_failed[block] = block * BLOCK_SIZE + offset, 0
                    self._cache[slot] = tainted(self._cache[slot])
        return first_failed

    def restore_states(self, states, pages):
        for state, page in zip(states, pages, strict=True):
            self._seen["restored states"] += 1
            held, *others = {self._machine.states.get((head, page)) for head in self._heads}
            self._states[state] = GARBAGE if others else tainted(held) if page in self._machine.damaged_states else held
        return sorted(self._machine.damaged_states.intersection(pages))

    def save(self, step, slots, places, states, shapes):
        if self._rng.random() < self._skips:
            self._seen["steps not copied"] += 1
            self._unmirrored.append(step)
            slots, places, states, shapes = (), (), {}, ()
        self._saves.append((step, slots, places, states, shapes or [0] * len(slots)))
        self.catch_up(self._rng.randint(0, self._lag))

    def catch_up(self, left=0):
        while len(self._saves) > left:
            self._mirrored_step, slots, places, states, shapes = self._saves.popleft()
            if max(places, default=-1) >= 0 and max(self._machine.writers.values(), default=0) > self._epoch:
                self._seen["writes by stragglers"] += 1
            for slot, place, shape in zip(slots, places, shapes, strict=True):
                if place < 0:
                    continue
                if not place % BLOCK_SIZE:
                    self._machine.damaged.discard(place // BLOCK_SIZE)
                page, write = place // BLOCK_SIZE, (self._epoch, self._mirrored_step, shape)
                latest = self._machine.shapes[page] = max(self._machine.shapes.get(page, write), write)
                assert latest[-1] == shape or latest[0] > self._epoch, "a late rank left stale or garbage rows"
                for part in self._parts[shape]:
                    self._machine.rows[part, place] = self._cache.get(slot)
            for head, (state, page) in itertools.product(self._heads, states.items()):
                self._machine.states[head, page] = self._states.get(state)
                self._machine.damaged_states.discard(page)

    @property
    def is_open(self):
        return self in self._machine.writers

    def parts_of(self, entry):
        return self._heads if entry.is_state else self._parts[entry.shape]

    def read_page(self, entry):
        """This rank's parts of the page of a store's entry, or None if the page fails its checksums."""
        machine, places = self._machine, range(entry.page * BLOCK_SIZE, (entry.page + 1) * BLOCK_SIZE)
        if entry.page in (machine.damaged_states if entry.is_state else machine.damaged):
            return None
        if entry.is_state:
            return {head: [machine.states.get((head, entry.page))] for head in self._heads}
        return {part: [machine.rows.get((part, place)) for place in places] for part in self.parts_of(entry)}

    def write_page(self, entry, parts):
        machine = self._machine
        (machine.damaged_states if entry.is_state else machine.damaged).discard(entry.page)
        if entry.is_state:
            machine.states |= {(head, entry.page): rows[0] for head, rows in parts.items()}
            return
        machine.shapes[entry.page] = self._epoch, 0, entry.shape
        for part, rows in parts.items():
            machine.rows |= {(part, place): row for place, row in enumerate(rows, entry.page * BLOCK_SIZE)}

    def progress(self):
        unmirrored, self._unmirrored = self._unmirrored, []
        return self._mirrored_step, unmirrored

    def stragglers(self):
        return sorted({epoch for epoch in self._machine.writers.values() if epoch < self._epoch})
