"""The part of nccl.h that a shard uses, bound to the library that torch's CUDA wheel loads.

torch's own process group holds a communicator's lock while it waits for the peers, which shuts out an abort.
"""

import ctypes
import functools
import os
import re
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any, BinaryIO

import torch

from phalanx.errors import ConfigError
from phalanx.shard.collectives.group import PeerLostError

IN_PROGRESS = 7
SUM = 0
DTYPES = {torch.int32: 2, torch.int64: 4, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}

_CUDA_ERROR = 1
_MISUSE = (4, 5)


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class NcclConfig(ctypes.Structure):
    """ncclConfig_t as far as `blocking`. NCCL reads `size` bytes of it, and keeps its defaults for the rest."""

    _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int))


# The size leaves out the padding, where later versions have a field.
NON_BLOCKING = NcclConfig(
    size=NcclConfig.blocking.offset + NcclConfig.blocking.size, magic=0xCAFEBEEF, version=21400, blocking=0
)

_BUFFERS = (c_void_p, c_void_p, c_size_t, c_int)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ncclGetVersion": (c_int, POINTER(c_int)),
    "ncclGetErrorString": (c_char_p, c_int),
    "ncclGetLastError": (c_char_p, c_void_p),
    "ncclGetUniqueId": (c_int, POINTER(UniqueId)),
    "ncclCommInitRankConfig": (c_int, POINTER(c_void_p), c_int, UniqueId, c_int, POINTER(NcclConfig)),
    "ncclCommGetAsyncError": (c_int, c_void_p, POINTER(c_int)),
    "ncclCommAbort": (c_int, c_void_p),
    "ncclAllReduce": (c_int, *_BUFFERS, c_int, c_void_p, c_void_p),
    "ncclBroadcast": (c_int, *_BUFFERS, c_int, c_void_p, c_void_p),
    "ncclAllGather": (c_int, *_BUFFERS, c_void_p, c_void_p),
}


@functools.cache
def load() -> ctypes.CDLL:
    """Its calls release the GIL."""
    try:
        library = ctypes.CDLL("libnccl.so.2")
    except OSError as error:
        raise ConfigError(
            f"NCCL could not be loaded ({error}); install torch's CUDA wheel, which brings it, or use --device cpu."
        ) from error
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def version() -> str:
    code = c_int()
    check(load().ncclGetVersion(code))
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def check(result: int) -> None:
    if result in (0, IN_PROGRESS):
        return
    parts = load().ncclGetErrorString(result), load().ncclGetLastError(None)
    message = b": ".join(filter(None, parts)).decode(errors="replace")
    if result == _CUDA_ERROR:
        # In these words, so that the worker takes the device for broken.
        raise RuntimeError(f"CUDA error in NCCL: {message}")
    raise (RuntimeError if result in _MISUSE else PeerLostError)(f"NCCL: {message}")


@functools.cache
def capture_log() -> BinaryIO | None:
    """Has NCCL log its set-up to memory, unless the user has asked for the log. NCCL reads these settings once."""
    if os.environ.get("NCCL_DEBUG", "VERSION").upper() != "VERSION" or "NCCL_DEBUG_FILE" in os.environ:
        return None
    fd = os.memfd_create("nccl-log")
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", NCCL_DEBUG_FILE=f"/proc/self/fd/{fd}")
    return os.fdopen(fd, "rb", buffering=0)


def read_transports() -> list[str]:
    """The transports of the connections made since the last call. NCCL tells them only to its log."""
    text = log.read().decode(errors="replace") if (log := capture_log()) else ""
    return sorted(set(re.findall(r"Channel .* via (\w+(?:/[A-Za-z]\w*)?)", text)))
