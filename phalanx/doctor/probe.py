"""The child process that does one rank's device work. It reads tasks as JSON from a socket, and answers each."""

import dataclasses
import json
import os
import socket
import sys
from typing import Any, NoReturn

from phalanx.doctor import driver
from phalanx.errors import PhalanxError
from phalanx.host import logs
from phalanx.host.frames import frame, read_frames
from phalanx.host.processes import bind_to_parent


class Probe:
    def __init__(self) -> None:
        self._tasks: object = None

    def perform(self, task: str, arguments: dict[str, Any]) -> Any:
        match task:
            case "describe_driver":
                return dataclasses.asdict(driver.describe())
            case "import_torch":
                # A task of its own, since it can fail or hang like any other.
                from phalanx.doctor.tasks import Tasks

                self._tasks = Tasks()
                return None
        return getattr(self._tasks, task)(**arguments)


def main() -> NoReturn:
    bind_to_parent()
    wire = socket.socket(fileno=int(sys.argv[1]))
    wire.set_inheritable(False)
    logs.configure("warning")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    probe = Probe()
    try:
        for task in read_frames(wire.makefile("rb")):
            try:
                answer = {"result": probe.perform(*json.loads(task.payload))}
            except Exception as error:
                answer = {
                    "error": str(error) if isinstance(error, PhalanxError) else f"{type(error).__name__}: {error}"
                }
            wire.sendall(frame(0, json.dumps(answer).encode()))
    finally:
        # A normal exit would run destructors that call the device.
        os._exit(0)


if __name__ == "__main__":
    main()
