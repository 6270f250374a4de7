"""The fleet's *generation*: a signed value in the KV store that is part of every name.

A rank may have computed wrongly for some time before a check finds it, and other replicas may have built on its pages.
So its scheduler *recalls* the generation: it writes a new one, under which all that the store has is a miss.

A generation is a count of the fleet's recalls, and some noise that tells replicas when the store has been emptied. No
replica goes back to a lower count, and the store cannot sign a higher one. So a store that loses or replays generations
can neither undo a recall that a replica has seen, nor make up a new one.
"""

import hmac

from phalanx.scheduler.config import StoreKeys

_COUNT_BYTES, NOISE_BYTES, _SIGNATURE_BYTES = 8, 16, 16
VALUE_BYTES = _COUNT_BYTES + NOISE_BYTES + _SIGNATURE_BYTES


class Generation:
    def __init__(self, keys: StoreKeys) -> None:
        self._key = keys.for_generations
        self.name = f"phalanx:generation:{self._sign(b'name').hex()}"
        self.value = b""
        """Empty while the store must not be used."""
        self.is_owed = False
        """Whether this replica needs a recall that the store does not have yet."""
        self._count: int | None = None
        """That of the last value that was accepted."""

    def recall(self) -> None:
        self.is_owed, self.value = True, b""

    def allows(self, found: bytes) -> bool:
        body, signature = found[:-_SIGNATURE_BYTES], found[-_SIGNATURE_BYTES:]
        is_signed = len(found) == VALUE_BYTES and hmac.compare_digest(signature, self._sign(body))
        return is_signed and _count_of(found) >= self._least_count

    def propose(self, noise: bytes) -> bytes:
        """What to write in place of a value that is missing or not allowed. `noise` is random."""
        return (body := self._least_count.to_bytes(_COUNT_BYTES) + noise) + self._sign(body)

    def accept(self, found: bytes) -> bool:
        """Takes what the store has, if that is allowed. Returns whether it recalls the generation that was in use."""
        if not self.allows(found):
            return False
        is_recall = self._count is not None and _count_of(found) > self._count
        self.value, self.is_owed, self._count = found, False, _count_of(found)
        return is_recall

    @property
    def _least_count(self) -> int:
        return (self._count or 0) + self.is_owed

    def _sign(self, body: bytes) -> bytes:
        return hmac.digest(self._key, body, "sha256")[:_SIGNATURE_BYTES]


def _count_of(value: bytes) -> int:
    return int.from_bytes(value[:_COUNT_BYTES])
