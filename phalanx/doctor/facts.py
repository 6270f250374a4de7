"""What a probe finds out about its machine."""

from dataclasses import dataclass, replace
from typing import Any, Self


@dataclass(frozen=True)
class DriverFacts:
    cards: int = 0
    """NVIDIA cards on the PCI bus, which shows them with or without a driver."""
    cuda: int = 0
    """The latest CUDA that it runs, as in 12080 for 12.8. It is 0 if there is no driver's library."""
    release: str = ""
    error: str = ""
    """The name of the error that starting it gave."""
    visible_devices: str | None = None


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: int
    """86 is sm_86."""
    memory_bytes: int
    held_bytes: int | None
    """By other processes, if the driver tells."""


@dataclass(frozen=True)
class Torch:
    version: str
    cuda: str
    """Such as "12.8", or empty for a build without CUDA."""
    architectures: list[str]
    """Such as "sm_80" for machine code, and "compute_80" for PTX."""
    nccl: str
    gpus: list[Gpu]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), gpus=[Gpu(**gpu) for gpu in fields["gpus"]])


@dataclass(frozen=True)
class HostFacts:
    cores: int
    instruction_set: str
    """Of the native CPU kernels, or empty if they are not built."""
    shm_free_bytes: int
    memlock_bytes: int | None
    """None is no limit."""
    infiniband: bool
