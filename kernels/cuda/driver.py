"""Loads cubins and launches their kernels through the driver API, in torch's context and on torch's stream."""

import ctypes
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

Argument = Tensor | int | float | None
"""To a kernel, a tensor or None is a pointer, an int is a 64-bit integer, and a float is a 32-bit float."""


class DriverError(RuntimeError):
    """A call to the CUDA driver failed."""


class Context:
    """One GPU's primary context, which is the one that torch uses. Kernels stay loaded until the process ends."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._functions: dict[str, Any] = {}
        checked("Starting CUDA", driver.cuInit(0))
        (device,) = checked(f"Finding GPU {index}", driver.cuDeviceGet(index))
        (self._handle,) = checked(f"Opening GPU {index}", driver.cuDevicePrimaryCtxRetain(device))

    def activate(self) -> None:
        """Makes this the calling thread's GPU, for torch and Triton too. A new thread starts with none."""
        checked("Selecting the GPU", driver.cuCtxSetCurrent(self._handle))

    def load(self, name: str, cubin: bytes) -> None:
        self.activate()
        (module,) = checked(f"Loading {name}", driver.cuModuleLoadData(cubin))
        (self._functions[name],) = checked(f"Loading {name}", driver.cuModuleGetFunction(module, name.encode()))

    def has(self, name: str) -> bool:
        return name in self._functions

    def launch(self, name: str, grid: tuple[int, int], threads: int, *arguments: Argument, stream: Any = None) -> None:
        """Queues the kernel, by default on torch's stream. It does not wait, so a CUDA graph can capture the call."""
        if 0 in grid:
            return
        self.activate()
        if stream is None:
            stream = driver.CUstream(torch.cuda.current_stream(self._index).cuda_stream)
        parameters = tuple(zip(*map(_typed, arguments), strict=True))
        checked(name, driver.cuLaunchKernel(self._functions[name], *grid, 1, threads, 1, 1, 0, stream, parameters, 0))


def _typed(argument: Argument) -> tuple[int | float, type]:
    if isinstance(argument, int):
        return argument, ctypes.c_longlong
    if isinstance(argument, float):
        return argument, ctypes.c_float
    return 0 if argument is None else argument.data_ptr(), ctypes.c_void_p


def checked(action: str, result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != 0:
        _, meaning = driver.cuGetErrorString(result[0])
        raise DriverError(f"{action} failed with {result[0].name}: {(meaning or b'unknown error').decode()}.")
    return result[1:]
