"""What the decoder needs to know about a model."""

from dataclasses import dataclass

from phalanx.errors import ConfigError
from phalanx.shard.models.rope import Rope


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
    attention_bias: bool
    mlp_bias: bool

    def __post_init__(self) -> None:
        if self.query_heads % self.kv_heads:
            raise ConfigError(f"The model's {self.query_heads} heads do not divide among {self.kv_heads} KV heads.")
