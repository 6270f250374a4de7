"""How long a run should be, from the measured time of a decode step.

A message and its result wake the scheduler, each shard's service and the clients. With cold caches that takes some
milliseconds of CPU, however little the message holds. A run spreads that cost over its steps. In return its tokens
come together, and a new request waits for its end.
"""

from phalanx.scheduler.engine.batch import Batch

_RUN_S = 0.03
_RUN_ON_CPU_S = 0.05
"""On CPU shards a wake-up takes its time from the kernels, so runs are longer."""
_STEPS_ON_CPU, _LONGEST_ON_CPU_S = 5, 0.1
"""Slower steps come in runs there too: this many, or as many as fit this time."""
_LEAST_LEAD_S = 0.01
_MESSAGE_S = 0.001
"""What a message adds to a step on CPU shards. On GPUs it costs only the scheduler."""
_LEAST_SHARE, _MOST_SHARE = 0.05, 0.25


class RunTiming:
    def __init__(self) -> None:
        self.shares_cores = False
        """Whether the ranks compute on the CPU."""
        self._step_s = 0.0
        self._is_current = False
        """False from a prefill, whose sequence may make steps much slower, until a decode step has been timed."""

    @property
    def steps(self) -> int:
        if not (self._is_current and self._step_s):
            return 1
        if not self.shares_cores:
            return max(round(_RUN_S / self._step_s), 1)
        return max(round(_RUN_ON_CPU_S / self._step_s), min(_STEPS_ON_CPU, int(_LONGEST_ON_CPU_S / self._step_s)), 1)

    @property
    def message_share(self) -> float:
        """Of a single step's time, once that is known."""
        return min(max(self.shares_cores * _MESSAGE_S / self._step_s, _LEAST_SHARE), _MOST_SHARE)

    def hold_s(self, steps: int) -> float:
        """How long after a run has begun the next message is made. A request that arrives until then goes into it."""
        return max(steps * self._step_s - max(self._step_s, _LEAST_LEAD_S), 0) if steps > 1 else 0

    def forget(self) -> None:
        self._is_current = False

    def on_timed(self, batch: Batch, step_s: float) -> None:
        if not batch or batch.guesses:
            return
        self._is_current = batch.only_decodes
        if self._is_current:
            # A busy scheduler may read two results at once, so one short time proves little.
            self._step_s = max(step_s, self._step_s / 2)
