"""The models that tests serve."""

import functools
from pathlib import Path

from phalanx.formats.hub import fetch

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@functools.cache
def real_folder():
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json", "model.safetensors"):
        fetch(REAL, None, name)
    return fetch(REAL, None, "config.json").parent


def save_tiny_llama(folder, max_shard_size="1GB", **overrides):
    """A random Llama with a byte-level tokenizer: for tests of processes, where a real model only costs time."""
    return save_tiny(folder, "llama", max_shard_size, **overrides)


def randomise_recurrent(model):
    """transformers starts these at values that hide mistakes: equal for all heads, or forgetting in a few tokens."""
    for name, values in model.state_dict().items():
        if name.endswith("A_log"):
            values.uniform_(-5, 0)
        elif name.endswith("dt_bias"):
            values.normal_(-1, 1)
        elif name.endswith((".D", "conv1d.weight", "conv.conv.weight")):
            values.normal_(0, 0.5)
        elif name.endswith("e_score_correction_bias"):
            values.normal_(0, 0.2)


def save_tiny(folder, model_type, max_shard_size="1GB", **overrides):
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)

    settings = {
        "vocab_size": 400,
        "hidden_size": 96,
        "intermediate_size": 200,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "max_position_embeddings": 32768,
        "initializer_range": 0.15,
        "eos_token_id": 256,
    }
    if model_type == "phi3":
        settings["pad_token_id"] = None
    if model_type == "gpt2":
        settings |= {"bos_token_id": 256, "max_position_embeddings": 128}
        del settings["intermediate_size"], settings["num_key_value_heads"]
    if model_type == "nemotron_h":
        # Its list of layer types gives the count.
        del settings["num_hidden_layers"]
        overrides.pop("num_hidden_layers", None)
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **settings | overrides)
    # The default attention leaves out Gemma 2's cap.
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("bias", "sinks")) or "norm" in name or "ln_" in name:
                parameter.add_(torch.randn_like(parameter) * 0.2)
        randomise_recurrent(model)
    model.save_pretrained(Path(folder), max_shard_size=max_shard_size)
    return model
