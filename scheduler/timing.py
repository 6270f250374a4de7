"""When each thing happened to one completion."""

from time import monotonic

from phalanx.scheduler.request import Request
from phalanx.scheduler.sequence import Sequence
from phalanx.scheduler.stats import Stats


class Timing:
    """Times are monotonic, and 0 until then. A preemption or a recovery lengthens a phase, and never repeats one."""

    def __init__(self, stats: Stats, request: Request, arrived_at: float) -> None:
        self.prompt_tokens = len(request.prompt)
        self.max_tokens = request.max_len - len(request.prompt)
        self.tokens = self.cached_tokens = 0
        self.finish_reason = ""
        self.arrived_at = arrived_at
        self.queued_at = monotonic()
        self.scheduled_at = self.first_token_at = self.last_token_at = 0.0
        self._stats = stats

    def on_scheduled(self, sequence: Sequence, prefix_caching: bool) -> None:
        self.scheduled_at, self.cached_tokens = monotonic(), sequence.cached_tokens or 0
        if prefix_caching:
            self._stats.prefix_queries += sequence.length
            self._stats.prefix_hits += self.cached_tokens

    def on_token(self, now: float) -> None:
        if self.tokens:
            self._stats.inter_token_s.observe(now - self.last_token_at)
        else:
            self.first_token_at = now
            self._stats.first_token_s.observe(now - self.arrived_at)
            self._stats.prompt_tokens += self.prompt_tokens
        self.tokens += 1
        self.last_token_at = now

    def on_finish(self, reason: str) -> None:
        stats, decode_s = self._stats, self.last_token_at - self.first_token_at
        self.finish_reason = reason
        stats.finishes["length" if reason == "length" else "stop"] += 1
        stats.end_to_end_s.observe(self.last_token_at - self.arrived_at)
        stats.queue_s.observe(self.scheduled_at - self.queued_at)
        stats.prefill_s.observe(self.first_token_at - self.scheduled_at)
        stats.decode_s.observe(decode_s)
        stats.inference_s.observe(self.last_token_at - self.scheduled_at)
        if self.tokens > 1:
            stats.mean_token_s.observe(decode_s / (self.tokens - 1))
        stats.prompt_length.observe(self.prompt_tokens)
        stats.output_length.observe(self.tokens)
        stats.max_tokens.observe(self.max_tokens)
