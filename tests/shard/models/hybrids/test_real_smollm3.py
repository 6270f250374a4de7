"""SmolLM3-3B's published weights against transformers. Run it with `scripts/test -m large`."""

import functools

import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

from phalanx import LLM, SamplingParams

pytestmark = [pytest.mark.large, pytest.mark.timeout(1800)]
MODEL = "HuggingFaceTB/SmolLM3-3B"
PROMPT = (
    "Ada keeps bees on a hill above Lisbon. In spring she had 12 hives, in summer she bought 7 more, and in autumn "
    "a storm took 4. Her neighbour Tomas keeps goats.\nQuestion: How many hives has Ada now, and why?\nAnswer:"
)


@torch.no_grad()
def expected_logprobs(token_ids):
    """In float32. Each matrix is widened only while it is used, which halves the memory."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = functools.partial(lambda weight, x: functional.linear(x, weight.float()), module.weight)
    embedded = model.get_input_embeddings()(torch.tensor([token_ids])).float()
    return model(inputs_embeds=embedded, use_cache=False).logits[0, :-1].log_softmax(-1)


def test_greedy_tokens_and_logprobs_are_transformers():
    sampling = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    with LLM(MODEL, dtype="float32", tensor_parallel_size=2, max_model_len=256, model_impl="phalanx") as llm:
        (result,) = llm.generate([PROMPT], sampling)
    prompt, output = list(result.prompt_token_ids), result.outputs[0]
    expected = expected_logprobs(token_ids := prompt + list(output.token_ids))
    assert list(output.token_ids) == expected[len(prompt) - 1 :].argmax(1).tolist()
    entries = zip(token_ids[1:], [*result.prompt_logprobs[1:], *output.logprobs], strict=True)
    ours = torch.tensor([entry[token].logprob for token, entry in entries])
    torch.testing.assert_close(ours, expected.gather(1, torch.tensor(token_ids[1:])[:, None])[:, 0], atol=1e-3, rtol=0)
