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
GEMMA = {"head_dim": 24, "query_pre_attn_scalar": 20, "pad_token_id": None, **WINDOW}
GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 44}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 2, "moe_intermediate_size": 50}
MIXTURES = {
    "granitemoe": ("granitemoe", {**GRANITE, **EXPERTS, "tie_word_embeddings": True}, None),
    "mixtral": ("mixtral", EXPERTS, checkpoints.as_transformers_4),
    "qwen2_moe": ("qwen2_moe", {**QWEN_EXPERTS, **QWEN_WINDOW, "shared_expert_intermediate_size": 70}, None),
    "qwen3_moe": ("qwen3_moe", {**QWEN_EXPERTS, "norm_topk_prob": True, "mlp_only_layers": [0], "head_dim": 32}, None),
    "gpt_oss": (
        "gpt_oss",
        {**EXPERTS, **WINDOW, "head_dim": 16, "swiglu_limit": 1.5, **rope("yarn", factor=4.0)},
        None,
    ),
}
CASES = {
    **MIXTURES,
    "granite": ("granite", GRANITE, None),
    "olmo2": ("olmo2", {"pad_token_id": None}, None),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}, None),
    "gemma3": (
        "gemma3_text",
        {
            **GEMMA,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
            },
        },
        None,
    ),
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
