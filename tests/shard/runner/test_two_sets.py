"""Steps of two sets of weights take turns over one cache, and each gets what a runner with its set alone would give."""

import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from phalanx.kernels.cpu.ops import CpuOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group
from phalanx.shard.runner.loaded_weights import LoadedWeights
from phalanx.shard.weights.checkpoint import Checkpoint
from tests.models import save_tiny
from tests.shard.stand_ins import GraphSafeOps, greedy_step, new_runner, stand_in_for_graphs


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Past 8 tokens each step writes rows of RoPE's table, of which each set has its own."""
    old, new = (tmp_path_factory.mktemp(name) for name in ("old", "new"))
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    save_tiny(old, "llama", num_hidden_layers=1, max_position_embeddings=8, rope_parameters=rope)
    (new / "config.json").write_bytes((old / "config.json").read_bytes())
    tensors = load_file(old / "model.safetensors")
    save_file(
        {name: tensor + torch.randn_like(tensor) / 20 for name, tensor in tensors.items()}, new / "model.safetensors"
    )
    return old, new


def joined(folder, ops=None, **fields):
    runner = new_runner(folder, ops or CpuOps(torch.float32, 1), **fields)
    runner.join(Group(), 4)
    return runner


def add(runner, number, folder):
    def checkpoint():
        return Checkpoint([folder / "model.safetensors"], lambda *_: None)

    weights = LoadedWeights(runner.slice, runner.decoder.model, checkpoint(), runner.ops)
    if runner.draft_model:
        weights.load_draft_model(checkpoint())
    runner.add_weights(number, weights)


def stream(runner, number, block, count=5):
    """Each step's log-probability of its token. Steps of all streams have the same shapes."""
    tokens, length = [3, 1, 4, 1, 5, 9], 0
    for _ in range(count):
        response = runner.launch(
            greedy_step([tokens], [length := length + len(tokens)], [[block]], weights=number)
        ).wait()
        tokens = list(response.token_ids)
        yield response.logprobs[0].logprob


def test_steps_of_two_sets_take_turns_and_keep_their_bits(folders):
    old, new = (list(stream(joined(folder), 0, 0)) for folder in folders)
    runner = joined(folders[0])
    assert runner.decoder.rope.varies and old != new
    add(runner, 7, folders[1])
    assert list(zip(stream(runner, 0, 0), stream(runner, 7, 1), strict=True)) == list(zip(old, new, strict=True))
    runner.leave()
    runner.join(Group(), 4)
    assert list(stream(runner, 0, 0)) == old


def test_a_canary_is_of_the_set_that_it_names(folders):
    def digest(runner, number=0):
        return runner.launch(pb.StepRequest(runs_canary=True, weights=number)).wait().canary_digest

    add(runner := joined(folders[0]), 1, folders[1])
    assert digest(runner, 1) == digest(joined(folders[1])) != digest(runner, 0) == digest(joined(folders[0]))


@pytest.mark.parametrize("dropped", [0, 1])
def test_nothing_keeps_a_dropped_set_or_its_drafter(folders, dropped):
    config = (folders[0] / "config.json").read_text()
    drafter = pb.Drafter(folder=str(folders[0]), config_json=config, lanes=2, lane_tokens=8)
    add(runner := joined(folders[0], drafter=drafter), 1, folders[1])
    kept = list(stream(runner, 1 - dropped, 0))
    list(stream(runner, dropped, 1))
    runner.run_draft_trial(2)
    decoders = runner.weights[dropped].decoder, runner.weights[dropped].draft_model.decoder
    tensors = [weakref.ref(tensor) for each in decoders for tensor in (each._output.data, each.rope.cos_sin)]
    del decoders
    gc.disable()
    try:
        runner.drop_weights(dropped)
        assert [tensor() for tensor in tensors] == [None] * 4
    finally:
        gc.enable()
    assert list(stream(runner, 1 - dropped, 0)) == kept
    runner.launch(pb.StepRequest(weights=dropped)).wait()
    with pytest.raises(ValueError, match="does not have"):
        next(stream(runner, dropped, 0))


def test_each_set_has_its_own_graphs_and_those_of_dropped_sets_do_not_pile_up(folders, monkeypatch):
    history = stand_in_for_graphs(monkeypatch)
    runner = joined(
        folders[0], GraphSafeOps(torch.device("cpu"), torch.float32), max_num_seqs=1, max_num_batched_tokens=8
    )
    expected = [list(stream(joined(folder), 0, 0)) for folder in folders]
    for number in range(1, 5):
        add(runner, number, folders[number % 2])
        assert runner.lacks_graphs
        while runner.launch(pb.StepRequest(captures_graph=True, weights=number)).wait().lacks_graphs:
            pass
        for each in (number - 1, number):
            assert list(stream(runner, each, 0)) == pytest.approx(expected[each % 2], abs=1e-4)
        before = len(history)
        runner.drop_weights(number - 1)
        # Ranks drop a set at different steps, and must all capture at the same ones.
        assert len(history) == before
        assert 0 < history.count("begin") - history.count("reset") <= 2 * len(runner.graph_sizes)
