"""A worker must touch no GPU but its own: a context elsewhere takes half a gigabyte from that GPU's shard."""

import subprocess

import pytest
import torch

from tests.gpu.serving import calls, run

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two NVIDIA GPUs")]


def test_each_worker_has_one_context_after_the_mirror_has_copied(model, deployment):
    server = model.serve(deployment, "-tp", 2, "--dtype", "float32")
    model.check(run(server, calls(20)))
    query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    pids = subprocess.check_output(query, text=True).split()
    counts = [pids.count(str(server.worker(rank))) for rank in range(2)]
    if not any(counts):
        pytest.skip("nvidia-smi does not show the processes of this container")
    assert counts == [1, 1]
