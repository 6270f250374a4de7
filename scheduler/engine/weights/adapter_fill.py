"""Sends one adapter to one slot, in parts that are small enough to go with the steps of other requests."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from phalanx.formats.peft import Adapter, AdapterModule
from phalanx.protos import shard_pb2 as pb

STEP_BYTES = 4 << 20
"""A step takes no more rows of adapters once it has this many bytes of them."""
_LEAST_BYTES = 32 << 10
"""What a small matrix counts as, because a rank spends a fixed time on each."""
_PIECE_BYTES = 1 << 20


class _Rows(NamedTuple):
    module: AdapterModule
    is_b: bool
    first: int
    data: memoryview


def _cut(module: AdapterModule) -> Iterator[_Rows]:
    for is_b, matrix, rows in ((False, module.a, module.rank), (True, module.b, module.outputs)):
        row_bytes = len(matrix) // rows
        each = max(_PIECE_BYTES // row_bytes, 1)
        for first in range(0, rows, each):
            yield _Rows(module, is_b, first, memoryview(matrix)[first * row_bytes : (first + each) * row_bytes])


class AdapterFill:
    def __init__(self, adapter: Adapter, slot: int) -> None:
        self.is_done = False
        self._digest, self._slot, self._is_first = adapter.digest, slot, True
        self._left = deque(rows for module in adapter.modules for rows in _cut(module))

    def add_part(self, step: pb.StepRequest, room: int) -> int:
        """Adds rows to the step until they have used up `room` bytes. Returns the bytes that they count as."""
        part, spent = step.adapter_parts.add(slot=self._slot, is_first=self._is_first), 0
        while self._left and spent < room:
            module, is_b, first, data = self._left.popleft()
            part.rows.add(
                module=module.name,
                rank=module.rank,
                scale=module.scale,
                is_b=is_b,
                dtype=module.dtype,
                first_row=first,
                data=bytes(data),
            )
            spent += max(len(data), _LEAST_BYTES)
        self._is_first, self.is_done = False, not self._left
        if self.is_done:
            part.digest = self._digest
        return spent
