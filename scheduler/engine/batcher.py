"""Continuous batching: which tokens of which sequences go into the next step.

Shards run steps in the order sent. So a block can be freed, reused or shared as soon as a step is scheduled, without
waiting for its result.
"""

import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from operator import attrgetter

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.cache_groups import CacheGroups, blocks_for, most_sequences
from phalanx.scheduler.engine.batch import Batch, Chunk
from phalanx.scheduler.engine.budget import StepBudget
from phalanx.scheduler.engine.cache.blocks import BlockPool
from phalanx.scheduler.engine.cache.hybrid_cache import HybridCache
from phalanx.scheduler.engine.cache.mirror import MirroredPool
from phalanx.scheduler.engine.cache.sequence_cache import SequenceCache, evict_prefix
from phalanx.scheduler.engine.cache.sequence_states import SAVE_INTERVAL, SequenceStates, StepStates
from phalanx.scheduler.engine.cache.state_mirror import MirroredStatePool
from phalanx.scheduler.engine.cache.state_pool import StatePool
from phalanx.scheduler.engine.places import Places
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.engine.tenants import Shares, Tenant, Tenants
from phalanx.scheduler.engine.weights.adapter_cache import AdapterCache
from phalanx.scheduler.engine.weights.turns import WeightTurns

_PRIORITY = attrgetter("priority")
_IS_EXTRA = attrgetter("is_extra")
_IS_BEHIND = attrgetter("is_behind")
_NO_GROUPS = CacheGroups(())


def _cache_of(running: Sequence) -> SequenceCache:
    assert running.cache
    return running.cache


def _states_of(running: Sequence) -> SequenceStates:
    assert isinstance(running.cache, HybridCache)
    return running.cache.states


def _first_extra(running: list[Sequence]) -> int:
    return bisect.bisect(running, False, key=_IS_EXTRA)


class Batcher:
    """First come, first served, by `Places`. The oldest sequence can take the blocks of all others, so none starves.

    This class holds the sequences of all tenants, but can schedule only a lone tenant's. `FairBatcher` does the rest.
    """

    def __init__(self, prefix_caching: bool, by_priority: bool = False) -> None:
        self.groups = CacheGroups()
        self.pool = BlockPool(0)
        self.mirror: MirroredPool | None = None
        """The pool, if it has a mirror."""
        self.states: StatePool | None = None
        """None for a model with no recurrent layers."""
        self.state_mirror: MirroredStatePool | None = None
        """The pool of states, if it has a mirror."""
        self.tenants = Tenants()
        self.running_count = self.waiting_count = 0
        self.too_long: dict[Sequence, None] = {}
        """The sequences that the whole cache of a shrunken group cannot hold. They wait for the next epoch."""
        self.unloaded: dict[Sequence, None] = {}
        """The sequences that wait for the ranks to load their set of weights."""
        self.weights, self.adapters = WeightTurns(), AdapterCache()
        self.preemptions = 0
        self.places = Places(by_priority)
        self.awaits_store: Callable[[Sequence], bool] | None = None
        """With a KV store: whether a sequence whose turn has come waits for its prefix."""
        self._prefix_caching = prefix_caching
        self._is_resuming = False

    @property
    def running(self) -> list[Sequence]:
        """A new list, with each tenant's sequences together."""
        return list(chain.from_iterable(tenant.running for tenant in self.tenants.values()))

    @property
    def waiting(self) -> list[Sequence]:
        """A new list, which also has those that wait for an adapter or for their weights. `waiting_count` has not."""
        queued = chain.from_iterable(tenant.waiting for tenant in self.tenants.values())
        return [*queued, *self.adapters.parked, *self.unloaded]

    def add(self, sequence: Sequence) -> None:
        self.places.arrive(sequence)
        self.tenants.arrive(sequence)
        self.weights.arrive(sequence)
        self._list(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._unlist(sequence)
        self._release(sequence)
        if heir := self.places.leave(sequence):
            self._unlist(heir)
            self.places.rank(heir, is_extra=False)
            self._list(heir)
        self.tenants.leave(sequence)
        self.weights.leave(sequence)
        self.adapters.leave(sequence)

    def set_weights(self, numbers: Mapping[str, int], current: str) -> None:
        """No step in flight may name a set that is left out."""
        self.weights.load(numbers, current)
        for sequence in (*self.running, *self.waiting, *self.too_long):
            if self.weights.is_loaded(sequence.request.weights_id) == (sequence in self.unloaded):
                self._requeue(sequence)

    def assign_slots(self) -> None:
        for sequence in self.adapters.assign(self.places.max_seqs):
            self._requeue(sequence)

    def fill_slots(self, step: pb.StepRequest, only: Sequence | None = None) -> list[Sequence]:
        """Adds parts of adapters to a step whose batch is final. Returns a sequence that waits for each adapter."""
        self.assign_slots()
        served, freed = self.adapters.fill(step, only)
        for sequence in freed:
            self._requeue(sequence)
        return served

    def reset(self, pool: BlockPool, states: StatePool | None = None) -> None:
        """Forgets the steps in flight and the whole cache. Every sequence will be prefilled again."""
        for sequence in reversed(self.running):
            self._requeue(sequence)
        for sequence in self.waiting:
            sequence.take_back()
            sequence.set_behind(False)
        self.pool, self.mirror, self._is_resuming = pool, pool if isinstance(pool, MirroredPool) else None, False
        self.states, self.state_mirror = states, states if isinstance(states, MirroredStatePool) else None

    def rewind(self, epoch: int) -> int:
        """Forgets the steps in flight, and takes each sequence back to what the mirror has. Returns the tokens kept."""
        assert self.mirror
        sound, were_running, kept = self.mirror.rewind(epoch), self.running, 0
        if self.state_mirror:
            self.state_mirror.rewind(epoch)
        for sequence in were_running:
            kept += self._rewind(sequence, self.mirror, sound)
        for sequence in (*were_running, *self.waiting):
            sequence.take_back()
        reach = SAVE_INTERVAL if self.states else BLOCK_SIZE
        whole = {sequence for sequence in self.running if sequence.length - sequence.scheduled <= reach}
        for sequence in were_running:
            sequence.set_behind(bool(whole) and sequence not in whole)
        self._is_resuming = bool(whole)
        return kept

    def resize(self, num_blocks: int, num_states: int = 0) -> int:
        """Follows `rewind`. Preempts the youngest sequences until the rest fit. Returns the tokens lost."""
        had = sum(sequence.scheduled for sequence in self.running)
        most = most_sequences(self.running_count, num_states)
        while self.pool.size - self.pool.free > num_blocks or self.running_count > most:
            self._preempt()
        if self.state_mirror:
            self.state_mirror.resize(num_states)
        if num_blocks != self.pool.size:
            moves = self.pool.resize(num_blocks)
            for sequence in self.running:
                _cache_of(sequence).renumber(moves)
        return had - sum(sequence.scheduled for sequence in self.running)

    def slide_windows(self, batch: Batch) -> None:
        """Frees the blocks that windows had passed by the end of a step. No fault may be able to undo that step."""
        for sequence, start, stop, _, _ in batch.entries():
            if stop // BLOCK_SIZE > start // BLOCK_SIZE and sequence.cache:
                self._slide(sequence, min(stop - len(batch.guesses.get(sequence, ())), sequence.settled))

    def requeue_too_long(self) -> None:
        too_long, self.too_long = self.too_long, {}
        for sequence in too_long:
            self._list(sequence)

    def can_hold(self, sequence: Sequence) -> bool:
        return (
            self.groups.blocks_needed(sequence.length if sequence.request.task else sequence.wanted) <= self.pool.size
        )

    def can_isolate(self, sequence: Sequence) -> bool:
        """Whether `schedule_alone` needs no other sequence to end first."""
        return self.can_hold(sequence) and sequence not in self.unloaded and self.adapters.has_slot(sequence)

    def schedule(self, budget: StepBudget) -> Batch:
        """The next step, which may be empty. At most one other step may be in flight."""
        batch, preemptions = Batch(), self.preemptions
        if not self.tenants:
            return batch
        (tenant,) = self.tenants.values()
        running = tenant.running
        if self._is_resuming:
            # Nothing is prefilled until every stream that is whole has been restored.
            self._carry_on(running, batch, budget)
            self._is_resuming = not self._may_restore
            if batch:
                return batch
        self._catch_up(self._carry_on(islice(running, _first_extra(running)), batch, budget), batch, budget)
        if preemptions == self.preemptions:
            self._start_all(tenant, batch, budget, extras=False)
        self._catch_up(self._carry_on(islice(running, _first_extra(running), None), batch, budget), batch, budget)
        if preemptions == self.preemptions:
            self._start_all(tenant, batch, budget, extras=True)
        return batch

    def schedule_alone(self, sequence: Sequence, budget: StepBudget) -> Batch:
        """A step of one sequence, out of turn. No other step may be in flight."""
        if not self.adapters.is_ready(sequence):
            return Batch()
        if self.groups.is_encoder:
            return Batch(chunks=[self._take_whole(sequence)])
        while not (sequence.cache and self._grow(sequence)):
            if not self._admit(sequence):
                self._preempt()
        budget.images.isolate(sequence)
        tokens = budget.images.fit(sequence, budget.tokens)
        return Batch(chunks=[self._take(sequence, tokens)] if tokens else [])

    def reserve(self, sequence: Sequence, wanted: int, batch: Batch) -> int:
        """Finds room for up to `wanted` draft tokens, and returns how many fit. Draft tokens preempt nothing."""
        cache, scheduled = _cache_of(sequence), sequence.scheduled
        if self.states:
            # Each needs a state. Half of the states are left to the prefix cache and to the step's other needs.
            spare = self.states.available // 2 - self.running_count - sum(map(len, batch.guesses.values()))
            wanted = _states_of(sequence).room_for_guesses(scheduled, min(wanted, max(spare, 0)))
        while cache.room < scheduled + wanted and cache.blocks_to_grow(scheduled, cache.room + 1) <= self.pool.free:
            self._add_blocks(sequence, cache.room + 1)
        return min(wanted, cache.room - scheduled)

    def reserve_run(self, sequences: list[Sequence], steps: int) -> int:
        """Finds room for a run whose first step is scheduled, and returns how many steps fit. It preempts nothing."""
        for sequence in sequences:
            cache, start = _cache_of(sequence), sequence.scheduled - 1
            if cache.room >= start + steps:
                continue
            if cache.blocks_to_grow(sequence.scheduled, start + steps) <= self.pool.free:
                self._add_blocks(sequence, start + steps)
            steps = min(steps, cache.room - start)
        return steps

    def name_states(self, step: pb.StepRequest, batch: Batch) -> None:
        """Adds to a step the recurrent states that its sequences read and store, once its batch is final."""
        assert self.states
        named, row = StepStates(), 0
        for sequence, start, stop, samples, _ in batch.entries():
            guesses = len(batch.guesses.get(sequence, ()))
            may_repeat = samples and stop - guesses >= sequence.masked_from
            _states_of(sequence).advance(start, stop - guesses, guesses, may_repeat, row, named)
            row += stop - start
        named.finish(step, self.states, batch.steps)
        # Only now, because no sequence may read a state in the step that stores it.
        for chunk in batch.chunks:
            self.publish(chunk.sequence)
        self.states.plan(step)

    def settle_guesses(self, sequence: Sequence, right: int) -> None:
        """Leaves the sequence as if its step had computed only the first `right` draft tokens."""
        sequence.settle_guesses(right)
        if self.states and sequence.cache:
            _states_of(sequence).settle(sequence.scheduled, guessed_from=sequence.scheduled - right)

    def take_back(self, sequence: Sequence) -> None:
        """The sequence's last token will be computed again. The caller must drop its samples in flight."""
        sequence.take_back()
        if self.states and sequence.cache and not _states_of(sequence).settle(sequence.scheduled):
            self._preempt(sequence)

    def save_states(self) -> None:
        """Has the mirror copy every running state, so that a planned change computes nothing again."""
        for sequence in self.running if self.state_mirror else ():
            _states_of(sequence).save_now(sequence.scheduled)

    @property
    def _shares(self) -> Shares:
        return Shares(self.tenants, self.places.max_seqs, self.pool, self.groups)

    @property
    def _may_restore(self) -> bool:
        return not self.mirror or self.mirror.may_restore

    def _can_run(self, sequence: Sequence) -> bool:
        # After a fault, a running sequence may have to wait for its adapter.
        is_ready = sequence.can_run and self.adapters.is_ready(sequence)
        return is_ready and (_cache_of(sequence).is_restored or self._may_restore)

    def _carry_on(self, running: Iterable[Sequence], batch: Batch, budget: StepBudget) -> list[Sequence]:
        """Adds running sequences to the step. Returns those that are behind after a fault, which it leaves out."""
        followers, stops, tokens, behind = batch.followers, batch.stops, budget.tokens, []
        if (weights_id := budget.weights_id) is not None:
            running = (sequence for sequence in running if sequence.request.weights_id == weights_id)
        # Preemption removes only the last sequences of the list, which this loop has not reached.
        for sequence in running:
            if not tokens:
                break
            stop = sequence.scheduled + 1
            if sequence.pending and sequence.is_plain and stop < sequence.run_limit and stop < sequence.masked_from:
                if stop % BLOCK_SIZE == 1:
                    if not self._grow(sequence):
                        break
                    self.publish(sequence)
                followers.append(sequence)
                stops.append(stop)
                sequence.schedule_follower(stop)
                tokens -= 1
            elif sequence.is_behind:
                if self._grow(sequence):
                    behind.append(sequence)
            elif self._can_run(sequence):
                # A sequence whose data does not fit the message is left out, and later sequences still go in.
                cost = budget.cost(sequence)
                if cost is not None and self._grow(sequence):
                    budget.tokens = tokens
                    self._add_chunk(sequence, cost, batch, budget)
                    tokens = budget.tokens
        budget.tokens = tokens
        return behind

    def _catch_up(self, behind: list[Sequence], batch: Batch, budget: StepBudget) -> None:
        for sequence in behind:
            if not (budget.tokens and budget.catch_up_tokens):
                return
            if self._can_run(sequence) and (cost := budget.cost(sequence)) is not None:
                self._add_chunk(sequence, cost, batch, budget)

    def _start_all(self, tenant: Tenant, batch: Batch, budget: StepBudget, extras: bool) -> None:
        for sequence in self._startable(tenant, budget) if tenant.waiting and budget.admits else ():
            if sequence.is_extra != extras or not self._may_restore:
                return
            if not (self._start(sequence, batch, budget, displaces=not extras) and budget.admits):
                return

    def _startable(self, tenant: Tenant, budget: StepBudget, any_weights: bool = False) -> Iterator[Sequence]:
        """A tenant's waiting sequences that could start. Each must be admitted before the next is asked for."""
        weights_id = None if any_weights else budget.weights_id
        held_back = claimed_blocks = 0
        while len(tenant.waiting) > held_back:
            sequence = tenant.waiting[held_back]
            if budget.images.holds_back(sequence):
                held_back += 1
            elif self.states and self._awaits_state(sequence, self.states):
                # It keeps its claim to a place, so later sequences start only in the places beyond.
                if (held_back := held_back + 1) >= self.places.max_seqs - self.running_count:
                    return
            elif not self.can_hold(sequence):
                self._unlist(sequence)
                self.adapters.leave(sequence)
                self.too_long[sequence] = None
            elif sequence.request.adapter and not self.adapters.admits(sequence):
                self._unlist(sequence)
                self.adapters.park(sequence)
            elif claimed_blocks and claimed_blocks + self.groups.blocks_needed(sequence.length) > self.pool.free:
                return
            elif weights_id not in (None, sequence.request.weights_id) or self._awaits_store(sequence):
                # It keeps its claim to a place too, and to its blocks.
                claimed_blocks += self.groups.blocks_needed(sequence.length)
                if (held_back := held_back + 1) >= self.places.max_seqs - self.running_count:
                    return
            else:
                yield sequence

    def _awaits_store(self, sequence: Sequence) -> bool:
        return self.awaits_store is not None and not self.groups.is_encoder and self.awaits_store(sequence)

    def _awaits_state(self, sequence: Sequence, states: StatePool) -> bool:
        """Whether the step being made saves a state that this sequence could start from in the next."""
        reusable, key = self.reusable(sequence), sequence.prefix_keys.key
        return any(at <= reusable and key(at // BLOCK_SIZE - 1) in keys for at, keys in states.promised.items())

    def _start(self, sequence: Sequence, batch: Batch, budget: StepBudget, displaces: bool) -> bool:
        if not self._admit(sequence, displaces):
            return False
        budget.admitted_blocks += self.groups.blocks_needed(sequence.length)
        # If its data does not fit the message, the sequence keeps its blocks and waits for a later step.
        if (cost := budget.cost(sequence)) is not None:
            self._add_chunk(sequence, cost, batch, budget)
        return True

    def _add_chunk(self, sequence: Sequence, cost: int, batch: Batch, budget: StepBudget) -> None:
        tokens = min(sequence.wanted - sequence.scheduled, budget.tokens)
        yields = sequence.is_behind and not all(map(_IS_BEHIND, self.running))
        if not (tokens := budget.images.fit(sequence, min(tokens, budget.catch_up_tokens) if yields else tokens)):
            return
        budget.catch_up_tokens -= tokens * yields
        budget.spend(sequence, tokens, cost)
        batch.chunks.append(self._take(sequence, tokens))

    def lengthen_rope(self, sequence: Sequence) -> None:
        """The sequence will be prefilled again, with the RoPE of a long one. None of its steps may be in flight."""
        self._requeue(sequence)
        sequence.lengthen_rope()

    def evict_prefix(self, sequence: Sequence) -> None:
        if self._prefix_caching:
            evict_prefix(self.pool, self.groups, sequence.prefix_keys, sequence.length)
        if self._prefix_caching and self.states:
            for index in range(sequence.length // BLOCK_SIZE):
                self.states.evict(sequence.prefix_keys.key(index))

    def evict_all(self) -> None:
        for block in self.pool.in_use():
            self.pool.evict(block)
        if self.states:
            self.states.evict_all()

    def start_over(self, sequence: Sequence) -> None:
        """The sequence will be prefilled again. The caller must drop the samples that steps in flight have for it."""
        self._requeue(sequence)
        sequence.take_back()

    def _admit(self, sequence: Sequence, displaces: bool = False) -> bool:
        """Takes blocks for the whole sequence at once, so that a long prefill is not begun only to be preempted.

        With `displaces`, it may preempt what `_victim_for` names. No victim may be in the step being made.
        """
        max_seqs = self.places.max_seqs
        if sequence.pending or (self.running_count >= max_seqs and not (displaces and self._victim_for(sequence, 0))):
            return False
        (cache, cached), length = self.find_cached(sequence), sequence.length
        while (new := cache.blocks_to_admit(cached, length)) > self.pool.free or self.running_count >= max_seqs:
            if not (displaces and (victim := self._victim_for(sequence, new))):
                return False
            self._preempt(victim)
        self._unlist(sequence)
        self.tenants.of(sequence).blocks += new
        cache.admit(cached, length)
        self._list_started(sequence, cache, cached)
        return True

    def _take_whole(self, sequence: Sequence) -> Chunk:
        """Starts a sequence of an encoder. It counts as running for its one step."""
        self._unlist(sequence)
        self._list_started(sequence, SequenceCache(self.pool, _NO_GROUPS, sequence.prefix_keys), 0)
        return Chunk(sequence, 0, sequence.length, sequence.schedule(sequence.length), range(0))

    def _list_started(self, sequence: Sequence, cache: SequenceCache, cached: int) -> None:
        if sequence.request.adapter:
            self.adapters.use(sequence)
        sequence.set_cache(cache, cached)
        self._list(sequence)

    def find_cached(self, sequence: Sequence) -> tuple[SequenceCache, int]:
        """A cache for a waiting sequence, which holds nothing yet, and the tokens that the prefix cache has for it."""
        cache = self._new_cache(sequence)
        return cache, cache.find_prefix(reusable) if (reusable := self.reusable(sequence)) else 0

    def _new_cache(self, sequence: Sequence) -> SequenceCache:
        keys = sequence.prefix_keys
        if not self.states:
            return SequenceCache(self.pool, self.groups, keys)
        states = SequenceStates(self.states, keys, len(sequence.request.prompt), self._uses_prefix_cache(sequence))
        return HybridCache(self.pool, self.groups, keys, states)

    def _uses_prefix_cache(self, sequence: Sequence) -> bool:
        return self._prefix_caching and not (sequence.shares_nothing or self.groups.is_encoder)

    def reusable(self, sequence: Sequence) -> int:
        """The most tokens that the prefix cache may supply. The last is always computed, for its logits."""
        if not self._uses_prefix_cache(sequence):
            return 0
        if sequence.request.task:
            return sequence.sums.stop
        return sequence.unscored.start if sequence.unscored else sequence.length - 1

    def _victim_for(self, sequence: Sequence, blocks: int) -> Sequence | None:
        """The sequence to preempt for a waiting one that needs `blocks` more. Only an extra gives way."""
        running = self.tenants.of(sequence).running
        return running[-1] if running and running[-1].is_extra and not sequence.is_extra else None

    def _grow(self, sequence: Sequence) -> bool:
        """Finds room for a sequence's next step, before that is scheduled. False if the sequence was preempted."""
        cache, wanted = _cache_of(sequence), sequence.wanted
        if cache.room < wanted:
            if (needed := cache.blocks_to_grow(sequence.scheduled, wanted)) > self.pool.free:
                # A fault may now cost the sequence a second prefill, but a preemption would surely cost one.
                self._slide(sequence, sequence.settled)
            while needed > self.pool.free:
                if self._preempt() is sequence:
                    return False
            self._add_blocks(sequence, wanted)
        return True

    def _add_blocks(self, sequence: Sequence, length: int) -> None:
        free = self.pool.free
        _cache_of(sequence).grow(sequence.scheduled, length)
        self.tenants.of(sequence).blocks += free - self.pool.free

    def _slide(self, sequence: Sequence, position: int) -> None:
        self.publish(sequence)
        free = self.pool.free
        _cache_of(sequence).slide(position)
        self.tenants.of(sequence).blocks += free - self.pool.free

    def _take(self, sequence: Sequence, max_tokens: int) -> Chunk:
        start, stop = sequence.scheduled, min(sequence.wanted, sequence.scheduled + max_tokens)
        unscored = sequence.unscored
        scored = range(max(start, unscored.start), min(stop, unscored.stop))
        chunk = Chunk(sequence, start, stop, sequence.schedule(stop), scored)
        _cache_of(sequence).restore()
        if self.states:
            (states := _states_of(sequence)).promise(start, stop)
            if self.mirror and self.state_mirror and states.must_restore:
                self.mirror.count_restored_state(self.state_mirror.state_bytes)
        self.publish(sequence)
        return chunk

    def _rewind(self, sequence: Sequence, mirror: MirroredPool, sound: Mapping[int, int]) -> int:
        cache = _cache_of(sequence)
        sequence.set_cache(cache, kept := cache.rewind(sequence.settled, sound))
        # If several sequences shared a lost block, one computes it again and the others find it in the prefix cache.
        if not kept or any(map(mirror.is_shared, cache.blocks(kept // BLOCK_SIZE))):
            self._requeue(sequence)
            return kept - kept % BLOCK_SIZE
        for block in cache.blocks(blocks_for(kept)):
            mirror.clear(block)
        return kept

    def publish(self, sequence: Sequence) -> None:
        if self._uses_prefix_cache(sequence):
            _cache_of(sequence).publish(min(sequence.scheduled, sequence.length))

    def _preempt(self, victim: Sequence | None = None) -> Sequence:
        """With one tenant, the victim is by default its youngest sequence."""
        self._requeue(victim := victim or self._shares.victim())
        self.preemptions += 1
        return victim

    def _requeue(self, sequence: Sequence) -> None:
        self._unlist(sequence)
        self._release(sequence)
        self._list(sequence)

    def _list(self, sequence: Sequence) -> None:
        tenant = self.tenants.of(sequence)
        if sequence.cache:
            bisect.insort(tenant.running, sequence, key=_PRIORITY)
            self.running_count += 1
        elif not self.weights.is_loaded(sequence.request.weights_id):
            # The ranks may load its set only once others have ended, and those may need the slot.
            self.adapters.leave(sequence)
            self.unloaded[sequence] = None
        else:
            bisect.insort(tenant.waiting, sequence, key=_PRIORITY)
            self.waiting_count += 1

    def _unlist(self, sequence: Sequence) -> None:
        for aside in (self.too_long, self.unloaded):
            if sequence in aside:
                del aside[sequence]
                return
        if sequence.request.adapter and self.adapters.unpark(sequence):
            return
        tenant = self.tenants.of(sequence)
        listed = tenant.running if sequence.cache else tenant.waiting
        del listed[bisect.bisect_left(listed, sequence.priority, key=_PRIORITY)]
        self.running_count -= bool(sequence.cache)
        self.waiting_count -= not sequence.cache

    def _release(self, sequence: Sequence) -> None:
        if sequence.cache:
            self.publish(sequence)
            tenant, free = self.tenants.of(sequence), self.pool.free
            sequence.cache.release()
            tenant.blocks, tenant.turn = tenant.blocks - (self.pool.free - free), next(self.tenants.turns)
            sequence.set_cache(None)
