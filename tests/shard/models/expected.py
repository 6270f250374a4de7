"""What transformers gives."""

import torch

from tests.shard.models.ranks import VOCAB_SIZE


def prompt_of(length, stride=7):
    return [(stride * n) % 256 for n in range(length)]


@torch.no_grad()
def generated_logprobs(model, prompt, token_ids, vocab_size=VOCAB_SIZE):
    """[tokens, vocabulary], from a `generate` that is made to choose our tokens."""
    # Dynamic scaling keeps the frequencies of the last call, until it sees a short sequence.
    model(torch.tensor([[0]]))
    model.generation_config.eos_token_id = None
    output = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        max_new_tokens=len(token_ids),
        do_sample=False,
        prefix_allowed_tokens_fn=lambda _, so_far: [token_ids[len(so_far) - len(prompt)]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits)[:, :vocab_size].log_softmax(-1)


@torch.no_grad()
def prompt_logprobs(model, prompt):
    model(torch.tensor([[0]]))
    return model(torch.tensor([prompt])).logits[0, :-1, :VOCAB_SIZE].log_softmax(-1)


def assert_match(ours, token_ids, expected):
    """Compares the log-probabilities of each token, and of the likeliest in its place."""
    chosen = torch.tensor([[token, *entry.top_token_ids] for token, entry in zip(token_ids, ours, strict=True)])
    values = torch.tensor([[entry.logprob, *entry.top_logprobs] for entry in ours])
    assert len(values) == len(expected)
    torch.testing.assert_close(values, expected.gather(1, chosen), atol=3e-4, rtol=0)
