"""The recurrent states of one sequence: those that it goes on from, and where it saves them.

A state cannot be cut back as a block table can. So a step also stores each earlier state that the sequence may soon
have to go back to, and a fault or a preemption takes the sequence back to a saved state.
"""

import enum
from array import array
from collections.abc import Iterator

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.cache.prefix_keys import PrefixKeys
from phalanx.scheduler.engine.cache.state_pool import SavedState, StatePool

SAVE_INTERVAL = 256
"""The tokens between a prompt's saved states, and the most that a fault makes a stream compute again."""
_OUTPUT_INTERVAL = 192
"""The rest of `SAVE_INTERVAL` is the time for the mirror to confirm a copy, which on a GPU takes some steps."""
_GUESS_REACH = 224
"""Draft tokens stop this far past the last confirmed state, so that a few steps of them cannot use up that time."""
_SHORT_TAIL = 8
"""A chat template may write the last few tokens of a prompt differently in the next turn, such as an empty thought."""

_Held = int | SavedState
"""A sequence's own state, or a saved one that it has pinned."""


class _Use(enum.IntEnum):
    """Why a state is stored within a chunk. When states run short, the lowest values get them."""

    ANCHOR = enum.auto()
    """A fault takes the sequence back to it."""
    REPEAT = enum.auto()
    """The next token is computed again if its mask is late. This state is not saved."""
    MARK = enum.auto()
    """Another request is likely to start from it."""
    PASSING = enum.auto()
    """It is saved only if that evicts nothing of value, so that a long prefill does not flush the prefix cache."""


class StepStates:
    """Collects the states that one step reads and stores."""

    def __init__(self) -> None:
        self.sources, self.stores = array("i"), array("i")
        self.wishes: list[tuple[_Use, SequenceStates, int, int]] = []
        """States to store if there is room, each with its position and its row."""
        self.spent: list[SavedState] = []
        """Each stays pinned until the step is made, or another sequence could store over it in the same step."""

    def finish(self, step: pb.StepRequest, pool: StatePool, steps: int = 1) -> None:
        for use, states, position, row in sorted(self.wishes, key=lambda wish: wish[0]):
            if pool.has_spare if use == _Use.PASSING else pool.available:
                self.stores.extend((row, state := pool.take()))
                states.on_stored(state, position, use, self)
        for saved in self.spent:
            pool.release(saved, pins=True)
        stores = self._step_by_step(steps) if steps > 1 else self.stores
        step.state_sources, step.state_stores = self.sources.tobytes(), stores.tobytes()

    def _step_by_step(self, steps: int) -> "array[int]":
        """A run was named as one chunk for each sequence. A row with no store gets that of its chunk's last row."""
        named = dict(zip(self.stores[::2], self.stores[1::2], strict=True))
        count, stores = len(self.sources), array("i")
        for row in range(count * steps):
            step, index = divmod(row, count)
            stores.extend((row, named.get(index * steps + step, named[(index + 1) * steps - 1])))
        return stores


class SequenceStates:
    """Apart from draft tokens, it never keeps more than `STATES_EACH` states from eviction between steps."""

    def __init__(self, pool: StatePool, keys: PrefixKeys, prompt_len: int, shares: bool) -> None:
        """With `shares`, it uses the prefix cache."""
        self._pool, self._keys, self._shares = pool, keys, shares
        self._at: dict[int, _Held] = {}
        """The states that it can go on from, by position. Position 0 needs none."""
        self._anchors: list[SavedState] = []
        """It holds its latest confirmed state and every later one, oldest first."""
        self._unpublished: list[SavedState] = []
        """Held until their tokens are known."""
        self._repeats_from = -1
        self._saves = shares or pool.is_mirrored
        # A request computes at least its last token, so the same prompt could not start from a later block.
        self._prompt_end = end = (prompt_len - 1) // BLOCK_SIZE * BLOCK_SIZE
        self._marks = {end, end - BLOCK_SIZE} if shares and prompt_len - end < _SHORT_TAIL else {end}

    @property
    def must_restore(self) -> bool:
        """Whether its next step goes on from a state that only the mirror has."""
        return any(isinstance(held, SavedState) and held.state is None for held in self._at.values())

    def find(self, most_tokens: int) -> SavedState | None:
        """The latest cached state of its tokens, up to this position."""
        indices = reversed(range(most_tokens // BLOCK_SIZE if self._shares else 0))
        return next(filter(None, (self._pool.find(self._keys.key(index)) for index in indices)), None)

    def latest(self, most_tokens: int) -> SavedState | None:
        """The latest state, held or cached, that the mirror has up to this position."""
        held = [saved for saved in self._anchors if saved.page is not None and saved.position <= most_tokens]
        return max(filter(None, [*held, self.find(most_tokens)]), key=lambda saved: saved.position, default=None)

    def mark(self, position: int) -> None:
        """Has a state saved at this block boundary, if the prompt goes on past it."""
        if position < self._prompt_end:
            self._marks.add(position)

    def resume(self, saved: SavedState | None) -> None:
        """Gives up all of its states, and goes on from this one or from position 0."""
        if saved:
            saved.is_valued = True
            self._pool.hold(saved, pins=True)
        self.release()
        if saved:
            self._at[saved.position] = saved
            self._anchor(saved)

    def promise(self, start: int, stop: int) -> None:
        """Tells sequences that have not started what a chunk will save, so that they can wait for it."""
        for position, _ in self._due(start, stop) if self._shares else ():
            if position <= self._prompt_end and not self._pool.find(key := self._key(position)):
                self._pool.promised.setdefault(position, set()).add(key)

    def advance(self, start: int, stop: int, guesses: int, may_repeat: bool, row: int, step: StepStates) -> None:
        """Names the states of a chunk that begins at `row`. Its draft tokens follow `stop`.

        With `may_repeat`, the sequence may have to go back to `stop - 1`.
        """
        pool, at = self._pool, self._at
        source = at.pop(start) if start else None
        if at:
            self._drop_all()
        if isinstance(source, SavedState) and source.state is None:
            step.spent.append(source)
            pool.restore(source, state := pool.take())
            source = state
        read = source.state if isinstance(source, SavedState) else source
        step.sources.append(-1 if read is None else read)
        # A late mask is rare, so no copy to the mirror is cancelled for its sake.
        if may_repeat and stop - start == 1 and source is not None and (pool.available or not isinstance(source, int)):
            at[start], source = source, None
        elif isinstance(source, SavedState):
            step.spent.append(source)
        at[stop] = state = source if isinstance(source, int) else pool.take()
        step.stores.extend((last_row := row + stop - start - 1, state))
        for ahead in range(1, guesses + 1):
            at[stop + ahead] = taken = pool.take()
            step.stores.extend((last_row + ahead, taken))
        if len(self._anchors) > 1:
            self._prune()
        due = dict(self._due(start, stop)) if stop // BLOCK_SIZE > start // BLOCK_SIZE else {}
        if stop in due:
            at[stop] = self._save(state, stop, due.pop(stop))
        self._repeats_from = stop - 1 if may_repeat else -1
        if may_repeat and stop - start > 1:
            due.setdefault(stop - 1, _Use.REPEAT)
        if due:
            step.wishes += [(use, self, position, last_row - stop + position) for position, use in due.items()]

    def on_stored(self, state: int, position: int, use: _Use, step: StepStates) -> None:
        """One of its wishes has been granted."""
        if use == _Use.REPEAT:
            self._at[position] = state
        elif position == self._repeats_from:
            self._at[position] = self._save(state, position, use)
        else:
            step.spent.append(self._save(state, position, use))

    def settle(self, position: int, guessed_from: int | None = None) -> bool:
        """Goes on from a position of its last step. False if no state was stored there.

        The draft tokens from `guessed_from` up to that position were right.
        """
        for passed, use in self._due(guessed_from, position) if guessed_from else ():
            if isinstance(state := self._at[passed], int):
                self._at[passed] = self._save(state, passed, use)
        kept = self._at.pop(position, None)
        self._drop_all()
        while self._anchors and self._anchors[-1].position > position:
            self._pool.release(self._anchors.pop())
        if kept is not None:
            self._at[position] = kept
        return kept is not None or not position

    def room_for_guesses(self, position: int, wanted: int) -> int:
        if not self._pool.is_mirrored:
            return wanted
        confirmed = max((saved.position for saved in self._anchors if saved.page is not None), default=0)
        room = confirmed + _GUESS_REACH - position
        # A mirror with no page to give must not end speculation.
        is_waiting = any(saved.page is None and self._pool.is_safe(saved) for saved in self._anchors)
        return min(wanted, max(room, 0)) if room >= 0 or is_waiting else wanted

    def save_now(self, position: int) -> None:
        """Has the mirror copy the state that it goes on from. No step may be in flight."""
        held = self._at.get(position)
        if isinstance(held, int):
            held = self._at[position] = self._pool.save(held, position, is_valued=False)
        if held:
            self._anchor(held)

    def publish(self, position: int) -> None:
        """Offers its saved states to the prefix cache, as far as this position."""
        for saved in [saved for saved in self._unpublished if saved.position <= position]:
            self._unpublished.remove(saved)
            self._pool.publish(saved, self._key(saved.position))
            self._pool.release(saved)

    def release(self) -> None:
        if self._anchors:
            # A preempted sequence resumes from its last saved state.
            self._anchors[-1].is_valued = True
        self._drop_all()
        for saved in (*self._unpublished, *self._anchors):
            self._pool.release(saved)
        self._unpublished, self._anchors = [], []

    def _key(self, position: int) -> bytes:
        return self._keys.key(position // BLOCK_SIZE - 1)

    def _due(self, start: int, stop: int) -> Iterator[tuple[int, _Use]]:
        """The positions after `start` and up to `stop` whose states are to be saved, latest first."""
        if not self._saves:
            return
        positions = {mark for mark in self._marks if start < mark <= stop}
        first = start - start % SAVE_INTERVAL + SAVE_INTERVAL
        positions.update(range(first, min(stop, self._prompt_end) + 1, SAVE_INTERVAL))
        # Counting from the last safe state means that a save which failed is tried again at the next block.
        safe = (saved.position for saved in self._anchors if self._pool.is_safe(saved))
        last, boundary = max([0, *safe, *positions]), stop - stop % BLOCK_SIZE
        if boundary > start and boundary - last >= (_OUTPUT_INTERVAL if boundary > self._prompt_end else SAVE_INTERVAL):
            positions.add(boundary)
        for index, position in enumerate(sorted(positions, reverse=True)):
            if not index:
                yield position, _Use.ANCHOR
            elif self._shares:
                yield position, _Use.MARK if position in self._marks else _Use.PASSING

    def _save(self, state: int, position: int, use: _Use) -> SavedState:
        saved = self._pool.save(state, position, is_valued=position in self._marks)
        if use == _Use.ANCHOR:
            self._anchor(saved)
        elif use == _Use.MARK:
            self._pool.copy(saved)
        if self._shares:
            self._pool.hold(saved)
            self._unpublished.append(saved)
        return saved

    def _anchor(self, saved: SavedState) -> None:
        self._pool.copy(saved, instead_of=next((each for each in self._anchors if each.page is not None), None))
        if saved not in self._anchors:
            self._pool.hold(saved)
            self._anchors = sorted([*self._anchors, saved], key=lambda each: each.position)

    def _prune(self) -> None:
        """Lets go of the states that were lost, and of those that a later confirmed one replaces."""
        pool, kept, is_replaced = self._pool, list[SavedState](), False
        for saved in reversed(self._anchors):
            if is_replaced or not pool.is_safe(saved):
                pool.release(saved)
            else:
                kept.insert(0, saved)
                is_replaced = saved.page is not None or not pool.is_mirrored
        self._anchors = kept

    def _drop_all(self) -> None:
        for held in self._at.values():
            if isinstance(held, int):
                self._pool.give_back(held)
            else:
                self._pool.release(held, pins=True)
        self._at.clear()
