"""The scheduler of an `LLM`: `phalanx serve`, with its settings on standard input, where no other user sees the key."""

import json
import os
import signal
import sys

from phalanx.host.processes import STOP_SIGNALS, bind_to_parent, exit_without_finalisers
from phalanx.net import event_loop

_MAX_MESSAGE_BYTES = 1 << 30
"""Its one caller sends pictures without loss, and a photograph can then take over 100 MiB."""


def main() -> None:
    bind_to_parent()
    # Held until the scheduler can stop cleanly.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

    # gRPC reads those as it is imported.
    from phalanx.host import logs
    from phalanx.scheduler import server
    from phalanx.scheduler.config import Config
    from phalanx.scheduler.runtime.child_shard import ChildShard

    code = 1
    exit_without_finalisers(lambda: code)
    settings = json.load(sys.stdin)
    for name in settings:
        settings[name] = tuple(settings[name]) if isinstance(settings[name], list) else settings[name]
    config = Config.of(**settings)
    logs.configure(config.server.log_level)
    shards = [ChildShard(config) for _ in range(config.device.tensor_parallel_size + config.recovery.standby)]
    code = event_loop.run(server.run(config, shards, _MAX_MESSAGE_BYTES))


if __name__ == "__main__":
    main()
