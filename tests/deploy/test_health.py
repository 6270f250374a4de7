import contextlib
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest
import trustme

from phalanx.bench.deployment import SHARD_SECRET, Deployment
from tests.commands import phalanx


def health(address, *flags):
    result = phalanx("health", "--address", address, *flags)
    [line] = (result.stdout + result.stderr).splitlines()
    return result.returncode, line


def answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=20):
        return True
    return False


@pytest.fixture(scope="module")
def silent():
    """Accepts connections and says nothing, like a frozen process."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def test_a_scheduler_without_its_shards_is_live_but_not_ready(tiny, silent):
    with Deployment() as deployment:
        server = deployment.scheduler(tiny, [silent], "--api-key", "unsent")
        for address in (server.address("grpc"), f"http://{server.address('http')}"):
            assert health(address) == (1, f"{address} is not ready")
            assert health(address, "--live") == (0, f"{address} is live")
        assert "does not speak plain HTTP" in health(f"http://{server.address('grpc')}")[1]

        server.popen.send_signal(signal.SIGSTOP)
        for address in (server.address("grpc"), f"http://{server.address('http')}"):
            assert health(address, "--live") == (1, f"phalanx health: {address} did not answer in 2 s.")

        server.popen.kill()
        server.wait()
        for address in (server.address("grpc"), f"http://{server.address('http')}"):
            code, line = health(address, "--live")
            assert code == 1 and "Connection refused" in line


def test_a_scheduler_with_mutual_tls_is_probed_on_its_health_port(tiny, shards, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate := tmp_path / "us.pem")
    flags = ("--ssl-certfile", certificate, "--ssl-ca-certs", ca, "--health-port", 0, "--device", "cpu")
    [shard] = shards.addresses(1)
    with Deployment() as deployment:
        server = deployment.scheduler(tiny, [shard], *flags)
        url = f"http://{server.address('health')}"
        server.wait_for(lambda: answers(f"{url}/health"), "readiness")
        assert health(url) == (0, f"{url} is ready")
        assert health(shard, "--shard-secret", SHARD_SECRET) == (0, f"{shard} is ready")
        for flags in ((), ("--shard-secret", "another")):
            code, line = health(shard, *flags)
            assert code == 1 and "--shard-secret" in line
        code, line = health(server.address("grpc"))
        assert code == 1 and "--health-port" in line
        server.popen.terminate()
        assert server.wait() == 0


@pytest.mark.parametrize("address", ["50051", "https://127.0.0.1:1", "http://127.0.0.1", "http://127.0.0.1:1/health"])
def test_a_bad_address_is_explained(address):
    code, line = health(address)
    assert code == 1 and "HOST:PORT" in line


def test_a_probe_imports_nothing_heavy():
    command = [sys.executable, "-P", "-X", "importtime", "-m", "phalanx", "health", "--address", "127.0.0.1:0"]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "grpc" in imported
    assert not imported & {"numpy", "structlog", "phalanx.client", "phalanx.protos", "phalanx.scheduler"}
