"""How a model turns a text into a vector or a score, as its sentence-transformers folder or its config says."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
ACTIVATIONS = ("identity", "tanh", "sigmoid", "relu", "gelu", "silu")


@dataclass(frozen=True)
class DenseModule:
    """`activation(linear(x))`, plus `x` if `has_residual`, or `residual(x)` if the two widths differ too."""

    folder: str
    """Within the model's, such as `2_Dense`. Its model.safetensors or pytorch_model.bin has `linear.weight`,
    `linear.bias` and `residual.weight`."""
    inputs: int
    outputs: int
    has_bias: bool = True
    activation: str = "tanh"
    """One of `ACTIVATIONS`."""
    has_residual: bool = False


@dataclass(frozen=True)
class Pooling:
    """Shards compute `modes`, `dense` and `head`, in that order. The frontend does the rest."""

    task: str
    """embed or score"""
    width: int
    """How many numbers the shards give for one input."""
    modes: tuple[str, ...] = ("mean",)
    """Of `MODES`. Their vectors are joined in this order."""
    is_encoder: bool = False
    dense: tuple[DenseModule, ...] = ()
    head: str = ""
    """`classifier` is the checkpoint's own, with `width` labels. `tokens` is the logit of `true_token_id`, less that of
    `false_token_id` if there is one. Empty for neither."""
    true_token_id: int | None = None
    false_token_id: int | None = None
    activation: str = "identity"
    """Of a score. One of `ACTIVATIONS`."""
    normalize: bool = False
    """Whether a vector is scaled to unit length, unless the call says otherwise."""
    dimensions: int | None = None
    """Where a vector is cut, unless the call says otherwise."""
    matryoshka_dimensions: tuple[int, ...] = ()
    """The lengths that a call may ask for. Empty if the model names none."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    """By name. A prompt goes before the text, with no separator."""
    default_prompt_name: str | None = None
    include_prompt: bool = True
    """If not, a prompt's tokens are attended to but not pooled."""
    max_length: int | None = None
    """The most tokens in an input, with the special ones. `Model.max_positions` is no higher."""
    lower_case: bool = False

    def to_json(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)

    @classmethod
    def from_json(cls, text: str) -> "Pooling":
        found = json.loads(text)
        found["dense"] = [DenseModule(**module) for module in found["dense"]]
        return cls(**{name: tuple(value) if isinstance(value, list) else value for name, value in found.items()})
