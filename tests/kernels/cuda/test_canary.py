"""The canary on CudaOps in the default mode, where a row's bits may depend on its batch."""

import pytest
import torch

from phalanx.protos import shard_pb2 as pb
from phalanx.shard.runner import canary
from phalanx.shard.runner.warmup import StandInGroup
from tests.kernels.cuda.test_llama import VOCABULARY, launch_without_waiting, one_layer
from tests.shard.stand_ins import new_runner

pytestmark = [pytest.mark.gpu, pytest.mark.large]


def test_two_workers_agree_until_one_computes_wrongly(make_ops, tmp_path, monkeypatch):
    def digest(runner):
        response = launch_without_waiting(runner, pb.StepRequest(runs_canary=True)).wait()
        assert response.canary_s > 0
        return response.canary_digest

    # The emulator's device is the CPU.
    monkeypatch.setattr(canary, "_CPU_PROMPT_TOKENS", canary._GPU_PROMPT_TOKENS)
    one_layer("llama", hidden_size=64, intermediate_size=96).save_pretrained(tmp_path)
    digests = set()
    for _ in range(2):
        runner = new_runner(tmp_path, make_ops(torch.float16), rank=1, size=2, vocab_size=VOCABULARY)
        runner.graph_sizes = []
        runner.join(StandInGroup(1, 2, deterministic=False), 2)
        digests.add(digest(runner))
    assert len(digests) == 1 and all(digests)
    attention = runner.ops.attention
    monkeypatch.setattr(runner.ops, "attention", lambda *arguments: attention(*arguments) * 1.01)
    assert digest(runner) not in digests
