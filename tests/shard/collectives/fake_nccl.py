"""A stand-in for libnccl, with ranks as threads and host memory as the device.

It keeps the rules of a non-blocking communicator, and records each breach of them. It says nothing about NCCL itself.
"""

import ctypes
import os
import threading
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_void_p
from pathlib import Path

import torch

IN_PROGRESS, INVALID_ARGUMENT = 7, 4
TYPES = {2: torch.int32, 6: torch.float16, 7: torch.float32, 9: torch.bfloat16}
BUFFERS = c_void_p, c_void_p, c_size_t, c_int


class Id(ctypes.Structure):
    _fields_ = (("words", ctypes.c_uint64 * 16),)


class Communicator:
    def __init__(self, world, rank, size):
        self.world, self.rank, self.size = world, rank, size
        self.state, self.calls, self.job = IN_PROGRESS, 0, None
        self.aborting, self.freed = threading.Event(), False
        self.graphs = []
        self.capture = None


class FakeNccl:
    def __init__(self):
        self.communicators, self.breaches, self.streams = [], [], set()
        self.launching = threading.Event()
        self.launching.set()
        self.failure = 0
        self._changed = threading.Condition()
        self._posted = {}
        self._text = ctypes.create_string_buffer(b"what went wrong")
        for name, function, *types in [
            ("GetVersion", lambda code: code.__setitem__(0, 23007) or 0, POINTER(c_int)),
            ("GetUniqueId", lambda id: ctypes.memmove(id, b"\0" + os.urandom(127), 128) and 0, c_void_p),
            ("CommInitRankConfig", self._init, POINTER(c_void_p), c_int, Id, c_int, POINTER(ctypes.c_uint32)),
            ("CommGetAsyncError", self._poll, c_void_p, POINTER(c_int)),
            ("CommAbort", self._abort, c_void_p),
            ("AllReduce", self._collective(_ring_sum), *BUFFERS, c_int, c_void_p, c_void_p),
            ("Broadcast", self._collective(lambda parts, root: parts[root]), *BUFFERS, c_int, c_void_p, c_void_p),
            ("AllGather", self._collective(torch.cat), *BUFFERS, c_void_p, c_void_p),
        ]:
            setattr(self, f"nccl{name}", CFUNCTYPE(c_int, *types)(function))
        self.ncclGetErrorString = CFUNCTYPE(c_void_p, c_int)(lambda _: ctypes.addressof(self._text))
        self.ncclGetLastError = CFUNCTYPE(c_void_p, c_void_p)(lambda _: ctypes.addressof(self._text))

    def of(self, rank):
        return [communicator for communicator in self.communicators if communicator.rank == rank][-1]

    def destroy_graphs(self, rank):
        with self._changed:
            self.of(rank).graphs.clear()
            self._changed.notify_all()

    def _init(self, handle, size, id, rank, config):
        if config[:5] != [20, 0, 0xCAFEBEEF, 21400, 0]:
            return INVALID_ARGUMENT
        with self._changed:
            self.communicators.append(communicator := Communicator(bytes(id), rank, size))
            handle[0] = len(self.communicators)
        with Path(os.environ["NCCL_DEBUG_FILE"]).open("a") as log:
            log.write("host:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0\n")
        return self._start(communicator, lambda: self._meet(communicator, None))

    def _start(self, communicator, work):
        def run():
            work()
            communicator.state = self.failure

        communicator.state, communicator.job = IN_PROGRESS, threading.Thread(target=run, daemon=True)
        communicator.job.start()
        return IN_PROGRESS

    def _meet(self, communicator, value):
        """Every rank's value, or None after an abort."""
        with self._changed:
            communicator.calls += 1
            posted = self._posted.setdefault((communicator.world, communicator.calls), {})
            posted[communicator.rank] = value
            self._changed.notify_all()
            self._changed.wait_for(lambda: len(posted) == communicator.size or communicator.aborting.is_set())
            return [posted[rank] for rank in sorted(posted)] if len(posted) == communicator.size else None

    def _use(self, handle):
        communicator = self.communicators[handle - 1]
        if communicator.aborting.is_set():
            self.breaches.append("used during or after its abort")
        return communicator

    def _poll(self, handle, state):
        state[0] = self._use(handle).state
        return 0

    def _collective(self, combine):
        def call(source, target, count, dtype, *rest):
            *options, handle, stream = rest
            communicator = self._use(handle)
            self.streams.add(stream)
            if communicator.state == IN_PROGRESS:
                self.breaches.append("called while in progress")

            def kernel():
                data = bytearray(ctypes.string_at(source, count * TYPES[dtype].itemsize))
                if parts := self._meet(communicator, torch.frombuffer(data, dtype=TYPES[dtype])):
                    result = combine(parts, *options)
                    ctypes.memmove(target, result.data_ptr(), result.nbytes)

            def record():
                self.launching.wait()
                if communicator.capture is None:
                    self.breaches.append("the capture ended under a launch")
                else:
                    communicator.capture.append(kernel)
                    communicator.graphs.append(kernel)

            # Running the kernel in the launch is what a full launch queue comes to.
            return self._start(communicator, kernel if communicator.capture is None else record)

        return call

    def _abort(self, handle):
        communicator = self._use(handle)
        with self._changed:
            communicator.aborting.set()
            self._changed.notify_all()
        communicator.job.join()
        with self._changed:
            self._changed.wait_for(lambda: not communicator.graphs)
        communicator.freed = True
        return 0


def _ring_sum(parts, operation):
    """As in a ring, each chunk's sum starts at another rank."""
    assert operation == 0
    chunks = zip(*(part.tensor_split(len(parts)) for part in parts), strict=True)
    return torch.cat([sum(terms[start:] + terms[:start]) for start, terms in enumerate(chunks)])
