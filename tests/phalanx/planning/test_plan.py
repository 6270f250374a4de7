"""`phalanx plan`, on configs that have the sizes of published models."""

import json
import os
import sys

import pytest

from phalanx import cli
from phalanx.planning.inputs import read_gpu_memory

GIB = 1 << 30
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
LLAMA_70B_PARAMETERS = 70_553_706_496
GPT_OSS_120B = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_local_experts": 128,
    "vocab_size": 201088,
    "max_position_embeddings": 131072,
    "quantization_config": {"quant_method": "mxfp4"},
}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Plans a folder that holds only this config. Returns the exit code, the output and the error."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("phalanx.host.logs.configure", lambda level: None)

    def run(config, line="", name="config.json", model=tmp_path):
        (tmp_path / name).write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        monkeypatch.setattr(sys, "argv", ["phalanx", "plan", str(model), *line.split()])
        code, (out, error) = cli._run("plan"), capsys.readouterr()
        return code, json.loads(out) if "--json" in line else out, error

    return run


def test_gpt_oss_120b_fits_one_card_with_its_whole_context(run):
    code, plan, _ = run(GPT_OSS_120B, "--gpu-memory 80G --json")
    assert (code, plan["native"], plan["fits"], plan["max_model_len"]) == (0, True, True, 131072)
    assert [round(rank["weight_bytes"] / GIB, 1) for rank in plan["ranks"]] == [60.8]


def test_it_chooses_the_fewest_cards_and_refuses_fewer(run):
    code, plan, _ = run(LLAMA_70B, "--gpu-memory 80G --json")
    assert (code, len(plan["ranks"]), plan["min_shards"], plan["min_shards_for_full_context"]) == (0, 2, 2, 3)
    assert sum(rank["weight_bytes"] for rank in plan["ranks"]) == pytest.approx(2 * LLAMA_70B_PARAMETERS, rel=1e-4)
    assert plan["ranks"][0]["cache_bytes_per_token"] == 80 * 4 * 128 * 2 * 2
    assert plan["max_model_len"] == plan["cache_tokens"] < 131072

    code, plan, error = run(LLAMA_70B, "--gpu-memory 80G -tp 1 --json")
    assert (code, plan["native"], plan["fits"], len(plan["ranks"])) == (1, True, False, 1)
    assert "weights take 131.5 GiB" in plan["reason"] and "--tensor-parallel-size 2" in error


def test_the_flags_of_serve_change_the_plan(run):
    def plan(flags=""):
        return run(LLAMA_70B, f"--gpu-memory 80G -tp 8 --json --port 9000 --enable-expert-parallel {flags}")[1]

    usual = plan()
    weights, tokens = usual["ranks"][0]["weight_bytes"], usual["cache_tokens"]
    assert plan("--kv-cache-dtype fp8")["cache_tokens"] == pytest.approx(2 * tokens, rel=1e-3)
    assert plan("--dtype float32")["ranks"][0]["weight_bytes"] == 2 * weights
    assert 0.5 < plan("-q int8")["ranks"][0]["weight_bytes"] / weights < 0.54
    assert plan("--gpu-memory-utilization 0.5")["cache_tokens"] < tokens < plan("--enforce-eager")["cache_tokens"]
    assert plan("--kv-cache-memory-bytes 10G")["cache_tokens"] == 10 * GIB // (80 * 128 * 2 * 2)
    assert "the cache that was asked for 70.0" in plan("--kv-cache-memory-bytes 70G")["reason"]
    assert "lower --max-model-len" in plan("--kv-cache-memory-bytes 1G --max-model-len 100k")["reason"]
    assert "--min-shards is 1, and the model needs 2" in plan("--min-shards 1")["warnings"]


def test_with_no_gpu_memory_nothing_is_too_large(run, tmp_path):
    code, text, _ = run(LLAMA_70B, "--max-model-len 100k", name="70b.json", model=tmp_path / "70b.json")
    assert code == 0
    assert "131.4 GiB" in text and "No memory was checked" in text and "3 GPUs of 80G" in text


def test_modelopts_own_file_is_read_beside_a_config_with_a_bom(run, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    config = json.dumps(LLAMA_70B).encode("utf-8-sig")
    _, plan, _ = run(config, "--gpu-memory 80G -tp 1 --json", model=tmp_path / "config.json")
    embeddings = 2 * 128256 * 8192
    assert plan["ranks"][0]["weight_bytes"] == pytest.approx(LLAMA_70B_PARAMETERS + embeddings, rel=1e-3)


def test_states_share_the_memory_by_the_schedulers_rules(run):
    recurrent = {"mamba_num_heads": 256, "mamba_head_dim": 64, "ssm_state_size": 256}
    config = LLAMA_70B | recurrent | {"model_type": "nemotron_h", "hybrid_override_pattern": "M*-M"}
    _, plan, _ = run(config, "--device cuda --kv-cache-memory-bytes 2G --json")
    (rank,) = plan["ranks"]
    assert rank["state_bytes_per_sequence"] == 2 * 4 * (256 * 64 * 256 + 3 * (256 * 64 + 2 * 8 * 256))
    assert plan["max_num_seqs"] == GIB // rank["state_bytes_per_sequence"] // 2


@pytest.mark.slow
def test_a_model_that_runs_through_transformers_is_not_native(run, tiny):
    code, plan, _ = run((tiny / "config.json").read_bytes(), "--model-impl transformers --device cpu --json")
    assert (code, plan["supported"], plan["native"]) == (0, True, False)
    assert plan["ranks"][0]["weight_bytes"] > 0


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        (b'{"model_type": "llama",', "", "config.json: Expecting property name"),
        (b"[]", "", "does not hold a JSON object"),
        (LLAMA_70B | {"num_hidden_layers": 10**9}, "", "1,000,000,000 for num_hidden_layers"),
        (LLAMA_70B | {"hidden_size": "wide"}, "", "config.json"),
        (LLAMA_70B | {"attention_chunk_size": 8192}, "", "sets attention_chunk_size"),
        (LLAMA_70B | {"quantization_config": {"quant_method": "bitsandbytes"}}, "", "quantised with bitsandbytes"),
        (LLAMA_70B | {"quantization_config": {"quant_algo": "FP8", "ignore": ["re:("]}}, "", "quantization_config"),
        (LLAMA_70B | {"quantization_config": {"quant_method": "fp8", "weight_block_size": 128}}, "", "wrong kind"),
        (LLAMA_70B | {"max_position_embeddings": 10**12}, "", "lower --max-model-len"),
        (LLAMA_70B, "--gpu-memory 80", "--gpu-memory is '80'"),
        (LLAMA_70B, "--gpu-memory 80G --device cpu", "drop one"),
        (LLAMA_70B, "-tp 1000000", "at most 256 shards"),
    ],
)
def test_a_refusal_names_its_cause_in_json_too(run, config, flags, cause):
    code, plan, error = run(config, f"{flags} --json")
    assert (code, plan["ranks"]) == (1, [])
    assert cause in plan["reason"] and plan["reason"] in error


def test_a_missing_file_is_not_taken_for_a_hub_name(run):
    assert run({}, model="absent.json") == (1, "", "phalanx plan: There is no file absent.json.\n")


def test_a_card_as_it_is_sold_has_no_more_than_cuda_gets():
    assert 78 * GIB < read_gpu_memory("80G") == read_gpu_memory("80 gb") <= 79.2 * GIB
    assert [read_gpu_memory(text) for text in ("80GiB", "81920MiB", str(80 * GIB))] == [80 * GIB] * 3


def test_a_draft_model_and_its_cache_come_out_of_the_room_for_the_models_cache(run, tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
    (draft := tmp_path / "draft").mkdir()
    (draft / "config.json").write_text(json.dumps(LLAMA_70B | sizes | {"tie_word_embeddings": True}))
    flags, drafting = "--gpu-memory 80G -tp 4 --json", f'--speculative-config {{"model":"{draft}"}}'
    plain, drafted = (run(LLAMA_70B, line)[1]["ranks"][0] for line in (flags, f"{flags} {drafting}"))
    added = {name: drafted[name] - plain[name] for name in plain}
    assert added["weight_bytes"] == pytest.approx(2 * 1_235_814_400 / 4, rel=1e-3)
    assert plain["drafter_cache_bytes"] == 0 < added["drafter_cache_bytes"]
    taken = ("weight_bytes", "rope_bytes", "step_bytes", "drafter_cache_bytes")
    assert -added["cache_bytes"] == sum(map(added.get, taken))

    (draft / "config.json").write_text(json.dumps(LLAMA_70B | {"model_type": "falcon"}))
    code, _, error = run(LLAMA_70B, f"{flags} {drafting}")
    assert code == 1 and f"The draft model '{draft}' cannot be used" in error


@pytest.mark.slow
def test_a_default_head_that_does_not_fit_is_left_out_and_one_that_was_asked_for_is_not(run):
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 4096, "n_shared_experts": 1}
    config = LLAMA_70B | experts | {"model_type": "glm4_moe", "num_hidden_layers": 4, "num_nextn_predict_layers": 1}
    config |= {"first_k_dense_replace": 0, "head_dim": 128, "n_group": 1, "topk_group": 1}
    flags = "-tp 1 --max-model-len 4096 --max-num-batched-tokens 512 --max-num-seqs 16 --json --gpu-memory"
    (rank,) = run(config, f"{flags} 80G --speculation")[1]["ranks"]
    needed = sum(rank[name] for name in ("weight_bytes", "rope_bytes", "step_bytes")) / 0.9
    code, plan, _ = run(config, f"{flags} {needed / GIB:.2f}GiB --speculation")
    assert (code, plan["ranks"][0]["drafter_cache_bytes"]) == (0, 0) != (0, rank["drafter_cache_bytes"])
    assert "without the model's prediction head" in plan["warnings"][0]
    assert not run(config, f'{flags} {needed / GIB:.2f}GiB --speculative-config {{"method":"mtp"}}')[1]["fits"]


def test_slots_for_adapters_and_a_second_set_of_weights_need_room(run):
    def rank(flags=""):
        return run(LLAMA_70B, f"--gpu-memory 80G -tp 8 --json {flags}")[1]["ranks"][0]

    usual, adapted = rank(), rank("--enable-lora --max-loras 4 --max-lora-rank 64")
    # A and B of q, k, v, o, gate, up and down. Each is split along one side, and whole along the other.
    numbers = 64 * (7 * 8192 + 2 * 1024 + 2 * 128 + 3 * 3584)
    assert adapted["adapter_bytes"] == pytest.approx(4 * 80 * 2 * numbers, rel=0.01) and not usual["adapter_bytes"]
    assert usual["cache_bytes"] - adapted["cache_bytes"] >= adapted["adapter_bytes"]
    assert not usual["fits_two_sets"] and rank("--gpu-memory-utilization 0.7")["fits_two_sets"]


def test_every_rank_holds_a_whole_encoder_and_no_cache(run):
    mini_lm = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
    config = mini_lm | {"model_type": "bert", "vocab_size": 30522, "max_position_embeddings": 512}
    code, plan, _ = run(config, "--device cpu -tp 2 --json")
    assert (code, plan["task"], plan["max_model_len"], plan["cache_tokens"]) == (0, "embed", 512, None)
    assert [rank["weight_bytes"] for rank in plan["ranks"]] == [pytest.approx(4 * 22_565_376, rel=1e-3)] * 2
    assert run(config, "--gpu-memory 24G --json")[1]["min_shards"] == 1
