"""What the decoder needs to know about a model. The defaults are Llama's."""

from dataclasses import dataclass

from phalanx.errors import ConfigError
from phalanx.shard.models.rope import Rope


@dataclass(frozen=True)
class Names:
    """A checkpoint's modules. All but `output` follow `base`, and a layer's also follow `layers` and a number."""

    base: str = "model."
    embedding: str = "embed_tokens"
    positions: str = ""
    final_norm: str = "norm"
    output: str = "lm_head"
    layers: str = "layers"

    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """A module each for queries, keys and values, or one that holds them in that order."""
    head_norms: tuple[str, ...] = ()
    """The norms of each query head and each key head, if there are any."""
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    """The gate and the rest, or one that holds all."""
    down: str = "mlp.down_proj"


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden_size: int
    mlp_size: int
    query_heads: int
    kv_heads: int
    head_size: int
    embedding_rows: int
    norm_eps: float
    rope: Rope
    tied_embeddings: bool
    qkv_bias: bool
    attention_out_bias: bool
    mlp_bias: bool
    names: Names = Names()
    windows: tuple[int, ...] = ()
    """For each layer, the positions that a token sees, or 0 for all."""
    scales: tuple[float, ...] = ()
    """For each layer, what attention scores are multiplied by, if not by head_size ** -0.5."""
    learned_positions: int = 0
    """The rows of an embedding of positions."""
    layer_norm: bool = False
    """Rather than RMS norm."""
    gated: bool = True
    """Whether the MLP has a SiLU gate, rather than a GELU."""
    interleaved_qkv: bool = False
    """Whether a fused projection has each KV group's queries, key and value together."""
    transposed: bool = False
    """Whether layers' matrices are stored as [inputs, outputs]."""

    def __post_init__(self) -> None:
        for name in ("layers", "hidden_size", "mlp_size", "query_heads", "kv_heads", "head_size", "embedding_rows"):
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise ConfigError(f"The model's config.json gives {value!r} for its {name.replace('_', ' ')}.")
        if self.query_heads % self.kv_heads:
            raise ConfigError(f"The model's {self.query_heads} heads do not divide among {self.kv_heads} KV heads.")
        if self.head_size % 2:
            raise ConfigError(f"The model's heads have the odd size {self.head_size}, which is not supported.")
