"""The process that holds a rank's weights and device. Its service starts it, with a socket and a file for stacks.

The main thread computes. Two more, which never touch the device, read commands and send heartbeats.
"""

import faulthandler
import gc
import os
import queue
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from phalanx import logs
from phalanx.errors import PhalanxError, first_line
from phalanx.processes import bind_to_parent
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.frames import HEADER, Kind
from phalanx.shard.reporter import Reporter

if TYPE_CHECKING:
    from phalanx.shard.rank import Rank

_EXIT_BROKEN = 70
_DEVICE_POLL_S = 0.0002


def _new_rank(reporter: Reporter) -> "Rank":
    # Imports torch, which takes seconds: heartbeats must be flowing by then.
    from phalanx.shard.rank import Rank

    return Rank(reporter)


class Worker:
    def __init__(self, wire: socket.socket, stacks_fd: int) -> None:
        self._wire = wire
        self._stacks_fd = stacks_fd
        self._reporter = Reporter(wire)
        self._rank: Rank | None = None
        self._jobs: queue.SimpleQueue[tuple[pb.Epoch | None, Callable[[Rank], None]]] = queue.SimpleQueue()

    def run(self, new_rank: Callable[[Reporter], "Rank"]) -> NoReturn:
        threading.Thread(target=self._read, name="commands", daemon=True).start()
        threading.Thread(target=self._reporter.beat, args=(self._collectives,), name="heartbeat", daemon=True).start()
        # What torch's import makes lives for ever, and collecting it again would stall a step.
        gc.disable()
        try:
            rank = new_rank(self._reporter)
        except Exception as error:
            self._die(error)
        gc.freeze()
        gc.enable()
        with self._reporter.lock:
            self._rank = rank
            self._reporter.update(self._reporter.status.epoch, phase=pb.PHASE_IDLE, machine=rank.machine)
        while True:
            self._run_job(rank, *self._next_job(rank))

    def _next_job(self, rank: "Rank") -> tuple[pb.Epoch | None, Callable[["Rank"], None]]:
        try:
            return self._jobs.get(timeout=_DEVICE_POLL_S if rank.launched else None)
        except queue.Empty:
            return rank.launched[0].step.epoch, type(rank).answer

    def _run_job(self, rank: "Rank", epoch: pb.Epoch | None, job: Callable[["Rank"], None]) -> None:
        """A job with no epoch always runs, and the worker cannot survive its failure."""
        with self._reporter.lock:
            status = self._reporter.status
            if epoch is not None and (epoch != status.epoch or status.HasField("failure")):
                return
        try:
            job(rank)
        except Exception as error:
            kind = rank.failure_kind(error)
            if epoch is None or kind == pb.Failure.KIND_DEVICE:
                self._die(error)
            # The group stays open until the scheduler ends it, so that no peer reports a failure of its own.
            self._reporter.update(epoch, failure=_failure(kind, error))

    def _die(self, error: Exception) -> NoReturn:
        with self._reporter.lock:
            self._reporter.update(self._reporter.status.epoch, failure=_failure(pb.Failure.KIND_DEVICE, error))
            # A normal exit would run destructors that call the broken device.
            os._exit(_EXIT_BROKEN)

    def _read(self) -> NoReturn:
        try:
            stream = self._wire.makefile("rb")
            while header := stream.read(HEADER.size):
                kind, length = HEADER.unpack(header)
                if kind == Kind.STEP:
                    self._queue_step(pb.StepRequest.FromString(stream.read(length)))
                else:
                    self._obey(pb.ControlRequest.FromString(stream.read(length)))
        except ConnectionError:
            pass
        except Exception as error:
            self._die(error)
        os._exit(0)

    def _queue_step(self, step: pb.StepRequest) -> None:
        self._jobs.put(
            (step.epoch, lambda rank: rank.sample(step.masks) if step.HasField("masks") else rank.step(step))
        )

    def _obey(self, request: pb.ControlRequest) -> None:
        match request.WhichOneof("command"):
            case "attach":
                self._reporter.set_interval(request.attach.heartbeat_interval_s)
            case "load":
                self._reporter.update(request.epoch, phase=pb.PHASE_LOADING)
                self._jobs.put((request.epoch, lambda rank: rank.load(request.epoch, request.load)))
            case "join":
                self._reporter.update(request.epoch, phase=pb.PHASE_JOINING)
                self._jobs.put((request.epoch, lambda rank: rank.join(request.epoch, request.join)))
            case "abort":
                self._abort(request.epoch)

    def _abort(self, epoch: pb.Epoch) -> None:
        with self._reporter.lock:
            rank = self._rank
            status = pb.WorkerStatus(epoch=epoch, phase=pb.PHASE_STARTING)
            if rank:
                # A load is in no group yet, so it carries on: the next epoch will want the same slice.
                status = pb.WorkerStatus(epoch=epoch, phase=pb.PHASE_IDLE, machine=rank.machine)
            if rank and rank.group:
                faulthandler.dump_traceback(self._stacks_fd)
                status.phase = pb.PHASE_ABORTING
                rank.group.abort()
                self._jobs.put((None, self._leave))
            self._reporter.status = status
            self._reporter.send_status()

    def _leave(self, rank: "Rank") -> None:
        rank.leave()
        with self._reporter.lock:
            if self._reporter.status.phase == pb.PHASE_ABORTING:
                self._reporter.update(self._reporter.status.epoch, phase=pb.PHASE_IDLE)

    def _collectives(self) -> int:
        return self._rank.group.entered if self._rank and self._rank.group else 0


def _failure(kind: pb.Failure.Kind, error: Exception) -> pb.Failure:
    def printable(text: str) -> str:
        return text.encode(errors="backslashreplace").decode()

    if isinstance(error, PhalanxError):
        return pb.Failure(kind=kind, message=printable(str(error)))
    message, trace = f"{type(error).__name__}: {first_line(error)}", "".join(traceback.format_exception(error))
    return pb.Failure(kind=kind, message=printable(message), traceback=printable(trace))


def main(new_rank: Callable[[Reporter], "Rank"] = _new_rank) -> NoReturn:
    bind_to_parent()
    wire_fd, stacks_fd = map(int, sys.argv[1:3])
    for fd in (wire_fd, stacks_fd):
        os.set_inheritable(fd, False)
    # These need no GIL, and a memory file, unlike a pipe, cannot block them.
    faulthandler.enable(stacks_fd)
    faulthandler.register(signal.SIGUSR1, stacks_fd)
    logs.configure(sys.argv[3], worker_pid=os.getpid())
    # A store that loses its peer logs a C++ backtrace, which would bury the real cause.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    Worker(socket.socket(fileno=wire_fd), stacks_fd).run(new_rank)


if __name__ == "__main__":
    main()
