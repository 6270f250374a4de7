"""Chooses, for each call, the version of the model that serves it."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from phalanx.errors import InvalidRequestError, NotFoundError, OverloadedError, UnavailableError
from phalanx.gateway.config import GatewayConfig
from phalanx.gateway.remote.fleet import Fleet, Version
from phalanx.gateway.routing.dispatcher import ASLEEP
from phalanx.scheduler.engine.shares import has_room
from phalanx.scheduler.frontend.variant import base_id, no_such_model, no_such_weights
from phalanx.scheduler.telemetry.call_log import current_tenant, note_model


class Versions:
    """A call keeps its version to the end, since its tokens mean nothing to other weights.

    So a call waits here while no version of its model is ready: a replica may come back with new weights.
    """

    def __init__(self, fleet: Fleet, config: GatewayConfig, clock: Callable[[], float] = time.monotonic) -> None:
        self.waiting = Counter[str]()
        """By tenant: the calls that wait for a ready version."""
        self._fleet, self._config, self._clock = fleet, config.calls, clock
        self._is_one_model = config.fleet.one_model
        self._down_since: dict[Version, float] = {}
        self._changed = asyncio.Event()
        self._refusal = ""
        self._has_failed = self._is_falling_asleep = False

    @property
    def is_asleep(self) -> bool:
        return self._is_falling_asleep or _all_sleep(self._fleet.versions)

    def names(self) -> list[str]:
        by_name = sorted(self._offered(), key=lambda version: version.names)
        adapters = [name for version in by_name for name in version.adapters]
        return list(dict.fromkeys([*(name for version in by_name for name in version.names), *adapters]))

    def choose(self, model: str | None, weights_id: str | None) -> Version:
        """For a call that needs no replica."""
        return self._hold(self._matching(model, weights_id), model)

    def choose_if_ready(self, model: str | None, weights_id: str | None) -> Version | None:
        if self._refusal:
            raise UnavailableError(self._refusal)
        return self._hold_ready(self._matching(model, weights_id), model, weights_id)

    async def choose_when_ready(self, model: str | None, weights_id: str | None) -> Version:
        if version := self.choose_if_ready(model, weights_id):
            return version
        if not has_room(self._config.max_queued_requests, self.waiting, tenant := current_tenant()):
            total = self.waiting.total()
            raise OverloadedError(f"{total:,} requests wait for a replica; try later, or raise --max-queued-requests.")
        self.waiting[tenant] += 1
        try:
            return await self._wait_until_ready(model, weights_id)
        finally:
            self.waiting -= Counter([tenant])

    @contextlib.contextmanager
    def falling_asleep(self) -> Iterator[None]:
        """New calls are refused within the block, as they are once the replicas sleep."""
        self._is_falling_asleep = True
        self.update()
        try:
            yield
        finally:
            self._is_falling_asleep = False

    def refuse(self, reason: str) -> None:
        """No more calls are taken. Those that wait already go on waiting."""
        self._refusal = reason

    def fail_waiting(self) -> None:
        """Call `refuse` first."""
        self._has_failed = True
        self.update()

    def update(self) -> None:
        """Call it when the fleet changes, and every second or so."""
        now = self._clock()
        down = [
            version for version in self._fleet.versions if not (version.ready_replicas or version.sleeping_replicas)
        ]
        self._down_since = {version: self._down_since.get(version, now) for version in down}
        for version in [
            version for version in down if self._has_left(version) and not (version.calls or version.keepers)
        ]:
            self._fleet.forget(version)
        self._changed.set()
        self._changed = asyncio.Event()

    async def _wait_until_ready(self, model: str | None, weights_id: str | None) -> Version:
        limit_s = self._config.recovery_timeout_s
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                while True:
                    if self._has_failed:
                        raise UnavailableError(self._refusal)
                    versions = self._matching(model, weights_id)
                    if version := self._hold_ready(versions, model, weights_id):
                        return version
                    if all(map(self._is_long_down, versions)):
                        break
                    await self._changed.wait()
        raise UnavailableError(f"No replica of the model has been ready for {limit_s:g} s (--recovery-timeout).")

    def _matching(self, model: str | None, weights_id: str | None) -> list[Version]:
        if not (versions := self._offered()):
            raise UnavailableError("The server is still starting: no replica has described its model yet.")
        if weights_id:
            versions += [version for version in self._fleet.versions if version.keepers and version not in versions]
        if model and not (versions := [each for each in versions if model in each.names or model in each.adapters]):
            if any(replica.missed for replica in self._fleet.listed) and self._fleet.changes.has_loaded(model):
                raise UnavailableError("No ready replica has that adapter yet; one is catching up.")
            raise self._unless_loading(no_such_model(model, self.names()))
        if weights_id:
            others = sorted({version.weights_id for version in versions})
            if not (versions := [version for version in versions if version.weights_id == base_id(weights_id)]):
                raise self._unless_loading(no_such_weights(weights_id, others))
        elif not model and len(versions) > 1:
            versions = [version for version in versions if version.replicas] or versions
            # Any default would differ between gateways, and so answer from the wrong model in silence.
            if not (self._is_one_model or set.intersection(*(set(version.names) for version in versions))):
                raise InvalidRequestError(
                    f"The request names no model, and this server has several: {', '.join(self.names())}.", "model"
                )
        return versions

    def _unless_loading(self, error: NotFoundError) -> Exception:
        if self._fleet.is_loading:
            return UnavailableError("The gateway is loading a model's tokenizer, which may be the one that is wanted.")
        return error

    def _offered(self) -> list[Version]:
        return [version for version in self._fleet.versions if version.replicas or not self._has_left(version)]

    def _has_left(self, version: Version) -> bool:
        """A replica that is down may drop out of DNS, so a name that no other version has is kept for a while."""
        if version.replicas:
            return False
        taken_over = {name for other in self._fleet.versions if other.replicas for name in other.names}
        has_heir = any(other.replicas for other in self._fleet.versions)
        return taken_over.issuperset(version.names) or (has_heir and self._is_long_down(version))

    def _is_long_down(self, version: Version) -> bool:
        now = self._clock()
        return now - self._down_since.get(version, now) > self._config.recovery_timeout_s

    def _hold_ready(self, versions: Sequence[Version], model: str | None, weights_id: str | None) -> Version | None:
        """Weights that an update has replaced serve only a call that names them, as a resumed stream does."""
        ready = [version for version in versions if version.ready_replicas or (weights_id and version.keepers)]
        if self._is_falling_asleep or (not ready and _all_sleep(versions)):
            raise UnavailableError(ASLEEP)
        return self._hold(ready, model) if ready else None

    def _hold(self, versions: Sequence[Version], model: str | None) -> Version:
        """During an upgrade, versions share the calls as they share the replicas. A tie goes to the newest."""
        version = min(
            reversed(versions), key=lambda v: (not v.ready_replicas, v.calls.total() / (v.ready_replicas or 1))
        )
        adapter = version.adapters.get(model or "")
        version.calls[digest := adapter.digest if adapter else ""] += 1
        note_model(version.names[0])

        def release(_: object) -> None:
            version.calls -= Counter([digest])

        task = asyncio.current_task()
        assert task
        task.add_done_callback(release)
        return version


def _all_sleep(versions: Sequence[Version]) -> bool:
    """Replicas that are down do not count."""
    return any(each.sleeping_replicas for each in versions) and not any(each.ready_replicas for each in versions)
