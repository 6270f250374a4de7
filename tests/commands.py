"""Runs the command line, and reads what a server shows to the outside."""

import contextlib
import subprocess
import sys
import urllib.error
import urllib.request

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from phalanx.bench.deployment import Deployment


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


def grpc_health(address, service=""):
    with grpc.insecure_channel(address) as channel:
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


def shard_address(shard):
    return shard.logged(event="Waiting for a scheduler")["address"]
