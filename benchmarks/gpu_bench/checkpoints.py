"""Random checkpoints of a shape, in a 16-bit type or in the FP8 codings that models are published in."""

import dataclasses
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from gpu_bench.shape import Shape

_BLOCK, _LARGEST_FP8 = 128, 448
_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
_ROWS = {
    "targets": ["Linear"],
    "weights": _FP8 | {"strategy": "channel"},
    "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
}
CODINGS: dict[str, dict[str, Any] | None] = {
    "16-bit": None,
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [_BLOCK] * 2},
    "fp8-rows": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"all": _ROWS},
        "ignore": ["lm_head"],
    },
}
"""Each coding's quantization_config. Both FP8 codings declare FP8 activations, which lets a shard use FP8 products."""


def checkpoint_bytes(shape: Shape, coding: str) -> int:
    """Without norms and scales."""
    return (1 if CODINGS[coding] else 2) * shape.layer_weights + 4 * shape.vocabulary * shape.hidden


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    folder: Path
    shape: Shape
    device: torch.device
    dtype: str

    def path(self, coding: str) -> Path:
        return self.folder / f"{coding}-{self.dtype}-{zlib.crc32(repr(self.shape).encode()):08x}"

    def has(self, coding: str) -> bool:
        return (self.path(coding) / "config.json").exists()

    def get(self, coding: str) -> Path:
        """Writes the checkpoint unless an earlier run finished it. Drawing it on the device takes only a moment."""
        folder, weight_map = self.path(coding), {}
        if self.has(coding):
            return folder
        folder.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        for index, sizes in enumerate(_files(self.shape)):
            tensors = {}
            for name, size in sizes.items():
                values = torch.ones(size, device=self.device, dtype=getattr(torch, self.dtype))
                parts = _encode(name, values.normal_(0, 0.02) if len(size) == 2 else values, coding)
                tensors |= {key: part.contiguous().cpu() for key, part in parts.items()}
            save_file(tensors, folder / (file := f"model-{index}.safetensors"), {"format": "pt"})
            weight_map |= dict.fromkeys(tensors, file)

        # As large as the embedding, since a server samples only the tokens that its tokenizer has.
        tokenizer = Tokenizer(models.WordLevel({f"▁{index}": index for index in range(self.shape.vocabulary)}, "▁0"))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        tokenizer.save(str(folder / "tokenizer.json"))
        documents = {
            "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
            "model.safetensors.index.json": {"metadata": {}, "weight_map": weight_map},
            # Last, since it marks the checkpoint as whole.
            "config.json": _config(self.shape, self.dtype, coding),
        }
        for name, content in documents.items():
            (folder / name).write_text(json.dumps(content))
        return folder


def _encode(name: str, values: Tensor, coding: str) -> dict[str, Tensor]:
    if not (CODINGS[coding] and name.endswith("_proj.weight")):
        return {name: values}
    rows, columns = (_BLOCK, _BLOCK) if coding == "fp8" else (1, values.shape[1])
    blocks = values.float().unflatten(0, (-1, rows)).unflatten(2, (-1, columns))
    scales = blocks.abs().amax((1, 3), keepdim=True) / _LARGEST_FP8
    codes = (blocks / scales).to(torch.float8_e4m3fn).view(values.shape)
    return {name: codes, name + ("_scale_inv" if coding == "fp8" else "_scale"): scales[:, 0, :, 0]}


def _config(shape: Shape, dtype: str, coding: str) -> dict[str, Any]:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": dtype,
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.mlp,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": 2 * shape.prefill_len,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
        "eos_token_id": None,
    }
    if shape.experts:
        config |= {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "norm_topk_prob": True}
        config |= {"num_experts": shape.experts, "num_experts_per_tok": shape.choices}
        config["moe_intermediate_size"] = shape.mlp
    return config | ({"quantization_config": CODINGS[coding]} if CODINGS[coding] else {})


def _files(shape: Shape) -> Iterator[dict[str, tuple[int, ...]]]:
    table, norm = (shape.vocabulary, shape.hidden), (shape.hidden,)
    yield {"model.embed_tokens.weight": table}
    layer = {**shape.matrices(shape.experts), "input_layernorm": norm, "post_attention_layernorm": norm}
    if shape.experts:
        layer |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (shape.head_size,))
    for index in range(shape.layers):
        yield {f"model.layers.{index}.{name}.weight": size for name, size in layer.items()}
    yield {"model.norm.weight": norm, "lm_head.weight": table}
