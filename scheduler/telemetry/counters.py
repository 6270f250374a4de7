"""What is counted for /metrics. Plain numbers, touched only on the event loop, since some are for every token."""

from bisect import bisect_left
from collections.abc import Sequence

from phalanx.scheduler.group.faults import Cause
from phalanx.scheduler.group.notes import PHASES

APIS = ("openai", "anthropic", "grpc", "vllm_grpc")
OUTCOMES = (
    *("ok", "cancelled", "timeout"),
    *("invalid", "unauthenticated", "overloaded", "unavailable"),
    *("quarantined", "not_finite", "failed"),
)
SILENT_CAUSES = (Cause.DAMAGED_WEIGHTS, Cause.DAMAGED_CACHE, Cause.DAMAGED_MIRROR, Cause.WRONG_RESULT, Cause.SLOW)

# All but the last are vLLM's bounds, so that its histograms and ours can be added up.
_FIRST_TOKEN_S = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_TOKEN_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_REQUEST_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_LENGTHS = tuple(digit * 10**power for power in range(8) for digit in (1, 2, 5))
_STEP_TOKENS = (1, *(2**power for power in range(3, 15)))
_CHOICES = (1, 2, 5, 10, 20)
RECOVERY_S = (0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 20, 30, 60, 120, 300, 600)


class Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = tuple(map(float, bounds))
        self.counts = [0] * (len(bounds) + 1)
        """Not cumulative. The last is of values above every bound."""
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times


class Counters:
    """Every label is there from the start, at zero: Prometheus sees no increase in a series that begins at one."""

    def __init__(self) -> None:
        self.requests = {(api, outcome): 0 for api in APIS for outcome in OUTCOMES}
        self.open_requests = 0
        self.finishes = dict.fromkeys(("stop", "length", "abort"), 0)
        self.faults = dict.fromkeys(Cause, 0)
        self.silent_faults = dict.fromkeys(SILENT_CAUSES, 0)
        """These are in `faults` too, except slow ranks and damaged mirror pages, which lose no group."""
        self.recovery_tokens = dict.fromkeys(("kept", "recomputed"), 0)
        self.last_phases_s = dict.fromkeys(PHASES, 0.0)
        self.updates = dict.fromkeys(("ok", "refused"), 0)
        self.prompt_tokens = self.prefix_queries = self.prefix_hits = self.planned_changes = 0

        self.first_token_s = Histogram(_FIRST_TOKEN_S)
        self.inter_token_s = Histogram(_TOKEN_S)
        self.mean_token_s = Histogram(_TOKEN_S)
        self.end_to_end_s = Histogram(_REQUEST_S)
        self.queue_s = Histogram(_REQUEST_S)
        self.prefill_s = Histogram(_REQUEST_S)
        self.decode_s = Histogram(_REQUEST_S)
        self.inference_s = Histogram(_REQUEST_S)
        self.recovery_s = Histogram(RECOVERY_S)
        self.pause_s = Histogram(RECOVERY_S)

        self.prompt_length = Histogram(_LENGTHS)
        self.output_length = Histogram(_LENGTHS)
        self.longest_output = Histogram(_LENGTHS)
        self.max_tokens = Histogram(_LENGTHS)
        self.choices = Histogram(_CHOICES)
        self.step_tokens = Histogram(_STEP_TOKENS)

    @property
    def generation_tokens(self) -> int:
        """Every token is counted in one of these two histograms, so it needs no counter of its own."""
        return sum(self.first_token_s.counts) + sum(self.inter_token_s.counts)
