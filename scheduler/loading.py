"""Loads what the scheduler needs of a model: its configs, its tokenizer and its adapters."""

import copy
import hashlib
import json
import os
import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from phalanx.errors import ConfigError, InvalidRequestError
from phalanx.formats import hub, peft, rope_config
from phalanx.formats.peft import Adapter
from phalanx.formats.quantization_config import with_quantization
from phalanx.formats.sentence_model import MODULES, Pooling, PoolingFlags, read_pooling
from phalanx.formats.text_config import text_config
from phalanx.host.encodings import decode_text
from phalanx.protos import inference_pb2
from phalanx.scheduler.config import Config, ModelConfig
from phalanx.scheduler.images.side_files import check_side, find_side
from phalanx.scheduler.model import DraftModel, Model
from phalanx.scheduler.sampling import Sampling
from phalanx.scheduler.text.conversation import Conversation, Message
from phalanx.scheduler.text.tokenizer import Tokenizer
from phalanx.scheduler.text.tokenizer_files import VOCABULARIES, load_tokenizer
from phalanx.scheduler.text.tools import gpt_oss
from phalanx.vision.side import ImageSide

_LONGEST_ADAPTER_NAME = 256
_PROVENANCE = ("_name_or_path", "transformers_version")
_OTHER_DRAFTERS = ("eagle", "medusa", "speculator", "dflash", "assistant")
"""Words in the class names of drafters that read the main model's hidden states."""
_SAMPLING_DEFAULTS = {
    "max_new_tokens": "max_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
}
_ONLY_BY_FLAG = {name: name for name in ("max_tokens", "presence_penalty", "frequency_penalty")}


class AdapterFiles(NamedTuple):
    source: str
    revision: str | None


class ModelFiles(NamedTuple):
    name: str
    source: str
    """What to give `hub.fetch`."""
    revision: str | None
    folder: Path
    as_written: dict[str, Any]
    """config.json, with the overrides and with all of the quantisation settings."""
    config: dict[str, Any]
    """The language model's settings, flat and with a valid vocab_size."""
    adapter: AdapterFiles | None = None
    """Where the adapter that comes with the model is. The other fields are then those of its base."""


def read_config(settings: ModelConfig) -> ModelFiles:
    """Fetches only the config, and so needs no tokenizer."""
    name, source = settings.name, _choose_source(settings.name, settings.revision)
    if not (config_path := hub.fetch(source, settings.revision, hub.CONFIG)):
        return _read_base(settings, source)
    # A hub snapshot is named for its commit, which pins every shard to the same files.
    name, revision = (str(Path(name).absolute()), None) if os.path.isdir(name) else (name, config_path.parent.name)
    # transformers applies an adapter that it finds beside a model.
    has_adapter = settings.load_format != "dummy" and hub.fetch(source, revision, peft.CONFIG)
    overrides = copy.deepcopy(settings.json["hf_overrides"])
    overrides |= {"rope_scaling": dict(settings.json["rope_scaling"])} if settings.rope_scaling else {}
    as_written = hub.read_json(config_path)
    # transformers 5 keeps rope_theta beside the scaling, where an override of the scaling would drop it.
    if overrides.get("rope_scaling") and "rope_theta" in (as_written.get("rope_parameters") or {}):
        overrides = {"rope_theta": as_written["rope_parameters"]["rope_theta"]} | overrides
    config = text_config(as_written := _merged(as_written, overrides))
    if "vocab_size" not in config and isinstance(nested := config.get("text_config"), dict):
        # Phalanx has no family for this model. Loading goes on, so that a shard can say what it cannot run.
        config = nested | config
    if (rows := config.get("vocab_size")) is None:
        raise ConfigError(
            f"{config_path} has no vocab_size; it is not the config of a language model that Phalanx runs."
        )
    if not isinstance(rows, int) or rows < 1:
        raise ConfigError(f"{config_path} has vocab_size {rows!r}; it must be a positive integer.")
    as_written = with_quantization(as_written, source, revision)
    adapter = AdapterFiles(source, revision) if has_adapter else None
    return ModelFiles(name, source, revision, config_path.parent, as_written, config, adapter)


def find_pooling(files: ModelFiles, settings: ModelConfig, token_id: Callable[[str], int | None]) -> Pooling | None:
    flags = PoolingFlags(settings.runner, settings.convert, settings.task, settings.json["pooler_config"])
    source = files.source, files.revision
    # sentence-transformers saves a fine-tune as an adapter, with modules and prompts that may differ from the base's.
    if files.adapter and hub.fetch(*files.adapter, MODULES):
        source = files.adapter
    pooling = read_pooling(*source, files.config, flags, token_id)
    if pooling and pooling.dense and source != (files.source, files.revision):
        raise ConfigError(
            f"{settings.name!r} is an adapter with Dense modules, which shards can read only from its base's folder. "
            "Copy the base's config.json and weights into the adapter's folder."
        )
    return pooling


def read_own_adapter(files: ModelFiles, settings: ModelConfig) -> Adapter | None:
    """The adapter that comes with the model, if there is one."""
    if not files.adapter:
        return None
    return peft.read_adapter(settings.served_names[0], settings.name, *files.adapter, settings.lora_memory_bytes)


def load_adapter(name: str, path: str, model: Model, settings: ModelConfig) -> Adapter:
    """From a folder or the hub. It blocks. Only the shards know whether the adapter's modules fit the model."""
    if not settings.enable_lora:
        raise ConfigError("This server takes no adapters; start it with --enable-lora.")
    if not (0 < len(name) <= _LONGEST_ADAPTER_NAME and name.isprintable()):
        raise ConfigError(f"An adapter's name must have 1 to {_LONGEST_ADAPTER_NAME} printable characters.")
    if name in settings.served_names:
        raise ConfigError(f"{name!r} is a name of the model; give the adapter another.")
    if not (path and path.isprintable()):
        raise ConfigError("An adapter's path must be a folder or a hub name.")
    source = _choose_source(os.path.expanduser(path), None)
    if source.startswith(("/", ".")) and not os.path.isdir(source):
        raise ConfigError(f"The adapter {path!r} is not a folder on the server; give the one with {peft.CONFIG}.")
    found = hub.fetch(source, None, peft.CONFIG)
    revision = found.parent.name if found and not os.path.isdir(source) else None
    adapter = peft.read_adapter(name, path, source, revision, settings.lora_memory_bytes)
    if adapter.rank > model.max_lora_rank:
        raise ConfigError(
            f"The adapter {path!r} has rank {adapter.rank}, and --max-lora-rank is {model.max_lora_rank}."
        )
    return adapter


def with_adapters(model: Model, settings: ModelConfig, own: Adapter | None) -> Model:
    """Adds the room for adapters, `own` from `read_own_adapter`, and those of --lora-modules."""
    if not (settings.enable_lora or own):
        return model
    if model.pooling and model.pooling.is_encoder:
        raise ConfigError("An encoder takes no adapters. Merge the adapter with PEFT's merge_and_unload().")
    rank = max(settings.max_lora_rank if settings.enable_lora else 0, own.rank if own else 0)
    model = replace(
        model, adapter=own, lora_slots=settings.max_loras if settings.enable_lora else 1, max_lora_rank=rank
    )
    adapters, size = [], own.size_bytes if own else 0
    for name, path in settings.adapter_paths.items():
        adapters.append(load_adapter(name, path, model, settings))
        if (size := size + adapters[-1].size_bytes) > (limit := settings.lora_memory_bytes):
            raise ConfigError(f"The adapters have over {limit:,} bytes in all; raise --lora-memory-bytes.")
    return replace(model, first_adapters=tuple(adapters))


def load_model(settings: ModelConfig) -> tuple[Model, Tokenizer]:
    """Fetches everything but the weights. It blocks, for seconds."""
    name, source, revision, folder, as_written, config, adapter = files = read_config(settings)
    own_adapter = read_own_adapter(files, settings)
    generation_path = hub.fetch(source, revision, "generation_config.json")
    generation = hub.read_json(generation_path) if generation_path else {}
    changes = settings.json["override_generation_config"]
    generation = {name: value for name, value in generation.items() if name not in changes}
    side = find_side(as_written, settings, source, revision)
    if settings.tokenizer or settings.tokenizer_revision not in (None, settings.revision):
        own = hub.choose_source(settings.tokenizer or settings.name, settings.tokenizer_revision, *VOCABULARIES)
        tokenizer, of_text = _load_tokenizer(settings, own, settings.tokenizer_revision, side)
    elif adapter and any(hub.fetch(*adapter, file) for file in VOCABULARIES):
        tokenizer, of_text = _load_tokenizer(settings, *adapter, side)
    else:
        tokenizer, of_text = _load_tokenizer(settings, source, revision, side)
    pooling = find_pooling(files, settings, tokenizer.backend.token_to_id)
    if takes_images := bool(side and settings.image_limit and not pooling):
        check_side(tokenizer, settings)

    of_config, of_generation = (_token_ids(each.get("eos_token_id")) for each in (config, generation | changes))
    if of_generation:
        # Saving a config can write its class's default, which in MiniMax's vocabulary is ordinary text.
        of_config &= tokenizer.backend.get_added_tokens_decoder().keys()
    eos_token_ids = of_config | of_generation | _token_ids(tokenizer.eos_token_id)
    # gpt-oss's first generation_config.json left out the token that ends a tool call.
    if tokenizer.tool_format is gpt_oss.FORMAT and (call := tokenizer.backend.token_to_id(gpt_oss.CALL)) is not None:
        eos_token_ids.add(call)
    vocab_size = min(config["vocab_size"], tokenizer.vocab_size)
    model = Model(
        name=name,
        revision=revision or "",
        folder=str(folder),
        config_json=json.dumps(as_written),
        model_type=str(config.get("model_type")),
        checkpoint_dtype=str(config.get("dtype") or config.get("torch_dtype")),
        max_positions=(pooling and pooling.max_length) or rope_config.max_positions(config),
        rope_switch=rope_config.rope_switch(config),
        vocab_size=vocab_size,
        eos_token_ids=frozenset(token_id for token_id in eos_token_ids if 0 <= token_id < vocab_size),
        sampling_defaults=_sampling_defaults(
            generation if settings.generation_config == "auto" else {},
            "generation_config.json",
            "use --generation-config vllm",
        )
        | _sampling_defaults(changes, "--override-generation-config", "correct it"),
        image_settings=json.dumps(side.settings) if side and takes_images else "",
        pin_key=b"" if settings.load_format == "dummy" else secrets.token_bytes(16),
        pooling=pooling,
    )
    model = with_adapters(model, settings, own_adapter)
    return replace(model, settings_digest=_digest_settings(model, settings, of_text)), tokenizer


def read_drafter(config: Config) -> DraftModel | None:
    """Fetches only the config of the draft model, if there is one."""
    files = _read_draft_config(config)
    return files and _describe_drafter(files)


def load_models(config: Config) -> tuple[Model, Tokenizer]:
    """`load_model`, with the draft model."""
    model, tokenizer = load_model(config.model)
    if model.pooling and config.batch.speculative_config:
        raise ConfigError("The model gives embeddings or scores, and so has no use for --speculative-config.")
    if files := _read_draft_config(config):
        _check_vocabulary(files, model, tokenizer, config.model.trust_remote_code)
        model = replace(model, drafter=_describe_drafter(files))
    return model, tokenizer


def _read_draft_config(config: Config) -> ModelFiles | None:
    settings = config.batch.speculation_settings
    if settings.method == "mtp" and settings.model not in ("", config.model.name):
        raise ConfigError(
            f"--speculative-config has the method mtp and the model {settings.model!r}. A prediction head must be in "
            "the served checkpoint, so leave the model out."
        )
    if settings.method != "draft_model":
        return None
    try:
        files = read_config(
            ModelConfig(settings.model, settings.revision or None, load_format=config.model.load_format)
        )
    except ConfigError as error:
        raise ConfigError(f"The draft model of --speculative-config cannot be read. {error}") from None
    classes = str(files.as_written.get("architectures"))
    if any(word in classes.lower() for word in _OTHER_DRAFTERS):
        raise ConfigError(f"The draft model {files.name!r} is {classes:.80}; it must be a whole language model.")
    return files


def _describe_drafter(files: ModelFiles) -> DraftModel:
    positions = rope_config.max_positions(files.config)
    return DraftModel(files.name, files.revision or "", str(files.folder), json.dumps(files.as_written), positions)


def _check_vocabulary(files: ModelFiles, model: Model, tokenizer: Tokenizer, trust_remote_code: bool) -> None:
    """Only ordinary tokens are compared, because the models of one family often differ in their added tokens."""
    problem = ""
    if any(hub.fetch(files.source, files.revision, name) for name in VOCABULARIES):
        backends = tokenizer.backend, load_tokenizer(files.source, files.revision, trust_remote_code).backend_tokenizer
        ours, theirs = map(_ordinary_tokens, backends)
        if differences := ours.items() ^ theirs.items():
            token_id = min(differences)[0]
            own, other = (backend.id_to_token(token_id) for backend in backends)
            problem = f"token {token_id} is {other!r:.40} in it, and {own!r:.40} in the model"
    elif (rows := files.config["vocab_size"]) not in (model.vocab_size, _embedding_rows(model)):
        problem = f"it has no tokenizer, and its vocab_size is {rows:,} where the model has {model.vocab_size:,} tokens"
    if problem:
        raise ConfigError(
            f"The draft model {files.name!r} has another vocabulary than {model.name!r}: {problem}. "
            "Choose a draft model with the same tokenizer."
        )


def _ordinary_tokens(backend: Any) -> dict[int, str]:
    added = backend.get_added_tokens_decoder()
    return {token_id: text for text, token_id in backend.get_vocab().items() if token_id not in added}


def _embedding_rows(model: Model) -> Any:
    return text_config(json.loads(model.config_json)).get("vocab_size")


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A model's inner configs are changed key by key. Any other value is replaced."""
    inner = {name for name in changes if name.endswith("_config") and isinstance(base.get(name), dict)}
    return base | {k: _merged(base[k], v) if k in inner and isinstance(v, dict) else v for k, v in changes.items()}


def _choose_source(name: str, revision: str | None) -> str:
    source = hub.choose_source(name, revision, hub.CONFIG, peft.CONFIG)
    # Resolved once, so that a link which is pointed elsewhere cannot give files of two models.
    return os.path.realpath(source) if os.path.isdir(source) else source


def _read_base(settings: ModelConfig, source: str) -> ModelFiles:
    """An adapter is often published alone, with the name of its base."""
    if not (path := hub.fetch(source, settings.revision, peft.CONFIG)):
        raise ConfigError(f"The model {settings.name!r} has no config.json.")
    base, revision = peft.read_base(path)
    try:
        if not hub.fetch(_choose_source(base, revision), revision, hub.CONFIG):
            raise ConfigError("It has no config.json.")
        files = read_config(replace(settings, model=base, revision=revision))
    except ConfigError as error:
        raise ConfigError(f"{settings.name!r} is an adapter, whose base {base!r} cannot be read. {error}") from None
    if files.adapter:
        raise ConfigError(f"{settings.name!r} is an adapter, whose base {base!r} has an adapter of its own.")
    own = AdapterFiles(source, None if os.path.isdir(source) else path.parent.name)
    return files._replace(adapter=None if settings.load_format == "dummy" else own)


def _token_ids(found: Any) -> set[int]:
    listed = found if isinstance(found, list) else [] if found is None else [found]
    if not all(isinstance(token_id, int) for token_id in listed):
        raise ConfigError(f"The model's eos_token_id is {found!r}; it must be a token id or a list of them.")
    return set(listed)


def _digest_settings(model: Model, settings: ModelConfig, of_text: str) -> str:
    """The type and the kernels are left out: they change only last bits, and replicas may differ in them."""
    config = {key: value for key, value in json.loads(model.config_json).items() if key not in _PROVENANCE}
    of_images = json.loads(model.image_settings or "{}")
    parts = config, settings.quantization, of_text, sorted(model.eos_token_ids), model.sampling_defaults, of_images
    optional = (
        settings.fp8_cache and "fp8_cache",
        model.pooling and model.pooling.to_json(),
        model.adapter and model.adapter.digest,
    )
    return hashlib.sha256(json.dumps([*parts, *filter(None, optional)], sort_keys=True).encode()).hexdigest()


def _load_tokenizer(
    settings: ModelConfig, name: str, revision: str | None, side: ImageSide | None
) -> tuple[Tokenizer, str]:
    """Returns the tokenizer, and a digest of its rules and its chat template."""
    from jinja2 import TemplateSyntaxError

    template = _read_template(settings.chat_template)
    pretrained = load_tokenizer(name, revision, settings.trust_remote_code)
    if side and not template:
        # The processor's template is the one that knows of images.
        of_processor = hub.read_json(path) if (path := hub.fetch(name, revision, "chat_template.json")) else {}
        # Molmo's tokenizer has kept the ChatML template of Qwen2, a format that Molmo was not trained on.
        if side.chat_template and "<|im_start|>" in str(pretrained.chat_template):
            pretrained.chat_template = None
        pretrained.chat_template = of_processor.get("chat_template") or pretrained.chat_template or side.chat_template
    pretrained.chat_template = template or pretrained.chat_template
    digest = hashlib.sha256(pretrained.backend_tokenizer.to_str().encode())
    digest.update(json.dumps([pretrained.chat_template, pretrained.bos_token], sort_keys=True).encode())
    tokenizer = Tokenizer(pretrained, side, settings)
    # Given files that its class does not read, transformers makes a tokenizer of the special tokens alone.
    if tokenizer.backend.get_vocab_size() <= len(tokenizer.special_ids):
        raise ConfigError(f"The model {name!r} has no tokenizer; it needs tokenizer.json or tokenizer.model.")
    try:
        if template:
            tokenizer.render(Conversation([Message("user", "Hello")]))
    except InvalidRequestError as error:
        if isinstance(cause := error.__cause__, TemplateSyntaxError):
            raise ConfigError(f"--chat-template has an error on line {cause.lineno}: {cause.message}") from None
    return tokenizer, digest.hexdigest()


def _read_template(given: str | None) -> str | None:
    """--chat-template is a file's path, or else the template itself."""
    if not given or (not os.path.isfile(given) and ("{{" in given or "{%" in given)):
        return given
    try:
        if not (template := decode_text(Path(given).read_bytes())).strip():
            raise ValueError("it is empty")
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read --chat-template {given}: {getattr(error, 'strerror', error)}.") from None
    return template


def _sampling_defaults(generation: dict[str, Any], source: str, advice: str) -> dict[str, Any]:
    names = _SAMPLING_DEFAULTS | (_ONLY_BY_FLAG if source.startswith("--") else {})
    defaults = {ours: generation[key] for key, ours in names.items() if generation.get(key) is not None}
    try:
        Sampling(**defaults)
        inference_pb2.SamplingParams(**defaults)
    except (InvalidRequestError, TypeError, ValueError) as error:
        raise ConfigError(f"{source} is wrong ({error}); {advice}.") from None
    return defaults
