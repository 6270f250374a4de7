"""A set of weights that a worker has mapped, and its dealings with the processes that hold such sets."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

import torch
import xxhash

import phalanx
from phalanx.host import held_weights
from phalanx.host.descriptors import close_all
from phalanx.host.logs import log
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.held.chunks import CannotHoldError
from phalanx.shard.held.held_set import HeldSet
from phalanx.shard.held.scrubber import Scrubber

_NOT_IN_THE_WEIGHTS = ("threads", "max_num_batched_tokens", "max_num_seqs", "enforce_eager")
"""The fields of `Slice` that decide no byte of a set. A new field counts until it is listed here."""
_CODE = ("kernels", "vision", "shard/held", "shard/models", "shard/weights")


@functools.cache
def code_digest() -> bytes:
    """Of the code that lays weights out. A version number alone would miss a patched install."""
    digest, root = xxhash.xxh3_128(f"{phalanx.__version__} {torch.__version__}".encode()), Path(phalanx.__file__).parent
    for path in sorted(path for folder in _CODE for kind in ("*.py", "*.so") for path in (root / folder).rglob(kind)):
        digest.update(path.read_bytes())
    return digest.digest()


def set_name(wanted: pb.Slice, number: int = 0) -> str:
    """All that decides a set's bytes, apart from the checkpoint's contents. It starts with the GPU, for `drop`."""
    (key := pb.Slice()).CopyFrom(wanted)
    for field in _NOT_IN_THE_WEIGHTS:
        key.ClearField(field)
    if key.HasField("drafter"):
        key.drafter.lanes = 0
    if key.HasField("lora"):
        key.lora.Clear()
    key.fallbacks.update(dict.fromkeys(wanted.fallbacks, ""))
    digest = xxhash.xxh3_128_hexdigest(code_digest() + key.SerializeToString(deterministic=True))
    return held_weights.numbered(f"{wanted.gpu}/{digest}", number)


class Holding:
    def __init__(self, held: HeldSet, load: pb.Load, is_shared: bool, on_damage: Callable[[], None]) -> None:
        """`is_shared` says that the holders have the set already. `on_damage` is called from another thread."""
        self.held, self.name = held, set_name(load.slice, load.weights)
        self.damage = ""
        """What the scrubber has found. A damaged set is never used again."""
        self.problem = ""
        """Why no holder has the set."""
        self._key, self._rank = load.held_key, load.slice.rank
        self._is_shared, self._on_damage = is_shared, on_damage
        self._manifest_file = os.fstat(held.fds[0])
        self._scrubber: Scrubber | None = None
        self._pace = 0.0, 0

    @classmethod
    def fetch(cls, load: pb.Load, on_damage: Callable[[], None]) -> "Holding | None":
        if not (fds := held_weights.fetch(load.held_key, load.slice.rank, set_name(load.slice, load.weights))):
            return None
        try:
            return cls(HeldSet(fds), load, True, on_damage)
        except CannotHoldError as error:
            log.warning(f"The held weights cannot be used: {error}")
            return None

    def renew(self, load: pb.Load) -> None:
        """In each load that uses the set. Sees that holders have it, and that it is checked as the load says."""
        if not (self._is_shared and self._key == load.held_key):
            self._key, self.problem = load.held_key, ""
            try:
                held_weights.commit(self._key, self._rank, self.name, self.held.fds)
            except OSError as error:
                self.problem = error.strerror or str(error)
        # The group that still serves may drop a set that is loaded ahead.
        self._is_shared = not (self.problem or load.ahead)
        if (pace := (load.check_interval_s, load.slice.threads)) != self._pace:
            self.stop()
            self._pace = pace
            self._scrubber = Scrubber(self.held, *pace, self._give_up) if load.check_interval_s else None

    def stop(self) -> None:
        """Ends the checking, whose thread would keep the set mapped."""
        if self._scrubber:
            self._scrubber.stop()
        self._scrubber, self._pace = None, (0, 0)

    def _give_up(self, damage: str) -> None:
        self.damage = damage
        # A worker that has left the group may have an older set than its rank's, even under the same name.
        if fds := held_weights.fetch(self._key, self._rank, self.name):
            is_ours = os.path.samestat(os.fstat(fds[0]), self._manifest_file)
            close_all(fds)
            if is_ours:
                held_weights.drop_one(self._key, self._rank, self.name)
        self._on_damage()
