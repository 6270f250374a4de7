"""The process that holds a rank's weights and device. Its service starts it, with a socket and a file for stacks.

The main thread computes. Two more, which never touch the device, read commands and send heartbeats.
"""

import contextlib
import faulthandler
import gc
import importlib
import os
import queue
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from phalanx.errors import PhalanxError, first_line
from phalanx.host import logs
from phalanx.host.frames import read_frames
from phalanx.host.processes import bind_to_parent
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.reporter import Reporter
from phalanx.shard.wire import Kind
from phalanx.shard.worker.jobs import Job, Jobs

if TYPE_CHECKING:
    from phalanx.shard.worker.rank import Rank

_EXIT_BROKEN = 70
_DEVICE_POLL_S = 0.0002
_STAGING_POLL_S = 0.005
_IDLE_S = 0.02
"""Longer than the gap between two steps of a request."""


def _new_rank(reporter: Reporter) -> "Rank":
    # Imports torch, which takes seconds: heartbeats must be flowing by then.
    from phalanx.shard.worker.rank import Rank

    return Rank(reporter)


def _import_store_client(_: "Rank") -> None:
    importlib.import_module("phalanx.shard.mirror.kv_store.client")


class Worker:
    def __init__(self, wire: socket.socket, stacks_fd: int) -> None:
        self._wire = wire
        self._reporter = Reporter(wire)
        self._queue: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._jobs = Jobs(self._reporter, self._queue.put, lambda: faulthandler.dump_traceback(stacks_fd))

    def run(self, new_rank: Callable[[Reporter], "Rank"]) -> NoReturn:
        threading.Thread(target=self._read, name="commands", daemon=True).start()
        threading.Thread(target=self._reporter.beat, args=(self._collectives,), name="heartbeat", daemon=True).start()
        # What torch's import makes lives for ever, and collecting it again would stall a step.
        gc.disable()
        try:
            rank = new_rank(self._reporter)
        except Exception as error:
            self._fail(None, _failure(pb.Failure.KIND_DEVICE, error))
        gc.freeze()
        gc.enable()
        self._jobs.on_started(rank)
        while True:
            self._run_job(rank, self._next_job(rank))

    def _next_job(self, rank: "Rank") -> Job:
        headroom, scan = rank.headroom, rank.scan
        with contextlib.suppress(queue.Empty):
            if rank.launched:
                return self._queue.get(timeout=_DEVICE_POLL_S)
            if rank.stager:
                return self._queue.get(timeout=_STAGING_POLL_S)
            return self._queue.get(timeout=_IDLE_S if headroom and headroom.is_short else scan.wait_s if scan else None)
        if rank.launched:
            return Job(rank.launched[0].step.epoch, type(rank).answer)
        if rank.stager:
            return Job(self._reporter.status.epoch, type(rank).advance_staging)
        assert headroom
        if scan and not headroom.is_short:
            return Job(scan.epoch, lambda _: scan.on_idle(lambda: not self._queue.empty()))
        return Job(headroom.epoch, lambda _: headroom.commit(lambda: not self._queue.empty()))

    def _run_job(self, rank: "Rank", job: Job) -> None:
        try:
            if self._jobs.is_due(job):
                job.run(rank)
        except Exception as error:
            self._fail(job.epoch, _failure(rank.failure_kind(error), error))

    def _fail(self, epoch: pb.Epoch | None, failure: pb.Failure) -> None:
        with self._reporter.lock:
            if not self._jobs.survives(epoch, failure):
                # A normal exit would run destructors that call the broken device.
                os._exit(_EXIT_BROKEN)

    def _read(self) -> NoReturn:
        try:
            for kind, _, payload in read_frames(self._wire.makefile("rb")):
                if kind == Kind.STEP:
                    self._jobs.take_step(pb.StepRequest.FromString(payload))
                else:
                    self._jobs.obey(request := pb.ControlRequest.FromString(payload))
                    if request.attach.has_store:
                        self._queue.put(Job(None, _import_store_client))
        except ConnectionError:
            pass
        except Exception as error:
            self._fail(None, _failure(pb.Failure.KIND_DEVICE, error))
        os._exit(0)

    def _collectives(self) -> int:
        rank = self._jobs.rank
        return group.entered if rank and (group := rank.group) else 0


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
