"""What the decoder needs to know about a model. The defaults are Llama's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from phalanx.errors import ConfigError
from phalanx.kernels.experts import Scoring
from phalanx.shard.models.rope import Rope


@dataclass(frozen=True)
class Names:
    """A checkpoint's modules. All but `output` follow `base`, and a layer's also follow `layers` and a number."""

    base: str = "model."
    other_bases: tuple[str, ...] = ()
    unused: str = ""
    """A pattern for the tensors of a part that we leave out."""
    embedding: str = "embed_tokens"
    embedding_tensors: tuple[str, ...] = ("weight",)
    """Its table, and that of the added rows if there are any."""
    positions: str = ""
    final_norm: str = "norm"
    output: str = "lm_head"
    layers: str = "layers"

    attention_norm: str = "input_layernorm"
    """Empty, as `mlp_norm` may be, if the block takes the residual as it is."""
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """A module each for queries, keys and values, or one that holds them in that order."""
    head_norms: tuple[str, ...] = ()
    """The norms of each query head and each key head, if there are any."""
    wide_norms: tuple[str, ...] = ()
    """Likewise of all the queries together, and of all the keys."""
    sinks: str = ""
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    """The gate and the rest, or one that holds all."""
    down: str = "mlp.down_proj"
    after_norms: tuple[str, ...] = ()
    """The norms of the attention's output and of the MLP's, if there are any."""


@dataclass(frozen=True)
class ExpertNames:
    """A layer's modules in one layout of a checkpoint. {} stands for an expert's number."""

    router: str
    up: tuple[str, ...]
    down: str
    stacked: bool = False
    """Whether each tensor holds every expert."""
    interleaved: bool = False
    """Whether the rows of the gate and of the rest alternate."""
    transposed: bool = False


STACKED_EXPERTS = ExpertNames("mlp.gate", ("mlp.experts.gate_up_proj",), "mlp.experts.down_proj", stacked=True)
"""As transformers 5 holds them."""


@dataclass(frozen=True)
class MixtureShape:
    count: int
    choices: int
    width: int
    layouts: tuple[ExpertNames, ...]
    scoring: Scoring = "chosen"
    dense_layers: frozenset[int] = frozenset()
    shared: ExpertNames | None = None
    shared_width: int = 0

    def __post_init__(self) -> None:
        sizes = self.count, self.choices, self.width
        if not all(isinstance(size, int) and size > 0 for size in sizes) or self.choices > self.count:
            raise ConfigError(
                f"The model's config.json has each token choose {self.choices!r} of {self.count!r} experts "
                f"of width {self.width!r}."
            )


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
    added_rows: int = 0
    """Embeddings past the end of the vocabulary, for tokens that the model reads and never writes."""
    guessing_layers: int = 0
    """Layers that a checkpoint may have after the last, for multi-token prediction. They are not loaded."""
    gate_is_last: bool = False
    """Whether the gate is the second half of a fused projection."""
    learned_positions: int = 0
    """The rows of an embedding of positions."""
    layer_norm: bool = False
    """Rather than RMS norm."""
    norm_offset: float = 0
    """What is added to the weights of norms."""
    activation: tuple[str, tuple[float, ...]] = ("silu_gate", ())
    """The MLP's op, and its settings."""
    experts: MixtureShape | None = None
    window_rope: Rope | None = None
    """That of the layers with a window, if they have their own."""
    embedding_scale: float = 1
    block_scale: float = 1
    """What each block's output is multiplied by."""
    logit_scale: float = 1
    logit_cap: float = 0
    score_cap: float = 0
    """The caps of `Ops.scale`, for logits and for attention's scores."""
    foreign_config: Mapping[str, Any] | None = None
    """The config.json, if transformers' code runs the model. Little but the sizes of attention then counts."""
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
