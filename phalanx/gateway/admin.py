"""Makes a change on every replica, and again on each that restarts or joins later."""

import asyncio
import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NoReturn, TypeVar

from phalanx.errors import InvalidRequestError, NotFoundError, PhalanxError, UnavailableError
from phalanx.gateway.config import GatewayConfig
from phalanx.gateway.remote.fleet import Fleet
from phalanx.gateway.remote.replica import LinkedReplica
from phalanx.gateway.routing.changes import ChangeSubject, FleetChange, Stock
from phalanx.gateway.versions import Versions
from phalanx.host.logs import log
from phalanx.protos import inference_pb2 as pb
from phalanx.scheduler.api.admin import WAKE_TAGS, SleepMode
from phalanx.scheduler.frontend.variant import no_such_model

T = TypeVar("T")
Targets = dict[LinkedReplica, Stock]

_SLEEP = ChangeSubject("sleep")
_POLL_S = 0.02
_CATCH_UP_POLL_S = 0.1
_FIRST_RETRY_S, _LAST_RETRY_S = 1, 60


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
    """A gateway's `Admin`. It calls the replicas with its own --admin-key."""

    def __init__(self, fleet: Fleet, versions: Versions, config: GatewayConfig) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()
        self._fleet, self._versions = fleet, versions
        self._key, self._is_one_model = config.server.admin_key or "", config.fleet.one_model
        # An update can wait long for open streams, so each kind of change has its own turn. Sleep goes first in a
        # catch-up, because a trainer may be waiting for the memory.
        self._turns = {kind: asyncio.Lock() for kind in ("sleep", "weights", "adapter")}
        self._woken = frozenset[str]()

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
            targets = self._of_model(model)
            for replica, stock in self._changeable().items():
                if name in stock.model[0] or (name in stock.adapters and replica not in targets):
                    raise InvalidRequestError(f"Another model has the name {name!r}; choose another.", "lora_name")
                if name in stock.adapters and not replace:
                    raise InvalidRequestError(
                        f"An adapter named {name!r} is already loaded; set load_inplace to replace it.", "lora_name"
                    )
            request = pb.LoadAdapterRequest(name=name, path=path, replace=True)
            await self._change(targets, "adapter", "LoadAdapter", request, name, path)

    @_despite_caller
    async def unload_adapter(self, name: str) -> None:
        async with self._turns["adapter"]:
            if not (targets := {each: stock for each, stock in self._changeable().items() if name in stock.adapters}):
                raise NotFoundError(f"No replica has an adapter named {name[:256]!r}.", "lora_name")
            await self._change(targets, "adapter", "UnloadAdapter", pb.UnloadAdapterRequest(name=name), name)

    @_despite_caller
    async def update_weights(self, path: str, model: str = "") -> str:
        async with self._turns["weights"]:
            request = pb.UpdateWeightsRequest(model_path=path)
            return await self._change(self._of_model(model), "weights", "UpdateWeights", request, path=path)

    @_despite_caller
    async def sleep(self, level: int = 1, mode: SleepMode = "wait") -> None:
        async with self._turns["sleep"]:
            was_asleep = all(stock.is_asleep for stock in self._changeable().values())
            with self._versions.falling_asleep():
                if mode == "abort":
                    self._fleet.fail_all(UnavailableError("The server was put to sleep."))
                # A replica that fell asleep before the others could not take over their streams.
                while mode == "wait" and self._fleet.has_prompts and not was_asleep:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_S)
                self._woken = frozenset()
                await self._change(self._changeable(), "sleep", "Sleep", pb.SleepRequest(level=level, mode=mode))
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
            # A replica that has joined meanwhile has not heard the earlier tags.
            self._woken |= tags
            await self._change(self._changeable(), "sleep", "WakeUp", pb.WakeUpRequest(tags=sorted(self._woken)))
            self._woken = frozenset() if self._woken >= WAKE_TAGS else self._woken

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

    async def _change(
        self, targets: Targets, kind: str, method: str, request: Any, name: str = "", path: str = ""
    ) -> str:
        """Returns the value that the change gave. A replica that is lost meanwhile gets the change when it is back."""
        # A replica with another key is found before any has changed.
        for outcome in (await self._call_all(list(targets), "IsSleeping", pb.IsSleepingRequest())).values():
            if isinstance(outcome, InvalidRequestError):
                raise outcome
        subjects = {
            each: _SLEEP if kind == "sleep" else ChangeSubject(kind, had.model, name) for each, had in targets.items()
        }
        log.info("Changing the replicas", change=method, replicas=len(targets))
        self._fleet.changes.under_way.update(subjects.values())
        try:
            outcomes = await self._call_all(list(targets), method, request)
        finally:
            self._fleet.changes.under_way.difference_update(subjects.values())
        errors = {each: outcome for each, outcome in outcomes.items() if isinstance(outcome, PhalanxError)}
        values = {each: subjects[each].value_in(now) for each, now in outcomes.items() if isinstance(now, Stock)}
        if not values:
            raise max(errors.values(), key=lambda error: isinstance(error, InvalidRequestError))
        agreed = {
            subject: Counter(value for each, value in values.items() if subjects[each] == subject).most_common(1)[0][0]
            for subject in {subjects[each] for each in values}
        }
        for subject, value in agreed.items():
            self._fleet.changes.record(FleetChange(subject, value, path), targets.values())
        errors |= {each: _differs(path) for each, value in values.items() if path and value != agreed[subjects[each]]}
        self._fleet.screen_again()
        for replica, error in errors.items():
            log.warning(f"A replica has missed a change: {error}", replica=replica.address, change=method)
        for replica, error in errors.items():
            if isinstance(error, InvalidRequestError):
                made = len(targets) - len(errors)
                raise InvalidRequestError(
                    f"{made} of {len(targets)} replicas changed, but not {replica.address}: {error}"
                )
        return next(iter(agreed.values()))

    async def _call_all(
        self, replicas: Sequence[LinkedReplica], method: str, request: Any
    ) -> dict[LinkedReplica, Stock | PhalanxError]:
        outcomes = await asyncio.gather(*(self._call(replica, method, request) for replica in replicas))
        return dict(zip(replicas, outcomes, strict=True))

    async def _call(self, replica: LinkedReplica, method: str, request: Any) -> Stock | PhalanxError:
        try:
            await replica.link.administer(method, request, self._key)
            return await replica.refresh()
        except PhalanxError as error:
            return error

    async def _keep_catching_up(self, kind: str) -> NoReturn:
        retries: dict[tuple[str, FleetChange], tuple[float, float]] = {}
        """By run id and change: when to try next, and how long that wait was."""

        def due() -> list[tuple[LinkedReplica, FleetChange]]:
            nonlocal retries
            missed = [(r, each) for r in self._fleet.listed for each in r.missed if each.subject.kind == kind]
            retries = {key: retries.get(key, (0, 0)) for key in ((r.told.run_id, each) for r, each in missed)}
            # Each replica gets one change at a time.
            return list({r: each for r, each in missed if retries[r.told.run_id, each][0] <= time.monotonic()}.items())

        async def attempt(replica: LinkedReplica, change: FleetChange) -> None:
            key = replica.told.run_id, change
            wait_s = min(max(2 * retries.get(key, (0, 0))[1], _FIRST_RETRY_S), _LAST_RETRY_S)
            is_worth_another = await self._catch_up(replica, change)
            retries[key] = time.monotonic() + wait_s if is_worth_another else float("inf"), wait_s

        while True:
            await asyncio.sleep(0 if due() else _CATCH_UP_POLL_S)
            if due():
                async with self._turns[kind]:
                    await asyncio.gather(*(attempt(*each) for each in due()))

    async def _catch_up(self, replica: LinkedReplica, change: FleetChange) -> bool:
        """Returns whether another try could work, if this one has not."""
        subject, fields = change.subject, {"replica": replica.address, "change": change.subject.kind}
        outcome = await self._call(replica, *_repeat(change))
        if isinstance(outcome, Stock) and subject.value_in(outcome) == change.value:
            log.info("A replica has caught up with a change", **fields)
            return True
        error = outcome if isinstance(outcome, PhalanxError) else _differs(change.path)
        if subject.kind == "adapter" and isinstance(error, InvalidRequestError) and change.value:
            # Calls find an adapter by its digest, so the replica can serve all the others.
            with contextlib.suppress(PhalanxError):
                await replica.link.administer("UnloadAdapter", pb.UnloadAdapterRequest(name=subject.name), self._key)
            with contextlib.suppress(PhalanxError):
                if subject.name not in (stock := await replica.refresh()).adapters:
                    change.settled[stock.run_id] = ""
        self._fleet.screen_again()
        cost = "takes no calls" if change in replica.missed else f"lacks the adapter {subject.name!r}"
        log.error(f"A replica cannot catch up with a change, and {cost}: {error}", **fields)
        return not (isinstance(outcome, Stock) and change.path)


def _differs(path: str) -> InvalidRequestError:
    return InvalidRequestError(f"It finds other contents in {path!r} than the other replicas did.")


def _repeat(change: FleetChange) -> tuple[str, Any]:
    """The method and the request that make the change."""
    kind, _, name = change.subject
    if kind == "weights":
        return "UpdateWeights", pb.UpdateWeightsRequest(model_path=change.path)
    if kind == "sleep":
        return ("Sleep", pb.SleepRequest(mode="keep")) if change.value else ("WakeUp", pb.WakeUpRequest())
    if change.value:
        return "LoadAdapter", pb.LoadAdapterRequest(name=name, path=change.path, replace=True)
    return "UnloadAdapter", pb.UnloadAdapterRequest(name=name)
