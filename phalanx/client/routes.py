"""The channels of a client, and the order in which a call tries them."""

import itertools
import json
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from phalanx.errors import ConfigError, DeadlineError, UnauthenticatedError
from phalanx.net.tls import Tls
from phalanx.protos import CHANNEL_OPTIONS
from phalanx.protos.inference_pb2_grpc import InferenceServiceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"
FAILOVER_S = 10

_OPTIONS = (
    *CHANNEL_OPTIONS,
    # A frozen server ends a call within 30 s, while one that is only recovering answers the pings.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
)
_HEALTHY_ONLY = (
    (
        "grpc.service_config",
        json.dumps({"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}}),
    ),
    # Despite its name, this is the time allowed for connecting.
    ("grpc.min_reconnect_backoff_ms", 2_000),
)


class Route(NamedTuple):
    address: str
    channel: Any
    stub: Any


class Routes:
    def __init__(self, api: Any, address: str | Sequence[str], api_key: str | None, tls: Tls | bool | None) -> None:
        """`api` is grpc or grpc.aio. A channel connects only when it is first used."""
        addresses = address.replace(",", " ").split() if isinstance(address, str) else list(address)
        if not addresses:
            raise ConfigError("The client has no address; give HOST:PORT.")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise UnauthenticatedError("The API key must be printable ASCII.")
        credentials = (Tls() if tls is True else tls).channel_credentials() if tls else None

        def route(address: str, options: Sequence[tuple[str, object]]) -> Route:
            channel = (
                api.secure_channel(address, credentials, options) if tls else api.insecure_channel(address, options)
            )
            return Route(address, channel, InferenceServiceStub(channel))

        self.metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        self.direct = [route(address, _OPTIONS) for address in addresses]
        # A name in this form may stand for several servers.
        balances = len(addresses) > 1 or addresses[0].startswith("dns:")
        self._checked = [route(address, _OPTIONS + _HEALTHY_ONLY) for address in addresses if balances]
        self._turns = itertools.count()
        self.is_closed = False

    def order(self) -> list[Route]:
        """A checked channel refuses at once unless its server is ready. If none is, one that is recovering will do."""
        turn = next(self._turns) % len(self.direct)
        return [route for routes in (self._checked, self.direct) for route in routes[turn:] + routes[:turn]]

    def close(self) -> list[Any]:
        """Returns what each channel's `close` does."""
        self.is_closed = True
        return [route.channel.close() for route in self._checked + self.direct]


def readiness_polls(routes: Routes, timeout_s: float) -> Iterator[tuple[Route, float, float]]:
    """Each route to ask, the pause before it, and the time to give it."""
    deadline = time.monotonic() + timeout_s
    for count, route in enumerate(itertools.cycle(routes.direct)):
        if (left_s := deadline - time.monotonic()) <= 0:
            raise DeadlineError(f"No server was ready within {timeout_s:g} s.")
        yield route, 0.05 * (count >= len(routes.direct)), min(left_s, 2)
