"""Turns a worker's commands into jobs for its compute thread. It starts no thread, so the simulation runs it too."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from phalanx.protos import shard_pb2 as pb
from phalanx.shard.reporter import Reporter

if TYPE_CHECKING:
    from phalanx.shard.worker.rank import Rank


class Job(NamedTuple):
    epoch: pb.Epoch | None
    """A job with none always runs, and the worker cannot survive its failure."""
    run: Callable[["Rank"], None]


class Jobs:
    """`obey` and `take_step` are for the thread that reads commands, and the rest for the one that computes."""

    def __init__(self, reporter: Reporter, queue: Callable[[Job], None], dump_stacks: Callable[[], None]) -> None:
        self.rank: Rank | None = None
        self._reporter = reporter
        self._queue = queue
        self._dump_stacks = dump_stacks
        self._held_key = b""

    def obey(self, request: pb.ControlRequest) -> None:
        match request.WhichOneof("command"):
            case "attach":
                self._reporter.set_interval(request.attach.heartbeat_interval_s)
                self._held_key = request.attach.held_key
            case "load":
                with self._reporter.lock:
                    self._reporter.status.is_asleep = False
                    self._reporter.update(request.epoch, phase=pb.PHASE_LOADING)
                self._queue(Job(request.epoch, lambda rank: rank.load(request.epoch, request.load)))
            case "join":
                self._reporter.update(request.epoch, phase=pb.PHASE_JOINING)
                self._queue(Job(request.epoch, lambda rank: rank.join(request.epoch, request.join)))
            case "warm":
                self._queue(Job(None, lambda rank: rank.warm(request.warm.model_type)))
            case "verify":
                self._queue(Job(request.epoch, lambda rank: rank.verify(request.epoch, request.verify)))
            case "stage":
                self._queue(Job(request.epoch, lambda rank: rank.stage(request.epoch, request.stage)))
            case "sleep":
                self._queue(Job(request.epoch, lambda rank: rank.sleep(request.epoch, self._held_key)))
            case "abort":
                self._abort(request.epoch)

    def take_step(self, step: pb.StepRequest) -> None:
        if step.HasField("store_job"):
            if self.rank:
                self.rank.take_store_job(step)
            return
        self._queue(
            Job(step.epoch, lambda rank: rank.sample(step.masks) if step.HasField("masks") else rank.step(step))
        )

    def on_started(self, rank: "Rank") -> None:
        with self._reporter.lock:
            self.rank = rank
            self._reporter.update(self._reporter.status.epoch, phase=pb.PHASE_IDLE, machine=rank.machine)

    def is_due(self, job: Job) -> bool:
        """Once an epoch is over or has failed, the rest of its jobs are dropped."""
        with self._reporter.lock:
            status = self._reporter.status
            return job.epoch is None or (job.epoch == status.epoch and not status.HasField("failure"))

    def survives(self, epoch: pb.Epoch | None, failure: pb.Failure) -> bool:
        """Reports a job's failure. If the worker cannot survive it, the caller must exit under the reporter's lock."""
        if epoch is None or failure.kind == pb.Failure.KIND_DEVICE:
            failure.kind = pb.Failure.KIND_DEVICE
            self._reporter.update(self._reporter.status.epoch, failure=failure)
            return False
        # The group stays open until the scheduler ends it, so that no peer reports a failure of its own.
        self._reporter.fail(epoch, failure)
        return True

    def _abort(self, epoch: pb.Epoch) -> None:
        with self._reporter.lock:
            rank = self.rank
            status = pb.WorkerStatus(epoch=epoch, phase=pb.PHASE_STARTING)
            if rank:
                # A load is in no group yet, so it carries on: the next epoch will want the same slice.
                status = pb.WorkerStatus(epoch=epoch, phase=pb.PHASE_IDLE, machine=rank.machine)
            if rank and rank.group:
                self._dump_stacks()
                status.phase = pb.PHASE_ABORTING
                rank.group.abort()
                self._queue(Job(None, lambda rank: rank.leave()))
                self._queue(Job(None, self._on_left))
            status.trying = self._reporter.status.trying
            self._reporter.status = status
            self._reporter.send_status()

    def _on_left(self, rank: "Rank") -> None:
        with self._reporter.lock:
            if self._reporter.status.phase == pb.PHASE_ABORTING:
                self._reporter.update(self._reporter.status.epoch, phase=pb.PHASE_IDLE)
