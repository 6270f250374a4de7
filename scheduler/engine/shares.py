"""Shares a limit on waiting work among tenants."""

from collections.abc import Mapping


def has_room(limit: int, held: Mapping[str, int], tenant: str, wanted: int = 1) -> bool:
    """Whether a tenant may take `wanted` more. `held` has the amount of each tenant that has any.

    A tenant alone can have the whole limit. Once that is reached, a tenant is still let in up to an equal share. The
    total then passes the limit for a while, so that nothing which was accepted has to be dropped. It stays below the
    limit times 1 + ln(tenants), since the k-th tenant to come gets a k-th of it.
    """
    if sum(held.values()) + wanted <= limit:
        return True
    own = held.get(tenant, 0)
    return own + wanted <= max(limit // (len(held) + (not own)), 1)
