"""A small random model for each family and feature."""

from tests.models import save_tiny
from tests.shard.models import checkpoints

ORIGINAL = 32
WINDOW = {"sliding_window": 19}
QWEN_WINDOW = {**WINDOW, "use_sliding_window": True}


def rope(kind, positions=128, **settings):
    if kind in ("llama3", "yarn", "longrope"):
        settings["original_max_position_embeddings"] = ORIGINAL
    return {
        "rope_parameters": {"rope_type": kind, "rope_theta": 50.0, **settings},
        "max_position_embeddings": positions,
    }


def longrope(pairs=8, **settings):
    factors = {"short_factor": [1 + n / 10 for n in range(pairs)], "long_factor": [1.5 + n for n in range(pairs)]}
    return rope("longrope", **factors, **settings) | {"original_max_position_embeddings": ORIGINAL}


DYNAMIC = rope("dynamic", ORIGINAL, factor=3.0)
CASES = {
    "llama2": ("llama", {"num_key_value_heads": 6, **rope("linear", 32, factor=4.0)}, checkpoints.as_transformers_4),
    "llama3": (
        "llama",
        {"tie_word_embeddings": True, **rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)},
        None,
    ),
    "llama-dynamic-biases": ("llama", {"attention_bias": True, "mlp_bias": True, **DYNAMIC}, None),
    "mistral": ("mistral", {"head_dim": 24, **WINDOW}, checkpoints.as_transformers_4),
    "mistral-layer-types": (
        "ministral",
        {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"], **WINDOW},
        checkpoints.as_mistral,
    ),
    "qwen2-unused-window-yarn": (
        "qwen2",
        rope("yarn", factor=4.0),
        lambda folder: (
            checkpoints.as_transformers_4(folder),
            checkpoints.edit_config(folder, max_window_layers=0, **WINDOW),
        ),
    ),
    "qwen2-later-windows": ("qwen2", {"max_window_layers": 1, **QWEN_WINDOW}, checkpoints.as_transformers_4),
    "qwen3": (
        "qwen3",
        {
            "head_dim": 32,
            "attention_bias": True,
            "layer_types": ["sliding_attention", "full_attention"],
            **QWEN_WINDOW,
            **rope("yarn", factor=4.0, beta_fast=3.0, beta_slow=0.5, truncate=False, mscale=2.0, mscale_all_dim=0.5),
        },
        None,
    ),
    "phi3-window": ("phi3", WINDOW, None),
    "phi3-longrope": ("phi3", longrope(), checkpoints.as_first_phi3),
    "phi3-partial-longrope": ("phi3", longrope(6, partial_rotary_factor=0.75), None),
    "internlm2": ("llama", DYNAMIC, checkpoints.as_internlm2),
    "internlm2-biases": ("llama", {"attention_bias": True}, checkpoints.as_internlm2),
    "gpt2": ("gpt2", {}, checkpoints.without_prefix),
    "gpt2-options": (
        "gpt2",
        {"n_inner": 100, "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
        None,
    ),
}


def save_case(folder, case, **overrides):
    """The model, and what turns its folder into the published form."""
    model_type, settings, publish = CASES[case]
    model = save_tiny(folder, model_type, **settings | {"num_hidden_layers": 2} | overrides)
    return model, publish or (lambda folder: None)
