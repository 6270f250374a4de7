"""Requests in, steps out, results in, tokens out. No I/O and no clock."""

import math
from array import array
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import NamedTuple

from phalanx.errors import (
    InvalidRequestError,
    NotFiniteError,
    OverloadedError,
    PhalanxError,
    QuarantinedError,
    UnavailableError,
)
from phalanx.formats.rope_config import RopeSwitch
from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.cache_groups import blocks_for, most_sequences
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.batch import Batch
from phalanx.scheduler.engine.budget import StepBudget
from phalanx.scheduler.engine.cache.blocks import BlockPool
from phalanx.scheduler.engine.cache.mirror import MirroredPool
from phalanx.scheduler.engine.cache.pages import Pages
from phalanx.scheduler.engine.cache.shaped_pool import ShapedPool
from phalanx.scheduler.engine.cache.spoiled import find_spoiled
from phalanx.scheduler.engine.cache.state_mirror import MirroredStatePool
from phalanx.scheduler.engine.cache.state_pool import StatePool
from phalanx.scheduler.engine.fair_batcher import FairBatcher
from phalanx.scheduler.engine.image_cache import ImageCache
from phalanx.scheduler.engine.pooling.steps import describe_pooling, encode_whole_prompts, is_finite, read_pooled
from phalanx.scheduler.engine.probe import new_probe, probe_steps
from phalanx.scheduler.engine.quarantine import TOKENS_TO_CLEAR, Quarantine, Verdict
from phalanx.scheduler.engine.runs.runs import Runs, describe_run
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.engine.shares import has_room
from phalanx.scheduler.engine.speculator import Speculator
from phalanx.scheduler.engine.step_encoder import StepEncoder
from phalanx.scheduler.engine.store.store import KvStore
from phalanx.scheduler.engine.weights.adapter_cache import AdapterCache
from phalanx.scheduler.request import Request

_STEPS_IN_FLIGHT = 2
_GUILTY = "This request crashed the shards repeatedly, even when run alone, and will not be run again"
_NOT_FINITE = (
    "The model's logits for this request are NaN or infinite, also when computed a second time, so no token can be "
    "sampled. Its weights may be damaged, or it may overflow in float16; check the checkpoint, or change --dtype."
)
_NOT_FINITE_VECTOR = (
    "The model's output for this input is NaN or infinite, also when computed a second time. Its weights may be "
    "damaged, or it may overflow in float16; check the checkpoint, or change --dtype."
)


class Token(NamedTuple):
    token_id: int
    logprobs: pb.Logprobs | None
    finish_reason: str


class Pooled(NamedTuple):
    """The one output of a request that pools."""

    values: bytes
    """In float32, after the model's Dense modules or its classifier."""


Yield = Token | list[int] | Pooled | PhalanxError
"""What a sequence gives its caller. A list has tokens of a run, with neither log-probabilities nor a finish reason."""


class Started(NamedTuple):
    """A request has been given its first step."""

    looked_up_tokens: int
    cached_tokens: int
    """What the prefix cache was asked for, and what it had."""
    prompt_scores: list[pb.Logprobs]
    """Filled in by the time of the first token, if the request wants them."""


@dataclass
class Step:
    number: int
    batch: Batch
    weights: int = 0
    """The number of the set that it computes with."""
    filled_for: list[Sequence] = field(default_factory=list)
    """For each adapter that it has a part of, a sequence that waits for that adapter."""
    results: dict[int, pb.StepResponse] = field(default_factory=dict)
    """The answers so far, by rank."""
    awaits_masks: bool = False
    void: set[Sequence] = field(default_factory=set)
    """Sequences whose masks came too late. Their tokens from this step are dropped."""
    stale: set[Sequence] = field(default_factory=set)
    """Sequences that have started over since it was sent. Nothing that it computes for them counts."""
    masked: dict[Sequence, int] = field(default_factory=dict)
    """For each sequence with a grammar, how many of its samples had a mask."""
    is_canary: bool = False
    captures_graph: bool = False
    has_damage: bool = False
    """Whether a rank has found a damaged page among those that the step restored."""
    hold_s: float = 0
    """For a run: nothing is sent behind it until it has run for this long. The caller then calls `end_hold`."""

    @property
    def steps_run(self) -> int:
        """Once it has been answered. The ranks may have ended a run early."""
        return len(self.results[0].token_ids) // len(self.batch) if self.batch.steps > 1 else 1

    def end_hold(self) -> None:
        self.hold_s = 0


def _detached(logprobs: pb.Logprobs) -> pb.Logprobs:
    """A part of a message keeps all of it in memory."""
    copy = pb.Logprobs()
    copy.CopyFrom(logprobs)
    return copy


class Engine:
    def __init__(self, config: Config) -> None:
        self.batcher = FairBatcher(config.batch.enable_prefix_caching, config.batch.scheduling_policy == "priority")
        self.speculator = Speculator(self.batcher, config.batch.speculation_settings)
        self.runs = Runs(self.batcher, config.batch.num_scheduler_steps)
        self.in_flight: deque[Step] = deque()
        self.outputs: list[tuple[Sequence, Yield]] = []
        """The caller takes these. A sequence's last output is an error, a vector, or a token with a finish reason."""
        self.refusal = "The server is still starting."
        """The reason that requests are refused, or empty while they are accepted."""
        self.generated_tokens = 0
        self.fruitful_steps = 0
        """How many steps of this epoch have delivered a token or a vector."""
        self.rope_switch: RopeSwitch | None = None
        """The model's change of RoPE for long sequences. It must be set before any request is accepted."""
        self.max_model_len = self.vocab_size = BLOCK_SIZE
        """The model's limits, which a probe must keep within."""
        self.pools = self.is_encoder = False
        """What kind of model it is. Both must be set before an epoch is opened."""
        self.probe: Sequence | None = None
        """A harmless request that runs before any other, while the shards themselves are in doubt."""
        self.pages, self.state_pages = Pages(), Pages()
        self.store: KvStore | None = None
        if keys := config.store_keys:
            self.store = KvStore(keys, config.recovery.kv_store_timeout_s, self.batcher, self.pages, self.state_pages)
            self.batcher.awaits_store = self.store.fetcher.holds_back
        self.kept_tokens = self.lost_tokens = 0
        """How many of the tokens that running sequences had computed survived the last fault, and how many did not."""
        self.is_pausing = False
        """If true, the engine computes nothing more in this epoch, and only brings the mirror up to date."""
        self.wants_canary = self.lacks_graphs = False
        self._config = config
        self._ranks = config.device.tensor_parallel_size
        self._too_long_since: dict[Sequence, float] = {}
        self._quarantine = Quarantine()
        self._epoch: pb.Epoch | None = None
        self._encoder, self.images = StepEncoder(), ImageCache()
        self._max_step_tokens = 0
        self._has_windows = False
        self._steps = self._steps_before = 0
        self._has_probed = self._was_probing = self._has_saved_states = False
        self._arrivals = 0

    @property
    def sequences(self) -> list[Sequence]:
        """The open sequences, without the probe."""
        listed = (*self.batcher.running, *self.batcher.waiting, *self.batcher.too_long)
        return [sequence for sequence in listed if sequence is not self.probe]

    @property
    def queued(self) -> int:
        batcher = self.batcher
        return batcher.waiting_count + len(batcher.too_long) + len(batcher.unloaded) + batcher.adapters.parked_count

    @property
    def adapters(self) -> AdapterCache:
        return self.batcher.adapters

    @property
    def has_paused(self) -> bool:
        """Whether a fence would now lose nothing that the mirror can keep."""
        if not self.is_pausing or self.in_flight:
            return False
        blocks, states = self.batcher.mirror, self.batcher.state_mirror
        return not (blocks and blocks.is_behind) and not (states and (states.is_behind or not self._has_saved_states))

    @property
    def _longest_sequence(self) -> int:
        return self.batcher.groups.longest_in(self.batcher.pool.size)

    def adapter_names(self) -> tuple[list[str], list[str]]:
        """Those of the running sequences, and those of the waiting ones."""

        def names(sequences: list[Sequence]) -> list[str]:
            return sorted({each.request.adapter.name for each in sequences if each.request.adapter})

        return (names(self.batcher.running), names(self.batcher.waiting)) if self.adapters.size else ([], [])

    def set_weights(self, numbers: Mapping[str, int], current: str) -> None:
        """At any time. Takes the ranks' number for each set that they have loaded. Sequences of other sets wait."""
        self.batcher.set_weights(numbers, current)

    def weights_in_use(self) -> set[str]:
        """The ids of the sets that an open sequence or the work in flight needs."""
        weights = self.batcher.weights
        of_images = {weights_id or weights.current for weights_id in self.images.weights_in_use} if self._epoch else ()
        return weights.in_use(step.weights for step in self.in_flight).union(of_images)

    def submit(self, request: Request, now: float) -> Sequence:
        if self.refusal:
            raise UnavailableError(self.refusal)
        if request.adapter and not self.adapters.size:
            raise InvalidRequestError("This server has no room for adapters; start it with --enable-lora.", "model")
        if self._quarantine.is_banned(request, now):
            raise QuarantinedError(f"{_GUILTY}.")
        if (waiting := self.queued) >= self._config.batch.max_queued_requests and not self._is_owed_a_place(request):
            raise OverloadedError(f"{waiting:,} requests are waiting; try later, or raise --max-queued-requests.")
        self._arrivals += 1
        sequence = Sequence(request, self._arrivals, now, self.rope_switch)
        self.batcher.add(sequence)
        self._quarantine.arrive(sequence)
        return sequence

    def _is_owed_a_place(self, request: Request) -> bool:
        """Whether the request's tenant has less than its share of a queue that is full."""
        queued = {name: count for name, tenant in self.batcher.tenants.items() if (count := tenant.queued)}
        return has_room(self._config.batch.max_queued_requests, queued, request.shared.tenant)

    def cancel(self, sequence: Sequence) -> None:
        """Frees a sequence's place and blocks at once, unless it has already ended."""
        if not sequence.finished:
            sequence.finish()
            self.batcher.remove(sequence)
            self._quarantine.leave(sequence)

    def fail(self, sequence: Sequence, error: PhalanxError) -> None:
        self.cancel(sequence)
        self.outputs.append((sequence, error))

    def clear_cache(
        self,
        num_blocks: int,
        mirror_pages: int = 0,
        block_bytes: int = 0,
        num_states: int = 0,
        state_pages: int = 0,
        state_bytes: int = 0,
    ) -> None:
        """Between epochs. Every sequence will be prefilled again."""
        self.kept_tokens, self.lost_tokens = 0, self.kept_tokens + self.lost_tokens
        mirrored = ShapedPool if self.batcher.groups.has_shapes else MirroredPool
        pool = mirrored(num_blocks, self.pages, block_bytes) if mirror_pages else BlockPool(num_blocks)
        states = MirroredStatePool(num_states, self.state_pages, state_bytes) if mirror_pages else StatePool(num_states)
        self.batcher.reset(pool, states if num_states else None)
        # The cache may be dropped because a rank computed wrongly.
        for sequence in self.sequences:
            sequence.forget_scores()
            sequence.forget_sums()
        self.adapters.distrust()
        self.pages.reset(mirror_pages)
        self.state_pages.reset(state_pages)

    def distrust_cache(self) -> None:
        """At any time. Every sequence is prefilled again, and its steps in flight do not count."""
        for sequence in [sequence for sequence in self.sequences if sequence.cache or sequence.pending]:
            self.batcher.start_over(sequence)
            for step in self.in_flight:
                step.stale.add(sequence)
        for sequence in self.sequences:
            sequence.forget_sums()
        self.batcher.evict_all()

    def fail_too_long(self, now: float) -> None:
        """Ends the requests that have waited too long for the group to grow."""
        since = self._too_long_since = {each: self._too_long_since.get(each, now) for each in self.batcher.too_long}
        limit_s, tokens = self._config.recovery.recovery_timeout_s, self._longest_sequence
        for sequence in [sequence for sequence, at in since.items() if now - at >= limit_s]:
            reason = f"The group is short of shards, so its KV cache holds only {tokens:,} tokens"
            self.fail(sequence, UnavailableError(f"{reason}; this request needs more, and has waited {limit_s:g} s."))

    def keep_cache(self, num_blocks: int, block_bytes: int, num_states: int = 0, state_bytes: int = 0) -> None:
        """Between epochs, for a group that may have another size."""
        assert self.batcher.mirror
        self.batcher.mirror.block_bytes = block_bytes
        if self.batcher.state_mirror:
            self.batcher.state_mirror.state_bytes = state_bytes
        preempted = min(self.batcher.resize(num_blocks, num_states), self.kept_tokens)
        self.kept_tokens, self.lost_tokens = self.kept_tokens - preempted, self.lost_tokens + preempted

    def open_epoch(
        self,
        epoch: pb.Epoch,
        max_step_tokens: int,
        max_seqs: int,
        lacks_graphs: bool = False,
        ranks: int = 0,
        pieces_each: int = 1,
    ) -> None:
        """The cache is what the last fence left, unless it has been cleared since."""
        self._epoch, self._ranks = epoch, ranks or self._ranks
        self.lacks_graphs = lacks_graphs
        self.runs.timing.forget()
        self.batcher.places.max_seqs = most_sequences(max_seqs, self.batcher.states.size if self.batcher.states else 0)
        self._max_step_tokens = max_step_tokens
        self.batcher.groups = groups = replace(
            self.batcher.groups, step_tokens=max_step_tokens, is_encoder=self.is_encoder
        )
        self._has_windows = any(group.window for group in groups.groups)
        self._steps, self._encoder, self.images = 0, StepEncoder(len(groups)), ImageCache(self._ranks, pieces_each)

    def fence(self) -> list[Step]:
        """Ends the epoch. Returns the steps that were in flight, none of whose tokens will ever count."""
        self._was_probing = self.probe is not None
        if self._epoch is None:
            return []
        abandoned, epoch = list(self.in_flight), self._epoch.number
        if self.probe:
            self.cancel(self.probe)
        if self.fruitful_steps >= TOKENS_TO_CLEAR:
            self._quarantine.on_group_worked()
        self.probe, self._has_probed, self._steps_before = None, False, self._steps
        self._epoch, self._encoder, self.fruitful_steps = None, StepEncoder(), 0
        self.in_flight.clear()
        self.is_pausing = self._has_saved_states = self.wants_canary = False
        self.batcher.requeue_too_long()
        starts = {chunk.sequence: chunk.start for step in reversed(abandoned) for chunk in step.batch}
        computed = sum(min(each.scheduled, starts.get(each, each.scheduled)) for each in self.batcher.running)
        if self.batcher.mirror:
            self.kept_tokens = self.batcher.rewind(epoch)
        else:
            self.kept_tokens, states = 0, self.batcher.states
            self.batcher.reset(BlockPool(self.batcher.pool.size), states and StatePool(states.size))
        self.lost_tokens = max(computed - self.kept_tokens, 0)
        if self.store:
            self.store.fence()
        return abandoned

    def blame(self, abandoned: list[Step], cause: str, now: float) -> Verdict:
        """Holds a failure against the sequences that were in flight, and fails one that is guilty."""
        if self._was_probing:
            self._quarantine.on_probe_failed()
            return Verdict()
        self.speculator.drafts.blame([step.batch for step in abandoned])
        in_flight = dict.fromkeys(chunk.sequence for step in abandoned for chunk in step.batch)
        in_flight |= dict.fromkeys(sequence for step in abandoned for sequence in step.filled_for)
        in_flight |= dict.fromkeys(self.images.suspects if abandoned else ())
        # A hang takes longer to find than many clients wait, and their retries may be queued by then.
        retries = {each.request.fingerprint: each for each in self.sequences if each not in in_flight}
        suspects = [retries.get(each.request.fingerprint, each) if each.finished else each for each in in_flight]
        verdict = self._quarantine.strike(dict.fromkeys(suspects), len(in_flight) == 1, now)
        if verdict.guilty and not verdict.guilty.finished:
            self.fail(verdict.guilty, QuarantinedError(f"{_GUILTY}: {cause}"))
        return verdict

    def next_step(self) -> pb.StepRequest | None:
        """A step to send to every rank, if one is due."""
        if self._epoch is None or len(self.in_flight) >= _STEPS_IN_FLIGHT:
            return None
        last = self.in_flight[-1] if self.in_flight else None
        if last and (last.hold_s or last.awaits_masks or last.batch.holds_next_step):
            return None
        if self.wants_canary:
            # The encoder does not see a canary, so the next step can still refer to the last step before it.
            self.wants_canary = False
            self._stamp(step := pb.StepRequest(runs_canary=True))
            self.in_flight.append(Step(step.step, Batch(), step.weights, is_canary=True))
            return step
        if self.is_pausing:
            if not (self.in_flight or self._has_saved_states):
                self.batcher.save_states()
                self._has_saved_states = True
            return None if self.in_flight or self.has_paused else self._send(pb.StepRequest(), Batch())
        if not (self._has_probed or self.probe) and self._quarantine.wants_probe:
            if self.in_flight:
                return None
            self.probe = self._start_probe(self._epoch)
        if self.adapters.size:
            self.batcher.assign_slots()
        turns = self.batcher.weights.in_turn()
        # While a crash is unexplained, a step computes only what its sequences would have to.
        may_speed_up = len(turns) < 2 and not (self.pools or self._quarantine.has_strikes)
        if alone := self.probe or self._quarantine.next_suspect(self.batcher.can_isolate):
            if self.in_flight or not alone.can_run:
                return None
            weights_id, batch = alone.request.weights_id, self.batcher.schedule_alone(alone, self._new_budget())
        elif len(turns) > 1:
            weights_id, batch = self._take_turn(turns)
        else:
            guesses = self.speculator.guesses(self.runs.saving) if may_speed_up else {}
            if guesses and self.in_flight:
                return None
            weights_id, batch = turns[0] if turns else "", self.batcher.schedule(budget := self._new_budget())
            if guesses:
                self.speculator.extend(batch, guesses, budget)
        step = pb.StepRequest()
        filled_for = self.batcher.fill_slots(step, alone) if self.adapters.size else []
        if not batch:
            return self._step_without_tokens(step, weights_id, filled_for, takes_turns=len(turns) > 1)
        if may_speed_up and not alone:
            self.speculator.ask_drafter(step, batch)
            is_steady = not (self.images.has_work or filled_for) and (not last or last.batch.only_decodes)
            if is_steady and self.speculator.yields_to_runs(self.runs.saving):
                self.runs.extend(batch, self._encoder, self.max_model_len)
        self._encode(step, batch, weights_id)
        return self._send(step, batch, weights_id, filled_for)

    def _new_budget(self, weights_id: str | None = None) -> StepBudget:
        return StepBudget(self._max_step_tokens, self._encoder, self.images, weights_id)

    def _take_turn(self, turns: list[str]) -> tuple[str, Batch]:
        """The first of these sets of weights that has work, with its batch."""
        for weights_id in turns:
            batch = self.batcher.schedule(self._new_budget(weights_id))
            if batch or self.images.has_queued(weights_id):
                self.batcher.weights.end_turn(weights_id)
                return weights_id, batch
        return turns[0], Batch()

    def _encode(self, step: pb.StepRequest, batch: Batch, weights_id: str) -> None:
        if batch.steps > 1:
            describe_run(step, batch)
        if self.is_encoder:
            encode_whole_prompts(step, batch)
        else:
            self._encoder.encode(step, batch)
        describe_pooling(step, batch)
        self.adapters.name_slots(step, batch)
        self.images.plan(step, batch, weights_id)

    def _step_without_tokens(
        self, step: pb.StepRequest, weights_id: str, filled_for: list[Sequence], takes_turns: bool
    ) -> pb.StepRequest | None:
        """For adapters, pictures or the KV store, if any of them needs one, and else for a CUDA graph."""
        is_idle = not self.in_flight
        # A picture of one set must begin also while the other set keeps the ranks busy.
        has_images = (self.images.has_work and is_idle) or (takes_turns and self.images.has_queued(weights_id))
        if not (has_images or filled_for or (is_idle and self.store and self.store.wants_step)):
            return self._idle_step()
        if has_images:
            self.images.plan(step, Batch(), weights_id)
        # The next step then refers to nothing before this one.
        self._encoder = StepEncoder(len(self.batcher.groups))
        return self._send(step, Batch(), weights_id, filled_for)

    def _start_probe(self, epoch: pb.Epoch) -> Sequence:
        context_len = min(self.max_model_len, self._longest_sequence)
        request = new_probe(epoch.number, self._steps_before, context_len, self.vocab_size, self.pools)
        probe = Sequence(replace(request, weights_id=self.batcher.weights.current), 0, 0, self.rope_switch)
        probe.share_nothing()
        self.batcher.add(probe)
        return probe

    def _end_probe(self, probe: Sequence) -> None:
        self.cancel(probe)
        self.probe = None
        if not self.pools or self._steps >= probe_steps(self._steps_before):
            self._has_probed = True
            self._quarantine.on_group_worked()

    def _send(
        self, step: pb.StepRequest, batch: Batch, weights_id: str = "", filled_for: list[Sequence] | None = None
    ) -> pb.StepRequest:
        self._stamp(step, weights_id)
        if self.batcher.states:
            self.batcher.name_states(step, batch)
        if mirror := self.batcher.mirror:
            mirror.plan(step, batch, most_saves=blocks_for(self._max_step_tokens) * len(self.batcher.groups))
        hold_s = self.runs.timing.hold_s(batch.steps)
        self.in_flight.append(
            Step(step.step, batch, step.weights, filled_for or [], awaits_masks=step.awaits_masks, hold_s=hold_s)
        )
        return step

    def _stamp(self, step: pb.StepRequest, weights_id: str = "") -> None:
        """Gives a step its epoch, the next number, and a set of weights, by default the current one."""
        assert self._epoch
        step.epoch.CopyFrom(self._epoch)
        step.step = self._steps = self._steps + 1
        step.weights = self.batcher.weights.number_of(weights_id)

    def _idle_step(self) -> pb.StepRequest | None:
        """Has the ranks capture their CUDA graphs one at a time, so that a new request waits for one at most."""
        if not self.lacks_graphs or self.in_flight or self.batcher.running_count or self.batcher.waiting_count:
            return None
        self._stamp(step := pb.StepRequest(captures_graph=True))
        self.in_flight.append(Step(step.step, Batch(), step.weights, captures_graph=True))
        return step

    @property
    def step_awaiting_masks(self) -> Step | None:
        """The oldest step, if its masks are all that holds it up."""
        return self.in_flight[0] if self.in_flight and self.in_flight[0].awaits_masks else None

    def next_masks(self, give_up: bool = False) -> pb.StepRequest | None:
        """Masks to send to rank 0, if all are ready. Giving up on the rest lets the step go on without them."""
        if not (step := self.step_awaiting_masks):
            return None
        masks, guided = dict[int, bytes](), dict[Sequence, int]()
        for sample, sequence in enumerate(step.batch.sampled):
            if sequence.length >= sequence.masked_from and not sequence.finished and sequence not in step.stale:
                guided.setdefault(sequence, sample)
        if not (give_up or all(sequence.mask is not None for sequence in guided)):
            return None
        for sequence, first in guided.items():
            step.masked[sequence] = len(found := sequence.masks_for(step.batch.guesses.get(sequence, ())))
            masks.update((sample, mask) for sample, mask in enumerate(found, first) if mask)
        step.awaits_masks, step.void = False, {sequence for sequence in guided if sequence.mask is None}
        for sequence in step.void:
            sequence.set_mask(None, is_slow=True)
            self.batcher.take_back(sequence)
        ready = pb.Masks(samples=array("i", masks).tobytes(), bits=b"".join(masks.values()))
        return pb.StepRequest(epoch=self._epoch, step=step.number, masks=ready)

    def on_result(self, rank: int, result: pb.StepResponse) -> Step | None:
        """Returns the step that now has every rank's answer, if any. A rank answers in order, so there is only one.

        The caller must judge a canary before the next result.
        """
        if self._epoch is None or result.epoch != self._epoch:
            return None
        answered = None
        for step in self.in_flight:
            if step.number == result.step:
                step.results[rank] = result
        # Rank 0's tokens alone prove nothing: a collective that was cut short gives it garbage, not an error.
        while self.in_flight and len(self.in_flight[0].results) == self._ranks:
            step, mirror = self.in_flight.popleft(), self.batcher.mirror
            answered = step
            if spoiled := find_spoiled(self.batcher, step.number, step.results.values()):
                step.has_damage = True
                for each in (step, *self.in_flight):
                    each.stale.update(spoiled.sequences)
            # A fault takes a sequence back to what the mirror has, so its window must wait for the mirror.
            safe_batches = mirror.confirm(step.number, step.results.values()) if mirror else [step.batch]
            if self.batcher.state_mirror:
                self.batcher.state_mirror.confirm(step.number, step.results.values())
            self._commit(step)
            if spoiled:
                spoiled.discard()
            for batch in safe_batches if self._has_windows else ():
                self.batcher.slide_windows(batch)
            if step.is_canary:
                break
        return answered

    def _commit(self, step: Step) -> None:
        result = step.results[0]
        self.images.confirm(step.results.values())
        # The answer about an older set says nothing of the current one's graphs.
        if step.captures_graph and step.weights == self.batcher.weights.number_of(""):
            self.lacks_graphs = result.lacks_graphs
        all_logprobs, scores = iter(result.logprobs), iter(result.scores)
        not_finite: dict[Sequence, None] = {}
        for chunk in step.batch.chunks:
            for position, score in zip(chunk.scored, scores, strict=False):
                # After a preemption, two steps in flight can score the same position.
                if position != len(chunk.sequence.scores) or chunk.sequence in step.stale:
                    continue
                if math.isnan(score.logprob):
                    not_finite[chunk.sequence] = None
                else:
                    chunk.sequence.add_score(_detached(score))
        has_strikes, void = self._quarantine.has_strikes, step.void.union(step.stale, not_finite)
        sampled, token_ids, outputs, in_lists = (
            step.batch.sampled,
            result.token_ids[:],
            list[tuple[Sequence, Yield]](),
            0,
        )
        if step.batch.steps > 1:
            lists, sampled, token_ids = self.runs.commit(step.batch, token_ids, void)
            self.outputs += lists
            in_lists = len(lists) * step.steps_run
            if step.steps_run < step.batch.steps and self.in_flight:
                # The next step reads slots that were never written, unless the sequence has started over in it.
                self.in_flight[0].stale.update(set(step.batch.followers) - step.stale)
        counting = (
            self.speculator.verify(step.batch, token_ids, step.masked)
            if step.batch.guesses
            else repeat(True, len(sampled))
        )
        for sequence, token_id, counts in zip(sampled, token_ids, counting, strict=True):
            logprobs = _detached(next(all_logprobs)) if sequence.wants_logprobs else None
            if token_id < 0 and counts and sequence not in void:
                not_finite[sequence] = None
                void.add(sequence)
            if sequence.finished or not counts or (void and sequence in void):
                continue
            if has_strikes:
                self._quarantine.on_token(sequence)
            finish_reason = self._end_or_lengthen(sequence) if sequence.commit(token_id) else ""
            # Token's own constructor would take as long as the rest of this loop.
            outputs.append((sequence, tuple.__new__(Token, (token_id, logprobs, finish_reason))))
        vectors = self._commit_pooled(step, not_finite) if step.batch.pooled else []
        if self.probe:
            # Nobody reads its tokens, and even NaN shows that the ranks can run a step.
            if self.probe.finished or not_finite:
                self._end_probe(self.probe)
            return
        self.speculator.on_commit(step.batch, result)
        self.generated_tokens += (tokens := in_lists + len(outputs))
        self.fruitful_steps += min(tokens + len(vectors), step.steps_run)
        self.outputs += outputs + vectors
        for sequence in not_finite:
            self._on_not_finite(sequence)
        self.runs.publish(step.batch)

    def _commit_pooled(self, step: Step, not_finite: dict[Sequence, None]) -> list[tuple[Sequence, Yield]]:
        """Returns the finished vectors. A sequence whose vector is not finite is added to `not_finite`."""
        vectors: list[tuple[Sequence, Yield]] = []
        for (sequence, _, stop, _, _), values in read_pooled(step.batch, step.results):
            if sequence.finished or sequence in step.stale:
                continue
            if stop < sequence.length:
                sequence.commit_sums(values, stop)
            elif is_finite(values):
                self._quarantine.clear(sequence)
                self.cancel(sequence)
                vectors.append((sequence, Pooled(values)))
            else:
                not_finite[sequence] = None
        return vectors

    def _on_not_finite(self, sequence: Sequence) -> None:
        """A sequence's first NaN may have come from a shared block, so the sequence is computed again on its own.

        Attention gives later tokens of a chunk a weight of zero, and zero times NaN is NaN. So a bad token or guess
        spoils the blocks before it too, and those are shared as soon as their step is scheduled.
        """
        if sequence.finished:
            pass
        elif sequence.shares_nothing:
            self.fail(sequence, NotFiniteError(_NOT_FINITE_VECTOR if sequence.request.task else _NOT_FINITE))
        else:
            sequence.share_nothing()
            self.batcher.start_over(sequence)
            sequence.forget_sums()
            for step in self.in_flight:
                step.stale.add(sequence)
        self.batcher.evict_prefix(sequence)
        if self.store and sequence is not self.probe:
            self.store.writer.drop(sequence)

    def _end_or_lengthen(self, sequence: Sequence) -> str:
        """Returns the finish reason, if it has one."""
        stops = sequence.output[-1] in sequence.end_token_ids
        if not stops and sequence.has_outgrown_rope:
            self.batcher.lengthen_rope(sequence)
            return ""
        self._quarantine.clear(sequence)
        self.cancel(sequence)
        return "stop" if stops else "length"
