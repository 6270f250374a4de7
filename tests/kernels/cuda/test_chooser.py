"""The chooser on the CUDA kernels' own candidates."""

import pytest
import torch

from phalanx.kernels.tuning.timer import Timer
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.device import tuner as tuning
from phalanx.shard.reporter import Findings
from tests.kernels.tuning.test_workloads import subject_of

pytestmark = [pytest.mark.gpu, pytest.mark.large]
pytest.importorskip("triton")


class NoClock(Timer):
    def measure(self, run, is_replayed):
        return [1, 1], run()

    def limits(self):
        return pb.Card(bytes_per_s=1)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("deterministic", [False, True])
def test_every_candidate_passes_the_choosers_checks(make_ops, monkeypatch, deterministic):
    ops = make_ops(torch.float16, deterministic)
    monkeypatch.setattr(tuning.ChoiceStore, "read", lambda *_: None)
    monkeypatch.setattr(tuning.ChoiceStore, "write", lambda *_: None)
    monkeypatch.setattr(tuning.ChoiceStore, "write_limits", lambda *_: None)
    wanted = pb.Slice(max_num_batched_tokens=600, max_num_seqs=40, max_model_len=3000)
    if stream := ops.device.type == "cuda" and torch.cuda.Stream(ops.device):
        # The default stream cannot be captured.
        torch.cuda.set_stream(stream)
    else:
        monkeypatch.setattr(tuning, "new_timer", lambda *_: NoClock())
        wanted = pb.Slice(max_num_batched_tokens=9, max_num_seqs=2, max_model_len=70)
    tuner = tuning.Tuner(ops, subject_of(ops), wanted, pb.Machine(), 128, 0)
    tuner.prepare(pb.Tuning(may_time=True, budget_s=800), Findings())
    assert ops.menus.passed_over == {}
    assert {case.partition(" ")[0] for case in tuner.choices} >= {"linear", "expert_linear", "attention"}
    assert not any(choice.is_partial for choice in tuner.choices.values())
