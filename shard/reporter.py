"""A worker's side of the wire to its service."""

import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from phalanx.protos import shard_pb2 as pb
from phalanx.shard.frames import Kind, frame

_INTERVAL_S = 0.1


class Reporter:
    """Holds the worker's status, and sends it on each change and as a heartbeat. Any thread may use it."""

    def __init__(self, wire: socket.socket) -> None:
        self.lock = threading.RLock()
        self.status = pb.WorkerStatus(phase=pb.PHASE_STARTING)
        self._wire = wire

    def beat(self, collectives: Callable[[], int]) -> NoReturn:
        while True:
            with self.lock:
                self.status.collectives = collectives()
                self.send_status()
            time.sleep(_INTERVAL_S)

    def update(self, epoch: pb.Epoch, *, urgent: bool = True, **fields: Any) -> None:
        """Does nothing once the epoch is over. What is not urgent waits for the next heartbeat."""
        with self.lock:
            if epoch == self.status.epoch:
                self.status.MergeFrom(pb.WorkerStatus(**fields))
                if urgent:
                    self.send_status()

    def set_compiling(self, compiling: bool) -> None:
        with self.lock:
            self.status.compiling = compiling
            # Now, since the compiler may hold the GIL that heartbeats need.
            self.send_status()

    def send_status(self) -> None:
        with self.lock:
            self._send(Kind.CONTROL, self.status.SerializeToString())

    def send_step(self, response: pb.StepResponse) -> None:
        self.update(response.epoch, urgent=False, finished_step=response.step)
        self._send(Kind.STEP, response.SerializeToString())

    def _send(self, kind: Kind, payload: bytes) -> None:
        try:
            with self.lock:
                self._wire.sendall(frame(kind, payload))
        except OSError:
            os._exit(0)
