"""Reads a server's /status."""

import http.client
import json
import urllib.request
from typing import Any

from phalanx.errors import UnavailableError


def read_status(address: str, timeout_s: float = 5) -> dict[str, Any]:
    """`address` is the HTTP port, as HOST:PORT or a URL."""
    url = (address if "://" in address else f"http://{address}").rstrip("/").removesuffix("/status") + "/status"
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=timeout_s) as response:
            status = json.load(response)
    except (http.client.HTTPException, ValueError):
        status = None
    except OSError as error:
        raise UnavailableError(f"Cannot read {url}: {getattr(error, 'reason', error)}.") from None
    if not isinstance(status, dict) or "shards" not in status:
        raise UnavailableError(f"{url} is not a Phalanx status page; give the HTTP port, not the gRPC one.")
    return status
