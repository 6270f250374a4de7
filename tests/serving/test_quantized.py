"""The real model, packed to 4 bits."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.models import real_folder
from tests.packing import save_packed, weight_bytes
from tests.serving.prompts import PROMPTS


@pytest.mark.slow
def test_it_matches_its_dequantised_self_in_under_half_the_memory(shards, tmp_path):
    dense = save_packed(real_folder(), tmp_path, "awq", group_size=64)
    assert weight_bytes(tmp_path) < 0.5 * weight_bytes(real_folder())

    oracle = AutoModelForCausalLM.from_pretrained(real_folder(), dtype=torch.float32)
    assert not oracle.load_state_dict(dense, strict=False).unexpected_keys
    with shards.serving(tmp_path, 2, "--dtype", "float32") as server, server.client() as client:
        for prompt in map(client.tokenize, PROMPTS[:3]):
            response = client.generate(prompt, max_tokens=24, temperature=0, ignore_eos=True, logprobs=0)
            with torch.no_grad():
                logits = oracle(torch.tensor([[*prompt, *response.token_ids[:-1]]]), logits_to_keep=24).logits[0]
            expected = logits.log_softmax(-1).max(-1)
            assert response.token_ids == expected.indices.tolist()
            assert [entry.logprob for entry in response.logprobs] == pytest.approx(expected.values.tolist(), abs=1e-3)
