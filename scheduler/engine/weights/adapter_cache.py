"""Which LoRA adapter each of the ranks' slots holds. The ranks keep the bytes, and the scheduler decides which.

A sequence *uses* its adapter's slot from its start to its end, also while it is preempted. A sequence whose turn comes
while its adapter is in no slot is *parked*, so that those behind it can start. Parked adapters get slots in the order
in which they first had to wait. For each that finds none unused, one slot is *closing*: it takes no new users, and so
is free once its present ones have ended.
"""

import itertools
from array import array
from collections.abc import Sequence as Listed
from dataclasses import dataclass, field

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.batch import Batch
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.engine.weights.adapter_fill import STEP_BYTES, AdapterFill


@dataclass(eq=False)
class _AdapterSlot:
    number: int
    digest: str = ""
    """Of the adapter that it holds or is being filled with."""
    users: dict[Sequence, None] = field(default_factory=dict)
    is_closing: bool = False
    used_at: int = 0


def _digest_of(sequence: Sequence) -> str:
    return adapter.digest if (adapter := sequence.request.adapter) else ""


class AdapterCache:
    """Ranks run steps in the order sent. So a slot can be filled again while a step that reads it is in flight."""

    def __init__(self) -> None:
        self.loads = 0
        """How many times an adapter has been sent to a slot."""
        self.parked_count = 0
        self._slots: list[_AdapterSlot] = []
        self._slot_of: dict[str, _AdapterSlot] = {}
        self._fills: dict[_AdapterSlot, AdapterFill] = {}
        """The oldest first. Each of these slots has a user, whose request holds the adapter's bytes."""
        self._parked: dict[str, dict[Sequence, None]] = {}
        self._uses = itertools.count(1)

    @property
    def size(self) -> int:
        return len(self._slots)

    @property
    def parked(self) -> list[Sequence]:
        return list(itertools.chain.from_iterable(self._parked.values()))

    def open_epoch(self, slots: int, held: Listed[Listed[str]]) -> None:
        """`held` has each rank's digests, by slot. A slot that any rank lacks is filled again from its start."""
        self._slots += map(_AdapterSlot, range(self.size, slots))
        for slot in list(self._slot_of.values()):
            is_held = all(slot.digest in digests[slot.number : slot.number + 1] for digests in held)
            if slot in self._fills or not is_held:
                self._lose(slot)

    def distrust(self) -> None:
        """Has every slot filled again before its next use."""
        for slot in list(self._slot_of.values()):
            self._lose(slot)

    def has_slot(self, sequence: Sequence) -> bool:
        """True also for a sequence that needs none, as is `is_ready`."""
        return not (digest := _digest_of(sequence)) or digest in self._slot_of

    def is_ready(self, sequence: Sequence) -> bool:
        """Whether the step being made finds the sequence's adapter whole."""
        if not (adapter := sequence.request.adapter):
            return True
        return (slot := self._slot_of.get(adapter.digest)) is not None and slot not in self._fills

    def admits(self, sequence: Sequence) -> bool:
        """For a waiting sequence that has an adapter."""
        if not self.is_ready(sequence):
            return False
        return sequence in (slot := self._slot_of[_digest_of(sequence)]).users or not slot.is_closing

    def park(self, sequence: Sequence) -> None:
        self._parked.setdefault(_digest_of(sequence), {})[sequence] = None
        self.parked_count += 1

    def unpark(self, sequence: Sequence) -> bool:
        """Returns whether the sequence was parked."""
        if sequence not in (parked := self._parked.get(digest := _digest_of(sequence), {})):
            return False
        del parked[sequence]
        self.parked_count -= 1
        if not parked:
            del self._parked[digest]
        return True

    def use(self, sequence: Sequence) -> None:
        """Keeps the sequence's adapter in its slot until `leave`."""
        (slot := self._slot_of[_digest_of(sequence)]).users[sequence] = None
        sequence.set_adapter_slot(slot.number)

    def leave(self, sequence: Sequence) -> None:
        if sequence.adapter_slot < 0:
            return
        slot = self._slots[sequence.adapter_slot]
        sequence.set_adapter_slot(-1)
        del slot.users[sequence]
        slot.used_at = next(self._uses)
        if not slot.users and slot in self._fills:
            self._empty(slot)

    def assign(self, most_users: int) -> list[Sequence]:
        """Gives unused slots to parked adapters, and closes slots for the rest. Returns the sequences to queue again.

        Up to `most_users` of an adapter's parked sequences use its new slot at once. So it gets a full batch done, even
        if the slot must close before it has been filled.
        """
        lacking = [digest for digest in self._parked if digest not in self._slot_of]
        if not (lacking or any(slot.is_closing for slot in self._slots)):
            return []
        unused = sorted((slot for slot in self._slots if not slot.users), key=lambda slot: slot.used_at)
        for digest, slot in zip(lacking, unused, strict=False):
            self._empty(slot)
            slot.digest, self._slot_of[digest] = digest, slot
            # Any that it leaves parked wait behind the other adapters.
            self._parked[digest] = parked = self._parked.pop(digest)
            for sequence in itertools.islice(parked, most_users):
                self.use(sequence)
            self._lose(slot)
        # An adapter that has just lost its slot may have parked sequences too.
        wanted, freed = sum(digest not in self._slot_of for digest in self._parked), []
        in_order = sorted(self._slots, key=lambda slot: (not slot.is_closing, slot in self._fills, len(slot.users)))
        for place, slot in enumerate(in_order):
            was_closing, slot.is_closing = slot.is_closing, place < wanted
            if was_closing and not slot.is_closing:
                freed += self._admitted(slot)
        return freed

    def fill(self, step: pb.StepRequest, only: Sequence | None = None) -> tuple[list[Sequence], list[Sequence]]:
        """Adds the next parts of adapters to a step whose batch is final, or those of one sequence's adapter only.

        Returns a user of each adapter that the step has a part of, and the sequences to queue again.
        """
        room, served, freed = STEP_BYTES, [], []
        for slot, fill in list(self._fills.items()):
            if room <= 0 or (only and slot.digest != _digest_of(only)):
                continue
            room -= fill.add_part(step, room)
            served.append(only or next(iter(slot.users)))
            if fill.is_done:
                del self._fills[slot]
                self.loads += 1
                freed += self._admitted(slot)
        return served, freed

    def name_slots(self, step: pb.StepRequest, batch: Batch) -> None:
        if any(slot.users for slot in self._slots):
            slots = [each.adapter_slot for each in batch.followers]
            slots += [chunk.sequence.adapter_slot for chunk in batch.chunks]
            if max(slots, default=-1) >= 0:
                step.adapter_slots = array("i", slots).tobytes()

    def _admitted(self, slot: _AdapterSlot) -> list[Sequence]:
        return [sequence for sequence in self._parked.get(slot.digest, ()) if self.admits(sequence)]

    def _lose(self, slot: _AdapterSlot) -> None:
        """The ranks do not have the slot's adapter."""
        if slot.users and (adapter := next(iter(slot.users)).request.adapter):
            self._fills[slot] = AdapterFill(adapter, slot.number)
        else:
            self._empty(slot)

    def _empty(self, slot: _AdapterSlot) -> None:
        self._slot_of.pop(slot.digest, None)
        self._fills.pop(slot, None)
        slot.digest, slot.is_closing, slot.used_at = "", False, 0
