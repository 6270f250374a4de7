"""The collectives of one epoch."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

import torch
from torch import Tensor

from phalanx.protos import shard_pb2 as pb
from phalanx.shard.reporter import Findings

POLL_S = 0.02
"""How soon a wait that cannot be interrupted notices an abort."""

T = TypeVar("T")


class GroupAbortedError(Exception):
    """The scheduler ended the epoch."""


class PeerLostError(Exception):
    """A collective broke, most likely because another rank did."""


class Group:
    """A group of one, and the base of the transports.

    Waits have no deadline of their own: the scheduler has it, and ends them with `abort`. Only `abort` and `entered`
    may be used from another thread.
    """

    capturable = True
    """Whether `Ops.capture`, or on a GPU a CUDA graph, can record these collectives."""
    variant = ""
    """Differs between groups whose graphs hold different kernels for a collective. All ranks have the same."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self.aborted = threading.Event()
        self._entered = 0
        self._waited_s = 0.0

    @property
    def entered(self) -> int:
        """The collectives that this rank has reached."""
        return self._entered

    @property
    def waited_s(self) -> float:
        """How long this rank's collectives have waited for other ranks. Waits on a GPU are not counted."""
        return self._waited_s

    def has_boards(self, words: int) -> bool:
        """Whether `board` and `publish` can be used for that many float32 words."""
        return self.size == 1

    def board(self, index: int, tokens: int, words: int) -> Tensor | None:
        """float32 [tokens, words] in memory that all ranks share, or None if any memory will do.

        There are two boards, which ranks use in turn: once all have published one, all have finished reading the other.
        """
        return None

    def open(self) -> str:
        """On rank 0, opens the place where the ranks meet and returns its address."""
        return ""

    def join(self, rendezvous: str) -> None:
        """Meets the other ranks."""

    def choose(self, dtype: torch.dtype, join: pb.Join, findings: Findings) -> None:
        """Settles how the collectives run for the whole epoch. It comes after `join`, and before any collective."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of x over the ranks. It may be x itself."""
        self._enter()
        return x

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Rank r gives [R, widths[r]], and rank 0 gets [R, sum(widths)]. Other ranks must ignore their result."""
        self._enter()
        return x

    def all_gather(self, parts: Sequence[Tensor], widths: Sequence[int]) -> Tensor:
        """Rank r gives parts that side by side are [T, widths[r]], and every rank gets [T, sum(widths)]."""
        self._enter()
        (whole,) = parts
        return whole

    def publish(self, own: Tensor, whole: Tensor) -> None:
        """An all-gather with no copy. `own` is the part of a board that this rank wrote, and it may then read all."""
        self._enter()

    def broadcast(self, x: Tensor) -> Tensor:
        """Rank 0's int32 x. It may be x itself."""
        self._enter()
        return x

    def bind_broadcast(self, x: Tensor) -> Callable[[], Tensor]:
        """A call that broadcasts into x. Only for a capturable group on a CPU."""
        return functools.partial(self.broadcast, x)

    def replay(self, launch: Callable[[], None]) -> None:
        """Launches a CUDA graph that recorded collectives of this group."""
        self._enter()
        launch()

    def abort(self) -> None:
        """Ends every present and later wait. Never blocks."""
        self.aborted.set()

    def close(self) -> None:
        """Frees what the group holds, after `abort`, and without the help of any peer."""

    def check(self) -> None:
        if self.aborted.is_set():
            raise GroupAbortedError

    def _enter(self) -> None:
        self.check()
        self._entered += 1

    def _abortable(self, call: Callable[[], T]) -> T:
        """Runs a call that blocks on peers. On an abort it is left to time out by itself."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name="join", daemon=True).start()
        while not wait([future], POLL_S).done:
            self.check()
        return future.result()
