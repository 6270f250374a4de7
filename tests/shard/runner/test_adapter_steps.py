"""Each sequence of a step gets the adapter in its slot, through recordings, runs and graphs."""

import pytest
import torch

from phalanx.kernels.cpu.ops import CpuOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group
from tests.shard.stand_ins import GraphSafeOps, greedy_step, new_runner, packed, stand_in_for_graphs

LORA = pb.LoraSlots(slots=2, max_rank=4)
PROMPT = [3, 1, 4, 1, 5]
CANARY = pb.StepRequest(runs_canary=True)


def joined(folder, ops=None, **fields):
    runner = new_runner(folder, ops or CpuOps(torch.float32, 1), **fields)
    runner.join(Group(), 6)
    return runner


def parts_of(runner, slot, seed):
    """A random adapter on every matrix, in two parts."""
    generator, rows = torch.Generator().manual_seed(seed), []
    for each in runner.adaptable:
        for layer in each.layers:
            for is_b, shape in enumerate([(4, each.inputs), (each.outputs, 4)]):
                data = (torch.randn(shape, generator=generator) / 10).numpy().tobytes()
                name = each.name.replace("*", str(layer))
                rows.append(pb.AdapterRows(module=name, rank=4, scale=1, is_b=is_b, dtype="float32", data=data))
    return pb.AdapterPart(slot=slot, is_first=True, rows=rows[:3]), pb.AdapterPart(
        slot=slot, rows=rows[3:], digest=str(seed)
    )


def fill(runner, slot, seed):
    runner.launch(pb.StepRequest(adapter_parts=parts_of(runner, slot, seed))).wait()


def generate(runner, slots, in_a_run=False):
    """For each sequence, four tokens and their log-probabilities."""
    count, fields = len(slots), {"adapter_slots": packed(*slots)}
    tables, later = [[index] for index in range(count)], [[-1 - index] for index in range(count)]
    steps = [greedy_step([PROMPT] * count, [5] * count, tables, **fields)]
    steps += [greedy_step(later, [length] * count, tables, **fields) for length in ([6] if in_a_run else [6, 7, 8])]
    if in_a_run:
        steps[1].run.steps = 3
    responses = [runner.launch(step).wait() for step in steps]
    found = [
        (token, entry.logprob) for each in responses for token, entry in zip(each.token_ids, each.logprobs, strict=True)
    ]
    return [found[index::count] for index in range(count)]


def test_a_sequence_has_the_bits_of_its_own_adapter_in_any_slot_batch_or_run(tiny):
    runner = joined(tiny, lora=LORA)
    fill(runner, 0, 1)
    fill(runner, 1, 2)
    (base,), (first,), (second,) = (generate(runner, [slot]) for slot in (-1, 0, 1))
    assert [base] == generate(joined(tiny), [-1])
    assert base != first != second != base
    assert generate(runner, [1, -1, 0]) == generate(runner, [1, -1, 0], in_a_run=True) == [second, base, first]
    assert generate(runner, [-1, -1, -1]) == [base] * 3
    fill(runner, 0, 2)
    runner.leave()
    runner.join(Group(), 6)
    assert (runner.adapter_digests, generate(runner, [0, 1, -1])) == (["2", "2"], [second, second, base])


def test_graphs_with_adapters_are_captured_beside_those_without(tiny, monkeypatch):
    history, limits = stand_in_for_graphs(monkeypatch), {"lora": LORA, "max_num_seqs": 4, "max_num_batched_tokens": 16}
    eager, runner = joined(tiny, **limits), joined(tiny, GraphSafeOps(torch.device("cpu"), torch.float32), **limits)
    while runner.launch(pb.StepRequest(captures_graph=True)).wait().lacks_graphs:
        pass
    assert history.count("begin") == 2 * len(runner.graph_sizes)
    history.clear()
    for each in (eager, runner):
        fill(each, 1, 1)
    for slots in [1, -1, 1], [-1, -1, -1], [-1, 1, -1]:
        found, expected = (torch.tensor(generate(each, slots)) for each in (runner, eager))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert history == ["replay"] * 12


def test_a_step_may_use_only_a_slot_that_is_whole(tiny):
    runner = joined(tiny, lora=LORA)
    first, last = parts_of(runner, 1, 1)
    for slots, parts in ([0], []), ([2], []), ([-2], []), ([1], [first]):
        with pytest.raises(ValueError, match="no whole adapter"):
            runner.launch(greedy_step([PROMPT], [5], [[0]], adapter_slots=packed(*slots), adapter_parts=parts))
    step = greedy_step([PROMPT], [5], [[0]], adapter_slots=packed(1), adapter_parts=[last])
    assert runner.launch(step).wait().logprobs[0].logprob == generate(runner, [1])[0][0][1]
    with pytest.raises(ValueError, match="out of range"):
        runner.launch(greedy_step([PROMPT], [5], [[0]], adapter_slots=packed(1, 1)))


def test_the_canary_runs_the_kernels_of_adapters_whatever_the_slots_hold(tiny):
    runner = joined(tiny, lora=LORA)
    digest = runner.launch(CANARY).wait().canary_digest
    fill(runner, 0, 1)
    assert runner.launch(CANARY).wait().canary_digest == digest != joined(tiny).launch(CANARY).wait().canary_digest
