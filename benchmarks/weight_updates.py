"""Runs examples/policy_gradient.py beside open streams, and kills a shard in one update.

python -m benchmarks.weight_updates
"""

import argparse
import os
import secrets
import signal
import threading
import time
from dataclasses import dataclass

from examples.policy_gradient import MODEL, train
from phalanx.bench.deployment import Deployment, Server
from phalanx.bench.faults.streams import Streams, undisturbed, varied_calls
from phalanx.client import AdminClient
from phalanx.client.admin import Folder

_CALLS = varied_calls(4, max_tokens=500)


@dataclass(frozen=True)
class Update:
    seconds: float
    pause_s: float
    """The longest gap between two tokens of a stream, from the start of the update to the end of that stream."""
    outlasting: int
    """The streams that were still open when new requests got the new weights."""
    failed: int
    changed: int
    """The streams whose tokens or log-probabilities differ from those of a run on the old weights with no update."""
    recovered: bool
    """Whether the group was lost before the call returned."""


class WatchedAdmin(AdminClient):
    def __init__(self, server: Server, admin_key: str, kill_in: int) -> None:
        super().__init__(server.address("grpc"), admin_key=admin_key)
        self.updates: list[Update] = []
        self._server, self._kill_in = server, kill_in

    def update_weights(self, model_path: Folder, *, timeout_s: float | None = None) -> str:
        judge, kills = undisturbed(self._server, _CALLS), len(self.updates) + 1 == self._kill_in
        with Streams(self._server, _CALLS) as streams:
            streams.wait_for_tokens(8)
            if kills:
                delay_s = min((update.seconds for update in self.updates), default=0) / 2
                threading.Timer(delay_s, os.kill, (self._server.worker(-1), signal.SIGKILL)).start()
            epoch, began = self._server.status()["epoch"], time.time()
            weights_id = super().update_weights(model_path, timeout_s=timeout_s)
            seconds, outlasting = time.time() - began, sum(not stream.ended for stream in streams.all)
            recovered = self._server.status()["epoch"] > epoch
            counts = judge(streams.finish())
        pause_s = max(stream.longest_pause_s(began) for stream in streams.all)
        self.updates.append(Update(seconds, pause_s, outlasting, counts["failed"], counts.get("changed", 0), recovered))
        return weights_id


def run(shards: int, updates: int, kill_in: int) -> tuple[list[float], list[Update]]:
    """The reward before each update and after the last, and what each update did to open streams."""
    key = secrets.token_hex(16)
    with Deployment({"PHALANX_ADMIN_KEY": key}) as deployment:
        server = deployment.serve(MODEL, "-tp", shards, "--standby", 1)
        server.wait_serving(standbys=1)
        with server.client() as client, WatchedAdmin(server, key, kill_in) as admin:
            return list(train(MODEL, client, admin, updates, deployment.folder)), admin.updates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--updates", type=int, default=10)
    parser.add_argument("--kill-in", type=int, default=5, help="the update in which a shard is killed; 0 kills none")
    arguments = parser.parse_args()
    rewards, updates = run(arguments.shards, arguments.updates, arguments.kill_in)
    print(f"The first reward is {rewards[0]:.2f}.\nupdate  reward  seconds  pause  outlasting  failed  changed")
    for number, (reward, each) in enumerate(zip(rewards[1:], updates, strict=True), 1):
        counts = f"{each.outlasting:10}  {each.failed:6}  {each.changed:7}{'  recovered' * each.recovered}"
        print(f"{number:6}  {reward:6.2f}  {each.seconds:7.2f}  {each.pause_s:5.2f}  {counts}")


if __name__ == "__main__":
    main()
