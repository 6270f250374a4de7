"""The TLS identity that a scheduler and its remote shards each derive from the shard secret.

The secret gives the key of a certificate authority. Each process signs a certificate of its own with that key, and
trusts no other authority, so a handshake shows that both ends know the secret without sending it.
"""

import asyncio
import contextlib
import datetime
import functools
import hashlib
import hmac
import ssl
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc

from phalanx.net.addresses import split_address

_NAME = "shard.phalanx.invalid"
"""The name in every certificate. An address would not do, since a shard has many, behind relays and balancers."""
NAME_OPTION = ("grpc.ssl_target_name_override", _NAME)
_DIFFERENT_SECRETS = "give both the same --shard-secret"
_deriving = threading.Lock()


@dataclass(frozen=True)
class ShardIdentity:
    """In PEM."""

    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)

    def server_credentials(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials([(self.key, self.certificate)], self.authority, require_client_auth=True)

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.authority, self.key, self.certificate)


def derive_key(secret: str, purpose: str) -> bytes:
    """Slow the first time, so call it off the event loop. One purpose's key tells nothing of another's."""
    with _deriving:
        return hmac.digest(_stretch(secret), purpose.encode(), "sha256")


def derive_identity(secret: str) -> ShardIdentity:
    """Slow the first time, so call it off the event loop."""
    return _certify(derive_key(secret, "certificate authority"))


def shard_channel(address: str, identity: ShardIdentity | None, options: Sequence[tuple[str, Any]]) -> grpc.aio.Channel:
    """Only a shard on loopback can be without an identity."""
    if identity:
        return grpc.aio.secure_channel(address, identity.channel_credentials(), (*options, NAME_OPTION))
    return grpc.aio.insecure_channel(address, options)


def explain_handshake(details: str) -> str | None:
    """Why a channel with an identity failed to connect, if another try cannot help. `details` is gRPC's message."""
    if "BAD_SIGNATURE" in details or "CERTIFICATE_VERIFY_FAILED" in details:
        return f"its secret differs; {_DIFFERENT_SECRETS}"
    if "WRONG_VERSION_NUMBER" in details:
        return f"it has no secret, or it is not a Phalanx shard of this version; {_DIFFERENT_SECRETS}"
    return None


async def explain_plain_failure(address: str) -> str | None:
    """The same for a channel with no identity. A shard that wants TLS just hangs up, so this tries a handshake."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with contextlib.suppress(OSError, UnicodeError):
        async with asyncio.timeout(1):
            _, writer = await asyncio.open_connection(*split_address(address), ssl=context)
        writer.transport.abort()
        return f"it has a secret, and this scheduler has none; {_DIFFERENT_SECRETS}"
    return None


@functools.cache
def _stretch(secret: str) -> bytes:
    # Whoever sees a certificate can test guesses at the secret, so each guess must cost time and memory (32 MiB).
    # The salt is fixed, since the two ends share nothing else.
    return hashlib.scrypt(secret.encode(), salt=b"phalanx shard secret 1", n=2**15, r=8, p=1, maxmem=2**26, dklen=32)


@functools.cache
def _certify(seed: bytes) -> ShardIdentity:
    # Imported here, since `phalanx serve` and its children have no use for it.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    # P-256, since gRPC's TLS does not take Ed25519. A key of 255 bits is always below the curve's order.
    authority_key = ec.derive_private_key(int.from_bytes(seed) // 2 + 1, ec.SECP256R1())
    own_key = ec.generate_private_key(ec.SECP256R1())
    issuer = x509.Name.from_rfc4514_string("CN=Phalanx shard secret")

    def sign(subject: x509.Name, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
        # Valid at any date, so that a machine with a wrong clock can still join.
        first, last = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 1, 1)
        builder = x509.CertificateBuilder().issuer_name(issuer).subject_name(subject).public_key(key.public_key())
        builder = builder.serial_number(x509.random_serial_number()).not_valid_before(first).not_valid_after(last)
        signed = builder.add_extension(extension, critical=True).sign(authority_key, hashes.SHA256())
        return signed.public_bytes(serialization.Encoding.PEM)

    return ShardIdentity(
        sign(issuer, authority_key, x509.BasicConstraints(ca=True, path_length=0)),
        sign(x509.Name.from_rfc4514_string(f"CN={_NAME}"), own_key, x509.SubjectAlternativeName([x509.DNSName(_NAME)])),
        own_key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
    )
