"""A request in progress."""

from array import array
from collections.abc import Sequence as Listed

from phalanx.formats.rope_config import RopeSwitch
from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.cache.blocks import block_key
from phalanx.scheduler.request import Biases, Request

_NEVER = 2**30 - 1
"""Longer than any sequence, and small enough for Python's fast comparison of integers."""


class Sequence:
    """Prefill and decode are one thing here: computing the tokens from `scheduled` up to `wanted`."""

    def __init__(self, request: Request, number: int, arrived_at: float, rope_switch: RopeSwitch | None = None) -> None:
        self.request = request
        self.number = number
        """Its place in the order of arrival."""
        self.priority, self.is_extra = number, False
        """The lowest goes first. `Places` sets both."""
        self.arrived_at = arrived_at
        self.output = array("i", request.resumed)
        """What has been delivered. With the request, this is all that a recovery needs."""
        self.length = len(request.prompt) + len(self.output)
        self.cached_tokens: int | None = None
        """What the prefix cache saved when it first ran."""
        self.finished = False
        self.scores: list[pb.Logprobs] = []
        """The log-probabilities of the prompt's tokens, from its second on."""

        self.mask: bytes | None = None
        """What its grammar allows next, once that is known. Empty if it allows every token."""
        unmasked = request.sampling.unmasked_tokens
        self.masked_from = _NEVER if unmasked is None else len(request.prompt) + unmasked
        """The length from which each token waits for a mask. A budget for thought needs none until it is spent."""
        self.guess_masks: Listed[tuple[int, bytes]] = ()
        """With the mask: tokens that might follow in turn, each with what the grammar allows after it."""
        self.slow_grammar = False
        """If so, no step waits for its mask: it sits steps out until the mask is there."""

        self.pending = 0
        """Tokens that steps in flight will add."""
        self.guesses: Listed[int] = ()
        """What its last step took to follow its tokens, until that step is committed."""
        self.scheduled = 0
        """Tokens whose keys and values are in `blocks`, or will be once the steps in flight have run."""
        self.blocks = array("i")
        self.published = 0
        """Blocks that have been offered to the prefix cache."""
        self.is_restored = True
        """False while some of its blocks may be only in the mirror."""
        self.is_behind = False
        """It has to be prefilled after a fault that left other streams whole. It gets only what those do not need."""
        self.shares_nothing = False
        """If so, it does without the prefix cache and guesses, so only its own tokens can make its logits NaN."""
        self._keys: list[bytes] = []
        """Prefix-cache keys for the blocks that hold output. The prompt's are kept on the request."""

        sampling = request.sampling
        self.is_plain = not (sampling.logit_bias or sampling.min_tokens)
        self.end_token_ids = request.end_token_ids
        self.wants_logprobs = sampling.logprobs is not None
        """Copies, since every token needs them."""

        self.rope_switch = rope_switch
        self.rope_len = 0
        """The least length that RoPE takes it to have, or 0 if it is short. Its keys and values depend on this."""
        self.run_limit = request.max_len
        if rope_switch and rope_switch.recomputes and self.length > rope_switch.length:
            self.rope_len = rope_switch.length + 1
        elif rope_switch and len(request.prompt) > rope_switch.length:
            # Resumed tokens do not count: the first server rotated the prompt before it had them.
            self.rope_len = len(request.prompt)
        elif rope_switch and rope_switch.recomputes:
            self.run_limit = min(request.max_len, rope_switch.length + 1)

    @property
    def wanted(self) -> int:
        return self.length + self.pending

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for the prompt's log-probabilities."""
        wanted = self.request.sampling.prompt_logprobs is not None
        return range(len(self.scores), len(self.request.prompt) - 1 if wanted else 0)

    @property
    def can_run(self) -> bool:
        held_up = self.slow_grammar and (self.pending or self.mask is None)
        return self.wanted < self.run_limit and not held_up

    @property
    def room_for_guesses(self) -> int:
        """Guesses stop short of its last token, of where `min_tokens` changes its biases, and of its first mask."""
        if self.slow_grammar or self.shares_nothing:
            return 0
        change = len(self.request.prompt) + self.request.sampling.min_tokens
        limit = min(change, self.run_limit) if self.length < change else self.run_limit
        return (min(limit, self.masked_from) if self.length < self.masked_from else limit) - self.length - 1

    @property
    def has_outgrown_rope(self) -> bool:
        """If so, it goes no further until its blocks have been released and `lengthen_rope` called."""
        return self.length == self.run_limit < self.request.max_len

    def lengthen_rope(self) -> None:
        self.rope_len, self.run_limit, self._keys = self.run_limit, self.request.max_len, []

    def biases_at(self, length: int) -> Biases | None:
        """For the token that follows that many."""
        request = self.request
        is_early = length - len(request.prompt) < request.sampling.min_tokens
        return request.shared.early_biases if is_early else request.shared.biases

    def end_masks(self) -> None:
        self.masked_from, self.slow_grammar = _NEVER, False

    def masks_for(self, guesses: Listed[int]) -> list[bytes]:
        """Its mask, and the one after each guess, as far as they are known."""
        if self.mask is None:
            return []
        masks = [self.mask]
        for guess, (token, mask) in zip(guesses, self.guess_masks, strict=False):
            if guess != token:
                break
            masks.append(mask)
        return masks

    def key(self, index: int) -> bytes:
        """The prefix-cache key of a block whose tokens are all known."""
        first = 0 if index < (in_prompt := len(self.request.prompt) // BLOCK_SIZE) else in_prompt
        keys = self.request.prompt_keys.setdefault(self.rope_len, []) if index < in_prompt else self._keys
        while (block := first + len(keys)) <= index:
            previous = self.key(block - 1) if block else self.request.shared.salt + self.rope_len.to_bytes(4, "little")
            keys.append(block_key(previous, self._contents(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE)))
        return keys[index - first]

    def token_range(self, start: int, stop: int) -> "array[int]":
        """The tokens at start:stop, apart from any that a step is still sampling."""
        prompt_len = len(prompt := self.request.prompt)
        return prompt[start:stop] + self.output[max(start - prompt_len, 0) : max(stop - prompt_len, 0)]

    def _contents(self, start: int, stop: int) -> bytes:
        """The tokens of all images look alike, so a block also names each image that begins in it."""
        contents = self.token_range(start, stop).tobytes()
        for first, image in self.request.images if start < self.request.images_end else ():
            if start <= first < stop:
                contents += bytes([first - start]) + image.digest
        return contents
