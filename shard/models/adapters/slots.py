"""A rank's slices of the adapters that steps can use. Slots never move, and serve every set of weights."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from phalanx.formats.module_names import module_key
from phalanx.kernels.low_rank import even, new_banks
from phalanx.kernels.ops import Ops
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.models.adapters.targets import AdapterTarget, describe_targets
from phalanx.shard.weights.indices import Indices

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_MADE_UP_TARGETS, _MADE_UP_RANK = 4, 2


def slot_bytes(targets: Sequence[AdapterTarget], dtype: torch.dtype, max_rank: int) -> int:
    """The memory of one slot."""
    return sum(target.shape.elements(max_rank) for target in targets) * dtype.itemsize


@dataclass
class _Filling:
    """A slot between its first part and its last."""

    pieces: dict[str, tuple[bytearray, bytearray]] = field(default_factory=dict)
    """What has arrived of A and of B, for each module that is not whole yet."""
    used_rows: Counter[int] = field(default_factory=Counter)
    """By target, the rows of A that its parts have taken."""
    written: set[str] = field(default_factory=set)


class AdapterSlots:
    def __init__(self, targets: Sequence[AdapterTarget], ops: Ops, slots: int, max_rank: int) -> None:
        self.banks, self._places = new_banks([each.shape for each in targets], slots, max_rank, ops.low_rank_memory)
        """One for each target."""
        self.nbytes = slots * slot_bytes(targets, ops.dtype, max_rank)
        self.adaptable = describe_targets(targets)
        self.digests = [""] * slots
        """Of the adapter that each slot holds whole, or else empty."""
        self._targets, self._ops, self._max_rank = targets, ops, max_rank
        self._fillings: dict[int, _Filling] = {}
        self._uses: dict[str, list[tuple[int, int]]] = {}
        """By module, each target and part that has some of it."""
        for index, target in enumerate(targets):
            for part, (name, *_) in enumerate(target.parts):
                self._uses.setdefault(module_key(name), []).append((index, part))

    @classmethod
    def made_up(cls, targets: Sequence[AdapterTarget], ops: Ops) -> "AdapterSlots":
        """One small slot with fixed contents, for the first few targets alone."""
        slots, generator = cls(targets[:_MADE_UP_TARGETS], ops, 1, _MADE_UP_RANK), torch.Generator().manual_seed(0)
        filling = _Filling()
        for key in slots._uses:
            inputs, outputs = slots._sizes(key)
            # Whole numbers, because torch's normal numbers differ between processors.
            a, b = (
                torch.randint(-2, 3, shape, generator=generator) / 16
                for shape in ((_MADE_UP_RANK, inputs), (outputs, _MADE_UP_RANK))
            )
            slots._write(0, filling, key, a, b, 1 / 16)
        return slots

    def fill(self, part: pb.AdapterPart) -> None:
        """Takes effect after the steps that were launched before it. Raises ValueError if the part does not fit."""
        if (slot := part.slot) >= len(self.digests):
            raise ValueError(f"An adapter is sent to slot {slot}, and this rank has {len(self.digests)} slots.")
        if part.is_first:
            self.digests[slot], self._fillings[slot] = "", _Filling()
            self._places[slot].zero_()
        if not (filling := self._fillings.get(slot)):
            raise ValueError(f"Slot {slot} is sent more of an adapter whose first part it never got.")
        for rows in part.rows:
            self._take(slot, filling, rows)
        if part.digest:
            if filling.pieces:
                raise ValueError(f"The adapter in slot {slot} has ended without all of {next(iter(filling.pieces))}.")
            self.digests[slot] = part.digest
            del self._fillings[slot]

    def _take(self, slot: int, filling: _Filling, rows: pb.AdapterRows) -> None:
        key, rank, dtype = module_key(rows.module), rows.rank, _DTYPES.get(rows.dtype)
        if key not in self._uses or key in filling.written or not dtype or not 0 < rank <= self._max_rank:
            raise ValueError(f"This rank has no place for {rows.module} in {rows.dtype} with the LoRA rank {rank}.")
        (inputs, outputs), (a, b) = self._sizes(key), filling.pieces.setdefault(key, (bytearray(), bytearray()))
        arrived, row_bytes = (b, rank * dtype.itemsize) if rows.is_b else (a, inputs * dtype.itemsize)
        if rows.first_row * row_bytes != len(arrived):
            raise ValueError(f"The rows of {rows.module} have not come in order.")
        arrived += rows.data
        if (len(a), len(b)) == (rank * inputs * dtype.itemsize, outputs * rank * dtype.itemsize):
            del filling.pieces[key]
            flat_a, flat_b = (torch.frombuffer(each, dtype=dtype) for each in (a, b))
            self._write(slot, filling, key, flat_a.view(rank, inputs), flat_b.view(outputs, rank), rows.scale)

    def _write(self, slot: int, filling: _Filling, key: str, a: Tensor, b: Tensor, scale: float) -> None:
        filling.written.add(key)
        for index, part in self._uses[key]:
            target, first = self._targets[index], filling.used_rows[index]
            if len(rows := target.parts[part][2]):
                ours = _pick(a, 1, target.columns), _pick(b, 0, rows)
                self._ops.store_low_rank(self.banks[index], slot, part, first, *ours, scale)
                filling.used_rows[index] += even(len(a))

    def _sizes(self, key: str) -> tuple[int, int]:
        """A module's inputs and outputs."""
        index, part = self._uses[key][0]
        return self._targets[index].inputs, self._targets[index].parts[part][1]


def _pick(matrix: Tensor, axis: int, indices: Indices) -> Tensor:
    if isinstance(indices, range):
        return matrix.narrow(axis, indices.start, len(indices))
    return matrix.index_select(axis, indices)
