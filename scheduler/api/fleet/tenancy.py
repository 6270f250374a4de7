"""Whose request a gateway's request is, on a replica."""

import hashlib
import re
from typing import NamedTuple

from phalanx.errors import InvalidRequestError
from phalanx.net.api_keys import ApiKeys

GATEWAY = "gateway"
"""The one tenant, among several, whose callers each get a share of the queue."""

_NAME = re.compile(r"[\w.@-]{0,64}", re.ASCII)


class Tenancy(NamedTuple):
    tenant: str
    """For the queue, the log and the metrics."""
    scope: str = ""
    """What keeps its caches apart from those of the tenant's other callers."""

    def salt(self, cache_salt: str) -> str:
        """No salt of one caller can spell the scope of another."""
        if not self.scope:
            return cache_salt
        return hashlib.sha256(f"{self.scope} {cache_salt}".encode(errors="surrogatepass")).hexdigest()


def find_tenancy(keys: ApiKeys, link_tenant: str, name: str, proof: bytes) -> Tenancy:
    """`name` and `proof` are the gateway's word. Anyone with a key can pose as a gateway, so a name alone gets nothing
    outside the tenant of the link's key.
    """
    if not _NAME.fullmatch(name):
        raise InvalidRequestError("A tenant's name is up to 64 letters, digits and characters of _.@-.", "tenant")
    if proof and (proven := keys.tenant_with(proof)) is not None:
        return Tenancy(proven)
    if not name:
        return Tenancy(link_tenant)
    # Otherwise one tenant could multiply its share of the queue by making up names.
    has_own_share = link_tenant == GATEWAY or not keys.has_several_tenants
    # With the proof in the scope, the link key's owner cannot reach these caches by name. No key's name has a slash.
    scope = f"{name}:{proof[:64].hex() if keys.are_required else ''}"
    return Tenancy(f"{link_tenant}/{name}" if has_own_share else link_tenant, scope)
