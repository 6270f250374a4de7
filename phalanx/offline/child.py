"""The server of an `LLM`: `phalanx serve`, with its settings on standard input, where no other user sees the key."""

import json
import os
import signal
import sys

from phalanx.host.processes import STOP_SIGNALS, bind_to_parent, exit_without_finalisers

_MAX_MESSAGE_BYTES = 1 << 30
"""Its one caller sends pictures without loss, and a photograph can then take over 100 MiB."""


def main() -> None:
    bind_to_parent()
    # Held until the server can stop cleanly.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

    # gRPC reads those as it is imported.
    from phalanx.errors import PhalanxError
    from phalanx.gateway import launch
    from phalanx.gateway.groups.child import read_config
    from phalanx.host.logs import log

    code = 1
    exit_without_finalisers(lambda: code)
    settings = json.load(sys.stdin)
    data_parallel_size = settings.pop("data_parallel_size")
    try:
        code = launch.serve(read_config(settings), data_parallel_size, _MAX_MESSAGE_BYTES)
    except PhalanxError as error:
        log.error(str(error))


if __name__ == "__main__":
    main()
