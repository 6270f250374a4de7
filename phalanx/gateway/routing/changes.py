"""The changes that were made through this gateway, for replicas that restart or join later. No I/O and no clock."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

_MOST_UNLOADS = 1024
_MOST_REPLACED = 1024

ModelKey = tuple[tuple[str, ...], str]
"""A model's served names and its text id. Neither changes with an update."""


class Stock(NamedTuple):
    """What a replica has."""

    run_id: str
    model: ModelKey
    first_weights_id: str
    weights_id: str
    adapters: Mapping[str, str]
    """Digests, by name."""
    is_asleep: bool


class ChangeSubject(NamedTuple):
    """What a change is about. A later change with the same subject replaces an earlier one."""

    kind: str
    """sleep, weights or adapter"""
    model: ModelKey | None = None
    """None for sleep, which is for every model."""
    name: str = ""

    def value_in(self, stock: Stock) -> str:
        if self.kind == "sleep":
            return "asleep" * stock.is_asleep
        return stock.weights_id if self.kind == "weights" else stock.adapters.get(self.name, "")


@dataclass(eq=False)
class FleetChange:
    subject: ChangeSubject
    value: str
    """What `ChangeSubject.value_in` gives for a replica that has the change. Empty for a wake-up or an unload."""
    path: str = ""
    settled: dict[str, str] = field(default_factory=dict)
    """By run id: the value of each replica that needs no catching up."""


class FleetChanges:
    """A change is forgotten once a replica that had it is changed from elsewhere, so gateways never undo each other."""

    def __init__(self, takes_upgrades: bool) -> None:
        self._takes_upgrades = takes_upgrades
        self.under_way: set[ChangeSubject] = set()
        """What this gateway is changing now."""
        self._changes: dict[ChangeSubject, FleetChange] = {}
        self._replaced: dict[tuple[ModelKey, str], None] = {}
        """The weights that updates have replaced. A replica that starts with any others is an upgrade, and stays."""

    def record(self, change: FleetChange, before: Iterable[Stock] = ()) -> None:
        """`before` is what the replicas had until then."""
        self._changes.pop(change.subject, None)
        self._changes[change.subject] = change
        for stock in before if change.subject.kind == "weights" else ():
            for weights_id in (stock.weights_id, stock.first_weights_id):
                self._replaced.pop((stock.model, weights_id), None)
                self._replaced[stock.model, weights_id] = None
        while len(self._replaced) > _MOST_REPLACED:
            del self._replaced[next(iter(self._replaced))]
        unloads = [subject for subject, each in self._changes.items() if subject.kind == "adapter" and not each.value]
        for subject in unloads[:-_MOST_UNLOADS]:
            del self._changes[subject]

    def has_unloaded(self, model: ModelKey, name: str) -> bool:
        change = self._changes.get(ChangeSubject("adapter", model, name))
        return change is not None and not change.value

    def observe(self, stock: Stock) -> list[FleetChange]:
        """Call it whenever a replica's stock changes. Returns the changes that the replica has missed."""
        missed = []
        for subject, change in list(self._changes.items()):
            if subject.model not in (None, stock.model):
                continue
            value, settled = subject.value_in(stock), change.settled.get(stock.run_id)
            is_upgrade = subject.kind == "weights" and (stock.model, stock.first_weights_id) not in self._replaced
            if value == change.value or (settled is None and is_upgrade and self._takes_upgrades):
                change.settled[stock.run_id] = value
            elif settled is None:
                missed.append(change)
            elif value != settled and subject not in self.under_way:
                del self._changes[subject]
        return missed
