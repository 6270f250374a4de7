"""The way from Python to a kernel: each call is checked, and then run at once or recorded for a replay."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

import phalanx.kernels.cpu._native as _native
from phalanx.kernels.cpu.memory import Arena

if TYPE_CHECKING:
    Argument = Tensor | _native.Exchange | float | None

Arguments = tuple[Tensor | float | None, ...]


class Aborted(RuntimeError):
    """A collective was abandoned because its exchange was aborted. What the step wrote is garbage."""


def check(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int | None) -> torch.Size:
    """Returns the shape of a tensor that a kernel can safely be given. None in `shape` stands for any size."""
    actual = tensor.shape
    if tensor.dtype == dtype and tensor.is_cpu and tensor.is_contiguous() and len(actual) == len(shape):
        for size, expected in zip(actual, shape, strict=True):
            if expected is not None and size != expected:
                break
        else:
            return actual
    sizes = ", ".join("any" if size is None else str(size) for size in shape)
    raise ValueError(
        f"{name} must be a contiguous {dtype} [{sizes}] on the CPU, "
        f"not {tensor.dtype} {list(actual)} with strides {list(tensor.stride())} on {tensor.device}."
    )


@dataclass
class _Recording:
    in_arena: bool
    calls: list[bytes] = field(default_factory=list)
    owners: dict[int, object] = field(default_factory=dict)  # of the memory that the calls point to, by id


class Stream:
    """A thread pool and the kernels of one instruction set and dtype.

    Outside a capture, several threads may call at once. One gets the pool, and the others each work alone.
    """

    def __init__(self, instruction_set: str, dtype: torch.dtype, threads: int) -> None:
        self._variant = instruction_set, str(dtype).removeprefix("torch.")
        self._threads, self._pool = threads, _native.new_pool(threads)
        self._pool_lock, self._empty_pool = threading.Lock(), _native.new_pool(1)
        self._arena = Arena()
        self._recording: _Recording | None = None

    def set_threads(self, threads: int) -> None:
        if threads != self._threads:
            self._threads, self._pool = threads, _native.new_pool(threads)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A tensor for a kernel's output."""
        if self._recording is None or not self._recording.in_arena:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return self._arena.empty(shape, dtype)

    def call(self, kernel: str, *arguments: "Argument", holding: object = None) -> None:
        """Tensors are passed as pointers, and None as a null one. `holding` owns what an address table points to."""
        values = [a.data_ptr() if isinstance(a, Tensor) else 0 if a is None else a for a in arguments]
        call = _native.encode(*self._variant, kernel, values)
        if self._recording is None:
            self.run(call)
            return
        self._recording.calls.append(call)
        owners = self._recording.owners
        owners[id(holding)] = holding
        for argument, value in zip(arguments, values, strict=True):
            if isinstance(argument, int) or id(argument) in owners:
                continue
            # Holding on to an activation would stop its place from being used again.
            if not (isinstance(value, int) and self._arena.holds(value)):
                owners[id(argument)] = argument

    def capture(self, forward: Callable[[], Tensor], in_arena: bool = True) -> "Replay":
        """Without `in_arena` the outputs have memory of their own, so the calls may read another capture's output."""
        if self._recording is not None:
            raise RuntimeError("A capture cannot start inside another.")
        if in_arena:
            self._arena.reset()
        recording = self._recording = _Recording(in_arena)
        try:
            output = forward()
        finally:
            self._recording = None
        return Replay(self, b"".join(recording.calls), tuple(recording.owners.values()), output)

    def run(self, calls: bytes) -> None:
        has_pool = self._pool_lock.acquire(blocking=False)
        try:
            if not _native.run(self._pool if has_pool else self._empty_pool, calls):
                raise Aborted("The exchange was aborted.")
        finally:
            if has_pool:
                self._pool_lock.release()


@dataclass(frozen=True, eq=False, repr=False)
class Replay:
    """Recorded calls, with everything that they point to."""

    stream: Stream
    calls: bytes
    owners: tuple[object, ...]
    output: Tensor

    def __call__(self) -> Tensor:
        self.stream.run(self.calls)
        return self.output
