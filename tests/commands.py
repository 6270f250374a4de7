"""Runs the command line, and reads what a server shows to the outside."""

import contextlib
import subprocess
import sys
import urllib.error
import urllib.request

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from phalanx.bench.deployment import SHARD_SECRET, Deployment, wait_for
from phalanx.net.shard_identity import NAME_OPTION, derive_identity


def phalanx(*arguments, **options):
    command = [sys.executable, "-P", "-m", "phalanx", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, timeout=280, **{"text": True, **options})


@contextlib.contextmanager
def serving(model, *flags):
    """On the CPU, whose exact tokens the tests compare."""
    with Deployment() as deployment:
        server = deployment.serve(model, "--device", "cpu", *flags)
        server.wait_serving()
        yield server


class Shards:
    """Shards that serve one scheduler after another, so that a test with flags of its own need not import torch."""

    def __init__(self, deployment):
        self._deployment = deployment
        self._started = []

    def addresses(self, count):
        self._started += [self._deployment.shard() for _ in range(count - len(self._started))]
        return [shard_address(shard) for shard in self._started[:count]]

    @contextlib.contextmanager
    def serving(self, model, count, *flags):
        """Like `serving`. No shard may complain meanwhile."""
        before = self._complaints()
        with Deployment() as deployment:
            server = deployment.scheduler(model, self.addresses(count), "--device", "cpu", *flags)
            server.wait_serving()
            yield server
            server.popen.terminate()
            assert server.wait() == 0, server.complaints()
        assert self._complaints() == before, self._complaints()

    def _complaints(self):
        return [line for shard in self._started for line in shard.complaints()]


def channel_to_shard(address, secret=SHARD_SECRET):
    return grpc.secure_channel(address, derive_identity(secret).channel_credentials(), [NAME_OPTION])


def grpc_health(address, service="", connect=grpc.insecure_channel):
    with connect(address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=20)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


def http_code(server, path):
    try:
        with urllib.request.urlopen(f"http://{server.address('http')}{path}", timeout=20) as response:
            return response.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def readiness(server):
    return grpc_health(server.address("grpc")), http_code(server, "/health")


def liveness(server):
    return grpc_health(server.address("grpc"), "liveness"), http_code(server, "/live")


UP, DOWN = ("SERVING", 200), ("NOT_SERVING", 503)


@contextlib.contextmanager
def paused(server):
    """No request can end meanwhile. The server needs long heartbeat and step timeouts."""
    (worker := psutil.Process(server.worker(0))).suspend()
    try:
        yield
    finally:
        worker.resume()


def thaw(pid):
    """An injected freeze is announced just before it begins, and a SIGCONT in between would be lost."""
    process = psutil.Process(pid)
    wait_for(lambda: process.status() == psutil.STATUS_STOPPED, "the freeze")
    process.resume()


def shard_address(shard):
    return shard.logged(event="Waiting for a scheduler")["address"]
