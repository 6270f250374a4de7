"""How the two-shard tests end, on made-up servers. No GPU is needed to see that only NCCL can make them pass."""

from types import SimpleNamespace

import pytest
import torch

from phalanx.bench.faults.faulty_worker import SHARE_GPU_VARIABLE
from phalanx.errors import PhalanxError
from tests.gpu import test_two_shards

serve_two = test_two_shards.serve_two


@pytest.fixture
def model(monkeypatch):
    def serve(deployment, *flags):
        if deployment.environment.get(SHARE_GPU_VARIABLE) != "gloo" and not made_up.nccl_starts:
            raise PhalanxError("no route")
        lines = [{"rank": rank, "version": "2.28.9", "transports": ["NET/Socket"]} for rank in made_up.joins]
        logs = {"NCCL is connected": lines, "Chose the collectives": [{"by_bytes": "one-shot"}] * 2}
        return SimpleNamespace(log=lambda event: logs.get(event, []))

    made_up = SimpleNamespace(serve=serve, gpus=1, nccl_starts=True, joins=[])
    monkeypatch.setattr(test_two_shards, "REHEARSAL", False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: made_up.gpus)
    return made_up


def test_over_gloo_it_runs_and_is_skipped(model, serve_two):
    model.nccl_starts, carried = False, []
    with pytest.raises(pytest.skip.Exception, match=r"NOT TESTED.*Gloo.*no route"), serve_two() as (_, nccl):
        carried.append(nccl)
    assert carried == [False]


def test_with_two_gpus_there_is_no_fallback(model, serve_two):
    model.nccl_starts, model.gpus = False, 2
    with pytest.raises(PhalanxError, match="no route"), serve_two():
        pass


def test_it_passes_only_if_both_ranks_joined_over_nccl_twice(model, serve_two, request):
    model.joins = [0, 1, 0]
    with pytest.raises(AssertionError), serve_two():
        pass
    model.joins.append(1)
    with serve_two() as (_, nccl):
        assert nccl
    assert request.node.user_properties == [("note", "TWO SHARDS over NCCL 2.28.9 ['NET/Socket'] on one GPU; one-shot")]
