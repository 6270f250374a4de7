"""Runs a whole server on this machine: one group, or several behind a gateway."""

from phalanx.host import logs
from phalanx.net import event_loop
from phalanx.protos import MAX_MESSAGE_BYTES
from phalanx.scheduler import server
from phalanx.scheduler.config import Config
from phalanx.scheduler.runtime.child_shard import child_shards


def serve(config: Config, data_parallel_size: int, max_message_bytes: int = MAX_MESSAGE_BYTES) -> int:
    """Takes over the process, and returns its exit code."""
    logs.configure(config.server.log_level)
    if data_parallel_size == 1:
        return event_loop.run(server.run(config, child_shards(config), max_message_bytes))
    # Only now, so that a single group starts without them.
    from phalanx.gateway import server as gateway
    from phalanx.gateway.groups.supervisor import Supervisor

    groups = Supervisor(config, data_parallel_size)
    return event_loop.run(gateway.run(groups.gateway_config(), groups, max_message_bytes))
