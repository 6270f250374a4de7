"""The fleet's latest changes, as the replicas' records give them, and which a replica lacks. No I/O and no clock."""

import copy
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from phalanx.protos import fleet_pb2 as pb
from phalanx.scheduler.api.fleet.changes import without_old_unloads

ASLEEP_VALUE = "asleep"
_MOST_REPLACED = 1024

ModelKey = tuple[tuple[str, ...], str]
"""A model's served names and its text id. Neither changes with an update."""
EVERY_MODEL: ModelKey = (), ""


class ChangeSubject(NamedTuple):
    """What a change is about. A later change with the same subject replaces an earlier one."""

    kind: str
    model: ModelKey = EVERY_MODEL
    name: str = ""

    @classmethod
    def of(cls, change: pb.Change) -> "ChangeSubject":
        return cls(change.kind, (tuple(change.served_names), change.text_id), change.name)

    def value_in(self, stock: "Stock") -> str:
        if self.kind == "sleep":
            return ASLEEP_VALUE * stock.is_asleep
        return stock.weights_id if self.kind == "weights" else stock.adapters.get(self.name, "")


class Stock(NamedTuple):
    """What a replica has."""

    model: ModelKey
    first_weights_id: str
    weights_id: str
    adapters: Mapping[str, str]
    """Digests, by name."""
    is_asleep: bool
    stamps: Mapping[ChangeSubject, int]
    """Of the changes in its record."""
    under_way: Collection[ChangeSubject]


class FleetChanges:
    """It remembers a change after the replicas that had it are gone, and so can give it to their successors."""

    def __init__(self, takes_upgrades: bool) -> None:
        self.latest: dict[ChangeSubject, pb.Change] = {}
        self._takes_upgrades = takes_upgrades

    def learn(self, changes: Iterable[pb.Change]) -> bool:
        """Returns whether any was news."""
        by_subject = ((ChangeSubject.of(change), change) for change in changes)
        if news := {subject: each for subject, each in by_subject if each.stamp > self.get(subject).stamp}:
            # A part of a message would keep the whole message in memory.
            self.latest = without_old_unloads(self.latest | copy.deepcopy(news))
        return bool(news)

    def get(self, subject: ChangeSubject) -> pb.Change:
        """Its stamp is 0 if there has been none."""
        return self.latest.get(subject) or pb.Change()

    def has_loaded(self, name: str) -> bool:
        return any(each.name == name and each.value for each in self.latest.values())

    def has_unloaded(self, model: ModelKey, name: str) -> bool:
        change = self.latest.get(ChangeSubject("adapter", model, name))
        return change is not None and not change.value

    def replaced_by_update(self, model: ModelKey, stocks: Collection[Stock]) -> list[str]:
        """The weights that an update of these replicas and all earlier updates replace. The oldest drop out."""
        earlier = self.get(ChangeSubject("weights", model))
        own = [each for stock in stocks if stock.model == model for each in (stock.first_weights_id, stock.weights_id)]
        newest_first = dict.fromkeys((*own, earlier.value, *earlier.replaced_weights_ids))
        return list(filter(None, newest_first))[:_MOST_REPLACED]

    def lacking(self, stock: Stock) -> list[ChangeSubject]:
        """Those whose latest change is for this replica, and not in its record."""
        return [
            subject
            for subject, change in self.latest.items()
            if subject.model in (EVERY_MODEL, stock.model)
            and stock.stamps.get(subject, 0) < change.stamp
            and subject not in stock.under_way
            and not self._is_upgrade(subject, stock)
        ]

    def _is_upgrade(self, subject: ChangeSubject, stock: Stock) -> bool:
        if not self._takes_upgrades or subject.kind != "weights" or subject in stock.stamps:
            return False
        change = self.latest[subject]
        return stock.first_weights_id not in (change.value, *change.replaced_weights_ids)
