"""Small random models, run by the shard's own runner on CudaOps, generate what transformers does."""

from array import array
from itertools import accumulate
from unittest import mock

import pytest
import torch

from phalanx.shard.collectives.group import Group
from tests.kernels.cases import random_tables
from tests.packing import save_packed
from tests.shard.stand_ins import greedy_step, new_runner, packed, stand_in_for_graphs

pytestmark = pytest.mark.gpu
VOCABULARY, MAX_MODEL_LEN, CHUNK, STEPS = 211, 48, 12, 7


def launch_without_waiting(runner, step):
    if runner.ops.device.type == "cpu":
        return runner.launch(step)
    torch.cuda.set_sync_debug_mode("error")
    try:
        return runner.launch(step)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def add_states(runner, step):
    """If the model has recurrent layers, sequence s runs in state s."""
    if runner.state_bytes:
        query_lens, context_lens = array("i", step.query_lens), array("i", step.context_lens)
        step.state_sources = packed(*(s if context_lens[s] > length else -1 for s, length in enumerate(query_lens)))
        step.state_stores = b"".join(packed(end - 1, s) for s, end in enumerate(accumulate(query_lens)))


@pytest.mark.parametrize(("dtype", "tolerance", "eager"), [("float32", 1e-4, False), ("float16", 0.03, True)])
def test_generation_matches_transformers(make_ops, tmp_path, monkeypatch, dtype, tolerance, eager):
    ops = make_ops(getattr(torch, dtype))
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=48,
        intermediate_size=100,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=16,
        initializer_range=0.2,
    )
    LlamaForCausalLM(config).to(ops.dtype).save_pretrained(tmp_path)
    oracle = LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    check_generation(ops, tmp_path, oracle, monkeypatch, tolerance, eager)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen3", {"intermediate_size": 40, "num_key_value_heads": 1, "head_dim": 32}),
        ("gpt2", {"n_positions": MAX_MODEL_LEN}),
    ],
    ids=["qwen3", "gpt2"],
)
def test_the_families_with_ops_of_their_own(make_ops, tmp_path, monkeypatch, family, sizes):
    model = one_layer(family, hidden_size=32, **sizes)
    model.save_pretrained(tmp_path)
    check_generation(make_ops(torch.float32), tmp_path, model, monkeypatch, 1e-4)


def test_an_awq_model(make_ops, tmp_path, monkeypatch):
    ops = make_ops(torch.float16)
    model = one_layer("qwen2", hidden_size=64, intermediate_size=96, num_key_value_heads=1)
    model.half().save_pretrained(tmp_path / "dense")
    model.float().load_state_dict(save_packed(tmp_path / "dense", tmp_path / "awq", "awq", 32))
    with mock.patch.object(ops, "pack_quantized", wraps=ops.pack_quantized) as pack_quantized:
        check_generation(ops, tmp_path / "awq", model, monkeypatch, 0.03)
    assert pack_quantized.call_count == 4


def one_layer(family, **sizes):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, vocab_size=VOCABULARY, num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = AutoModelForCausalLM.from_config(config).eval()
    # Norms start as ones and biases as zeros, which would hide a kernel that ignored them.
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def check_generation(ops, folder, oracle, monkeypatch, tolerance, eager=False, waits=False):
    """`waits` allows a launch to wait for the device, as some safe paths do."""
    if ops.device.type == "cpu":
        stand_in_for_graphs(monkeypatch)
    runner = new_runner(folder, ops, max_model_len=MAX_MODEL_LEN, vocab_size=VOCABULARY, enforce_eager=eager)
    tables, num_blocks = random_tables([MAX_MODEL_LEN] * 3)
    groups = runner.decoder.cache_plan.groups
    runner.join(
        Group(), num_blocks * groups, findings=(findings := mock.Mock()), num_states=3 * bool(runner.state_bytes)
    )

    # The long prompt takes three chunks, two of them beside the short ones' decodes. All steps are padded.
    sequences = [torch.randint(VOCABULARY, (length,)).tolist() for length in (30, 5, 2)]
    spans = [(0, 0)] * 3
    for _ in range(STEPS):
        spans = [(done, min(done + CHUNK, len(tokens))) for (_, done), tokens in zip(spans, sequences, strict=True)]
        sampled = [s for s, (_, stop) in enumerate(spans) if stop == len(sequences[s])]
        token_ids = [tokens[start:stop] for tokens, (start, stop) in zip(sequences, spans, strict=True)]
        step = greedy_step(token_ids, [stop for _, stop in spans], tables, sampled, groups)
        add_states(runner, step)
        response = (runner.launch(step) if waits else launch_without_waiting(runner, step)).wait()
        for s, token, reported in zip(sampled, response.token_ids, response.logprobs, strict=True):
            expected = oracle(torch.tensor([sequences[s]])).logits[0, -1].detach().log_softmax(-1)
            assert expected[token] >= expected.max() - tolerance
            assert reported.logprob == pytest.approx(float(expected[token]), abs=tolerance)
            sequences[s].append(token)
    assert [len(tokens) for tokens in sequences] == [30 + STEPS - 2, 5 + STEPS, 2 + STEPS]
    findings.failed.assert_not_called()
    proven = {size.partition(":")[0] for (size,), _ in findings.proven.call_args_list}
    assert proven == {size.kind for size in runner.graph_sizes}
    runner.leave()
