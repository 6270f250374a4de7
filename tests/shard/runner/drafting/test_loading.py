"""A draft model is pinned, held, checked and planned like the model. A default head may be done without."""

import shutil

import pytest

from phalanx.errors import ConfigError
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard import models
from phalanx.shard.collectives.group import Group
from phalanx.shard.device import tuner
from phalanx.shard.models.prediction_head import PredictionHead
from phalanx.shard.sizing.counting import held_bytes
from phalanx.shard.sizing.footprint import Sizer
from phalanx.shard.worker import memory
from tests.models import save_tiny_llama
from tests.shard.held.conftest import key as key
from tests.shard.held.rig import FILES, HELD, LocalWorker, new_load
from tests.shard.models.cases import save_case
from tests.shard.models.checkpoints import edit_tensors
from tests.shard.models.heads.reference import save_with_head
from tests.shard.runner.drafting.rig import draft_model
from tests.shard.stand_ins import greedy_step


def guesses(worker):
    runner, step = worker.runner, greedy_step([range(3, 43)], [40], [[0, 1, 2]])
    step.drafting.catch_up_tokens = 64
    step.drafting.entries.add(most_guesses=5)
    runner.join(Group(), 4)
    (run,) = runner.launch(step).wait().drafts.runs
    runner.leave()
    assert len(run.token_ids) == 5
    return run


@pytest.fixture
def draft(tmp_path):
    """Its table for RoPE is written by steps, so each worker needs its own."""
    save_case(folder := tmp_path / "draft", "llama-dynamic-biases")
    return folder


def test_a_replacement_maps_the_held_draft_model_and_a_plan_has_its_size(tiny, draft, key):
    plain = LocalWorker().load(new_load(tiny, b""))
    status = (first := LocalWorker()).load(load := new_load(tiny, key, drafter=draft_model(draft)))
    assert (status.weights_origin, status.weights_id) == (FILES, plain.weights_id)
    assert status.has_drafter and not plain.has_drafter and status.weight_bytes > plain.weight_bytes
    shutil.rmtree(draft)
    load.identity.weights_id = status.weights_id
    second = LocalWorker()
    assert second.load(load).weights_origin == HELD
    assert guesses(second) == guesses(first)

    planned, runner = Sizer(models.describe(load.slice.config_json), load.slice).measure(0, 1), second.runner
    assert planned.lane_bytes == status.lane_bytes == sum(each.nbytes for each in runner.proposer.passes.cache.tensors)
    (unheld := LocalWorker()).load(new_load(tiny, b"", load_format="dummy", drafter=load.slice.drafter))
    real = held_bytes([unheld.runner.decoder, unheld.runner.draft_model.decoder])
    assert planned.loaded_bytes == pytest.approx(real, rel=0.005)


def test_a_new_scheduler_reads_a_changed_draft_model_again(tiny, draft, key):
    (first := LocalWorker()).load(load := new_load(tiny, key, drafter=draft_model(draft)))
    assert LocalWorker().load(load).weights_origin == HELD
    edit_tensors(draft, lambda tensors: {name: part.flip(0) for name, part in tensors.items()})
    second = LocalWorker()
    assert second.load(load).weights_origin == FILES
    assert guesses(second) != guesses(first)


def test_a_later_load_reads_the_pinned_files_of_a_deleted_draft_model(tiny, draft, key):
    load = new_load(tiny, b"", drafter=draft_model(draft))
    load.identity.CopyFrom(pb.Identity(pin_key=key))
    load.identity.weights_id = (first := LocalWorker()).load(load).weights_id
    shutil.rmtree(draft)
    (second := LocalWorker()).load(load)
    assert guesses(second) == guesses(first)


def test_a_draft_models_own_shapes_are_checked_and_tuned(tiny, tmp_path, key, monkeypatch):
    monkeypatch.setenv("PHALANX_KERNEL_CACHE", str(tmp_path / "cache"))
    save_tiny_llama(tmp_path, hidden_size=48, num_hidden_layers=1, num_attention_heads=3, num_key_value_heads=1)
    (load := new_load(tiny, key, drafter=draft_model(tmp_path))).self_check = True
    add_norm = CpuOps.add_norm

    def wrong_at_48(ops, x, residual, *rest):
        return add_norm(ops, x, residual, *rest).mul_(1 + (residual.shape[1] == 48 and "add_norm" not in ops.avoided))

    with monkeypatch.context() as patch:
        patch.setattr(CpuOps, "add_norm", wrong_at_48)
        assert list(LocalWorker().load(load).failed_checks) == ["add_norm"]
        load.slice.fallbacks["add_norm"] = "it is wrong"
        assert (status := LocalWorker().load(load)).has_drafter and not status.failed_checks

    widths, workloads = [], tuner.workloads
    monkeypatch.setattr(tuner, "workloads", lambda *given: widths.append(given[1].hidden_size) or workloads(*given))
    load.tuning.may_time = True
    assert (second := LocalWorker()).load(load).weights_origin == HELD
    assert widths == [second.runner.decoder.model.hidden_size, 48]


@pytest.mark.slow
def test_a_rank_says_when_its_default_head_may_be_at_fault(tmp_path, key, monkeypatch):
    save_with_head(tmp_path, "qwen3_5")
    model = models.describe((tmp_path / "config.json").read_text())
    drafter = pb.Drafter(is_head=True, is_optional=True, lanes=2, lane_tokens=64)
    (load := new_load(tmp_path, b"", drafter=drafter)).kv_cache_bytes = 0
    alone, both = (
        Sizer(model, each).measure(0, 1).loaded_bytes for each in (new_load(tmp_path, b"").slice, load.slice)
    )

    def failure(free_bytes, then=lambda worker: None):
        monkeypatch.setattr(memory, "available_memory", lambda: free_bytes.pop(0) if free_bytes[1:] else free_bytes[0])
        with pytest.raises(ConfigError) as raised:
            (worker := LocalWorker()).load(load)
            then(worker)
        return worker.rank.failure_kind(raised.value)

    def break_trial(worker):
        monkeypatch.setattr(PredictionHead, "forward", lambda *_: 1 / 0)
        worker.runner.join(Group(), 4, num_states=1)
        worker.runner.run_draft_trial(2)

    monkeypatch.setattr(memory, "available_memory", lambda: 4 * both)
    status, plain = LocalWorker().load(load), LocalWorker().load(new_load(tmp_path, b""))
    assert status.head_bytes == status.weight_bytes - plain.weight_bytes > 0 and status.head_blocks > 0
    assert failure([alone - 1]) == pb.Failure.KIND_CONFIG
    assert failure([both - 1]) == failure([1 << 30, 100]) == pb.Failure.KIND_OPTIONAL_HEAD
    assert failure([1 << 30], break_trial) == pb.Failure.KIND_OPTIONAL_HEAD
    load.slice.drafter.is_optional = False
    assert failure([both - 1]) == pb.Failure.KIND_CONFIG
