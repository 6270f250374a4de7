"""Small random Llamas, with the features and shard counts that the real model does not reach."""

import pytest
import torch

from tests.models import save_tiny_llama

TOKENIZER_SIZE = 257
PROMPT = [(7 * n) % 256 for n in range(70)]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("count", "flags", "features"),
    [
        (4, [], {"attention_bias": True, "mlp_bias": True, "max_shard_size": "200KB", "head_dim": 24}),
        (3, [], {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}),
        (
            2,
            ["--kernels", "reference"],
            {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
        ),
        (1, ["--kernels", "reference"], {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    ],
    ids=["more-shards-than-kv-heads", "more-shards-than-heads", "gloo", "alone"],
)
def test_logprobs_match_transformers(shards, tmp_path, count, flags, features):
    model = save_tiny_llama(tmp_path, **features)
    with (
        shards.serving(tmp_path, count, "--dtype", "float32", "--max-num-batched-tokens", 48, *flags) as server,
        server.client() as client,
    ):
        response = client.generate(PROMPT, max_tokens=40, temperature=50, seed=0, logprobs=0, ignore_eos=True)
        penalised = client.generate(PROMPT, max_tokens=20, temperature=0, repetition_penalty=1.7, ignore_eos=True)
        assert server.complaints() == []

    # The embedding has 400 rows, and at this temperature every one that may be drawn is as likely as any other.
    assert max(response.token_ids) < TOKENIZER_SIZE
    ids = torch.tensor([PROMPT + list(response.token_ids)])
    with torch.no_grad():
        expected = model(ids).logits[0, len(PROMPT) - 1 : -1, :TOKENIZER_SIZE].log_softmax(-1)
    ours = torch.tensor([entry.logprob for entry in response.logprobs])
    torch.testing.assert_close(ours, expected.gather(1, ids[0, len(PROMPT) :, None])[:, 0], atol=5e-4, rtol=0)

    model.generation_config.eos_token_id = None
    options = {"repetition_penalty": 1.7, "suppress_tokens": list(range(TOKENIZER_SIZE, 400))}
    theirs = model.generate(torch.tensor([PROMPT]), max_new_tokens=20, do_sample=False, **options)
    assert penalised.token_ids == theirs[0, len(PROMPT) :].tolist()
