"""The scheduler of one group. Its settings come on standard input, where no other user sees its key.

It writes heartbeats to the socket that its argument names, and stops when its gateway closes that socket. Like a
shard it ignores stop signals, because only the gateway knows when the open requests have drained.
"""

import asyncio
import contextlib
import json
import socket
import sys
from collections.abc import Callable, Mapping
from typing import Any

from phalanx.errors import PhalanxError
from phalanx.host import logs
from phalanx.host.processes import bind_to_parent, exit_without_finalisers
from phalanx.net import event_loop
from phalanx.scheduler import server
from phalanx.scheduler.config import Config
from phalanx.scheduler.runtime.child_shard import child_shards

_HEARTBEAT_INTERVAL_S = 0.2


def read_config(settings: Mapping[str, Any]) -> Config:
    """From the JSON of `Config.flat`."""
    read: dict[str, Any] = {name: tuple(each) if isinstance(each, list) else each for name, each in settings.items()}
    return Config.of(**read)


async def _serve(wire: socket.socket) -> int:
    config, loop = read_config(json.load(sys.stdin)), asyncio.get_running_loop()
    logs.configure(config.server.log_level)

    def beat(stop: Callable[[], object]) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                wire.send(b".")
        except OSError:
            loop.call_soon(stop)
        else:
            loop.call_later(_HEARTBEAT_INTERVAL_S, beat, stop)

    wire.setblocking(False)
    try:
        return await server.run(config, child_shards(config), on_stop=beat)
    except PhalanxError as error:
        logs.log.error(str(error))
        return 1


def main() -> None:
    bind_to_parent()
    code = 1
    exit_without_finalisers(lambda: code)
    code = event_loop.run(_serve(socket.socket(fileno=int(sys.argv[1]))))


if __name__ == "__main__":
    main()
