"""Tiny Gemma 4 models, and the forms in which real ones are published."""

import json

import torch

from tests.models import save_tiny
from tests.shard.models.checkpoints import edit_tensors

SLIDING, FULL = "sliding_attention", "full_attention"
_COMMON = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 11,
    "pad_token_id": None,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": 400,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 500.0, "factor": 2.0},
        SLIDING: {"rope_type": "default", "rope_theta": 30.0},
    },
}
VARIANTS = {
    # Like the 26B.
    "experts": {
        "layer_types": [SLIDING, SLIDING, FULL],
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
        "hidden_size_per_layer_input": 0,
        "use_bidirectional_attention": "vision",
        "enable_moe_block": True,
        "num_experts": 7,
        "top_k_experts": 3,
        "moe_intermediate_size": 64,
    },
    # Like the E2B. Layers 3 and 4 read the caches of layers 2 and 1.
    "small": {
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 24,
        "attention_bias": True,
        "num_global_key_value_heads": 1,
    },
}


def save_variant(folder, variant, **overrides):
    """Returns transformers' model. No norm or factor is left at 1."""
    settings = _COMMON | VARIANTS[variant] | overrides
    model = save_tiny(folder, "gemma4_text", num_hidden_layers=len(settings["layer_types"]), **settings)
    for name, tensor in model.state_dict().items():
        if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            tensor.uniform_(0.4, 1.6)
    model.save_pretrained(folder)
    return model


def as_published(folder, variant):
    """Google's form has towers, keys and values even in layers that share a cache, and no per_layer_config."""
    text = json.loads((folder / "config.json").read_text())
    del text["per_layer_config"], text["architectures"]
    text |= {"global_head_dim": 32, "num_global_key_value_heads": VARIANTS[variant]["num_global_key_value_heads"]}
    config = {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"], "text_config": text}
    (folder / "config.json").write_text(json.dumps(config | {"audio_config": None, "tie_word_embeddings": True}))
    unused = [f"{tower}.weight" for tower in ("vision_tower", "audio_tower", "embed_vision", "embed_audio")]
    if variant == "small":
        unused += [f"language_model.layers.4.self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")]

    def edit(tensors):
        renamed = {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in tensors.items()}
        return renamed | {f"model.{name}": torch.ones(3) for name in unused}

    edit_tensors(folder, edit)


def with_a_module_for_each_expert(folder, parent):
    def edit(tensors):
        for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
            layer = name.removesuffix("experts.gate_up_proj")
            stacks = *tensors.pop(name).chunk(2, 1), tensors.pop(f"{layer}experts.down_proj")
            for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
                tensors |= {f"{layer}{parent}.{n}.{part}_proj.weight": matrix.clone() for n, matrix in enumerate(stack)}
        return tensors

    edit_tensors(folder, edit)
