from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PartKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PART_KIND_UNSPECIFIED: _ClassVar[PartKind]
    PART_KIND_MORE: _ClassVar[PartKind]
    PART_KIND_LAST: _ClassVar[PartKind]
    PART_KIND_ABANDONED: _ClassVar[PartKind]

class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STATE_UNSPECIFIED: _ClassVar[State]
    STATE_STARTING: _ClassVar[State]
    STATE_READY: _ClassVar[State]
    STATE_RECOVERING: _ClassVar[State]
    STATE_DRAINING: _ClassVar[State]
    STATE_SLEEPING: _ClassVar[State]

class FailureKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FAILURE_KIND_UNSPECIFIED: _ClassVar[FailureKind]
    FAILURE_KIND_INVALID: _ClassVar[FailureKind]
    FAILURE_KIND_UNAVAILABLE: _ClassVar[FailureKind]
    FAILURE_KIND_OVERLOADED: _ClassVar[FailureKind]
    FAILURE_KIND_QUARANTINED: _ClassVar[FailureKind]
    FAILURE_KIND_NOT_FINITE: _ClassVar[FailureKind]
PART_KIND_UNSPECIFIED: PartKind
PART_KIND_MORE: PartKind
PART_KIND_LAST: PartKind
PART_KIND_ABANDONED: PartKind
STATE_UNSPECIFIED: State
STATE_STARTING: State
STATE_READY: State
STATE_RECOVERING: State
STATE_DRAINING: State
STATE_SLEEPING: State
FAILURE_KIND_UNSPECIFIED: FailureKind
FAILURE_KIND_INVALID: FailureKind
FAILURE_KIND_UNAVAILABLE: FailureKind
FAILURE_KIND_OVERLOADED: FailureKind
FAILURE_KIND_QUARANTINED: FailureKind
FAILURE_KIND_NOT_FINITE: FailureKind

class LinkRequest(_message.Message):
    __slots__ = ("hello", "submits", "part", "part_kind", "cancelled", "stopped", "notices", "released_weights_ids", "released_adapters", "question")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    SUBMITS_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    PART_KIND_FIELD_NUMBER: _ClassVar[int]
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    RELEASED_WEIGHTS_IDS_FIELD_NUMBER: _ClassVar[int]
    RELEASED_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    submits: _containers.RepeatedScalarFieldContainer[bytes]
    part: bytes
    part_kind: PartKind
    cancelled: _containers.RepeatedScalarFieldContainer[int]
    stopped: _containers.RepeatedScalarFieldContainer[int]
    notices: _containers.RepeatedScalarFieldContainer[bytes]
    released_weights_ids: _containers.RepeatedScalarFieldContainer[str]
    released_adapters: _containers.RepeatedScalarFieldContainer[str]
    question: int
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., submits: _Optional[_Iterable[bytes]] = ..., part: _Optional[bytes] = ..., part_kind: _Optional[_Union[PartKind, str]] = ..., cancelled: _Optional[_Iterable[int]] = ..., stopped: _Optional[_Iterable[int]] = ..., notices: _Optional[_Iterable[bytes]] = ..., released_weights_ids: _Optional[_Iterable[str]] = ..., released_adapters: _Optional[_Iterable[str]] = ..., question: _Optional[int] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("oldest_protocol", "newest_protocol", "heartbeat_interval_s", "reads_holdings")
    OLDEST_PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    NEWEST_PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_INTERVAL_S_FIELD_NUMBER: _ClassVar[int]
    READS_HOLDINGS_FIELD_NUMBER: _ClassVar[int]
    oldest_protocol: int
    newest_protocol: int
    heartbeat_interval_s: float
    reads_holdings: bool
    def __init__(self, oldest_protocol: _Optional[int] = ..., newest_protocol: _Optional[int] = ..., heartbeat_interval_s: _Optional[float] = ..., reads_holdings: bool = ...) -> None: ...

class Submit(_message.Message):
    __slots__ = ("completions", "request_id", "weights_id", "tenant", "tenant_proof", "prompt", "max_len", "sampling_json", "plan_json", "images", "adapter", "pool")
    COMPLETIONS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_ID_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    TENANT_PROOF_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    MAX_LEN_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_JSON_FIELD_NUMBER: _ClassVar[int]
    PLAN_JSON_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    completions: _containers.RepeatedCompositeFieldContainer[Completion]
    request_id: str
    weights_id: str
    tenant: str
    tenant_proof: bytes
    prompt: bytes
    max_len: int
    sampling_json: str
    plan_json: str
    images: _containers.RepeatedCompositeFieldContainer[Image]
    adapter: str
    pool: PoolTask
    def __init__(self, completions: _Optional[_Iterable[_Union[Completion, _Mapping]]] = ..., request_id: _Optional[str] = ..., weights_id: _Optional[str] = ..., tenant: _Optional[str] = ..., tenant_proof: _Optional[bytes] = ..., prompt: _Optional[bytes] = ..., max_len: _Optional[int] = ..., sampling_json: _Optional[str] = ..., plan_json: _Optional[str] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ..., adapter: _Optional[str] = ..., pool: _Optional[_Union[PoolTask, _Mapping]] = ...) -> None: ...

class PoolTask(_message.Message):
    __slots__ = ("first_position", "second_segment_start")
    FIRST_POSITION_FIELD_NUMBER: _ClassVar[int]
    SECOND_SEGMENT_START_FIELD_NUMBER: _ClassVar[int]
    first_position: int
    second_segment_start: int
    def __init__(self, first_position: _Optional[int] = ..., second_segment_start: _Optional[int] = ...) -> None: ...

class Completion(_message.Message):
    __slots__ = ("number", "seed", "resumed")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    RESUMED_FIELD_NUMBER: _ClassVar[int]
    number: int
    seed: int
    resumed: bytes
    def __init__(self, number: _Optional[int] = ..., seed: _Optional[int] = ..., resumed: _Optional[bytes] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("start", "file", "data_url")
    START_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    DATA_URL_FIELD_NUMBER: _ClassVar[int]
    start: int
    file: bytes
    data_url: str
    def __init__(self, start: _Optional[int] = ..., file: _Optional[bytes] = ..., data_url: _Optional[str] = ...) -> None: ...

class LinkResponse(_message.Message):
    __slots__ = ("status", "accepted", "starts", "scores", "numbers", "token_ids", "details", "failures", "notices", "vectors", "holdings", "answer", "record")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    VECTORS_FIELD_NUMBER: _ClassVar[int]
    HOLDINGS_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    status: Status
    accepted: _containers.RepeatedScalarFieldContainer[int]
    starts: _containers.RepeatedCompositeFieldContainer[Start]
    scores: _containers.RepeatedCompositeFieldContainer[Scores]
    numbers: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    details: _containers.RepeatedCompositeFieldContainer[TokenDetail]
    failures: _containers.RepeatedCompositeFieldContainer[Failure]
    notices: _containers.RepeatedScalarFieldContainer[bytes]
    vectors: _containers.RepeatedCompositeFieldContainer[Vector]
    holdings: Holdings
    answer: int
    record: Record
    def __init__(self, status: _Optional[_Union[Status, _Mapping]] = ..., accepted: _Optional[_Iterable[int]] = ..., starts: _Optional[_Iterable[_Union[Start, _Mapping]]] = ..., scores: _Optional[_Iterable[_Union[Scores, _Mapping]]] = ..., numbers: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., details: _Optional[_Iterable[_Union[TokenDetail, _Mapping]]] = ..., failures: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ..., notices: _Optional[_Iterable[bytes]] = ..., vectors: _Optional[_Iterable[_Union[Vector, _Mapping]]] = ..., holdings: _Optional[_Union[Holdings, _Mapping]] = ..., answer: _Optional[int] = ..., record: _Optional[_Union[Record, _Mapping]] = ...) -> None: ...

class Record(_message.Message):
    __slots__ = ("made", "under_way")
    MADE_FIELD_NUMBER: _ClassVar[int]
    UNDER_WAY_FIELD_NUMBER: _ClassVar[int]
    made: _containers.RepeatedCompositeFieldContainer[Change]
    under_way: _containers.RepeatedCompositeFieldContainer[Change]
    def __init__(self, made: _Optional[_Iterable[_Union[Change, _Mapping]]] = ..., under_way: _Optional[_Iterable[_Union[Change, _Mapping]]] = ...) -> None: ...

class Change(_message.Message):
    __slots__ = ("kind", "served_names", "text_id", "name", "stamp", "value", "path", "replaced_weights_ids", "woken_tags")
    KIND_FIELD_NUMBER: _ClassVar[int]
    SERVED_NAMES_FIELD_NUMBER: _ClassVar[int]
    TEXT_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    REPLACED_WEIGHTS_IDS_FIELD_NUMBER: _ClassVar[int]
    WOKEN_TAGS_FIELD_NUMBER: _ClassVar[int]
    kind: str
    served_names: _containers.RepeatedScalarFieldContainer[str]
    text_id: str
    name: str
    stamp: int
    value: str
    path: str
    replaced_weights_ids: _containers.RepeatedScalarFieldContainer[str]
    woken_tags: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, kind: _Optional[str] = ..., served_names: _Optional[_Iterable[str]] = ..., text_id: _Optional[str] = ..., name: _Optional[str] = ..., stamp: _Optional[int] = ..., value: _Optional[str] = ..., path: _Optional[str] = ..., replaced_weights_ids: _Optional[_Iterable[str]] = ..., woken_tags: _Optional[_Iterable[str]] = ...) -> None: ...

class MakeChangeRequest(_message.Message):
    __slots__ = ("change", "is_on_time", "sleep_level", "sleep_mode")
    CHANGE_FIELD_NUMBER: _ClassVar[int]
    IS_ON_TIME_FIELD_NUMBER: _ClassVar[int]
    SLEEP_LEVEL_FIELD_NUMBER: _ClassVar[int]
    SLEEP_MODE_FIELD_NUMBER: _ClassVar[int]
    change: Change
    is_on_time: bool
    sleep_level: int
    sleep_mode: str
    def __init__(self, change: _Optional[_Union[Change, _Mapping]] = ..., is_on_time: bool = ..., sleep_level: _Optional[int] = ..., sleep_mode: _Optional[str] = ...) -> None: ...

class MakeChangeResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Vector(_message.Message):
    __slots__ = ("number", "values")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    number: int
    values: bytes
    def __init__(self, number: _Optional[int] = ..., values: _Optional[bytes] = ...) -> None: ...

class Holdings(_message.Message):
    __slots__ = ("older_weights_ids", "adapters", "retired_adapters")
    OLDER_WEIGHTS_IDS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    RETIRED_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    older_weights_ids: _containers.RepeatedScalarFieldContainer[str]
    adapters: _containers.RepeatedCompositeFieldContainer[NamedAdapter]
    retired_adapters: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, older_weights_ids: _Optional[_Iterable[str]] = ..., adapters: _Optional[_Iterable[_Union[NamedAdapter, _Mapping]]] = ..., retired_adapters: _Optional[_Iterable[str]] = ...) -> None: ...

class NamedAdapter(_message.Message):
    __slots__ = ("name", "digest")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    name: str
    digest: str
    def __init__(self, name: _Optional[str] = ..., digest: _Optional[str] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("protocol", "state", "identity", "running", "waiting", "waiting_tokens", "used_tokens", "total_tokens", "shards", "faults", "crashes", "run_id", "phalanx_version")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    WAITING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    USED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    CRASHES_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    PHALANX_VERSION_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    state: State
    identity: Identity
    running: int
    waiting: int
    waiting_tokens: int
    used_tokens: int
    total_tokens: int
    shards: int
    faults: int
    crashes: int
    run_id: str
    phalanx_version: str
    def __init__(self, protocol: _Optional[int] = ..., state: _Optional[_Union[State, str]] = ..., identity: _Optional[_Union[Identity, _Mapping]] = ..., running: _Optional[int] = ..., waiting: _Optional[int] = ..., waiting_tokens: _Optional[int] = ..., used_tokens: _Optional[int] = ..., total_tokens: _Optional[int] = ..., shards: _Optional[int] = ..., faults: _Optional[int] = ..., crashes: _Optional[int] = ..., run_id: _Optional[str] = ..., phalanx_version: _Optional[str] = ...) -> None: ...

class Identity(_message.Message):
    __slots__ = ("served_names", "weights_id", "arithmetic", "text_id", "max_model_len", "max_seqs", "device", "dtype", "first_weights_id")
    SERVED_NAMES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_ID_FIELD_NUMBER: _ClassVar[int]
    ARITHMETIC_FIELD_NUMBER: _ClassVar[int]
    TEXT_ID_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    FIRST_WEIGHTS_ID_FIELD_NUMBER: _ClassVar[int]
    served_names: _containers.RepeatedScalarFieldContainer[str]
    weights_id: str
    arithmetic: str
    text_id: str
    max_model_len: int
    max_seqs: int
    device: str
    dtype: str
    first_weights_id: str
    def __init__(self, served_names: _Optional[_Iterable[str]] = ..., weights_id: _Optional[str] = ..., arithmetic: _Optional[str] = ..., text_id: _Optional[str] = ..., max_model_len: _Optional[int] = ..., max_seqs: _Optional[int] = ..., device: _Optional[str] = ..., dtype: _Optional[str] = ..., first_weights_id: _Optional[str] = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ("number", "looked_up_tokens", "cached_tokens")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    LOOKED_UP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    number: int
    looked_up_tokens: int
    cached_tokens: int
    def __init__(self, number: _Optional[int] = ..., looked_up_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ...) -> None: ...

class Scores(_message.Message):
    __slots__ = ("number", "logprobs")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    number: int
    logprobs: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, number: _Optional[int] = ..., logprobs: _Optional[_Iterable[bytes]] = ...) -> None: ...

class TokenDetail(_message.Message):
    __slots__ = ("index", "logprobs", "finish_reason")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    index: int
    logprobs: bytes
    finish_reason: str
    def __init__(self, index: _Optional[int] = ..., logprobs: _Optional[bytes] = ..., finish_reason: _Optional[str] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("number", "kind", "message", "field")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    number: int
    kind: FailureKind
    message: str
    field: str
    def __init__(self, number: _Optional[int] = ..., kind: _Optional[_Union[FailureKind, str]] = ..., message: _Optional[str] = ..., field: _Optional[str] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("part",)
    PART_FIELD_NUMBER: _ClassVar[int]
    part: bytes
    def __init__(self, part: _Optional[bytes] = ...) -> None: ...

class ModelText(_message.Message):
    __slots__ = ("model_json", "flags_json", "tokenizer_json", "tokenizer_settings_json")
    MODEL_JSON_FIELD_NUMBER: _ClassVar[int]
    FLAGS_JSON_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_JSON_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_SETTINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    model_json: str
    flags_json: str
    tokenizer_json: str
    tokenizer_settings_json: str
    def __init__(self, model_json: _Optional[str] = ..., flags_json: _Optional[str] = ..., tokenizer_json: _Optional[str] = ..., tokenizer_settings_json: _Optional[str] = ...) -> None: ...
