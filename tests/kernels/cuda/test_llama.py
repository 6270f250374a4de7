"""A small random Llama, run by the shard's own runner on CudaOps, generates what transformers does."""

import pytest
import torch

from phalanx.shard.collectives.group import Group
from tests.kernels.cases import random_tables
from tests.shard.stand_ins import greedy_step, new_runner, stand_in_for_graphs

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
    if ops.device.type == "cpu":
        stand_in_for_graphs(monkeypatch)
    runner = new_runner(tmp_path, ops, max_model_len=MAX_MODEL_LEN, vocab_size=VOCABULARY, enforce_eager=eager)
    tables, num_blocks = random_tables([MAX_MODEL_LEN] * 3)
    runner.join(Group(), num_blocks)

    # The long prompt takes three chunks, two of them beside the short ones' decodes. Then 3 are padded to 4.
    sequences = [torch.randint(VOCABULARY, (length,)).tolist() for length in (30, 5, 2)]
    spans = [(0, 0)] * 3
    for _ in range(STEPS):
        spans = [(done, min(done + CHUNK, len(tokens))) for (_, done), tokens in zip(spans, sequences, strict=True)]
        sampled = [s for s, (_, stop) in enumerate(spans) if stop == len(sequences[s])]
        token_ids = [tokens[start:stop] for tokens, (start, stop) in zip(sequences, spans, strict=True)]
        step = greedy_step(token_ids, [stop for _, stop in spans], tables, sampled)
        response = launch_without_waiting(runner, step).wait()
        for s, token, reported in zip(sampled, response.token_ids, response.logprobs, strict=True):
            expected = oracle(torch.tensor([sequences[s]])).logits[0, -1].detach().log_softmax(-1)
            assert expected[token] >= expected.max() - tolerance
            assert reported.logprob == pytest.approx(float(expected[token]), abs=tolerance)
            sequences[s].append(token)
    assert [len(tokens) for tokens in sequences] == [30 + STEPS - 2, 5 + STEPS, 2 + STEPS]
    runner.leave()
