"""Shards on hosts of their own."""

import contextlib
import secrets
from collections.abc import Iterator

from phalanx.bench.deployment import Deployment, Process
from phalanx.bench.faults.network import SHARD_PORT, Host, Network


class Cluster:
    def __init__(self, deployment: Deployment, network: Network, size: int) -> None:
        self._deployment = deployment
        self._network = network
        self._names = [f"shard-{secrets.token_hex(4)}" for _ in range(size)]
        self.addresses = [f"{name}:{SHARD_PORT}" for name in self._names]
        self.hosts: dict[int, Host] = {}
        self.shards: dict[int, Process] = {}

    def start(self, index: int) -> None:
        """Starts the shard on a new host with a new IP address, as a container runtime does after it has exited."""
        if old := self.hosts.get(index):
            self.shards[index].wait()
            old.close()
        host = self.hosts[index] = self._network.new_host(self._names[index])
        self.shards[index] = self._deployment.shard(f"0.0.0.0:{SHARD_PORT}", host.prefix)

    def stop(self) -> None:
        for shard in self.shards.values():
            shard.popen.terminate()
        for shard in self.shards.values():
            shard.wait()


@contextlib.contextmanager
def cluster(deployment: Deployment, network: Network, size: int) -> Iterator[Cluster]:
    shards = Cluster(deployment, network, size)
    try:
        for index in range(size):
            shards.start(index)
        yield shards
    finally:
        for host in shards.hosts.values():
            host.close()
