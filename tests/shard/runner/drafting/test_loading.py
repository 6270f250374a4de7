"""A draft model is pinned, held and planned like the model."""

import shutil

import pytest

from phalanx.protos import shard_pb2 as pb
from phalanx.shard import models
from phalanx.shard.collectives.group import Group
from phalanx.shard.sizing.counting import held_bytes
from phalanx.shard.sizing.footprint import Sizer
from tests.shard.held.conftest import key as key
from tests.shard.held.rig import FILES, HELD, LocalWorker, new_load
from tests.shard.models.cases import save_case
from tests.shard.models.checkpoints import edit_tensors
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
