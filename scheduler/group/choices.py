"""The kernels that ranks chose by timing. Every rank with the same kind of card, and every replacement, gets them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import DeviceConfig
from phalanx.scheduler.group.faults import Cause, Fault
from phalanx.scheduler.group.members.shard_view import ShardView
from phalanx.scheduler.group.notes import PassedOver

BUDGET_S = 55
"""For all of a first start's loads together. The rest of a minute is for the collectives."""


def is_candidate(path: str) -> bool:
    """A candidate's path is "op/name". No path of the self-check has a slash."""
    return "/" in path


@dataclass(frozen=True)
class ChoiceTables:
    is_enabled: bool
    spent_s: float
    cards: Sequence[tuple[pb.Card, Mapping[str, pb.Choice]]]
    collectives: Mapping[str, pb.Choice]
    passed_over: Mapping[str, str]


class KernelChoices:
    """Ranks compute some matrices whole, such as a router's, and must get the same bits. So one choice binds all."""

    def __init__(self, flags: DeviceConfig) -> None:
        self.passed_over: dict[str, str] = {}
        """For each candidate that failed, why."""
        self._flags = flags
        self._cards: dict[str, pb.Card] = {}
        self._by_card: dict[str, dict[str, pb.Choice]] = {}
        self._collectives: dict[str, pb.Choice] = {}
        self._spent_s: dict[int, float] = {}
        """For each epoch, by the slowest rank."""
        self._has_served = False
        self._trying: list[str] = []

    def is_enabled(self, device: str) -> bool:
        wanted = device == "cuda" if self._flags.tune_kernels is None else self._flags.tune_kernels
        return wanted and self._flags.kernels != "reference"

    def tables(self, device: str) -> ChoiceTables:
        cards = [(card, dict(self._by_card[name])) for name, card in self._cards.items()]
        spent_s = sum(self._spent_s.values())
        return ChoiceTables(self.is_enabled(device), spent_s, cards, dict(self._collectives), dict(self.passed_over))

    def for_rank(self, machine: pb.Machine, gpu: str) -> pb.Tuning:
        return pb.Tuning(
            choices=self._by_card.get(_card_name(machine, gpu)),
            may_time=not self._has_served,
            budget_s=max(BUDGET_S - sum(self._spent_s.values()), 0),
            passed_over=sorted(self.passed_over),
        )

    def add_for_group(self, join: pb.Join, device: str) -> None:
        join.MergeFrom(pb.Join(group_choices=self._collectives))
        join.may_time_group = self.is_enabled(device) and not self._has_served

    def hear(self, status: pb.WorkerStatus, rank: int) -> Iterator[PassedOver]:
        if status.tuning_s:
            self._spent_s[status.epoch.number] = max(self._spent_s.get(status.epoch.number, 0), status.tuning_s)
        for path, reason in sorted(status.passed_over.items()):
            yield from self._pass_over(path, f"on rank {rank}, {reason}")

    def collect(self, members: Sequence[ShardView]) -> None:
        """Once all have loaded. Uneven shares give ranks different cases, and for each the lowest rank decides."""
        for member in members:
            if (status := member.beat.worker).choices:
                name = _card_name(status.machine, member.gpu)
                self._cards.setdefault(name, pb.Card()).MergeFrom(status.card)
                self._keep(self._by_card.setdefault(name, {}), status.choices)

    def settle(self, members: Sequence[ShardView]) -> None:
        """Once a group serves. From then on, open streams would wait for any timing."""
        self._has_served = True
        for member in members:
            self._keep(self._collectives, member.beat.worker.group_choices)

    def fence(self, statuses: Sequence[pb.WorkerStatus], epoch: pb.Epoch) -> None:
        """Keeps what each rank was running as that epoch ended."""
        self._trying = [status.trying or (status.checking if status.epoch == epoch else "") for status in statuses]

    def suspect(self, fault: Fault) -> str:
        """The candidate that ended the last group with this fault, if there is one.

        The candidate may be passed over already: all ranks try it at about one time, and each may end a group.
        """
        if not (fault.request_may_cause or fault.cause == Cause.TIMED_OUT):
            return ""
        paths = self._trying if fault.rank is None else self._trying[fault.rank : fault.rank + 1]
        return next(filter(is_candidate, paths), "")

    def blame(self, fault: Fault) -> Iterator[PassedOver]:
        if path := self.suspect(fault):
            yield from self._pass_over(path, f"its trial ended the group ({fault})")

    def _keep(self, table: dict[str, pb.Choice], found: Mapping[str, pb.Choice]) -> None:
        for case, choice in found.items():
            is_better = case not in table or (table[case].is_partial and not choice.is_partial)
            if is_better and self._is_usable(case, choice):
                table[case] = choice

    def _is_usable(self, case: str, choice: pb.Choice) -> bool:
        """A collective's candidate has one path for all collectives."""
        ops = case.partition(" ")[0], "collectives"
        return not any(f"{op}/{chosen.candidate}" in self.passed_over for chosen in choice.ranges for op in ops)

    def _pass_over(self, path: str, reason: str) -> Iterator[PassedOver]:
        if path in self.passed_over:
            return
        self.passed_over[path] = reason
        for table in (*self._by_card.values(), self._collectives):
            for case in [case for case, choice in table.items() if not self._is_usable(case, choice)]:
                del table[case]
        yield PassedOver(message=f"The kernel {path} failed, so no shard will choose it", path=path, reason=reason)


def _card_name(machine: pb.Machine, gpu: str) -> str:
    return machine.gpu_names.get(gpu, "") if gpu else machine.processor
