"""Requests that reach a scheduler which is still starting."""

import contextlib
import select

import grpc
import pytest

from phalanx.bench.deployment import Deployment, reserve_port
from phalanx.protos import inference_pb2 as pb
from phalanx.protos.inference_pb2_grpc import InferenceServiceStub
from tests.commands import DOWN, UP, liveness, readiness
from tests.scheduler.api.http.calls import COMPLETIONS, begin


@pytest.mark.parametrize(
    ("then", "wait_s", "outcome"),
    [("a shard comes", 200, (200, "OK")), ("it is stopped", 200, (503, "UNAVAILABLE")), ("", 1, (503, "UNAVAILABLE"))],
)
def test_they_wait_for_the_start_if_asked_to(tiny, then, wait_s, outcome):
    address = f"127.0.0.1:{reserve_port()}"
    with Deployment() as deployment:
        server = deployment.scheduler(tiny, [address], "--device", "cpu", "--wait-for-start", wait_s)
        with (
            grpc.insecure_channel(server.address("grpc")) as channel,
            contextlib.closing(begin(server, COMPLETIONS, {"prompt": "a", "user": 40_000 * "a"})) as connection,
        ):
            call = InferenceServiceStub(channel).Generate.future(
                pb.GenerateRequest(prompt="a", sampling={"max_tokens": 1}), timeout=120
            )
            assert (liveness(server), readiness(server)) == (UP, DOWN)
            if then:
                with contextlib.closing(begin(server, "/openapi.json")) as schema:
                    assert schema.getresponse().status == 200
                assert not select.select([connection.sock], [], [], 0.3)[0] and not call.done()
                deployment.shard(address) if then == "a shard comes" else server.popen.terminate()
            assert (connection.getresponse().status, call.code().name) == outcome
