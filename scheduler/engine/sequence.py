"""The engine's state for one request. Other classes read its fields, and only its own methods change them."""

from array import array
from collections.abc import Sequence as Listed
from typing import NamedTuple

from phalanx.formats.rope_config import RopeSwitch
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.cache.prefix_keys import PrefixKeys, token_range
from phalanx.scheduler.engine.cache.sequence_cache import SequenceCache
from phalanx.scheduler.request import Biases, Request

_NEVER = 2**30 - 1
"""Longer than any sequence, and small enough for Python's fast comparison of integers."""


class Sums(NamedTuple):
    """How far a sequence has been pooled."""

    stop: int
    """The first position that is still to be added."""
    data: bytes = b""
    """What the ranks have made of the positions so far. Only they read it."""


class Sequence:
    """Prefill and decode are one thing here: computing the tokens from `scheduled` up to `wanted`.

    It must have fewer than 30 fields. From there on, CPython reads and writes all of them more slowly.
    """

    def __init__(self, request: Request, number: int, arrived_at: float, rope_switch: RopeSwitch | None = None) -> None:
        self.request, self.arrived_at = request, arrived_at
        self.number = number
        """Its place in the order of arrival."""
        self.priority, self.is_extra = number, False
        """The lowest priority goes first. `Places` explains extras."""
        self.output = array("i", request.resumed)
        """The tokens that have been delivered. With the request, they are all that a recovery needs."""
        self.length = len(request.prompt) + len(self.output)
        self.cached_tokens: int | None = None
        """The tokens that the prefix cache supplied when the sequence first started."""
        self.finished = False
        self.scores: list[pb.Logprobs] = []
        """The log-probabilities of the prompt's tokens, from its second token on."""
        self.sums = Sums(request.task.first_position if request.task else 0)

        self.mask: bytes | None = None
        """The tokens that its grammar allows next, once they are known. An empty mask allows every token."""
        unmasked = request.sampling.unmasked_tokens
        self.masked_from = _NEVER if unmasked is None else len(request.prompt) + unmasked
        """The length from which each token waits for a mask. A budget for thought needs none until it is spent."""
        self.guess_masks: Listed[tuple[int, bytes]] = ()
        """Draft tokens that might follow in turn, each with the mask that would apply after it."""
        self.slow_grammar = False
        """If true, no step waits for this sequence's mask. Steps leave the sequence out until its mask is there."""

        self.cache: SequenceCache | None = None
        """None while the sequence waits to start."""
        self.scheduled = 0
        """The tokens whose keys and values are in `cache`, or will be once the steps in flight have run."""
        self.pending = 0
        """The tokens that steps in flight will add. If it pools: 1 while a step adds to its sums."""
        self.adapter_slot = -1
        """Where the ranks keep its adapter, from its start on."""
        self.guesses: Listed[int] = ()
        """The draft tokens of its last step, until that step is committed."""
        self.is_behind = False
        """True if it must be prefilled again after a fault that left other streams whole. Those streams go first."""
        self.shares_nothing = False
        """If true, it uses neither the prefix cache nor draft tokens, so a NaN in its logits is its own."""

        # These three values are cached from the request, because the engine reads them for every token.
        self.is_plain = not (request.sampling.logit_bias or request.sampling.min_tokens or request.task)
        self.end_token_ids = request.shared.end_token_ids
        self.wants_logprobs = request.sampling.logprobs is not None

        self.rope_switch = rope_switch
        self.rope_len = 0
        """The least length that RoPE takes the sequence to have, or 0 if it is short. Its KV cache depends on this."""
        self.run_limit = request.max_len
        """The length at which it ends, or at which it must be prefilled again with the RoPE of a long sequence."""
        if rope_switch and rope_switch.recomputes and self.length > rope_switch.length:
            self.rope_len = rope_switch.length + 1
        elif rope_switch and len(request.prompt) > rope_switch.length:
            # Resumed tokens do not count: the first server rotated the prompt before it had them.
            self.rope_len = len(request.prompt)
        elif rope_switch and rope_switch.recomputes:
            self.run_limit = min(request.max_len, rope_switch.length + 1)
        self.prefix_keys = PrefixKeys(request, self.output, self.rope_len)

    @property
    def wanted(self) -> int:
        return self.length + self.pending

    @property
    def settled(self) -> int:
        """The position before which nothing is computed again, short of a fault or a preemption."""
        return min(self.scheduled, self.length - 1)

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for the prompt's log-probabilities."""
        wanted = self.request.sampling.prompt_logprobs is not None
        return range(len(self.scores), len(self.request.prompt) - 1 if wanted else 0)

    @property
    def can_run(self) -> bool:
        held_up = self.slow_grammar and (self.pending or self.mask is None)
        # A sequence that pools has a limit of one more than its length, so it also waits here for its sums.
        return self.wanted < self.run_limit and not held_up

    @property
    def room_for_guesses(self) -> int:
        """Draft tokens stop short of its last token, its first mask, and where `min_tokens` changes its biases."""
        if self.slow_grammar or self.shares_nothing:
            return 0
        change = len(self.request.prompt) + self.request.sampling.min_tokens
        limit = min(change, self.run_limit) if self.length < change else self.run_limit
        return (min(limit, self.masked_from) if self.length < self.masked_from else limit) - self.length - 1

    @property
    def has_outgrown_rope(self) -> bool:
        """If true, it goes no further until its blocks have been released and `lengthen_rope` has been called."""
        return self.length == self.run_limit < self.request.max_len

    def room_to_run(self, max_model_len: int) -> int:
        """The most steps in a run whose first it has been scheduled for. The run may pass its last token."""
        limit = self.run_limit if self.run_limit < self.request.max_len else max_model_len
        if self.scheduled < (change := len(self.request.prompt) + self.request.sampling.min_tokens):
            limit = min(limit, change)
        return min(limit, self.masked_from) - self.scheduled

    def token_range(self, start: int, stop: int) -> "array[int]":
        """The tokens at start:stop, apart from any that a step is still sampling."""
        # Every step asks for the last token of each sequence that has penalties.
        if start >= (prompt_len := len(self.request.prompt)):
            return self.output[start - prompt_len : stop - prompt_len]
        return token_range(self.request, self.output, start, stop)

    def biases_at(self, length: int) -> Biases | None:
        """The logit biases for the token that follows `length` tokens."""
        request = self.request
        is_early = length - len(request.prompt) < request.sampling.min_tokens
        return request.shared.early_biases if is_early else request.shared.biases

    def masks_for(self, guesses: Listed[int]) -> list[bytes]:
        """The next token's mask, and the mask after each draft token, as far as they are known."""
        if self.mask is None:
            return []
        masks = [self.mask]
        for guess, (token, mask) in zip(guesses, self.guess_masks, strict=False):
            if guess != token:
                break
            masks.append(mask)
        return masks

    def set_priority(self, priority: int, is_extra: bool) -> None:
        self.priority, self.is_extra = priority, is_extra

    def set_adapter_slot(self, slot: int) -> None:
        self.adapter_slot = slot

    def set_mask(self, mask: bytes | None, is_slow: bool, guess_masks: Listed[tuple[int, bytes]] = ()) -> None:
        self.mask, self.slow_grammar, self.guess_masks = mask, is_slow, guess_masks

    def end_masks(self) -> None:
        self.masked_from, self.slow_grammar = _NEVER, False

    def set_cache(self, cache: SequenceCache | None, position: int = 0) -> None:
        """The sequence goes on from `position`, up to which the cache has its keys and values."""
        self.cache, self.scheduled = cache, position
        if cache and self.cached_tokens is None:
            self.cached_tokens = position

    def schedule(self, stop: int) -> bool:
        """Notes that a step computes its tokens up to `stop`. Returns whether that step also samples a token."""
        self.scheduled = stop
        if self.request.task:
            if stop > self.sums.stop:
                self.pending, self.is_behind = 1, False
            return False
        if stop < self.length + self.pending:
            return False
        self.pending += 1
        self.is_behind = False
        return True

    def schedule_follower(self, stop: int) -> None:
        """A quicker `schedule`, for a step that computes only the token that the step before it samples."""
        self.scheduled = stop
        self.pending += 1

    def schedule_run(self, steps: int) -> int:
        """The step that it has just been scheduled for is the first of these. Returns where the last one stops."""
        self.pending += steps - 1
        self.scheduled += steps - 1
        return self.scheduled

    def cut_run(self, stop: int) -> None:
        """The ranks ended a run here, because every sequence in it has come to an end token."""
        self.scheduled = min(self.scheduled, stop)

    def schedule_guesses(self, tokens: Listed[int]) -> None:
        self.guesses = tokens
        self.scheduled += len(tokens)

    def settle_guesses(self, right: int) -> None:
        """Leaves the sequence as if its step had computed only the first `right` draft tokens."""
        if self.pending and not self.finished:
            self.pending += right
            self.scheduled -= len(self.guesses) - right
        self.guesses = ()

    def commit(self, token_id: int) -> bool:
        """Adds a sampled token. Returns whether the sequence has to stop there."""
        self.output.append(token_id)
        self.mask = None
        self.pending -= 1
        self.length = length = self.length + 1
        return token_id in self.end_token_ids or length >= self.run_limit

    def commit_all(self, token_ids: list[int]) -> bool:
        """Adds sampled tokens, unless it has ended or has to stop at one of them. Returns whether it did."""
        length = self.length + len(token_ids)
        if self.finished or length >= self.run_limit or not self.end_token_ids.isdisjoint(token_ids):
            return False
        self.output.fromlist(token_ids)
        self.mask = None
        self.pending -= len(token_ids)
        self.length = length
        return True

    def add_score(self, score: pb.Logprobs) -> None:
        self.scores.append(score)

    def forget_scores(self) -> None:
        """Its caller gets the scores with the first token, so until then they can be computed again."""
        if not self.output:
            self.scores.clear()

    def commit_sums(self, sums: bytes, stop: int) -> None:
        self.sums, self.pending = Sums(stop, sums), 0

    def forget_sums(self) -> None:
        """Only for a sequence that holds no blocks, since the positions that it pools must be computed again."""
        if task := self.request.task:
            self.sums = Sums(task.first_position)

    def take_back(self) -> None:
        """Forgets its samples in flight. Its last token will be computed again."""
        self.pending, self.scheduled = 0, self.settled

    def set_behind(self, is_behind: bool) -> None:
        self.is_behind = is_behind

    def share_nothing(self) -> None:
        self.shares_nothing = True

    def lengthen_rope(self) -> None:
        self.rope_len, self.run_limit = self.run_limit, self.request.max_len
        self.prefix_keys = PrefixKeys(self.request, self.output, self.rope_len)

    def finish(self) -> None:
        self.finished = True
