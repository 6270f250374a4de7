"""Gives engines turns on the same prompts, so that the machine's drift falls on all of them alike."""

import math
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from benchmarks.comparison.engines import Engine
from benchmarks.comparison.limits import Limits, measure_limits
from benchmarks.comparison.report import PEERS, Rates
from benchmarks.comparison.workloads import ONE, WORKLOADS, tokens_of
from phalanx.bench.summary import span_s

_HEAT_SHARE = 8
"""A heat is a turn with this many times fewer tokens in and out. It warms an engine up, and shows who is close."""
_CLOSE = 0.75
"""A peer that is slower than this share of the best peer, in its heats and in its first turn, takes no more turns.

The first turn alone settles it for a peer that is behind by as much again.
"""
_LONGEST_LONE_TURN_S = 30
"""Under a time limit, the heats alone rule out a peer whose turn would last longer."""
_LIMITS_EVERY_S = 20


@dataclass
class Contest:
    """Some engines, and one workload. In a round each engine takes a turn."""

    running: dict[str, Engine]
    work: str
    far_behind: set[str] = field(default_factory=set)
    rounds: int = 0
    spent_s: float = 0
    next_s: float = 0
    """How long the next round is likely to take."""

    async def run_heat(self, has_time_limit: bool) -> None:
        requests, prompt, output_len, temperature = WORKLOADS[self.work]

        def heat_prompts() -> list[str]:
            return ["".join(f" {word}" for word in _start_of(prompt().split())) for _ in range(requests)]

        seconds, names = dict[str, float](), list(self.running)
        # A peer may have been slow only because it was cold, so it gets a second chance.
        for _ in range(2):
            prompts = heat_prompts()
            for name in names:
                traces = await self.running[name](prompts, max(output_len // _HEAT_SHARE, 1), temperature)
                seconds[name] = min(span_s(traces), seconds.get(name, math.inf))
            names = _far_behind(seconds)
        self.far_behind = set(names)
        for name in names:
            if has_time_limit and _HEAT_SHARE * seconds[name] > _LONGEST_LONE_TURN_S:
                print(f"{self.work}: {name}: left out, since the heats took {seconds}", file=sys.stderr)
                del self.running[name]

    async def run_round(self, rates: Rates) -> None:
        requests, prompt, output_len, temperature = WORKLOADS[self.work]
        prompts, input_lens = [prompt() for _ in range(requests)], None
        seconds, started = dict[str, float](), time.monotonic()
        for name, engine in list(self.running.items())[:: -1 if self.rounds % 2 else 1]:
            traces = await engine(prompts, output_len, temperature)
            input_lens = input_lens or [trace.prompt_tokens for trace in traces]
            done = [(trace.prompt_tokens, trace.output_tokens, trace.error) for trace in traces]
            if done != [(length, output_len, "") for length in input_lens]:
                raise SystemExit(f"{name} did other work than was asked: {done}")
            rates[name].setdefault(self.work, []).append(rate := tokens_of(self.work) / span_s(traces))
            print(f"{self.work}: {name}: {rate:.1f}", file=sys.stderr)
            seconds[name] = span_s(traces)
        pauses_s = time.monotonic() - started - sum(seconds.values())
        if not self.rounds:
            out = self.far_behind.intersection(_far_behind(seconds)).union(_far_behind(seconds, _CLOSE**2))
            # transformers takes as long as the others together, and is never close.
            for name in {"transformers", *out} & self.running.keys():
                del self.running[name]
        self.next_s = pauses_s + sum(map(seconds.__getitem__, self.running))
        self.rounds, self.spent_s = self.rounds + 1, self.spent_s + self.next_s


async def take_turns(contests: Sequence[Contest], rounds: int, deadline: float | None, rates: Rates) -> list[Limits]:
    """With a deadline, each contest has one round, and then they share the time evenly, whatever `rounds` is.

    Returns the machine's limits, as measured between the rounds.
    """

    def is_open(contest: Contest) -> bool:
        if deadline is None:
            # One request is quick, and its ratio is the closest.
            return contest.rounds < rounds * (3 if contest.work == ONE else 1)
        return not contest.rounds or time.monotonic() + contest.next_s < deadline

    for contest in contests:
        await contest.run_heat(deadline is not None)
    limits, measured_at = list[Limits](), 0.0
    while waiting := list(filter(is_open, contests)):
        if not limits or time.monotonic() - measured_at > _LIMITS_EVERY_S:
            limits.append(measure_limits())
            measured_at = time.monotonic()
        await min(waiting, key=lambda contest: contest.spent_s).run_round(rates)
    return limits


def _far_behind(seconds: dict[str, float], share: float = _CLOSE) -> list[str]:
    peers = {name: seconds[name] for name in PEERS if name in seconds}
    return [name for name, each in peers.items() if share * each > min(peers.values())]


def _start_of(words: list[str]) -> list[str]:
    return words[: max(len(words) // _HEAT_SHARE, 8)]
