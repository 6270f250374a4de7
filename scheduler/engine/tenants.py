"""What each tenant has of the batch, and which of them goes first or gives way."""

import itertools
from collections import deque
from dataclasses import dataclass, field

from phalanx.scheduler.cache_groups import CacheGroups
from phalanx.scheduler.engine.cache.blocks import BlockPool
from phalanx.scheduler.engine.sequence import Sequence


@dataclass(eq=False)
class Tenant:
    """The open sequences of one API key's name. Both lists are in the order that `Places` gives."""

    turn: int
    """When it came, or last gave up a place. Among tenants with equal shares, the earliest starts a sequence first."""
    running: list[Sequence] = field(default_factory=list)
    waiting: deque[Sequence] = field(default_factory=deque)
    sequences: int = 0
    """All of its open sequences, including any that are too long for the cache."""
    blocks: int = 0
    """The KV blocks that it holds. A block that its sequences share counts once, and tenants share none."""
    prefilled: int = 0
    """Tokens of prefill that it has had lately. The tenant with the fewest goes first in a step."""
    cut_short: Sequence | None = None
    """The first sequence whose prefill its last part of a step had no room for."""

    @property
    def queued(self) -> int:
        return self.sequences - len(self.running)

    def may_start(self, sequence: Sequence) -> bool:
        """Not behind an unfinished prefill: it would hold idle blocks, and miss that prompt in the prefix cache."""
        return not self.cut_short or (self.cut_short.is_extra and not sequence.is_extra)


class Tenants(dict[str, Tenant]):
    """The tenants that have an open sequence, by name."""

    def __init__(self) -> None:
        super().__init__()
        self.turns = itertools.count()

    def of(self, sequence: Sequence) -> Tenant:
        return self[sequence.request.shared.tenant]

    def arrive(self, sequence: Sequence) -> None:
        if (name := sequence.request.shared.tenant) not in self:
            self[name] = Tenant(next(self.turns))
        self[name].sequences += 1

    def leave(self, sequence: Sequence) -> None:
        (tenant := self.of(sequence)).sequences -= 1
        if not tenant.sequences:
            del self[sequence.request.shared.tenant]


class Shares:
    """A tenant's share is its part of the batch's places or of the KV blocks, whichever is larger."""

    def __init__(self, tenants: Tenants, max_seqs: int, pool: BlockPool, groups: CacheGroups) -> None:
        self._tenants, self._max_seqs, self._pool, self._groups = tenants, max_seqs, pool, groups

    def of(self, tenant: Tenant, more_places: int = 0, more_blocks: int = 0) -> float:
        return max(
            (len(tenant.running) + more_places) / self._max_seqs, (tenant.blocks + more_blocks) / self._pool.size
        )

    @property
    def equal(self) -> float:
        return 1 / len(self._tenants)

    def need(self, tenant: Tenant) -> tuple[float, int]:
        """A sort key: the tenant with the lowest value starts a sequence first."""
        return self.of(tenant), tenant.turn

    def is_owed(self, tenant: Tenant, sequence: Sequence) -> bool:
        """Whether others must wait until there is room for this sequence."""
        return not tenant.running or self.of(tenant, 1, self._groups.blocks_needed(sequence.length)) <= self.equal

    def victim_for(self, sequence: Sequence, blocks: int) -> Sequence | None:
        """Another tenant's sequence that must give way, so that this one can start with that many more blocks.

        The other is left with at least as much as this one gets. So it cannot take its place back in turn.
        """
        least = self.of(tenant := self._tenants.of(sequence), 1, blocks)
        richer = [other for other in self._tenants.values() if other is not tenant and self.of(other) > least]
        for other in sorted(richer, key=self.of, reverse=True):
            victim = other.running[-1]
            held = victim.cache.blocks() if victim.cache else []
            freed = len(held) - sum(map(self._pool.is_shared, held))
            # Room that is neither enough nor kept for the sequence would only go back to the victim.
            is_useful = blocks <= self._pool.free + freed or self.is_owed(tenant, sequence)
            if is_useful and self.of(other, -1, -freed) >= least:
                return victim
        return None

    def victim(self) -> Sequence:
        """The sequence that gives way when a running one needs a block and none is free.

        A tenant loses its only sequence last. Of those the youngest goes, so the oldest can have the whole cache.
        """
        running = [tenant for tenant in self._tenants.values() if tenant.running]
        if several := [tenant for tenant in running if len(tenant.running) > 1]:
            return max(several, key=lambda tenant: tenant.blocks).running[-1]
        return max((tenant.running[0] for tenant in running), key=lambda sequence: sequence.number)
