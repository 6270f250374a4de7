"""A worker's side of the wire to its service."""

import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from phalanx.host.frames import frame
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.wire import Kind

_EARLY = 0.9
"""A report that comes before the service's heartbeat is due sets it off, so the service wakes once for both."""


class Reporter:
    """Holds the worker's status, and sends it on each change and as a heartbeat. Any thread may use it."""

    def __init__(self, wire: socket.socket) -> None:
        self.lock = threading.RLock()
        self.status = pb.WorkerStatus(phase=pb.PHASE_STARTING)
        self._wire = wire
        self._interval_s = 1.0
        self._interval_changed = threading.Event()

    def set_interval(self, heartbeat_interval_s: float) -> None:
        self._interval_s = _EARLY * heartbeat_interval_s
        self._interval_changed.set()

    def beat(self, collectives: Callable[[], int]) -> NoReturn:
        while True:
            with self.lock:
                self.status.collectives = collectives()
                self.send_status()
            # In step with this host's other workers, so that the scheduler wakes once for all.
            if self._interval_changed.wait(self._interval_s - time.monotonic() % self._interval_s):
                self._interval_changed.clear()

    def update(self, epoch: pb.Epoch, *, urgent: bool = True, **fields: Any) -> None:
        """Does nothing once the epoch is over. What is not urgent waits for the next heartbeat."""
        with self.lock:
            if epoch == self.status.epoch:
                self.status.MergeFrom(pb.WorkerStatus(**fields))
                if urgent:
                    self.send_status()

    def fail(self, epoch: pb.Epoch, failure: pb.Failure) -> None:
        """The worker runs and answers nothing more in this epoch. The first failure stands, as the cause."""
        with self.lock:
            if not self.status.HasField("failure"):
                self.update(epoch, failure=failure)

    def set_compiling(self, compiling: bool) -> None:
        with self.lock:
            self.status.compiling = compiling
            # Now, since the compiler may hold the GIL that heartbeats need.
            self.send_status()

    def set_trying(self, path: str) -> None:
        """Holds in any epoch, because a candidate that hangs or crashes may do so after an abort."""
        with self.lock:
            self.status.trying = path
            # The watchdog takes this for progress.
            self.status.done += 1
            self.status.total += 1
            self.send_status()

    def send_status(self) -> None:
        with self.lock:
            self._send(Kind.CONTROL, self.status.SerializeToString())

    def send_step(self, response: pb.StepResponse) -> None:
        with self.lock:
            # Another thread may have found damage while the step ran.
            if not self.status.HasField("failure"):
                self.update(response.epoch, urgent=False, finished_step=response.step)
                self._send(Kind.STEP, response.SerializeToString())

    def send_store_result(self, response: pb.StepResponse) -> None:
        with self.lock:
            if response.epoch == self.status.epoch:
                self._send(Kind.STEP, response.SerializeToString())

    def _send(self, kind: Kind, payload: bytes) -> None:
        try:
            with self.lock:
                self._wire.sendall(frame(kind, payload))
        except OSError:
            os._exit(0)


class Findings:
    """Tells the scheduler what the self-check and the chooser do in one epoch. With no reporter it tells nobody."""

    def __init__(self, reporter: Reporter | None = None, epoch: pb.Epoch | None = None) -> None:
        self._reporter, self._epoch = reporter, epoch

    @property
    def is_over(self) -> bool:
        return bool(self._reporter and self._epoch != self._reporter.status.epoch)

    def trying(self, path: str) -> None:
        if self._reporter:
            self._reporter.set_trying(path)

    def spent_tuning(self, seconds: float) -> None:
        if self._reporter and self._epoch:
            self._reporter.update(self._epoch, urgent=False, tuning_s=self._reporter.status.tuning_s + seconds)

    def chose(self, choices: Mapping[str, pb.Choice], card: pb.Card) -> None:
        """Replaces what an earlier load of the epoch chose."""
        if self._reporter and self._epoch:
            with self._reporter.lock:
                self._reporter.status.ClearField("choices")
                self._reporter.update(self._epoch, urgent=False, choices=choices, card=card)

    def checking(self, path: str) -> None:
        self._tell(checking=path)

    def failed(self, path: str, reason: str) -> None:
        self._tell(failed_checks={path: reason})

    def proven(self, graph_size: str) -> None:
        self._tell(proven_graphs=[graph_size])

    def passed_over(self, path: str, reason: str) -> None:
        self._tell(passed_over={path: reason})

    def chose_for_group(self, case: str, choice: pb.Choice) -> None:
        self._tell(group_choices={case: choice})

    def _tell(self, **fields: Any) -> None:
        if self._reporter and self._epoch:
            self._reporter.update(self._epoch, **fields)
