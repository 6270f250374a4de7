"""Makes CudaOps believe that CPU tensors are on a GPU. Only for a process that test_emulated.py has started."""

import ctypes
import dataclasses
import functools
import re
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from phalanx.kernels.cuda import base
from phalanx.kernels.cuda.ops import CudaOps
from tests.kernels.cuda.emulator.build import ARCHITECTURE, DRIVER, kernels_path
from tests.kernels.cuda.emulator.floats import patch_floats


def _inline_asm(asm, constraints, args, dtype, is_pure, pack):
    """The interpreter runs no PTX. This knows a copy, and a `lop3` with a `mov` that splits its result."""
    if asm == "mov.b32 $0, $1;":
        assert constraints in ("=r,r", "=f,f") and pack * dtype.primitive_bitwidth == 32
        return args[0]
    pattern = r"\{ \.reg \.b32 (\w+); lop3\.b32 \1, \$2, \$3, \$4, (\w+); mov\.b32 \{\$0, \$1\}, \1; \}"
    table = int(re.fullmatch(pattern, asm.value)[2], 0)
    assert (constraints, dtype, pack) == ("=h,=h,r,r,r", (tl.float16, tl.float16), 1)
    a, b, c = (argument.handle.data for argument in args)
    terms = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table >> i & 1]
    halves = np.bitwise_or.reduce(terms)[..., None].view(np.float16)
    shape = tl.block_type(tl.float16, list(a.shape))
    return [tl.tensor(interpreter.TensorHandle(halves[..., i].copy(), tl.float16), shape) for i in range(2)]


def _patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
    """Triton 3.6 makes a loop's bound of a one-element array with int(), which a recent NumPy refuses."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.squeeze()))


_patched_modules = set()


def _call(function, *arguments, **options):
    """The interpreter patches its whole language again at each call of a nested function, which is most of its time."""
    if function.fn.__module__ not in _patched_modules:
        _patched_modules.add(function.fn.__module__)
        interpreter._patch_lang(function.fn)
    return function.rewrite()(*arguments, **options)


_np_dtype = functools.cache(interpreter._get_np_dtype)


def _skip_idle_work(monkeypatch):
    """For each integer operation the interpreter computes a check for overflow, whose result it never reads."""
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(interpreter, "_get_np_dtype", lambda dtype: _np_dtype(_holder(dtype.scalar)))


def _holder(scalar):
    return tl.uint64 if scalar.is_ptr() else scalar


class EmulatedGpu:
    def __init__(self, folder, monkeypatch):
        self._folder = folder
        self._driver = ctypes.CDLL(folder / DRIVER)
        stream = SimpleNamespace(cuda_stream=ctypes.addressof(ctypes.c_char.in_dll(self._driver, "torch_stream")))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda index: stream)
        patch_floats(monkeypatch)
        _skip_idle_work(monkeypatch)
        monkeypatch.setattr(interpreter, "_patch_lang_tensor", _patch_tensor)
        monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", _call)
        # The cubins are never run, and only those of ARCHITECTURE are in the cache.
        build = base.build_cubin
        monkeypatch.setattr(base, "build_cubin", lambda source, dtype, _: build(source, dtype, ARCHITECTURE))
        monkeypatch.setattr(tl, "inline_asm_elementwise", _inline_asm)

    def make_ops(self, dtype, deterministic=False, avoided=(), fp8_cache=False, architecture=ARCHITECTURE):
        kernels = ctypes.CDLL(kernels_path(self._folder, dtype))
        self._driver.use_host_kernels(ctypes.c_void_p(kernels._handle))
        major, minor = divmod(architecture, 10)
        gpu = SimpleNamespace(name="the emulator", major=major, minor=minor, multi_processor_count=8)
        with (
            mock.patch.multiple(
                torch.cuda, is_available=lambda: True, current_device=lambda: 0, get_device_properties=lambda _: gpu
            ),
            mock.patch.object(triton.runtime, "driver"),
        ):
            return CudaOps(torch.device("cpu"), dtype, deterministic, avoided, fp8_cache)
