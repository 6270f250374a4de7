"""A draft model's guesses are what that model alone would sample, on the real engine, kernels and collectives."""

import itertools
import math
import random

import pytest
import torch

from phalanx.errors import ConfigError
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group
from phalanx.shard.runner.drafting.lanes import HeadLane, TextLane
from tests.models import save_tiny_llama
from tests.shard.models.cases import save_case
from tests.shard.models.checkpoints import edit_config, edit_tensors
from tests.shard.models.expected import prompt_of
from tests.shard.models.ranks import MAX_LEN, VOCAB_SIZE, Ranks
from tests.shard.runner.drafting.rig import DraftingRanks, draft_model
from tests.shard.stand_ins import GraphSafeOps, greedy_step, new_runner, packed, stand_in_for_graphs
from tests.simulation.model import Oracle

PROMPTS = [prompt_of(30), prompt_of(5, 11)]
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9, "seed": 2**40},
    {"temperature": 1, "repetition_penalty": 1.7, "frequency_penalty": 1.5, "logit_bias": {5: 4.0, 9: -100.0}},
]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """It has fewer heads than three ranks."""
    folder = tmp_path_factory.mktemp("small")
    save_tiny_llama(folder, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1)
    return folder


def outputs(ranks, count=12, **options):
    return [(list(sequence.output), logprobs) for sequence, logprobs in ranks.generate(PROMPTS, count, **options)]


def check(folder, draft, size, settings, **options):
    """Steps have right and wrong guesses of their own, some leave a lane out, and one ends its epoch."""
    rng = random.Random(size)
    with DraftingRanks(folder, size, draft_model(draft), **options) as ranks, Ranks(draft, 1) as alone:
        speculator = ranks.engine.speculator
        for each in settings:
            speculator.spare_tokens, ranks.is_named = 0, lambda: False
            expected = outputs(ranks, **each)
            texts = {tuple(prompt): output for prompt, (output, _) in zip(PROMPTS, expected, strict=True)}
            speculator.spare_tokens, ranks.is_named = 8, lambda: rng.random() < 0.8
            speculator.new_guesser = lambda one, _, t=texts: Oracle(rng, t[tuple(one.request.prompt)], one, VOCAB_SIZE)
            assert outputs(ranks, fail_at=[5], **each) == expected
            assert len(ranks.guessed) > 4
            for prompt, output, run in ranks.guessed:
                ((sequence, _),) = alone.generate([prompt], len(output) + 4, resumed=output, **each)
                assert run.token_ids == list(sequence.output)[-4:]
            ranks.guessed.clear()
        assert sum(speculator.acceptance.accepted)


@pytest.mark.parametrize("size", [1, 3])
def test_guesses_are_the_draft_models_own_samples(tiny, small, size):
    check(tiny, small, size, SETTINGS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "size"),
    [
        ("qwen3_5", 3),
        ("gemma3", 1),
        ("deepseek_v3", 1),
        *(
            pytest.param(case, 2, marks=pytest.mark.large)
            for case in ("nemotron_h", "lfm2", "gpt2", "gpt_oss", "deepseek_v32", "llama-dynamic-biases", "olmo2")
        ),
    ],
)
def test_other_families_draft(tiny, tmp_path, case, size):
    save_case(tmp_path, case)[1](tmp_path)
    check(tiny, tmp_path, size, SETTINGS[1:2])


@pytest.mark.large
def test_a_quantised_hybrid_is_drafted_for_over_gloo(small, tmp_path):
    save_case(tmp_path, "qwen3_5")
    check(tmp_path, small, 2, SETTINGS[1:2], quantization="int8", transport=pb.TRANSPORT_GLOO)


def test_a_model_that_drafts_for_itself_is_always_right_and_stops_when_it_is_unsure(tiny):
    with DraftingRanks(tiny, 2, draft_model(tiny)) as ranks:
        ranks.least_confidence = 0.05
        texts = {tuple(p): text for p, (text, _) in zip(PROMPTS, outputs(ranks, 20, temperature=0.7), strict=True)}
    for prompt, output, run in ranks.guessed:
        rest = texts[tuple(prompt)][len(output) :]
        assert run.token_ids[: len(rest)] == rest[: len(run.token_ids)]
        assert math.prod(run.confidences[:-1]) >= 0.05
        assert len(run.token_ids) == 4 or math.prod(run.confidences) < 0.05
    assert len({len(each.run.token_ids) for each in ranks.guessed}) > 1


def test_a_lane_catches_up_only_as_fast_as_it_is_allowed(tiny, small):
    with DraftingRanks(tiny, 1, draft_model(small)) as ranks:
        ranks.catch_up_tokens = 20
        ranks.generate([prompt_of(60)], 6)
    found = [(each.caught_up_tokens, each.runs[0].behind, len(each.runs[0].token_ids)) for each in ranks.drafts[2:]]
    assert found[:5] == [(20, 41, 0), (20, 22, 0), (20, 3, 0), (4, 0, 4), (0, 0, 4)]
    assert [each.passes for each in ranks.drafts[:3]] == [0, 0, 1]


def test_a_full_lane_goes_on_with_the_end_of_its_text(tiny, small):
    edit_config(small, bos_token_id=None)
    with DraftingRanks(tiny, 1, draft_model(small, lane_tokens=24)) as ranks, Ranks(small, 1) as alone:
        ranks.generate([prompt_of(40)], 25, temperature=0)
        # It starts with 12 tokens, and is cut back to 12 when 3 guesses no longer fit.
        for (prompt, output, run), kept in zip(ranks.guessed, itertools.cycle(range(12, 22))):
            ((sequence, _),) = alone.generate([(prompt + output)[-kept:]], 4, temperature=0)
            assert run.token_ids == list(sequence.output)
    assert len(ranks.guessed) == 24


def test_a_draft_model_with_fewer_tokens_or_with_nan_changes_no_token(tiny, tmp_path):
    save_tiny_llama(tmp_path, vocab_size=100, num_hidden_layers=1, eos_token_id=None)
    with Ranks(tiny, 1) as plain:
        expected = outputs(plain, **SETTINGS[2])
    for is_nan in (False, True):
        with DraftingRanks(tiny, 1, draft_model(tmp_path)) as ranks:
            assert outputs(ranks, **SETTINGS[2]) == expected
        assert max(token for each in ranks.guessed for token in each.run.token_ids) < (VOCAB_SIZE if is_nan else 100)
        assert {value > 0 for each in ranks.guessed for value in each.run.confidences} == {not is_nan}
        edit_tensors(tmp_path, lambda tensors: {name: part * torch.nan for name, part in tensors.items()})


def asking(token_ids, length, **entry):
    step = greedy_step([token_ids], [length], [range(4)])
    step.drafting.catch_up_tokens = 64
    step.drafting.entries.add(**{"most_guesses": 3} | entry)
    return step


def joined(tiny, small, **limits):
    runner = new_runner(tiny, GraphSafeOps(torch.device("cpu"), torch.float32), drafter=draft_model(small), **limits)
    runner.join(Group(), 4)
    return runner


def decode(runner):
    responses = [runner.launch(asking(range(9), 9)).wait()]
    responses += [runner.launch(asking([-1], length)).wait() for length in range(10, 20)]
    return [(list(each.token_ids), list(each.drafts.runs[0].token_ids)) for each in responses]


def test_a_drafters_graphs_are_captured_when_idle_and_give_its_eager_guesses(tiny, small, monkeypatch):
    history, capture = stand_in_for_graphs(monkeypatch), pb.StepRequest(captures_graph=True)
    eager, runner = decode(joined(tiny, small, enforce_eager=True)), joined(tiny, small)
    while runner.launch(capture).wait().lacks_graphs:
        pass
    assert history.count("begin") == len(runner.graph_sizes) + len(runner.draft_sizes)
    history.clear()
    assert decode(runner) == eager
    assert history == ["replay"] * 11 * 4
    # Resetting any graph frees memory that all others use.
    runner._replays.destroy("graphs:prefill")
    assert history.count("reset") == len(runner.graph_sizes) + len(runner.draft_sizes)
    assert decode(runner) == eager


def test_a_lane_keeps_nothing_of_an_earlier_epoch(tiny, small):
    expected = decode(runner := joined(tiny, small, enforce_eager=True))
    runner.leave()
    for tensor in runner.proposer.passes.cache.tensors:
        tensor.fill_(torch.nan)
    runner.join(Group(), 4)
    assert decode(runner) == expected


@pytest.mark.parametrize(
    "wrong", [{"lane": 6}, {"sequence": 1}, {"most_guesses": 64}, {"earlier_token_ids": packed(1, 2, 3)}]
)
def test_a_bad_entry_is_refused(tiny, small, wrong):
    with pytest.raises(ValueError, match="Step 0"):
        joined(tiny, small, enforce_eager=True).launch(asking([1], 3, **wrong))


def test_a_draft_model_of_no_native_family_is_refused_by_name(tiny, small):
    drafter = draft_model(small)
    drafter.config_json = drafter.config_json.replace('"llama"', '"falcon"')
    with pytest.raises(ConfigError, match=f"The draft model '{small}' cannot be used. The model type 'falcon'"):
        new_runner(tiny, GraphSafeOps(torch.device("cpu"), torch.float32), drafter=drafter)


@pytest.mark.parametrize(("rewinds", "after_guesses", "after_change"), [(True, 6, 2), (False, 4, 0)])
def test_a_lane_keeps_what_its_new_text_agrees_with(rewinds, after_guesses, after_change):
    lane = TextLane(MAX_LEN, rewinds)
    lane.write(10, [1, 2, 3, 4], 4)
    lane.computed = 4
    for guess in (5, 6, 7):
        lane.add_guess(guess)
    lane.write(13, [4, 5, 6, 9], 4)
    assert (lane.start, lane.text, lane.computed) == (10, [1, 2, 3, 4, 5, 6, 9], after_guesses)
    lane.write(8, [0, 0, 1, 2, 8, 8], 4)
    assert (lane.start, lane.text, lane.computed) == (10, [1, 2, 8, 8], after_change)
    lane.write(15, [7, 7], 4)
    assert (lane.start, lane.text, lane.computed) == (15, [7, 7], 0)


def test_a_heads_lane_closes_gaps_goes_back_and_keeps_its_start_when_full():
    lane = HeadLane(64)
    places = [lane.place(first, rows, 4) for first, rows in ((0, 20), (100, 3), (102, 2), (104, 40), (0, 5))]
    assert places == [range(20), range(20, 23), range(22, 24), range(16, 48), range(5)]
    lane.cut(3)
    assert lane.place(16, 2, 4) == range(3, 5)
