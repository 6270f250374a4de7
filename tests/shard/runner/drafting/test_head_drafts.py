"""A prediction head's guesses through a runner are those of its reference, fed with the model's own states."""

import random

import pytest
import torch

from phalanx.errors import ConfigError
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group
from phalanx.shard.runner.warmup import StandInGroup
from phalanx.shard.sizing.counting import held_bytes
from phalanx.shard.sizing.footprint import Sizer
from tests.shard.models.expected import prompt_of
from tests.shard.models.heads.reference import save_with_head
from tests.shard.models.ranks import MAX_LEN, VOCAB_SIZE
from tests.shard.runner.drafting.rig import DraftingRanks
from tests.shard.stand_ins import GraphSafeOps, greedy_step, new_runner
from tests.simulation.model import Oracle

HEAD = pb.Drafter(is_head=True, lanes=6, lane_tokens=MAX_LEN)
OPTIONAL_HEAD = pb.Drafter(is_head=True, is_optional=True, lanes=1, lane_tokens=16)


@torch.no_grad()
def reference_guesses(head, text, first=0):
    """The head sees the model's states from position `first` on."""
    hidden = head.model.get_decoder()(torch.tensor([text[:-1]])).last_hidden_state[:, first:]
    tokens = text[first + 1 :]
    for _ in range(4):
        state = head.states(torch.tensor([tokens]), hidden)[:, -1:]
        tokens.append(int(head.model.lm_head(state)[0, 0, :VOCAB_SIZE].argmax()))
        hidden = torch.cat([hidden, state], 1)
    return tokens[-4:]


@pytest.mark.slow
@pytest.mark.parametrize(("case", "size"), [("qwen3_5", 3), ("deepseek_v3", 1)])
def test_a_head_follows_prefills_right_and_wrong_guesses_and_a_prefix_hit(tmp_path, case, size):
    head, rng, prompts = save_with_head(tmp_path, case), random.Random(0), [prompt_of(40), prompt_of(5, 11)]
    with DraftingRanks(tmp_path, size, HEAD) as ranks:
        speculator, ranks.is_named = ranks.engine.speculator, lambda: False
        expected = ranks.generate(prompts, 8, temperature=0, prompt_logprobs=1)
        texts = {tuple(prompt): sequence.output for prompt, (sequence, _) in zip(prompts, expected, strict=True)}
        speculator.spare_tokens, ranks.is_named = 8, lambda: True
        speculator.new_guesser = lambda one, _: Oracle(rng, texts[tuple(one.request.prompt)], one, VOCAB_SIZE)
        # Scoring a prompt skips the prefix cache.
        found = ranks.generate(prompts, 8, temperature=0, prompt_logprobs=1)
        assert [(each.scores, logprobs) for each, logprobs in found] == [(each.scores, of) for each, of in expected]
        assert len(ranks.guessed) > 3 and sum(speculator.acceptance.accepted)
        for prompt, output, run in ranks.guessed:
            assert run.token_ids == reference_guesses(head, prompt + output)

        ranks.guessed.clear()
        ((sequence, _),) = ranks.generate(prompts[:1], 2, temperature=0)
        prompt, output, run = ranks.guessed[0]
        assert sequence.cached_tokens or case == "qwen3_5"
        assert run.token_ids == reference_guesses(head, prompt + output, sequence.cached_tokens)


@pytest.mark.slow
def test_a_lane_that_keeps_a_shared_prefix_guesses_as_if_it_had_seen_the_whole_prompt(tmp_path):
    head, prompt = save_with_head(tmp_path, "deepseek_v3"), prompt_of(30)
    (runner := new_runner(tmp_path, CpuOps(torch.float32, 1), drafter=HEAD)).join(Group(), 4)

    def guesses(tokens, start, kept_until):
        step = greedy_step([tokens[start:]], [len(tokens)], [range(4)])
        step.drafting.entries.add(is_new=True, kept_until=kept_until, most_guesses=4)
        response = runner.launch(step).wait()
        return [*tokens, *response.token_ids], response.drafts.runs[0].token_ids

    guesses([*prompt[:17], *prompt_of(12, 5)], 0, 0)
    text, kept = guesses(prompt, 16, 16)
    assert kept == reference_guesses(head, text) != reference_guesses(head, text, 16) == guesses(prompt, 16, 0)[1]


def test_a_head_that_the_checkpoint_lacks_is_refused_unless_it_is_optional(tiny):
    with pytest.raises(ConfigError, match="no prediction head"):
        new_runner(tiny, CpuOps(torch.float32, 1), drafter=HEAD)
    assert new_runner(tiny, CpuOps(torch.float32, 1), drafter=OPTIONAL_HEAD).proposer is None


@pytest.mark.slow
@pytest.mark.parametrize("others_lacking", [0, 1])
def test_a_rank_with_graphs_drops_an_optional_head_that_another_rank_lacks(tmp_path, others_lacking):
    class Voting(StandInGroup):
        def all_reduce(self, x):
            return x + others_lacking * (x.shape == (1, 1))

    save_with_head(tmp_path, "qwen3_5")
    ops = GraphSafeOps(torch.device("cpu"), torch.float32)
    (runner := new_runner(tmp_path, ops, size=2, drafter=OPTIONAL_HEAD)).join(Voting(0, 2, False), 4)
    assert (runner.proposer is None) == others_lacking


@pytest.mark.slow
def test_a_plan_counts_a_head_and_its_lanes(tmp_path):
    save_with_head(tmp_path, "deepseek_v3")
    runner = new_runner(tmp_path, CpuOps(torch.float32, 1), dtype="float32", drafter=HEAD)
    planned = Sizer(runner.decoder.model, runner.slice).measure(0, 1)
    assert planned.loaded_bytes == pytest.approx(held_bytes(runner.decoder), rel=0.005)
    assert planned.lane_bytes == sum(tensor.nbytes for tensor in runner.proposer.passes.cache.tensors)
