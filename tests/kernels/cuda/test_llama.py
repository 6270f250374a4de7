"""A small random Llama, run by the shard's own runner on CudaOps, generates what transformers does."""

import numpy as np
import pytest
import torch

from phalanx.kernels.ops import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.shard import models
from phalanx.shard.collectives.group import Group
from phalanx.shard.runner import Runner
from tests.kernels.cases import random_tables

pytestmark = pytest.mark.gpu
VOCABULARY, MAX_MODEL_LEN, CHUNK, STEPS = 211, 48, 12, 7


def greedy_step(sequences, spans, tables):
    def packed(values):
        return np.array(list(values), "<i4").tobytes()

    sampled = [s for s, (_, stop) in enumerate(spans) if stop == len(sequences[s])]
    zeros = packed([0] * len(sampled))
    return sampled, pb.StepRequest(
        token_ids=packed(token for s, (start, stop) in enumerate(spans) for token in sequences[s][start:stop]),
        query_lens=packed(stop - start for start, stop in spans),
        context_lens=packed(stop for _, stop in spans),
        block_tables=packed(
            block for s, (_, stop) in enumerate(spans) for block in tables[s][: -(-stop // BLOCK_SIZE)]
        ),
        sampled=packed(sampled),
        temperatures=zeros,
        top_ks=zeros,
        top_ps=zeros,
        min_ps=zeros,
        seeds=2 * zeros,
        logprobs=zeros,
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 0.03)])
def test_generation_matches_transformers(make_ops, tmp_path, dtype, tolerance):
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
    limits = pb.Slice(
        size=1, max_model_len=MAX_MODEL_LEN, max_num_batched_tokens=2 * CHUNK, max_num_seqs=2, vocab_size=VOCABULARY
    )
    model = models.describe((tmp_path / "config.json").read_text())
    runner = Runner(limits, model, [tmp_path / "model.safetensors"], ops, lambda done, total: None)
    tables, num_blocks = random_tables([MAX_MODEL_LEN] * 2)
    runner.join(Group(), num_blocks)

    # The long prompt takes three chunks, two of them beside the short one's decodes.
    sequences = [torch.randint(VOCABULARY, (length,)).tolist() for length in (30, 5)]
    spans = [(0, 0), (0, 0)]
    for _ in range(STEPS):
        spans = [(done, min(done + CHUNK, len(tokens))) for (_, done), tokens in zip(spans, sequences, strict=True)]
        sampled, step = greedy_step(sequences, spans, tables)
        response = runner.step(step)
        for s, token, reported in zip(sampled, response.token_ids, response.logprobs, strict=True):
            expected = oracle(torch.tensor([sequences[s]])).logits[0, -1].detach().log_softmax(-1)
            assert expected[token] >= expected.max() - tolerance
            assert reported.logprob == pytest.approx(float(expected[token]), abs=tolerance)
            sequences[s].append(token)
    assert [len(tokens) for tokens in sequences] == [30 + STEPS - 2, 5 + STEPS]
