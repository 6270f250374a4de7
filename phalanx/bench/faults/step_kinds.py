"""Tells from a worker's steps alone what the scheduler is doing, so that a fault can be timed by it."""

from array import array

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb


class StepKinds:
    def __init__(self) -> None:
        self._tables: list[list[int]] = []
        self._ever_used: set[int] = set()

    def of(self, step: pb.StepRequest) -> set[str]:
        """It must be given each step, in order."""
        if not step.query_lens:
            # A step that only encodes an image or copies to the mirror leaves the tables as they are.
            return {"step"}
        added, last, kinds = iter(array("i", step.block_tables)), self._tables, {"step"}
        columns = (array("i", packed) for packed in (step.query_lens, step.context_lens, step.kept_tables))
        self._tables, begun = [], set[int]()
        for new, length, kept in zip(*columns, strict=True):
            table = last[kept] if kept >= 0 else []
            self._tables.append(
                table := table + [next(added) for _ in range(len(table) * BLOCK_SIZE, length, BLOCK_SIZE)]
            )
            begun.update(table[-(-(length - new) // BLOCK_SIZE) :])
            if 1 < new < length:
                kinds.add("chunk" if kept >= 0 else "prefix-hit")
        kinds.add("prefill" if max(array("i", step.query_lens)) > 1 else "decode")
        if "decode" in kinds and any(not begun.isdisjoint(table) for table in last):
            kinds.add("preemption")
        elif "prefill" in kinds and begun & self._ever_used:
            kinds.add("eviction")
        self._ever_used.update(*self._tables)
        return kinds
