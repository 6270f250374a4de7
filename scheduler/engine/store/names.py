"""What the KV store calls a block or a saved state."""

import hashlib
from typing import NamedTuple

from phalanx.scheduler.config import StoreKeys
from phalanx.scheduler.engine.cache.prefix_keys import PrefixKeys

STATE = -1
"""Stands in for a cache group's number, in the entry of a saved state."""
_FORMAT = b"1"
"""Changes with the meaning of a name."""


class Entry(NamedTuple):
    """A sequence's block with this index in one cache group, or its state after that block."""

    key: bytes
    """Its key in the prefix cache, which covers the tenant, the salt and all that comes before it."""
    block_index: int
    group: int

    @classmethod
    def of(cls, keys: PrefixKeys, index: int, group: int) -> "Entry":
        return cls.after(keys.key(index), index, group)

    @classmethod
    def after(cls, prefix_key: bytes, index: int, group: int) -> "Entry":
        return cls(prefix_key + (b"" if group == STATE else bytes([group])), index, group)


class EntryNames:
    """Replicas agree on a name only if they have the same secret, identity and generation."""

    def __init__(self, keys: StoreKeys, identity: bytes, generation: bytes) -> None:
        scope = _FORMAT + hashlib.sha256(identity).digest() + generation
        self._start = hashlib.blake2b(scope, key=keys.for_names, digest_size=32)

    def of(self, entry: Entry) -> bytes:
        digest = self._start.copy()
        digest.update(entry.key)
        return digest.digest()
