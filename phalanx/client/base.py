"""What the two clients share."""

from collections.abc import Sequence
from types import ModuleType

from phalanx.client.attempts import Attempts
from phalanx.client.routes import DEFAULT_ADDRESS, FAILOVER_S, Routes
from phalanx.net.tls import Tls


class BaseClient:
    _api: ModuleType
    """grpc or grpc.aio."""

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: Tls | bool | None = None,
        failover_s: float = FAILOVER_S,
        model: str | None = None,
    ) -> None:
        """`model` is for calls that name none. Only a gateway whose replicas serve several models needs one."""
        self.model = model
        self.address = address
        self._routes = Routes(self._api, address, api_key, tls)
        self._failover_s = failover_s

    def _attempts(self, timeout_s: float | None) -> Attempts:
        return Attempts(self._routes, timeout_s, self._failover_s)
