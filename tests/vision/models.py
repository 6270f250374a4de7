"""Small models with random weights that take images, saved in the forms in which the real ones are published."""

import json
import zlib

import numpy as np
import torch
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.models import randomise_recurrent

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = {
    "hidden_size": 96,
    "intermediate_size": 208,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 4096,
}
MOLMO = TEXT | {
    "model_type": "molmo",
    "architectures": ["MolmoForCausalLM"],
    "auto_map": {"AutoConfig": "config_molmo.MolmoConfig", "AutoModelForCausalLM": "modeling_molmo.MolmoForCausalLM"},
    "vocab_size": 272,
    "embedding_size": 272,
    "attention_layer_norm": False,
    "clip_qkv": None,
    "layer_norm_eps": 1e-6,
    "layer_norm_type": "rms",
    "norm_after": False,
    "qkv_bias": True,
    "rope_theta": 1e6,
    "torch_dtype": "float32",
    "weight_tying": False,
}
# It takes content only as a list of parts, as some published ones do.
PARTS_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ 'MARKUP' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


def save_tokenizer(folder, special, **settings):
    """Bytes, then the end token at 256, and then the special tokens."""
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", *special])
    pretrained = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")
    pretrained.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return pretrained


def molmo_shapes(config, width, depth, block_neurons):
    hidden, fused, rows = config["hidden_size"], config["intermediate_size"], config["embedding_size"]
    qkv = hidden + 2 * config["num_key_value_heads"] * hidden // config["num_attention_heads"]
    text = {"wte.embedding": (rows, hidden), "wte.new_embedding": (128, hidden), "ff_out.weight": (rows, hidden)}
    text["ln_f.weight"] = (hidden,)
    for index in range(config["num_hidden_layers"]):
        layer = {"att_proj.weight": (qkv, hidden), "att_proj.bias": (qkv,), "attn_out.weight": (hidden, hidden)}
        layer |= {"ff_proj.weight": (fused, hidden), "ff_out.weight": (hidden, fused // 2)}
        layer |= {"attn_norm.weight": (hidden,), "ff_norm.weight": (hidden,)}
        text |= {f"blocks.{index}.{name}": shape for name, shape in layer.items()}
    biased = {"image_vit.pre_ln": (width,), "image_pooling_2d.wo": (width, width)}
    biased |= {f"image_pooling_2d.w{letter}": (width, 2 * width) for letter in "qkv"}
    for index in range(depth):
        block = {f"attention.w{letter}": (width, width) for letter in "qkvo"}
        block |= {"feed_forward.w1": (block_neurons, width), "feed_forward.w2": (width, block_neurons)}
        block |= {"attention_norm": (width,), "ffn_norm": (width,)}
        biased |= {f"image_vit.transformer.resblocks.{index}.{name}": shape for name, shape in block.items()}
    tower = {f"{name}.weight": shape for name, shape in biased.items()}
    tower |= {f"{name}.bias": shape[:1] for name, shape in biased.items()}
    tower |= {"image_vit.class_embedding": (width,), "image_vit.positional_embedding": (577, width)}
    tower |= {"image_vit.patch_embedding.weight": (width, 588), "pad_embed": (2, 2 * width)}
    tower |= {f"image_projector.{name}.weight": (fused // 2, width) for name in ("w1", "w3")}
    tower["image_projector.w2.weight"] = hidden, fused // 2
    return {f"model.transformer.{name}": shape for name, shape in text.items()} | {
        f"model.vision_backbone.{name}": shape for name, shape in tower.items()
    }


def save_molmo(folder):
    """molmo.json holds what Ai2's code made of these very weights, so they must not change."""
    tensors = {}
    for name, shape in molmo_shapes(MOLMO, width=128, depth=10, block_neurons=64).items():
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        if len(shape) == 1:
            values = 0.2 * values + name.endswith("weight")
        elif name.endswith("weight"):
            values *= (1 if "vision" in name else 2) * shape[1] ** -0.5
        tensors[name] = values.astype(np.float32)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(MOLMO))
    (folder / "preprocessor_config.json").write_text(json.dumps({"max_crops": 12, "overlap_margins": [4, 4]}))
    for name in ("config_molmo", "modeling_molmo", "preprocessing_molmo"):
        (folder / f"{name}.py").write_text("import os\nos._exit(99)\n")
    special = [f"|<EXTRA_TOKENS_{n}>|" for n in range(15)] + ["<im_start>", "<im_end>", "<im_patch>", "<im_col>"]
    code = {"AutoProcessor": "preprocessing_molmo.MolmoProcessor"}
    save_tokenizer(folder, [*special, "<|image|>"], auto_map=code, tokenizer_class="Qwen2Tokenizer")


def _save_random(folder, config, markup, processor):
    from transformers import AutoModelForImageTextToText

    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            spread = 0.2 if parameter.dim() == 1 else 1.5 * parameter[0].numel() ** -0.5
            parameter.add_(torch.randn_like(parameter) * spread)
    randomise_recurrent(model)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    template = {"chat_template": PARTS_TEMPLATE.replace("MARKUP", markup)}
    (folder / "chat_template.json").write_text(json.dumps(template))
    return model, processor


def save_qwen(folder):
    import transformers

    save_tokenizer(folder, ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"])
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100}
    vision = {"depth": 3, "hidden_size": 64, "intermediate_size": 70, "num_heads": 2, "out_hidden_size": 96}
    config = transformers.Qwen2_5_VLConfig(
        text_config=TEXT | {"vocab_size": 272, "rope_parameters": rope, "bos_token_id": 256, "eos_token_id": 256},
        vision_config=vision | {"fullatt_block_indexes": [1]},
        **{f"{name}_token_id": 257 + n for n, name in enumerate(("vision_start", "vision_end", "image", "video"))},
    )
    processor = transformers.Qwen2VLImageProcessorPil(max_pixels=28 * 28 * 600)
    return _save_random(folder, config, "<|vision_start|><|image_pad|><|vision_end|>", processor)


QWEN3_FAMILIES = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
QWEN3_PROCESSOR = {
    "size": {"longest_edge": 16777216, "shortest_edge": 65536},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
}
"""The settings of the published preprocessor_config.json."""


def save_qwen3(folder, family="qwen3_vl"):
    """The families with experts leave mrope_section to its default."""
    import transformers

    save_tokenizer(folder, ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"])
    rope = {"rope_type": "default", "rope_theta": 100}
    text = TEXT | {"num_hidden_layers": 4, "head_dim": 32, "vocab_size": 272, "bos_token_id": 256, "eos_token_id": 256}
    vision = {"depth": 4, "hidden_size": 48, "intermediate_size": 70, "num_heads": 2, "out_hidden_size": 96}
    if family.startswith("qwen3_5"):
        rope["partial_rotary_factor"] = 0.5
        text |= {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
        text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
        text["layer_types"] = ["linear_attention", "full_attention"] * 2
    else:
        vision["deepstack_visual_indexes"] = [0, 1, 2]
    if family.endswith("moe"):
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
        text |= {"shared_expert_intermediate_size": 56} if family == "qwen3_5_moe" else {"norm_topk_prob": True}
    else:
        rope |= {"mrope_section": [4, 2, 2] if family == "qwen3_5" else [8, 5, 3], "mrope_interleaved": True}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text | {"rope_parameters": rope},
        vision_config=vision | {"num_position_embeddings": 25},
        **{f"{name}_token_id": 257 + n for n, name in enumerate(("vision_start", "vision_end", "image", "video"))},
    )
    size = {"shortest_edge": 32 * 32, "longest_edge": 32 * 32 * 600}
    processor = transformers.Qwen2VLImageProcessorPil(**QWEN3_PROCESSOR | {"size": size})
    return _save_random(folder, config, "<|vision_start|><|image_pad|><|vision_end|>", processor)


def save_idefics(folder, family="Idefics3"):
    import transformers

    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    save_tokenizer(folder, ["<image>", "<fake_token_around_image>", "<global-img>", *tiles, "<end_of_utterance>"])
    vision = {"hidden_size": 64, "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        text_config=TEXT | {"model_type": "llama", "vocab_size": 272},
        vision_config=vision | {"image_size": 64, "patch_size": 4},
        scale_factor=4,
        image_token_id=257,
        pad_token_id=256,
    )
    sizes = {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}}
    return _save_random(folder, config, "<image>", getattr(transformers, f"{family}ImageProcessorPil")(**sizes))
