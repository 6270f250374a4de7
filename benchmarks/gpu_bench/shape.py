"""A model's sizes, the work that they call for, and a random checkpoint that has them."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    vocabulary: int

    batch: int
    input_len: int
    output_len: int
    prefill_len: int
    attention_len: int
    copy_bytes: int
    """Far more than any cache holds."""

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        kv = self.kv_heads * self.head_size
        return {
            "self_attn.q_proj": (self.hidden, self.hidden),
            "self_attn.k_proj": (kv, self.hidden),
            "self_attn.v_proj": (kv, self.hidden),
            "self_attn.o_proj": (self.hidden, self.hidden),
            "mlp.gate_proj": (self.mlp, self.hidden),
            "mlp.up_proj": (self.mlp, self.hidden),
            "mlp.down_proj": (self.hidden, self.mlp),
        }

    @property
    def layer_weights(self) -> int:
        return self.layers * sum(map(math.prod, self.projections.values()))

    def kv_bytes(self, tokens: float) -> float:
        """In one layer. Every type that is measured has 2 bytes."""
        return 2 * tokens * 2 * self.kv_heads * self.head_size

    @property
    def decode_bytes(self) -> float:
        """What the mean step of one request must read. Of the embedding, that is only a row."""
        context = self.input_len + self.output_len / 2
        return 2 * (self.layer_weights + self.vocabulary * self.hidden) + self.layers * self.kv_bytes(context)

    @property
    def prefill_flops(self) -> float:
        """The products, the causal half of attention, and the logits of one token."""
        attention = self.layers * 2 * self.prefill_len**2 * self.hidden
        return 2 * self.layer_weights * self.prefill_len + attention + 2 * self.vocabulary * self.hidden


SHAPES = {
    "llama-3-8b": Shape(
        *(32, 4096, 14336, 32, 8, 128256),
        batch=64,
        input_len=128,
        output_len=128,
        prefill_len=4096,
        attention_len=2048,
        copy_bytes=2 << 30,
    ),
    "tiny": Shape(
        *(2, 256, 384, 4, 2, 512),
        batch=4,
        input_len=16,
        output_len=48,
        prefill_len=128,
        attention_len=64,
        copy_bytes=1 << 20,
    ),
}


def save_checkpoint(folder: Path, shape: Shape, device: torch.device, dtype: str) -> None:
    """Drawn on the device, where it takes a moment, and written a layer at a time."""
    weight_map = {}
    for index, sizes in enumerate(_files(shape)):
        tensors = {name: torch.ones(size, device=device, dtype=getattr(torch, dtype)) for name, size in sizes.items()}
        drawn = {name: (x.normal_(0, 0.02) if x.dim() == 2 else x).cpu() for name, x in tensors.items()}
        save_file(drawn, folder / (file := f"model-{index}.safetensors"), {"format": "pt"})
        weight_map |= dict.fromkeys(sizes, file)

    # As large as the embedding, since a server samples only the tokens that its tokenizer has.
    tokenizer = Tokenizer(models.WordLevel({f"▁{index}": index for index in range(shape.vocabulary)}, "▁0"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": dtype,
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.mlp,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": 2 * shape.prefill_len,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
        "eos_token_id": None,
    }
    documents = {
        "config.json": config,
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
        "model.safetensors.index.json": {"metadata": {}, "weight_map": weight_map},
    }
    for name, content in documents.items():
        (folder / name).write_text(json.dumps(content))


def _files(shape: Shape) -> Iterator[dict[str, tuple[int, ...]]]:
    table, norm = (shape.vocabulary, shape.hidden), (shape.hidden,)
    yield {"model.embed_tokens.weight": table}
    layer = {**shape.projections, "input_layernorm": norm, "post_attention_layernorm": norm}
    for index in range(shape.layers):
        yield {f"model.layers.{index}.{name}.weight": size for name, size in layer.items()}
    yield {"model.norm.weight": norm, "lm_head.weight": table}
