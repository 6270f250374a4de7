"""Guesses change no bit of any output, on the real engine, kernels and sampler."""

import random

import pytest
import torch

from phalanx.kernels.cpu import _native
from phalanx.kernels.cpu.ops import CpuOps
from tests.models import save_tiny_llama
from tests.shard.models.cases import CASES, ORIGINAL, save_case
from tests.shard.models.expected import prompt_of
from tests.shard.models.ranks import VOCAB_SIZE, Ranks
from tests.simulation.model import Oracle


def random_settings(rng):
    choices = {
        "temperature": (0, 0.3, 1.5),
        "top_k": (3, 50),
        "top_p": (0.5, 0.95),
        "min_p": (0.1,),
        "seed": (1, 2**40),
        "logprobs": (None, 0),
        "prompt_logprobs": (2,),
        "repetition_penalty": (0.5, 1.7),
        "presence_penalty": (-2, 1.5),
        "frequency_penalty": (-0.3, 2),
        "logit_bias": ({5: 4.0, 9: -100.0},),
        "min_tokens": (1, 6, 13),
        "stop_token_ids": ((5,), tuple(range(0, VOCAB_SIZE, 9))),
    }
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.4}


def check(ranks, rng, prompts, max_tokens, **settings):
    def run(**options):
        found = ranks.generate(prompts, max_tokens, **options, **settings)
        return [(sequence.output, sequence.scores, logprobs) for sequence, logprobs in found]

    speculator = ranks.engine.speculator
    speculator.spare_tokens = 0
    expected = run()
    outputs = {tuple(prompt): output for prompt, (output, _, _) in zip(prompts, expected, strict=True)}
    speculator.spare_tokens = rng.choice((6, 16, 64))
    speculator.new_guesser = lambda each, _: Oracle(rng, outputs[tuple(each.request.prompt)], each, VOCAB_SIZE)
    assert run(fail_at=rng.sample(range(1, 12), rng.randrange(3))) == expected, settings


def assert_guessed_right_and_wrong(ranks, least):
    acceptance = ranks.engine.speculator.acceptance
    assert least < sum(acceptance.accepted) < acceptance.guessed - least


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
@pytest.mark.parametrize(("size", "quantization"), [(1, ""), (2, "int8")])
def test_any_guesses_and_settings(tmp_path, instruction_set, size, quantization):
    save_tiny_llama(tmp_path)
    rng = random.Random(f"{instruction_set}{size}")

    def new_ops():
        return CpuOps(torch.bfloat16, 1, instruction_set=instruction_set)

    with Ranks(tmp_path, size, num_blocks=9, new_ops=new_ops, quantization=quantization) as ranks:
        for _ in range(20):
            prompts = [rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 40)) for _ in range(rng.randint(1, 3))]
            check(ranks, rng, prompts, rng.randint(13, 40), **random_settings(rng))
        assert_guessed_right_and_wrong(ranks, 50)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_each_family_across_its_windows_and_its_change_of_rope(tmp_path, case):
    save_case(tmp_path, case)[1](tmp_path)
    with Ranks(tmp_path, 1) as ranks:
        for seed in range(3):
            check(ranks, random.Random(seed), [prompt_of(ORIGINAL - 6), prompt_of(5)], 20)
        assert_guessed_right_and_wrong(ranks, 3)
