"""A default kernel that passes the self-check, and is wrong at a size that only tuning tries."""

import torch

from phalanx.kernels.cpu import pacing
from phalanx.kernels.tuning.menus import Candidate
from phalanx.protos import shard_pb2 as pb
from tests.shard.held.rig import LocalWorker, new_load


def test_the_rank_reports_a_failed_check_and_the_safe_path_is_right(tiny, tmp_path, monkeypatch):
    def candidates(product, op, weight):
        def flawed(x, weight):
            return product(x, weight, None) + 9 if len(x) == 40 else product(x, weight, None)

        return [Candidate("flawed", flawed, invariant=True)]

    monkeypatch.setenv("PHALANX_KERNEL_CACHE", str(tmp_path))
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    load, worker = new_load(tiny, b"", max_num_batched_tokens=40), LocalWorker()
    worker.load(load)
    expected = worker.logits()

    monkeypatch.setattr(pacing, "candidates", candidates)
    load.MergeFrom(pb.Load(self_check=True, tuning=pb.Tuning(may_time=True, budget_s=1000)))
    status = worker.load(load, is_new_run=True)
    assert list(status.failed_checks) == ["linear"] and "with 40 rows" in status.failed_checks["linear"]
    assert (status.phase, status.trying, status.max_blocks) == (pb.PHASE_LOADED, "", 0)

    load = pb.Load.FromString(load.SerializeToString())
    load.slice.fallbacks.update(status.failed_checks)
    assert not worker.load(load).failed_checks
    torch.testing.assert_close(worker.logits(), expected, atol=1e-4, rtol=0)
