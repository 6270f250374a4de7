"""One rank's finished weights: sealed chunks, their manifest and their checksums, as a list of descriptors."""

import contextlib
import fcntl
import functools
import json
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
import xxhash

from phalanx.host.descriptors import close_all
from phalanx.host.pins import Stamp
from phalanx.shard.held.chunks import CannotHoldError, Chunk, ChunkSource
from phalanx.shard.held.host_chunks import HostChunks
from phalanx.shard.held.manifest import Manifest
from phalanx.shard.held.packer import ChunkPacker
from phalanx.shard.held.places import Places

MANIFEST_NAME = "phalanx-manifest"
_DIGEST_BYTES = 8
_HOST = torch.device("cpu")


class Provenance(NamedTuple):
    """What the weights were read from, and what was learned in reading them."""

    weights_id: str
    settings_digest: str
    stamps: list[Stamp]
    is_checked: bool
    """Whether the kernels passed their self-check with these weights."""
    fp8_inputs: bool
    draft_stamps: Sequence[Stamp] = ()
    """Those of the draft model's files."""


class Stretch(NamedTuple):
    """The bytes under one checksum."""

    chunk: int
    start: int
    stop: int
    checksum: int


@functools.cache
def chunk_source(device: torch.device) -> ChunkSource:
    if device.type == "cpu":
        return HostChunks()
    try:
        from phalanx.shard.held.gpu_chunks import GpuChunks
    except ImportError as error:
        raise CannotHoldError(f"{error}; install the cuda extra") from None
    return GpuChunks(device)


class HeldSet:
    """`fds` has the manifest's file and then the chunks. They are closed with this object."""

    def __init__(self, fds: Sequence[int]) -> None:
        """Takes over the descriptors, and maps nothing yet. Raises CannotHoldError if the manifest is damaged."""
        self.fds = list(fds)
        self.close = weakref.finalize(self, close_all, self.fds)
        self.chunks: list[Chunk] = []
        stored = os.pread(fds[0], os.fstat(fds[0]).st_size, 0)
        if stored[:_DIGEST_BYTES] != xxhash.xxh3_64_digest(text := stored[_DIGEST_BYTES:]):
            self.close()
            raise CannotHoldError("its manifest does not match its checksum")
        self._document = document = json.loads(text)
        provenance = Provenance(*document["provenance"])
        self.provenance = provenance._replace(
            stamps=list(map(tuple, provenance.stamps)), draft_stamps=list(map(tuple, provenance.draft_stamps))
        )
        self.stretches = [Stretch(*stretch) for stretch in document["stretches"]]
        self.gpu_bytes: int = sum(size for is_host, size in document["chunks"] if not is_host)

    @classmethod
    def seal(
        cls, packer: ChunkPacker, description: Mapping[str, Any], provenance: Provenance, tick: Callable[[], None]
    ) -> Self:
        """Makes the chunks read-only for the writer too, and takes their checksums. `tick` shows progress."""
        if packer.problem:
            raise CannotHoldError(packer.problem)
        fds: list[int] = []
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(close_all, fds)
            stretches = []
            for number, (chunk, used) in enumerate(zip(packer.chunks, packer.used, strict=True)):
                fds.append(chunk.seal(used))
                for start in range(0, used, step := chunk_source(chunk.data.device).piece_bytes):
                    stop = min(start + step, used)
                    stretches.append(Stretch(number, start, stop, chunk.checksum(start, stop)))
                    tick()
            sizes = [(chunk.data.is_cpu, len(chunk.data)) for chunk in packer.chunks]
            document = {**description, "provenance": provenance, "stretches": stretches, "chunks": sizes}
            fds.insert(0, _sealed_file(json.dumps(document, separators=(",", ":")).encode()))
            cleanup.pop_all()
        held = cls(fds)
        held.chunks = packer.chunks
        return held

    def open(self, device: torch.device) -> Manifest:
        """Maps the chunks, unless they are mapped. Raises CannotHoldError if their memory is lost."""
        self.chunks = self.chunks or [
            chunk_source(_HOST if is_host else device).map(fd, size)
            for fd, (is_host, size) in zip(self.fds[1:], self._document["chunks"], strict=True)
        ]
        return Manifest(self._document, Places(self.chunks), device)


def _sealed_file(text: bytes) -> int:
    fd = os.memfd_create(MANIFEST_NAME, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        with open(fd, "wb", closefd=False) as file:
            file.write(xxhash.xxh3_64_digest(text) + text)
    except OSError:
        os.close(fd)
        raise
    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE)
    return fd
