"""Gives Triton's interpreter bfloat16 and E4M3. It holds them as integers, and converts them only roughly."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}


def _is_narrow(dtype):
    return dtype.scalar.name in _NARROW


def _values(handle):
    if not _is_narrow(handle.dtype):
        return handle.data
    return torch.from_numpy(np.array(handle.data, order="C")).view(_NARROW[handle.dtype.scalar.name]).float().numpy()


def _handle(values, dtype):
    held = interpreter._get_np_dtype(dtype)
    if not _is_narrow(dtype):
        return interpreter.TensorHandle(values.astype(held), dtype.scalar)
    numbers = torch.from_numpy(np.array(values, np.float32, order="C"))
    # A GPU saturates E4M3.
    numbers = numbers.clamp(-448, 448) if dtype.scalar.is_fp8() else numbers
    bits = numbers.to(_NARROW[dtype.scalar.name]).view(getattr(torch, held.name))
    return interpreter.TensorHandle(bits.numpy(), dtype.scalar)


def _dot(a, b, sums, precision, *_):
    """BLAS may sum a tile's edge rows in another order than the rest, as no GPU does. In float64 that cannot show."""
    left, right = _values(a), _values(b)
    if a.dtype.scalar == tl.float32 and precision.name == "TF32":
        left, right = ((values.view(np.int32) & -1 << 13).view(np.float32) for values in (left, right))
    return _handle(np.matmul(left, right, dtype=np.float64) + sums.data, sums.dtype)


def _cast(source, dtype, rounding=None):
    return _handle(_values(source), dtype)


def patch_floats(monkeypatch):
    builder = interpreter.interpreter_builder

    def binary_op(left, right, op, plain=builder.binary_op):
        if not _is_narrow(left.dtype):
            return plain(left, right, op)
        result = op(_values(left), _values(right))
        return interpreter.TensorHandle(result, tl.int1) if result.dtype == bool else _handle(result, left.dtype)

    def fma(x, y, z):
        return _handle(_values(x).astype(np.float64) * _values(y) + _values(z), z.dtype)

    methods = {"create_dot": _dot, "cast_impl": _cast, "create_fp_to_fp": _cast, "binary_op": binary_op}
    methods |= {"create_fma": fma, "get_bf16": lambda value: _handle(np.array([value]), tl.bfloat16)}
    for name, method in methods.items():
        monkeypatch.setattr(builder, name, method, raising=False)
