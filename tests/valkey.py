"""A real valkey-server on a free loopback port, for tests of the KV store."""

import pytest

from phalanx.bench.fleet.valkey import Valkey, is_installed

__all__ = ["Valkey", "needs_valkey"]

needs_valkey = pytest.mark.skipif(not is_installed(), reason="needs valkey-server")
