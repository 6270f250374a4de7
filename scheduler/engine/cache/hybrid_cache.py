"""What one sequence holds of a model that has both attention and recurrent layers."""

from collections.abc import Mapping

from phalanx.protos import BLOCK_SIZE
from phalanx.scheduler.cache_groups import CacheGroups
from phalanx.scheduler.engine.cache.blocks import BlockPool
from phalanx.scheduler.engine.cache.prefix_keys import PrefixKeys
from phalanx.scheduler.engine.cache.sequence_cache import SequenceCache
from phalanx.scheduler.engine.cache.sequence_states import SequenceStates
from phalanx.scheduler.engine.cache.state_pool import SavedState


class HybridCache(SequenceCache):
    """It can go on only from a position that has both its blocks and a state.

    Keys and values past that position are computed again, and on a GPU their last bits may then differ. So they always
    go to blocks that no other sequence holds or can find.
    """

    def __init__(self, pool: BlockPool, groups: CacheGroups, keys: PrefixKeys, states: SequenceStates) -> None:
        super().__init__(pool, groups, keys)
        self.states = states
        self._found: SavedState | None = None
        self._duplicates = range(0)
        """The indices of blocks that were cached, and that it computes again for lack of a state."""

    def find_prefix(self, most_tokens: int) -> int:
        length = with_blocks = super().find_prefix(most_tokens)
        while True:
            self._found = self.states.find(length)
            if (position := self._found.position if self._found else 0) == length:
                break
            length = super().find_prefix(position)
        # Two prompts part here, so more are likely to.
        self.states.mark(with_blocks)
        self._duplicates = range(length // BLOCK_SIZE, with_blocks // BLOCK_SIZE)
        return length

    def admit(self, scheduled: int, length: int) -> None:
        super().admit(scheduled, length)
        self.states.resume(self._found)

    def publish(self, position: int) -> None:
        super().publish(position)
        self.states.publish(position)

    def rewind(self, position: int, sound: Mapping[int, int]) -> int:
        saved = self.states.latest(super().rewind(position, sound))
        # A window may have passed the state's position.
        position = super().rewind(saved.position if saved else 0, sound)
        self.states.resume(saved if position else None)
        # The state of a planned change may lie within a block, whose later slots are then written again.
        for block in self.blocks(position // BLOCK_SIZE) if position % BLOCK_SIZE else ():
            if not self._pool.is_shared(block):
                self._pool.unpublish(block)
        return position

    def release(self) -> None:
        self._renew_duplicates()
        super().release()
        self.states.release()

    def _renew_duplicates(self) -> None:
        """The prefix cache has gone on using the older copies, which it would evict before the blocks after them."""
        for table in self._tables:
            for index in range(max(self._duplicates.start, table.first), min(self._duplicates.stop, self.published)):
                key = self._keys.key(index) + table.key_suffix
                if (older := self._pool.find(key)) is None:
                    self._pool.publish(table.blocks[index], key)
                else:
                    self._pool.share(older)
                    self._pool.release([older])
