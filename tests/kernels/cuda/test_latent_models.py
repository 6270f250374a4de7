"""A sparse latent model in NVFP4, and a Gemma 4, on CudaOps: their self-check, their tokens, and their bits."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from phalanx.kernels.reference import ReferenceOps
from phalanx.shard.collectives.group import Group
from tests.kernels.cuda.test_llama import MAX_MODEL_LEN, VOCABULARY, check_generation
from tests.kernels.cuda.test_self_check import plant_cuda, plant_triton
from tests.kernels.cuda.test_shard_counts import responses
from tests.shard.models.cases import save_case
from tests.shard.models.gemma4.variants import FULL, SLIDING, save_variant
from tests.shard.models.test_nvfp4 import quantise
from tests.shard.stand_ins import greedy_step, new_runner, packed, self_check

pytestmark = pytest.mark.gpu
_SHAPE = {"vocab_size": VOCABULARY, "eos_token_id": None, "hidden_size": 32, "intermediate_size": 32}


def save_sparse(folder, index_topk=12):
    """One layer, with experts. The matrices are in NVFP4 and FP8, and the cache has a scale."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 32, "qk_nope_head_dim": 16}
    experts = {"first_k_dense_replace": 0, "moe_intermediate_size": 16, "n_routed_experts": 4, "n_group": 2}
    indexer = {"index_n_heads": 4, "index_head_dim": 16, "index_topk": index_topk}
    save_case(folder, "deepseek_v32", num_hidden_layers=1, **_SHAPE, **heads, **experts, **indexer, v_head_dim=16)
    quantise(folder, {"quant_algo": "NVFP4"}, "mlp.*proj|o_proj", "q_[ab]_proj|kv_[ab]_proj")
    tensors = load_file(path := folder / "model.safetensors")
    save_file(tensors | {"model.layers.0.self_attn.k_scale": torch.tensor(0.03)}, path)


def save_gemma4(folder):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
    experts = {"num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 16}
    return save_variant(folder, "experts", layer_types=[SLIDING, FULL], **_SHAPE, **heads, **experts)


def reference_with_fp8_cache(folder):
    """Stands in for transformers, which has no such cache. It gives the 20 best log-probabilities of a last token."""
    limits = {"max_model_len": MAX_MODEL_LEN, "max_num_batched_tokens": MAX_MODEL_LEN, "enforce_eager": True}
    runner = new_runner(folder, ReferenceOps(torch.device("cpu"), torch.float32, True), vocab_size=VOCABULARY, **limits)
    runner.join(Group(), 3)

    def oracle(tokens):
        step = greedy_step(tokens.tolist(), [tokens.shape[1]], [[0, 1, 2]], logprobs=packed(20))
        (best,) = runner.launch(step).wait().logprobs
        logits = torch.full([VOCABULARY], -torch.inf)
        logits[list(best.top_token_ids)] = torch.tensor(best.top_logprobs)
        return SimpleNamespace(logits=_with_the_rest(logits)[None, None])

    return oracle


def _with_the_rest(logprobs):
    """Spreads what the known tokens leave evenly over the others."""
    others = logprobs.isinf()
    return logprobs.masked_fill(others, ((1 - logprobs.exp().sum()).clamp(min=0) / others.sum()).log())


def test_a_sparse_model_with_an_fp8_cache_matches_the_reference(make_ops, tmp_path, monkeypatch):
    save_sparse(tmp_path)
    ops = make_ops(torch.float32, fp8_cache=True)
    assert ops.graph_safe and ops.graph_safe_prefill
    check_generation(ops, tmp_path, reference_with_fp8_cache(tmp_path), monkeypatch, 2e-3)


def test_gemma4_matches_transformers(make_ops, tmp_path, monkeypatch):
    check_generation(make_ops(torch.float32), tmp_path, save_gemma4(tmp_path), monkeypatch, 2e-4)


def test_two_ranks_of_a_sparse_model_give_the_bits_of_one(make_ops, tmp_path):
    save_sparse(tmp_path, index_topk=3)
    one, two = (responses(tmp_path, lambda: make_ops(torch.float16, True, fp8_cache=True), size) for size in (1, 2))
    assert len({*one[1].logprobs[0].top_logprobs}) > 10
    assert two == one


def failures(folder, ops):
    return self_check(folder, ops, vocab_size=VOCABULARY)[1]


@pytest.mark.large
def test_sound_kernels_of_a_sparse_model_pass_the_self_check_and_wrong_ones_fail(make_ops, tmp_path, monkeypatch):
    save_sparse(tmp_path)
    assert failures(tmp_path, make_ops(torch.float16, fp8_cache=True)) == {}
    plant_cuda(monkeypatch, *(wrong := {"rotate", "store_vectors", "select_slots"}))
    for kernel in ("head_product", "sparse", "dense", "merge_parts"):
        plant_triton(monkeypatch, kernel, lambda out: out[0].fill_(9))
    assert failures(tmp_path, make_ops(torch.float16, fp8_cache=True)).keys() == {
        "head_linear",
        "latent_attention",
        *wrong,
    }


def test_gemma4_passes_the_self_check_with_an_fp8_cache(make_ops, tmp_path):
    save_gemma4(tmp_path)
    assert failures(tmp_path, make_ops(torch.float16, fp8_cache=True)) == {}
