"""DeepSeek, Kimi, GLM and MiniMax, against transformers and against themselves. Prompts pass the indexer's top-k."""

import functools
import json
import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from phalanx.errors import ConfigError
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import shard_pb2 as pb
from tests.models import randomise_recurrent
from tests.shard.models import test_speculation
from tests.shard.models.cases import DEEPSEEK, LATENT, SIGMOID_ROUTED, rope, save_case
from tests.shard.models.checkpoints import edit_config, edit_tensors
from tests.shard.models.expected import prompt_logprobs, prompt_of
from tests.shard.models.hybrids.test_hybrids import load
from tests.shard.models.ranks import Ranks
from tests.shard.models.test_logits import check
from tests.shard.models.test_shard_counts import results
from tests.shard.stand_ins import self_check

FAMILIES = LATENT | SIGMOID_ROUTED
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def cpu_ops(fp8_cache):
    return functools.partial(CpuOps, torch.bfloat16, 1, fp8_cache=fp8_cache)


@pytest.mark.parametrize("case", FAMILIES)
def test_a_published_checkpoint_matches_transformers_with_even_and_uneven_heads(tmp_path, case):
    model, publish = save_case(tmp_path, case)
    publish(tmp_path)
    load(tmp_path)
    check(model, tmp_path, (1, 4))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["deepseek_v32", "glm4_moe", "minimax_m2"])
def test_tensors_as_transformers_5_holds_them_with_more_shards_than_heads(tmp_path, case):
    model, _ = save_case(tmp_path, case)
    model.save_pretrained(tmp_path, save_original_format=False)
    load(tmp_path)
    check(model, tmp_path, (7,))


@pytest.mark.slow
@pytest.mark.parametrize("original_format", [False, True])
def test_the_text_of_a_kimi_that_transformers_saved_with_its_tower(tmp_path, original_format):
    text = {"vocab_size": 400, "hidden_size": 96, "intermediate_size": 200, "initializer_range": 0.15}
    text |= {"num_attention_heads": 6, "num_hidden_layers": 2} | json.loads(json.dumps(DEEPSEEK))
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    settings = {"projection_hidden_size": 16, "tie_word_embeddings": False}
    torch.manual_seed(0)
    config = AutoConfig.for_model("kimi_k25", text_config=text, vision_config=vision, **settings)
    model = AutoModelForImageTextToText.from_config(config, experts_implementation="eager").eval()
    randomise_recurrent(model)
    model.save_pretrained(tmp_path, save_original_format=original_format)
    load(tmp_path)
    check(model, tmp_path, (2,))


@pytest.mark.slow
def test_the_reference_ops(tmp_path):
    new_ops = functools.partial(ReferenceOps, torch.device("cpu"), torch.float32)
    check(save_case(tmp_path, "glm_moe_dsa")[0], tmp_path, (2,), new_ops=new_ops, transport=pb.TRANSPORT_GLOO)


@pytest.mark.slow
def test_rope_that_depends_on_length_moves_no_selection(tmp_path):
    """A long sequence's positions are then rows of RoPE's table, and no longer its places in the context."""
    model, _ = save_case(tmp_path, "deepseek_v32", **rope("dynamic", 32, factor=3.0))
    check(model, tmp_path, (1,))


def test_mimo_is_a_qwen2_with_a_head_that_is_passed_over(tmp_path):
    save_case(tmp_path, "qwen2-later-windows")
    expected = results(tmp_path, 1)
    edit_config(tmp_path, model_type="mimo", architectures=["MiMoForCausalLM"], num_nextn_predict_layers=1)
    edit_tensors(tmp_path, lambda tensors: tensors | {"model.mtp_layers.0.input_proj.weight": torch.ones(2, 2)})
    load(tmp_path)
    assert results(tmp_path, 1) == expected


def test_the_latent_norms_keep_their_own_epsilon(tmp_path):
    model, _ = save_case(tmp_path, "glm_moe_dsa", num_hidden_layers=1, indexer_types=["full"], attention_bias=False)
    assert model.config.rms_norm_eps == 1e-5
    for name, values in model.state_dict().items():
        if "_a_proj" in name:
            values.mul_(1e-3)
    model.save_pretrained(tmp_path)
    check(model, tmp_path, (1,))


def test_the_indexer_drops_nothing_up_to_its_top_k_and_something_after(tmp_path):
    def scores(top_k):
        edit_config(tmp_path, index_topk=top_k)
        return results(tmp_path, 1)[0][1]

    save_case(tmp_path, "deepseek_v32")
    sparse, dense = scores(12), scores(2048)
    assert sparse[:12] == dense[:12]
    assert all(ours != theirs for ours, theirs in zip(sparse[12:], dense[12:], strict=True))


def test_the_indexers_of_layers_that_share_a_selection_are_passed_over(tmp_path):
    model, _ = save_case(tmp_path, "glm_moe_dsa", indexer_types=["full"] * 4)
    edit_config(tmp_path, "indexer_types", index_topk_pattern="FSSF")
    load(tmp_path)
    for layer in (1, 2):
        model.model.layers[layer].self_attn.indexer = None
    check(model, tmp_path, (1,))


@pytest.mark.parametrize(
    ("case", "fp8_cache"),
    [
        ("deepseek_v3", False),
        ("glm_moe_dsa", True),
        *(slow(case, False) for case in FAMILIES if case != "deepseek_v3"),
        *(slow(case, True) for case in ("deepseek_v3", "deepseek_v32", *SIGMOID_ROUTED)),
    ],
)
def test_no_bit_depends_on_the_batch_the_chunks_the_shards_guesses_or_a_restore(tmp_path, case, fp8_cache):
    save_case(tmp_path, case)[1](tmp_path)
    scales = {f"model.layers.1.self_attn.{kind}_proj.{kind}_scale": torch.tensor(0.03) for kind in "kv"}
    edit_tensors(tmp_path, lambda tensors: tensors | scales)
    prompts, new_ops = [prompt_of(41), prompt_of(5, 3), prompt_of(18, 11)], cpu_ops(fp8_cache)

    def run(ranks, prompts, **options):
        return [(sequence.output, logprobs) for sequence, logprobs in ranks.generate(prompts, 12, **options)]

    with Ranks(tmp_path, 1, step_tokens=64, new_ops=new_ops) as ranks:
        alone = [run(ranks, [prompt])[0] for prompt in prompts]
    with Ranks(tmp_path, 1, step_tokens=7, new_ops=new_ops) as ranks:
        assert run(ranks, prompts) == alone
        for seed in range(2):
            test_speculation.check(ranks, random.Random(seed), prompts[1:], 16)
        test_speculation.assert_guessed_right_and_wrong(ranks, 1)
    with Ranks(tmp_path, 3, step_tokens=23, new_ops=new_ops) as ranks:
        assert run(ranks, prompts, fail_at=(2, 8)) == alone
        assert ranks.engine.kept_tokens, "the last recovery computed everything again"


def test_no_bit_changes_with_more_shards_than_heads(tmp_path):
    save_case(tmp_path, "deepseek_v32")
    assert results(tmp_path, 7) == results(tmp_path, 1)


@pytest.mark.parametrize("name", ["k_proj.k_scale", "k_scale", "attn.k_scale", "kv_scale"])
def test_an_fp8_cache_rounds_latents_by_the_checkpoints_scale(tmp_path, name):
    """The scale is so small that some latents saturate."""
    model, _ = save_case(tmp_path, "deepseek_v3", num_hidden_layers=1)
    attention, prompt, scale = model.model.layers[0].self_attn, prompt_of(40), 0.005
    plain, expand = results(tmp_path, 1), attention.expand_kv
    edit_tensors(tmp_path, lambda tensors: tensors | {f"model.layers.0.self_attn.{name}": torch.tensor(scale)})
    load(tmp_path)
    assert results(tmp_path, 1) == plain, "a cache that is not FP8 ignores the scale"
    with Ranks(tmp_path, 1, new_ops=functools.partial(CpuOps, torch.float32, 1, fp8_cache=True)) as ranks:
        ((sequence, _),) = ranks.generate([prompt], 1, prompt_logprobs=0)
    ours = torch.tensor([entry.logprob for entry in sequence.scores])

    def error(scale):
        def rounded(values):
            return (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

        attention.expand_kv = lambda *parts: expand(*map(rounded, parts))
        return (prompt_logprobs(model, prompt)[range(len(ours)), prompt[1:]] - ours).abs().mean()

    # A number that lies between two codes may round either way, so the errors are averaged.
    assert error(scale) < 1e-3 < 1e-2 < error(1)


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.inf, torch.nan])
def test_a_scale_that_is_not_finite_and_positive_is_named(tmp_path, scale):
    save_case(tmp_path, "deepseek_v3", num_hidden_layers=1)
    edit_tensors(tmp_path, lambda tensors: tensors | {"model.layers.0.self_attn.k_scale": torch.tensor([scale])})
    with pytest.raises(ConfigError, match=r"self_attn\.k_scale holds .* finite, positive"):
        Ranks(tmp_path, 1, new_ops=cpu_ops(True))


@pytest.mark.slow
def test_the_self_check_tries_each_shape_and_passes(tmp_path):
    save_case(tmp_path, "glm_moe_dsa")
    runner, failed = self_check(tmp_path, cpu_ops(False)(), size=4)
    assert not failed
    subject = runner.decoder.subject(None, 257)
    assert (subject.latents, subject.indexers) == ({(2, 48, 16, 32, 24, True, 48)}, {(16, 32, 16, 12)})
