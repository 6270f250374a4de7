"""New weights are staged between steps, get graphs of their own, and survive a kill and a sleep."""

import pytest
import torch

from phalanx.bench.faults.streams import Streams
from phalanx.client import AdminClient
from tests.gpu.serving import REHEARSAL, Model, calls, run, survive

# tests/updates covers on CPU shards all that a rehearsal would.
pytestmark = [pytest.mark.gpu, *[pytest.mark.large] * REHEARSAL]

KEY = "an-admin-key-for-tests"


def test_an_update_beside_open_streams_then_a_kill_and_a_sleep(model, deployment, tmp_path):
    newer = Model(tmp_path)
    with torch.no_grad():
        for values in newer.reference.parameters():
            values.mul_(1.1)
    newer.reference.save_pretrained(tmp_path)
    deployment.environment["PHALANX_ADMIN_KEY"] = KEY
    server = model.serve(deployment, "--dtype", "float32")
    with AdminClient(server.address("grpc"), admin_key=KEY) as admin:
        with Streams(server, calls(400)) as streams:
            streams.wait_for_tokens(2, timeout_s=60)
            admin.update_weights(tmp_path, timeout_s=120)
            newer.check(run(server, calls(20)))
            model.check(streams.finish())
        assert server.status()["epoch"] == 1
        newer.check(survive(deployment, server, "kill", 0, calls(100))[0])
        admin.sleep(timeout_s=120)
        admin.wake_up(timeout_s=240)
    newer.check(run(server, calls(20)))
