"""What a probe can be asked to do with torch. Arguments and results are JSON."""

import contextlib
import os
import resource
import shutil
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import torch

from phalanx.doctor import driver, kernels, sums
from phalanx.doctor.facts import Gpu, HostFacts, Torch
from phalanx.errors import ConfigError
from phalanx.host.resources import available_cores
from phalanx.kernels.ops import Ops
from phalanx.kernels.reference import ReferenceOps
from phalanx.kernels.tuned import TunedOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives import libnccl, new_group
from phalanx.shard.collectives.group import Group
from phalanx.shard.collectives.nccl import NcclGroup
from phalanx.shard.device import devices


class Tasks:
    def __init__(self) -> None:
        self._ops: Ops = ReferenceOps(torch.device("cpu"), torch.float32)
        self._group = Group()
        self._threads = 1
        torch.set_num_threads(1)

    def describe_torch(self) -> dict[str, Any]:
        gpus, nccl = [], ""
        for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
            gpu = torch.cuda.get_device_properties(index)
            gpus.append(Gpu(gpu.name, 10 * gpu.major + gpu.minor, gpu.total_memory, driver.held_bytes(str(gpu.uuid))))
        with contextlib.suppress(ConfigError):
            nccl = libnccl.version() if gpus else ""
        architectures = torch.cuda.get_arch_list() if gpus else []
        return asdict(Torch(str(torch.__version__), torch.version.cuda or "", architectures, nccl, gpus))

    def describe_host(self) -> dict[str, Any]:
        instruction_set, shm_free_bytes = "", 0
        with contextlib.suppress(ImportError):
            from phalanx.kernels.cpu.ops import CpuOps

            instruction_set = CpuOps(torch.bfloat16, 1).instruction_set
        with contextlib.suppress(OSError):
            shm_free_bytes = shutil.disk_usage("/dev/shm").free
        limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        memlock_bytes = None if limit == resource.RLIM_INFINITY else limit
        infiniband = os.path.isdir("/dev/infiniband")
        return asdict(HostFacts(available_cores(), instruction_set, shm_free_bytes, memlock_bytes, infiniband))

    def open_gpu(self, rank: int, dtype: str) -> None:
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
        devices.check(device)
        self._ops = ReferenceOps(device, getattr(torch, dtype))

    def load_kernels(self, threads: int) -> None:
        self._threads = threads
        self._ops = self._new_ops(())

    def self_check(self) -> tuple[list[str], dict[str, str]]:
        return kernels.self_check(self._new_ops)

    def choose_kernels(self, avoided: list[str], budget_s: float) -> tuple[dict[str, Any], dict[str, str]]:
        ops, machine = self._new_ops(avoided), devices.describe_machine()
        gpu = machine.gpus[ops.device.index] if ops.device.type == "cuda" else ""
        wanted = pb.Slice(gpu=gpu, threads=self._threads, instruction_set=getattr(ops, "instruction_set", ""))
        wanted.enforce_eager = any(path.startswith("graphs:") for path in avoided)
        return kernels.choose(ops, wanted, machine, budget_s)

    def _new_ops(self, avoided: Collection[str]) -> TunedOps:
        if self._ops.device.type == "cuda":
            from phalanx.kernels.cuda.ops import CudaOps

            return CudaOps(self._ops.device, self._ops.dtype, avoided=avoided)
        from phalanx.kernels.cpu.ops import CpuOps

        return CpuOps(torch.bfloat16, self._threads, avoided=avoided)

    def open_group(self, rank: int, size: int, transport: int) -> str:
        self._group = new_group(transport, self._ops, rank, ["127.0.0.1:0"] * size)
        return self._group.open() if rank == 0 else ""

    def join(self, rendezvous: str) -> list[str]:
        """Returns the transports that NCCL chose, if it tells."""
        self._group.join(rendezvous)
        return self._group.transports if isinstance(self._group, NcclGroup) else []

    def all_reduce(self, size_bytes: int, repeats: int) -> float:
        return sums.all_reduce_s(self._ops, self._group, size_bytes, repeats)

    def leave(self) -> None:
        self._group.abort()
        self._group.close()
        devices.check(self._ops.device)
