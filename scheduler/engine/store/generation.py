"""The fleet's *generation*: a random value in the KV store that is part of every name.

A rank may have computed wrongly for some time before a check finds it, and other replicas may have built on its pages.
So its scheduler *recalls* the generation: it writes a new one, under which all that the store has is a miss.
"""

import hmac
from collections import deque

from phalanx.scheduler.config import StoreKeys

NOISE_BYTES = 16


class Generation:
    def __init__(self, keys: StoreKeys) -> None:
        self._key = keys.for_generations
        self.name = f"phalanx:generation:{self._sign(b'name').hex()}"
        self.value = b""
        """Empty while the store must not be used."""
        self._seen: deque[bytes] = deque(maxlen=256)
        self._recalled: deque[bytes] = deque(maxlen=256)
        """A store that comes back from a backup may offer one of these again."""
        self.is_owed = False
        """Whether this replica has yet to write a recall."""
        self._own_recall = b""

    def recall(self) -> None:
        self.is_owed, self.value = True, b""

    def propose(self, found: bytes | None, noise: bytes) -> bytes | None:
        """What to write in place of the value that was found, if anything. `noise` is random."""
        is_recall = self.is_owed or found in self._recalled
        if found and not is_recall and hmac.compare_digest(found[-16:], self._sign(found[:-16])):
            return None
        value = (body := bytes([is_recall]) + noise) + self._sign(body)
        if is_recall:
            self._own_recall = value
        return value

    def accept(self, value: bytes) -> bool:
        """Takes a value that `propose` passed, or made and the store took. Returns whether it recalls one in use."""
        if value == self.value or (self.is_owed and value != self._own_recall):
            return False
        is_recall = bool(value[0] and self._seen)
        if is_recall:
            self._recalled.extend(self._seen)
            self._seen.clear()
        self._seen.append(value)
        self.is_owed, self.value = False, value
        return is_recall

    def _sign(self, body: bytes) -> bytes:
        return hmac.digest(self._key, body, "sha256")[:16]
