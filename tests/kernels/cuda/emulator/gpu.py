"""Makes CudaOps believe that CPU tensors are on a GPU. Only for a process that test_emulated.py has started."""

import ctypes
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.runtime import interpreter

from phalanx.kernels.cuda.ops import CudaOps
from tests.kernels.cuda.emulator.build import ARCHITECTURE, DRIVER, kernels_path


def _dot(a, b, sums, *_):
    """BLAS may sum a tile's edge rows in another order than the rest, as no GPU does. In float64 that cannot show."""
    product = np.matmul(a.data, b.data, dtype=np.float64)
    return interpreter.TensorHandle((product + sums.data).astype(sums.data.dtype), sums.dtype.scalar)


class EmulatedGpu:
    def __init__(self, folder, monkeypatch):
        self._folder = folder
        self._driver = ctypes.CDLL(folder / DRIVER)
        stream = SimpleNamespace(cuda_stream=ctypes.addressof(ctypes.c_char.in_dll(self._driver, "torch_stream")))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda index: stream)
        monkeypatch.setattr(interpreter.interpreter_builder, "create_dot", _dot)

    def make_ops(self, dtype, deterministic=False):
        kernels = ctypes.CDLL(kernels_path(self._folder, dtype))
        self._driver.use_host_kernels(ctypes.c_void_p(kernels._handle))
        major, minor = divmod(ARCHITECTURE, 10)
        gpu = SimpleNamespace(name="the emulator", major=major, minor=minor, multi_processor_count=8)
        with (
            mock.patch.multiple(
                torch.cuda, is_available=lambda: True, current_device=lambda: 0, get_device_properties=lambda _: gpu
            ),
            mock.patch.object(triton.runtime, "driver"),
        ):
            return CudaOps(torch.device("cpu"), dtype, deterministic)
