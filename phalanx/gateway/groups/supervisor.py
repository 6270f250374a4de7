"""Keeps a gateway's groups running."""

import asyncio
import os
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from phalanx.errors import ConfigError, UnavailableError
from phalanx.gateway.config import CallsConfig, FleetConfig, GatewayConfig
from phalanx.gateway.groups import gpus
from phalanx.gateway.groups.group_process import GroupProcess
from phalanx.host.logs import log
from phalanx.scheduler.config import Config, ServerConfig

_HOST = "127.0.0.1"
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 30
_STABLE_S = 60
"""A scheduler that lasted this long is replaced at once."""


def pause_before_restart(losses_in_a_row: int) -> float:
    return min(_FIRST_PAUSE_S * 2.0 ** min(losses_in_a_row - 2, 16), _LONGEST_PAUSE_S) if losses_in_a_row > 1 else 0


class Supervisor:
    """The source of replicas for `phalanx serve --data-parallel-size`."""

    def __init__(self, config: Config, size: int) -> None:
        # Any user of this machine can reach a loopback port, but only root can read its traffic, so a key is enough.
        self._key = secrets.token_hex(32)
        self._config, self.expected = config, size
        self._groups: dict[int, GroupProcess] = {}
        self._served: dict[int, dict[str, Any]] = {}
        """By group: the fields of its first "Serving" line."""
        self._failed_starts = [0] * size
        """Of each group, since it last served."""
        self._on_change: Callable[[Mapping[str, str]], None] = lambda _: None

    def gateway_config(self) -> GatewayConfig:
        """The gateway has the user's ports, keys and limits."""
        flat = self._config.flat()
        calls = {field.name: flat[field.name] for field in fields(CallsConfig)}
        timeout_s = self._config.recovery.heartbeat_timeout_s
        fleet = FleetConfig(replica_api_key=self._key, replica_timeout_s=timeout_s, takes_upgrades=False)
        return GatewayConfig(fleet, self._config.server, CallsConfig(**calls))

    def group_config(self, device: str) -> Config:
        """A group has free loopback ports, and a key that only its gateway knows. It fetches no images."""
        # Its address is learnt from a line at this level.
        log_level = "debug" if self._config.server.log_level == "debug" else "info"
        ports = ServerConfig(_HOST, port=0, grpc_port=0, api_key=(self._key,), log_level=log_level)
        own: dict[str, Any] = {"device": device, "groups_on_machine": self.expected}
        own |= {"drain_delay_s": 0, "drain_timeout_s": 0, "admin_key": self._config.server.admin_key}
        own |= {"allowed_media_domains": (), "allowed_local_media_path": None}
        return Config.of(**self._config.flat() | vars(ports) | own)

    def describe(self) -> dict[str, Any]:
        first = self._served.get(0, {})
        shared: dict[str, Any] = {name: first[name] for name in ("device", "dtype") if name in first}
        return {"model": self._config.model.name, "groups": self.expected, **shared}

    async def run(self, on_change: Callable[[Mapping[str, str]], None]) -> None:
        self._on_change = on_change
        device, shares = await self._share_devices()
        config, environment = self.group_config(device), dict(os.environ)
        keepers = [asyncio.create_task(self._keep(i, config, environment | share)) for i, share in enumerate(shares)]
        try:
            await asyncio.gather(*keepers)
        finally:
            for keeper in keepers:
                keeper.cancel()
            await asyncio.gather(*keepers, return_exceptions=True)
            await asyncio.gather(*(group.end(gently=True) for group in self._groups.values()))

    async def _share_devices(self) -> tuple[str, list[dict[str, str]]]:
        """The groups' --device, and what each group's environment adds."""
        device, shards_each = self._config.device.device, self._config.device.tensor_parallel_size
        found = [] if device == "cpu" else await gpus.list_gpus(self._config.recovery.start_timeout_s)
        if len(found) >= self.expected * shards_each:
            return device, [
                {gpus.VARIABLE: ",".join(own)} for own in gpus.divide_gpus(found, self.expected, shards_each)
            ]
        if found:
            problem = f"Each shard needs a GPU of its own (shards: {self.expected * shards_each}, GPUs: {len(found)})"
            advice = "lower --data-parallel-size or --tensor-parallel-size"
            if device == "cuda":
                raise ConfigError(f"{problem}; {advice}, or use --device cpu.")
            log.warning(f"{problem}, so all run on CPU; {advice} to use GPUs")
        # With no GPU at all, a group says best what is wrong with the driver.
        return "cpu" if found else device, [{}] * self.expected

    async def _keep(self, index: int, config: Config, environment: Mapping[str, str]) -> None:
        losses = 0
        while True:
            started_at = time.monotonic()
            try:
                group = self._groups[index] = GroupProcess(index, config, environment, self._announce)
            except OSError as error:
                loss, cause, has_served = f"could not be started: {error.strerror}", "", False
            else:
                loss = f"(pid {group.pid}) {await group.watch()}"
                await group.end(gently=False)
                del self._groups[index]
                self._announce()
                cause, has_served = group.cause, group.served is not None
            if index not in self._served:
                raise ConfigError(cause or f"The scheduler of group {index} {loss} before it served.")
            if config.recovery.on_failure == "exit":
                raise UnavailableError(f"The scheduler of group {index} {loss}, and --on-failure is exit.")
            self._failed_starts[index] = 0 if has_served else self._failed_starts[index] + 1
            if min(self._failed_starts) > config.recovery.max_restarts:
                raise UnavailableError(f"No group can start any more (--max-restarts): {cause or f'the last {loss}.'}")
            losses = 1 if has_served and time.monotonic() - started_at > _STABLE_S else losses + 1
            pause_s = pause_before_restart(losses)
            log.error(f"The scheduler of group {index} {loss}, and is replaced", group=index, pause_s=pause_s)
            await asyncio.sleep(pause_s)

    def _announce(self) -> None:
        for index, group in self._groups.items():
            self._failed_starts[index] *= group.served is None
        self._served = {i: group.served for i, group in self._groups.items() if group.served} | self._served
        self._on_change({group.address: _HOST for group in self._groups.values() if group.address})
