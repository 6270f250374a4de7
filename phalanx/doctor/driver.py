"""Asks NVIDIA's driver directly, since torch says only that it has no GPU, and not why. Any call may hang."""

import contextlib
import ctypes
import os
import re
from pathlib import Path

from phalanx.doctor.facts import DriverFacts

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


class _Memory(ctypes.Structure):
    """nvmlMemory_v2_t. Unlike the first version, it counts the driver's own memory apart."""

    _fields_ = (
        ("version", ctypes.c_uint),
        *((name, ctypes.c_ulonglong) for name in ("total", "reserved", "free", "used")),
    )


def describe() -> DriverFacts:
    cards = sum(
        _text(device / "vendor").startswith(_NVIDIA) and _text(device / "class").startswith(_DISPLAY_CLASS)
        for device in Path("/sys/bus/pci/devices").glob("*")
    )
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return DriverFacts(cards)
    version, name = ctypes.c_int(), ctypes.c_char_p()
    library.cuDriverGetVersion(ctypes.byref(version))
    if status := library.cuInit(0):
        library.cuGetErrorName(status, ctypes.byref(name))
    release = re.search(r"\d{3,}(\.\d+)+", _text(Path("/proc/driver/nvidia/version")))
    return DriverFacts(
        cards=cards,
        cuda=version.value,
        release=release[0] if release else "",
        error=(name.value or b"error %d" % status).decode() if status else "",
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )


def held_bytes(uuid: str) -> int | None:
    """The memory in use on a GPU. It makes no context, which would count too, and which a full GPU refuses."""
    with contextlib.suppress(OSError, AttributeError):
        library = ctypes.CDLL("libnvidia-ml.so.1")
        handle, memory = ctypes.c_void_p(), _Memory(version=ctypes.sizeof(_Memory) | 2 << 24)
        if not (
            library.nvmlInit_v2()
            or library.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}".encode(), ctypes.byref(handle))
            or library.nvmlDeviceGetMemoryInfo_v2(handle, ctypes.byref(memory))
        ):
            return int(memory.used)
    return None


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
