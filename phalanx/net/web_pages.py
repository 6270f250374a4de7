"""Keeps web pages from using a server that has no key.

A browser lets any page send a request to any address that the browser can reach, loopback included. It says which page
in `Origin`. A page can also point its own name at that address, and then only `Host` gives it away.
"""

import functools
import ipaddress
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from phalanx.errors import ForbiddenError


@dataclass(frozen=True)
class PageGuard:
    origins: Collection[str]
    hosts: Collection[str]
    own_name: str
    """The server's --host."""
    is_on_loopback: bool

    def check(self, origin: str | None, host: str | None) -> None:
        """Takes the two headers, either of which may be missing."""
        if origin is None and not host:
            return
        name = _name_in(host or "")
        # Nobody can point an IP address elsewhere, as they can a name.
        is_ours = self._is_known(name) or bool(_as_ip(name) and not self.is_on_loopback)
        if host and (self.is_on_loopback or self.hosts) and not is_ours:
            raise ForbiddenError(
                f"This server has no API key, so it does not answer to the name {host[:200]!r}; add the name to "
                "--allowed-hosts, or set --api-key."
            )
        if origin is None or origin in self.origins or "*" in self.origins:
            return
        is_own_page = is_ours and origin.partition("://")[2].lower() == (host or "?").lower()
        if not is_own_page:
            raise ForbiddenError(
                f"This server has no API key, so it refuses web pages from {origin[:200]!r}; add that origin to "
                "--allowed-origins, or set --api-key."
            )

    def _is_known(self, name: str) -> bool:
        if "*" in self.hosts:
            return True
        is_loopback = (
            name == "localhost" or name.endswith(".localhost") or bool((ip := _as_ip(name)) and ip.is_loopback)
        )
        return bool(name) and (is_loopback or name in map(_name_in, (self.own_name, *self.hosts)))


@functools.lru_cache(16)
def _name_in(host: str) -> str:
    """Without the port, in lower case. Empty if it is no host."""
    try:
        return host.lower() if _as_ip(host) else (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


@functools.lru_cache(16)
def _as_ip(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
