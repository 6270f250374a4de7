"""This machine's devices: what it has, which kernels run on them, and what their errors mean."""

import contextlib
import ctypes
import importlib
import os
import platform
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from phalanx.errors import ConfigError
from phalanx.host.resources import available_cores
from phalanx.kernels.ops import Ops
from phalanx.kernels.reference import ReferenceOps
from phalanx.kernels.tuned import KernelsUnavailable, TunedOps
from phalanx.protos import shard_pb2 as pb

WHOLE_BACK_END = "all"
"""The path of kernels that cannot run at all."""


def _gpu_uuids() -> list[str]:
    """Makes no CUDA context, so a standby holds no memory on any GPU."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]


def _gpu_problem() -> str:
    """Why torch sees no GPU, if the fault lies between it and the driver."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    if not version.value:
        return ""
    newest = f"{version.value // 1000}.{version.value % 1000 // 10}"
    remedy = f"install a build of torch for CUDA {newest} or earlier"
    if not torch.version.cuda:
        return f"This machine has an NVIDIA driver, but torch {torch.__version__} is built without CUDA; {remedy}"
    if int(torch.version.cuda.partition(".")[0]) > version.value // 1000:
        return (
            f"The NVIDIA driver is too old for torch: it runs CUDA up to {newest}, and torch {torch.__version__} needs "
            f"{torch.version.cuda}; upgrade the driver, or {remedy}"
        )
    return ""


def _processor() -> str:
    """Arm's kernels give a part number in place of a name."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if line.startswith(("model name", "CPU part")):
                return line.partition(":")[2].strip()
    return platform.machine()


def describe_machine() -> pb.Machine:
    gpus = _gpu_uuids()
    try:
        instruction_sets = importlib.import_module("phalanx.kernels.cpu._native").instruction_sets()
    except ImportError:
        instruction_sets = []
    host_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return pb.Machine(
        host_id=host_id,
        namespace_id=f"{host_id}/{os.readlink('/proc/self/ns/net')}",
        gpus=gpus,
        gpu_bfloat16=all(torch.cuda.get_device_capability(index) >= (8, 0) for index in range(len(gpus))),
        gpu_memory_bytes={gpu: torch.cuda.get_device_properties(i).total_memory for i, gpu in enumerate(gpus)},
        gpu_problem="" if gpus else _gpu_problem(),
        cores=available_cores(),
        native_cpu_kernels=bool(instruction_sets),
        instruction_sets=instruction_sets,
        gpu_names={gpu: torch.cuda.get_device_name(index) for index, gpu in enumerate(gpus)},
        processor=_processor(),
        versions={
            "python": platform.python_version(),
            "torch": torch.__version__,
            "numpy": np.__version__,
            "cuda": torch.version.cuda or "",
        },
    )


def open_ops(wanted: pb.Slice, compiling: Callable[[bool], None]) -> Ops:
    """The fastest kernels, less the slice's fallbacks, or else raises KernelsUnavailable.

    `compiling` is told when a kernel's compilation starts and ends.
    """
    dtype, avoided, device = getattr(torch, wanted.dtype), set(wanted.fallbacks), torch.device("cpu")
    is_plain = wanted.reference_kernels or WHOLE_BACK_END in avoided
    if wanted.gpu:
        torch.cuda.set_device(device := torch.device("cuda", _gpu_uuids().index(wanted.gpu)))
        # cuDNN builds a plan for each new shape, so each new size of picture would stall every stream.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if is_plain:
        ops: Ops = ReferenceOps(device, dtype, wanted.fp8_cache)
    elif wanted.gpu:
        ops = _cuda_ops(device, dtype, wanted, compiling)
    else:
        from phalanx.kernels.cpu.ops import CpuOps

        ops = CpuOps(
            dtype, wanted.threads, instruction_set=wanted.instruction_set, avoided=avoided, fp8_cache=wanted.fp8_cache
        )
    set_threads(ops, wanted.threads)
    if wanted.deterministic and (inexact := avoided.difference(ops.exact_paths if isinstance(ops, TunedOps) else ())):
        path = min(inexact)
        raise ConfigError(
            f"--deterministic cannot be kept: the self-check failed for {path} ({wanted.fallbacks[path]}), and the "
            "results of its safe path depend on the batch. Drop --deterministic to use that path."
        )
    return ops


def set_threads(ops: Ops, threads: int) -> None:
    ops.set_threads(threads := max(threads, 1))
    heavy = {"linear", "quantized_linear", "attention"}
    is_native = isinstance(ops, TunedOps) and ops.device.type == "cpu" and heavy.isdisjoint(ops.avoided)
    # Unless torch does the heavy work, its threads would only spin on the cores that ours need.
    torch.set_num_threads(1 if is_native else threads)


def _cuda_ops(device: torch.device, dtype: torch.dtype, wanted: pb.Slice, compiling: Callable[[bool], None]) -> Ops:
    try:
        import triton

        from phalanx.kernels.cuda.ops import CudaOps
    except ImportError as error:
        raise KernelsUnavailable(f"{error}; install the cuda extra") from error
    triton.knobs.runtime.jit_cache_hook = lambda **_: compiling(True)
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: compiling(False)
    return CudaOps(device, dtype, wanted.deterministic, wanted.fallbacks, wanted.fp8_cache)


def check(device: torch.device) -> None:
    """Returns once the device has finished its work and can do more."""
    torch.ones(1, device=device).item()


class ShortageError(ConfigError):
    """A device has too little memory."""


def is_out_of_memory(error: BaseException) -> bool:
    signs = "out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "Cannot allocate memory"
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


def is_sticky(error: BaseException) -> bool:
    """Whether an error left the CUDA context unusable. Decided without touching the device."""
    if is_out_of_memory(error):
        return False
    return isinstance(error, torch.AcceleratorError) or any(
        sign in str(error) for sign in ("CUDA error", "CUDA_ERROR", "Error [CUDA]")
    )
