"""What the decoder needs to know about a model. The defaults are Llama's."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from phalanx.errors import ConfigError
from phalanx.kernels.checks.subject import Subject
from phalanx.kernels.experts import Scoring
from phalanx.shard.models.blocks import LayerInputs, Sublayer
from phalanx.shard.models.mixers import MixerSpec
from phalanx.shard.models.rope import Rope

if TYPE_CHECKING:
    from phalanx.shard.models.load import WeightReader


def check_sizes(**sizes: object) -> None:
    for name, value in sizes.items():
        if not isinstance(value, int) or value < 1:
            raise ConfigError(f"The model's config.json gives {value!r} for its {name.replace('_', ' ')}.")


@dataclass(frozen=True)
class Names:
    """A checkpoint's modules, apart from a mixer's, which its spec names.

    Every name but `output` follows the prefix `base`. A layer's names also follow `layers` and the layer's index.
    """

    base: str = "model."
    other_bases: tuple[str, ...] = ()
    unused: str = ""
    """A pattern for the tensors of a part that we leave out."""
    embedding: str = "embed_tokens"
    embedding_tensors: tuple[str, ...] = ("weight",)
    """The embedding's table, and the table of `Architecture.added_rows` if there are any."""
    positions: str = ""
    final_norm: str = "norm"
    output: str = "lm_head"
    layers: str = "layers"
    other_layers: tuple[str, ...] = ()
    """What some checkpoints have in place of `layers`."""

    mixer_norm: str = "input_layernorm"
    """This and `mlp_norm` are empty if that part of a layer takes the residual with no norm."""
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    """The gate and the up projection, or one module that holds both."""
    down: str = "mlp.down_proj"
    after_norms: tuple[str, str] = ("", "")
    """The norms of the mixer's output and of the MLP's output, if the model has them."""


@dataclass(frozen=True)
class ExpertNames:
    """A layer's modules in one layout of a checkpoint. {} stands for an expert's number."""

    router: str
    """Empty for a shared expert that has no gate."""
    up: tuple[str, ...]
    down: str
    stacked: bool = False
    """Whether each tensor holds every expert."""
    interleaved: bool = False
    """Whether the rows of the gate and of the up projection alternate."""
    transposed: bool = False
    """Whether stacked matrices are stored as [experts, inputs, outputs]."""
    choice_bias: str = ""
    """The bias of a `BiasedChoice`, if it is not the router's e_score_correction_bias."""


STACKED_EXPERTS = ExpertNames("mlp.gate", ("mlp.experts.gate_up_proj",), "mlp.experts.down_proj", stacked=True)
"""The layout that transformers 5 saves."""


@dataclass(frozen=True)
class MlpShape:
    width: int

    def __post_init__(self) -> None:
        check_sizes(mlp_size=self.width)


@dataclass(frozen=True)
class BiasedChoice:
    """The settings of a `BiasedScoring`, apart from the bias, which the checkpoint has."""

    groups: int
    kept_groups: int
    renormalises: bool
    factor: float

    def check(self, count: int, choices: int) -> None:
        check_sizes(groups_of_experts=self.groups, kept_groups_of_experts=self.kept_groups)
        if count % self.groups or self.kept_groups > self.groups or choices > count // self.groups * self.kept_groups:
            raise ConfigError(
                f"The model's config.json has each token choose {choices} of {count} experts "
                f"from {self.kept_groups} of {self.groups} equal groups."
            )


@dataclass(frozen=True)
class MixtureShape:
    count: int
    choices: int
    width: int
    layouts: tuple[ExpertNames, ...]
    scoring: Scoring | BiasedChoice = "chosen"
    shared: ExpertNames | None = None
    shared_width: int = 0
    latent_width: int = 0
    """The width of the routed experts' input and output, if it is not the hidden size."""
    latent: tuple[str, str] = ("", "")
    """The projections to that width and back."""

    def __post_init__(self) -> None:
        sizes = self.count, self.choices, self.width
        if not all(isinstance(size, int) and size > 0 for size in sizes) or self.choices > self.count:
            raise ConfigError(
                f"The model's config.json has each token choose {self.choices!r} of {self.count!r} experts "
                f"of width {self.width!r}."
            )
        if self.shared_width:
            check_sizes(shared_expert_size=self.shared_width)
        if self.latent_width:
            check_sizes(latent_size=self.latent_width)
        if isinstance(self.scoring, BiasedChoice):
            self.scoring.check(self.count, self.choices)


@dataclass(frozen=True)
class LayerSpec:
    """A layer runs its mixer and then its MLP. Either may be absent."""

    mixer: MixerSpec | None
    mlp: MlpShape | MixtureShape | None

    def times(self, count: int) -> tuple["LayerSpec", ...]:
        check_sizes(layers=count)
        return (self,) * count


@dataclass(frozen=True)
class PredictionHeadSpec:
    """A multi-token prediction head. Its layers are numbered on from the model's.

    The names of its other modules are whole. {first} and {last} stand for the prefixes of its first and last layer.
    """

    layers: tuple[LayerSpec, ...]
    """The first has attention, and no other has a mixer."""
    stored_layers: str = ""
    """The module that holds these layers, from 0. Empty if they follow the model's in its own list."""
    embedding_norm: str = "{first}enorm"
    hidden_norm: str = "{first}hnorm"
    projection: str = "{first}eh_proj"
    final_norm: str = "{last}shared_head.norm"


@dataclass(frozen=True)
class EncoderSpec:
    """What an encoder has in place of mixers. Every layer attends over the whole sequence, before its MLP."""

    heads: int
    token_types: int
    first_position: int
    """The row of the position embedding that a sequence's first token takes."""
    classifier: tuple[str, str]
    """The whole names of a sequence classifier's modules: the one before its tanh, and the one after."""


class Extension(Protocol):
    """The parts of a model that only its family has. Their code stays with that family."""

    def extend(self, reader: "WeightReader", layer: int, sublayers: Sequence[Sublayer]) -> list[Sublayer]:
        """What a layer runs in place of the sublayers that its `LayerSpec` gives."""

    def load_inputs(self, reader: "WeightReader") -> LayerInputs | None: ...

    def add_trials(self, subject: Subject) -> Subject:
        """Adds what the kernel self-check must try for these parts."""


@dataclass(frozen=True)
class Architecture:
    layers: tuple[LayerSpec, ...]
    hidden_size: int
    embedding_rows: int
    norm_eps: float
    rope: Rope
    tied_embeddings: bool
    mlp_bias: bool = False
    names: Names = Names()
    added_rows: int = 0
    """Embeddings past the end of the vocabulary, for tokens that the model reads and never writes."""
    draft_layers: int = 0
    """Layers that a checkpoint may have after the last, for multi-token prediction. They need not be read."""
    head: PredictionHeadSpec | str = "Phalanx has no prediction head for this model."
    """The head that a checkpoint may have, or else the reason why none can be loaded."""
    deepstack_layers: int = 0
    """The first layers, after each of which an image's tokens get further features from the tower."""
    gate_is_last: bool = False
    """Whether the gate is the second half of a fused projection."""
    learned_positions: int = 0
    """The rows of the position embedding, if the model has one."""
    layer_norm: bool = False
    """Whether norms are layer norms, not RMS norms."""
    norm_offset: float = 0
    """A constant that is added to the weights of norms."""
    activation: tuple[str, tuple[float, ...]] = ("silu_gate", ())
    """The MLP's op, and its settings."""
    reads_experts: bool = False
    """Whether the family reads the config's settings for experts, even if they leave every layer dense."""
    embedding_scale: float = 1
    residual_scale: float = 1
    """The factor of each mixer's and each MLP's output, before that is added to the residual."""
    logit_scale: float = 1
    logit_cap: float = 0
    """See `Ops.scale`."""
    foreign_config: Mapping[str, Any] | None = None
    """The config.json, if transformers' code runs the model. Few fields but the mixers' sizes are then used."""
    transposed: bool = False
    """Whether layers' matrices are stored as [inputs, outputs]."""
    extension: Extension | None = None
    encoder: EncoderSpec | None = None

    def __post_init__(self) -> None:
        check_sizes(hidden_size=self.hidden_size, embedding_rows=self.embedding_rows)

    @property
    def mixers(self) -> dict[int, MixerSpec]:
        """By the index of their layer."""
        return {index: layer.mixer for index, layer in enumerate(self.layers) if layer.mixer}

    @property
    def head_mlp(self) -> MlpShape | MixtureShape | None:
        """A prediction head has the mixture of experts if any layer has it, and otherwise the last layer's MLP."""
        mixtures = (layer.mlp for layer in self.layers if isinstance(layer.mlp, MixtureShape))
        return next(mixtures, self.layers[-1].mlp)

    def with_mixers(self, **fields: Any) -> "Architecture":
        """Sets fields of every mixer's spec. A list gives one value for each layer."""
        layers = list(self.layers)
        for index, mixer in self.mixers.items():
            own = {name: value[index] if isinstance(value, list) else value for name, value in fields.items()}
            layers[index] = replace(layers[index], mixer=replace(mixer, **own))  # type: ignore[type-var]
        return replace(self, layers=tuple(layers))

    def with_mixer_in(self, chosen: Sequence[bool], mixer: MixerSpec) -> "Architecture":
        """Replaces the mixer of each layer for which `chosen` is true."""
        pairs = zip(self.layers, chosen, strict=True)
        return replace(self, layers=tuple(replace(layer, mixer=mixer) if is_in else layer for layer, is_in in pairs))

    def with_experts(self, experts: MixtureShape, dense: Container[int] = ()) -> "Architecture":
        """Puts the mixture in place of every MLP, except in the `dense` layers."""
        layers = (layer if index in dense else replace(layer, mlp=experts) for index, layer in enumerate(self.layers))
        return replace(self, layers=tuple(layers), reads_experts=True)
