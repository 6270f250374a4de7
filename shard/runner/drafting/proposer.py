"""Runs a drafter after a step has been sampled, for the guesses of the next step.

Every rank computes its slice of each pass, so none idles and none looks slow. Rank 0 samples, and tells the others the
guesses and which sequences go on. How many passes follow depends on those, so a GPU is waited for after each.
"""

import math
import time
from array import array
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from phalanx.errors import PhalanxError, first_line
from phalanx.kernels.ops import Ops
from phalanx.protos import MAX_GUESSING_STEP
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group, GroupAbortedError, PeerLostError
from phalanx.shard.device.devices import is_out_of_memory, is_sticky
from phalanx.shard.device.staging import Staging
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.runner.drafting.asks import Ask, read_asks
from phalanx.shard.runner.drafting.draft_model import MOST_CATCH_UP, DraftModel, drafter_slice
from phalanx.shard.runner.drafting.drafter import Drafter, DrafterError
from phalanx.shard.runner.drafting.guess_sampler import GuessSampler
from phalanx.shard.runner.drafting.lanes import HeadLane, TextLane
from phalanx.shard.runner.drafting.passes import Passes, Stint, lane_bytes
from phalanx.shard.runner.launched import Launched
from phalanx.shard.runner.replays import Eager, wait_for_device
from phalanx.shard.runner.sampling.sampler import Sampler
from phalanx.shard.runner.warmup import trial_step

_POLL_S = 0.00002
"""A pass on a GPU takes about a millisecond."""


class Proposer:
    """Its cache outlives an epoch, but what the lanes hold does not: an aborted collective may have left garbage."""

    def __init__(self, drafter: Drafter, model: Architecture, wanted: pb.Slice, ops: Ops, served: Sampler) -> None:
        """`model` is the drafter's own, or for a head the one that it belongs to."""
        self.drafter, self.model, self.limits = drafter, model, drafter_slice(wanted)
        self.is_head = wanted.drafter.is_head
        state_bytes = sum(spec.held_bytes for spec in drafter.state_specs.values())
        self.lane_bytes = lane_bytes(self.limits, drafter.cache_plan, state_bytes)
        self._ops, self._max_model_len, self._group = ops, wanted.max_model_len, Group()
        self._sampler = GuessSampler(ops, self.limits, served)
        self._first_token = drafter.first_token if isinstance(drafter, DraftModel) else None
        self._text_lanes: dict[int, TextLane] = {}
        self._head_lanes: dict[int, HeadLane] = {}
        self._passes: Passes | None = None
        self._weights = 0

    @property
    def passes(self) -> Passes:
        """Allocates the lanes on first use."""
        if self._passes:
            return self._passes
        try:
            self._passes = Passes(self.drafter, self.model, self.limits, self._ops, self.is_head)
        except (OSError, MemoryError, RuntimeError) as error:
            raise DrafterError(
                f"Cannot allocate {self.lane_bytes / 2**30:,.1f} GiB for the drafter's cache ({first_line(error)}); "
                "lower --max-num-seqs or --kv-cache-memory-bytes, or use --no-speculation."
            ) from error
        self._passes.use(self._weights, self.drafter)
        return self._passes

    def use(self, weights: int, drafter: Drafter) -> None:
        """Each set of weights has its own drafter, which is freed with that set. All share the lanes."""
        self._weights, self.drafter = weights, drafter
        if self._passes:
            self._passes.use(weights, drafter)

    def join(self, group: Group, replays: Eager) -> None:
        self._group = group
        self.passes.join(group, replays)

    def leave(self) -> None:
        self._group, self._text_lanes, self._head_lanes = Group(), {}, {}
        if self._passes:
            self._passes.leave()

    def run_trial(self, tokens: int, staging: Staging) -> None:
        """A pass of up to that many tokens, in as many lanes as they reach. Only while all lanes are empty."""
        try:
            self._run_trial(tokens, staging)
        except (PhalanxError, GroupAbortedError, PeerLostError):
            raise
        except Exception as error:
            if is_out_of_memory(error) or is_sticky(error):
                raise
            raise DrafterError(
                f"The drafter failed a trial pass ({type(error).__name__}: {first_line(error)}). "
                'To do without it, give --speculative-config the method "ngram".'
            ) from error

    def _run_trial(self, tokens: int, staging: Staging) -> None:
        limits = self.limits
        tokens = min(tokens, limits.max_num_batched_tokens)
        lanes = min(max(tokens // 2, 1), limits.max_num_seqs)
        lengths = [min(tokens // lanes, limits.max_model_len)] * lanes
        _, logits = self.passes.run([Stint(lane, 0, [0] * n, True) for lane, n in enumerate(lengths)], staging)
        if self._group.rank == 0:
            step = trial_step(lengths, lengths)
            step.ClearField("penalties")
            asks = [Ask(pb.Drafting.Entry(), 0, 0, [0], range(lane, lane + 1)) for lane in range(lanes)]
            self._sampler.sample(logits, step, asks, staging, lambda: self._wait(staging))
        self._wait(staging)

    def propose(self, launched: Launched, samples: Tensor) -> pb.Drafts:
        """`samples` are rank 0's. The result is of use only on that rank."""
        step, staging = launched.step, launched.staging
        assert launched.input_ids is not None
        tokens, samples = staging.download(launched.input_ids), staging.download(samples)
        self._wait(staging)
        started_s, drafts = time.monotonic(), pb.Drafts()
        asks = read_asks(step, tokens.tolist(), samples.tolist(), self.limits.max_num_seqs)
        for ask in asks:
            room = min(self._max_model_len - ask.position, max(self.limits.max_model_len // 4, 1))
            ask.most = max(min(ask.entry.most_guesses, room), 0)
        if self.is_head:
            work = self._follow(asks, launched, drafts)
        else:
            work = self._catch_up(asks, step.drafting.catch_up_tokens, drafts)
        while work:
            hidden, logits = self.passes.run([stint for _, stint in work], staging)
            work = [(ask, stint) for ask, stint in work if stint.samples]
            if work and self._group.rank == 0:
                self._sampler.sample(logits, step, [ask for ask, _ in work], staging, lambda: self._wait(staging))
            work = self._next_pass(work, hidden, step.drafting.least_confidence, staging)
            if drafts.caught_up_tokens and not drafts.passes:
                self._wait(staging)
                drafts.catch_up_s = time.monotonic() - started_s
            drafts.passes += 1
        for ask in asks:
            behind = 0 if self.is_head else self._text_lanes[ask.entry.lane].behind
            drafts.runs.add(position=ask.position, token_ids=ask.guesses, confidences=ask.confidences, behind=behind)
        drafts.seconds = time.monotonic() - started_s
        return drafts

    def _catch_up(self, asks: Sequence[Ask], budget: int, drafts: pb.Drafts) -> list[tuple[Ask, Stint]]:
        """A draft model's first pass, over what its lanes lack."""
        work, room, budget = [], self.limits.max_num_batched_tokens, min(budget, MOST_CATCH_UP)
        for ask in asks:
            number, earlier = ask.entry.lane, array("i", ask.entry.earlier_token_ids).tolist()
            if ask.entry.is_new or number not in self._text_lanes:
                self._text_lanes[number] = TextLane(self.limits.max_model_len, not self.drafter.state_specs)
            lane = self._text_lanes[number]
            lane.write(ask.first - len(earlier), earlier + ask.tokens, ask.most)
            count = min(lane.behind, room)
            if not (ask.most and count <= min(len(ask.tokens), MAX_GUESSING_STEP) + 1):
                count = min(count, budget - drafts.caught_up_tokens)
                drafts.caught_up_tokens += count
            if count:
                tokens = lane.text[lane.computed : lane.computed + count]
                # Some models fall apart on a text that lacks their first token.
                if lane.start and not lane.computed and self._first_token is not None:
                    tokens[0] = self._first_token
                work.append((ask, Stint(number, lane.computed, tokens, bool(ask.most) and count == lane.behind)))
                lane.computed, room = lane.computed + count, room - count
        return work

    def _follow(self, asks: Sequence[Ask], launched: Launched, drafts: pb.Drafts) -> list[tuple[Ask, Stint]]:
        """A head's first pass, which pairs each of the model's states that counts with the token after it."""
        work, rows = [], list[int]()
        for ask in asks:
            number, following = ask.entry.lane, ask.tokens[1:] + ([] if ask.samples else [ask.entry.next_token_id])
            lane = self._head_lanes.setdefault(number, HeadLane(self.limits.max_model_len))
            if ask.entry.is_new:
                lane.cut(ask.entry.kept_until)
            places = lane.place(ask.first, len(following), ask.most)
            rows += range(ask.first_row, ask.first_row + len(following))[-len(places) :]
            work.append((ask, Stint(number, places.start, following[-len(places) :], bool(ask.most))))
            if len(places) > len(ask.samples):
                drafts.caught_up_tokens += len(places)
        if work:
            assert launched.hidden is not None
            self.passes.give(launched.hidden, rows, launched.staging)
        return work

    def _next_pass(
        self, sampled: Sequence[tuple[Ask, Stint]], hidden: Tensor | None, least_confidence: float, staging: Staging
    ) -> list[tuple[Ask, Stint]]:
        """Computes the guess of each sequence that wants another."""
        if all(stint.guess + 1 >= ask.most for ask, stint in sampled):
            return []
        tokens = [-1] * len(sampled)
        for row, (ask, _) in enumerate(sampled if self._group.rank == 0 else ()):
            if len(ask.guesses) < ask.most and math.prod(ask.confidences) >= least_confidence:
                tokens[row] = ask.guesses[-1]
        if self._group.size > 1:
            told = staging.download(self._group.broadcast(staging.upload(np.array(tokens, np.int32))))
            self._wait(staging)
            tokens = told.tolist()
        work, rows = [], [row for row, token in enumerate(tokens) if token >= 0]
        for row in rows:
            ask, last = sampled[row]
            work.append((ask, Stint(last.lane, last.start + len(last.token_ids), [tokens[row]], True, last.guess + 1)))
            if not self.is_head:
                self._text_lanes[last.lane].add_guess(tokens[row])
        if rows and hidden is not None:
            self.passes.give(hidden, rows, staging)
        return work

    def _wait(self, staging: Staging) -> None:
        wait_for_device(staging, self._group, _POLL_S)
