"""Adapters give PEFT's log-probabilities, with bits that depend on neither the batch nor the number of shards."""

import functools
import re

import pytest
import torch

from phalanx.kernels.cpu.ops import CpuOps
from phalanx.protos import shard_pb2 as pb
from tests.models import save_tiny_llama
from tests.packing import save_packed
from tests.shard.models.adapters.written import read, save_adapter
from tests.shard.models.cases import CASES, HYBRIDS, LATENT, SIGMOID_ROUTED, save_case
from tests.shard.models.expected import assert_match, generated_logprobs, prompt_logprobs, prompt_of
from tests.shard.models.gemma4.variants import save_variant
from tests.shard.models.ranks import Ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*_pattern keys")]
large = pytest.mark.large
SLOTS = pb.LoraSlots(slots=2, max_rank=8)
PROMPTS = [prompt_of(29), prompt_of(5), prompt_of(9, 3)]
USUAL = ("gpt2", "phi3-partial-longrope", "deepseek_v32", "qwen3_5")
ALL = sorted((CASES | LATENT | SIGMOID_ROUTED | HYBRIDS).keys() - {"internlm2", "internlm2-biases"})
NOT_ADAPTABLE = re.compile(r"lm_head|kv_b_proj|router|\.gate$|\.experts\.|\.shared_expert(\.|_gate)")
REFUSED_BY_PEFT = ".mixer.out_proj"


def save_on_every_matrix(model, folder):
    """With ranks that are odd, and that differ between the parts of one weight."""
    kinds = ("Linear", "Conv1D")
    names = [n for n, each in model.named_modules() if type(each).__name__ in kinds and not NOT_ADAPTABLE.search(n)]
    names = [name for name in names if not name.endswith(REFUSED_BY_PEFT)]
    ranks = {"rank_pattern": {"k_proj": 3, "up_proj": 8}, "alpha_pattern": {"v_proj": 20}}
    return save_adapter(model, folder, target_modules=names, r=5, **ranks)


def generate(folder, size, prompts, adapters, lora=SLOTS, fail_at=(), **options):
    with Ranks(folder, size, lora=lora, **options) as ranks:
        assert all(each == ranks.adaptable[0] for each in ranks.adaptable)
        found = ranks.generate(prompts, 3, fail_at, adapters=adapters, prompt_logprobs=20)
    return [(sequence.output, sequence.scores, logprobs) for sequence, logprobs in found]


def assert_is_of(model, prompt, result):
    output, scores, logprobs = result
    assert_match(logprobs, output, generated_logprobs(model, prompt, list(output)))
    assert_match(scores, prompt[1:], prompt_logprobs(model, prompt))


def check(folder, model, sizes=(3,), **options):
    wrapped, adapter = save_on_every_matrix(model, folder / "a"), read(folder / "a")
    adapters = [adapter, None, adapter]
    expected = generate(folder, 1, PROMPTS, adapters, **options)
    for prompt, reference, result in zip(PROMPTS, (wrapped, model, wrapped), expected, strict=True):
        assert_is_of(reference, prompt, result)
    for size in sizes:
        assert generate(folder, size, PROMPTS, adapters, **options) == expected, size
    return wrapped, adapter


@pytest.mark.parametrize("case", [case if case in USUAL else pytest.param(case, marks=large) for case in ALL])
def test_each_family(tmp_path, case):
    model, publish = save_case(tmp_path, case)
    publish(tmp_path)
    check(tmp_path, model)


@large
@pytest.mark.parametrize("variant", ["experts", "small"])
def test_gemma4(tmp_path, variant):
    check(tmp_path, save_variant(tmp_path, variant))


@large
def test_a_model_that_runs_through_transformers(tmp_path):
    check(tmp_path, save_tiny_llama(tmp_path), model_impl="transformers")


def test_shards_that_add_their_terms_and_one_that_repeats_a_head(tmp_path):
    model = save_tiny_llama(tmp_path, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1)
    wrapped = save_on_every_matrix(model, tmp_path / "a")
    assert_is_of(wrapped, PROMPTS[0], generate(tmp_path, 3, PROMPTS[:1], [read(tmp_path / "a")], gathers=False)[0])


def test_a_quantised_base_whose_inputs_are_reordered(tmp_path):
    model = save_tiny_llama(tmp_path / "dense", num_hidden_layers=2, intermediate_size=192)
    model.load_state_dict(save_packed(tmp_path / "dense", tmp_path, "gptq", 32, shuffled=True))
    check(tmp_path, model)


def test_no_bit_depends_on_the_batch_the_slots_fusion_or_a_fault(tmp_path):
    model = save_tiny_llama(tmp_path, num_hidden_layers=2, intermediate_size=192)
    save_on_every_matrix(model, tmp_path / "a")
    save_adapter(model, tmp_path / "b", 1, use_rslora=True, layers_to_transform=[1])
    save_adapter(model, tmp_path / "c", 2, target_modules=r".*(gate|down)_proj")
    adapters, prompts = [*(read(tmp_path / name) for name in "abc"), None], [PROMPTS[0]] * 4
    fused, separate = (functools.partial(CpuOps, torch.bfloat16, 2, avoided=each) for each in ((), ["fusion"]))
    # With one slot, adapters take turns, and each finds what the one before has left there.
    in_turn = generate(tmp_path, 1, prompts, adapters, pb.LoraSlots(slots=1, max_rank=8), new_ops=separate)
    assert len({repr(result) for result in in_turn}) == 4
    roomy = pb.LoraSlots(slots=4, max_rank=33)
    assert generate(tmp_path, 2, prompts[::-1], adapters[::-1], roomy, (2, 6), new_ops=fused) == in_turn[::-1]
    assert generate(tmp_path, 1, prompts[:1], None, pb.LoraSlots(), new_ops=fused) == in_turn[-1:]
