"""A model's sizes, and the work that they call for."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int

    batch: int
    input_len: int
    output_len: int
    prefill_len: int
    attention_len: int
    copy_bytes: int
    """Far more than any cache holds."""

    experts: int = 0
    """With any, the model is Qwen3-MoE and `mlp` is one expert's width. With none, it is Llama."""
    choices: int = 0

    def matrices(self, experts: int) -> dict[str, tuple[int, int]]:
        """Those of one layer, with this many of its experts."""
        queries, kv = self.heads * self.head_size, self.kv_heads * self.head_size
        found = {
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (kv, self.hidden),
            "self_attn.v_proj": (kv, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
        }
        for mlp in [f"mlp.experts.{index}" for index in range(experts)] or ["mlp"]:
            found |= dict.fromkeys((f"{mlp}.gate_proj", f"{mlp}.up_proj"), (self.mlp, self.hidden))
            found[f"{mlp}.down_proj"] = self.hidden, self.mlp
        return found | ({"mlp.gate": (self.experts, self.hidden)} if self.experts else {})

    @property
    def layer_weights(self) -> int:
        return self.layers * sum(map(math.prod, self.matrices(self.experts).values()))

    @property
    def active_weights(self) -> int:
        """The layers' weights that one token uses."""
        return self.layers * sum(map(math.prod, self.matrices(self.choices).values()))

    def kv_bytes(self, tokens: float) -> float:
        """In one layer. Every type that is measured has 2 bytes."""
        return 2 * tokens * 2 * self.kv_heads * self.head_size

    @property
    def decode_bytes(self) -> float:
        """What the mean step of one request must read of a 16-bit model. Of the embedding, that is only a row."""
        context = self.input_len + self.output_len / 2
        return 2 * (self.active_weights + self.vocabulary * self.hidden) + self.layers * self.kv_bytes(context)

    @property
    def prefill_flops(self) -> float:
        """The products, the causal half of attention, and the logits of one token."""
        attention = self.layers * 2 * self.prefill_len**2 * self.heads * self.head_size
        return 2 * self.active_weights * self.prefill_len + attention + 2 * self.vocabulary * self.hidden


_LLAMA = Shape(
    *(32, 4096, 14336, 32, 8, 128, 128256),
    batch=64,
    input_len=128,
    output_len=128,
    prefill_len=4096,
    attention_len=2048,
    copy_bytes=2 << 30,
)
_TINY = Shape(
    *(2, 256, 384, 4, 2, 64, 512),
    batch=4,
    input_len=16,
    output_len=48,
    prefill_len=128,
    attention_len=64,
    copy_bytes=1 << 20,
)
SHAPES = {
    "llama-3-8b": _LLAMA,
    "qwen3-30b-a3b": replace(
        _LLAMA, layers=48, hidden=2048, mlp=768, kv_heads=4, vocabulary=151936, experts=128, choices=8
    ),
    "tiny": _TINY,
    "tiny-experts": replace(_TINY, mlp=128, experts=4, choices=2),
}
