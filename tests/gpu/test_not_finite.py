"""A NaN in an embedding row, with real graphs, their padding, the prefix cache and the mirror."""

import copy
import shutil

import pytest

from phalanx.bench.faults.streams import Streams
from phalanx.errors import NotFiniteError
from tests.gpu.serving import calls, run
from tests.shard.runner.not_finite import damage

pytestmark = pytest.mark.gpu
BAD = 256
"""No prompt of `calls` has it."""


def test_a_request_with_a_bad_token_fails_alone(model, deployment, tmp_path):
    damaged = copy.copy(model)
    damaged.folder = shutil.copytree(model.folder, tmp_path / "damaged")
    damage(damaged.folder, BAD)
    server = damaged.serve(deployment, "--dtype", "float32")
    sound = [(prompt, {**sampling, "temperature": 1, "logit_bias": {BAD: -100}}) for prompt, sampling in calls(20)]
    with Streams(server, sound[:2], repeat=True) as beside, server.client() as client:
        beside.wait_for_tokens(timeout_s=60)
        for prompt, _ in sound:
            with pytest.raises(NotFiniteError):
                client.generate([*prompt, BAD, 1], max_tokens=4)
        model.check(beside.finish())
    model.check(run(server, sound))
    assert server.status()["epoch"] == 1, server.complaints()
