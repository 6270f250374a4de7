"""Checks the one-shot collectives against exact results, and times them against NCCL's."""

import contextlib
import gc
import itertools
import struct
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.council import Council

if TYPE_CHECKING:
    from phalanx.kernels.cuda.peers.launches import OneShot

NCCL, ONE_SHOT = "nccl", "one-shot"

_CHECK_LIMIT_S = 5.0
"""A driver can report peer access where no write ever arrives."""
_SMALLEST_BYTES = 4096
_CALLS, _REPLAYS = 16, 4
_SECONDS = struct.Struct("d")


def check_one_shot(
    council: Council, one_shot: "OneShot", abort: Callable[[], None], dtype: torch.dtype, rounds_each: bool
) -> None:
    """Raises if a result on this rank is wrong or late. `abort` ends the kernels' waits, and leaves NCCL alone."""
    rank, size, device = council.group.rank, council.group.size, council.device
    salts = itertools.count()

    def make(count: int, kind: torch.dtype) -> Tensor:
        """Exact in every type and on every GPU, and new each time, so that a stale lane cannot pass."""
        salt = next(salts)
        places = torch.arange(count, dtype=torch.int32, device=device)
        return ((places * (2 * salt + 1) + places // 251 + salt) % 251 - 125).to(kind) * 2.0 ** (salt % 5 - 6)

    def sum_differs(count: int, kind: torch.dtype) -> Tensor:
        terms = [make(count, kind) for _ in range(size)]
        total = terms[0].to(kind if rounds_each else torch.float32)
        for term in terms[1:]:
            total = total + term
        return (one_shot.all_reduce(terms[rank].clone()) != total.to(kind)).any()

    def gather_differs(rows: int, widths: list[int]) -> Tensor:
        parts = [make(rows * width, dtype).view(rows, width) for width in widths]
        return (one_shot.all_gather(parts[rank], widths) != torch.cat(parts, 1)).any()

    late, most = threading.Event(), one_shot.most_bytes // dtype.itemsize

    def give_up() -> None:
        late.set()
        abort()

    timer = threading.Timer(_CHECK_LIMIT_S, give_up)
    timer.start()
    try:
        # The largest come twice, to fill both sets of lanes.
        sums = [sum_differs(count, dtype) for count in (1, 4099, most, most)] + [sum_differs(37, torch.float32)]
        gathers = [gather_differs(3, [5 * r for r in range(size)]), gather_differs(7, [512] * size)]
        council.wait()
    finally:
        timer.cancel()
        timer.join()
    if late.is_set():
        raise TimeoutError(f"the other ranks' writes did not arrive within {_CHECK_LIMIT_S:g} s")
    for op, differences in ("all-reduce", sums), ("all-gather", gathers):
        if any(differences):
            raise ArithmeticError(f"an {op} gave a wrong result")


def race(
    council: Council, candidates: Mapping[str, Callable[[Tensor], Tensor]], dtype: torch.dtype, most_bytes: int
) -> pb.Choice:
    """The faster candidate for each size, by the bytes that one rank gives. Every rank gets the same answer."""
    ladder = {min(_SMALLEST_BYTES * 4**power, most_bytes) for power in range(most_bytes.bit_length())}
    choice = pb.Choice()
    # The last size is too large for an inbox. So the last range, which takes all larger sizes, is NCCL's.
    for size in [*sorted(ladder), 2 * most_bytes]:
        x = torch.zeros(1, size // dtype.itemsize, dtype=dtype, device=council.device)
        names = [NCCL, ONE_SHOT] if size <= most_bytes else [NCCL]
        seconds = {name: _slowest_rank_s(council, time_in_graph(council, candidates[name], x)) for name in names}
        best = min(seconds, key=seconds.__getitem__)
        if not choice.ranges or choice.ranges[-1].candidate != best:
            choice.ranges.add(candidate=best)
        choice.ranges[-1].largest = size
        choice.ranges[-1].timings.add(size=size, seconds=seconds[best], default_seconds=seconds[NCCL])
    return choice


def time_in_graph(council: Council, collective: Callable[[Tensor], Tensor], x: Tensor) -> float:
    """The seconds of one call. Steps are replayed, and an eager call of NCCL would mostly time the host."""
    graph = torch.cuda.CUDAGraph()

    def capture() -> None:
        with contextlib.ExitStack() as cleanup:
            if gc.isenabled():
                # A destructor that called CUDA would spoil the capture.
                gc.disable()
                cleanup.callback(gc.enable)
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for _ in range(_CALLS):
                    collective(x)
            except BaseException:
                # A stream that is left capturing can run nothing more.
                with contextlib.suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()

    try:
        collective(x)
        council.wait()
        council.all_do(capture)
        # The first replay is not timed: it takes up the ranks' different starts.
        ends = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS)]
        for end in ends:
            council.group.replay(graph.replay)
            end.record()
        council.wait()
        return float(min(start.elapsed_time(end) for start, end in itertools.pairwise(ends))) / 1000 / _CALLS
    finally:
        # Not left to garbage collection: NCCL's abort waits for the graph.
        graph.reset()


def _slowest_rank_s(council: Council, seconds: float) -> float:
    return float(max(_SECONDS.unpack(heard)[0] for heard in council.share(_SECONDS.pack(seconds))))
