"""This machine's devices: what it has, which kernels run on them, and what their errors mean."""

import importlib
import os
import platform
from collections.abc import Callable
from pathlib import Path

import torch

from phalanx.errors import ConfigError
from phalanx.kernels.ops import Ops
from phalanx.kernels.reference import ReferenceOps
from phalanx.logs import log
from phalanx.protos import shard_pb2 as pb
from phalanx.resources import available_cores


def _gpu_uuids() -> list[str]:
    """Makes no CUDA context, so a standby holds no memory on any GPU."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]


def describe_machine() -> pb.Machine:
    gpus = _gpu_uuids()
    try:
        importlib.import_module("phalanx.kernels.cpu.ops")
        native = True
    except ImportError:
        native = False
    host_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return pb.Machine(
        host_id=host_id,
        namespace_id=f"{host_id}/{os.readlink('/proc/self/ns/net')}",
        gpus=gpus,
        gpu_bfloat16=all(torch.cuda.get_device_capability(index) >= (8, 0) for index in range(len(gpus))),
        cores=available_cores(),
        native_cpu_kernels=native,
        versions={"python": platform.python_version(), "torch": torch.__version__, "cuda": torch.version.cuda or ""},
    )


def open_ops(wanted: pb.Slice, compiling: Callable[[bool], None]) -> Ops:
    """The fastest kernels that work. `compiling` is told when a kernel's compilation starts and ends."""
    dtype = getattr(torch, wanted.dtype)
    if wanted.gpu:
        return _open_gpu(torch.device("cuda", _gpu_uuids().index(wanted.gpu)), dtype, wanted, compiling)
    if wanted.reference_kernels:
        torch.set_num_threads(wanted.threads)
        return ReferenceOps(torch.device("cpu"), dtype)
    from phalanx.kernels.cpu.ops import CpuOps

    # torch's own threads would spin on the cores that ours need.
    torch.set_num_threads(1)
    return CpuOps(dtype, wanted.threads)


def _open_gpu(device: torch.device, dtype: torch.dtype, wanted: pb.Slice, compiling: Callable[[bool], None]) -> Ops:
    torch.cuda.set_device(device)
    if wanted.reference_kernels:
        return ReferenceOps(device, dtype)
    try:
        import triton

        from phalanx.kernels.cuda.compiler import KernelsUnavailable
        from phalanx.kernels.cuda.ops import CudaOps
    except ImportError as error:
        reason = f"{error}; install the cuda extra"
    else:
        triton.knobs.runtime.jit_cache_hook = lambda **_: compiling(True)
        triton.knobs.runtime.jit_post_compile_hook = lambda **_: compiling(False)
        try:
            return CudaOps(device, dtype, wanted.deterministic)
        except KernelsUnavailable as error:
            reason = str(error)
    if wanted.deterministic:
        raise ConfigError(f"--deterministic needs the CUDA kernels, which cannot run: {reason}")
    log.warning("The CUDA kernels cannot run, so plain torch is used, which is much slower", reason=reason)
    return ReferenceOps(device, dtype)


def check(device: torch.device) -> None:
    """Returns once the device has finished its work and can do more."""
    torch.ones(1, device=device).item()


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
