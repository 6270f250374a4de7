"""Continuous batching: which tokens of which sequences go into the next step.

Shards run steps in the order sent. So a block can be freed, reused or shared as soon as a step is scheduled, without
waiting for its result.
"""

import bisect
from array import array
from collections import deque
from operator import attrgetter

from phalanx.protos import BLOCK_SIZE
from phalanx.scheduler.batch import Batch, Chunk
from phalanx.scheduler.blocks import BlockPool
from phalanx.scheduler.sequence import Sequence

_PRIORITY = attrgetter("number")


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class Batcher:
    """First come, first served. The oldest sequence can take the blocks of all others, so none starves."""

    def __init__(self, prefix_caching: bool) -> None:
        self.pool = BlockPool(0)
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0
        self.max_seqs = 0
        self._prefix_caching = prefix_caching

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self._release(sequence)

    def reset(self, num_blocks: int) -> None:
        """Forgets the steps in flight and the whole cache. Every sequence will be prefilled again."""
        while self.running:
            self._requeue(self.running[-1])
        for sequence in self.waiting:
            sequence.pending = 0
        self.pool = BlockPool(num_blocks)

    def schedule(self, max_tokens: int) -> Batch:
        """The next step, which may be empty. At most one other step may be in flight."""
        batch, preemptions = Batch(), self.preemptions
        followers, stops, chunks = batch.followers, batch.stops, batch.chunks
        # Preemption only ever shortens the list from its end, which has not been scheduled yet.
        for sequence in self.running:
            if not max_tokens:
                break
            stop = sequence.scheduled + 1
            if sequence.pending and sequence.is_plain and stop < sequence.run_limit:
                if stop % BLOCK_SIZE == 1:
                    if not self._grow(sequence):
                        break
                    self._publish(sequence)
                followers.append(sequence)
                stops.append(stop)
                sequence.scheduled = stop
                sequence.pending += 1
                max_tokens -= 1
            elif sequence.can_run and self._grow(sequence):
                chunks.append(self._take(sequence, max_tokens))
                max_tokens -= chunks[-1].stop - chunks[-1].start
        while max_tokens and self.waiting and preemptions == self.preemptions and self._admit(self.waiting[0]):
            chunks.append(self._take(self.waiting.popleft(), max_tokens))
            max_tokens -= chunks[-1].stop - chunks[-1].start
        return batch

    def schedule_alone(self, sequence: Sequence, max_tokens: int) -> Batch:
        """A step of one sequence, out of turn. No other step may be in flight."""
        while not (sequence.blocks and self._grow(sequence)):
            if self._admit(sequence):
                self.waiting.remove(sequence)
            else:
                self._preempt()
        return Batch(chunks=[self._take(sequence, max_tokens)])

    @staticmethod
    def take_back(sequence: Sequence) -> None:
        """Forgets the sample that is its only one in flight. Its last token will be computed again."""
        sequence.pending = 0
        sequence.scheduled = min(sequence.scheduled, len(sequence.tokens) - 1)

    def lengthen_rope(self, sequence: Sequence) -> None:
        """It will be prefilled again, with the frequencies of a long sequence. None of its steps may be in flight."""
        self._requeue(sequence)
        sequence.lengthen_rope()

    def _admit(self, sequence: Sequence) -> bool:
        """Gives it blocks for all of its tokens at once, so that a long prefill is not begun only to be preempted."""
        if len(self.running) >= self.max_seqs or sequence.pending:
            return False
        hits: list[int] = []
        # The last token is always computed, since its logits are needed.
        reusable = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
        for index in range(reusable // BLOCK_SIZE if self._prefix_caching else 0):
            if (block := self.pool.find(sequence.key(index))) is None:
                break
            hits.append(block)
        needed = blocks_for(len(sequence.tokens))
        if needed - sum(map(self.pool.is_held, hits)) > self.pool.free:
            return False
        for block in hits:
            self.pool.share(block)
        sequence.blocks = array("i", hits + [self.pool.allocate() for _ in range(needed - len(hits))])
        sequence.published = len(hits)
        sequence.scheduled = len(hits) * BLOCK_SIZE
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.scheduled
        bisect.insort(self.running, sequence, key=_PRIORITY)
        return True

    def _grow(self, sequence: Sequence) -> bool:
        """Finds room for its next token. False if that cost it its own place."""
        if len(sequence.blocks) * BLOCK_SIZE < sequence.wanted:
            while not self.pool.free:
                if self._preempt() is sequence:
                    return False
            sequence.blocks.append(self.pool.allocate())
        return True

    def _take(self, sequence: Sequence, max_tokens: int) -> Chunk:
        start, stop = sequence.scheduled, min(sequence.wanted, sequence.scheduled + max_tokens)
        unscored = sequence.unscored
        scored = range(max(start, unscored.start), min(stop, unscored.stop))
        chunk = Chunk(sequence, start, stop, stop == sequence.wanted, scored)
        sequence.scheduled = stop
        sequence.pending += chunk.samples
        self._publish(sequence)
        return chunk

    def _publish(self, sequence: Sequence) -> None:
        if self._prefix_caching:
            full = min(sequence.scheduled, len(sequence.tokens)) // BLOCK_SIZE
            for index in range(sequence.published, full):
                self.pool.publish(sequence.blocks[index], sequence.key(index))
            sequence.published = full

    def _preempt(self) -> Sequence:
        youngest = self.running[-1]
        self._requeue(youngest)
        self.preemptions += 1
        return youngest

    def _requeue(self, sequence: Sequence) -> None:
        self.remove(sequence)
        bisect.insort(self.waiting, sequence, key=_PRIORITY)

    def _release(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks = array("i")
        sequence.scheduled = sequence.published = 0
        sequence.forget_steps()
