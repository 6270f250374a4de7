import gc
import random
from itertools import accumulate
from unittest import mock

import pytest
import torch

from phalanx.protos import shard_pb2 as pb
from phalanx.shard.cache.spec import CachePlan
from phalanx.shard.collectives.group import Group, GroupAbortedError
from phalanx.shard.device.staging import Staging
from phalanx.shard.runner.graph_sizes import Size, commonest_first, graph_sizes, smallest_fit
from phalanx.shard.runner.inputs import InputBuffer
from phalanx.shard.runner.warmup import trial_step
from tests.shard.models.cases import save_case
from tests.shard.stand_ins import GraphSafeOps, greedy_step, new_runner, packed, stand_in_for_graphs

CAPTURE = pb.StepRequest(captures_graph=True)


@pytest.fixture
def history(monkeypatch):
    return stand_in_for_graphs(monkeypatch)


def joined(tiny, group=None, findings=None, **limits):
    runner = new_runner(tiny, GraphSafeOps(torch.device("cpu"), torch.float32), **limits)
    runner.join(group or Group(), 24 * runner.decoder.cache_plan.groups, findings=findings, num_states=6)
    return runner


def generate(runner, between_steps=lambda: None):
    draw, lengths, results = random.Random(0), [0] * 6, []
    for _ in range(40):
        batch = draw.sample(range(6), draw.randint(1, 6))
        token_ids = [[draw.randrange(257) for _ in range(draw.choice([1] * 9 + [5]))] for _ in batch]
        for s, tokens in zip(batch, token_ids, strict=True):
            lengths[s] += len(tokens)
        tables = [range(4 * s, 4 * s + 4) for s in batch]
        sampled = [index for index in range(len(batch)) if draw.random() < 0.8]
        step = greedy_step(token_ids, [lengths[s] for s in batch], tables, sampled, runner.cache.plan.groups)
        # Each sequence stores over its own source. A model with no recurrent layers ignores these.
        ends = accumulate(map(len, token_ids))
        step.state_stores = b"".join(packed(end - 1, s) for end, s in zip(ends, batch, strict=True))
        step.state_sources = packed(*(s if lengths[s] > len(t) else -1 for s, t in zip(batch, token_ids, strict=True)))
        response = runner.launch(step).wait()
        results += zip(response.token_ids, [entry.logprob for entry in response.logprobs], strict=True)
        between_steps()
    return torch.tensor(results)


def test_padded_replays_give_the_tokens_of_eager_steps(tiny, history):
    eager = generate(joined(tiny, enforce_eager=True))
    assert not history
    torch.testing.assert_close(generate(joined(tiny, findings=(findings := mock.Mock()))), eager, atol=1e-4, rtol=0)
    proven = sorted(size for (size,), _ in findings.proven.call_args_list)
    assert proven == ["decode:1:1", "decode:2:2", "decode:4:4", "decode:6:6", "prefill:16:6", "prefill:8:6"]
    assert history.count("begin") == len(proven)
    assert history.count("replay") > 33


def test_after_idle_captures_every_short_step_is_a_replay(tiny, history):
    eager, runner = generate(joined(tiny, enforce_eager=True)), joined(tiny)
    assert [runner.launch(CAPTURE).wait().lacks_graphs for _ in runner.graph_sizes] == [True] * 6 + [False]
    history.clear()
    torch.testing.assert_close(generate(runner), eager, atol=1e-4, rtol=0)
    assert history == ["replay"] * 40


def test_graphs_of_several_cache_groups_pass_their_checks_and_give_the_tokens_of_one_group(tmp_path, history):
    kinds = ["sliding_attention"] * 3 + ["full_attention"] * 2
    save_case(tmp_path, "gemma3", num_hidden_layers=5, layer_types=kinds, sliding_window=7)
    whole, runner = new_runner(tmp_path, GraphSafeOps(torch.device("cpu"), torch.float32)), joined(tmp_path)
    specs = dict.fromkeys(range(5), runner.cache.plan.shapes[0].layers[0])
    whole.decoder.cache_plan, whole.graph_sizes = CachePlan.of(specs, 64), []
    whole.join(Group(), 24)
    assert runner.cache.plan.groups > 2
    while runner.launch(CAPTURE).wait().lacks_graphs:
        pass
    history.clear()
    torch.testing.assert_close(generate(runner), generate(whole), atol=1e-4, rtol=0)
    assert history == ["replay"] * 40


@pytest.mark.parametrize("is_idle_at_times", [False, True])
def test_no_check_of_a_graph_idle_capture_or_trial_changes_a_state(tmp_path, history, is_idle_at_times):
    save_case(tmp_path, "qwen3_5")
    eager = generate(joined(tmp_path, enforce_eager=True))
    runner = joined(tmp_path, findings=(findings := mock.Mock()))

    def idle():
        if is_idle_at_times and runner.lacks_graphs:
            runner.launch(CAPTURE).wait()
            runner.run_trial(trial_step([2], [5], block=25))

    torch.testing.assert_close(generate(runner, idle), eager, atol=1e-4, rtol=0)
    assert (findings.failed.call_count, findings.proven.call_count) == (0, 6 + is_idle_at_times)
    assert history.count("replay") > 33


def test_an_idle_capture_disturbs_no_block_table_or_sample(tiny, history):
    eager, runner = generate(joined(tiny, enforce_eager=True)), joined(tiny)
    torch.testing.assert_close(generate(runner, lambda: runner.launch(CAPTURE).wait()), eager, atol=1e-4, rtol=0)

    def follow(*between):
        runner, first = joined(tiny), greedy_step([range(5)], [5], [[3]])
        second = greedy_step([[-1]], [6], [[]], kept_tables=packed(0))
        return [runner.launch(step).wait() for step in (first, *between, second)][-1].token_ids

    assert follow(CAPTURE) == follow()


@pytest.mark.parametrize("fault", ["writes nothing", "spoils the cache", "cannot be captured"])
def test_a_bad_graph_changes_no_token_and_costs_only_its_kind(tiny, history, monkeypatch, fault):
    eager, runner = generate(joined(tiny, enforce_eager=True)), joined(tiny, findings=(findings := mock.Mock()))
    hidden = runner._hidden

    def wrong(inputs, *rows):
        if history[-1:] == ["begin"] and inputs.layouts[0].max_query_len > 1:
            monkeypatch.setattr(
                runner._replays._graphs[next(reversed(runner._replays._graphs))], "replay", spoil(inputs)
            )
            if fault == "cannot be captured":
                raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        return hidden(inputs, *rows)

    def spoil(inputs):
        def replay():
            for cache in runner.cache.rows[0].runs[0].caches if fault == "spoils the cache" else []:
                cache.values[inputs.layouts[0].slots // 16, :, inputs.layouts[0].slots % 16] = torch.nan

        return replay

    monkeypatch.setattr(runner._replays, "_forward", wrong)
    torch.testing.assert_close(generate(runner), eager, atol=1e-4, rtol=0)
    assert [call.args[0] for call in findings.failed.call_args_list] == ["graphs:prefill"]
    assert findings.proven.call_count == history.count("begin") - 1
    assert len({call.args for call in findings.proven.call_args_list}) == len(runner._replays._graphs) == 4
    # torch frees the cuBLAS workspace of all graphs with any one, so none from before may be left.
    assert history.count("reset") == history[: history.index("reset")].count("begin") > 1


def test_the_other_kind_is_captured_after_the_only_graph_has_failed_its_check(tiny, history, monkeypatch):
    runner = joined(tiny, findings=(findings := mock.Mock()))
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
        runner.launch(CAPTURE).wait()
    while runner.launch(CAPTURE).wait().lacks_graphs:
        pass
    assert [call.args[0] for call in findings.failed.call_args_list] == ["graphs:prefill"]
    assert findings.proven.call_count == 4


def test_a_graph_is_not_blamed_for_an_earlier_step_that_hangs(tiny, history, monkeypatch):
    runner = joined(tiny, group := Group(), findings := mock.Mock())
    monkeypatch.setattr(Staging, "is_done", lambda staging: group.abort())
    with pytest.raises(GroupAbortedError):
        runner.launch(greedy_step([[1]], [1], [[0]]))
    assert (findings.mock_calls, history) == ([], [])


@pytest.mark.parametrize("size", [Size("decode", 40, 40), Size("prefill", 64, 8)], ids=str)
def test_one_row_writes_each_slot_that_a_made_up_step_reads(size):
    limits, cpu = (
        pb.Slice(max_model_len=64, max_num_batched_tokens=64, max_num_seqs=40, vocab_size=9),
        torch.device("cpu"),
    )
    slots = InputBuffer(limits, 3, cpu).made_up(size, 1, torch.zeros(0), Staging(cpu)).layouts[0].slots
    assert slots.tolist() == [*range(64, 80), *[48] * (size.tokens - 16)]


def test_a_later_epoch_repeats_no_check_and_no_failure(tiny, history):
    runner, findings = joined(tiny), mock.Mock()
    runner.leave()
    proven = [str(size) for size in runner.graph_sizes]
    runner.join(Group(), 24, pb.GraphChecks(avoided=["graphs:prefill"], proven=proven), findings)
    while runner.launch(CAPTURE).wait().lacks_graphs:
        pass
    assert (history.count("begin"), findings.mock_calls) == (4, [])


def test_a_graph_that_was_proven_with_other_collectives_is_checked_again(tiny, history):
    runner, proven, checks = joined(tiny), [], []
    for variant in ":a", ":b", ":a":
        runner.leave()
        group, findings = Group(), mock.Mock(proven=proven.append)
        group.variant = variant
        runner.join(group, 24, pb.GraphChecks(proven=proven), findings)
        runner.launch(CAPTURE).wait()
        checks.append(findings.checking.called)
    assert checks == [True, True, False]


def test_readiness_waits_for_no_capture_and_no_graph_outlives_its_epoch(tiny, history):
    runner, step = joined(tiny), greedy_step([[1]], [1], [[0]])
    for _ in range(2):
        assert not history
        runner.launch(step).wait()
        runner.launch(step).wait()
        runner.leave()
        assert history == ["begin", "end", "replay", "replay", "reset"]
        history.clear()
        runner.join(Group(), 24)


def test_an_abort_ends_a_capture_and_its_graph_is_destroyed(tiny, history):
    runner = joined(tiny, group := Group(), mock.Mock(checking=lambda path: group.abort()))
    with pytest.raises(GroupAbortedError):
        runner.launch(greedy_step([[1]], [1], [[0]]))
    runner.leave()
    assert history == ["begin", "end", "reset"]
    assert gc.isenabled()


@pytest.mark.parametrize(("seqs", "tokens"), [(1, 1), (1, 9), (256, 20), (100, 4096), (4000, 4096)])
def test_every_short_step_has_a_size_that_is_within_the_limits_and_not_much_larger(seqs, tokens):
    sizes = graph_sizes(pb.Slice(max_num_seqs=seqs, max_num_batched_tokens=tokens), prefill=True)
    assert all(size.tokens <= tokens and size.sequences <= seqs for size in sizes)
    for count in range(1, min(tokens, 1024) + 1):
        for sequences in {1, min(count // 2 + 1, seqs, 512), min(count, seqs, 512)}:
            size = smallest_fit(sizes, count, sequences)
            assert count <= size.tokens <= max(8, 2 * count if count < 256 else 1.25 * count)
            assert (size.sequences >= sequences, size.kind == "decode") == (True, count == sequences)
    assert smallest_fit(sizes, 1025, 1) is None


def test_the_sizes_of_a_first_request_are_captured_first():
    sizes = graph_sizes(pb.Slice(max_num_seqs=512, max_num_batched_tokens=8192), prefill=True)
    assert {smallest_fit(sizes, tokens, 1) for tokens in range(1, 129)} <= set(commonest_first(sizes)[:10])


def test_a_step_with_guesses_is_a_replay_that_samples_each_as_its_own_step_would(tiny, history):
    texts, eager, runner = [[3, 1, 4, 1, 5], [9, 2, 6]], joined(tiny, enforce_eager=True), joined(tiny)
    steps = [greedy_step([text[:length]], [length], [[0]]) for text in texts for length in range(2, len(text) + 1)]
    expected = [eager.launch(step).wait().token_ids[0] for step in steps]
    while runner.launch(CAPTURE).wait().lacks_graphs:
        pass
    runner.launch(greedy_step([text[:1] for text in texts], [1, 1], [[1], [2]])).wait()
    history.clear()
    guessing = greedy_step([text[1:] for text in texts], [5, 3], [[1], [2]], sampled=[0, 0, 0, 0, 1, 1])
    assert (runner.launch(guessing).wait().token_ids, history) == (expected, ["replay"])
