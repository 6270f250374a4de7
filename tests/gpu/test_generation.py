"""One shard on a real GPU, against transformers."""

import contextlib

import psutil
import pytest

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


def test_only_the_worker_touches_cuda(model, deployment):
    server = model.serve(deployment)
    run(server, calls(8))
    # A process that has not loaded the driver has no context.
    library = "libtorch_cpu.so" if REHEARSAL else "libcuda.so"
    loaded = {}
    for process in deployment.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            loaded[process.pid] = any(library in mapping.path for mapping in process.memory_maps())
    worker = psutil.Process(server.worker(0))
    assert {server.pid, worker.ppid()} <= loaded.keys()
    assert [pid for pid in loaded if loaded[pid]] == [worker.pid]
