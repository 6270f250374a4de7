"""What is left of a step, in tokens and in bytes. No step, result or set of masks can outgrow a message."""

from phalanx.protos import BLOCK_SIZE
from phalanx.scheduler.engine.image_cache import ImageCache
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.engine.step_encoder import StepEncoder

MAX_STEP_TOKENS = 32_768
"""A token takes at most 300 bytes of a step or of its result, with its sequence's settings and log-probabilities."""
MAX_VARIABLE_BYTES = 12 << 20
"""For all that does not follow from the number of tokens: tables, biases, penalties and masks."""
_VECTOR_BYTES = 16 << 10
"""What a pooled sequence counts as. The result has room for vectors of over twice this size."""
MAX_POOLED = MAX_VARIABLE_BYTES // _VECTOR_BYTES

# Looking blocks up and holding them is work for the event loop, even when they are all cached.
_MAX_ADMITTED_BLOCKS = 32_768
_CATCH_UP_SHARE = 4
"""After a fault, what is prefilled again gets a quarter of a step, so that the steps of other streams stay short."""


class StepBudget:
    def __init__(
        self, tokens: int, encoder: StepEncoder, images: ImageCache | None = None, weights_id: str | None = None
    ) -> None:
        self.weights_id = weights_id
        """The set of weights whose turn it is. None if only one set has sequences to run."""
        self.images = images or ImageCache()
        self._encoder = encoder
        self.tokens = min(tokens, MAX_STEP_TOKENS)
        self.catch_up_tokens = max(self.tokens // _CATCH_UP_SHARE, 1)
        self.admitted_blocks = 0
        self._bytes = 0
        self._biases: set[int] = set()

    @property
    def admits(self) -> bool:
        # Behind a chunk that its images cut short, another completion of the prompt would not find it in the cache.
        has_tokens = self.tokens > 0 and self.catch_up_tokens > 0 and not self.images.is_full
        return has_tokens and self.admitted_blocks < _MAX_ADMITTED_BLOCKS

    def cost(self, sequence: Sequence) -> int | None:
        """The most bytes that a sequence adds, or None if they do not fit. A step's first sequence always fits."""
        request = sequence.request
        cost = max(_VECTOR_BYTES, len(sequence.sums.data)) if request.task else request.shared.mask_bytes
        if (biases := sequence.biases_at(sequence.wanted)) and id(biases) not in self._biases:
            cost += len(biases.token_ids) + len(biases.values)
        has_table, has_tally = self._encoder.shards_hold(sequence)
        if not has_table:
            cost += 4 * self._encoder.groups * (sequence.wanted // BLOCK_SIZE)
        if request.sampling.has_penalties and not has_tally:
            cost += 4 * (len(request.penalised_prompt) + len(sequence.output))
        return None if cost and self._bytes and self._bytes + cost > MAX_VARIABLE_BYTES else cost

    def spend(self, sequence: Sequence, tokens: int, cost: int) -> None:
        self.tokens -= tokens
        self._bytes += cost
        self._biases.add(id(sequence.biases_at(sequence.wanted)))

    def room_for_guesses(self, sequence: Sequence, wanted: int) -> int:
        """Spends the budget on as many guesses as fit, and returns how many. Each has a mask of its own."""
        count, cost = min(wanted, self.tokens), sequence.request.shared.mask_bytes
        if cost:
            count = min(count, max(MAX_VARIABLE_BYTES - self._bytes, 0) // cost)
        self.spend(sequence, count, count * cost)
        return count
