"""A run of decode steps gives the bits of the same steps, ordered one at a time."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.overrides import TorchFunctionMode

from phalanx.kernels.cpu.ops import CpuOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives import new_group
from phalanx.shard.collectives.group import Group, GroupAbortedError
from phalanx.shard.runner.graphs import Graphs
from phalanx.shard.runner.inputs import InputBuffer
from tests.shard.models.cases import rope, save_case
from tests.shard.runner.decode_runs import BLOCKS, RUNS, SINGLE, STATES, decode, generate, prefill
from tests.shard.runner.not_finite import damage
from tests.shard.stand_ins import GraphSafeOps, new_runner, packed, stand_in_for_graphs

PLAIN = {"logprobs": packed(-1, -1, -1)}


def joined(folder, ops=None, group=None, **limits):
    runner = new_runner(folder, ops or CpuOps(torch.float32, 1), max_num_batched_tokens=48, **limits)
    runner.join(group or Group(), BLOCKS * runner.decoder.cache_plan.groups, num_states=STATES)
    return runner


def wipe(runner):
    for tensor in (*runner.cache.tensors, *(runner.states.tensors if runner.states else ())):
        tensor.zero_()
    return runner


@pytest.mark.parametrize("is_plain", [True, False])
def test_runs_give_the_tokens_and_logprobs_of_single_steps(tiny, is_plain):
    runner = joined(tiny)
    single = generate(runner, SINGLE, is_plain)
    assert len(set(single[0])) > 20 and len(single[1]) == (0 if is_plain else 2 * len(SINGLE))
    assert generate(wipe(runner), RUNS, is_plain) == single


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "limits", "fields"),
    [
        ("gemma3", {}, {}),
        ("qwen3_5", {}, {"rope_shifts": packed(-5, 0, -3)}),
        ("nemotron_h", {}, {}),
        ("deepseek_v32", {}, {}),
        ("llama-dynamic-biases", {}, {"rope_lens": packed(40, 0, 0)}),
        ("olmo2", {"model_impl": "transformers"}, {}),
    ],
)
def test_runs_give_those_bits_in_every_kind_of_model(tmp_path, case, limits, fields):
    axes = rope("default", partial_rotary_factor=0.5, mrope_section=[3, 3, 2])
    save_case(tmp_path, case, **axes if "rope_shifts" in fields else {})
    runner = joined(tmp_path, **limits)
    for is_plain in (False, True):
        assert generate(wipe(runner), RUNS, is_plain, **fields) == generate(wipe(runner), SINGLE, is_plain, **fields)


@pytest.mark.parametrize("transport", [pb.TRANSPORT_SHARED_BUFFER, pb.TRANSPORT_GLOO])
def test_two_ranks_give_the_bits_of_one_and_end_a_run_together(tiny, transport):
    all_ops = [CpuOps(torch.float32, 1) for _ in range(2)]
    groups = [new_group(transport, ops, rank, ["127.0.0.1:1"] * 2) for rank, ops in enumerate(all_ops)]
    rendezvous, alone = groups[0].open(), joined(tiny)
    expected = [generate(alone, SINGLE, is_plain) for is_plain in (False, True)]
    alone.launch(prefill(alone))
    ends = alone.launch(decode(alone, 0, 2)).wait().token_ids[3:]

    def run(ops, group):
        try:
            group.join(rendezvous)
            runner = joined(tiny, ops, group, rank=group.rank, size=2, gathers=True)
            result = [generate(runner, RUNS, is_plain) for is_plain in (False, True)]
            runner.launch(prefill(runner, **PLAIN))
            (step := decode(runner, 0, 4, **PLAIN)).run.end_token_ids[:] = ends
            return result, len(runner.launch(step).slots)
        except BaseException:
            for each in groups:
                each.abort()
            raise

    with ThreadPoolExecutor(2) as threads:
        (found, first_slots), (other, second_slots) = threads.map(run, all_ops, groups)
    for group in groups:
        group.close()
    assert found == expected and other[0][2] == expected[0][2]
    assert first_slots == second_slots == 6


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_is_padded_for_a_graph_whose_check_may_fail_in_its_middle(tiny, monkeypatch, fails):
    history, new_ops = stand_in_for_graphs(monkeypatch), lambda: GraphSafeOps(torch.device("cpu"), torch.float32)
    if fails:
        monkeypatch.setattr(Graphs, "_replay", lambda self, key: self._output[: key[0].tokens])
    expected = generate(joined(tiny, new_ops(), enforce_eager=True), SINGLE[:7], is_plain=True)
    assert generate(joined(tiny, new_ops()), [5, 2], is_plain=True) == expected
    assert (history.count("begin"), history.count("replay")) == (1, 0 if fails else 6)


@pytest.mark.parametrize("fields", [{}, PLAIN])
def test_a_run_ends_once_every_sequence_has_sampled_an_end_token(tiny, fields):
    runner = joined(tiny)
    runner.launch(prefill(runner))
    tokens = (whole := runner.launch(step := decode(runner, 0, 8, **fields))).wait().token_ids
    step.run.end_token_ids[:] = ends = tokens[0], tokens[3 * 2 + 1], tokens[3 + 2]
    steps = 1 + max(min(map(tokens[sequence::3].index, set(ends) & set(tokens[sequence::3]))) for sequence in range(3))
    runner.launch(prefill(runner))
    assert (short := runner.launch(step)).wait().token_ids == tokens[: 3 * steps] and 1 < steps <= 3
    assert short.slots == [slot for first in (0, 8, 16) for slot in whole.slots[first : first + steps]]
    # The request that was sent ahead refers to samples that were left out, and is of no use.
    (ahead := decode(runner, 8, 4, 8)).run.end_token_ids.append(257)
    assert len(runner.launch(ahead).wait().token_ids) == 3
    runner.launch(prefill(runner))
    (step := decode(runner, 0, 4)).run.end_token_ids.append(257)
    assert runner.launch(step).wait().token_ids == tokens[:12]


def test_logits_that_are_not_finite_spoil_only_their_sequence_from_that_step_on(tiny, tmp_path):
    sound = generate(joined(tiny), [6], is_plain=True)[0]
    bad = next(token for token in sound[7::3] if sound.count(token) == 1 and token > 70)
    damage(shutil.copytree(tiny, tmp_path / "damaged"), bad)
    expected = [-1 if index % 3 == 1 and index > sound.index(bad) else token for index, token in enumerate(sound)]
    assert generate(joined(tmp_path / "damaged"), [6], is_plain=True)[0] == expected != sound


@pytest.mark.parametrize("wanted", [-1, 0])
def test_each_step_of_a_run_shows_progress_and_an_abort_ends_it(tiny, monkeypatch, wanted):
    runner = joined(tiny, group=(group := Group()))
    runner.launch(prefill(runner))
    advance, entered = InputBuffer.advance, []

    def aborting(*arguments):
        entered.append(group.entered)
        if len(entered) == 4:
            group.abort()
        return advance(*arguments)

    monkeypatch.setattr(InputBuffer, "advance", aborting)
    with pytest.raises(GroupAbortedError):
        runner.launch(decode(runner, 0, 16, logprobs=packed(wanted, -1, -1)))
    assert len(entered) == len(set(entered)) == 4


def test_the_later_steps_of_a_plain_run_make_no_torch_call(tiny):
    class Counting(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, arguments=(), options=None):
            self.calls += 1
            return function(*arguments, **options or {})

    def calls_of(steps):
        runner.launch(prefill(runner))
        with Counting() as counting:
            response = runner.launch(decode(runner, 0, steps, **PLAIN)).wait()
        assert len(response.token_ids) == 3 * steps and response.compute_s > 0
        return counting.calls

    runner = joined(tiny)
    assert calls_of(2) > calls_of(2) == calls_of(16)


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        ({"run": pb.DecodeRun(steps=1)}, "2 to 16 steps"),
        ({"run": pb.DecodeRun(steps=17)}, "2 to 16 steps"),
        ({"run": pb.DecodeRun(steps=3)}, "length out of range"),
        ({"awaits_masks": True}, "no masks"),
        ({"drafting": pb.Drafting()}, "no masks"),
        ({"sampled": packed(0, 1)}, "one token and one sample"),
        ({"token_ids": packed(1, 2, 3, 4), "query_lens": packed(2, 1, 1)}, "one token and one sample"),
    ],
)
def test_a_wrong_run_is_refused(tiny, wrong, reason):
    runner = joined(tiny)
    (step := decode(runner, 0, 2)).MergeFrom(pb.StepRequest(**wrong))
    with pytest.raises(ValueError, match=reason):
        runner.launch(step)
