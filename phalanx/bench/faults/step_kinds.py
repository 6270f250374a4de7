"""Tells from a worker's steps alone what the scheduler is doing, so that a fault can be timed by it."""

from array import array
from collections.abc import Sequence

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb


class StepKinds:
    def __init__(self) -> None:
        self._tables: list[list[int]] = []
        self._still_needed: set[int] = set()
        self._ever_used: set[int] = set()

    @property
    def first_block(self) -> int:
        """Of the first sequence in the latest step."""
        return self._tables[0][0]

    def of(self, step: pb.StepRequest, windows: Sequence[int]) -> set[str]:
        """Call this for every step or run, in order. `windows` has the window of each cache group."""
        if not step.query_lens:
            # A step that only encodes an image or copies to the mirror leaves the tables as they are.
            return {"step"}
        if not windows:
            # An encoder has no cache groups, and takes each prompt whole.
            return {"step", "prefill"}
        added, last, kinds = iter(array("i", step.block_tables)), self._tables, {"step"}
        columns = (array("i", packed) for packed in (step.query_lens, step.context_lens, step.kept_tables))
        self._tables, begun, needed, groups = [], set[int](), set[int](), len(windows)
        later = max(step.run.steps - 1, 0)
        for new, length, kept in zip(*columns, strict=True):
            table = last[kept] if kept >= 0 else []
            missing = groups * -(-(length + later) // BLOCK_SIZE) - len(table)
            self._tables.append(table := table + [next(added) for _ in range(missing)])
            begun.update(table[groups * -(-(length - new) // BLOCK_SIZE) :])
            for group, window in enumerate(windows):
                # A block that a window has passed is freed without any preemption.
                needed.update(table[group::groups][max(length - window + 1, 0) // BLOCK_SIZE if window else 0 :])
            if 1 < new < length:
                kinds.add("chunk" if kept >= 0 else "prefix-hit")
        kinds.add("prefill" if max(array("i", step.query_lens)) > 1 else "decode")
        if "decode" in kinds and begun & self._still_needed:
            kinds.add("preemption")
        elif "prefill" in kinds and begun & self._ever_used:
            kinds.add("eviction")
        self._ever_used.update(*self._tables)
        self._still_needed = needed
        return kinds
