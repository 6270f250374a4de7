"""A scheduler and its shards, which can be ended apart or together and started again on the same ports."""

import contextlib
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from phalanx.bench.deployment import Deployment, Process, Server, reserve_port


class ReplicaProcesses:
    def __init__(self, deployment: Deployment, model: str | Path, size: int, flags: Sequence[object]) -> None:
        self._deployment = deployment
        self._model = model
        self._flags = [*flags, "--grpc-port", port := reserve_port()]
        self._shard_addresses = [f"127.0.0.1:{reserve_port()}" for _ in range(size)]
        self.address = f"127.0.0.1:{port}"
        """What a gateway's --replicas has."""
        self.shards = [deployment.shard(address) for address in self._shard_addresses]
        self.scheduler = self._start_scheduler()

    @property
    def processes(self) -> list[Process]:
        return [self.scheduler, *self.shards]

    def signal_all(self, number: signal.Signals) -> None:
        """Workers and the scheduler's helpers get it too, as when their machine is lost or paused."""
        found = []
        for process in self.processes:
            if process.popen.poll() is None:
                found += [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
        for each in found:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.send_signal(number)

    def restart(self) -> None:
        """Starts whatever has exited, as a supervisor would. It does not wait."""
        for index, address in enumerate(self._shard_addresses):
            if self.shards[index].popen.poll() is not None:
                self.shards[index] = self._deployment.shard(address)
        if self.scheduler.popen.poll() is not None:
            self.scheduler = self._start_scheduler()

    def _start_scheduler(self) -> Server:
        return self._deployment.scheduler(self._model, self._shard_addresses, *self._flags)


def ready_replicas(status: dict[str, Any]) -> set[str]:
    """The addresses that a gateway's /status shows as ready."""
    return {replica["address"] for replica in status["replicas"] if replica["state"] == "ready"}
