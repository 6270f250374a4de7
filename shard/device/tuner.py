"""A rank's part in choosing kernels: what it times, what it takes from disk or the scheduler, and what it reports."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from functools import cached_property

import torch

from phalanx.errors import ConfigError
from phalanx.host.logs import log
from phalanx.kernels.checks.subject import Subject
from phalanx.kernels.tuned import TunedOps
from phalanx.kernels.tuning.chooser import OWN_WORK, Chooser, Survey, survey
from phalanx.kernels.tuning.examiner import WrongDefault
from phalanx.kernels.tuning.store import ChoiceStore
from phalanx.kernels.tuning.timer import GpuTimer, Timer
from phalanx.kernels.tuning.workload import StepLimits
from phalanx.kernels.tuning.workloads import workloads
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.device import devices
from phalanx.shard.device.alarm import dying_after
from phalanx.shard.device.self_check import FailedChecks, explain, shorten
from phalanx.shard.reporter import Findings

_HANG_S = 30
"""A trial that takes this long ends the worker, since nothing else stops a kernel or a compiler."""
_MOST_RESERVED_S = 5
_LIMITS_PATH = f"limits/{OWN_WORK}"


class _Trials:
    """Keeps the time, and announces each trial, so that one which ends the worker can be blamed."""

    def __init__(self, ops: TunedOps, findings: Findings, budget_s: float = 0, raises: bool = False) -> None:
        """With `raises`, a failure also ends the epoch, because the other ranks may already use that candidate."""
        self._ops, self._findings, self._raises = ops, findings, raises
        self._started = self._counted = time.monotonic()
        self._budget_s, self._longest_s = budget_s, 0.0

    def has_time(self) -> bool:
        """Leaves room for one more trial, which may compile."""
        left_s = self._started + self._budget_s - time.monotonic()
        return left_s > min(self._longest_s, _MOST_RESERVED_S) and not self._findings.is_over

    @contextlib.contextmanager
    def trying(self, path: str) -> Iterator[None]:
        started = time.monotonic()
        if self._budget_s:
            # With each trial, so that a worker which dies has still used up its part of the budget.
            self._findings.spent_tuning(started - self._counted)
            self._counted = started
        self._findings.trying(path)
        try:
            with dying_after(_HANG_S):
                yield
        except Exception as error:
            if isinstance(error, WrongDefault) or self._is_broken_by(error):
                raise
            # Inputs that do not fit at one size may fit at the others.
            if not (path.endswith(OWN_WORK) and devices.is_out_of_memory(error)):
                reason = self._ops.menus.passed_over[path] = explain(error)
                self._findings.passed_over(path, reason)
                if self._raises:
                    raise
        self._findings.trying("")
        self._longest_s = max(self._longest_s, time.monotonic() - started)

    def _is_broken_by(self, error: Exception) -> bool:
        """A failed launch or capture is also a CUDA error, but it leaves the device usable."""
        if devices.is_sticky(error):
            try:
                devices.check(self._ops.device)
            except Exception:
                return True
        return False


class Tuner:
    def __init__(
        self,
        ops: TunedOps,
        subject: Subject,
        wanted: pb.Slice,
        machine: pb.Machine,
        graph_tokens: int,
        weight_bytes: int,
        draft: tuple[Subject, StepLimits] | None = None,
    ) -> None:
        """`draft` adds the cases of a draft model."""
        self.choices: dict[str, pb.Choice] = {}
        """Those that this rank has checked, or in a recovery only compiled."""
        self.card = pb.Card(name=machine.gpu_names[wanted.gpu] if wanted.gpu else machine.processor)
        self._ops, self._weight_bytes = ops, weight_bytes
        self._limits = StepLimits(
            wanted.max_num_batched_tokens, wanted.max_num_seqs, wanted.max_model_len, graph_tokens
        )
        self._subjects = [(subject, self._limits), *([draft] if draft else [])]
        cpu = () if wanted.gpu else (wanted.threads, wanted.instruction_set)
        self._circumstances = {**machine.versions, "card": self.card.name, "cpu": cpu, "graphs": graph_tokens}
        self._surveys: list[Survey] | None = None
        self._timer: Timer | None = None
        self._failed: dict[str, str] = {}
        """The paths of a wrong default. They are kept, because an abort may keep the scheduler from hearing of them."""

    def follow(self, subject: Subject, draft: tuple[Subject, StepLimits] | None) -> None:
        """Moves to another set of weights, so that the last one can be freed. The choices stay."""
        self._subjects = [(subject, self._limits), *([draft] if draft else [])]
        self._surveys = self._timer = None

    def prepare(self, tuning: pb.Tuning, findings: Findings) -> None:
        """In a load. Takes the scheduler's choices, and in a first start makes those that are missing.

        Raises FailedChecks if a default kernel is wrong.
        """
        if not self._failed:
            try:
                self._prepare(tuning, findings)
            except WrongDefault as wrong:
                self._fail(wrong)
        if self._failed:
            findings.trying("")
            raise FailedChecks(self._failed)

    def _prepare(self, tuning: pb.Tuning, findings: Findings) -> None:
        trials, started = _Trials(self._ops, findings, tuning.budget_s * tuning.may_time), time.monotonic()
        # A trial that raised in a join is still announced, and must not take the blame for a later fault.
        findings.trying("")
        self._take(tuning, trials)
        if tuning.may_time:
            cached = self._read_store(trials)
            timed = self._choose_the_rest(trials)
            findings.chose(self.choices, self.card)
            left = sum(not self._is_settled(found) for found in self._survey(trials))
            seconds = round(time.monotonic() - started, 2)
            log.info("Chose the kernels", timed=timed, cached=cached, left=left, seconds=seconds)
        # The scheduler has not heard of a failure that came as a standby, or after an abort.
        for path, reason in self._ops.menus.passed_over.items():
            if path not in tuning.passed_over:
                findings.passed_over(path, reason)
        self._use(self.choices)

    def adopt(self, tuning: pb.Tuning, findings: Findings) -> None:
        """In a join. From here on the rank has the scheduler's choices, and no others."""
        findings.chose({}, self.card)
        trials = _Trials(self._ops, findings, raises=True)
        try:
            self._take(tuning, trials)
        except WrongDefault as wrong:
            self._fail(wrong)
            for path, reason in self._failed.items():
                findings.failed(path, reason)
            raise
        self._use(tuning.choices)
        # So that the next start has the group's choices, whichever rank wrote last.
        for found in self._survey(trials) if tuning.may_time else ():
            if (choice := tuning.choices.get(str(found.case))) and not choice.is_from_cache:
                self._store.write(found, choice)

    def _fail(self, wrong: WrongDefault) -> None:
        self._failed = {path: shorten(str(wrong)) for path in wrong.paths if path not in self._ops.avoided}
        if not self._failed:
            raise ConfigError(
                f"The safe path of {min(wrong.paths)} is wrong too: {wrong}. "
                "The device or its libraries may be broken; run `phalanx doctor`."
            ) from wrong

    @cached_property
    def _store(self) -> ChoiceStore:
        return ChoiceStore(self._ops, self._circumstances)

    def _survey(self, trials: _Trials) -> list[Survey]:
        if self._surveys is None:
            found = [workload for each in self._subjects for workload in workloads(self._ops, *each)]
            self._surveys = survey(self._ops, found, trials)
        return self._surveys

    def _take(self, tuning: pb.Tuning, trials: _Trials) -> None:
        menus = self._ops.menus
        menus.choices = {}
        menus.passed_over.update(dict.fromkeys(tuning.passed_over, ""))
        new = {case: choice for case, choice in tuning.choices.items() if not _is_same(choice, self.choices.get(case))}
        for found in self._survey(trials) if new and (tuning.may_time or self._ops.compiles) else ():
            if choice := new.get(str(found.case)):
                chooser = Chooser(self._ops, found, trials)
                chooser.verify(choice) if tuning.may_time else chooser.compile(choice)
        self.choices |= new
        self._drop_failed()

    def _read_store(self, trials: _Trials) -> int:
        """A choice is checked again, because another card of the same kind may have made it."""
        self.card.MergeFrom(self._store.read_limits() or pb.Card())
        for found in self._survey(trials):
            if (case := str(found.case)) not in self.choices and (choice := self._store.read(found)):
                Chooser(self._ops, found, trials).verify(choice)
                choice.is_from_cache = True
                self.choices[case] = choice
        self._drop_failed()
        return sum(choice.is_from_cache for choice in self.choices.values())

    def _choose_the_rest(self, trials: _Trials) -> int:
        """Returns how many cases were timed. A case whose winner fails at a later shape has another turn."""
        timed: set[str] = set()
        while trials.has_time() and (found := self._next_open(trials, timed)) and (timer := self._open_timer(trials)):
            choice = Chooser(self._ops, found, trials).choose(timer, self._limits.graph_tokens)
            timed.add(case := str(found.case))
            if case not in self.choices or _count_timings(choice) > _count_timings(self.choices[case]):
                self.choices[case] = choice
            timed -= self._drop_failed()
            # At once, so that a crash loses no finished case.
            if case in self.choices:
                self._store.write(found, self.choices[case])
        self._timer = None
        return len(timed)

    def _next_open(self, trials: _Trials, timed: set[str]) -> Survey | None:
        unsettled = (found for found in self._survey(trials) if not self._is_settled(found))
        return next((found for found in unsettled if str(found.case) not in timed), None)

    def _is_settled(self, found: Survey) -> bool:
        choice = self.choices.get(str(found.case))
        return bool(choice and not choice.is_partial)

    def _open_timer(self, trials: _Trials) -> Timer | None:
        passed_over = self._ops.menus.passed_over
        if not self._timer and (path := f"timer/{OWN_WORK}") not in passed_over:
            with trials.trying(path):
                self._timer = new_timer(self._ops, self._weight_bytes)
        if self._timer and not self.card.bytes_per_s and _LIMITS_PATH not in passed_over:
            with trials.trying(_LIMITS_PATH):
                self.card.MergeFrom(self._timer.limits())
                self._store.write_limits(self.card)
        return self._timer

    def _drop_failed(self) -> set[str]:
        """Forgets each choice that names a candidate which is passed over, and returns their cases."""
        failed = {
            case
            for case, choice in self.choices.items()
            if any(
                f"{case.partition(' ')[0]}/{each.candidate}" in self._ops.menus.passed_over for each in choice.ranges
            )
        }
        self.choices = {case: choice for case, choice in self.choices.items() if case not in failed}
        return failed

    def _use(self, choices: Mapping[str, pb.Choice]) -> None:
        self._ops.menus.choices = {
            case: [(each.largest, each.candidate) for each in choice.ranges] for case, choice in choices.items()
        }
        # NCCL allocates outside torch, so it could not take what the workloads have left in torch's cache.
        if self._ops.device.type == "cuda" and self._surveys is not None:
            torch.cuda.empty_cache()


def new_timer(ops: TunedOps, weight_bytes: int) -> Timer:
    if ops.device.type == "cuda":
        return GpuTimer(ops.device, ops.dtype)
    from phalanx.kernels.cpu.ops import CpuOps
    from phalanx.kernels.cpu.timer import CpuTimer

    assert isinstance(ops, CpuOps)
    return CpuTimer(ops, weight_bytes)


def _is_same(choice: pb.Choice, other: pb.Choice | None) -> bool:
    def picks(choice: pb.Choice) -> list[tuple[int, str]]:
        return [(each.largest, each.candidate) for each in choice.ranges]

    return other is not None and picks(choice) == picks(other)


def _count_timings(choice: pb.Choice) -> int:
    return sum(len(each.timings) for each in choice.ranges)
