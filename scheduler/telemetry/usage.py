"""What each tenant has used, for /metrics."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

MONITORING = "monitoring"
"""The one tenant that is shown the usage of the others."""
MOST_TENANTS = 256
"""Each is several series. Those that come later share one name, which no key can have."""
OTHERS = "(others)"


@dataclass
class TenantUsage:
    requests: Counter[str] = field(default_factory=lambda: Counter(ok=0))
    """By outcome."""
    tokens: Counter[str] = field(default_factory=lambda: Counter(prompt=0, cached=0, completion=0))


class UsageByTenant:
    def __init__(self) -> None:
        self._tenants: dict[str, TenantUsage] = {}

    def add(self, tenant: str, outcome: str, counts: Mapping[str, int]) -> None:
        """Takes the counts of a `CallRecord`."""
        label = tenant if tenant in self._tenants or len(self._tenants) < MOST_TENANTS else OTHERS
        usage = self._tenants.get(label) or self._tenants.setdefault(label, TenantUsage())
        usage.requests[outcome] += 1
        usage.tokens.update({name.removesuffix("_tokens"): count for name, count in counts.items()})

    def seen_by(self, reader: str, named: Iterable[str]) -> dict[str, TenantUsage]:
        """A reader with no name is on the health port, which only an operator can open to /metrics."""
        tenants = dict(self._tenants)
        # Tenants show at zero before their first request: Prometheus sees no increase in a series that begins at one.
        for name in named:
            if len(tenants) < MOST_TENANTS:
                tenants.setdefault(name, TenantUsage())
        return {name: usage for name, usage in tenants.items() if reader in (name, MONITORING, "")}
