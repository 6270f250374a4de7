"""How a model turns a text into a vector or a score, as its sentence-transformers folder or its config says."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

from phalanx.errors import ConfigError
from phalanx.formats import hub, rope_config

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
ACTIVATIONS = ("identity", "tanh", "sigmoid", "relu", "gelu", "silu")
ENCODERS = ("bert", "roberta", "xlm-roberta", "camembert")
MODULES = "modules.json"
_MODE_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
"""The older spelling of each of `MODES`, after `pooling_mode_`."""
_VLLM_MODES = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
_TRANSFORMER_FILES = ("bert", "roberta", "camembert", "xlm-roberta")
_TRANSFORMER_LACKS = (
    *("processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path"),
    *("model_kwargs", "processor_kwargs", "config_kwargs", "model_args", "tokenizer_args", "config_args"),
)
_ENTRY_CLASSES = {"AutoModel", "AutoModelForSequenceClassification"}
_VECTOR = "sentence_embedding"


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
    padding_token_id: int | None = None
    """A decoder's classifier reads the last token that is not this one, as in transformers."""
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
    uses_chat_template: bool = False
    """Whether an input is rendered as a user's message, and a pair as messages with the roles query and document."""

    def to_json(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)

    @classmethod
    def from_json(cls, text: str) -> "Pooling":
        found = json.loads(text)
        found["dense"] = [DenseModule(**module) for module in found["dense"]]
        found |= {name: tuple(value) for name, value in found.items() if isinstance(value, list)}
        return cls(**found)


@dataclass(frozen=True)
class PoolingFlags:
    """vLLM's flags."""

    runner: str = "auto"
    convert: str = "auto"
    task: str = "auto"
    pooler_config: Mapping[str, Any] = field(default_factory=dict)

    @property
    def wanted(self) -> str:
        """generate, embed, classify, pooling for either of those two, or auto"""
        of_task = {"embedding": "embed", "score": "pooling"}.get(self.task, self.task)
        asked = {self.runner, self.convert, of_task} - {"auto", "none"}
        if len(kinds := asked - {"pooling"}) > 1 or ("generate" in asked and len(asked) > 1):
            raise ConfigError(f"--runner, --convert and --task ask for {' and '.join(sorted(asked))}; keep one.")
        return min(kinds or asked or {"auto"})


def read_pooling(
    source: str,
    revision: str | None,
    config: Mapping[str, Any],
    flags: PoolingFlags,
    token_id: Callable[[str], int | None],
) -> Pooling | None:
    """None if the model generates. `config` is the language model's, and `source` is what to give `hub.fetch`."""
    is_encoder, wanted = config.get("model_type") in ENCODERS, flags.wanted
    if wanted == "generate" and is_encoder:
        raise ConfigError(f"A {config['model_type']} model is an encoder, and cannot generate; use --runner pooling.")
    folder = _SentenceFolder(source, revision)
    has_classifier = "ForSequenceClassification" in str(config.get("architectures"))
    may_generate = wanted == "auto" and not (is_encoder or has_classifier)
    modules = [] if wanted == "generate" or (may_generate and not folder.has_modules()) else folder.modules()
    if wanted == "generate" or (may_generate and len(modules) < 2):
        if flags.pooler_config:
            raise ConfigError("--pooler-config is for a model that pools; add --runner pooling, or leave it out.")
        return None
    if not is_encoder and config.get("is_causal") is False:
        raise ConfigError("The model's config.json turns is_causal off, and Phalanx runs a decoder only causally.")
    # Such code often makes a decoder attend both ways, with the same class name and the same tensors.
    if modules and isinstance(code := config.get("auto_map"), dict) and not _ENTRY_CLASSES.isdisjoint(code):
        raise ConfigError(
            "The model's config.json has an auto_map, and so sentence-transformers runs the model's own code. If that "
            f"code computes what transformers' {config.get('model_type')} does, add "
            """--hf-overrides '{"auto_map": null}'. To generate text, add --runner generate."""
        )

    width = _count(config.get("hidden_size", config.get("n_embd")), "config.json", "hidden_size")
    pooling = Pooling("embed", width, ("mean",) if is_encoder else ("lasttoken",), is_encoder)
    if len(modules) > 1:
        pooling = _follow(modules[1:], pooling, folder)
    elif wanted == "classify" or (has_classifier and wanted != "embed") or flags.task == "score":
        pooling = _with_head(pooling, config, has_classifier, token_id)
    if wanted in ("embed", "classify") and (pooling.task == "embed") != (wanted == "embed"):
        raise ConfigError(
            f"The flags ask to {wanted}, and the model's files describe one that can only {pooling.task}."
        )
    return _override(_with_settings(pooling, config, folder, bool(modules)), flags.pooler_config, config)


class _SentenceFolder:
    def __init__(self, source: str, revision: str | None) -> None:
        self._source, self._revision = source, revision

    def read(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        return hub.read_json(path) if (path := hub.fetch(self._source, self._revision, name)) else {}

    def has_modules(self) -> bool:
        """Other programs may write a file of that name too."""
        path = hub.fetch(self._source, self._revision, MODULES)
        try:
            return bool(path and b"sentence_transformers." in path.read_bytes())
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None

    def modules(self) -> list[tuple[str, str]]:
        """The class and the folder of each."""
        if not (path := hub.fetch(self._source, self._revision, MODULES)):
            return []
        try:
            listed = [(entry["type"] + "", PurePosixPath(entry["path"])) for entry in json.loads(path.read_bytes())]
        except (OSError, ValueError, RecursionError, TypeError, KeyError) as error:
            raise ConfigError(f"{path} must be a list of modules, each with a type and a path ({error}).") from None
        for kind, folder in listed:
            if not kind.startswith("sentence_transformers."):
                raise ConfigError(f"{path} has the module {kind:.80}, which is the model's own code.")
            if folder.is_absolute() or ".." in folder.parts:
                raise ConfigError(f"{path} has the path {folder}, which leaves the model's folder.")
        modules = [(kind.rpartition(".")[2], str(folder)) for kind, folder in listed]
        if modules[:1] != [("Transformer", ".")]:
            raise ConfigError(f"{path} must start with a Transformer module whose files are beside it.")
        return modules


def _follow(modules: list[tuple[str, str]], pooling: Pooling, folder: _SentenceFolder) -> Pooling:
    """Applies the modules after the Transformer."""
    modules = [module for module in modules if module[0] != "Dropout"]
    kinds = [kind for kind, _ in modules]
    usual = ["Pooling", *["Dense"] * kinds.count("Dense"), *["Normalize"] * ("Normalize" in kinds)]
    if kinds not in (usual, ["LogitScore"]):
        raise ConfigError(
            f"The model's {MODULES} has the modules {', '.join(kinds):.200}. After the Transformer, Phalanx runs "
            "Pooling, any Dense modules and Normalize, in that order, or else LogitScore."
        )
    for kind, path in modules:
        settings = folder.read(file := f"{path}/config.json")
        if kind == "Normalize":
            _check_ends(settings, file, _VECTOR)
            pooling = replace(pooling, normalize=True)
            continue
        if not settings:
            raise ConfigError(f"The model's {MODULES} has a {kind} module, and {file} is missing or empty.")
        if kind == "Pooling":
            modes, includes = _read_modes(settings, file), _switch(settings, "include_prompt", True, file)
            pooling = replace(pooling, modes=modes, width=pooling.width * len(modes), include_prompt=includes)
        elif kind == "Dense":
            dense = _read_dense(settings, path, pooling.width)
            task = "score" if settings.get("module_output_name") == "scores" else "embed"
            pooling = replace(pooling, task=task, dense=(*pooling.dense, dense), width=dense.outputs)
        else:
            true, false = (
                _count(settings.get("true_token_id"), file, "true_token_id", 0),
                settings.get("false_token_id"),
            )
            false = None if false is None else _count(false, file, "false_token_id", 0)
            pooling = replace(pooling, task="score", head="tokens", width=1, true_token_id=true, false_token_id=false)
    return pooling


def _read_modes(settings: Mapping[str, Any], file: str) -> tuple[str, ...]:
    flags = zip(MODES, _MODE_FLAGS, strict=True)
    given = settings.get("pooling_mode") or [
        mode for mode, flag in flags if _switch(settings, f"pooling_mode_{flag}", False, file)
    ]
    modes = tuple(given or ["mean"]) if isinstance(given, list) else (given,)
    if not all(mode in MODES for mode in modes):
        raise ConfigError(f"The model's {file} has the pooling_mode {given!r:.80}; choose from {', '.join(MODES)}.")
    return modes


def _read_dense(settings: Mapping[str, Any], path: str, width: int) -> DenseModule:
    file = f"{path}/config.json"
    if (inputs := settings.get("in_features")) != width:
        raise ConfigError(f"The model's {file} has in_features {inputs!r:.40}, and the module before it gives {width}.")
    _check_ends(settings, file, _VECTOR, "scores")
    return DenseModule(
        path,
        width,
        _count(settings.get("out_features"), file, "out_features"),
        _switch(settings, "bias", True, file),
        _read_activation(settings.get("activation_function", "torch.nn.Tanh"), file),
        _switch(settings, "use_residual", False, file),
    )


def _check_ends(settings: Mapping[str, Any], file: str, *outputs: str) -> None:
    takes, gives = (settings.get(f"module_{end}_name") or _VECTOR for end in ("input", "output"))
    if takes != _VECTOR or gives not in outputs:
        raise ConfigError(f"The model's {file} has a module_input_name or module_output_name other than {_VECTOR}.")


def _read_activation(given: Any, file: str) -> str:
    """From the path of a class of torch's."""
    if not str(given).startswith("torch.") or (name := str(given).rpartition(".")[2].lower()) not in ACTIVATIONS:
        raise ConfigError(f"The model's {file} has the activation {given!r:.80}; Phalanx has {', '.join(ACTIVATIONS)}.")
    return name


def _with_head(
    pooling: Pooling, config: Mapping[str, Any], has_classifier: bool, token_id: Callable[[str], int | None]
) -> Pooling:
    """`classifier_from_token` is vLLM's setting, which lists the word for false first."""
    words = config.get("classifier_from_token")
    if has_classifier and not words:
        labels = len(named) if isinstance(named := config.get("id2label"), dict) else config.get("num_labels", 2)
        modes = ("cls",) if pooling.is_encoder else ("lasttoken",)
        width = _count(labels, "config.json", "num_labels")
        padding = None if pooling.is_encoder else config.get("pad_token_id")
        return replace(pooling, task="score", head="classifier", modes=modes, width=width, padding_token_id=padding)
    if pooling.is_encoder:
        return pooling
    words = words or ["no", "yes"]
    if not (isinstance(words, list) and len(words) <= 2 and all(isinstance(word, str) for word in words)):
        raise ConfigError(f"classifier_from_token is {words!r:.80}; it must be the tokens for false and for true.")
    if missing := [word for word in words if token_id(word) is None]:
        raise ConfigError(f"The model has no classifier, and no token {missing[0]!r:.40} whose logit could be a score.")
    false = token_id(words[0]) if len(words) == 2 else None
    return replace(
        pooling, task="score", head="tokens", width=1, true_token_id=token_id(words[-1]), false_token_id=false
    )


def _with_settings(pooling: Pooling, config: Mapping[str, Any], folder: _SentenceFolder, has_modules: bool) -> Pooling:
    """Adds what the files beside modules.json say."""
    file = "config_sentence_transformers.json"
    whole = folder.read(file) if has_modules else {}
    if (kind := whole.get("model_type") or "CrossEncoder") not in ("SentenceTransformer", "CrossEncoder"):
        raise ConfigError(f"The model's {file} has the model_type {kind!r:.40}, which gives no single dense vector.")
    prompts, default = whole.get("prompts") or {}, whole.get("default_prompt_name")
    if not (isinstance(prompts, dict) and all(isinstance(text, str | None) for text in prompts.values())):
        raise ConfigError(f"The model's {file} must have prompts as an object of strings.")
    if default not in (None, *prompts):
        raise ConfigError(f"The model's {file} has the default_prompt_name {default!r:.40}, and no such prompt.")
    pooling = replace(
        pooling, prompts={name: text or "" for name, text in prompts.items()}, default_prompt_name=default
    )

    if pooling.task == "score":
        newer = inner.get("activation_fn") if isinstance(inner := config.get("sentence_transformers"), dict) else None
        given = whole.get("activation_fn") or newer or config.get("sbert_ce_default_activation_function")
        usual = "sigmoid" if pooling.width == 1 else "identity"
        pooling = replace(pooling, activation=_read_activation(given, "config") if given else usual)
    else:
        cut, lengths = whole.get("truncate_dim"), config.get("matryoshka_dimensions") or []
        lengths = lengths if isinstance(lengths, list) else [lengths]
        pooling = replace(
            pooling,
            dimensions=None if cut is None else min(_count(cut, file, "truncate_dim"), pooling.width),
            matryoshka_dimensions=tuple(_count(each, "config.json", "matryoshka_dimensions") for each in lengths),
        )
    for token in (pooling.true_token_id, pooling.false_token_id):
        if token is not None and (pooling.is_encoder or token >= config["vocab_size"]):
            raise ConfigError(f"The model scores by the logit of token {token}, which it does not compute.")
    return _with_input_settings(pooling, config, folder, has_modules)


def _with_input_settings(
    pooling: Pooling, config: Mapping[str, Any], folder: _SentenceFolder, has_modules: bool
) -> Pooling:
    file, own = "", dict[str, Any]()
    for family in _TRANSFORMER_FILES if has_modules else ():
        if own := folder.read(file := f"sentence_{family}_config.json"):
            break
    for name in _TRANSFORMER_LACKS:
        if own.get(name):
            raise ConfigError(f"The model's {file} sets {name}, which is not supported.")
    kinds = kinds if isinstance(kinds := own.get("modality_config"), dict) else {}
    output = "logits" if pooling.head else "last_hidden_state"
    for kind in kinds.keys() & {"text", "message"}:
        call = kinds[kind] if isinstance(kinds[kind], dict) else {}
        if (call.get("method", "forward"), call.get("method_output_name", output)) != ("forward", output):
            raise ConfigError(f"The model's {file} has a modality_config that takes another output than {output}.")
    limit = _positions(config)
    if (given := own.get("max_seq_length")) is not None:
        limit = min(limit, _count(given, file, "max_seq_length", 2))
    elif has_modules or pooling.is_encoder:
        # transformers writes 1e30 for a tokenizer with no limit.
        given = folder.read("tokenizer_config.json").get("model_max_length")
        limit = int(min(limit, given)) if isinstance(given, int | float) and given >= 2 else limit
    return replace(
        pooling,
        max_length=limit,
        lower_case=_switch(own, "do_lower_case", False, file),
        uses_chat_template="message" in kinds,
    )


def _positions(config: Mapping[str, Any]) -> int:
    if (family := config.get("model_type")) not in ENCODERS:
        return rope_config.max_positions(config)
    # RoBERTa's positions start after its padding token's id.
    skipped = 0 if family == "bert" else _count(config.get("pad_token_id", 1), "config.json", "pad_token_id", 0) + 1
    rows = config.get("max_position_embeddings", 512)
    return _count(rows, "config.json", "max_position_embeddings", skipped + 2) - skipped


def _override(pooling: Pooling, given: Mapping[str, Any], config: Mapping[str, Any]) -> Pooling:
    """Applies --pooler-config, in the spellings of several versions of vLLM."""
    embeds = pooling.task == "embed"
    for name, value in given.items():
        match name, value:
            case (_, None) | ("enable_chunked_processing", False):
                pass
            case "task", "embed" | "classify" | "score" if (value == "embed") == embeds:
                pass
            case "pooling_type" | "seq_pooling_type", str() if mode := _VLLM_MODES.get(value.upper()):
                if (mode,) != pooling.modes and (pooling.head or len(pooling.modes) > 1):
                    raise ConfigError(f"--pooler-config sets {name}, and this model needs {', '.join(pooling.modes)}.")
                pooling = replace(pooling, modes=(mode,))
            case "use_activation" | "normalize", bool() if embeds:
                pooling = replace(pooling, normalize=value)
            case "use_activation" | "activation" | "softmax", bool() if not embeds:
                pooling = pooling if value else replace(pooling, activation="identity")
            case "normalize" | "activation" | "softmax", False:
                pass
            case "dimensions", int() if embeds and 1 <= value <= pooling.width:
                pooling = replace(pooling, dimensions=value)
            case "max_embed_len", int() if 2 <= value <= _positions(config):
                pooling = replace(pooling, max_length=value)
            case _:
                raise ConfigError(
                    f"--pooler-config sets {name} to {json.dumps(value):.40}, which is not supported for this model. "
                    f"It takes pooling_type ({', '.join(_VLLM_MODES)}), use_activation, max_embed_len (up to "
                    f"{_positions(config):,}){f' and dimensions (up to {pooling.width:,})' * embeds}."
                )
    return pooling


def _count(value: Any, file: str, name: str, least: int = 1) -> int:
    if type(value) is not int or value < least:
        raise ConfigError(f"The model's {file} has {value!r:.40} for {name}; it must be an integer, {least} or more.")
    return value


def _switch(settings: Mapping[str, Any], name: str, default: bool, file: str) -> bool:
    if (value := settings.get(name)) not in (None, False, True):
        raise ConfigError(f"The model's {file} has {value!r:.40} for {name}; it must be true or false.")
    return default if value is None else bool(value)
