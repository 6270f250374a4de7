"""Turns what transformers saves into the forms in which models are published."""

import json

import torch
from safetensors.torch import load_file, save_file

_INTERNLM2 = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attention.wqkv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


def edit_config(folder, *dropped, **changes):
    config = json.loads((folder / "config.json").read_text())
    config = {name: value for name, value in config.items() if name not in dropped} | changes
    (folder / "config.json").write_text(json.dumps(config))
    return config


def as_transformers_4(folder, kind=None):
    rope = edit_config(folder)["rope_parameters"]
    own = {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    rope["type"] = kind or rope["rope_type"]
    if rope.pop("rope_type") == "longrope":
        own["original_max_position_embeddings"] = rope.pop("original_max_position_embeddings")
    edit_config(
        folder, "rope_parameters", "layer_types", rope_scaling=None if rope["type"] == "default" else rope, **own
    )


def as_first_phi3(folder):
    as_transformers_4(folder, "su")


def as_mistral(folder):
    edit_config(folder, model_type="mistral", architectures=["MistralForCausalLM"])


def as_first_nemotron(folder):
    letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
    pattern = "".join(letters[kind] for kind in edit_config(folder)["layers_block_type"])
    own = {"num_hidden_layers": len(pattern), "time_step_limit": [0.0, 1e308], "rope_theta": 10_000}
    edit_config(folder, "layers_block_type", "layer_types", hybrid_override_pattern=pattern, **own)


def as_first_lfm2(folder):
    config = edit_config(folder)
    full = [index for index, kind in enumerate(config["layer_types"]) if kind != "conv"]
    own = {"full_attn_idxs": full, "block_ff_dim": config["intermediate_size"]}
    edit_config(folder, "layer_types", "intermediate_size", "tie_word_embeddings", "rope_parameters", **own)


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def as_first_deepseek(folder):
    """With a layer for multi-token prediction, and the name of remote code that the folder does not have."""
    as_transformers_4(folder)
    own = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "num_nextn_predict_layers": 1}
    own["auto_map"] = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    config = edit_config(folder, "rope_interleave", "head_dim", "qk_head_dim", "mlp_layer_types", **own)
    draft = f"model.layers.{config['num_hidden_layers']}."
    names = ("enorm", "eh_proj", "embed_tokens", "shared_head.head", "self_attn.kv_b_proj")
    edit_tensors(folder, lambda tensors: tensors | {f"{draft}{name}.weight": torch.ones(2, 2) for name in names})


def as_kimi_k2(folder):
    as_first_deepseek(folder)
    edit_config(folder, model_type="kimi_k2")


def as_kimi_k25(folder):
    as_kimi_k2(folder)
    config = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"], "vision_config": {}}
    config["text_config"] = edit_config(folder)
    (folder / "config.json").write_text(json.dumps(config))
    tower = {name: torch.ones(3) for name in ("vision_tower.patch_embed.proj.bias", "mm_projector.proj.0.bias")}
    edit_tensors(folder, lambda tensors: {f"language_model.{name}": part for name, part in tensors.items()} | tower)


def as_first_minimax(folder):
    as_transformers_4(folder)
    config = edit_config(folder)
    own = {"use_qk_norm": True, "qk_norm_type": "per_layer", "use_routing_bias": True, "num_mtp_modules": 3}
    own["rotary_dim"] = int(config["head_dim"] * config["partial_rotary_factor"])
    edit_config(folder, "partial_rotary_factor", attn_type_list=[1] * config["num_hidden_layers"], **own)


def without_prefix(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({name.removeprefix("transformer."): part for name, part in tensors.items()}, folder / "model.safetensors")


def as_internlm2(folder):
    """From a Llama. InternLM2 reads wqkv as [KV heads, the group's query heads + key + value, head size]."""
    as_transformers_4(folder)
    config, tensors = edit_config(folder), load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        tensors[name] = torch.cat([p.unflatten(0, (config["num_key_value_heads"], -1)) for p in parts], 1).flatten(0, 1)
    for old, new in _INTERNLM2.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    own = {"model_type": "internlm2", "architectures": ["InternLM2ForCausalLM"], "bias": config["attention_bias"]}
    edit_config(folder, "attention_bias", "mlp_bias", "head_dim", **own)
