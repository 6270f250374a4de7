"""What a shard's service does about its worker. It has no I/O and no clock, so the simulation runs this same code."""

from collections.abc import Callable
from typing import Protocol

from phalanx.host.logs import log
from phalanx.protos import shard_pb2 as pb

_RESTART_PAUSE_S = 1
"""With no scheduler to pace it, a worker that cannot start would spin."""


class WorkerHandle(Protocol):
    pid: int
    exit: str
    times_idle: int

    @property
    def status(self) -> pb.WorkerStatus: ...

    def command(self, request: pb.ControlRequest) -> None: ...

    def describe(self) -> pb.ControlResponse:
        """Its part of a heartbeat."""

    def kill(self) -> None: ...

    def close(self) -> None:
        """Frees what is left of one that has exited."""


class KeeperIo(Protocol):
    def new_worker(self) -> WorkerHandle:
        """Each change in its status, and its exit, must be followed by `Keeper.on_change`."""

    def after(self, delay_s: float, call: Callable[[], None]) -> None: ...

    def watch_peers(self, load: pb.Load | None) -> None: ...

    def on_news(self) -> None:
        """The worker has changed, so a heartbeat is due."""


class Keeper:
    def __init__(self, io: KeeperIo) -> None:
        self.worker = io.new_worker()
        self.is_leaving = self.is_stopping = False
        """The shard has been told to stop, and it has begun to."""
        self._io = io
        self._worker_id = 1
        self._epoch = pb.Epoch()
        self._attach: pb.Attach | None = None
        self._condemned: WorkerHandle | None = None
        self._abort_timeout_s = 0.0
        """From the last Load. A worker that has had none is in no group."""
        self._last_seat: pb.LastSeat | None = None

    def attach(self, epoch: pb.Epoch, attach: pb.Attach) -> None:
        self._attach = attach
        self.worker.command(pb.ControlRequest(attach=attach))
        self._abort(epoch)
        self._kill_unless_aborted()

    def detach(self) -> None:
        """Gets ready for the next scheduler."""
        self._attach = None
        self._abort(pb.Epoch())
        self._kill_unless_aborted()
        self._start_worker()

    def leave(self) -> None:
        self.is_leaving = True
        self._io.on_news()

    def obey(self, request: pb.ControlRequest) -> None:
        if request.epoch.run_id == self._epoch.run_id and request.epoch.number > self._epoch.number:
            self._abort(request.epoch)
        match request.WhichOneof("command") if request.epoch == self._epoch else None:
            case "start":
                self._start_worker()
            case "kill" if request.kill.worker_id == self._worker_id:
                self.worker.kill()
            case "load":
                self._abort_timeout_s = request.load.abort_timeout_s
                if self._attach and not request.load.ahead:
                    part = request.load.slice
                    self._last_seat = pb.LastSeat(rank=part.rank, size=part.size, gpu=part.gpu)
                    self._last_seat.run_started_at, self._last_seat.epoch = self._attach.started_at, self._epoch.number
                self._io.watch_peers(None if request.load.ahead else request.load)
                self.worker.command(request)
            case "join" | "warm" | "verify" | "stage" | "sleep":
                self.worker.command(request)

    def heartbeat(self, unreachable_ranks: list[int]) -> pb.ControlResponse:
        response = self.worker.describe()
        response.worker_id, response.stopping = self._worker_id, self.is_leaving
        response.unreachable_ranks.extend(unreachable_ranks)
        if self._last_seat:
            response.last_seat.CopyFrom(self._last_seat)
        return response

    def on_change(self) -> None:
        if self.worker.exit and self.worker is self._condemned:
            # Replaced before the next scheduler hears of it: this death is not a fault of its group.
            self._start_worker()
            return
        if self.worker.exit and not self._attach:
            self._io.after(_RESTART_PAUSE_S, lambda: None if self._attach else self._start_worker())
        self._io.on_news()

    def _abort(self, epoch: pb.Epoch) -> None:
        self._epoch = epoch
        self._io.watch_peers(None)
        self.worker.command(pb.ControlRequest(epoch=epoch, abort=pb.Abort()))

    def _kill_unless_aborted(self) -> None:
        """No scheduler answers for a group that outlived its own, so the service holds that deadline."""
        worker, times_idle = self.worker, self.worker.times_idle

        def expire() -> None:
            if not worker.exit and worker.times_idle == times_idle:
                log.warning("Killing a worker that did not leave its group", pid=worker.pid)
                self._condemned = worker
                worker.kill()

        if worker.status.phase not in (pb.PHASE_STARTING, pb.PHASE_IDLE):
            self._io.after(self._abort_timeout_s, expire)

    def _start_worker(self) -> None:
        if self.worker.exit and not self.is_stopping:
            self.worker.close()
            self._worker_id += 1
            self.worker = self._io.new_worker()
            if self._attach:
                self.worker.command(pb.ControlRequest(attach=self._attach))
                self._abort(self._epoch)
            self._io.on_news()
