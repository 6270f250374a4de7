"""A worker takes new weights beside the old, refuses bad ones, and gives its memory back."""

import gc
import os
import secrets
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from phalanx.bench.deployment import wait_for
from phalanx.host import held_weights
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.held.holding import set_name
from phalanx.shard.held.host_chunks import MEMFD_NAME
from phalanx.shard.worker import memory, stager
from phalanx.shard.worker.set_loader import load_of
from tests.shard.held.rig import FILES, HELD, KEPT, LocalWorker, new_load

DOWN = "model.layers.1.mlp.down_proj.weight"


def trained(tiny, folder, change=lambda tensors: None):
    tensors = {name: 1.25 * tensor for name, tensor in load_file(tiny / "model.safetensors").items()}
    change(tensors)
    folder.mkdir()
    shutil.copy(tiny / "config.json", folder)
    save_file(tensors, folder / "model.safetensors")
    return folder


def new_set(load, folder, number=1, **fields):
    wanted = pb.WeightSet(number=number, files=load.slice, **fields)
    wanted.files.model = wanted.files.folder = str(folder)
    wanted.identity.pin_key = secrets.token_bytes(16)
    return wanted


def started(tiny, key, **fields):
    load, worker = new_load(tiny, key, **fields), LocalWorker()
    load.tuning.SetInParent()
    load.identity.weights_id = worker.load(load).weights_id
    return load, worker, pb.WeightSet(files=load.slice, identity=load.identity)


def is_held(load):
    for fd in (fds := held_weights.fetch(load.held_key, 0, set_name(load.slice, load.weights))) or ():
        os.close(fd)
    return bool(fds)


def mapped_chunks():
    return {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if MEMFD_NAME in line}


@pytest.fixture
def no_collector():
    """Weights must be freed at once, and not when the collector next happens to run."""
    gc.disable()
    yield
    gc.enable()


def test_two_sets_serve_together_and_survive_their_worker_and_their_folder(tiny, tmp_path, key, no_collector):
    others = mapped_chunks()
    load, worker, old = started(tiny, key)
    before, old_chunks = worker.logits(), mapped_chunks() - others
    new = new_set(load, folder := trained(tiny, tmp_path / "new"))
    answer = worker.stage(old, new)
    fresh = LocalWorker()
    assert answer == pb.Staged(number=1, weights_id=fresh.load(new_load(folder, b"")).weights_id)
    after = fresh.logits()
    assert not torch.equal(before, after)
    assert torch.equal(worker.logits(0), before) and torch.equal(worker.logits(1), after)

    shutil.rmtree(folder)
    new.identity.weights_id = answer.weights_id
    (both := load_of(load, new)).other_sets.append(old)
    assert worker.load(both).weights_origin == KEPT
    for origin in HELD, FILES:
        both.distrusts_weights = origin == FILES
        heir = LocalWorker()
        assert heir.load(both).weights_origin == origin
        assert torch.equal(heir.logits(0), before) and torch.equal(heir.logits(1), after)
        heir.rank.sleep(pb.Epoch(), b"no holder")

    assert old_chunks and old_chunks <= mapped_chunks() and is_held(load)
    assert not worker.stage(new).problem
    assert not is_held(load) and is_held(both) and not old_chunks & mapped_chunks()
    assert torch.equal(worker.logits(1), after)


def test_weights_that_are_not_held_are_packed_in_turns_between_steps(tiny, tmp_path, key, monkeypatch):
    """A GPU takes this way too."""
    monkeypatch.setattr(stager, "_TURN_S", 0.0003)
    load, worker, old = started(tiny, b"")
    before, turns = worker.logits(), []
    new = new_set(load, folder := trained(tiny, tmp_path / "new"))
    assert worker.stage(old, new, between=lambda: turns.append(torch.equal(worker.logits(), before))).weights_id
    assert len(turns) > 4 and all(turns)
    (fresh := LocalWorker()).load(new_load(folder, b""))
    assert torch.equal(worker.logits(1), fresh.logits())


BAD = {
    "lacks " + DOWN: lambda tensors: tensors.pop(DOWN),
    "has surplus": lambda tensors: tensors.update(surplus=torch.ones(2)),
    "has shape": lambda tensors: tensors.update({DOWN: tensors[DOWN][1:].clone()}),
    DOWN + " has values that are not finite": lambda tensors: tensors[DOWN][-1, -1].fill_(torch.nan),
    "norm.weight has values that are not finite": lambda tensors: tensors["model.norm.weight"][0].fill_(-torch.inf),
    "too large for float16": lambda tensors: tensors[DOWN][0, 0].fill_(1e5),
    "damaged or incomplete": lambda tensors: None,
}


@pytest.mark.parametrize("is_files_only", [False, True])
def test_a_bad_checkpoint_is_refused_with_its_cause_and_leaves_nothing(
    tiny, tmp_path, key, no_collector, is_files_only
):
    load, worker, old = started(tiny, key, dtype="float16")
    before, chunks = worker.logits(), mapped_chunks()
    for number, (cause, change) in enumerate(BAD.items(), 1):
        folder = trained(tiny, tmp_path / str(number), change)
        if "incomplete" in cause:
            os.truncate(folder / "model.safetensors", 50_000)
        answer = worker.stage(old, new_set(load, folder, number, is_files_only=is_files_only))
        assert cause in answer.problem and not answer.weights_id
    worker.stage(old)
    wait_for(lambda: not any(str(tmp_path) in each.path for each in psutil.Process().open_files()), "closed files", 20)
    assert mapped_chunks() <= chunks and torch.equal(worker.logits(), before)


def test_a_set_that_has_no_room_is_checked_and_pinned_for_a_later_load(tiny, tmp_path, key, monkeypatch):
    load, worker, old = started(tiny, key)
    before, new = worker.logits(), new_set(load, folder := trained(tiny, tmp_path / "new"))
    with monkeypatch.context() as patch:
        patch.setattr(memory, "available_memory", lambda: 1000)
        answer = worker.stage(old, new)
    assert answer.lacks_room and answer.weights_id and list(worker.runner.weights) == [0]

    shutil.rmtree(folder)
    new.identity.weights_id, old.is_files_only = answer.weights_id, True
    (swap := load_of(load, new)).other_sets.append(old)
    assert worker.load(swap).weights_id == answer.weights_id
    assert not is_held(load) and not torch.equal(worker.logits(1), before)


def test_a_verify_finds_that_the_older_sets_files_were_overwritten(tiny, tmp_path, key):
    load, worker, first = started(tiny, key)
    older = new_set(load, folder := trained(tiny, tmp_path / "older"))
    older.identity.weights_id = worker.stage(first, older).weights_id
    status = worker.reporter.status

    def verify(number):
        order = pb.Verify(slice=load.slice, identity=load.identity, number=number, other_sets=[older])
        worker.rank.verify(status.epoch, order)
        wait_for(lambda: status.verified == number, "the answer", 60)
        return status.files_problem

    assert not verify(1)
    shutil.copyfile(tiny / "model.safetensors", folder / "model.safetensors")
    assert "has been written to" in verify(2)


def test_a_sleeping_worker_holds_nothing_and_can_check_an_update(tiny, tmp_path, key):
    others = mapped_chunks()
    load, worker, old = started(tiny, key)
    before = worker.logits()
    worker.rank.sleep(worker.reporter.status.epoch, key)
    assert worker.reporter.status.is_asleep and mapped_chunks() <= others and not is_held(load)

    old.is_files_only = True
    assert worker.stage(old, new_set(load, trained(tiny, tmp_path / "new"), is_files_only=True)).weights_id
    assert mapped_chunks() <= others
    assert worker.load(load).weights_origin == FILES and torch.equal(worker.logits(), before)
