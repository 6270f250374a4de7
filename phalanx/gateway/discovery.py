"""Finds the replicas that --replicas names."""

import asyncio
import socket
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from phalanx.errors import first_line
from phalanx.gateway.config import DNS_PREFIX, FleetConfig
from phalanx.host.logs import log
from phalanx.net.addresses import join_address, split_address


def look_up(name: str) -> list[str]:
    """A name's IPv4 addresses, or else its IPv6 ones: a replica that has both must not count as two. It blocks."""
    found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    family = min(family for family, *_ in found)
    return sorted({str(address[0]) for each, *_, address in found if each == family})


class Discovery:
    """A plain HOST:PORT is one replica for good. A dns:/// name is as many replicas as it has addresses."""

    expected = 1

    def __init__(self, config: FleetConfig, look_up: Callable[[str], list[str]] = look_up) -> None:
        self._config, self._look_up = config, look_up
        self._on_change: Callable[[Mapping[str, str]], None] = lambda _: None
        self._names = [target.removeprefix(DNS_PREFIX) for target in config.targets if target.startswith(DNS_PREFIX)]
        listed = [split_address(target) for target in config.targets if not target.startswith(DNS_PREFIX)]
        self._found = {"": {join_address(host, port): host for host, port in listed}}
        """By NAME:PORT, beside the plain addresses."""

    def describe(self) -> dict[str, Any]:
        return {"replicas": ",".join(self._config.targets)}

    async def run(self, on_change: Callable[[Mapping[str, str]], None]) -> None:
        """Until it is cancelled. `on_change` gets each replica's HOST:PORT, with the name in its certificate."""
        self._on_change = on_change
        self._announce()
        await asyncio.gather(asyncio.Future(), *map(self._follow, self._names))

    async def _follow(self, target: str) -> None:
        (name, port), is_failing = split_address(target), False
        while True:
            try:
                ips = await self._look_up_in_thread(name)
            except (OSError, UnicodeError) as error:
                if not is_failing:
                    kept = len(self._found.get(target, ()))
                    log.warning(f"Cannot look up {name}, so its last addresses stay: {first_line(error)}", kept=kept)
                is_failing = True
            else:
                found = {join_address(ip, port): name for ip in ips}
                if is_failing or found != self._found.get(target):
                    log.info(f"Looked up {name}", replicas=len(found))
                    self._found[target] = found
                    self._announce()
                is_failing = False
            await asyncio.sleep(self._config.resolve_interval_s)

    def _look_up_in_thread(self, name: str) -> asyncio.Future[list[str]]:
        """A look-up cannot be interrupted. In a daemon thread, one that hangs holds up no other, nor the exit."""
        result = Future[list[str]]()
        result.set_running_or_notify_cancel()

        def work() -> None:
            try:
                result.set_result(self._look_up(name))
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=work, name="dns", daemon=True).start()
        return asyncio.wrap_future(result)

    def _announce(self) -> None:
        self._on_change({address: name for found in self._found.values() for address, name in found.items()})
