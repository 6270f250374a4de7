"""Measures what a drafter costs and saves, and stops it when it has lost more than it may.

The unit of time is a *plain step*: a decode step of the same sequences with no guesses. A right guess saves one
sequence's share of such a step. Other programs can slow a machine down for a while, so a time is compared only with
one that was taken at about the same moment.
"""

from collections import deque
from collections.abc import Hashable, Iterable
from statistics import median_low

from phalanx.protos import shard_pb2 as pb

_ALLOWANCE = 0.01
"""The share of all steps' time that repays a drafter's debt, so that it is tried again."""
_ADVANCE = 0.02
"""The share of a reply's time that a drafter may owe."""
_RESERVE = 0.3
"""The part of that which is kept for what no timing shows, such as breaking off runs and starting them again."""
_LONGEST_REPLY = 115
"""No reply is counted on for more tokens than this."""
_LEAST_FUNDS = 0.5
"""With less, a drafter could not even read a little text and guess once."""
_MOST_CREDIT = 4.0
"""Larger savings are forgotten, so that a request cannot lose much of what earlier requests gained."""
_TRUSTED_SHARE = 0.85
"""Of savings. Timings err, and sequences that guesses have put out of step share fewer steps."""
_PLAIN_SAMPLES = 3
_PLAIN_LIFE = 256
"""After this many steps, plain steps are timed again, since a machine's speed drifts."""
_COMPARABLE_STEPS = 32
_HEAD_SURCHARGE = 2
"""While a head follows a prefill, the model also runs its last MLP for every row, which no timing shows."""


class _Typical:
    """The median of the last few values, so a stall or the first use of a shape does not move it."""

    def __init__(self, first: float, window: int = 9) -> None:
        self.value, self._values = first, deque([first] * (1 + window // 16), maxlen=window)

    def add(self, value: float) -> float:
        """Returns the value, or less if it is far above the others."""
        self._values.append(value)
        self.value = median_low(self._values)
        return min(value, 2 * self.value)


class Payoff:
    """For one epoch. A *load* stands for the sequences of a step: steps of equal loads take about equally long."""

    def __init__(self, is_head: bool) -> None:
        self.is_paying = True
        self._credit = self._advance = 0.0
        """What the drafter has saved, or if negative what it owes; and how much it may owe at present."""
        self._reply = _Typical(_LONGEST_REPLY, window=31)
        """The length of a reply that the model ends by itself."""
        self._surcharge = _HEAD_SURCHARGE if is_head else 1
        self._prepaid_tokens = self._steps = 0
        self._is_cold = not is_head
        """A draft model's first pass touches its memory for the first time, which says nothing about later ones."""
        self._plain_s = self._step_s = 0.0
        """A plain step's time as last measured, and as the step that is being settled suggests."""
        self._plain: dict[Hashable, deque[tuple[int, float]]] = {}
        """For each load, the number and the time of its last plain steps."""
        self._pass, self._token = _Typical(0.1), _Typical(1 / 1024 if is_head else 1 / 64)
        """What the drafter takes for a forward pass, and for each token that it catches up on."""
        self._guess = _Typical(0.03, window=31)
        """What each guess adds to the model's step. The round trip to the ranks counts as one more guess."""
        self._shapes: set[tuple[Hashable, int]] = set()
        self._speedup = 1.0

    def knows(self, load: Hashable, within_steps: int = _PLAIN_LIFE) -> bool:
        """Whether plain steps of this load have been timed lately."""
        times = self._plain.get(load, deque())
        return len(times) == _PLAIN_SAMPLES and self._steps - times[0][0] < within_steps and self._plain_s > 0

    def guess_price(self, sequences: int) -> float:
        """The chance of being right that repays checking a guess. A token is worth less the faster tokens come."""
        return self._guess.value * sequences * self._speedup

    def pass_price(self, sequences: int) -> float:
        """The same, for a guess that has yet to be made."""
        return self.guess_price(sequences) + self._pass.value * self._speedup

    def lend(self, replies: Iterable[tuple[int, int]]) -> None:
        """Takes the tokens that each running reply has, and may have. They all wait, so the shortest sets the limit."""
        lengths = (min(max(written, self._reply.value), most) for written, most in replies)
        self._advance = max(_ADVANCE * min(*lengths, _LONGEST_REPLY) - _RESERVE, 0)

    def on_reply(self, tokens: int) -> None:
        """Takes one that the model has ended."""
        self._reply.add(tokens)

    @property
    def affords_lane(self) -> bool:
        return self._funds >= _LEAST_FUNDS

    @property
    def affordable_tokens(self) -> int:
        """How much text the drafter may catch up on. Half of the funds are left for trying its guesses."""
        return self.tokens_for(self._funds / 2)

    def affordable_guesses(self, sequences: int) -> int:
        """A step risks a third of the funds, so that a good drafter outlasts some bad luck."""
        return max(int(self._funds / 3 / max(self._pass.value + self._guess.value * sequences, 1e-6)), 1)

    def tokens_for(self, steps: float) -> int:
        return int(steps / max(self._token.value, 1e-6))

    def prepay(self, tokens: int) -> None:
        """A sequence's own savings pay for catching up on these tokens."""
        self._prepaid_tokens += tokens

    def on_plain_step(self, load: Hashable, took_s: float, steps: int) -> None:
        """Takes a step or a run."""
        times = self._plain.setdefault(load, deque(maxlen=_PLAIN_SAMPLES))
        times.extend([(self._steps + steps - 1, took_s / steps)] * steps)
        self._use(load)

    def on_check(self, load: Hashable, took_s: float, guesses: int) -> float:
        """Takes the model's time in a step that was sent alone. Returns what such a step loses against a plain one."""
        self._use(load)
        # A rank records each shape of step when it first runs it.
        if (load, guesses) in self._shapes and self.knows(load, _COMPARABLE_STEPS):
            self._guess.add(max(took_s / self._plain_s - 1, 0) / (guesses + 1))
        self._shapes.add((load, guesses))
        lost = self._guess.value * (guesses + 1)
        self._step_s = took_s / (1 + lost)
        return lost

    def on_drafts(self, drafts: pb.Drafts) -> float:
        """Returns what they cost."""
        if not (step_s := self._step_s or self._plain_s):
            return self._pass.value * drafts.passes + self._token.value * drafts.caught_up_tokens
        cost, tokens = 0.0, drafts.caught_up_tokens
        if (passes := drafts.passes - bool(tokens)) > 0:
            cost = passes * self._pass.add(max(drafts.seconds - drafts.catch_up_s, 0) / step_s / passes)
        if tokens:
            took, prepaid = self._surcharge * drafts.catch_up_s / step_s, min(self._prepaid_tokens, tokens)
            self._prepaid_tokens -= prepaid
            if self._is_cold:
                took, self._is_cold = min(took, self._pass.value + self._token.value * tokens / 2), False
            # A short pass takes as long as reading the weights, which says nothing about the cost of a token.
            each = self._token.add(took / tokens) if tokens >= 32 else self._token.value
            cost += min(took, 2 * self._pass.value + each * tokens) * (1 - prepaid / tokens)
        return cost

    def settle(self, took_s: float, saved: float, cost: float, steps: int) -> None:
        """Call this last for every step or run, with or without drafts."""
        self._steps, self._step_s = self._steps + steps, 0
        self._credit = min(self._credit + _TRUSTED_SHARE * saved - cost, _MOST_CREDIT)
        if self._credit < 0 and self._plain_s:
            self._credit = min(self._credit + _ALLOWANCE * took_s / self._plain_s, 0)
        # Another guess takes a pass, a check and a round trip, and one that has been made has yet to be checked.
        can_go_on = not cost or self._funds > self._pass.value + 4 * self._guess.value
        self.is_paying = self._credit >= 0 or (self.is_paying and can_go_on)
        if saved or cost:
            self._speedup = max(self._speedup + ((1 + saved) / (1 + max(cost, 0)) - self._speedup) / 32, 1)

    @property
    def _funds(self) -> float:
        return self._credit + self._advance

    def _use(self, load: Hashable) -> None:
        if len(times := self._plain.get(load, ())) == _PLAIN_SAMPLES:
            self._plain_s = median_low(took_s for _, took_s in times)
