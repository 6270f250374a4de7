"""CUDA graphs of decode steps."""

import contextlib
import gc
from collections.abc import Callable

import torch
from torch import Tensor

from phalanx.logs import log
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group

_BATCHES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)


def graph_batches(limits: pb.Slice) -> list[int]:
    """The sizes that a decode batch is padded to. A larger one runs without a graph."""
    largest = min(limits.max_num_seqs, limits.max_num_batched_tokens, _BATCHES[-1])
    return [*(batch for batch in _BATCHES if batch < largest), largest]


class Graphs:
    """Those of one epoch, since they hold its communicator.

    A batch size runs eagerly when it is first met, and is captured when it is next met. So readiness waits for no
    capture, and all ranks capture at the same step with no need to agree on it.
    """

    def __init__(self, group: Group, output: Tensor) -> None:
        """Every graph leaves its result in `output`, so all can share one pool and be replayed in any order."""
        self._group = group
        self._output = output
        self._pool = torch.cuda.graph_pool_handle()
        self._warm: set[int] = set()
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def run(self, batch: int, forward: Callable[[], Tensor]) -> Tensor:
        """For one batch size, `forward` must always read the same addresses."""
        if batch not in self._warm:
            self._warm.add(batch)
            return forward()
        if batch not in self._graphs:
            self._capture(batch, forward)
        self._group.replay(self._graphs[batch].replay)
        return self._output[:batch]

    def destroy(self) -> None:
        """Not left to garbage collection: NCCL's abort waits for them, and a traceback may still refer to one."""
        while self._graphs:
            self._graphs.popitem()[1].reset()

    def _capture(self, batch: int, forward: Callable[[], Tensor]) -> None:
        # torch.cuda.graph would wait for the device, and empty the allocator's cache.
        graph = self._graphs[batch] = torch.cuda.CUDAGraph()
        with contextlib.ExitStack() as cleanup:
            if gc.isenabled():
                # A destructor that called CUDA would spoil the capture.
                gc.disable()
                cleanup.callback(gc.enable)
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                self._output[:batch].copy_(forward())
            except BaseException:
                # A stream that is left capturing can run nothing more.
                with contextlib.suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        log.debug("Captured a CUDA graph", batch=batch)
