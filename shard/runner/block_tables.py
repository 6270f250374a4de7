"""The block tables of the last step, which the next step extends instead of repeating them."""

from array import array

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb


class Tables:
    def __init__(self, groups: int = 1) -> None:
        self._entry_bytes = 4 * groups
        self._last: list[bytes] = []
        self.whole = b""
        """What `expand` last returned."""

    def expand(self, step: pb.StepRequest) -> bytes:
        """Every sequence's whole table, as of the last step of a run. Call this for every step, in order."""
        lengths, added, taken, tables = array("i", step.context_lens), step.block_tables, 0, []
        if steps := step.run.steps:
            lengths = array("i", [length + steps - 1 for length in lengths])
        for kept, length in zip(array("i", step.kept_tables) or [-1] * len(lengths), lengths, strict=True):
            if kept >= len(self._last):
                raise ValueError(f"Step {step.step} has a kept table out of range.")
            table = self._last[kept] if kept >= 0 else b""
            if (missing := self._entry_bytes * -(-length // BLOCK_SIZE) - len(table)) > 0:
                table += added[taken : (taken := taken + missing)]
            elif missing:
                table = table[:missing]
            tables.append(table)
        self._last, self.whole = tables, b"".join([*tables, added[taken:]])
        return self.whole
