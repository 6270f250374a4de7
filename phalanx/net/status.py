"""Reads a server's /status."""

import http.client
import json
import urllib.error
import urllib.request
from typing import Any

from phalanx.errors import ConfigError, UnauthenticatedError, UnavailableError
from phalanx.net.tls import Tls


def read_status(
    address: str, timeout_s: float = 5, api_key: str | None = None, tls: Tls | None = None
) -> dict[str, Any]:
    """`address` is the HTTP port, as HOST:PORT or a URL."""
    url = (address if "://" in address else f"{'https' if tls else 'http'}://{address}").rstrip("/").removesuffix(
        "/status"
    ) + "/status"
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise ConfigError("--api-key must be printable ASCII.")
    try:
        request = urllib.request.Request(url)
        if api_key:
            request.add_unredirected_header("Authorization", f"Bearer {api_key}")
        https = [urllib.request.HTTPSHandler(context=tls.context(is_server=False))] if tls else []
        with urllib.request.build_opener(urllib.request.ProxyHandler({}), *https).open(
            request, timeout=timeout_s
        ) as response:
            status = json.load(response)
    except (http.client.HTTPException, ValueError):
        status = None
    except OSError as error:
        if isinstance(error, urllib.error.HTTPError) and error.code == 401:
            problem = "refuses this API key" if api_key else "needs an API key"
            raise UnauthenticatedError(f"{url} {problem}; set --api-key.") from None
        raise UnavailableError(f"Cannot read {url}: {getattr(error, 'reason', error)}.") from None
    if not isinstance(status, dict) or not status.keys() & {"shards", "replicas"}:
        raise UnavailableError(f"{url} is not a Phalanx status page; give the HTTP port, not the gRPC one.")
    return status
