"""The scheduler's settings, in five parts. Each setting is a flag of `phalanx serve` and `phalanx scheduler`."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, fields
from functools import cache, cached_property
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlsplit

from phalanx.errors import ConfigError
from phalanx.host.flags import check_flags, flag
from phalanx.host.logs import LEVELS
from phalanx.net.api_keys import VLLM_KEY_VARIABLE, check_key_words, key_words
from phalanx.net.tls import Tls
from phalanx.protos import MAX_BLOCKS, MAX_LOGPROBS, MAX_RUN_STEPS
from phalanx.scheduler.parser_names import REASONING_PARSER_NAMES, TOOL_PARSER_NAMES
from phalanx.scheduler.speculation_settings import SpeculationSettings, read_speculation_settings

_JSON_OBJECTS = (
    *("mm_processor_kwargs", "default_chat_template_kwargs", "override_generation_config"),
    *("hf_overrides", "rope_scaling", "pooler_config"),
)
JSON_FLAGS = ("speculative_config", "limit_mm_per_prompt", *_JSON_OBJECTS)
_USUAL_IMAGE_LIMIT = 64
_MAX_LORAS = 256
_MAX_LORA_RANK = 512
_SHORTEST_STORE_SECRET = 16
_STORE_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


@dataclass(frozen=True)
class ModelConfig:
    """Which model is served, and how its prompts and replies are written."""

    model: str
    revision: str | None = flag(None, "the hub branch, tag or commit")
    served_model_name: tuple[str, ...] = flag((), "the names that requests may give the model (default: MODEL)")
    tokenizer: str | None = flag(None, "the hub name or folder of the tokenizer (default: the model's)")
    tokenizer_revision: str | None = flag(None, "the tokenizer's branch, tag or commit")
    download_dir: str | None = flag(None, "where this machine keeps files from the hub (default: HF_HUB_CACHE)")
    hf_token: str | None = flag(None, "the hub's token, for this machine (default: HF_TOKEN)", secret=True)
    hf_overrides: str | None = flag(None, "JSON that overrides keys of the model's config.json")
    rope_scaling: str | None = flag(None, "JSON that overrides rope_scaling in the model's config.json")
    trust_remote_code: bool = flag(False, "let a tokenizer run the code that comes with it")
    chat_template: str | None = flag(None, "a Jinja file, or the template itself (default: the tokenizer's)")
    default_chat_template_kwargs: str | None = flag(
        None, "variables of the chat template in JSON, which requests override"
    )
    tool_call_parser: str | None = flag(
        None, "how the model writes tool calls (default: as its chat template shows)", choices=TOOL_PARSER_NAMES
    )
    reasoning_parser: str = flag(
        "auto",
        "how reasoning is separated from the answer; auto follows the chat template, and none leaves it in the answer",
        choices=("auto", "none", *REASONING_PARSER_NAMES),
    )
    override_generation_config: str | None = flag(None, "JSON that overrides the model's sampling defaults")
    generation_config: str = flag(
        "auto", "auto takes sampling defaults from the model, and vllm uses neutral ones", choices=("auto", "vllm")
    )
    max_logprobs: int = flag(
        MAX_LOGPROBS,
        f"the most top log-probabilities in a request; -1, or more than {MAX_LOGPROBS}, is {MAX_LOGPROBS}",
    )
    seed: int | None = flag(None, "makes the seeds of requests that have none repeatable")
    language_model_only: bool = flag(False, "take no images, and do not load the model's image tower")
    limit_mm_per_prompt: str | None = flag(None, 'the most images in a prompt, as {"image": N} (default: 64)')
    mm_processor_kwargs: str | None = flag(None, "JSON that overrides the settings of the model's image processor")
    allowed_media_domains: tuple[str, ...] = flag((), "the hosts that images may be fetched from")
    allowed_local_media_path: str | None = flag(None, "the folder that file: URLs may read images from")
    quantization: str | None = flag(
        None,
        "int8 quantises 16-bit weights while loading; a checkpoint's own quantisation is found without this flag",
        choices=(
            "int8",
            "awq",
            "awq_marlin",
            "gptq",
            "gptq_marlin",
            "fp8",
            "fbgemm_fp8",
            "compressed-tensors",
            "mxfp4",
            "modelopt",
            "modelopt_fp4",
            "modelopt_mixed",
        ),
        short="-q",
    )
    kv_cache_dtype: str = flag(
        "auto",
        "fp8 holds twice the tokens, with the checkpoint's scales, and changes outputs; auto is always --dtype",
        choices=("auto", "fp8", "fp8_e4m3", "bfloat16", "float16"),
    )
    model_impl: str = flag(
        "auto",
        "whose code runs the model; auto uses transformers' if Phalanx has none",
        choices=("auto", "phalanx", "vllm", "transformers"),
    )
    load_format: str = flag(
        "auto", "auto prefers safetensors to pt; dummy makes up weights", choices=("auto", "safetensors", "pt", "dummy")
    )
    runner: str = flag(
        "auto",
        "pooling serves embeddings or scores in place of text; auto follows the model's files",
        choices=("auto", "generate", "pooling"),
    )
    convert: str = flag(
        "auto",
        "embed pools a model's states into a vector, and classify gives its classifier's score",
        choices=("auto", "none", "embed", "classify"),
    )
    task: str = flag(
        "auto",
        "the older name for --runner and --convert",
        choices=("auto", "generate", "embed", "embedding", "classify", "score"),
    )
    pooler_config: str | None = flag(None, "vLLM's JSON that overrides the model's pooling_type and use_activation")
    enable_lora: bool = flag(False, "take LoRA adapters, which a request names as its model")
    lora_modules: tuple[str, ...] = flag((), "adapters to load at the start, each as NAME=PATH or in vLLM's JSON")
    max_loras: int = flag(8, "the most adapters in one step", minimum=1, maximum=_MAX_LORAS)
    max_lora_rank: int = flag(16, "the highest rank of an adapter", minimum=1, maximum=_MAX_LORA_RANK)
    lora_memory_bytes: int = flag(4 << 30, "the most bytes of adapters that the scheduler holds", minimum=1)

    def __post_init__(self) -> None:
        if self.max_logprobs == -1 or self.max_logprobs > MAX_LOGPROBS:
            object.__setattr__(self, "max_logprobs", MAX_LOGPROBS)
        check_flags(self)
        _ = self.image_limit, self.json
        if self.adapter_paths and not self.enable_lora:
            raise ConfigError("--lora-modules needs --enable-lora.")
        if taken := self.adapter_paths.keys() & self.served_names:
            raise ConfigError(f"--lora-modules names an adapter {min(taken)!r}, which is a name of the model.")

    @cached_property
    def adapter_paths(self) -> dict[str, str]:
        """--lora-modules: each adapter's folder or hub name, by its name."""
        return _read_lora_modules(self.lora_modules)

    @cached_property
    def json(self) -> dict[str, dict[str, Any]]:
        """The value of each flag that holds a JSON object, by its field's name. Callers must not change them."""
        return {name: _read_object(f"--{name.replace('_', '-')}", getattr(self, name)) for name in _JSON_OBJECTS}

    @cached_property
    def image_limit(self) -> int:
        return _read_image_limit(self.limit_mm_per_prompt) * (not self.language_model_only)

    @property
    def fp8_cache(self) -> bool:
        return self.kv_cache_dtype.startswith("fp8")

    @property
    def name(self) -> str:
        """The hub name or the folder."""
        return self.model

    @property
    def served_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)


@dataclass(frozen=True)
class ServerConfig:
    """The ports, who may call them, and the log."""

    host: str = flag("127.0.0.1", "the address that both ports listen on")
    port: int = flag(8000, "the HTTP port; 0 takes a free one", maximum=65535)
    grpc_port: int = flag(50051, "the gRPC port; 0 takes a free one", maximum=65535)
    api_key: tuple[str, ...] = flag(
        (),
        "the keys, one of which every call but a health check must have; `NAME: KEY` names a key's tenant",
        secret=True,
        fallback=VLLM_KEY_VARIABLE,
        split=key_words,
    )
    admin_key: str | None = flag(
        None, "the key of the routes that change adapters or weights, or sleep; without it there are none", secret=True
    )
    ssl_certfile: str | None = flag(None, "a certificate chain in PEM, which turns TLS on for both ports")
    ssl_keyfile: str | None = flag(None, "the certificate's private key (default: in the certificate's file)")
    ssl_ca_certs: str | None = flag(None, "authorities, one of which must have signed each client's certificate")
    health_port: int | None = flag(None, "a port with only /health, /ping and /live, and never TLS", maximum=65535)
    health_port_metrics: bool = flag(False, "serve /metrics and /load on --health-port too, with no key")
    allowed_origins: tuple[str, ...] = flag((), "the web origins that may call the HTTP port, or *; this turns CORS on")
    allowed_hosts: tuple[str, ...] = flag((), "host names besides loopback's that a keyless server answers to, or *")
    allowed_methods: tuple[str, ...] = flag((), "the HTTP methods that CORS allows (default: all)")
    allowed_headers: tuple[str, ...] = flag((), "the request headers that CORS allows (default: all)")
    allow_credentials: bool = flag(False, "let the allowed origins send cookies")
    send_timeout_s: float = flag(300, "the time that a client may leave its stream unread", minimum=1)
    sse_keep_alive_s: float = flag(15, "an HTTP stream that is silent for this long gets a comment", minimum=0.1)
    wait_for_start_s: float = flag(0, "the time that a request waits for a starting server before it is refused")
    log_level: str = flag("info", "the lowest level that is logged", choices=LEVELS)
    enable_log_requests: bool = flag(False, "log a line as each request ends, without its prompt")
    otlp_traces_endpoint: str | None = flag(None, "an OpenTelemetry collector, such as grpc://collector:4317")
    shard_secret: str | None = flag(None, "the secret of remote shards, which `phalanx shards` needs too", secret=True)
    enable_chunked_prefill: bool = flag(True, "always on")
    enable_auto_tool_choice: bool = flag(True, "always on")
    disable_log_requests: bool = flag(True, "no effect: prompts are never logged; see --enable-log-requests")
    ignored_flags: tuple[str, ...] = ()
    """The flags of vLLM's that were given, and have no effect here."""
    watched_key_file: str | None = None
    """The file that `api_key` came from, which the server reads again when it changes."""

    def __post_init__(self) -> None:
        check_key_words(self.api_key)
        check_flags(self)
        if self.admin_key in self.api_key:
            raise ConfigError("--admin-key is also in --api-key, so a client could change the server; use another.")
        for name in ("enable_chunked_prefill", "enable_auto_tool_choice", "disable_log_requests"):
            if not getattr(self, name):
                raise ConfigError(f"--{name.replace('_', '-')} cannot be turned off.")
        if (self.ssl_keyfile or self.ssl_ca_certs) and not self.ssl_certfile:
            raise ConfigError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile.")
        for name in ("allowed_origins", "allowed_hosts", "allowed_methods", "allowed_headers"):
            object.__setattr__(self, name, _read_list(getattr(self, name)))
        if self.health_port_metrics and self.health_port is None:
            raise ConfigError("--health-port-metrics needs --health-port.")

    @property
    def tls(self) -> Tls | None:
        return Tls(self.ssl_ca_certs, self.ssl_certfile, self.ssl_keyfile) if self.ssl_certfile else None


@dataclass(frozen=True)
class DeviceConfig:
    """The shards' devices, kernels and memory."""

    tensor_parallel_size: int = flag(1, "the shards in the group", minimum=1, short="-tp")
    device: str = flag("auto", "auto uses GPUs if each shard can have its own", choices=("auto", "cuda", "cpu"))
    dtype: str = flag(
        "auto",
        "the type of the weights and activations; auto is the checkpoint's 16-bit type, if the device has it",
        choices=("auto", "bfloat16", "float16", "half", "float32", "float"),
    )
    kernels: str = flag("auto", "reference runs plain torch in place of our kernels", choices=("auto", "reference"))
    enforce_eager: bool = flag(False, "launch each kernel of a step, in place of replaying a CUDA graph")
    deterministic: bool = flag(False, "on GPUs, make a request's tokens independent of its batch; CPU shards always do")
    tune_kernels: bool | None = flag(
        None, "time several kernels for each hot op in a first start, and keep the fastest (default: on with GPUs)"
    )
    cpu_arithmetic: str = flag(
        "auto",
        "the instructions that CPU shards compute with; auto is the fastest that the whole first group has",
        choices=("auto", "avx512-bf16", "avx512", "avx2", "neon", "portable"),
    )
    threads: int | None = flag(None, "threads of each CPU shard (default: its share of the cores)", minimum=1)
    exchange: str = flag(
        "auto",
        "how shards combine their work; all-gather gives the same bits at any shard count, and auto chooses it on CPU "
        "and with --deterministic",
        choices=("auto", "all-gather", "all-reduce"),
    )
    gpu_memory_utilization: float = flag(0.9, "the share of each GPU's memory to use", minimum=0.01, maximum=1)
    kv_cache_memory_bytes: int | None = flag(
        None,
        "each shard's KV cache and recurrent states (default: what is left of a GPU; on CPU up to 4 GiB a machine, "
        "plus a state for each of --max-num-seqs)",
        minimum=1,
    )
    num_gpu_blocks_override: int | None = flag(
        None, "the KV cache in blocks of 16 tokens, on any device", minimum=1, maximum=MAX_BLOCKS
    )
    groups_on_machine: int = 1
    """With --data-parallel-size, the groups that divide this machine's cores and memory."""

    def __post_init__(self) -> None:
        check_flags(self)
        if self.deterministic and self.kernels == "reference":
            raise ConfigError("The reference kernels are not deterministic; drop --deterministic or --kernels.")


@dataclass(frozen=True)
class BatchConfig:
    """How requests are queued and put into steps."""

    max_model_len: int | None = flag(
        None,
        "the most tokens in a prompt and its output (default, auto or -1: the model's limit, or what fits)",
        minimum=2,
    )
    max_num_seqs: int | None = flag(
        None, "the most requests that run at once (default: 256 on CPU, and 128 to 512 by a GPU's memory)", minimum=1
    )
    max_num_batched_tokens: int | None = flag(
        None, "the most tokens in a step (default: 512 on CPU, and 2048 to 8192 by a GPU's memory)", minimum=1
    )
    max_queued_requests: int = flag(4096, "the most requests that wait for their turn", minimum=1)
    scheduling_policy: str = flag(
        "fcfs", "priority runs the requests with the lowest priority field first", choices=("fcfs", "priority")
    )
    enable_prefix_caching: bool = flag(True, "reuse the KV blocks of earlier requests with the same start")
    num_scheduler_steps: int = flag(
        8,
        "the most decode steps that one message orders when nothing waits, whose tokens come together; "
        f"1 turns such runs off, and more than {MAX_RUN_STEPS} is {MAX_RUN_STEPS}",
        minimum=1,
    )
    speculation: bool | None = flag(
        None,
        "draft tokens from a request's own text, and from the checkpoint's prediction head if it has one "
        "(default: on where that cannot change a token)",
    )
    speculative_config: str | None = flag(
        None, "vLLM's JSON for a draft model, or for the method mtp or ngram; it turns speculation on"
    )

    def __post_init__(self) -> None:
        if self.max_model_len == -1:
            object.__setattr__(self, "max_model_len", None)
        check_flags(self)
        object.__setattr__(self, "num_scheduler_steps", min(self.num_scheduler_steps, MAX_RUN_STEPS))
        _ = self.speculation_settings
        if self.speculative_config and self.speculation is False:
            raise ConfigError("--speculative-config turns speculation on, and --no-speculation turns it off; drop one.")

    @property
    def asks_for_speculation(self) -> bool:
        return bool(self.speculation or self.speculative_config)

    @cached_property
    def speculation_settings(self) -> SpeculationSettings:
        return read_speculation_settings(self.speculative_config)


class StoreKeys(NamedTuple):
    """What --kv-store-secret gives."""

    for_names: bytes
    for_generations: bytes
    for_values: bytes
    """The only one that shards are given."""

    def __repr__(self) -> str:
        return "StoreKeys(...)"


@cache
def _derive_store_keys(secret: str) -> StoreKeys:
    """The derivation is slow, so that whoever can read the store cannot try many secrets."""
    keys = hashlib.scrypt(secret.encode(), salt=b"phalanx kv store", n=1 << 14, r=8, p=1, dklen=96)
    return StoreKeys(keys[:32], keys[32:64], keys[64:])


@dataclass(frozen=True)
class RecoveryConfig:
    """How faults are detected, and what follows a fault or a signal to stop."""

    standby: int = flag(0, "spare shards, already started, that take the place of a lost one; `serve` has 1")
    kv_mirror_memory_bytes: int | None = flag(
        None, "the copy of the KV cache that outlives a fault; 0 turns it off (default: up to a third of free memory)"
    )
    on_failure: str = flag("recover", "what follows the loss of a shard", choices=("recover", "exit"))
    heartbeat_timeout_s: float = flag(2, "a frozen or unreachable shard is detected within this", minimum=0.5)
    step_timeout_s: float = flag(10, "the least time that a step may make no progress", minimum=1)
    start_timeout_s: float = flag(300, "the time that starting, loading or compiling may make no progress", minimum=1)
    join_timeout_s: float = flag(60, "the time that joining the group may make no progress", minimum=1)
    abort_timeout_s: float | None = flag(
        None, "a shard's time to leave its group before it is killed (default: 2 on CPU, 10 on GPU)", minimum=0.1
    )
    scheduler_timeout_s: float = flag(30, "shards give up on a silent scheduler within this", minimum=1)
    recovery_timeout_s: float = flag(300, "the time that a request waits for a recovery before it fails")
    max_restarts: int = flag(5, "restarts in a row that deliver nothing, before the process exits")
    drain_delay_s: float = flag(0, "the time after SIGTERM in which new requests are still taken")
    drain_timeout_s: float = flag(30, "the time after --drain-delay that open requests have to finish")
    crash_dir: str | None = flag(None, "where crash reports go (default: ~/.local/state/phalanx/crashes)")
    crash_report_prompts: bool = flag(False, "put the text of prompts in crash reports")
    min_shards: int | None = flag(
        None, "the fewest shards that the group goes on with (default: --tensor-parallel-size)", minimum=1
    )
    shrink_after_s: float = flag(1, "the time that a lost shard's place is kept before the group goes on without it")
    grow_after_s: float = flag(5, "the time that a shard must be back before it rejoins; doubled each time it is lost")
    hold_weights: bool = flag(True, "keep finished weights in memory that outlives a worker, so a recovery reads none")
    check_interval_s: float = flag(
        20, "how often the weights, the KV cache and each rank's arithmetic are checked; 0 turns these checks off"
    )
    replace_slow_ranks: bool = flag(
        True, "give a standby the place of a rank that has become much slower than its peers"
    )
    kv_store: str | None = flag(
        None, "Valkey or Redis, where replicas share their KV cache: redis[s]://[:PASSWORD@]HOST:PORT", secret=True
    )
    kv_store_secret: str | None = flag(
        None, "names and encrypts what is in --kv-store; replicas with the same secret share it", secret=True
    )
    kv_store_timeout_s: float | None = flag(
        None,
        "always fetch what --kv-store has, and wait up to this long (default: only while prefill would take longer)",
        minimum=0.01,
    )

    def __post_init__(self) -> None:
        check_flags(self)
        if self.kv_store:
            _check_store_url(self.kv_store)
            if len(self.kv_store_secret or "") < _SHORTEST_STORE_SECRET:
                raise ConfigError(
                    f"--kv-store needs --kv-store-secret or --kv-store-secret-file, with {_SHORTEST_STORE_SECRET} "
                    "characters or more. Give every replica the same one, such as from `openssl rand -hex 32`."
                )

    @property
    def has_mirror(self) -> bool:
        return self.kv_mirror_memory_bytes != 0 and self.on_failure == "recover"

    @property
    def heartbeat_interval_s(self) -> float:
        """The longest gap between a shard's heartbeats. They carry its progress, so every timeout bounds the gap."""
        return min(self.heartbeat_timeout_s, self.step_timeout_s, self.join_timeout_s, self.start_timeout_s) / 5

    @property
    def tick_s(self) -> float:
        """How often the scheduler checks its deadlines when nothing else happens."""
        return min(self.heartbeat_interval_s / 2, self.scheduler_timeout_s / 20)

    @property
    def silence_limit_s(self) -> float:
        """How long heartbeats may stop. It is under --heartbeat-timeout by more than a tick, to keep that bound."""
        return 0.85 * self.heartbeat_timeout_s

    @property
    def hearsay_limit_s(self) -> float:
        """How long a shard may report its worker or a peer as silent. Such reports lag by up to one heartbeat."""
        return self.silence_limit_s - self.heartbeat_interval_s


@dataclass(frozen=True)
class Config:
    model: ModelConfig
    server: ServerConfig
    device: DeviceConfig
    batch: BatchConfig
    recovery: RecoveryConfig

    def __post_init__(self) -> None:
        if self.fewest_shards > (size := self.device.tensor_parallel_size):
            raise ConfigError(f"--min-shards is {self.fewest_shards}, and the group has {size}.")

    @classmethod
    def of(cls, model: str, **settings: Any) -> "Config":
        """Takes the settings of all parts by their fields' names, as `flat` gives them."""
        settings["model"] = model
        parts: dict[str, Any] = {part.name: part.type for part in fields(cls)}
        for name, part in parts.items():
            parts[name] = part(**{own.name: settings.pop(own.name) for own in fields(part) if own.name in settings})
        if settings:
            raise TypeError(f"There is no setting {min(settings)}.")
        return cls(**parts)

    def flat(self) -> dict[str, Any]:
        return {name: value for part in asdict(self).values() for name, value in part.items()}

    @property
    def fp8_cache(self) -> bool:
        return self.model.fp8_cache

    @property
    def store_obstacle(self) -> str:
        """The flag that keeps --kv-store from being used, if there is one. The store extends the mirror's cache."""
        if not self.recovery.kv_store:
            return ""
        if not self.recovery.has_mirror:
            return "--on-failure exit" if self.recovery.on_failure == "exit" else "--kv-mirror-memory-bytes 0"
        return "" if self.batch.enable_prefix_caching else "--no-enable-prefix-caching"

    @property
    def store_keys(self) -> StoreKeys | None:
        """None unless the KV store is used."""
        secret = self.recovery.kv_store_secret
        return _derive_store_keys(secret) if self.recovery.kv_store and secret and not self.store_obstacle else None

    @property
    def fewest_shards(self) -> int:
        return self.recovery.min_shards or self.device.tensor_parallel_size


def _check_store_url(url: str) -> None:
    """The errors never quote the URL, which may have a password."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0 and not parts.fragment
    except ValueError:
        is_valid = False
    if not (is_valid and re.fullmatch(r"(/\d*)?", parts.path)):
        raise ConfigError(
            "--kv-store must be redis://HOST:PORT or rediss://HOST:PORT, with an optional USER:PASSWORD@ before the "
            "host and /DATABASE after the port. Percent-encode any punctuation in the password."
        )
    if parse_qs(parts.query).keys() - set(_STORE_TLS_OPTIONS if parts.scheme == "rediss" else ()):
        raise ConfigError(f"--kv-store takes only the options {', '.join(_STORE_TLS_OPTIONS)}, and only with rediss.")


def _read_image_limit(given: str | None) -> int:
    """--limit-mm-per-prompt, in any of the ways that vLLM has taken it. Only images are counted."""
    if given and re.fullmatch(r"\w+=\d+(,\w+=\d+)*", given):
        given = json.dumps({kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", given)})
    limit = _read_object("--limit-mm-per-prompt", given).get("image", _USUAL_IMAGE_LIMIT)
    limit = limit.get("count", _USUAL_IMAGE_LIMIT) if isinstance(limit, dict) else limit
    if not isinstance(limit, int) or limit < 0:
        raise ConfigError(f"--limit-mm-per-prompt allows {limit!r:.40} images; it must be a number, 0 or more.")
    return limit


def _read_lora_modules(words: tuple[str, ...]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for word in words:
        name: Any
        path: Any
        if word.lstrip().startswith("{"):
            found = _read_object("--lora-modules", word)
            name, path = found.get("name"), found.get("path")
        else:
            name, _, path = word.partition("=")
        if not (isinstance(name, str) and isinstance(path, str) and name and path):
            raise ConfigError(f'--lora-modules has {word!r:.80}; write NAME=PATH or {{"name": NAME, "path": PATH}}.')
        if name in paths:
            raise ConfigError(f"--lora-modules has the name {name!r} twice.")
        paths[name] = path
    return paths


def _read_object(flag: str, given: str | None) -> dict[str, Any]:
    try:
        value = json.loads(given or "{}")
    except ValueError as error:
        raise ConfigError(f"{flag} is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{flag} must be a JSON object.")
    return value


def _read_list(words: tuple[str, ...]) -> tuple[str, ...]:
    """Each word is an item, or a JSON list of them as vLLM takes it."""
    if not (text := " ".join(words)).startswith("["):
        return tuple(words)
    try:
        return tuple(map(str, json.loads(text)))
    except ValueError as error:
        raise ConfigError(f"{text:.80} is not a JSON list: {error}.") from None
