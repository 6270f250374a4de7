"""Makes the steps of a server that several tenants want at once. With one tenant, `Batcher` does the work.

A tenant's sequences keep their order, so `priority` and `n` take nothing from other tenants. Between tenants:

- Places and blocks go to the tenant with the smallest share, which may take them from one with a larger.
- Each running sequence has a token kept for it. Tenants take turns at the rest of a step, which prefills use.

A sequence that is in the step being made cannot be preempted, so every preemption comes before the first is scheduled.
"""

from phalanx.scheduler.engine.batch import Batch
from phalanx.scheduler.engine.batcher import Batcher
from phalanx.scheduler.engine.budget import MAX_POOLED, StepBudget
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.engine.tenants import Shares, Tenant


class FairBatcher(Batcher):
    def schedule(self, budget: StepBudget) -> Batch:
        if self.groups.is_encoder:
            return self._schedule_whole(budget)
        if len(self.tenants) < 2:
            return super().schedule(budget)
        batch, step_tokens, shares, preemptions = Batch(), budget.tokens, self._shares, self.preemptions
        self._grow_all()
        if self._is_resuming:
            for tenant in self.tenants.values():
                self._carry_on(tenant.running, batch, budget)
            self._is_resuming = not self._may_restore
            if batch:
                return batch
        admits = preemptions == self.preemptions and self._make_way(shares, budget)
        in_turn = sorted(self.tenants.values(), key=lambda tenant: tenant.prefilled)
        later_sequences = sum(len(tenant.running) for tenant in in_turn)
        for tenant in in_turn:
            later_sequences -= len(tenant.running)
            kept = min(later_sequences, max(budget.tokens - len(tenant.running) - 1, 0))
            budget.tokens -= kept
            followers = len(batch.followers)
            self._catch_up(self._carry_on(tenant.running, batch, budget), batch, budget)
            if kept < later_sequences:
                # The step is too small for every running sequence, so decodes must take turns too.
                tenant.prefilled += len(batch.followers) - followers
            self._note_cut(tenant, budget)
            while admits and shares.of(tenant) < shares.equal and self._start_next(tenant, batch, budget):
                pass
            budget.tokens += kept
        wanting = [tenant for tenant in in_turn if admits and tenant.waiting]
        while wanting and budget.admits:
            if not self._start_next(neediest := min(wanting, key=shares.need), batch, budget):
                wanting.remove(neediest)
        self._count_prefill(batch, step_tokens)
        return batch

    def _schedule_whole(self, budget: StepBudget) -> Batch:
        """An encoder's step. The tenant with the fewest tokens lately gives the next prompt, until one does not fit."""
        batch, tokens, most = Batch(), budget.tokens, min(self.places.max_seqs, MAX_POOLED)
        queues = {tenant: self._startable(tenant, budget) for tenant in self.tenants.values() if tenant.waiting}
        taken = dict.fromkeys(queues, 0)
        while queues and len(batch.chunks) < most:
            tenant = min(queues, key=lambda tenant: tenant.prefilled + taken[tenant])
            if not (sequence := next(queues[tenant], None)):
                del queues[tenant]
                continue
            if sequence.length > tokens and batch.chunks:
                break
            batch.chunks.append(self._take_whole(sequence))
            tokens, taken[tenant] = tokens - sequence.length, taken[tenant] + sequence.length
        if batch.chunks:
            self._count_prefill(batch, budget.tokens)
        return batch

    def _grow_all(self) -> None:
        for sequence in self.running:
            # A sequence that an earlier one has just preempted has no cache.
            if sequence.cache and sequence.cache.room < sequence.length + sequence.pending < sequence.run_limit:
                self._grow(sequence)

    def _make_way(self, shares: Shares, budget: StepBudget) -> bool:
        """Starts a sequence of each tenant that is owed one, at the cost of others if need be.

        False if one has to wait for room that is due to it. Nothing else may start then, or it could wait for ever.
        """
        is_neediest = True
        for tenant in sorted((tenant for tenant in self.tenants.values() if tenant.waiting), key=shares.need):
            if not self._may_restore:
                break
            # What is owed does not depend on whose turn it is. A sequence that starts out of turn computes in its own.
            sequence = next(self._startable(tenant, budget, any_weights=True), None)
            if not sequence or not (is_neediest or shares.of(tenant) < shares.equal):
                continue
            if not tenant.may_start(sequence):
                is_neediest = False
            elif self._admit(sequence, displaces=True):
                budget.admitted_blocks += self.groups.blocks_needed(sequence.length)
                is_neediest = False
            elif shares.is_owed(tenant, sequence):
                return False
        return True

    def _start_next(self, tenant: Tenant, batch: Batch, budget: StepBudget) -> bool:
        """Starts the tenant's next sequence if there is room for it without a preemption."""
        sequence = next(self._startable(tenant, budget), None) if budget.admits and self._may_restore else None
        if not (sequence and tenant.may_start(sequence) and self._start(sequence, batch, budget, displaces=False)):
            return False
        self._note_cut(tenant, budget)
        return True

    @staticmethod
    def _note_cut(tenant: Tenant, budget: StepBudget) -> None:
        is_full = not (budget.tokens and budget.catch_up_tokens) or budget.images.is_full
        unfinished = (each for each in tenant.running if each.scheduled < each.length - 1)
        tenant.cut_short = next(unfinished, None) if is_full else None

    def _count_prefill(self, batch: Batch, step_tokens: int) -> None:
        """A tenant that has wanted little is owed at most two steps, or it could later have every step for long."""
        for chunk in batch.chunks:
            self.tenants.of(chunk.sequence).prefilled += chunk.stop - chunk.start
        if (excess := max(tenant.prefilled for tenant in self.tenants.values()) - 2 * step_tokens) > 0:
            # Tenants that end up level keep their order, since the sort is stable.
            for name in sorted(self.tenants, key=lambda name: self.tenants[name].prefilled):
                tenant = self.tenants[name] = self.tenants.pop(name)
                tenant.prefilled = max(tenant.prefilled - excess, 0)

    def _victim_for(self, sequence: Sequence, blocks: int) -> Sequence | None:
        of_another = self._shares.victim_for(sequence, blocks) if len(self.tenants) > 1 else None
        return of_another or super()._victim_for(sequence, blocks)
