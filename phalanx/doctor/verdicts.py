"""From facts to verdicts. Nothing here touches the machine."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from phalanx.doctor.facts import DriverFacts, Gpu, HostFacts, Torch
from phalanx.scheduler.config import DeviceConfig

_GIB = 1 << 30
_OLDEST_ARCHITECTURE = 75
_CUDA_WHEEL = "Install a build of torch for CUDA {} (see pytorch.org/get-started)."
_CONTAINER = "In a container, pass the GPUs in (docker run --gpus all)."
_DRIVER_FIXES = {
    "CUDA_ERROR_NO_DEVICE": f"See whether nvidia-smi lists a GPU. {_CONTAINER}",
    "CUDA_ERROR_STUB_LIBRARY": "Take the CUDA toolkit's stubs folder out of LD_LIBRARY_PATH.",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "The driver's library and kernel module differ, as after an upgrade; reboot.",
    "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE": "Take cuda-compat out of the library path, or upgrade the driver.",
    "CUDA_ERROR_SYSTEM_NOT_READY": "Start nvidia-fabricmanager, at the same version as the driver.",
}
DRIVER_FIX = "Look for NVRM and Xid lines in dmesg, and see whether nvidia-smi answers. A reboot may be needed."


@dataclass(frozen=True)
class Diagnosis:
    level: Literal["ok", "warn", "FAIL"]
    check: str
    finding: str
    fix: str = ""

    def at_most_a_warning(self) -> "Diagnosis":
        """For a fault in something that the chosen shards do not need."""
        return replace(self, level="warn") if self.level == "FAIL" else self


def judge_driver(driver: DriverFacts) -> Diagnosis:
    if driver.error:
        fix = _DRIVER_FIXES.get(driver.error, DRIVER_FIX)
        if driver.visible_devices is not None and driver.error in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_INVALID_DEVICE"):
            fix = f"CUDA_VISIBLE_DEVICES is {driver.visible_devices!r}; unset it, or name GPUs that exist."
        return Diagnosis("FAIL", "driver", f"it does not start: {driver.error}", fix)
    if not driver.cuda:
        found = f"NVIDIA cards: {driver.cards}, but" if driver.cards else "no NVIDIA GPU, and"
        return Diagnosis("FAIL", "driver", f"{found} no libcuda.so.1", f"Install NVIDIA's driver. {_CONTAINER}")
    return Diagnosis("ok", "driver", f"{driver.release or 'NVIDIA'}, for CUDA up to {_cuda(driver)}")


def judge_torch(torch: Torch, driver: DriverFacts) -> Diagnosis:
    """For a driver that works. A later minor version runs on it, as our kernels are machine code and not PTX."""
    fix = _CUDA_WHEEL.format(f"{_cuda(driver)} or earlier")
    if not torch.cuda:
        return Diagnosis("FAIL", "torch", f"{torch.version} is built without CUDA", fix)
    built = f"{torch.version}, built for CUDA {torch.cuda}"
    if int(torch.cuda.partition(".")[0]) > driver.cuda // 1000:
        return Diagnosis("FAIL", "torch", f"{built}, is too new for the driver", f"{fix} Or upgrade the driver.")
    if not torch.gpus:
        return Diagnosis("FAIL", "torch", f"{built}, finds no GPU", f"{fix} Check CUDA_VISIBLE_DEVICES too.")
    return Diagnosis("ok", "torch", built)


def judge_gpus(torch: Torch, shards: int) -> list[Diagnosis]:
    """Shards take the first GPUs, so faults of the others are only warnings."""
    verdicts = [_judge_gpu(f"GPU {index}", gpu, torch.architectures) for index, gpu in enumerate(torch.gpus)]
    verdicts[shards:] = [verdict.at_most_a_warning() for verdict in verdicts[shards:]]
    if len(torch.gpus) < shards:
        finding = f"each shard needs a GPU of its own (shards: {shards}, GPUs: {len(torch.gpus)})"
        verdicts.append(Diagnosis("FAIL", "GPUs", finding, "Lower --tensor-parallel-size, or show more GPUs."))
    elif len(names := {gpu.name for gpu in torch.gpus[:shards]}) > 1:
        finding = f"the group mixes {' and '.join(sorted(names))}; the slowest and the smallest set its limits"
        verdicts.append(Diagnosis("warn", "GPUs", finding, "Choose GPUs of one kind with CUDA_VISIBLE_DEVICES."))
    return verdicts


def _judge_gpu(check: str, gpu: Gpu, built_for: list[str]) -> Diagnosis:
    types = "bfloat16" if gpu.architecture >= 80 else "no bfloat16 (--dtype auto takes float16)"
    held = "an unknown amount" if gpu.held_bytes is None else f"{gpu.held_bytes / _GIB:.1f} GiB"
    finding = (
        f"{gpu.name}, sm_{gpu.architecture}, {types}, {gpu.memory_bytes / _GIB:.1f} GiB, {held} held by other processes"
    )
    another = "choose another GPU with CUDA_VISIBLE_DEVICES."
    if gpu.architecture < _OLDEST_ARCHITECTURE:
        return Diagnosis("FAIL", check, finding, f"The kernels need sm_{_OLDEST_ARCHITECTURE} (T4) or later; {another}")
    if built_for and not any(_runs_on(code, gpu.architecture) for code in built_for):
        fix = f"This torch has code only for {', '.join(built_for)}; install a build for sm_{gpu.architecture}."
        return Diagnosis("FAIL", check, finding, fix)
    if (free := 1 - (gpu.held_bytes or 0) / gpu.memory_bytes) < DeviceConfig.gpu_memory_utilization:
        fix = f"Only {free:.0%} is free. End the processes that nvidia-smi lists, or {another}"
        return Diagnosis("warn", check, finding, fix)
    return Diagnosis("ok", check, finding)


def _runs_on(code: str, architecture: int) -> bool:
    """Machine code runs on later GPUs of its major version, and PTX on all later ones."""
    kind, _, number = code.partition("_")
    oldest = int(number.rstrip("af"))
    return oldest <= architecture and (kind == "compute" or oldest // 10 == architecture // 10)


def judge_nccl(torch: Torch, host: HostFacts) -> list[Diagnosis]:
    """The limits are warnings, since NCCL may not need them. The all-reduce shows whether it does."""
    nccl = Diagnosis("ok", "NCCL", torch.nccl)
    if not torch.nccl:
        nccl = Diagnosis("FAIL", "NCCL", "torch brings none that can be loaded", _CUDA_WHEEL.format(torch.cuda))
    shm = Diagnosis("ok", "/dev/shm", f"{host.shm_free_bytes / (1 << 20):,.0f} MiB free")
    # Short of the 1 GiB that the fix asks for, so that following it is enough.
    if host.shm_free_bytes < 0.9 * _GIB:
        fix = "NCCL asks for 1 GiB: docker run --shm-size 1g, or in Kubernetes an emptyDir with medium: Memory."
        shm = replace(shm, level="warn", fix=fix)
    memlock = Diagnosis("ok", "memlock", "unlimited")
    if host.memlock_bytes is not None:
        limit = f"{host.memlock_bytes >> 10:,} KiB"
        memlock = Diagnosis("ok", "memlock", f"{limit}, and no InfiniBand, which would need more")
        if host.infiniband:
            fix = "Lift it: ulimit -l unlimited, or docker run --ulimit memlock=-1."
            memlock = Diagnosis("warn", "memlock", f"{limit}, and InfiniBand locks NCCL's buffers in memory", fix)
    return [nccl, shm, memlock]


def judge_transports(transports: Collection[str]) -> Diagnosis:
    finding = ", ".join(sorted(transports))
    if "NET/Socket" in transports:
        fix = "NCCL fell back to sockets, which are slow. Unset NCCL_P2P_DISABLE and NCCL_SHM_DISABLE; check /dev/shm."
        return Diagnosis("warn", "transport", finding, fix)
    return Diagnosis("ok", "transport", finding)


def judge_cpu(host: HostFacts, shards: int) -> Diagnosis:
    if not host.instruction_set:
        fix = "Install a C++ compiler and then Phalanx again. Until then shards run plain torch, which is much slower."
        return Diagnosis("FAIL", "CPU", "the native kernels are not built", fix)
    finding = f"cores: {host.cores}, instruction set: {host.instruction_set}"
    if shards > host.cores:
        return Diagnosis("warn", "CPU", finding, f"{shards} shards would share cores; lower --tensor-parallel-size.")
    if host.instruction_set == "portable":
        return Diagnosis("warn", "CPU", finding, "The fast kernels need AVX2 on x86-64, or dot products on Arm (v8.2).")
    return Diagnosis("ok", "CPU", finding)


def _cuda(driver: DriverFacts) -> str:
    return f"{driver.cuda // 1000}.{driver.cuda % 1000 // 10}"
