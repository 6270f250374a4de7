"""The mirrored pool of a model whose cache groups differ in shape, such as Gemma 4.

Ranks must be told a block's shape to copy it. Each shape also divides a page's bytes among the ranks in its own way, so
a rank that is late with a page's old rows could overwrite new rows that only another rank writes. A page therefore
*rests* when its block is released: no block is given it until every rank has copied the steps planned before then.
"""

from array import array
from collections.abc import Collection, Iterable, Sequence

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.batch import Batch
from phalanx.scheduler.engine.cache.mirror import MirroredPool, pack_pairs
from phalanx.scheduler.engine.cache.pages import Pages


class ShapedPool(MirroredPool):
    def __init__(self, size: int, pages: Pages, block_bytes: int) -> None:
        super().__init__(size, pages, block_bytes)
        self._shape_of: dict[int, int] = {}
        """The blocks whose shape is not 0."""
        self._resting: dict[int, int] = {}
        """Each page that rests, with the last step that may write it."""
        self._set_aside: set[int] = set()
        """The resting pages that no block has."""

    def allocate(self) -> int:
        self._shape_of.pop(block := super().allocate(), None)
        return block

    def set_shape(self, blocks: Iterable[int], shape: int) -> None:
        self._shape_of |= dict.fromkeys(blocks, shape)

    def release(self, blocks: Sequence[int]) -> None:
        super().release(blocks)
        if self._unconfirmed:
            pages = (self._page_of[block] for block in blocks if block in self._spare)
            self._resting |= dict.fromkeys(pages, self._unconfirmed[-1].number)

    def plan(self, step: pb.StepRequest, batch: Batch, most_saves: int) -> None:
        super().plan(step, batch, most_saves)
        if named := array("i", step.restores + step.pages)[::2]:
            step.block_shapes = pack_pairs({block: self._shape_of[block] for block in named if block in self._shape_of})

    def confirm(self, number: int, results: Collection[pb.StepResponse]) -> list[Batch]:
        copied = super().confirm(number, results)
        if self._resting:
            self._end_rests(self._unconfirmed[0].number if self._unconfirmed else number + 1)
        return copied

    def rewind(self, epoch: int) -> dict[int, int]:
        sound = super().rewind(epoch)
        # A page that a frozen worker could still write has just been barred.
        self._end_rests(max(self._resting.values(), default=0) + 1)
        return sound

    def resize(self, size: int) -> dict[int, int]:
        moves = super().resize(size)
        self._shape_of = {moves[block]: shape for block, shape in self._shape_of.items() if block in moves}
        return moves

    def _find_page(self, block: int, changes: dict[int, int], taken: list[int]) -> bool:
        while super()._find_page(block, changes, taken):
            if (page := self._page_of[block]) not in self._resting:
                return True
            del self._page_of[block]
            self._saved.remove(block)
            self._set_aside.add(page)
            taken.append(page)
            changes[block] = -1
        return False

    def _end_rests(self, first_unconfirmed: int) -> None:
        for page in [page for page, last in self._resting.items() if last < first_unconfirmed]:
            del self._resting[page]
            if page in self._set_aside:
                self._set_aside.remove(page)
                self._pages.give_back(page)
                self._lacks_pages = False
