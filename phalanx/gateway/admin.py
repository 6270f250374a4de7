"""Makes a change on every replica, and again on each that restarts or joins later."""

import asyncio
import contextlib
import copy
import functools
import secrets
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, TypeVar

from phalanx.errors import InvalidRequestError, NotFoundError, PhalanxError, UnavailableError
from phalanx.gateway.config import GatewayConfig
from phalanx.gateway.remote.fleet import Fleet
from phalanx.gateway.remote.replica import LinkedReplica
from phalanx.gateway.remote.replica_link import lacks_admin_key
from phalanx.gateway.routing.changes import ASLEEP_VALUE, ChangeSubject, Stock
from phalanx.gateway.versions import Versions
from phalanx.host.logs import log
from phalanx.protos import fleet_pb2 as pb
from phalanx.scheduler.api.fleet.changes import KINDS, other_contents
from phalanx.scheduler.frontend.variant import no_such_model
from phalanx.scheduler.group.events import WAKE_TAGS, SleepMode

T = TypeVar("T")
Targets = dict[LinkedReplica, Stock]

_SLEEP = ChangeSubject("sleep")
_POLL_S = 0.02
_CATCH_UP_POLL_S = 0.1
_FIRST_RETRY_S, _LAST_RETRY_S = 1, 60
_STAMP_SPREAD = 1 << 20


def _despite_caller(method: Callable[..., Coroutine[Any, Any, T]]) -> Callable[..., Coroutine[Any, Any, T]]:
    """A change that stopped halfway would leave the replicas different."""

    @functools.wraps(method)
    async def shielded(admin: "FleetAdmin", *arguments: Any, **options: Any) -> T:
        admin.tasks.add(task := asyncio.create_task(method(admin, *arguments, **options)))
        task.add_done_callback(admin.tasks.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(task)

    return shielded


class FleetAdmin:
    """A gateway's `Admin`. A balancer may repeat a call on another gateway, so a repeat succeeds, to the same end."""

    def __init__(self, fleet: Fleet, versions: Versions, config: GatewayConfig) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()
        self._fleet, self._versions = fleet, versions
        self._is_one_model = config.fleet.one_model
        # An update can wait long for open streams, so each kind of change has its own turn. Sleep goes first in a
        # catch-up, because a trainer may be waiting for the memory.
        self._turns = {kind: asyncio.Lock() for kind in KINDS}

    async def run(self) -> None:
        """Brings each replica up to date that has missed a change."""
        try:
            await asyncio.gather(*map(self._keep_catching_up, self._turns))
        finally:
            for task in self.tasks:
                task.cancel()

    @_despite_caller
    async def load_adapter(self, name: str, path: str, replace: bool = False, model: str = "") -> None:
        async with self._turns["adapter"]:
            await self._refresh()
            targets = self._of_model(model)
            for replica, stock in self._changeable().items():
                if name in stock.model[0] or (name in stock.adapters and replica not in targets):
                    raise InvalidRequestError(f"Another model has the name {name!r}; choose another.", "lora_name")
                is_repeat = self._fleet.changes.get(ChangeSubject("adapter", stock.model, name)).path == path
                if name in stock.adapters and not (replace or is_repeat):
                    raise InvalidRequestError(
                        f"An adapter named {name!r} is already loaded; set load_inplace to replace it.", "lora_name"
                    )
            await self._change("LoadAdapter", targets, pb.Change(kind="adapter", name=name, path=path))

    @_despite_caller
    async def unload_adapter(self, name: str) -> None:
        async with self._turns["adapter"]:
            await self._refresh()
            replicas, latest = self._changeable(), self._fleet.changes.latest
            models = {stock.model for stock in replicas.values() if name in stock.adapters}
            models |= {each.model for each in latest if (each.kind, each.name) == ("adapter", name)}
            if not (targets := {each: stock for each, stock in replicas.items() if stock.model in models}):
                raise NotFoundError(f"No replica has an adapter named {name[:256]!r}.", "lora_name")
            await self._change("UnloadAdapter", targets, pb.Change(kind="adapter", name=name))

    @_despite_caller
    async def update_weights(self, path: str, model: str = "") -> str:
        async with self._turns["weights"]:
            await self._refresh()
            return await self._change("UpdateWeights", self._of_model(model), pb.Change(kind="weights", path=path))

    @_despite_caller
    async def sleep(self, level: int = 1, mode: SleepMode = "wait") -> None:
        async with self._turns["sleep"]:
            was_asleep = all(stock.is_asleep for stock in self._changeable().values())
            _check_keys(self._changeable())
            with self._versions.falling_asleep():
                if mode == "abort":
                    self._fleet.fail_all(UnavailableError("The server was put to sleep."))
                # A replica that fell asleep before the others could not take over their streams.
                while mode == "wait" and self._fleet.has_prompts and not was_asleep:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_S)
                await self._refresh()
                await self._change(
                    "Sleep", self._changeable(), pb.Change(kind="sleep", value=ASLEEP_VALUE), level, mode
                )
            awake = [
                each for each in self._fleet.listed if each.told.state and not (each.stock and each.stock.is_asleep)
            ]
            if awake:
                raise UnavailableError(
                    f"The replica {awake[0].address} is starting, stopping or recovering, and still has its memory. "
                    "The others sleep; ask again."
                )

    @_despite_caller
    async def wake_up(self, tags: frozenset[str] = WAKE_TAGS) -> None:
        async with self._turns["sleep"]:
            await self._refresh()
            targets, latest = self._changeable(), self._fleet.changes.get(_SLEEP)
            # The tags are in the record, since the next call may reach another gateway.
            tags |= set(latest.woken_tags)
            sleeps = (any if latest.value else all)(stock.is_asleep for stock in targets.values())
            change = pb.Change(kind="sleep")
            if sleeps and tags < WAKE_TAGS:
                change = pb.Change(kind="sleep", value=ASLEEP_VALUE, woken_tags=sorted(tags))
            await self._change("WakeUp", targets, change)

    async def is_sleeping(self) -> bool:
        return self._versions.is_asleep

    def _changeable(self) -> Targets:
        if not (found := {replica: stock for replica in self._fleet.listed if (stock := replica.stock)}):
            raise UnavailableError("No replica can be changed now: all are down, starting or stopping.")
        return found

    def _of_model(self, model: str) -> Targets:
        replicas = self._changeable()
        names = [set(stock.model[0]) for stock in replicas.values()]
        if not (model or self._is_one_model or set.intersection(*names)):
            listed = ", ".join(sorted(set.union(*names)))
            raise InvalidRequestError(f"The request names no model, and this server has several: {listed}.", "model")
        if not (found := {each: stock for each, stock in replicas.items() if not model or model in stock.model[0]}):
            raise no_such_model(model, sorted(set.union(*names)))
        return found

    async def _refresh(self) -> None:
        """Afterwards, this gateway knows of every change that another has finished."""
        await asyncio.gather(*(each.refresh() for each in self._changeable()), return_exceptions=True)

    def _new_stamp(self) -> int:
        """Later than all that are known, whatever the gateways' clocks say, and unlike another gateway's next."""
        known = [each.stamp for each in self._fleet.changes.latest.values()]
        known += [stamp for replica in self._fleet.listed for stamp in replica.under_way.values()]
        # The number after each stamp is kept for `_agree`.
        return max([time.time_ns(), *known]) + 2 + secrets.randbelow(_STAMP_SPREAD)

    async def _change(self, method: str, targets: Targets, change: pb.Change, level: int = 0, mode: str = "") -> str:
        """Returns the value that the change gave. A replica that is lost meanwhile gets the change when it is back."""
        _check_keys(targets)
        change.stamp, subjects, calls = self._new_stamp(), {}, []
        for replica, stock in targets.items():
            request = pb.MakeChangeRequest(change=change, sleep_level=level, sleep_mode=mode)
            if change.kind != "sleep":
                request.change.served_names[:], request.change.text_id = stock.model
            if change.kind == "weights":
                replaced = self._fleet.changes.replaced_by_update(stock.model, targets.values())
                request.change.replaced_weights_ids[:] = replaced
            subject = subjects[replica] = ChangeSubject.of(request.change)
            if subject not in replica.missed:
                request.is_on_time = True
                replica.asked.add(subject)
            calls.append(_call(replica, request))
        log.info("Changing the replicas", change=method, replicas=len(targets))
        try:
            outcomes = dict(zip(targets, await asyncio.gather(*calls), strict=True))
        finally:
            for replica, subject in subjects.items():
                replica.asked.discard(subject)
            self._fleet.screen_again()
        if any(self._fleet.changes.get(subject).stamp > change.stamp for subject in subjects.values()):
            # Not a 503, which a balancer would repeat, and so undo the later change.
            raise InvalidRequestError("A later change, made through another gateway, has replaced this one.")
        errors = {each: outcome for each, outcome in outcomes.items() if isinstance(outcome, PhalanxError)}
        values = {each: subjects[each].value_in(now) for each, now in outcomes.items() if isinstance(now, Stock)}
        if not values:
            raise max(errors.values(), key=lambda error: isinstance(error, InvalidRequestError))
        if not change.path:
            values = dict.fromkeys(values, change.value)
        agreed = {
            subject: self._agree(subject, [value for each, value in values.items() if subjects[each] == subject])
            for subject in {subjects[each] for each in values}
        }
        errors |= {each: other_contents(change.path) for each in values if values[each] != agreed[subjects[each]]}
        for replica, error in errors.items():
            log.warning(f"A replica has missed a change: {error}", replica=replica.address, change=method)
        for replica, error in errors.items():
            if isinstance(error, InvalidRequestError):
                made = len(targets) - len(errors)
                raise InvalidRequestError(
                    f"{made} of {len(targets)} replicas changed, but not {replica.address}: {error}"
                )
        return next(iter(agreed.values()))

    def _agree(self, subject: ChangeSubject, values: list[str]) -> str:
        """If replicas found different contents at a path, the most common become a change of their own."""
        (value, _), *others = Counter(values).most_common()
        if others:
            change = copy.deepcopy(self._fleet.changes.get(subject))
            change.stamp, change.value = change.stamp + 1, value
            self._fleet.changes.learn([change])
            self._fleet.screen_again()
        return value

    async def _keep_catching_up(self, kind: str) -> NoReturn:
        retries: dict[tuple[str, int], tuple[float, float]] = {}
        """By run id and stamp: when to try next, and how long that wait was."""

        def due() -> list[tuple[LinkedReplica, pb.Change]]:
            nonlocal retries
            lacking = [
                (replica, self._fleet.changes.get(each))
                for replica in self._fleet.listed
                for each in (*(replica.lacking if replica.stamps is not None else ()), *replica.missed)
                if each.kind == kind
            ]
            retries = {key: retries.get(key, (0, 0)) for key in ((r.told.run_id, each.stamp) for r, each in lacking)}
            # Each replica gets one change at a time, and first those that hold it back.
            now = time.monotonic()
            return list({r: each for r, each in lacking if retries[r.told.run_id, each.stamp][0] <= now}.items())

        async def attempt(replica: LinkedReplica, change: pb.Change) -> None:
            key = replica.told.run_id, change.stamp
            wait_s = min(max(2 * retries.get(key, (0, 0))[1], _FIRST_RETRY_S), _LAST_RETRY_S)
            is_worth_another = await _catch_up(replica, change)
            retries[key] = time.monotonic() + wait_s if is_worth_another else float("inf"), wait_s

        while True:
            await asyncio.sleep(0 if due() else _CATCH_UP_POLL_S)
            if due():
                async with self._turns[kind]:
                    await asyncio.gather(*(attempt(*each) for each in due()))


def _check_keys(targets: Targets) -> None:
    """A replica with another key is found before any has changed."""
    for replica in targets:
        if replica.stamps is None:
            raise lacks_admin_key(replica.address)


async def _call(replica: LinkedReplica, request: pb.MakeChangeRequest) -> Stock | PhalanxError:
    try:
        await replica.link.make_change(request)
        return await replica.refresh()
    except PhalanxError as error:
        # A change that failed may have left a mark too.
        with contextlib.suppress(UnavailableError):
            await replica.refresh()
        return error


async def _catch_up(replica: LinkedReplica, change: pb.Change) -> bool:
    """Returns whether another try could work, if this one has not."""
    subject, fields = ChangeSubject.of(change), {"replica": replica.address, "change": change.kind}
    was_behind = subject in replica.missed
    if isinstance(error := await _call(replica, pb.MakeChangeRequest(change=change)), Stock):
        if was_behind:
            log.info("A replica has caught up with a change", **fields)
        return True
    is_lost_adapter = change.kind == "adapter" and replica.stock and subject not in replica.missed
    cost = f"lacks the adapter {change.name!r}" if is_lost_adapter else "takes no calls"
    log.error(f"A replica cannot catch up with a change, and {cost}: {error}", **fields)
    return str(error) != str(other_contents(change.path))
