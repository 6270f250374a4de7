"""Finds the ranks that have become slow, and decides when the next canary is due.

A step's time depends on its batch, and rank 0 also samples. So steps only raise a suspicion. The verdict comes from
canaries, whose work is always the same.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median, median_low

from phalanx.scheduler.group import notes
from phalanx.scheduler.group.members.shard_view import ShardView

_SLOW = 3
_NORMAL = 2
"""Both are multiples of a rank's usual time against its peers. Sharing busy cores unevenly costs up to `_NORMAL`."""
_LEAST_DELAY_S = 0.002
"""A shorter delay may be no more than a wake-up or a cold cache."""
_CANARY_SHARE = 0.01
"""Canaries that would take more of the time than this come less often, but at least every second interval."""
_VERDICT_S = 6
_VERDICT_CANARIES = 5
_INQUIRY_GAP_S = 0.5
_WATCH_GAP_S = 5
_SAMPLE_GAP_S = 0.1
_SAMPLES, _SLOW_SAMPLES = 10, 7


class _UsualShares:
    """Slices and hardware can be uneven, so the first samples set each rank's usual time against its peers'."""

    def __init__(self, learns_from: int) -> None:
        self._learns_from = learns_from
        self._shares: list[list[float]] = []

    def growth(self, times: Sequence[float], limits: Sequence[float] = ()) -> list[float]:
        """For each rank, how many times its usual share it took, up to its limit."""
        peers = [median([*times[:rank], *times[rank + 1 :]]) for rank in range(len(times))]
        shares = [own / theirs for own, theirs in zip(times, peers, strict=True)]
        # A rank that is as quick as its peers holds nobody up, however much quicker it used to be.
        usual = [max(median_low(column), 1) for column in zip(*self._shares or [shares], strict=True)]
        expected = [theirs * share for theirs, share in zip(peers, usual, strict=True)]
        growth = [own / due if own - due > _LEAST_DELAY_S else 1 for own, due in zip(times, expected, strict=True)]
        if limits:
            growth = list(map(min, growth, limits))
        if len(self._shares) < self._learns_from and max(growth) < _NORMAL:
            self._shares.append(shares)
        return growth


@dataclass
class _UsualPace:
    quickest_canaries_s: list[float]
    is_warm: bool = False
    canaries: _UsualShares = field(default_factory=lambda: _UsualShares(5))
    steps: _UsualShares = field(default_factory=lambda: _UsualShares(20))
    step_s: dict[int, float] = field(default_factory=dict)
    """The recent time of a whole step, by the bit length of its number of tokens."""


@dataclass
class _Evidence:
    steps: deque[bool] = field(default_factory=lambda: deque(maxlen=_SAMPLES))
    """Whether the rank was slow in each of the last sampled steps."""
    canaries: list[float] = field(default_factory=list)
    """The growth in each of the latest canaries that speak against the rank's present mark."""
    since: float = 0

    @property
    def has_slow_steps(self) -> bool:
        return sum(self.steps) >= _SLOW_SAMPLES


class Pace:
    def __init__(self, interval_s: float) -> None:
        self.sample_at = math.inf
        """When `on_step` next wants a step."""
        self._interval_s = interval_s
        self._known: dict[Hashable, _UsualPace] = {}
        self._usual = _UsualPace([])
        self._is_mixed = False
        self._members: Sequence[ShardView] = ()
        self._evidence: list[_Evidence] = []
        self._whole_steps = _Evidence()
        self._canary_at = math.inf

    def open(self, members: Sequence[ShardView], hardware: Sequence[Hashable], now: float) -> None:
        """A group begins to serve, and its first canary is due. `hardware` has what decides each rank's speed."""
        self._usual = self._known.setdefault(tuple(hardware), _UsualPace([math.inf] * len(members)))
        self._is_mixed = len(set(hardware)) > 1
        for shard in self._members:
            shard.is_slow &= len(members) > 1 and shard in members
        self._members, self._evidence, self._whole_steps = [*members], [_Evidence() for _ in members], _Evidence()
        self._canary_at = now if self._interval_s else math.inf
        self.sample_at = self._canary_at if len(members) > 1 else math.inf

    def take_canary(self, now: float) -> bool:
        """Whether to run a canary now. No other is due until `on_canary` has had that one."""
        if is_due := now >= self._canary_at:
            self._canary_at = math.inf
        return is_due

    def hurry(self, now: float) -> None:
        """Brings the next canary forward, unless one is running or there are none."""
        if self._canary_at < math.inf:
            self._canary_at = now

    def on_step(self, compute_s: Sequence[float], tokens: int, took_s: float, now: float) -> None:
        """Brings the next canary forward if a rank seems slow, or, where ranks cannot tell, if all steps do."""
        self.sample_at = now + _SAMPLE_GAP_S
        if all(compute_s):
            for evidence, growth in zip(self._evidence, self._usual.steps.growth(compute_s), strict=True):
                evidence.steps.append(growth >= _SLOW)
            pairs = zip(self._evidence, self._members, strict=True)
            is_news = any(each.has_slow_steps and not (each.canaries or member.is_slow) for each, member in pairs)
        else:
            usual_s = self._usual.step_s.get(size := tokens.bit_length(), took_s)
            self._usual.step_s[size] = usual_s + (took_s - usual_s) / 50
            self._whole_steps.steps.append(took_s >= _NORMAL * usual_s)
            if is_news := self._whole_steps.has_slow_steps:
                self._whole_steps.steps.clear()
                self.sample_at = now + _WATCH_GAP_S
        if is_news:
            self.hurry(now)

    def on_canary(self, times: Sequence[float], now: float) -> Iterator[notes.Note]:
        if not all(times):
            # These ranks run no canary, so nothing could confirm what their steps suggest.
            self.sample_at = math.inf
        elif len(times) > 1:
            if not (usual := self._usual).is_warm:
                # The first canary also compiles kernels and touches new pages, so a second one sets the usual times.
                usual.is_warm, self._canary_at = True, now
                return
            usual.quickest_canaries_s = quickest = list(map(min, usual.quickest_canaries_s, times))
            # Noise in the first samples can hide that hardware differs. There a rank must also be slower than it was.
            limits = [own / best for own, best in zip(times, quickest, strict=True)] if self._is_mixed else ()
            for rank, growth in enumerate(usual.canaries.growth(times, limits)):
                yield from self._weigh(rank, growth, now)
        gap_s = longest_s = min(max(self._interval_s, max(times) / _CANARY_SHARE), 2 * self._interval_s)
        if any(evidence.canaries for evidence in self._evidence):
            gap_s = max(_INQUIRY_GAP_S, 3 * max(times))
        elif any(member.is_slow for member in self._members):
            gap_s = max(_WATCH_GAP_S, 20 * max(times))
        self._canary_at = now + min(gap_s, longest_s)

    def _weigh(self, rank: int, growth: float, now: float) -> Iterator[notes.Note]:
        member, evidence = self._members[rank], self._evidence[rank]
        canaries = evidence.canaries
        if not (growth < _NORMAL if member.is_slow else growth >= _SLOW or evidence.has_slow_steps):
            canaries.clear()
            return
        evidence.since = evidence.since if canaries else now
        canaries.append(growth)
        ratio = median(canaries)
        if member.is_slow:
            if len(canaries) >= _VERDICT_CANARIES:
                member.is_slow, self._evidence[rank] = False, _Evidence()
                yield notes.NoLongerSlow(rank=rank)
        elif ratio < _NORMAL and len(canaries) >= 3:
            # The batch explains the slow steps. They must not keep canaries running.
            self._evidence[rank], self.sample_at = _Evidence(), now + self._interval_s
        elif len(canaries) >= _VERDICT_CANARIES and now - evidence.since >= _VERDICT_S:
            member.is_slow, self._evidence[rank] = True, _Evidence()
            message = f"Rank {rank} ({member.address}) is slow: it takes {ratio:.1f} times its usual time"
            yield notes.Slow(message=f"{message} against its peers", rank=rank, ratio=round(ratio, 1))
