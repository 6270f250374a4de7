"""One scheduler's hold on a shard."""

import asyncio
import contextlib
import enum

from phalanx.host.clock import WatchClock
from phalanx.net.shard_identity import ShardIdentity
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.service.peers import PeerWatch

_YIELD_S = 30
"""The time for the later of two schedulers that start together to find itself refused elsewhere, and exit."""


class Contest(enum.Enum):
    """Where another scheduler's bid for the shard stands."""

    OPEN = enum.auto()
    WON = enum.auto()
    LOST = enum.auto()


class Session:
    def __init__(self, run_id: str, attach: pb.Attach, identity: ShardIdentity | None) -> None:
        self.run_id = run_id
        self.attach = attach
        self._identity = identity
        self.results: asyncio.Queue[bytes] = asyncio.Queue()
        self.peers: PeerWatch | None = None
        self.changed = asyncio.Event()
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.fell_silent = False
        self.challenge = 0
        """Goes out with each heartbeat. The scheduler proves that it is alive by sending a new one back."""
        self._answer = 0
        self._rivals: dict[str, tuple[int, WatchClock]] = {}
        """For each other run that wants the shard: its challenge, and the time since that."""
        self._has_loaded = False
        self._look_s = attach.scheduler_timeout_s / 15
        self._clock = WatchClock(2 * self._look_s)
        self._heard_at = self._clock()

    def heard(self, request: pb.ControlRequest) -> None:
        self._heard_at = self._clock()
        self._answer = max(self._answer, request.answer)
        self._has_loaded |= request.HasField("load")

    def contest(self, run_id: str, rival: pb.Attach) -> Contest:
        """Challenges this session's scheduler for another. Call it several times a second while the result is open."""
        if run_id not in self._rivals:
            self.challenge += 1
            # Time for which this process was frozen is not held against the scheduler.
            self._rivals[run_id] = self.challenge, WatchClock(0.2)
            self.changed.set()
        challenge, clock = self._rivals[run_id]
        waited_s = clock()
        if self._answer < challenge:
            return Contest.WON if waited_s > self.attach.answer_timeout_s else Contest.OPEN
        # Two schedulers may each have got some shards. If both were refused, both would exit.
        is_earlier = (rival.started_at, run_id) < (self.attach.started_at, self.run_id)
        if is_earlier and not self._has_loaded and waited_s < _YIELD_S:
            return Contest.OPEN
        del self._rivals[run_id]
        return Contest.LOST

    def watch_peers(self, load: pb.Load | None) -> None:
        if self.peers:
            self.peers.stop()
        interval_s = self.attach.heartbeat_interval_s
        self.peers = PeerWatch(load.peers, load.slice.rank, interval_s, self._identity) if load else None

    def end(self, reason: str) -> None:
        self.watch_peers(None)
        if not self.ended.done():
            self.ended.set_result(reason)

    def end_for_silence(self, silent_s: float) -> None:
        self.fell_silent = True
        self.end(f"it was silent for {silent_s:g} s")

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
        self.end_for_silence(self.attach.scheduler_timeout_s)
