"""The authenticated encryption of the KV store's values."""

import hmac
import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NONCE_BYTES, _TAG_BYTES = 12, 16
OVERHEAD_BYTES = _NONCE_BYTES + _TAG_BYTES


class ValueCipher:
    """AES-256-GCM for the fields of one name.

    Random nonces are safe for about 2**32 messages under one key, which a fleet could write in a day. So each name has
    a key of its own, and the limit holds for the writes of one page.
    """

    def __init__(self, key: bytes, name: bytes, layout: bytes) -> None:
        """A field can be decrypted only with the name, the layout and the field that it was encrypted for."""
        self._context = len(name).to_bytes(4) + name + len(layout).to_bytes(4) + layout
        self._cipher = AESGCM(hmac.digest(key, b"phalanx kv store value 1" + name, "sha256"))

    def encrypt(self, field: bytes, data: memoryview) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, data, self._context + field)

    def decrypt(self, field: bytes, found: object, size: int) -> bytes | None:
        """None unless `found` is what `encrypt` made of `size` bytes."""
        if not isinstance(found, bytes) or len(found) != size + OVERHEAD_BYTES:
            return None
        try:
            return self._cipher.decrypt(found[:_NONCE_BYTES], memoryview(found)[_NONCE_BYTES:], self._context + field)
        except InvalidTag:
            return None
