"""A tiny random Llama that also thinks and calls a tool. Its tokens depend on its whole KV cache."""

import itertools

from safetensors.torch import load_file, save_file
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from tests.models import save_tiny_llama

_SCRIPTS = [["<use_tool>", "<tool_call>", '\n{"name": "note"'], ["</tool_call>", "<end>"]]
_MARKERS = ["<think>", "</think>", *itertools.chain(*_SCRIPTS)]
_TEMPLATE = (
    "{# <tool_call> </think> #}{{ tools | tojson if tools }}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}{% if 'Think' in messages[-1].content %}<think>"
    "{% elif tools %}<use_tool>{% endif %}{% endif %}"
)


def save_model(folder):
    """A prompt that says "Think" begins a thought, which only a budget ends. One with tools begins a call to `note`.

    The first few axes of the hidden state are kept from the layers. One for each step of a script leads from a marker
    to the next, and one more keeps random text from having a marker, an end or white space.
    """
    save_tiny_llama(folder, num_hidden_layers=2)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in _MARKERS if marker != "<end>"])
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)

    tensors = load_file(folder / "model.safetensors")
    embedding, output = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    pairs = [tokenizer.convert_tokens_to_ids(pair) for script in _SCRIPTS for pair in itertools.pairwise(script)]
    kept = len(pairs) + 1
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[:kept] = 0
    tensors["model.norm.weight"][:kept] = 1
    embedding[:, :kept] = output[:, :kept] = 0
    embedding[:, 0], output[256:, 0] = 0.5, -1000
    # A grammar that allows white space would otherwise get little else.
    output[tokenizer.encode(" \t\r\n", add_special_tokens=False), 0] = -1000
    for axis, (token, following) in enumerate(pairs, start=1):
        embedding[token] = 0
        embedding[token, axis], output[following, axis] = 1000, 10
    save_file(tensors, folder / "model.safetensors")
