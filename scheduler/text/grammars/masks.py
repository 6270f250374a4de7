"""Masks that the scheduler works out itself, as integers with a bit for each token."""

import functools
from collections.abc import Iterable, Sequence
from typing import Protocol

from phalanx.scheduler.text.grammars.guides import Mask


class Guiding(Protocol):
    """A grammar's `Guide`, or something that stands in front of one."""

    async def advance(self, token_ids: Sequence[int], guesses: Sequence[int] = ()) -> Mask: ...

    def close(self) -> None: ...


def unmasked(guesses: Sequence[int]) -> Mask:
    """Allows every token, now and after each guess."""
    return Mask(b"", False, [(guess, b"") for guess in guesses])


class Bits:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size, self._size = vocab_size, 4 * -(-vocab_size // 32)

    @functools.cached_property
    def everything(self) -> int:
        """Made when it is needed, since every call has a `Bits` and few have masks."""
        return (1 << self._vocab_size) - 1

    def of(self, token_ids: Iterable[int]) -> int:
        packed = bytearray(self._size)
        for token_id in token_ids:
            # Molmo has tokens that it cannot write.
            if token_id >> 3 < self._size:
                packed[token_id >> 3] |= 1 << (token_id & 7)
        return self.unpack(packed)

    def pack(self, bits: int) -> bytes:
        return bits.to_bytes(self._size, "little")

    @staticmethod
    def unpack(packed: bytes | bytearray) -> int:
        return int.from_bytes(packed, "little")
