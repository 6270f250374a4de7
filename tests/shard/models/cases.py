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
LINEAR, FULL = "linear_attention", "full_attention"
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    **rope("default", 32768, partial_rotary_factor=0.5),
}
DELTA_NET_EXPERTS = {**DELTA_NET, **QWEN_EXPERTS, "shared_expert_intermediate_size": 70}
NEMOTRON = {
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "n_groups": 4,
    "ssm_state_size": 32,
    "chunk_size": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 50,
    "moe_shared_expert_intermediate_size": 70,
    "routed_scaling_factor": 2.5,
    "rescale_prenorm_residual": False,
    # A squared ReLU would soon drown the mixers' outputs.
    "initializer_range": 0.1,
    "pad_token_id": None,
}
GRANITE_MAMBA = {
    **GRANITE,
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "mamba_n_heads": 6,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "shared_intermediate_size": 64,
}
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", DELTA_NET, None),
    "nemotron_h": (
        "nemotron_h",
        {
            **NEMOTRON,
            "layers_block_type": [LINEAR, "moe", FULL, LINEAR, "mlp"],
            "moe_latent_size": 64,
            "n_group": 4,
            "topk_group": 2,
        },
        checkpoints.as_first_nemotron,
    ),
    "lfm2": (
        "lfm2",
        {
            "num_hidden_layers": 3,
            "layer_types": ["conv", FULL, "conv"],
            "conv_bias": True,
            "block_multiple_of": 32,
            "pad_token_id": None,
        },
        checkpoints.as_first_lfm2,
    ),
    "qwen3_next": ("qwen3_next", {**DELTA_NET_EXPERTS, "norm_topk_prob": False, "mlp_only_layers": [1]}, None),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**DELTA_NET_EXPERTS, "attention_bias": True}, None),
    "nemotron_h-plain-experts": (
        "nemotron_h",
        {
            **NEMOTRON,
            "layers_block_type": [FULL, LINEAR, "moe"],
            "mamba_num_heads": 3,
            "mamba_head_dim": 32,
            "n_groups": 3,
            "conv_kernel": 3,
            "use_bias": True,
            "use_conv_bias": False,
            "norm_topk_prob": False,
        },
        None,
    ),
    "granitemoehybrid": ("granitemoehybrid", {**GRANITE_MAMBA, **EXPERTS, "tie_word_embeddings": True}, None),
    "granitemoehybrid-dense-rope": (
        "granitemoehybrid",
        {**GRANITE_MAMBA, "num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2},
        None,
    ),
}
"""Models with recurrent layers. The first three have one mixer each."""
ROUTING = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
LATENT_HEADS = {
    "num_key_value_heads": 6,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
}
DEEPSEEK = {**ROUTING, **LATENT_HEADS, **rope("yarn", factor=4.0, mscale=1.0, mscale_all_dim=1.0)}
# With fewer heads, ReLU would leave scores of exactly 0, and transformers has no rule for a tie.
INDEXER = {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 12}
LATENT = {
    "deepseek_v3": ("deepseek_v3", DEEPSEEK, checkpoints.as_first_deepseek),
    "deepseek_v32": ("deepseek_v32", {**DEEPSEEK, **INDEXER}, checkpoints.as_first_deepseek),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        {
            **ROUTING,
            **LATENT_HEADS,
            **INDEXER,
            "num_hidden_layers": 4,
            "indexer_types": ["full", "shared", "full", "shared"],
            "first_k_dense_replace": 3,
            "attention_bias": True,
        },
        None,
    ),
    "kimi_k2": ("deepseek_v3", {**DEEPSEEK, "n_group": 1, "topk_group": 1}, checkpoints.as_kimi_k2),
    "kimi_k25": ("deepseek_v3", {**DEEPSEEK, "rms_norm_eps": 1e-2}, checkpoints.as_kimi_k25),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        {**ROUTING, **LATENT_HEADS, "rope_interleave": False, "norm_topk_prob": False, "n_shared_experts": 2},
        None,
    ),
    "deepseek_v2": (
        "deepseek_v2",
        {
            **DEEPSEEK,
            "q_lora_rank": None,
            "routed_scaling_factor": 1.0,
            **rope("yarn", factor=4.0, mscale=1.5, mscale_all_dim=0.7),
        },
        None,
    ),
}
"""Models with latent attention. The second and the third have an indexer."""
SIGMOID_ROUTED = {
    "glm4_moe": (
        "glm4_moe",
        {**ROUTING, "head_dim": 32, "use_qk_norm": True, "attention_bias": True},
        checkpoints.as_transformers_4,
    ),
    "minimax_m2": (
        "minimax_m2",
        {**EXPERTS, "head_dim": 32, "bos_token_id": None, **rope("default", partial_rotary_factor=0.5)},
        checkpoints.as_first_minimax,
    ),
}
"""Models with DeepSeek's kind of router and ordinary attention."""
CASES = {
    **MIXTURES,
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0], "pad_token_id": None, **QWEN_WINDOW}, None),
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
    model_type, settings, publish = (CASES | LATENT | SIGMOID_ROUTED | HYBRIDS)[case]
    model = save_tiny(folder, model_type, **{"num_hidden_layers": 2} | settings | overrides)
    return model, publish or (lambda folder: None)
