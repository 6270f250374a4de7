from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Transport(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TRANSPORT_UNSPECIFIED: _ClassVar[Transport]
    TRANSPORT_NONE: _ClassVar[Transport]
    TRANSPORT_SHARED_BUFFER: _ClassVar[Transport]
    TRANSPORT_GLOO: _ClassVar[Transport]
    TRANSPORT_NCCL: _ClassVar[Transport]

class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PHASE_UNSPECIFIED: _ClassVar[Phase]
    PHASE_STARTING: _ClassVar[Phase]
    PHASE_IDLE: _ClassVar[Phase]
    PHASE_DOWNLOADING: _ClassVar[Phase]
    PHASE_LOADING: _ClassVar[Phase]
    PHASE_LOADED: _ClassVar[Phase]
    PHASE_JOINING: _ClassVar[Phase]
    PHASE_READY: _ClassVar[Phase]
    PHASE_ABORTING: _ClassVar[Phase]

class WeightsOrigin(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WEIGHTS_ORIGIN_UNSPECIFIED: _ClassVar[WeightsOrigin]
    WEIGHTS_ORIGIN_FILES: _ClassVar[WeightsOrigin]
    WEIGHTS_ORIGIN_HELD: _ClassVar[WeightsOrigin]
    WEIGHTS_ORIGIN_KEPT: _ClassVar[WeightsOrigin]
TRANSPORT_UNSPECIFIED: Transport
TRANSPORT_NONE: Transport
TRANSPORT_SHARED_BUFFER: Transport
TRANSPORT_GLOO: Transport
TRANSPORT_NCCL: Transport
PHASE_UNSPECIFIED: Phase
PHASE_STARTING: Phase
PHASE_IDLE: Phase
PHASE_DOWNLOADING: Phase
PHASE_LOADING: Phase
PHASE_LOADED: Phase
PHASE_JOINING: Phase
PHASE_READY: Phase
PHASE_ABORTING: Phase
WEIGHTS_ORIGIN_UNSPECIFIED: WeightsOrigin
WEIGHTS_ORIGIN_FILES: WeightsOrigin
WEIGHTS_ORIGIN_HELD: WeightsOrigin
WEIGHTS_ORIGIN_KEPT: WeightsOrigin

class ListShardsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListShardsResponse(_message.Message):
    __slots__ = ("status_json",)
    STATUS_JSON_FIELD_NUMBER: _ClassVar[int]
    status_json: str
    def __init__(self, status_json: _Optional[str] = ...) -> None: ...

class AddShardRequest(_message.Message):
    __slots__ = ("address",)
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    address: str
    def __init__(self, address: _Optional[str] = ...) -> None: ...

class AddShardResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DrainShardRequest(_message.Message):
    __slots__ = ("address",)
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    address: str
    def __init__(self, address: _Optional[str] = ...) -> None: ...

class DrainShardResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Epoch(_message.Message):
    __slots__ = ("run_id", "number")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    number: int
    def __init__(self, run_id: _Optional[str] = ..., number: _Optional[int] = ...) -> None: ...

class ControlRequest(_message.Message):
    __slots__ = ("epoch", "attach", "start", "load", "join", "abort", "kill", "warm", "verify", "stage", "sleep", "answer")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    ATTACH_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    JOIN_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    KILL_FIELD_NUMBER: _ClassVar[int]
    WARM_FIELD_NUMBER: _ClassVar[int]
    VERIFY_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    SLEEP_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    epoch: Epoch
    attach: Attach
    start: Start
    load: Load
    join: Join
    abort: Abort
    kill: Kill
    warm: Warm
    verify: Verify
    stage: Stage
    sleep: Sleep
    answer: int
    def __init__(self, epoch: _Optional[_Union[Epoch, _Mapping]] = ..., attach: _Optional[_Union[Attach, _Mapping]] = ..., start: _Optional[_Union[Start, _Mapping]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., join: _Optional[_Union[Join, _Mapping]] = ..., abort: _Optional[_Union[Abort, _Mapping]] = ..., kill: _Optional[_Union[Kill, _Mapping]] = ..., warm: _Optional[_Union[Warm, _Mapping]] = ..., verify: _Optional[_Union[Verify, _Mapping]] = ..., stage: _Optional[_Union[Stage, _Mapping]] = ..., sleep: _Optional[_Union[Sleep, _Mapping]] = ..., answer: _Optional[int] = ...) -> None: ...

class Attach(_message.Message):
    __slots__ = ("version", "heartbeat_interval_s", "scheduler_timeout_s", "attempt", "mirror_key", "address", "held_key", "ranks", "answer_timeout_s", "started_at", "has_store")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_INTERVAL_S_FIELD_NUMBER: _ClassVar[int]
    SCHEDULER_TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    MIRROR_KEY_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    HELD_KEY_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    ANSWER_TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    HAS_STORE_FIELD_NUMBER: _ClassVar[int]
    version: str
    heartbeat_interval_s: float
    scheduler_timeout_s: float
    attempt: int
    mirror_key: bytes
    address: str
    held_key: bytes
    ranks: int
    answer_timeout_s: float
    started_at: float
    has_store: bool
    def __init__(self, version: _Optional[str] = ..., heartbeat_interval_s: _Optional[float] = ..., scheduler_timeout_s: _Optional[float] = ..., attempt: _Optional[int] = ..., mirror_key: _Optional[bytes] = ..., address: _Optional[str] = ..., held_key: _Optional[bytes] = ..., ranks: _Optional[int] = ..., answer_timeout_s: _Optional[float] = ..., started_at: _Optional[float] = ..., has_store: bool = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Warm(_message.Message):
    __slots__ = ("model_type",)
    MODEL_TYPE_FIELD_NUMBER: _ClassVar[int]
    model_type: str
    def __init__(self, model_type: _Optional[str] = ...) -> None: ...

class Verify(_message.Message):
    __slots__ = ("slice", "identity", "number", "other_sets")
    SLICE_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    OTHER_SETS_FIELD_NUMBER: _ClassVar[int]
    slice: Slice
    identity: Identity
    number: int
    other_sets: _containers.RepeatedCompositeFieldContainer[WeightSet]
    def __init__(self, slice: _Optional[_Union[Slice, _Mapping]] = ..., identity: _Optional[_Union[Identity, _Mapping]] = ..., number: _Optional[int] = ..., other_sets: _Optional[_Iterable[_Union[WeightSet, _Mapping]]] = ...) -> None: ...

class Identity(_message.Message):
    __slots__ = ("weights_id", "settings_digest", "pin_key")
    WEIGHTS_ID_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    PIN_KEY_FIELD_NUMBER: _ClassVar[int]
    weights_id: str
    settings_digest: str
    pin_key: bytes
    def __init__(self, weights_id: _Optional[str] = ..., settings_digest: _Optional[str] = ..., pin_key: _Optional[bytes] = ...) -> None: ...

class WeightSet(_message.Message):
    __slots__ = ("number", "files", "identity", "is_files_only")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    IS_FILES_ONLY_FIELD_NUMBER: _ClassVar[int]
    number: int
    files: Slice
    identity: Identity
    is_files_only: bool
    def __init__(self, number: _Optional[int] = ..., files: _Optional[_Union[Slice, _Mapping]] = ..., identity: _Optional[_Union[Identity, _Mapping]] = ..., is_files_only: bool = ...) -> None: ...

class Stage(_message.Message):
    __slots__ = ("sets", "number")
    SETS_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    sets: _containers.RepeatedCompositeFieldContainer[WeightSet]
    number: int
    def __init__(self, sets: _Optional[_Iterable[_Union[WeightSet, _Mapping]]] = ..., number: _Optional[int] = ...) -> None: ...

class Staged(_message.Message):
    __slots__ = ("number", "weights_id", "problem", "lacks_room", "lacks_graphs")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_ID_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    LACKS_ROOM_FIELD_NUMBER: _ClassVar[int]
    LACKS_GRAPHS_FIELD_NUMBER: _ClassVar[int]
    number: int
    weights_id: str
    problem: str
    lacks_room: bool
    lacks_graphs: bool
    def __init__(self, number: _Optional[int] = ..., weights_id: _Optional[str] = ..., problem: _Optional[str] = ..., lacks_room: bool = ..., lacks_graphs: bool = ...) -> None: ...

class Sleep(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Load(_message.Message):
    __slots__ = ("slice", "transport", "peers", "kv_cache_bytes", "gpu_memory_utilization", "local_ranks", "self_check", "gpu_free_bytes", "abort_timeout_s", "mirror_key", "ahead", "weight_bytes", "identity", "tuning", "held_key", "distrusts_weights", "check_interval_s", "nearby_ranks", "weights", "other_sets")
    SLICE_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    GPU_MEMORY_UTILIZATION_FIELD_NUMBER: _ClassVar[int]
    LOCAL_RANKS_FIELD_NUMBER: _ClassVar[int]
    SELF_CHECK_FIELD_NUMBER: _ClassVar[int]
    GPU_FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ABORT_TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    MIRROR_KEY_FIELD_NUMBER: _ClassVar[int]
    AHEAD_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    TUNING_FIELD_NUMBER: _ClassVar[int]
    HELD_KEY_FIELD_NUMBER: _ClassVar[int]
    DISTRUSTS_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    CHECK_INTERVAL_S_FIELD_NUMBER: _ClassVar[int]
    NEARBY_RANKS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    OTHER_SETS_FIELD_NUMBER: _ClassVar[int]
    slice: Slice
    transport: Transport
    peers: _containers.RepeatedScalarFieldContainer[str]
    kv_cache_bytes: int
    gpu_memory_utilization: float
    local_ranks: int
    self_check: bool
    gpu_free_bytes: int
    abort_timeout_s: float
    mirror_key: bytes
    ahead: int
    weight_bytes: int
    identity: Identity
    tuning: Tuning
    held_key: bytes
    distrusts_weights: bool
    check_interval_s: float
    nearby_ranks: _containers.RepeatedScalarFieldContainer[int]
    weights: int
    other_sets: _containers.RepeatedCompositeFieldContainer[WeightSet]
    def __init__(self, slice: _Optional[_Union[Slice, _Mapping]] = ..., transport: _Optional[_Union[Transport, str]] = ..., peers: _Optional[_Iterable[str]] = ..., kv_cache_bytes: _Optional[int] = ..., gpu_memory_utilization: _Optional[float] = ..., local_ranks: _Optional[int] = ..., self_check: bool = ..., gpu_free_bytes: _Optional[int] = ..., abort_timeout_s: _Optional[float] = ..., mirror_key: _Optional[bytes] = ..., ahead: _Optional[int] = ..., weight_bytes: _Optional[int] = ..., identity: _Optional[_Union[Identity, _Mapping]] = ..., tuning: _Optional[_Union[Tuning, _Mapping]] = ..., held_key: _Optional[bytes] = ..., distrusts_weights: bool = ..., check_interval_s: _Optional[float] = ..., nearby_ranks: _Optional[_Iterable[int]] = ..., weights: _Optional[int] = ..., other_sets: _Optional[_Iterable[_Union[WeightSet, _Mapping]]] = ...) -> None: ...

class Tuning(_message.Message):
    __slots__ = ("choices", "may_time", "budget_s", "passed_over")
    class ChoicesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Choice
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Choice, _Mapping]] = ...) -> None: ...
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    MAY_TIME_FIELD_NUMBER: _ClassVar[int]
    BUDGET_S_FIELD_NUMBER: _ClassVar[int]
    PASSED_OVER_FIELD_NUMBER: _ClassVar[int]
    choices: _containers.MessageMap[str, Choice]
    may_time: bool
    budget_s: float
    passed_over: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, choices: _Optional[_Mapping[str, Choice]] = ..., may_time: bool = ..., budget_s: _Optional[float] = ..., passed_over: _Optional[_Iterable[str]] = ...) -> None: ...

class Choice(_message.Message):
    __slots__ = ("ranges", "is_partial", "is_from_cache")
    RANGES_FIELD_NUMBER: _ClassVar[int]
    IS_PARTIAL_FIELD_NUMBER: _ClassVar[int]
    IS_FROM_CACHE_FIELD_NUMBER: _ClassVar[int]
    ranges: _containers.RepeatedCompositeFieldContainer[ChosenRange]
    is_partial: bool
    is_from_cache: bool
    def __init__(self, ranges: _Optional[_Iterable[_Union[ChosenRange, _Mapping]]] = ..., is_partial: bool = ..., is_from_cache: bool = ...) -> None: ...

class ChosenRange(_message.Message):
    __slots__ = ("largest", "candidate", "timings")
    LARGEST_FIELD_NUMBER: _ClassVar[int]
    CANDIDATE_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    largest: int
    candidate: str
    timings: _containers.RepeatedCompositeFieldContainer[Timing]
    def __init__(self, largest: _Optional[int] = ..., candidate: _Optional[str] = ..., timings: _Optional[_Iterable[_Union[Timing, _Mapping]]] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("size", "seconds", "default_seconds", "moved_bytes", "flops", "is_fp8")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MOVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    FLOPS_FIELD_NUMBER: _ClassVar[int]
    IS_FP8_FIELD_NUMBER: _ClassVar[int]
    size: int
    seconds: float
    default_seconds: float
    moved_bytes: float
    flops: float
    is_fp8: bool
    def __init__(self, size: _Optional[int] = ..., seconds: _Optional[float] = ..., default_seconds: _Optional[float] = ..., moved_bytes: _Optional[float] = ..., flops: _Optional[float] = ..., is_fp8: bool = ...) -> None: ...

class Card(_message.Message):
    __slots__ = ("name", "bytes_per_s", "flops_per_s", "fp8_flops_per_s")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    FLOPS_PER_S_FIELD_NUMBER: _ClassVar[int]
    FP8_FLOPS_PER_S_FIELD_NUMBER: _ClassVar[int]
    name: str
    bytes_per_s: float
    flops_per_s: float
    fp8_flops_per_s: float
    def __init__(self, name: _Optional[str] = ..., bytes_per_s: _Optional[float] = ..., flops_per_s: _Optional[float] = ..., fp8_flops_per_s: _Optional[float] = ...) -> None: ...

class Slice(_message.Message):
    __slots__ = ("model", "revision", "folder", "config_json", "rank", "size", "dtype", "gpu", "threads", "reference_kernels", "max_model_len", "max_num_batched_tokens", "max_num_seqs", "vocab_size", "enforce_eager", "deterministic", "quantization", "load_format", "fallbacks", "gathers", "instruction_set", "model_impl", "image_settings", "fp8_cache", "lora", "pooling_json", "drafter")
    class FallbacksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_KERNELS_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_BATCHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_SEQS_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    ENFORCE_EAGER_FIELD_NUMBER: _ClassVar[int]
    DETERMINISTIC_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    LOAD_FORMAT_FIELD_NUMBER: _ClassVar[int]
    FALLBACKS_FIELD_NUMBER: _ClassVar[int]
    GATHERS_FIELD_NUMBER: _ClassVar[int]
    INSTRUCTION_SET_FIELD_NUMBER: _ClassVar[int]
    MODEL_IMPL_FIELD_NUMBER: _ClassVar[int]
    IMAGE_SETTINGS_FIELD_NUMBER: _ClassVar[int]
    FP8_CACHE_FIELD_NUMBER: _ClassVar[int]
    LORA_FIELD_NUMBER: _ClassVar[int]
    POOLING_JSON_FIELD_NUMBER: _ClassVar[int]
    DRAFTER_FIELD_NUMBER: _ClassVar[int]
    model: str
    revision: str
    folder: str
    config_json: str
    rank: int
    size: int
    dtype: str
    gpu: str
    threads: int
    reference_kernels: bool
    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int
    vocab_size: int
    enforce_eager: bool
    deterministic: bool
    quantization: str
    load_format: str
    fallbacks: _containers.ScalarMap[str, str]
    gathers: bool
    instruction_set: str
    model_impl: str
    image_settings: str
    fp8_cache: bool
    lora: LoraSlots
    pooling_json: str
    drafter: Drafter
    def __init__(self, model: _Optional[str] = ..., revision: _Optional[str] = ..., folder: _Optional[str] = ..., config_json: _Optional[str] = ..., rank: _Optional[int] = ..., size: _Optional[int] = ..., dtype: _Optional[str] = ..., gpu: _Optional[str] = ..., threads: _Optional[int] = ..., reference_kernels: bool = ..., max_model_len: _Optional[int] = ..., max_num_batched_tokens: _Optional[int] = ..., max_num_seqs: _Optional[int] = ..., vocab_size: _Optional[int] = ..., enforce_eager: bool = ..., deterministic: bool = ..., quantization: _Optional[str] = ..., load_format: _Optional[str] = ..., fallbacks: _Optional[_Mapping[str, str]] = ..., gathers: bool = ..., instruction_set: _Optional[str] = ..., model_impl: _Optional[str] = ..., image_settings: _Optional[str] = ..., fp8_cache: bool = ..., lora: _Optional[_Union[LoraSlots, _Mapping]] = ..., pooling_json: _Optional[str] = ..., drafter: _Optional[_Union[Drafter, _Mapping]] = ...) -> None: ...

class LoraSlots(_message.Message):
    __slots__ = ("slots", "max_rank")
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    MAX_RANK_FIELD_NUMBER: _ClassVar[int]
    slots: int
    max_rank: int
    def __init__(self, slots: _Optional[int] = ..., max_rank: _Optional[int] = ...) -> None: ...

class Adaptable(_message.Message):
    __slots__ = ("name", "layers", "inputs", "outputs")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    layers: _containers.RepeatedScalarFieldContainer[int]
    inputs: int
    outputs: int
    def __init__(self, name: _Optional[str] = ..., layers: _Optional[_Iterable[int]] = ..., inputs: _Optional[int] = ..., outputs: _Optional[int] = ...) -> None: ...

class Drafter(_message.Message):
    __slots__ = ("is_head", "is_optional", "model", "revision", "folder", "config_json", "quantization", "lanes", "lane_tokens")
    IS_HEAD_FIELD_NUMBER: _ClassVar[int]
    IS_OPTIONAL_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    LANE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    is_head: bool
    is_optional: bool
    model: str
    revision: str
    folder: str
    config_json: str
    quantization: str
    lanes: int
    lane_tokens: int
    def __init__(self, is_head: bool = ..., is_optional: bool = ..., model: _Optional[str] = ..., revision: _Optional[str] = ..., folder: _Optional[str] = ..., config_json: _Optional[str] = ..., quantization: _Optional[str] = ..., lanes: _Optional[int] = ..., lane_tokens: _Optional[int] = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("rendezvous", "num_blocks", "graphs", "mirror_pages", "kept_epoch", "num_states", "mirror_state_pages", "mirror_ids", "tuning", "group_choices", "may_time_group", "store")
    class GroupChoicesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Choice
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Choice, _Mapping]] = ...) -> None: ...
    RENDEZVOUS_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    GRAPHS_FIELD_NUMBER: _ClassVar[int]
    MIRROR_PAGES_FIELD_NUMBER: _ClassVar[int]
    KEPT_EPOCH_FIELD_NUMBER: _ClassVar[int]
    NUM_STATES_FIELD_NUMBER: _ClassVar[int]
    MIRROR_STATE_PAGES_FIELD_NUMBER: _ClassVar[int]
    MIRROR_IDS_FIELD_NUMBER: _ClassVar[int]
    TUNING_FIELD_NUMBER: _ClassVar[int]
    GROUP_CHOICES_FIELD_NUMBER: _ClassVar[int]
    MAY_TIME_GROUP_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    rendezvous: str
    num_blocks: int
    graphs: GraphChecks
    mirror_pages: int
    kept_epoch: int
    num_states: int
    mirror_state_pages: int
    mirror_ids: _containers.RepeatedScalarFieldContainer[str]
    tuning: Tuning
    group_choices: _containers.MessageMap[str, Choice]
    may_time_group: bool
    store: StoreAccess
    def __init__(self, rendezvous: _Optional[str] = ..., num_blocks: _Optional[int] = ..., graphs: _Optional[_Union[GraphChecks, _Mapping]] = ..., mirror_pages: _Optional[int] = ..., kept_epoch: _Optional[int] = ..., num_states: _Optional[int] = ..., mirror_state_pages: _Optional[int] = ..., mirror_ids: _Optional[_Iterable[str]] = ..., tuning: _Optional[_Union[Tuning, _Mapping]] = ..., group_choices: _Optional[_Mapping[str, Choice]] = ..., may_time_group: bool = ..., store: _Optional[_Union[StoreAccess, _Mapping]] = ...) -> None: ...

class StoreAccess(_message.Message):
    __slots__ = ("url", "key")
    URL_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    url: str
    key: bytes
    def __init__(self, url: _Optional[str] = ..., key: _Optional[bytes] = ...) -> None: ...

class GraphChecks(_message.Message):
    __slots__ = ("avoided", "proven")
    AVOIDED_FIELD_NUMBER: _ClassVar[int]
    PROVEN_FIELD_NUMBER: _ClassVar[int]
    avoided: _containers.RepeatedScalarFieldContainer[str]
    proven: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, avoided: _Optional[_Iterable[str]] = ..., proven: _Optional[_Iterable[str]] = ...) -> None: ...

class Abort(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Kill(_message.Message):
    __slots__ = ("worker_id",)
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    worker_id: int
    def __init__(self, worker_id: _Optional[int] = ...) -> None: ...

class ControlResponse(_message.Message):
    __slots__ = ("worker_id", "pid", "exit", "responsive", "worker", "stacks", "unreachable_ranks", "signalled", "stopping", "challenge", "last_seat")
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    EXIT_FIELD_NUMBER: _ClassVar[int]
    RESPONSIVE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    UNREACHABLE_RANKS_FIELD_NUMBER: _ClassVar[int]
    SIGNALLED_FIELD_NUMBER: _ClassVar[int]
    STOPPING_FIELD_NUMBER: _ClassVar[int]
    CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    LAST_SEAT_FIELD_NUMBER: _ClassVar[int]
    worker_id: int
    pid: int
    exit: str
    responsive: bool
    worker: WorkerStatus
    stacks: str
    unreachable_ranks: _containers.RepeatedScalarFieldContainer[int]
    signalled: bool
    stopping: bool
    challenge: int
    last_seat: LastSeat
    def __init__(self, worker_id: _Optional[int] = ..., pid: _Optional[int] = ..., exit: _Optional[str] = ..., responsive: bool = ..., worker: _Optional[_Union[WorkerStatus, _Mapping]] = ..., stacks: _Optional[str] = ..., unreachable_ranks: _Optional[_Iterable[int]] = ..., signalled: bool = ..., stopping: bool = ..., challenge: _Optional[int] = ..., last_seat: _Optional[_Union[LastSeat, _Mapping]] = ...) -> None: ...

class LastSeat(_message.Message):
    __slots__ = ("rank", "size", "gpu", "run_started_at", "epoch")
    RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    RUN_STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    rank: int
    size: int
    gpu: str
    run_started_at: float
    epoch: int
    def __init__(self, rank: _Optional[int] = ..., size: _Optional[int] = ..., gpu: _Optional[str] = ..., run_started_at: _Optional[float] = ..., epoch: _Optional[int] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("epoch", "phase", "done", "total", "collectives", "finished_step", "failure", "machine", "max_blocks", "kernels", "rendezvous", "compiling", "weights_id", "fallback_count", "gpu_free_bytes", "checking", "failed_checks", "proven_graphs", "lacks_graphs", "capacity_blocks", "mirror", "prepared", "weight_bytes", "uses_transformers", "has_inexact_fallback", "verified", "files_problem", "cache_groups", "block_bytes", "state_bytes", "choices", "card", "passed_over", "group_choices", "trying", "tuning_s", "weights_origin", "unheld_reason", "adaptable", "adapter_digests", "is_encoder", "staged", "is_asleep", "staging_progress", "has_drafter", "lane_bytes", "head_bytes", "head_blocks")
    class FailedChecksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ChoicesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Choice
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Choice, _Mapping]] = ...) -> None: ...
    class PassedOverEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class GroupChoicesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Choice
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Choice, _Mapping]] = ...) -> None: ...
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVES_FIELD_NUMBER: _ClassVar[int]
    FINISHED_STEP_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    MAX_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    RENDEZVOUS_FIELD_NUMBER: _ClassVar[int]
    COMPILING_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_ID_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_COUNT_FIELD_NUMBER: _ClassVar[int]
    GPU_FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CHECKING_FIELD_NUMBER: _ClassVar[int]
    FAILED_CHECKS_FIELD_NUMBER: _ClassVar[int]
    PROVEN_GRAPHS_FIELD_NUMBER: _ClassVar[int]
    LACKS_GRAPHS_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MIRROR_FIELD_NUMBER: _ClassVar[int]
    PREPARED_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    USES_TRANSFORMERS_FIELD_NUMBER: _ClassVar[int]
    HAS_INEXACT_FALLBACK_FIELD_NUMBER: _ClassVar[int]
    VERIFIED_FIELD_NUMBER: _ClassVar[int]
    FILES_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    CACHE_GROUPS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    CARD_FIELD_NUMBER: _ClassVar[int]
    PASSED_OVER_FIELD_NUMBER: _ClassVar[int]
    GROUP_CHOICES_FIELD_NUMBER: _ClassVar[int]
    TRYING_FIELD_NUMBER: _ClassVar[int]
    TUNING_S_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_ORIGIN_FIELD_NUMBER: _ClassVar[int]
    UNHELD_REASON_FIELD_NUMBER: _ClassVar[int]
    ADAPTABLE_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    IS_ENCODER_FIELD_NUMBER: _ClassVar[int]
    STAGED_FIELD_NUMBER: _ClassVar[int]
    IS_ASLEEP_FIELD_NUMBER: _ClassVar[int]
    STAGING_PROGRESS_FIELD_NUMBER: _ClassVar[int]
    HAS_DRAFTER_FIELD_NUMBER: _ClassVar[int]
    LANE_BYTES_FIELD_NUMBER: _ClassVar[int]
    HEAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    HEAD_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    epoch: Epoch
    phase: Phase
    done: int
    total: int
    collectives: int
    finished_step: int
    failure: Failure
    machine: Machine
    max_blocks: int
    kernels: str
    rendezvous: str
    compiling: bool
    weights_id: str
    fallback_count: int
    gpu_free_bytes: int
    checking: str
    failed_checks: _containers.ScalarMap[str, str]
    proven_graphs: _containers.RepeatedScalarFieldContainer[str]
    lacks_graphs: bool
    capacity_blocks: int
    mirror: MirrorStatus
    prepared: int
    weight_bytes: int
    uses_transformers: bool
    has_inexact_fallback: bool
    verified: int
    files_problem: str
    cache_groups: _containers.RepeatedCompositeFieldContainer[CacheGroup]
    block_bytes: int
    state_bytes: int
    choices: _containers.MessageMap[str, Choice]
    card: Card
    passed_over: _containers.ScalarMap[str, str]
    group_choices: _containers.MessageMap[str, Choice]
    trying: str
    tuning_s: float
    weights_origin: WeightsOrigin
    unheld_reason: str
    adaptable: _containers.RepeatedCompositeFieldContainer[Adaptable]
    adapter_digests: _containers.RepeatedScalarFieldContainer[str]
    is_encoder: bool
    staged: Staged
    is_asleep: bool
    staging_progress: int
    has_drafter: bool
    lane_bytes: int
    head_bytes: int
    head_blocks: int
    def __init__(self, epoch: _Optional[_Union[Epoch, _Mapping]] = ..., phase: _Optional[_Union[Phase, str]] = ..., done: _Optional[int] = ..., total: _Optional[int] = ..., collectives: _Optional[int] = ..., finished_step: _Optional[int] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., machine: _Optional[_Union[Machine, _Mapping]] = ..., max_blocks: _Optional[int] = ..., kernels: _Optional[str] = ..., rendezvous: _Optional[str] = ..., compiling: bool = ..., weights_id: _Optional[str] = ..., fallback_count: _Optional[int] = ..., gpu_free_bytes: _Optional[int] = ..., checking: _Optional[str] = ..., failed_checks: _Optional[_Mapping[str, str]] = ..., proven_graphs: _Optional[_Iterable[str]] = ..., lacks_graphs: bool = ..., capacity_blocks: _Optional[int] = ..., mirror: _Optional[_Union[MirrorStatus, _Mapping]] = ..., prepared: _Optional[int] = ..., weight_bytes: _Optional[int] = ..., uses_transformers: bool = ..., has_inexact_fallback: bool = ..., verified: _Optional[int] = ..., files_problem: _Optional[str] = ..., cache_groups: _Optional[_Iterable[_Union[CacheGroup, _Mapping]]] = ..., block_bytes: _Optional[int] = ..., state_bytes: _Optional[int] = ..., choices: _Optional[_Mapping[str, Choice]] = ..., card: _Optional[_Union[Card, _Mapping]] = ..., passed_over: _Optional[_Mapping[str, str]] = ..., group_choices: _Optional[_Mapping[str, Choice]] = ..., trying: _Optional[str] = ..., tuning_s: _Optional[float] = ..., weights_origin: _Optional[_Union[WeightsOrigin, str]] = ..., unheld_reason: _Optional[str] = ..., adaptable: _Optional[_Iterable[_Union[Adaptable, _Mapping]]] = ..., adapter_digests: _Optional[_Iterable[str]] = ..., is_encoder: bool = ..., staged: _Optional[_Union[Staged, _Mapping]] = ..., is_asleep: bool = ..., staging_progress: _Optional[int] = ..., has_drafter: bool = ..., lane_bytes: _Optional[int] = ..., head_bytes: _Optional[int] = ..., head_blocks: _Optional[int] = ...) -> None: ...

class CacheGroup(_message.Message):
    __slots__ = ("window", "shape")
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    window: int
    shape: int
    def __init__(self, window: _Optional[int] = ..., shape: _Optional[int] = ...) -> None: ...

class MirrorStatus(_message.Message):
    __slots__ = ("id", "page_bytes", "room_bytes", "state_page_bytes")
    ID_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ROOM_BYTES_FIELD_NUMBER: _ClassVar[int]
    STATE_PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    id: str
    page_bytes: int
    room_bytes: int
    state_page_bytes: int
    def __init__(self, id: _Optional[str] = ..., page_bytes: _Optional[int] = ..., room_bytes: _Optional[int] = ..., state_page_bytes: _Optional[int] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "message", "traceback")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[Failure.Kind]
        KIND_EXCEPTION: _ClassVar[Failure.Kind]
        KIND_DEVICE: _ClassVar[Failure.Kind]
        KIND_PEER_LOST: _ClassVar[Failure.Kind]
        KIND_CONFIG: _ClassVar[Failure.Kind]
        KIND_DAMAGED_WEIGHTS: _ClassVar[Failure.Kind]
        KIND_DAMAGED_CACHE: _ClassVar[Failure.Kind]
        KIND_OPTIONAL_HEAD: _ClassVar[Failure.Kind]
    KIND_UNSPECIFIED: Failure.Kind
    KIND_EXCEPTION: Failure.Kind
    KIND_DEVICE: Failure.Kind
    KIND_PEER_LOST: Failure.Kind
    KIND_CONFIG: Failure.Kind
    KIND_DAMAGED_WEIGHTS: Failure.Kind
    KIND_DAMAGED_CACHE: Failure.Kind
    KIND_OPTIONAL_HEAD: Failure.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    kind: Failure.Kind
    message: str
    traceback: str
    def __init__(self, kind: _Optional[_Union[Failure.Kind, str]] = ..., message: _Optional[str] = ..., traceback: _Optional[str] = ...) -> None: ...

class Machine(_message.Message):
    __slots__ = ("host_id", "namespace_id", "gpus", "gpu_bfloat16", "cores", "native_cpu_kernels", "versions", "gpu_memory_bytes", "gpu_problem", "instruction_sets", "gpu_names", "processor")
    class VersionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class GpuMemoryBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class GpuNamesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    HOST_ID_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    GPU_BFLOAT16_FIELD_NUMBER: _ClassVar[int]
    CORES_FIELD_NUMBER: _ClassVar[int]
    NATIVE_CPU_KERNELS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    GPU_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    GPU_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    INSTRUCTION_SETS_FIELD_NUMBER: _ClassVar[int]
    GPU_NAMES_FIELD_NUMBER: _ClassVar[int]
    PROCESSOR_FIELD_NUMBER: _ClassVar[int]
    host_id: str
    namespace_id: str
    gpus: _containers.RepeatedScalarFieldContainer[str]
    gpu_bfloat16: bool
    cores: int
    native_cpu_kernels: bool
    versions: _containers.ScalarMap[str, str]
    gpu_memory_bytes: _containers.ScalarMap[str, int]
    gpu_problem: str
    instruction_sets: _containers.RepeatedScalarFieldContainer[str]
    gpu_names: _containers.ScalarMap[str, str]
    processor: str
    def __init__(self, host_id: _Optional[str] = ..., namespace_id: _Optional[str] = ..., gpus: _Optional[_Iterable[str]] = ..., gpu_bfloat16: bool = ..., cores: _Optional[int] = ..., native_cpu_kernels: bool = ..., versions: _Optional[_Mapping[str, str]] = ..., gpu_memory_bytes: _Optional[_Mapping[str, int]] = ..., gpu_problem: _Optional[str] = ..., instruction_sets: _Optional[_Iterable[str]] = ..., gpu_names: _Optional[_Mapping[str, str]] = ..., processor: _Optional[str] = ...) -> None: ...

class StepRequest(_message.Message):
    __slots__ = ("epoch", "step", "token_ids", "query_lens", "context_lens", "block_tables", "kept_tables", "sampled", "temperatures", "top_ks", "top_ps", "min_ps", "seeds", "logprobs", "penalties", "biases", "scored_rows", "scored_token_ids", "scored_logprobs", "awaits_masks", "masks", "rope_lens", "captures_graph", "restores", "pages", "saves", "images", "rope_shifts", "rope_axes", "state_sources", "state_stores", "state_restores", "state_saves", "block_shapes", "runs_canary", "store_job", "fetched_blocks", "run", "weights", "adapter_slots", "adapter_parts", "pooling", "drafting")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    QUERY_LENS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LENS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TABLES_FIELD_NUMBER: _ClassVar[int]
    KEPT_TABLES_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURES_FIELD_NUMBER: _ClassVar[int]
    TOP_KS_FIELD_NUMBER: _ClassVar[int]
    TOP_PS_FIELD_NUMBER: _ClassVar[int]
    MIN_PS_FIELD_NUMBER: _ClassVar[int]
    SEEDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PENALTIES_FIELD_NUMBER: _ClassVar[int]
    BIASES_FIELD_NUMBER: _ClassVar[int]
    SCORED_ROWS_FIELD_NUMBER: _ClassVar[int]
    SCORED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SCORED_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    AWAITS_MASKS_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    ROPE_LENS_FIELD_NUMBER: _ClassVar[int]
    CAPTURES_GRAPH_FIELD_NUMBER: _ClassVar[int]
    RESTORES_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    SAVES_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    ROPE_SHIFTS_FIELD_NUMBER: _ClassVar[int]
    ROPE_AXES_FIELD_NUMBER: _ClassVar[int]
    STATE_SOURCES_FIELD_NUMBER: _ClassVar[int]
    STATE_STORES_FIELD_NUMBER: _ClassVar[int]
    STATE_RESTORES_FIELD_NUMBER: _ClassVar[int]
    STATE_SAVES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SHAPES_FIELD_NUMBER: _ClassVar[int]
    RUNS_CANARY_FIELD_NUMBER: _ClassVar[int]
    STORE_JOB_FIELD_NUMBER: _ClassVar[int]
    FETCHED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_SLOTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_PARTS_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    DRAFTING_FIELD_NUMBER: _ClassVar[int]
    epoch: Epoch
    step: int
    token_ids: bytes
    query_lens: bytes
    context_lens: bytes
    block_tables: bytes
    kept_tables: bytes
    sampled: bytes
    temperatures: bytes
    top_ks: bytes
    top_ps: bytes
    min_ps: bytes
    seeds: bytes
    logprobs: bytes
    penalties: Penalties
    biases: _containers.RepeatedCompositeFieldContainer[Biases]
    scored_rows: bytes
    scored_token_ids: bytes
    scored_logprobs: bytes
    awaits_masks: bool
    masks: Masks
    rope_lens: bytes
    captures_graph: bool
    restores: bytes
    pages: bytes
    saves: bytes
    images: Images
    rope_shifts: bytes
    rope_axes: bytes
    state_sources: bytes
    state_stores: bytes
    state_restores: bytes
    state_saves: bytes
    block_shapes: bytes
    runs_canary: bool
    store_job: StoreJob
    fetched_blocks: bytes
    run: DecodeRun
    weights: int
    adapter_slots: bytes
    adapter_parts: _containers.RepeatedCompositeFieldContainer[AdapterPart]
    pooling: _containers.RepeatedCompositeFieldContainer[PoolingEntry]
    drafting: Drafting
    def __init__(self, epoch: _Optional[_Union[Epoch, _Mapping]] = ..., step: _Optional[int] = ..., token_ids: _Optional[bytes] = ..., query_lens: _Optional[bytes] = ..., context_lens: _Optional[bytes] = ..., block_tables: _Optional[bytes] = ..., kept_tables: _Optional[bytes] = ..., sampled: _Optional[bytes] = ..., temperatures: _Optional[bytes] = ..., top_ks: _Optional[bytes] = ..., top_ps: _Optional[bytes] = ..., min_ps: _Optional[bytes] = ..., seeds: _Optional[bytes] = ..., logprobs: _Optional[bytes] = ..., penalties: _Optional[_Union[Penalties, _Mapping]] = ..., biases: _Optional[_Iterable[_Union[Biases, _Mapping]]] = ..., scored_rows: _Optional[bytes] = ..., scored_token_ids: _Optional[bytes] = ..., scored_logprobs: _Optional[bytes] = ..., awaits_masks: bool = ..., masks: _Optional[_Union[Masks, _Mapping]] = ..., rope_lens: _Optional[bytes] = ..., captures_graph: bool = ..., restores: _Optional[bytes] = ..., pages: _Optional[bytes] = ..., saves: _Optional[bytes] = ..., images: _Optional[_Union[Images, _Mapping]] = ..., rope_shifts: _Optional[bytes] = ..., rope_axes: _Optional[bytes] = ..., state_sources: _Optional[bytes] = ..., state_stores: _Optional[bytes] = ..., state_restores: _Optional[bytes] = ..., state_saves: _Optional[bytes] = ..., block_shapes: _Optional[bytes] = ..., runs_canary: bool = ..., store_job: _Optional[_Union[StoreJob, _Mapping]] = ..., fetched_blocks: _Optional[bytes] = ..., run: _Optional[_Union[DecodeRun, _Mapping]] = ..., weights: _Optional[int] = ..., adapter_slots: _Optional[bytes] = ..., adapter_parts: _Optional[_Iterable[_Union[AdapterPart, _Mapping]]] = ..., pooling: _Optional[_Iterable[_Union[PoolingEntry, _Mapping]]] = ..., drafting: _Optional[_Union[Drafting, _Mapping]] = ...) -> None: ...

class AdapterPart(_message.Message):
    __slots__ = ("slot", "is_first", "rows", "digest")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    IS_FIRST_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    slot: int
    is_first: bool
    rows: _containers.RepeatedCompositeFieldContainer[AdapterRows]
    digest: str
    def __init__(self, slot: _Optional[int] = ..., is_first: bool = ..., rows: _Optional[_Iterable[_Union[AdapterRows, _Mapping]]] = ..., digest: _Optional[str] = ...) -> None: ...

class AdapterRows(_message.Message):
    __slots__ = ("module", "rank", "scale", "is_b", "dtype", "first_row", "data")
    MODULE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    IS_B_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    module: str
    rank: int
    scale: float
    is_b: bool
    dtype: str
    first_row: int
    data: bytes
    def __init__(self, module: _Optional[str] = ..., rank: _Optional[int] = ..., scale: _Optional[float] = ..., is_b: bool = ..., dtype: _Optional[str] = ..., first_row: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class PoolingEntry(_message.Message):
    __slots__ = ("sequence", "first_position", "sums", "finishes", "second_segment_start")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    FIRST_POSITION_FIELD_NUMBER: _ClassVar[int]
    SUMS_FIELD_NUMBER: _ClassVar[int]
    FINISHES_FIELD_NUMBER: _ClassVar[int]
    SECOND_SEGMENT_START_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    first_position: int
    sums: bytes
    finishes: bool
    second_segment_start: int
    def __init__(self, sequence: _Optional[int] = ..., first_position: _Optional[int] = ..., sums: _Optional[bytes] = ..., finishes: bool = ..., second_segment_start: _Optional[int] = ...) -> None: ...

class DecodeRun(_message.Message):
    __slots__ = ("steps", "end_token_ids")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    END_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    steps: int
    end_token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, steps: _Optional[int] = ..., end_token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Drafting(_message.Message):
    __slots__ = ("entries", "least_confidence", "catch_up_tokens")
    class Entry(_message.Message):
        __slots__ = ("sequence", "lane", "is_new", "most_guesses", "earlier_token_ids", "next_token_id", "kept_until")
        SEQUENCE_FIELD_NUMBER: _ClassVar[int]
        LANE_FIELD_NUMBER: _ClassVar[int]
        IS_NEW_FIELD_NUMBER: _ClassVar[int]
        MOST_GUESSES_FIELD_NUMBER: _ClassVar[int]
        EARLIER_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
        NEXT_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
        KEPT_UNTIL_FIELD_NUMBER: _ClassVar[int]
        sequence: int
        lane: int
        is_new: bool
        most_guesses: int
        earlier_token_ids: bytes
        next_token_id: int
        kept_until: int
        def __init__(self, sequence: _Optional[int] = ..., lane: _Optional[int] = ..., is_new: bool = ..., most_guesses: _Optional[int] = ..., earlier_token_ids: _Optional[bytes] = ..., next_token_id: _Optional[int] = ..., kept_until: _Optional[int] = ...) -> None: ...
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    LEAST_CONFIDENCE_FIELD_NUMBER: _ClassVar[int]
    CATCH_UP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[Drafting.Entry]
    least_confidence: float
    catch_up_tokens: int
    def __init__(self, entries: _Optional[_Iterable[_Union[Drafting.Entry, _Mapping]]] = ..., least_confidence: _Optional[float] = ..., catch_up_tokens: _Optional[int] = ...) -> None: ...

class Drafts(_message.Message):
    __slots__ = ("runs", "seconds", "passes", "catch_up_s", "caught_up_tokens")
    class Run(_message.Message):
        __slots__ = ("position", "token_ids", "confidences", "behind")
        POSITION_FIELD_NUMBER: _ClassVar[int]
        TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
        CONFIDENCES_FIELD_NUMBER: _ClassVar[int]
        BEHIND_FIELD_NUMBER: _ClassVar[int]
        position: int
        token_ids: _containers.RepeatedScalarFieldContainer[int]
        confidences: _containers.RepeatedScalarFieldContainer[float]
        behind: int
        def __init__(self, position: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., confidences: _Optional[_Iterable[float]] = ..., behind: _Optional[int] = ...) -> None: ...
    RUNS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    PASSES_FIELD_NUMBER: _ClassVar[int]
    CATCH_UP_S_FIELD_NUMBER: _ClassVar[int]
    CAUGHT_UP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    runs: _containers.RepeatedCompositeFieldContainer[Drafts.Run]
    seconds: float
    passes: int
    catch_up_s: float
    caught_up_tokens: int
    def __init__(self, runs: _Optional[_Iterable[_Union[Drafts.Run, _Mapping]]] = ..., seconds: _Optional[float] = ..., passes: _Optional[int] = ..., catch_up_s: _Optional[float] = ..., caught_up_tokens: _Optional[int] = ...) -> None: ...

class StoreJob(_message.Message):
    __slots__ = ("number", "kind", "entries", "timeout_s")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[StoreJob.Kind]
        KIND_LOOK: _ClassVar[StoreJob.Kind]
        KIND_FETCH: _ClassVar[StoreJob.Kind]
        KIND_WRITE: _ClassVar[StoreJob.Kind]
        KIND_DROP: _ClassVar[StoreJob.Kind]
    KIND_UNSPECIFIED: StoreJob.Kind
    KIND_LOOK: StoreJob.Kind
    KIND_FETCH: StoreJob.Kind
    KIND_WRITE: StoreJob.Kind
    KIND_DROP: StoreJob.Kind
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    number: int
    kind: StoreJob.Kind
    entries: _containers.RepeatedCompositeFieldContainer[StoreEntry]
    timeout_s: float
    def __init__(self, number: _Optional[int] = ..., kind: _Optional[_Union[StoreJob.Kind, str]] = ..., entries: _Optional[_Iterable[_Union[StoreEntry, _Mapping]]] = ..., timeout_s: _Optional[float] = ...) -> None: ...

class StoreEntry(_message.Message):
    __slots__ = ("name", "page", "shape", "is_state")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    IS_STATE_FIELD_NUMBER: _ClassVar[int]
    name: bytes
    page: int
    shape: int
    is_state: bool
    def __init__(self, name: _Optional[bytes] = ..., page: _Optional[int] = ..., shape: _Optional[int] = ..., is_state: bool = ...) -> None: ...

class StoreResult(_message.Message):
    __slots__ = ("number", "done", "error", "rejected", "moved_bytes")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    REJECTED_FIELD_NUMBER: _ClassVar[int]
    MOVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    number: int
    done: bytes
    error: str
    rejected: int
    moved_bytes: int
    def __init__(self, number: _Optional[int] = ..., done: _Optional[bytes] = ..., error: _Optional[str] = ..., rejected: _Optional[int] = ..., moved_bytes: _Optional[int] = ...) -> None: ...

class Images(_message.Message):
    __slots__ = ("dropped", "pieces", "rows", "begun")
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    BEGUN_FIELD_NUMBER: _ClassVar[int]
    dropped: _containers.RepeatedScalarFieldContainer[int]
    pieces: _containers.RepeatedCompositeFieldContainer[ImagePiece]
    rows: bytes
    begun: _containers.RepeatedCompositeFieldContainer[ImagePiece]
    def __init__(self, dropped: _Optional[_Iterable[int]] = ..., pieces: _Optional[_Iterable[_Union[ImagePiece, _Mapping]]] = ..., rows: _Optional[bytes] = ..., begun: _Optional[_Iterable[_Union[ImagePiece, _Mapping]]] = ...) -> None: ...

class ImagePiece(_message.Message):
    __slots__ = ("number", "rank", "pixels")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    number: int
    rank: int
    pixels: bytes
    def __init__(self, number: _Optional[int] = ..., rank: _Optional[int] = ..., pixels: _Optional[bytes] = ...) -> None: ...

class Biases(_message.Message):
    __slots__ = ("samples", "token_ids", "values")
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    samples: bytes
    token_ids: bytes
    values: bytes
    def __init__(self, samples: _Optional[bytes] = ..., token_ids: _Optional[bytes] = ..., values: _Optional[bytes] = ...) -> None: ...

class Masks(_message.Message):
    __slots__ = ("samples", "bits")
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    BITS_FIELD_NUMBER: _ClassVar[int]
    samples: bytes
    bits: bytes
    def __init__(self, samples: _Optional[bytes] = ..., bits: _Optional[bytes] = ...) -> None: ...

class Penalties(_message.Message):
    __slots__ = ("rows", "settings", "token_ids")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    rows: bytes
    settings: bytes
    token_ids: bytes
    def __init__(self, rows: _Optional[bytes] = ..., settings: _Optional[bytes] = ..., token_ids: _Optional[bytes] = ...) -> None: ...

class StepResponse(_message.Message):
    __slots__ = ("epoch", "step", "token_ids", "logprobs", "scores", "lacks_graphs", "mirrored_step", "unmirrored_steps", "stragglers", "restore_s", "encoded_pieces", "canary_digest", "canary_s", "compute_s", "damaged_pages", "damaged_state_pages", "store_result", "pooled", "drafts")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    LACKS_GRAPHS_FIELD_NUMBER: _ClassVar[int]
    MIRRORED_STEP_FIELD_NUMBER: _ClassVar[int]
    UNMIRRORED_STEPS_FIELD_NUMBER: _ClassVar[int]
    STRAGGLERS_FIELD_NUMBER: _ClassVar[int]
    RESTORE_S_FIELD_NUMBER: _ClassVar[int]
    ENCODED_PIECES_FIELD_NUMBER: _ClassVar[int]
    CANARY_DIGEST_FIELD_NUMBER: _ClassVar[int]
    CANARY_S_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_S_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_PAGES_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_STATE_PAGES_FIELD_NUMBER: _ClassVar[int]
    STORE_RESULT_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_FIELD_NUMBER: _ClassVar[int]
    epoch: Epoch
    step: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[Logprobs]
    scores: _containers.RepeatedCompositeFieldContainer[Logprobs]
    lacks_graphs: bool
    mirrored_step: int
    unmirrored_steps: _containers.RepeatedScalarFieldContainer[int]
    stragglers: _containers.RepeatedScalarFieldContainer[int]
    restore_s: float
    encoded_pieces: _containers.RepeatedScalarFieldContainer[int]
    canary_digest: bytes
    canary_s: float
    compute_s: float
    damaged_pages: _containers.RepeatedScalarFieldContainer[int]
    damaged_state_pages: _containers.RepeatedScalarFieldContainer[int]
    store_result: StoreResult
    pooled: _containers.RepeatedScalarFieldContainer[bytes]
    drafts: Drafts
    def __init__(self, epoch: _Optional[_Union[Epoch, _Mapping]] = ..., step: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[_Union[Logprobs, _Mapping]]] = ..., scores: _Optional[_Iterable[_Union[Logprobs, _Mapping]]] = ..., lacks_graphs: bool = ..., mirrored_step: _Optional[int] = ..., unmirrored_steps: _Optional[_Iterable[int]] = ..., stragglers: _Optional[_Iterable[int]] = ..., restore_s: _Optional[float] = ..., encoded_pieces: _Optional[_Iterable[int]] = ..., canary_digest: _Optional[bytes] = ..., canary_s: _Optional[float] = ..., compute_s: _Optional[float] = ..., damaged_pages: _Optional[_Iterable[int]] = ..., damaged_state_pages: _Optional[_Iterable[int]] = ..., store_result: _Optional[_Union[StoreResult, _Mapping]] = ..., pooled: _Optional[_Iterable[bytes]] = ..., drafts: _Optional[_Union[Drafts, _Mapping]] = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("logprob", "top_token_ids", "top_logprobs", "rank")
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    logprob: float
    top_token_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    rank: int
    def __init__(self, logprob: _Optional[float] = ..., top_token_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ..., rank: _Optional[int] = ...) -> None: ...
