"""Seals what gateways tell each other. Notices pass through replicas, where any tenant can pose as a gateway."""

import base64
import functools
import hashlib

from cryptography.fernet import Fernet, InvalidToken

from phalanx.net.api_keys import ApiKeys

FRESH_S = 60
"""An older notice is dropped, so that nobody can renew a ban by sending its notice again."""


class NoticeSeal:
    """Its secret follows from all of a gateway's keys, so no one tenant has it."""

    def __init__(self, keys: ApiKeys, replica_key: str | None) -> None:
        self._keys, self._replica_key = keys, (replica_key or "").encode(errors="surrogatepass")

    def seal(self, notice: bytes) -> bytes:
        return self._cipher.encrypt(notice)

    def open(self, sealed: bytes) -> bytes | None:
        """None unless a gateway with the same keys has sealed it lately."""
        try:
            return self._cipher.decrypt(sealed, FRESH_S)
        except InvalidToken:
            return None

    @property
    def _cipher(self) -> Fernet:
        """The keys can change while the gateway runs."""
        return _derive(self._keys.joint_digest + self._replica_key)


@functools.lru_cache(maxsize=4)
def _derive(secret: bytes) -> Fernet:
    """The hash is slow (10 ms), since a tenant can test guesses at the other keys against a notice."""
    return Fernet(base64.urlsafe_b64encode(hashlib.scrypt(secret, salt=b"phalanx notice", n=2**12, r=8, p=1, dklen=32)))
