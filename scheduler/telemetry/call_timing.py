"""When each thing happened to one completion."""

from time import monotonic

from phalanx.scheduler.engine.engine import Started
from phalanx.scheduler.request import Request
from phalanx.scheduler.telemetry.counters import Counters


class RequestTiming:
    """Times are monotonic, and 0 until then. A preemption or a recovery lengthens a phase, and never repeats one."""

    def __init__(self, counters: Counters, request: Request, arrived_at: float) -> None:
        self.prompt_tokens = len(request.prompt)
        self.max_tokens = request.max_len - len(request.prompt)
        self.tokens = self.cached_tokens = 0
        self.finish_reason = ""
        self.arrived_at = arrived_at
        self.queued_at = monotonic()
        self.scheduled_at = self.first_token_at = self.last_token_at = 0.0
        self._counters = counters

    def on_scheduled(self, started: Started) -> None:
        self.scheduled_at, self.cached_tokens = monotonic(), started.cached_tokens
        self._counters.prefix_queries += started.looked_up_tokens
        self._counters.prefix_hits += started.cached_tokens

    def on_tokens(self, count: int, now: float) -> None:
        """Tokens that come together share the time since the token before them."""
        counters = self._counters
        if self.tokens:
            counters.inter_token_s.observe((now - self.last_token_at) / count, count)
        else:
            self.first_token_at = now
            counters.first_token_s.observe(now - self.arrived_at)
            counters.inter_token_s.observe(0, count - 1)
            counters.prompt_tokens += self.prompt_tokens
        self.tokens += count
        self.last_token_at = now

    def on_finish(self, reason: str) -> None:
        counters, decode_s = self._counters, self.last_token_at - self.first_token_at
        self.finish_reason = reason
        counters.finishes["length" if reason == "length" else "stop"] += 1
        counters.end_to_end_s.observe(self.last_token_at - self.arrived_at)
        counters.queue_s.observe(self.scheduled_at - self.queued_at)
        counters.prefill_s.observe(self.first_token_at - self.scheduled_at)
        counters.decode_s.observe(decode_s)
        counters.inference_s.observe(self.last_token_at - self.scheduled_at)
        if self.tokens > 1:
            counters.mean_token_s.observe(decode_s / (self.tokens - 1))
        counters.prompt_length.observe(self.prompt_tokens)
        counters.output_length.observe(self.tokens)
        counters.max_tokens.observe(self.max_tokens)

    def on_pooled(self, now: float) -> None:
        """Ends a request whose one output is a vector. It has no tokens, so it stays out of their histograms."""
        counters = self._counters
        self.finish_reason, self.first_token_at, self.last_token_at = "stop", now, now
        counters.finishes["stop"] += 1
        counters.prompt_tokens += self.prompt_tokens
        counters.end_to_end_s.observe(now - self.arrived_at)
        counters.queue_s.observe(self.scheduled_at - self.queued_at)
        counters.prefill_s.observe(now - self.scheduled_at)
        counters.inference_s.observe(now - self.scheduled_at)
        counters.prompt_length.observe(self.prompt_tokens)
