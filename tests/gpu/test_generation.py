"""One shard on a real GPU, against transformers."""

import contextlib

import psutil
import pytest
import torch

from tests.gpu.serving import REHEARSAL, calls, captures, run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("dtype", "eager", "tolerance"), [("float32", False, 2e-3), ("float32", True, 2e-3), ("auto", False, 0.2)]
)
def test_matches_transformers(model, deployment, dtype, eager, tolerance):
    server = model.serve(deployment, "--dtype", dtype, *["--enforce-eager"] * eager)
    model.check(run(server, calls(100)), tolerance)
    model.check(run(server, calls(40)[:1]), tolerance)
    assert server.status()["epoch"] == 1, server.complaints()
    batches = {line["batch"] for line in captures(server)}
    if eager or REHEARSAL:
        assert not batches
    else:
        assert min(batches) == 1 < max(batches)


def test_only_the_worker_touches_cuda_and_its_cache_takes_its_share(model, deployment):
    server = model.serve(deployment, cache=())
    model.check(run(server, calls(8)), tolerance=0.2)
    # A process that has not loaded the driver has no context.
    library = "libtorch_cpu.so" if REHEARSAL else "libcuda.so"
    loaded = {}
    for process in deployment.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            loaded[process.pid] = any(library in mapping.path for mapping in process.memory_maps())
    worker = psutil.Process(server.worker(0))
    assert {server.pid, worker.ppid()} <= loaded.keys()
    assert [pid for pid in loaded if loaded[pid]] == [worker.pid]
    if not REHEARSAL:
        share_gib = 0.1 * torch.cuda.get_device_properties(0).total_memory / 2**30
        assert share_gib / 4 < server.logged(event="Profiled the GPU's memory")["kv_cache_gib"] < share_gib
