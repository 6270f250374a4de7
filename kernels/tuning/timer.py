"""How an op is timed. The CPU's timer is in kernels/cpu."""

import contextlib
import gc
import itertools
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from phalanx.protos import shard_pb2 as pb

_CALLS_IN_A_GRAPH = 4
_LEAST_S = 1e-7
_PEAK_SIDE = 4096


class Timer(ABC):
    @abstractmethod
    def measure(self, run: Callable[[], Tensor], is_replayed: bool) -> tuple[list[float], Tensor]:
        """Several times of one call, in seconds, and its result. `run` must have run once, so that it is compiled."""

    @abstractmethod
    def limits(self) -> pb.Card:
        """The most that the device can read and multiply."""


class GpuTimer(Timer):
    """Before each call it reads a buffer of twice the L2 cache, because in a step other layers do as much.

    That read is timed alone and subtracted, which also takes off the cost of launching a graph and of the events. It
    is a read, because a write would leave dirty lines, whose eviction the op would pay for.
    """

    samples = 5

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._gpu = torch.cuda.get_device_properties(device)
        self._buffer = torch.zeros(self._gpu.L2_cache_size // 2, dtype=torch.float32, device=device)
        self._flush_s: dict[bool, float] = {}

    def measure(self, run: Callable[[], Tensor], is_replayed: bool) -> tuple[list[float], Tensor]:
        if is_replayed not in self._flush_s:
            self._buffer.sum()
            self._flush_s[is_replayed] = statistics.median(self._with_flush(lambda: self._buffer, is_replayed)[0])
        times, result = self._with_flush(run, is_replayed)
        return [max(seconds - self._flush_s[is_replayed], _LEAST_S) for seconds in times], result

    def limits(self) -> pb.Card:
        """Bandwidth follows from the card's attributes. The peaks are cuBLAS's, on a large product."""
        # The clock is in kHz, the bus in bits, and memory moves data twice a cycle.
        card = pb.Card(bytes_per_s=2 * 1000 * self._gpu.memory_clock_rate * self._gpu.memory_bus_width / 8)
        # Zeros would draw less power than a model's numbers, and so run at a higher clock.
        x, flops = torch.randn(_PEAK_SIDE, _PEAK_SIDE, device=self._device).to(self._dtype), 2 * _PEAK_SIDE**3
        card.flops_per_s = flops / self._best_s(lambda: x @ x.T)
        if (self._gpu.major, self._gpu.minor) >= (8, 9):
            codes, one = x.to(torch.float8_e4m3fn), torch.ones((), device=self._device)
            seconds = self._best_s(lambda: torch._scaled_mm(codes, codes.T, one, one, out_dtype=torch.bfloat16))
            card.fp8_flops_per_s = flops / seconds
        return card

    def _best_s(self, run: Callable[[], Tensor]) -> float:
        run()
        return min(self._time(run))

    def _with_flush(self, run: Callable[[], Tensor], is_replayed: bool) -> tuple[list[float], Tensor]:
        def call() -> Tensor:
            self._buffer.sum()
            return run()

        if not is_replayed:
            return self._time(call), run()
        # Each graph has a pool of its own, because torch asserts if a pool is used after a failed capture.
        graph = torch.cuda.CUDAGraph()
        try:
            with _capturing(graph):
                for _ in range(_CALLS_IN_A_GRAPH - 1):
                    call()
                result = call()
            times = [seconds / _CALLS_IN_A_GRAPH for seconds in self._time(graph.replay)]
            result = result.clone()
        finally:
            graph.reset()
        # Nothing else frees a dead graph's pool.
        torch.cuda.empty_cache()
        return times, result

    def _time(self, run: Callable[[], object]) -> list[float]:
        """The first run is not timed. It uploads a graph, and lets the host get ahead of the device."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(self.samples + 1)]
        for event in events:
            run()
            event.record()
        events[-1].synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(events)]


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """The current stream must not be the default one."""
    with contextlib.ExitStack() as cleanup:
        if gc.isenabled():
            # A destructor that called CUDA would spoil the capture.
            gc.disable()
            cleanup.callback(gc.enable)
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            yield
        except BaseException:
            # A stream that is left capturing can run nothing more.
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
