"""Compiled kernels, and the choices among them, on disk. The cache only saves time, so no fault of it is an error.

An entry is a SHA-256 digest and then the data. The driver takes a cubin without its length, so a truncated one
could crash the process.
"""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size
# Path.home raises RuntimeError for a user with no home, as is common in containers.
_UNUSABLE = (OSError, RuntimeError)


def directory() -> Path:
    if chosen := os.environ.get("PHALANX_KERNEL_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "phalanx" / "kernels"


def read(key: str) -> bytes | None:
    try:
        entry = _path(key).read_bytes()
    except _UNUSABLE:
        return None
    digest, cubin = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == digest else None


def write(key: str, cubin: bytes) -> None:
    """Atomic, because every rank of a group compiles the same files at the same time."""
    with contextlib.suppress(*_UNUSABLE):
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _path(key: str) -> Path:
    return directory() / hashlib.sha256(key.encode()).hexdigest()
