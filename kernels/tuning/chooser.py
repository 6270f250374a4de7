"""Finds the fastest right candidate of a case at each size."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from phalanx.kernels.tuned import TunedOps
from phalanx.kernels.tuning.examiner import Examiner
from phalanx.kernels.tuning.menus import Candidate, Case
from phalanx.kernels.tuning.timer import Timer
from phalanx.kernels.tuning.workload import OpCall, Workload
from phalanx.protos import shard_pb2 as pb

OWN_WORK = "timing"
"""Stands for a candidate's name in the path of all else that runs: making inputs, the default, and the reference."""

_MARGIN = 0.03
"""What a candidate must save of the default's time, beyond the noise."""
_KEEPING_MARGIN = 0.02
"""The winner of the size before goes on if it is this close to the best, so that ranges are few."""
_USUAL_TOKENS = 32


class Supervisor(Protocol):
    def has_time(self) -> bool: ...

    def trying(self, path: str) -> AbstractContextManager[None]:
        """Surrounds whatever runs a kernel. If that raises, the exception ends here, and the path is passed over.

        Only WrongDefault goes on.
        """


class Point(NamedTuple):
    """A call of a workload, and the size that it asks its case for."""

    size: int
    workload: Workload
    tokens: int


@dataclass(frozen=True)
class Survey:
    case: Case
    points: Sequence[Point]
    """By rising size."""
    step_bytes: float
    """About what the case reads in a step, which is a measure of that step's time."""


class _Speed(NamedTuple):
    seconds: float
    noise_s: float

    @classmethod
    def of(cls, times: Sequence[float]) -> "_Speed":
        low, median, high = statistics.quantiles(times, n=4, method="inclusive")
        return cls(median, high - low)

    def beats(self, other: "_Speed") -> bool:
        return self.seconds + max(self.noise_s, other.noise_s) < (1 - _MARGIN) * other.seconds


def survey(ops: TunedOps, workloads: Sequence[Workload], supervisor: Supervisor) -> list[Survey]:
    """The cases that the workloads reach, those that take most of a step first. It runs no candidate."""
    points: dict[Case, dict[int, Point]] = {}
    step_bytes: dict[Case, float] = {}
    for workload in workloads:
        if (path := f"{workload.op}/{OWN_WORK}") in ops.menus.passed_over:
            continue
        with supervisor.trying(path):
            for tokens in workload.sizes:
                call = workload.call(tokens)
                if asked := ops.menus.probe(call.run):
                    case, size = asked
                    points.setdefault(case, {}).setdefault(size, Point(size, workload, tokens))
                    if tokens <= _USUAL_TOKENS or case not in step_bytes:
                        step_bytes[case] = max(step_bytes.get(case, 0), workload.layers * call.moved_bytes)
        workload.release()
    found = [Survey(case, [own[size] for size in sorted(own)], step_bytes[case]) for case, own in points.items()]
    return sorted(found, key=lambda each: -each.step_bytes)


class Chooser:
    """Works on one case. `menus.choices` must be empty meanwhile, so that whatever is not forced is a default."""

    def __init__(self, ops: TunedOps, found: Survey, supervisor: Supervisor) -> None:
        self._ops, self._case, self._points, self._supervisor = ops, found.case, found.points, supervisor
        self._default, *self._others = ops.menus.offers[found.case]
        # A CPU's tokens never depend on the batch.
        self._is_exact = ops.deterministic or ops.name == "cpu"

    def choose(self, timer: Timer, graph_tokens: int) -> pb.Choice:
        """A size that there was no time for keeps the default."""
        choice, winner = pb.Choice(), self._default
        for before, point in self._spans():
            won = None
            if self._supervisor.has_time() and self._own_path(point) not in self._ops.menus.passed_over:
                won = self._compete(point, before, winner, timer, point.tokens <= graph_tokens)
            choice.is_partial |= won is None
            winner, timings = (won[0], [won[1]]) if won else (self._default, [])
            if not choice.ranges or choice.ranges[-1].candidate != winner.name:
                choice.ranges.add(candidate=winner.name)
            choice.ranges[-1].largest = point.size
            choice.ranges[-1].timings.extend(timings)
        self._release()
        return choice

    def verify(self, choice: pb.Choice) -> None:
        """Checks the winners of another rank or an earlier start, which also compiles them.

        The default is checked where it won too, because it may be wrong on this rank's card alone.
        """
        checked = set()
        for before, point, candidate in self._uses(choice):
            checked.add(point)
            for tokens in (point.tokens, *_lower_end(before, point)):
                self._check_at(point, tokens, candidate)
        for point in self._points:
            if point not in checked and self._own_path(point) not in self._ops.menus.passed_over:
                with self._supervisor.trying(self._own_path(point)):
                    self._examiner(point, point.workload.call(point.tokens))
        self._release()

    def compile(self, choice: pb.Choice) -> None:
        """Runs each winner at both ends of its sizes."""
        menus = self._ops.menus
        for before, point, candidate in self._uses(choice):
            with self._supervisor.trying(self._case.path(candidate)), menus.forcing(candidate, self._case):
                for tokens in (point.tokens, *_lower_end(before, point)):
                    # Reading a value waits for the device, whose errors must come while the path is announced.
                    point.workload.call(tokens).run()[0, 0].item()
        self._release()

    def _compete(
        self, point: Point, before: Point | None, previous: Candidate, timer: Timer, is_replayed: bool
    ) -> tuple[Candidate, pb.Timing] | None:
        speeds: dict[str, _Speed] = {}

        def time(candidate: Candidate) -> _Speed:
            times, result = timer.measure(examiner.forced(candidate), is_replayed)
            examiner.compare(candidate, result)
            return _Speed.of(times)

        with self._supervisor.trying(self._own_path(point)):
            call = point.workload.call(point.tokens)
            examiner = self._examiner(point, call)
            speeds[self._default.name] = time(self._default)
        if not (usual := speeds.pop(self._default.name, None)):
            return None
        rivals = [each for each in self._others if self._is_allowed(each, point.size)]
        for candidate in rivals:
            if not self._supervisor.has_time():
                return None
            with self._supervisor.trying(self._case.path(candidate)):
                examiner.check(candidate)
                speeds[candidate.name] = time(candidate)

        def rank(candidate: Candidate) -> float:
            return speeds[candidate.name].seconds * (1 - _KEEPING_MARGIN * (candidate is previous))

        leaders = [each for each in rivals if each.name in speeds and speeds[each.name].beats(usual)]
        for candidate in sorted(leaders, key=rank):
            is_confirmed = False
            # The best of several is often only the luckiest, and clocks drift. So a winner must win again.
            with self._supervisor.trying(self._case.path(candidate)):
                speed, usual = time(candidate), time(self._default)
                is_confirmed = speed.beats(usual)
            if is_confirmed and all(self._check_at(point, tokens, candidate) for tokens in _lower_end(before, point)):
                return candidate, _timing(point, call, candidate, speed, usual)
            if not self._supervisor.has_time():
                return None
        return self._default, _timing(point, call, self._default, usual, usual)

    def _check_at(self, point: Point, tokens: int, candidate: Candidate) -> bool:
        """Whether the candidate is right for that many tokens, or would never get them."""
        examiner, is_right = None, False
        with self._supervisor.trying(self._own_path(point)):
            call = point.workload.call(tokens)
            asked = self._ops.menus.probe(call.run)
            if not (asked and asked[0] == self._case and asked[1] in candidate.sizes):
                return True
            examiner = self._examiner(point, call)
        if examiner and self._case.path(candidate) not in self._ops.menus.passed_over:
            with self._supervisor.trying(self._case.path(candidate)):
                examiner.check(candidate)
                is_right = True
        return is_right

    def _examiner(self, point: Point, call: OpCall) -> Examiner:
        return Examiner(self._ops, self._case, call, self._is_exact, point.workload.paths(self._case))

    def _is_allowed(self, candidate: Candidate, size: int) -> bool:
        return self._ops.menus.allows(self._case, candidate, size) and (candidate.invariant or not self._is_exact)

    def _spans(self) -> Iterator[tuple[Point | None, Point]]:
        return zip([None, *self._points], self._points, strict=False)

    def _uses(self, choice: pb.Choice) -> Iterator[tuple[Point | None, Point, Candidate]]:
        """The points that the choice does not leave to the default."""
        for before, point in self._spans():
            name = next((each for each in choice.ranges if point.size <= each.largest), choice.ranges[-1]).candidate
            for candidate in self._others:
                if candidate.name == name and self._ops.menus.allows(self._case, candidate, point.size):
                    yield before, point, candidate

    def _own_path(self, point: Point) -> str:
        return f"{point.workload.op}/{OWN_WORK}"

    def _release(self) -> None:
        for point in self._points:
            point.workload.release()


def _lower_end(before: Point | None, point: Point) -> list[int]:
    """The fewest tokens that a point stands for, unless they are its own. They fill a last tile only in part."""
    fewest = before.tokens + 1 if before else 2
    return [fewest] if fewest < point.tokens else []


def _timing(point: Point, call: OpCall, candidate: Candidate, speed: _Speed, usual: _Speed) -> pb.Timing:
    return pb.Timing(
        size=point.size,
        seconds=speed.seconds,
        default_seconds=usual.seconds,
        moved_bytes=call.moved_bytes,
        flops=call.flops,
        is_fp8=candidate.rounds_inputs,
    )
