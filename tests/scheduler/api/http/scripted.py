"""A real checkpoint whose greedy reply is a script: each token's embedding points at the token that follows it."""

import itertools
import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from tests.models import save_tiny_llama

THOUGHT = ["<think>", "\nIt wants", " a sum.\n", "</think>", "\n\n"]
CALL = ["<tool_call>", '\n{"name": "ad', 'd", "arguments": {"a', '": 1, "b"', ": 2}}\n", "</tool_call>"]
ANSWER = ["It is", " three."]
SCRIPTS = [["<ask>", *THOUGHT, "Adding.", *CALL, "<end>"], ["<told>", *ANSWER, "<end>"]]
TEMPLATE = (
    "{% for m in messages %}{{ m | tojson }}{% endfor %}{{ tools | tojson }}{# <tool_call> </think> #}{{ mood }}"
    "{% if add_generation_prompt %}{{ '<told>' if messages[-1].role == 'tool' else '<ask>' }}"
    "{{ '<think></think>\\n\\n' if enable_thinking is false }}{% endif %}"
)


def calling(name, arguments):
    """The pieces of a call, and the end of the reply."""
    return [f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)[:-1]}', "}}\n</tool_call>", "<end>"]


def save_scripted(folder, scripts=SCRIPTS, template=TEMPLATE, **overrides):
    """A script's first piece is its cue, which the template writes last."""
    save_tiny_llama(folder, num_hidden_layers=1, **overrides)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    pieces = [piece for script in scripts for piece in script[:-1]]
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in pieces])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in tensors:
        tensors[name].mul_("_proj" not in name)
    embedding, output = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    tensors["model.norm.weight"].fill_(1)
    pairs = sorted(
        {pair for script in scripts for pair in itertools.pairwise(script)}, key=lambda pair: pieces.index(pair[0])
    )
    assert len(pairs) == len(set(pieces)) <= 32, "A piece can have only one piece after it."
    embedding[:, :32] = output[:, :32] = 0
    for axis, pair in enumerate(pairs):
        token, following = tokenizer.convert_tokens_to_ids(pair)
        embedding[token], output[following, axis] = torch.eye(96)[axis], 10
    save_file(tensors, folder / "model.safetensors")
