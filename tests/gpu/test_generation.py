"""One shard on a real GPU, against transformers."""

import contextlib

import psutil
import pytest
import torch

from phalanx.bench.faults.streams import Streams
from tests.gpu.serving import REHEARSAL, calls, captures, run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("eager", [False, True])
def test_matches_transformers(model, deployment, eager):
    """In float32, where the tolerance is tight. test_models.py has 16-bit types."""
    server = model.serve(deployment, "--dtype", "float32", *["--enforce-eager"] * eager)
    model.check(run(server, calls(100)))
    model.check(run(server, calls(40)[:1]))
    has_graphs = not (eager or REHEARSAL)
    if has_graphs:
        server.wait_for(lambda: captures(server, kind="prefill"), "a prefill's graph", timeout_s=60)
    # Short prompts that arrive among decodes, often enough for their steps to be captured and replayed.
    with Streams(server, calls(200)[:2], repeat=True) as decoding:
        decoding.wait_for_tokens(timeout_s=60)
        for seed in range(1, 5):
            model.check(run(server, calls(4, seed)[:4]))
        model.check(decoding.finish())
    assert server.status()["epoch"] == 1, server.complaints()
    if has_graphs:
        batches = {line["sequences"] for line in captures(server, kind="decode")}
        assert min(batches) == 1 < max(batches)
    else:
        assert not captures(server)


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
