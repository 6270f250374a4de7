"""Runs steps on one rank's slice of a model."""

import functools
import itertools
import time
from array import array
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from phalanx.errors import ConfigError, first_line
from phalanx.kernels.checks.subject import Specimens
from phalanx.kernels.ops import Ops
from phalanx.protos import MAX_RUN_STEPS
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.cache.state_store import StateStore
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.collectives.group import Group
from phalanx.shard.device.devices import ShortageError
from phalanx.shard.device.staging import Staging
from phalanx.shard.held.manifest import Manifest
from phalanx.shard.models.adapters.slots import AdapterSlots
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.models.context import StepContext
from phalanx.shard.models.decoder import Decoder
from phalanx.shard.models.encoders.encoder import Encoder
from phalanx.shard.models.pooling.pooler import Pooler
from phalanx.shard.reporter import Findings
from phalanx.shard.runner import plain_runs, pooled_steps
from phalanx.shard.runner.canary import Canary, CanaryResult, is_repeatable, launch_encoder_canary
from phalanx.shard.runner.drafting.draft_model import DraftModel
from phalanx.shard.runner.drafting.passes import draft_sizes
from phalanx.shard.runner.drafting.proposer import Proposer
from phalanx.shard.runner.graph_sizes import Size, graph_sizes
from phalanx.shard.runner.graphs import Graphs
from phalanx.shard.runner.images import ImageRows
from phalanx.shard.runner.inputs import SPARE_BLOCKS, InputBuffer, Inputs, indices, ints, most_samples, step_adapters
from phalanx.shard.runner.launched import Launched
from phalanx.shard.runner.loaded_weights import LoadedWeights
from phalanx.shard.runner.replays import Eager, Forward, Recordings, wait_for_device
from phalanx.shard.runner.sampling.logprobs import Logprobs
from phalanx.shard.runner.sampling.sampler import Logits, Sampler
from phalanx.shard.runner.state_inputs import StateInputs
from phalanx.shard.runner.warmup import join_steps
from phalanx.shard.weights.checkpoint import Checkpoint

MAX_LAUNCHED = 2
"""The steps that may have been launched and not yet read."""

NO_HEAD_REMEDY = 'In --speculative-config, use the method "ngram" or a draft model.'

_SCORED_AT_ONCE = 64
_NO_MASKS = pb.Masks()


def _use_own_stream(device: torch.device) -> None:
    """The default stream cannot be captured. With one stream for everything, nothing needs ordering.

    What this thread has queued on the default stream, such as the packing of weights, still comes first.
    """
    if device.type == "cuda":
        (stream := torch.cuda.Stream(device)).wait_stream(torch.cuda.current_stream(device))
        torch.cuda.set_stream(stream)


class Runner:
    """The weights and the cache outlive an epoch. Whatever a collective touches lasts from `join` to `leave`."""

    def __init__(
        self,
        wanted: pb.Slice,
        model: Architecture,
        checkpoint: Checkpoint | Manifest | LoadedWeights,
        ops: Ops,
        specimens: Specimens | None = None,
        number: int = 0,
    ) -> None:
        """`number` is what steps call this first set of weights."""
        _use_own_stream(ops.device)
        self.slice = wanted
        self.ops, self._is_on_cpu = ops, ops.device.type == "cpu"
        first = (
            checkpoint
            if isinstance(checkpoint, LoadedWeights)
            else LoadedWeights(wanted, model, checkpoint, ops, specimens)
        )
        self.weights = {number: first}
        """The sets that steps may name. They differ only in their values, and share everything else here."""
        self._number, self._in_use = number, first
        """The set of the last step."""
        self.images = ImageRows(first.tower, wanted) if first.tower else None
        self.adapters: AdapterSlots | None = None
        """What the slots hold outlives an epoch, since no collective writes to them."""
        if wanted.lora.slots:
            self.adapters = AdapterSlots(self.decoder.targets, ops, wanted.lora.slots, wanted.lora.max_rank)
        has_graphs = ops.graph_safe and self.decoder.is_replayable and not wanted.enforce_eager
        self.graph_sizes = graph_sizes(wanted, ops.graph_safe_prefill) if has_graphs else []
        self.cache: CacheStore | None = None
        self.states: StateStore | None = None
        """Their memory outlives an epoch too, but the next epoch restores from the mirror any that it needs."""
        self.state_bytes = sum(spec.held_bytes for spec in self.decoder.state_specs.values())
        """The size of one state on this rank, or 0 if the model has no recurrent layers."""
        self._num_blocks = self._num_states = 0
        self._inputs: InputBuffer | None = None
        self._stagings = itertools.cycle([Staging(ops.device) for _ in range(MAX_LAUNCHED)])
        self._sampler = Sampler(ops, most_samples(wanted))
        self._logits: Logits | None = None
        self._has_ended = False
        """Whether the last step was a run in which every sequence ended."""
        self._group = Group()
        self._replays: Eager | None = None
        self._previous = self._no_tokens = torch.zeros(0, dtype=torch.int32, device=ops.device)
        self.proposer: Proposer | None = None
        self._start_proposer()
        if wanted.drafter.is_head and not (self.proposer or wanted.drafter.is_optional):
            raise ConfigError(f"{self.decoder.head_problem} {NO_HEAD_REMEDY}")

    @property
    def newest(self) -> LoadedWeights:
        return self.weights[max(self.weights)]

    @property
    def decoder(self) -> Decoder:
        return self.newest.decoder

    @property
    def draft_model(self) -> DraftModel | None:
        return self.newest.draft_model

    @property
    def is_encoder(self) -> bool:
        return isinstance(self.decoder, Encoder)

    @property
    def lacks_graphs(self) -> bool:
        return self.lacks_graphs_for(max(self.weights))

    @property
    def weight_bytes(self) -> int:
        """Of one set."""
        return self.newest.weight_bytes

    @property
    def adapter_bytes(self) -> int:
        return self.adapters.nbytes if self.adapters else 0

    @property
    def adaptable(self) -> list[pb.Adaptable]:
        return self.adapters.adaptable if self.adapters else []

    @property
    def adapter_digests(self) -> list[str]:
        """For each slot. Empty for one that holds no whole adapter."""
        return list(self.adapters.digests) if self.adapters else []

    @property
    def lane_bytes(self) -> int:
        return self.proposer.lane_bytes if self.proposer else 0

    @property
    def optional_head_bytes(self) -> int:
        head = self.decoder.head
        return head.weights.packed_bytes if head and self.slice.drafter.is_optional else 0

    @property
    def draft_sizes(self) -> list[Size]:
        """Those of the drafter's graphs."""
        has_graphs = self.ops.graph_safe and not self.slice.enforce_eager
        return draft_sizes(self.proposer.limits, self.ops.graph_safe_prefill) if self.proposer and has_graphs else []

    def lacks_graphs_for(self, number: int) -> bool:
        return any(replays.next_missing(number) for replays, _ in self._replayers())

    def add_weights(self, number: int, weights: LoadedWeights) -> None:
        """At any time between steps. It runs no collective, so each rank may call it at a different step."""
        if weights.ops is not self.ops:
            raise ValueError("A runner's weights must all be of its own back end, which makes its recordings.")
        if self.proposer and not weights.drafter:
            raise ConfigError(f"The server drafts with the model's prediction head. {weights.decoder.head_problem}")
        if [each.shape for each in weights.decoder.targets] != [each.shape for each in self.decoder.targets]:
            raise ConfigError("The matrices that can take an adapter are not laid out as those being served.")
        self.weights[number] = weights

    def drop_weights(self, number: int) -> None:
        """Like `add_weights`. No step in flight may name the set, and another set must be left."""
        del self.weights[number]
        if number == self._number:
            self._use(max(self.weights))
        # A recording refers to the weights that it reads. A graph does not.
        self.ops.forget_replays()

    def join(
        self,
        group: Group,
        num_blocks: int,
        known: pb.GraphChecks | None = None,
        findings: Findings | None = None,
        num_states: int = 0,
    ) -> None:
        """Takes a group that has met, and proves it with trial steps, which also compile the kernels."""
        self.allocate(num_blocks, num_states)
        self._group = group
        if self.is_encoder:
            for number in sorted(self.weights):
                self.run_trial(join_steps(self.slice, 0)[0], number)
            return
        choose = functools.partial(self._choose_replays, known or pb.GraphChecks(), findings or Findings())
        width, sizes = self.decoder.model.hidden_size, self.graph_sizes
        is_replayable, has_adapters = self.decoder.is_replayable, bool(self.decoder.targets)
        replays = choose(self._hidden, sizes, width, has_adapters) if is_replayable else Eager(self._hidden)
        compiles = self.ops.device.type == "cuda" or bool(self.graph_sizes)
        # With nothing to compile, a few layers prove as much as all, and the pause does not grow with the model.
        self._replays = replays if compiles else Eager(functools.partial(self._hidden, is_abridged=True))
        for number, with_adapters in itertools.product(sorted(self.weights), sorted({False, has_adapters})):
            for step in join_steps(self.slice, num_blocks, compiles):
                self.run_trial(step, number, with_adapters)
        self._replays = replays
        may_differ = self.slice.drafter.is_optional and not isinstance(self.decoder.model.head, str)
        if may_differ and compiles and group.size > 1 and not self._all_have_drafter():
            self.proposer = None
        if proposer := self.proposer:
            proposer.join(
                group, drafts := choose(proposer.passes.forward, self.draft_sizes, proposer.model.hidden_size)
            )
            if isinstance(replays, Graphs) and isinstance(drafts, Graphs):
                replays.partner, drafts.partner = drafts, replays
            for tokens in (2, 1) if compiles else ():
                self.run_draft_trial(tokens)

    def run_draft_trial(self, tokens: int) -> None:
        """Runs a pass of the drafter, if there is one. Only before an epoch's first step."""
        if self.proposer:
            (staging := next(self._stagings)).reset()
            self.proposer.run_trial(tokens, staging)

    def run_trial(self, step: pb.StepRequest, number: int | None = None, with_adapters: bool = True) -> None:
        """Runs a step from warmup.py. Its tables name a single block, which is repeated here for every cache group."""
        step.weights = max(self.weights) if number is None else number
        if with_adapters and self.decoder.targets:
            # Whatever slot 0 holds, the result is not used.
            step.adapter_slots = bytes(len(step.query_lens))
        step.block_tables *= self.decoder.cache_plan.groups
        # A trial starts from zeros and stores nothing, so it needs no state of its own.
        step.state_sources = np.full_like(ints(step.query_lens), -1).tobytes()
        if self.slice.pooling_json:
            pooled_steps.make_pooled(step)
        self.launch(step, is_trial=True).wait()

    def allocate(self, num_blocks: int, num_states: int = 0) -> None:
        """Replaces the KV cache and the states, each unless it has this size. An encoder has neither."""
        if self.is_encoder or (self._inputs and (num_blocks, num_states) == (self._num_blocks, self._num_states)):
            return
        # Both are freed before either is allocated, because they share one budget.
        self.cache = self.cache if num_blocks == self._num_blocks else None
        self.states = self.states if num_states == self._num_states else None
        self._inputs, self._num_blocks, self._num_states = None, num_blocks, num_states
        device, named_states = self.ops.device, None
        model, plan, rope = self.decoder.model, self.decoder.cache_plan, self.decoder.rope
        input_size = model.embedding_rows + model.added_rows if model.added_rows else 0
        try:
            self.cache = self.cache or CacheStore(plan, self.ops, num_blocks + SPARE_BLOCKS)
            if specs := self.decoder.state_specs:
                self.states = self.states or StateStore(specs, device, num_states)
                named_states = StateInputs(self.slice, num_states, device)
            self._inputs = InputBuffer(self.slice, num_blocks, device, rope, input_size, plan.groups, named_states)
        except (OSError, MemoryError, RuntimeError) as error:
            size = num_blocks * plan.block_bytes + num_states * self.state_bytes
            raise ShortageError(
                f"Cannot allocate a KV cache of {size / 2**30:,.1f} GiB "
                f"({first_line(error)}); lower --kv-cache-memory-bytes or --gpu-memory-utilization."
            ) from error
        self._use(self._number)

    def leave(self) -> None:
        if self._replays:
            self._replays.destroy()
        if self.proposer:
            self.proposer.leave()
        if self.images:
            self.images.clear()
        self._group, self._replays, self._previous = Group(), None, self._no_tokens
        self._has_ended = False

    def launch(
        self,
        step: pb.StepRequest,
        on_progress: Callable[[], None] = lambda: None,
        between_steps: Callable[[], None] = lambda: None,
        is_trial: bool = False,
    ) -> Launched:
        """Queues a step, or a whole run of steps, on the device.

        Steps must be read in order, and no more than MAX_LAUNCHED be unread.
        If the result awaits masks, `sample` must be called before the next launch.
        """
        launched = Launched(step, self._group, next(self._stagings))
        launched.staging.reset()
        if step.weights != self._number and (step.weights in self.weights or _reads_weights(step)):
            self._use(step.weights)
        for part in step.adapter_parts:
            if not self.adapters:
                raise ValueError(f"Step {step.step} has a part of an adapter, and this rank has no slots.")
            self.adapters.fill(part)
        if step.adapter_slots and not is_trial:
            self._check_adapters(step)
        if self.images:
            if step.HasField("images"):
                self.images.encode(step.images, on_progress)
            launched.encoded_pieces = self.images.advance(bool(step.query_lens) or step.runs_canary, on_progress)
        if not step.query_lens:
            if step.captures_graph:
                self._capture_next(launched)
            if step.runs_canary and is_repeatable(self.ops):
                launched.canary = self._launch_canary(launched.staging)
            launched.lacks_graphs = self.lacks_graphs_for(self._number)
            launched.staging.seal()
            return launched
        if pooler := self._in_use.pooler:
            self._pool(launched, pooler, is_trial)
            return launched
        if step.pooling:
            raise ValueError(f"Step {step.step} pools, and this model generates.")
        if step.HasField("run"):
            _check_run(step)
        self._compute(launched)
        if step.run.steps:
            self._finish_run(launched, between_steps)
        if self._group.rank or not step.awaits_masks:
            self.sample(launched, _NO_MASKS)
        return launched

    def sample(self, launched: Launched, masks: pb.Masks) -> None:
        """Finishes a step or a run."""
        step, staging, samples = launched.step, launched.staging, launched.samples
        if step.sampled and launched.logits is not None:
            self._draw(launched, masks)
        self._previous = samples.joined() if samples.steps else self._no_tokens
        self._has_ended = self._is_over(launched)
        if step.HasField("drafting"):
            if not self.proposer:
                raise ValueError(f"Step {step.step} asks for guesses, and this rank has no drafter.")
            drafts = self.proposer.propose(launched, self._previous)
            launched.drafts, launched.hidden = None if self._group.rank else drafts, None
        staging.seal()
        launched.logits = None

    def _start_proposer(self) -> None:
        if drafter := self.newest.drafter:
            model = self.draft_model.decoder.model if self.draft_model else self.decoder.model
            self.proposer = Proposer(drafter, model, self.slice, self.ops, self._sampler)
            self.proposer.use(self._number, drafter)

    def _use(self, number: int) -> None:
        """Turns all that reads weights to that set."""
        if not (weights := self.weights.get(number)):
            raise ValueError(f"A step names the weights {number}, which this rank does not have.")
        self._number, self._in_use = number, weights
        if self._inputs:
            self._inputs.use(number, weights.decoder.rope)
        if self.images and weights.tower:
            self.images.tower = weights.tower
        if self.proposer and (drafter := weights.drafter):
            self.proposer.use(number, drafter)

    def _check_adapters(self, step: pb.StepRequest) -> None:
        """A slot that is empty or half filled would give wrong tokens, and no error."""
        whole = {slot for slot, digest in enumerate(self.adapter_digests) if digest}
        if lacking := set(array("i", step.adapter_slots)) - whole - {-1}:
            raise ValueError(f"Step {step.step} uses slot {min(lacking)}, which holds no whole adapter.")

    def _launch_canary(self, staging: Staging) -> CanaryResult:
        decoder, pooler = self._in_use.decoder, self._in_use.pooler
        if isinstance(decoder, Encoder) and pooler:
            return launch_encoder_canary(decoder, pooler, self.slice, self._group, staging)
        return Canary(decoder, self.slice, pooler).launch(self._group, staging)

    def _pool(self, launched: Launched, pooler: Pooler, is_trial: bool) -> None:
        step, staging, decoder = launched.step, launched.staging, self._in_use.decoder
        if isinstance(decoder, Encoder):
            # It reports no `compute_s`: shares are uneven, so a sound rank would look slow. A trial is not shared.
            sharing = Group() if is_trial else self._group
            launched.pooled = pooled_steps.encode(step, decoder, pooler, self.slice, sharing, staging)
        else:
            started_s = self._busy_clock_s()
            hidden = self._forward_to_pool(launched, pooler)
            launched.compute_s = self._busy_clock_s() - started_s if self._is_on_cpu else 0
            if self._group.rank == 0:
                launched.pooled = pooled_steps.pool_decoded(step, hidden, pooler, staging)
        staging.seal()

    def _forward_to_pool(self, launched: Launched, pooler: Pooler) -> Tensor:
        """What `pool_decoded` takes."""
        assert self._inputs and self._replays
        step, staging, decoder = launched.step, launched.staging, self._in_use.decoder
        finishing = pooled_steps.finishing_sequences(step)
        inputs = self._inputs.fill(step, self._no_tokens, staging, self._replays.padding(step), finishing)
        launched.slots, launched.tables = inputs.slots, self._inputs.tables
        if not pooler.takes_one_row:
            return self._replays.run_all(inputs, staging)

        def head(hidden: Tensor) -> Tensor:
            return decoder.logits(hidden, self._group) if pooler.takes_logits else hidden

        return self._replays.run(inputs, inputs.sampled_rows, head, staging)

    def _compute(self, launched: Launched) -> None:
        started_s = self._busy_clock_s()
        launched.logits = self._forward(launched)
        # A GPU runs later, and waits inside its kernels. Scoring, like sampling, falls on rank 0 alone.
        if self._is_on_cpu and not launched.step.scored_rows:
            launched.compute_s += self._busy_clock_s() - started_s

    def _finish_run(self, launched: Launched, between_steps: Callable[[], None]) -> None:
        """Follows the first step's logits."""
        assert self._inputs and launched.logits is not None
        forward = self.ops.recording_of(launched.logits)
        self._draw(launched, _NO_MASKS)
        sampler = None if self._group.rank or not self._logits else self._sampler.bound_to(self._logits.values)
        is_plain = self._group.rank or (sampler and not launched.logprobs)
        if is_plain and forward and not self._is_over(launched):
            plain_runs.finish_run(launched, self._inputs, forward, sampler)
        while launched.samples.steps < launched.step.run.steps and not self._is_over(launched):
            between_steps()
            self._compute(launched)
            self._draw(launched, _NO_MASKS)
        launched.leave_out_rest()

    def _draw(self, launched: Launched, masks: pb.Masks) -> None:
        """Rank 0 samples, and tells the others. An abort ends a run here at the latest."""
        step, staging, logits = launched.step, launched.staging, launched.logits
        assert logits is not None
        if self._group.rank:
            tokens = staging.upload(np.zeros(len(step.sampled) // 4, np.int32))
        else:
            views = self._logits if self._logits and self._logits.whole is logits else None
            views = views or Logits(logits, self.slice.vocab_size)
            logits, self._logits = views.values, views if views.is_reusable else None
            if launched.samples.steps:
                tokens = self._sampler.sample_later(logits, step, self._previous, launched.samples, staging)
            else:
                tokens = self._sampler.sample(logits, step, masks, self._previous, staging)
            bound = self._sampler.bound_to(logits)
            launched.add_tokens(tokens, bound.largest if bound else views.largest(staging))
            if max(array("i", step.logprobs), default=-1) >= 0:
                launched.logprobs.append(Logprobs(logits, tokens, ints(step.logprobs), staging))
        launched.samples.add(self._group.broadcast(tokens))
        launched.logits = None

    def _is_over(self, launched: Launched) -> bool:
        """Whether every sequence of a run has ended, in it or in the run that it was queued behind."""
        if not (ends := launched.step.run.end_token_ids):
            return False
        return (self._has_ended and max(array("i", launched.step.token_ids)) < 0) or launched.samples.have_ended(ends)

    def _all_have_drafter(self) -> bool:
        """An optional head may have failed to load on one rank, which would miss the others' trials and captures."""
        (staging := next(self._stagings)).reset()
        lacking = staging.download(self._group.all_reduce(staging.upload(np.full((1, 1), not self.proposer, "f"))))
        wait_for_device(staging, self._group)
        return not lacking.item()

    def _busy_clock_s(self) -> float:
        """Stands still while this rank waits for others. It runs while the rank lacks a core, which does slow it."""
        return time.monotonic() - self._group.waited_s

    def _choose_replays(
        self,
        known: pb.GraphChecks,
        findings: Findings,
        forward: Forward,
        sizes: list[Size],
        width: int,
        has_adapters: bool = False,
    ) -> Eager:
        if not self._group.capturable:
            return Eager(forward)
        if sizes := [size for size in sizes if size.path not in known.avoided]:
            return Graphs(forward, sizes, width, self.ops, self._group, known.proven, findings, has_adapters)
        return Recordings(forward, self.ops)

    def _replayers(self) -> list[tuple[Eager, InputBuffer]]:
        """The model's and then the drafter's, while in a group."""
        if not (self._replays and self._inputs):
            return []
        passes = self.proposer and self.proposer.passes
        return [(self._replays, self._inputs), *([(passes.replays, passes.inputs)] if passes else [])]

    def _forward(self, launched: Launched) -> Tensor:
        """On rank 0, the logits of the step's samples."""
        assert self._inputs and self._replays
        step, staging, decoder = launched.step, launched.staging, self._in_use.decoder
        # A step with rows of images is not replayed, because torch code, not an op, inserts those rows.
        images = self.images if step.images.rows else None
        if done := launched.samples.steps:
            inputs = self._inputs.advance(done, launched.samples.last, staging)
        else:
            inputs = self._inputs.fill(step, self._previous, staging, None if images else self._replays.padding(step))
        launched.slots, launched.tables, launched.input_ids = inputs.slots, self._inputs.tables, inputs.token_ids
        feeds_head = bool(self.proposer and self.proposer.is_head and step.drafting.entries)

        def head(hidden: Tensor) -> Tensor:
            if step.scored_rows:
                self._score(launched, hidden)
            if feeds_head:
                launched.hidden = hidden
            if rows is None:
                hidden = self.ops.take_rows(hidden, inputs.sampled_rows)
            return decoder.logits(hidden, self._group)

        rows = None if step.scored_rows or feeds_head else inputs.sampled_rows
        if feeds_head and not images:
            return head(self._replays.run_all(inputs, staging))
        if not images:
            return self._replays.run(inputs, rows, head, staging)
        embedded = images.insert(step.images, staging, decoder.embed(inputs.token_ids))
        return head(decoder.forward_from(embedded, self._context(inputs), rows))

    def _capture_next(self, launched: Launched) -> None:
        replayers, number, staging = self._replayers(), self._number, launched.staging
        if not (found := next((each for each in replayers if each[0].next_missing(number)), None)):
            return
        replays, buffer = found
        missing = replays.next_missing(number)
        # Twice, for the eager run and the capture. Each has its own text, so the second cannot lean on the first.
        for first_token in (1, 2):
            if missing and missing == replays.next_missing(number):
                size, variant = missing
                inputs = buffer.made_up(size, first_token, self._no_tokens, staging, variant.has_adapters)
                replays.run_all(inputs, staging)

    def _score(self, launched: Launched, hidden: Tensor) -> None:
        """Scores prompt tokens a few rows at a time, because the logits of a whole prefill would take gigabytes."""
        step, staging = launched.step, launched.staging
        rows, token_ids = indices(step.scored_rows, len(hidden)), indices(step.scored_token_ids, self.slice.vocab_size)
        for start in range(0, len(rows), _SCORED_AT_ONCE):
            part = slice(start, start + _SCORED_AT_ONCE)
            logits = self._in_use.decoder.logits(self.ops.take_rows(hidden, staging.upload(rows[part])), self._group)
            if self._group.rank == 0:
                logits, wanted = Logits(logits, self.slice.vocab_size).values, ints(step.scored_logprobs)[part]
                launched.scores.append(Logprobs(logits, staging.upload(token_ids[part]), wanted, staging))

    def _hidden(self, inputs: Inputs, rows: Tensor | None, is_abridged: bool = False) -> Tensor:
        decoder = self._in_use.decoder
        return (decoder.abridged() if is_abridged else decoder).forward(inputs.token_ids, self._context(inputs), rows)

    def _context(self, inputs: Inputs) -> StepContext:
        assert self.cache
        adapters = step_adapters(self.adapters, inputs)
        return StepContext(self.ops, self._group, self.cache, inputs.layouts, self.states, inputs.states, {}, adapters)


def _reads_weights(step: pb.StepRequest) -> bool:
    """A step that only moves blocks or fills a slot may name any set."""
    return bool(step.query_lens or step.runs_canary or step.captures_graph or step.images.pieces or step.images.begun)


def _check_run(step: pb.StepRequest) -> None:
    if not 2 <= step.run.steps <= MAX_RUN_STEPS:
        raise ValueError(f"Step {step.step} is a run, which must have 2 to {MAX_RUN_STEPS} steps.")
    if step.awaits_masks or step.scored_rows or step.images.rows or step.rope_axes or step.HasField("drafting"):
        raise ValueError(f"Step {step.step} is a run, which can have no masks, scores, rows of images or drafting.")
