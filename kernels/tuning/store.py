"""Choices on disk, in the cache of compiled kernels.

Each case has a file, whose name is a digest of all that its choice depends on. So another version finds no file, and
the files of one model serve another with the same shapes.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from phalanx.kernels.cuda import cache
from phalanx.kernels.tuned import TunedOps
from phalanx.kernels.tuning.chooser import Survey
from phalanx.protos import shard_pb2 as pb

_SOURCES = (".py", ".cu", ".cuh", ".h", ".cpp")
_LIBRARIES = ("torch", "triton", "nvidia-cublas", "nvidia-cublas-cu12", "flash-attn-4", "nvidia-cutlass-dsl")

Stored = TypeVar("Stored", bound=Message)


@functools.cache
def _code_digest() -> str:
    """Of our kernels, the libraries' versions, and the format of the files."""
    digest, root = hashlib.sha256(pb.DESCRIPTOR.serialized_pb), Path(__file__).parents[1]
    for path in sorted(path for path in root.rglob("*") if path.suffix in _SOURCES):
        with contextlib.suppress(OSError):
            digest.update(f"{path.relative_to(root)}\0".encode() + path.read_bytes())
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            digest.update(f"{name} {importlib.metadata.version(name)}".encode())
    return digest.hexdigest()


class ChoiceStore:
    def __init__(self, ops: TunedOps, circumstances: Mapping[str, object]) -> None:
        """`circumstances` has what the ops do not say, such as the card."""
        self._ops = ops
        types = ops.dtype, ops.cache_dtype, ops.fp8_inputs, ops.deterministic
        self._key = repr((_code_digest(), ops.name, types, sorted(ops.avoided), sorted(circumstances.items())))

    def read(self, found: Survey) -> pb.Choice | None:
        choice = _read(self._key_of(found), pb.Choice())
        return choice if choice and choice.ranges else None

    def write(self, found: Survey, choice: pb.Choice) -> None:
        cache.write(self._key_of(found), choice.SerializeToString())

    def read_limits(self) -> pb.Card | None:
        return _read(f"limits {self._key}", pb.Card())

    def write_limits(self, card: pb.Card) -> None:
        cache.write(f"limits {self._key}", card.SerializeToString())

    def _key_of(self, found: Survey) -> str:
        names = [candidate.name for candidate in self._ops.menus.offers[found.case]]
        return f"choice {self._key} {found.case} {names} {[point.size for point in found.points]}"


def _read(key: str, message: Stored) -> Stored | None:
    with contextlib.suppress(DecodeError):
        if entry := cache.read(key):
            message.ParseFromString(entry)
            return message
    return None
