"""One scheduler's hold on a shard."""

import asyncio
import contextlib

from phalanx.host.clock import WatchClock
from phalanx.net.shard_identity import ShardIdentity
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.service.peers import PeerWatch


class Session:
    def __init__(self, run_id: str, attach: pb.Attach, identity: ShardIdentity | None) -> None:
        self.run_id = run_id
        self.attach = attach
        self._identity = identity
        self.results: asyncio.Queue[bytes] = asyncio.Queue()
        self.peers: PeerWatch | None = None
        self.changed = asyncio.Event()
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._look_s = attach.scheduler_timeout_s / 15
        self._clock = WatchClock(2 * self._look_s)
        self._heard_at = self._clock()

    def heard(self) -> None:
        self._heard_at = self._clock()

    def watch_peers(self, load: pb.Load | None) -> None:
        if self.peers:
            self.peers.stop()
        interval_s = self.attach.heartbeat_interval_s
        self.peers = PeerWatch(load.peers, load.slice.rank, interval_s, self._identity) if load else None

    def end(self, reason: str) -> None:
        self.watch_peers(None)
        if not self.ended.done():
            self.ended.set_result(reason)

    async def next_beat(self) -> None:
        """Waits until a heartbeat is due, or there is news."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.attach.heartbeat_interval_s):
                await self.changed.wait()
        self.changed.clear()

    async def watch_scheduler(self) -> None:
        """Apart from the heartbeats, whose writes block once a silent scheduler's window is full."""
        limit_s = self.attach.scheduler_timeout_s - self._look_s / 2
        while (left_s := limit_s - (self._clock() - self._heard_at)) > 0:  # noqa: ASYNC110
            await asyncio.sleep(min(left_s, self._look_s))
        self.end(f"it was silent for {self.attach.scheduler_timeout_s:g} s")
