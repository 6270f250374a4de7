"""What the KV mirror holds of each block, and so what is left of the cache after a fault.

A slot counts once its step has been committed and every rank has copied it. Blocks are reused and published when a step
is scheduled, so every step that has not got that far is remembered, and a fault undoes the trust in what it wrote.
"""

from array import array
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.batch import Batch
from phalanx.scheduler.engine.cache.blocks import BlockPool
from phalanx.scheduler.engine.cache.pages import Pages
from phalanx.scheduler.engine.cache.sequence_cache import SequenceCache
from phalanx.scheduler.engine.sequence import Sequence as EngineSequence

_FIRST_RESTORE_BYTES = 128 << 20
_RESTORE_DOUBLINGS = 3
"""A rank's share of one step. It starts small, so that a prefix hit stalls running streams little, and grows while
there is more to restore. After a fault it starts at its most, because each further step would lengthen the pause."""
_MOST_RESTORED_BLOCKS = 32_768


class _Unconfirmed(NamedTuple):
    number: int
    batch: Batch
    caches: list[SequenceCache | None]
    """The caches that this step used. They are kept here because preemption gives a sequence a new one."""
    saves: Sequence[int]
    taken_pages: list[int]
    """The pages that it took from other blocks. An earlier step may still be writing them."""
    restores: dict[int, int]
    fetched: Collection[int]
    """The blocks in `restores` that came from the KV store."""

    def writes(self) -> Iterator[tuple[int, int]]:
        """Each block that the step writes, with the offset of the first slot that it writes there."""
        for (_, start, stop, _, _), cache in zip(self.batch.entries(), self.caches, strict=True):
            assert cache
            yield from cache.writes(start, stop)
        yield from ((block, 0) for block in self.saves)


class MirroredPool(BlockPool):
    """When pages run short, a block that a sequence holds takes the page of a block that is only cached."""

    def __init__(self, size: int, pages: Pages, block_bytes: int) -> None:
        super().__init__(size)
        self.block_bytes = block_bytes
        """The size of a block on one rank."""
        self.absent: set[int] = set()
        """Blocks that no step has used since the last fault. A rank may have them only in the mirror."""
        self._pages = pages
        self._page_of: dict[int, int] = {}
        self._saved: set[int] = set()
        """Blocks whose pages hold all of their contents, or will once every step is confirmed."""
        self._spare: OrderedDict[int, None] = OrderedDict()
        """Blocks that have a page and no holder, the least useful first."""
        self._empty: dict[int, None] = {}
        """Held blocks that no step has written yet. Each needs a page, but no copy."""
        self._unsaved: OrderedDict[int, None] = OrderedDict()
        """Held blocks whose contents the mirror lacks. Each needs a page, and a copy of the whole block."""
        self._restores: dict[int, int] = {}
        self._restored_state_bytes = 0
        self._lacks_pages = False
        self._doublings = 0
        self._unconfirmed: deque[_Unconfirmed] = deque()
        self._unmirrored_steps: set[int] = set()
        self._fetched: set[int] = set()
        """Absent blocks that came from the KV store. A rank may still have other contents under their numbers."""
        self._unpaged: dict[int, int] = {}
        """The blocks that have lost their pages since the last step, each with -1."""

    @property
    def saved_blocks(self) -> int:
        return len(self._saved)

    @property
    def may_restore(self) -> bool:
        """Whether the step being made has room to restore another sequence, however long."""
        allowance = max(_FIRST_RESTORE_BYTES // self.block_bytes, 1) << self._doublings
        spent = len(self._restores) + self._restored_state_bytes // self.block_bytes
        return spent < min(allowance, _MOST_RESTORED_BLOCKS)

    @property
    def is_behind(self) -> bool:
        """Whether steps with no tokens would let the mirror get more of the cache."""
        return any(step.batch or step.saves for step in self._unconfirmed) or (
            bool(self._unsaved) and not self._lacks_pages
        )

    def allocate(self) -> int:
        self._spare.pop(block := super().allocate(), None)
        self.clear(block)
        return block

    def share(self, block: int) -> None:
        super().share(block)
        self._spare.pop(block, None)
        if block not in self._saved:
            self._unsaved[block] = None

    def release(self, blocks: Sequence[int]) -> None:
        super().release(blocks)
        for block in reversed(blocks):
            if not self.is_held(block):
                self._empty.pop(block, None)
                self._unsaved.pop(block, None)
                if block in self._page_of:
                    self._spare[block] = None
                    self._spare.move_to_end(block, last=self.is_published(block))

    def evict(self, block: int) -> None:
        super().evict(block)
        if block in self._spare:
            self._spare.move_to_end(block, last=False)
            self._saved.discard(block)
            self.absent.discard(block)

    def clear(self, block: int) -> None:
        """Forgets what a held block has, so that it can be written from its start."""
        self.unpublish(block)
        self._saved.discard(block)
        self.absent.discard(block)
        self._fetched.discard(block)
        self._empty[block] = None

    def saved_page(self, block: int) -> int | None:
        """The page that has all of the block, unless the block is among `unconfirmed_blocks`."""
        return self._page_of[block] if block in self._saved else None

    def unconfirmed_blocks(self) -> set[int]:
        return {block for step in self._unconfirmed for block, _ in step.writes()}

    def take_pages(self, count: int) -> list[int]:
        """Between steps, takes up to `count` pages for a fetch. No step that was sent can read or write them."""
        in_use = {self._page_of.get(block, -1) for block in self.unconfirmed_blocks()}
        for step in self._unconfirmed:
            in_use.update(step.taken_pages, step.restores.values())
        pages, passed, donors = list[int](), list[int](), iter(list(self._spare))
        while len(pages) < count:
            if (page := self._pages.take()) is not None:
                (passed if page in in_use else pages).append(page)
            elif (donor := next(donors, None)) is None:
                break
            elif self._page_of[donor] not in in_use:
                self._give_page_up(donor, self._unpaged)
        for page in passed:
            self._pages.give_back(page)
        return pages

    def adopt(self, key: bytes, page: int, shape: int) -> int:
        """Between steps, caches a page that was fetched. Returns its block, which the caller must release."""
        del self._empty[block := self.allocate()]
        if shape:
            self.set_shape([block], shape)
        if (old := self._page_of.get(block)) is not None:
            self._pages.give_back(old)
            if self._unconfirmed:
                self._unconfirmed[-1].taken_pages.append(old)
        self._page_of[block], self._unpaged[block] = page, -1
        for blocks in (self._saved, self.absent, self._fetched):
            blocks.add(block)
        self.publish(block, key)
        return block

    def restore(self, blocks: Iterable[int]) -> None:
        """Has the step being made bring back any of these blocks that are absent."""
        for block in sorted(self.absent.intersection(blocks)):
            self.absent.remove(block)
            self._restores[block] = page = self._page_of[block]
            # A barred page still has the old slots, but a frozen worker could overwrite new ones.
            if self._pages.is_barred(page):
                self._saved.remove(block)
                self._unsaved[block] = None

    def count_restored_state(self, state_bytes: int) -> None:
        """Recurrent states come out of the same allowance as blocks."""
        self._restored_state_bytes += state_bytes

    def plan(self, step: pb.StepRequest, batch: Batch, most_saves: int) -> None:
        """Adds the mirror's part to a step."""
        pages, self._unpaged, taken, saves = self._unpaged, {}, list[int](), array("i")
        fetched: Collection[int] = ()
        if self._restores:
            step.restores = pack_pairs(self._restores)
            fetched = self._fetched.intersection(self._restores)
            step.fetched_blocks = array("i", fetched).tobytes()
            self._fetched -= fetched
            pages = {block: page for block, page in pages.items() if block not in self._restores}
            for block in self._restores.keys() - self._saved:
                self._pages.give_back(self._page_of.pop(block))
                pages[block] = -1
        if self._restores:
            self._doublings = 0 if self.may_restore else min(self._doublings + 1, _RESTORE_DOUBLINGS)
        restores, self._restores, self._restored_state_bytes = self._restores, {}, 0
        while self._unsaved and len(saves) < most_saves and self._find_page(next(iter(self._unsaved)), pages, taken):
            saves.append(self._unsaved.popitem(last=False)[0])
        self._lacks_pages = bool(self._unsaved) and not saves
        for block in self._empty:
            if not self._find_page(block, pages, taken):
                self._unsaved[block] = None
        self._empty = {}
        if pages:
            step.pages, step.saves = pack_pairs(pages), saves.tobytes()
        caches = [sequence.cache for sequence in batch.followers] + [chunk.sequence.cache for chunk in batch.chunks]
        self._unconfirmed.append(_Unconfirmed(step.step, batch, caches, saves, taken, restores, fetched))

    def restored_from(self, number: int, pages: Collection[int]) -> set[int]:
        """The blocks that an unconfirmed step restored from these pages."""
        steps = (step for step in self._unconfirmed if step.number == number)
        return {block for step in steps for block, page in step.restores.items() if page in pages}

    def entries_from(self, number: int) -> Iterator[tuple[int, int, EngineSequence, int, SequenceCache]]:
        """Each entry of this unconfirmed step and of later ones: its step, index, sequence, start and cache."""
        for step in (step for step in self._unconfirmed if step.number >= number):
            for index, (chunk, cache) in enumerate(zip(step.batch, step.caches, strict=True)):
                assert cache
                yield step.number, index, chunk.sequence, chunk.start, cache

    def confirm(self, number: int, results: Collection[pb.StepResponse]) -> list[Batch]:
        """Takes every rank's answer to the step being committed. Returns the batches that the ranks have now copied."""
        stragglers, last, copied = set[int](), number, []
        for result in results:
            last = min(last, result.mirrored_step)
            stragglers.update(result.stragglers)
            self._unmirrored_steps.update(result.unmirrored_steps)
        if not self._pages.keep_barred(stragglers):
            self._unmirrored_steps.add(number)
        while self._unconfirmed and self._unconfirmed[0].number <= last:
            if (step := self._unconfirmed.popleft()).number in self._unmirrored_steps:
                self._unmirrored_steps.remove(step.number)
                for block, _ in step.writes():
                    self._saved.discard(block)
                    if self.is_held(block) and block not in self._empty:
                        self._unsaved[block] = None
            copied.append(step.batch)
        return copied

    def rewind(self, epoch: int) -> dict[int, int]:
        """Ends an epoch. Returns the blocks that cannot be trusted whole, each with the number of slots that can.

        The caller must release or clear every held block that lies past the part which a sequence keeps.
        """
        sound = dict.fromkeys(self.in_use() - self._saved, 0)
        endangered = set[int]()
        for step in self._unconfirmed:
            endangered.update(step.taken_pages)
            self._fetched.update(step.fetched)
            for block, offset in step.writes():
                sound[block] = min(sound.get(block, BLOCK_SIZE), offset)
                endangered.add(self._page_of.get(block, -1))
        self._pages.bar(epoch, endangered)
        for block, slots in sound.items():
            self.unpublish(block)
            if not slots:
                self._saved.discard(block)
            if block in self._spare:
                self._spare.move_to_end(block, last=False)
        self.absent = set(self._saved)
        self._doublings = _RESTORE_DOUBLINGS
        for pending in (self._empty, self._unsaved, self._unconfirmed, self._unmirrored_steps, self._unpaged):
            pending.clear()
        return sound

    def resize(self, size: int) -> dict[int, int]:
        """Between epochs, when every block that counts is absent. Blocks keep their pages."""
        moves = super().resize(size)
        for block in self._page_of.keys() - moves.keys():
            self._pages.give_back(self._page_of[block])
        self._page_of = {moves[block]: page for block, page in self._page_of.items() if block in moves}
        self._spare = OrderedDict.fromkeys(moves[block] for block in self._spare if block in moves)
        self._empty = dict.fromkeys(moves[block] for block in self._empty)
        self._saved = {moves[block] for block in self._saved if block in moves}
        self._fetched = {moves[block] for block in self._fetched if block in moves}
        self.absent = set(self._saved)
        return moves

    def _find_page(self, block: int, changes: dict[int, int], taken: list[int]) -> bool:
        page = self._page_of.pop(block, None)
        if page is not None and (self._pages.is_barred(page) or page in self._pages.lent):
            self._pages.give_back(page)
            page, changes[block] = None, -1
        while page is None and (page := self._pages.take()) is None:
            if not self._spare:
                return False
            taken.append(self._give_page_up(next(iter(self._spare)), changes))
        self._page_of[block] = changes[block] = page
        self._saved.add(block)
        return True

    def _give_page_up(self, donor: int, changes: dict[int, int]) -> int:
        del self._spare[donor]
        self._pages.give_back(page := self._page_of.pop(donor))
        changes[donor] = -1
        self._saved.discard(donor)
        if donor in self.absent:
            self.absent.remove(donor)
            self.unpublish(donor)
        return page


def pack_pairs(pairs: dict[int, int]) -> bytes:
    return array("i", chain.from_iterable(pairs.items())).tobytes()
