"""Joins the lifecycle to the engine. Like them it has no I/O and no clock, so the simulation runs this same code."""

from collections.abc import Sequence as Listed
from dataclasses import replace
from typing import Protocol

from phalanx.errors import UnavailableError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.batch import Batch
from phalanx.scheduler.engine.drafting.drafts import LaneLimits
from phalanx.scheduler.engine.engine import Engine, Step, Yield
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.engine.store.store import KvStore
from phalanx.scheduler.group import events, notes
from phalanx.scheduler.group.lifecycle import Lifecycle, State
from phalanx.scheduler.request import Request
from phalanx.scheduler.runtime.stopwatch import Stopwatch
from phalanx.scheduler.telemetry.crash_report import describe_steps

MASK_WAIT_S = 0.02
"""How long a step is held up for a grammar's mask."""


class Io(Protocol):
    def perform(self, action: events.IoAction) -> None: ...

    def send_step(self, shards: Listed[int], step: pb.StepRequest, batch: Batch | None) -> None:
        """`batch` is None for a message of masks, or a job for the KV store."""

    def deliver(self, outputs: list[tuple[Sequence, Yield]]) -> None: ...

    def set_mask_timer(self, is_running: bool) -> None:
        """Once it has run for MASK_WAIT_S, call `flush(give_up_on_masks=True)`. Starting it again does not reset it."""

    def set_run_timer(self, run: Step) -> None:
        """Once `run.hold_s` has passed, call `run.end_hold` and then `flush`. Any earlier such timer may be dropped."""


class Core:
    """After any change to it or to its engine, `flush` sends the steps and the tokens that follow."""

    def __init__(
        self,
        config: Config,
        run_id: str,
        addresses: Listed[str],
        io: Io,
        mirror_key: bytes = b"",
        held_key: bytes = b"",
    ) -> None:
        self.engine = Engine(config)
        self.lifecycle = Lifecycle(config, run_id, addresses, mirror_key, held_key)
        self._config = config
        self._io = io
        self._abandoned: list[Step] = []
        self._stopwatch: Stopwatch | None = None
        self._oldest_step: Step | None = None
        self._oldest_since = 0.0
        self._answered: Step | None = None
        self._store_problem = ""

    def submit(self, request: Request, now: float) -> Sequence:
        weights = self.lifecycle.weights
        if weights.has_changed and request.weights_id not in ("", *(version.id for version in weights.usable)):
            reason = f"The weights {request.weights_id}, which this call began on, have been replaced; send it again."
            raise UnavailableError(self.engine.refusal or reason)
        return self.engine.submit(request, now)

    def on_event(self, event: events.Event, now: float) -> None:
        engine = self.engine
        oldest_step = engine.in_flight[0].number if engine.in_flight else None
        is_probing = engine.probe is not None
        open_requests = engine.batcher.running_count + engine.queued - is_probing
        is_in_canary = len(engine.in_flight) == 1 and engine.in_flight[0].is_canary
        in_use = engine.weights_in_use() if self.lifecycle.weights.older else ()
        work = events.Work(
            open_requests, oldest_step, engine.fruitful_steps, engine.has_paused, is_probing, is_in_canary, in_use
        )
        for action in self.lifecycle.on(event, now, work):
            self._perform(action, now)
        if isinstance(event, events.Tick) and self.lifecycle.state == State.SERVING:
            engine.fail_too_long(now)

    def on_result(self, shard: int, result: pb.StepResponse) -> None:
        for rank, member in enumerate(self.lifecycle.roster.members):
            if member.index != shard:
                continue
            if (store := self.engine.store) and result.HasField("store_result"):
                store.on_result(rank, result)
            else:
                self._answered = self.engine.on_result(rank, result)
                if self._stopwatch and result.epoch.number == self._stopwatch.epoch:
                    self._stopwatch.on_restore(rank, result.restore_s)

    def on_generation(self, value: bytes) -> None:
        """Takes the generation that the KV store has just been found to hold."""
        store = self.engine.store
        assert store
        recalls = store.counts.recalls
        if store.on_generation(value):
            self.engine.distrust_cache()
        if store.counts.recalls > recalls:
            self._note_store("warning", "A replica had a silent fault, so all that came from the KV store is dropped")

    def flush(self, now: float, give_up_on_masks: bool = False) -> None:
        engine, store = self.engine, self.engine.store
        if answered := self._answered:
            self._answered = None
            self._inspect(answered, now)
            batch, result, took_s = answered.batch, answered.results[0], now - self._oldest_since
            engine.runs.timing.on_timed(batch, max(took_s, result.compute_s) / answered.steps_run)
            if (drafts := engine.speculator.drafts).limits:
                drafts.on_timed(batch, result.drafts, took_s, answered.steps_run)
            if store:
                store.on_step(batch, took_s)
        if store:
            store.advance(now)
        self._send_masks(give_up_on_masks)
        while step := engine.next_step():
            shards = [member.index for member in self.lifecycle.roster.members]
            self._io.send_step(shards, step, engine.in_flight[-1].batch)
            self._send_masks()
        if store:
            self._send_jobs(store)
        if outputs := engine.outputs:
            engine.outputs = []
            self._io.deliver(outputs)
        if (oldest := engine.in_flight[0] if engine.in_flight else None) is not self._oldest_step:
            self._oldest_step, self._oldest_since = oldest, now
            if oldest and oldest.hold_s:
                self._io.set_run_timer(oldest)
        if self._stopwatch and self._stopwatch.is_over(sequence for sequence, _ in outputs):
            self._io.perform(self._stopwatch.stop(now))
            self._stopwatch = None
        if engine.has_paused:
            self.on_event(events.Tick(), now)

    def _inspect(self, step: Step, now: float) -> None:
        """Tells the lifecycle what a step's answers say about the ranks."""
        pace = self.lifecycle.pace
        if step.is_canary:
            results = [step.results[rank] for rank in sorted(step.results)]
            digests, times_s = [each.canary_digest for each in results], [each.canary_s for each in results]
            self.on_event(events.CanaryRan(digests, times_s, step.weights), now)
        elif step.has_damage:
            for rank, result in sorted(step.results.items()):
                if pages := len(result.damaged_pages) + len(result.damaged_state_pages):
                    self._io.perform(notes.MirrorDamaged(epoch=result.epoch.number, rank=rank, pages=pages))
        elif now >= pace.sample_at and step.batch:
            compute_s = [step.results[rank].compute_s / step.steps_run for rank in sorted(step.results)]
            pace.on_step(compute_s, step.batch.tokens, (now - self._oldest_since) / step.steps_run, now)

    def _send_jobs(self, store: KvStore) -> None:
        for job in store.take_jobs():
            self._io.send_step([member.index for member in self.lifecycle.roster.members], job, None)
        before, self._store_problem = self._store_problem, store.problem
        if store.problem and not before:
            self._note_store("warning", f"The KV store fails, so prefixes may be computed again: {store.problem}")
        elif before and not store.problem:
            self._note_store("info", "The KV store works again")

    def _note_store(self, level: str, message: str) -> None:
        if self.lifecycle.state != State.STOPPED:
            self._io.perform(notes.StoreChanged(message=message, level=level, epoch=self.lifecycle.epoch.number))

    def _send_masks(self, give_up: bool = False) -> None:
        if masks := self.engine.next_masks(give_up):
            self._io.send_step([self.lifecycle.roster.members[0].index], masks, None)
        self._io.set_mask_timer(self.engine.step_awaiting_masks is not None)

    def _perform(self, action: events.Action, now: float) -> None:
        engine = self.engine
        match action:
            case events.OpenEpoch(epoch, num_blocks, limits, lacks_graphs, rope_switch, mirror, ranks, num_states):
                model, placement = self.lifecycle.model, self.lifecycle.placement
                assert model and placement
                engine.rope_switch, engine.batcher.groups = rope_switch, placement.cache_groups
                engine.max_model_len, engine.vocab_size = placement.max_model_len, model.vocab_size
                engine.is_encoder, engine.pools = placement.is_encoder, model.pooling is not None
                held = [member.beat.worker.adapter_digests for member in self.lifecycle.roster.members]
                engine.adapters.open_epoch(model.lora_slots, held)
                if mirror.kept_epoch:
                    engine.keep_cache(num_blocks, mirror.block_bytes, num_states, mirror.state_bytes)
                else:
                    engine.clear_cache(
                        num_blocks, mirror.pages, mirror.block_bytes, num_states, mirror.state_pages, mirror.state_bytes
                    )
                engine.open_epoch(
                    epoch, limits.max_step_tokens, limits.max_seqs, lacks_graphs, ranks, limits.pieces_each
                )
                engine.runs.timing.shares_cores = placement.device == "cpu"
                engine.speculator.spare_tokens = limits.spare_tokens
                lanes = LaneLimits(limits.lanes, limits.lane_tokens, model.drafter is None, model.vocab_size)
                engine.speculator.drafts.open_epoch(lanes if limits.has_drafter else None)
                if engine.store:
                    engine.store.open_epoch(epoch, ranks, action.store_identity, bool(mirror.kept_epoch))
                    engine.store.fetcher.shares_cores = placement.device == "cpu"
                if self._stopwatch:
                    self._stopwatch.on_open(epoch.number, engine.kept_tokens, engine.lost_tokens, now)
            case events.UseWeights(numbers, lacks_graphs):
                if numbers:
                    engine.set_weights(numbers, next(iter(numbers)))
                engine.lacks_graphs |= lacks_graphs
                self._io.perform(action)
            case events.Recall():
                if engine.store:
                    engine.store.recall()
            case events.RunCanary():
                engine.wants_canary = True
            case events.Pause():
                engine.is_pausing = True
            case events.Fence():
                self._start_stopwatch(now)
                self._abandoned = [step for step in engine.fence() if not step.is_canary]
            case events.Refuse(reason):
                engine.refusal = reason
            case events.FailRequests(reason, arrived_before, weights_id):
                for sequence in engine.sequences:
                    if sequence.arrived_at < arrived_before and weights_id in ("", sequence.request.weights_id):
                        engine.fail(sequence, UnavailableError(reason))
            case events.Blame(cause):
                guilty, is_search = engine.blame(self._abandoned, cause, now)
                self.on_event(events.Blamed(guilty.request.id if guilty else None, is_search), now)
            case events.Report():
                steps, self._abandoned = describe_steps(self._abandoned, self._config.recovery.crash_report_prompts), []
                self._io.perform(replace(action, details=action.details | {"steps_in_flight": steps}))
            case _:
                if self._stopwatch and isinstance(action, notes.Note):
                    self._stopwatch.on_note(action, now)
                self._io.perform(action)

    def _start_stopwatch(self, now: float) -> None:
        last, sleeper = self._stopwatch, self.lifecycle.sleeper
        if sleeper.is_down or sleeper.is_waking:
            # The operator decides how long a sleep lasts, so it is not timed as a pause.
            self._stopwatch = None
            return
        if not self.lifecycle.has_served or (last and not last.epoch):
            return
        if last:
            self._io.perform(last.stop(now))
        probe = self.engine.probe
        streams = [sequence for sequence in self.engine.batcher.running if sequence.output and sequence is not probe]
        stalled_at = now if last or not self.engine.in_flight else self._oldest_since
        self._stopwatch = Stopwatch(stalled_at, [*streams, *(last.paused if last else ())])
