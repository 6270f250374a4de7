"""Fits the flags to the shards at hand: device, type, threads, transport and the size of the KV cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from phalanx.errors import ConfigError
from phalanx.protos import MAX_BLOCKS
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.cache_groups import STATES_EACH, CacheGroups, most_sequences
from phalanx.scheduler.config import BatchConfig, Config, DeviceConfig, ModelConfig
from phalanx.scheduler.group.cache_size import Budget, CacheSize
from phalanx.scheduler.group.device_limits import DeviceLimits, choose_limits, spare_tokens
from phalanx.scheduler.group.members.shard_view import ShardView, assign_gpus
from phalanx.scheduler.group.weights.adapter_fit import Matrices, check_fit, list_matrices
from phalanx.scheduler.model import Model

_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
"""These families' activations overflow float16. The self-check would not notice, because its inputs are random."""
_FEW_SEQUENCES = 16
"""Without --max-num-seqs, states for fewer running sequences than this are worth a warning."""
_MOST_LANES = 16
_DEAR_HEAD = 1.25
"""A context that does not fit in any case must grow by this factor to be worth more than a prediction head."""
_SHORTEST_LANE = 64


@dataclass(frozen=True)
class Placement:
    """The choices that the first group makes. Every later group keeps them, because open requests depend on them."""

    device: str
    dtype: str
    reference_kernels: bool
    limits: DeviceLimits
    positions: int
    """The longest context that shards prepare for."""
    warnings: tuple[str, ...] = ()
    num_blocks: int = 0
    """The first group's KV cache, or 0 until it has loaded. A group of another size has another number of blocks."""
    weights_id: str = ""
    """A digest of the checkpoint that new calls get, and of the model's settings. An update changes it."""
    instruction_set: str = ""
    """The instruction set of every rank, if the ranks use the native CPU kernels."""
    arithmetic: tuple[str, ...] = ()
    """For each rank, the GPU model or CPU kernels that the last bits of its results depend on."""
    gpu_free_bytes: int = 0
    """The least free GPU memory that a rank of the first group found. The cache's size counts on that much."""
    cache_groups: CacheGroups = field(default_factory=CacheGroups)
    num_states: int = 0
    """The first group's recurrent states, or 0 if the model has no recurrent layers."""
    is_encoder: bool = False
    """Set once the first group has loaded. An encoder has no cache."""
    adaptable: Matrices = field(default_factory=dict, repr=False)

    @property
    def has_loaded(self) -> bool:
        """Whether the first group has."""
        return bool(self.num_blocks or self.is_encoder)

    @property
    def max_model_len(self) -> int:
        if self.is_encoder:
            return self.positions
        return min(self.positions, self.cache_groups.longest_in(self.num_blocks))

    def identity(self, model: Model) -> pb.Identity:
        return pb.Identity(weights_id=self.weights_id, settings_digest=model.settings_digest, pin_key=model.pin_key)


def place(config: Config, model: Model, members: Sequence[ShardView]) -> Placement:
    machines = [member.beat.worker.machine for member in members]
    flags, positions = config.device, config.batch.max_model_len or model.max_positions
    if positions > model.max_positions:
        raise ConfigError(f"--max-model-len is {positions:,}, and this model takes {model.max_positions:,}.")
    warnings = []
    on_gpu = flags.device == "cuda" or (flags.device == "auto" and all(assign_gpus(members)))
    if not on_gpu and flags.device == "auto":
        if problem := _gpu_problem(members):
            warnings.append(f"{problem}. Until then, every shard runs on the CPU")
        elif any(machine.gpus for machine in machines):
            warnings.append(f"{_too_few_gpus(members)}, so all run on CPU; lower --tensor-parallel-size to use GPUs")
    reference_kernels = flags.kernels == "reference"
    if not (on_gpu or reference_kernels or all(machine.native_cpu_kernels for machine in machines)):
        if flags.deterministic:
            raise ConfigError("--deterministic needs the native CPU kernels; install g++, and then Phalanx again.")
        warnings.append("The native CPU kernels are not built, so plain torch is used, which is much slower")
        reference_kernels = True

    dtype = _choose_dtype(flags.dtype, model, not on_gpu or all(machine.gpu_bfloat16 for machine in machines))
    is_encoder = bool(model.pooling and model.pooling.is_encoder)
    if is_encoder and flags.dtype == "auto" and not on_gpu:
        # Stored vectors are compared with new ones for years, and an encoder is small enough for exact types.
        dtype = "float32"
    cards = list(zip(machines, assign_gpus(members), strict=True))
    sizes = [machine.gpu_memory_bytes.get(gpu, 0) for machine, gpu in cards]
    instruction_set = "" if on_gpu or reference_kernels else _agree_on_instruction_set(flags, members, warnings)
    limits = choose_limits(config, min(sizes) if on_gpu else None)._replace(
        spare_tokens=0 if model.pooling else spare_tokens(config, on_gpu, instruction_set, dtype),
        pieces_each=16 if on_gpu else 1,
    )
    if is_encoder:
        # A step takes each prompt whole, and by default every rank gets a full share.
        step_tokens = config.batch.max_num_batched_tokens or limits.max_step_tokens * len(members)
        limits = limits._replace(max_step_tokens=max(step_tokens, positions))
    placement = Placement(
        device="cuda" if on_gpu else "cpu",
        dtype=dtype,
        reference_kernels=reference_kernels,
        limits=_with_lanes(limits, config.batch, model, positions),
        positions=positions,
        instruction_set=instruction_set,
    )
    arithmetic = tuple(arithmetic_of(flags, placement, *card) for card in cards)
    if len(kinds := sorted(set(arithmetic))) > 1 and config.fewest_shards < len(members):
        warnings.append(f"The shards have {' and '.join(kinds)}, so the group cannot shrink and keep its tokens")
    return replace(placement, arithmetic=arithmetic, warnings=tuple(warnings))


def _with_lanes(limits: DeviceLimits, flags: BatchConfig, model: Model, positions: int) -> DeviceLimits:
    settings = flags.speculation_settings
    if settings.method == "ngram" or not limits.spare_tokens:
        return limits
    longest = model.drafter.max_positions if model.drafter else positions
    return limits._replace(
        lanes=min(limits.spare_tokens // 2, limits.max_seqs, settings.most_sequences, _MOST_LANES),
        lane_tokens=min(max(settings.longest_context, _SHORTEST_LANE), longest, positions),
    )


def _choose_dtype(wanted: str, model: Model, has_bfloat16: bool) -> str:
    dtype = {"half": "float16", "float": "float32"}.get(wanted, wanted)
    takes_float16 = model.model_type not in _OVERFLOW_FLOAT16
    otherwise = "float16" if takes_float16 else "float32"
    if dtype == "auto":
        wants_float16 = takes_float16 and model.checkpoint_dtype == "float16"
        return "bfloat16" if has_bfloat16 and not wants_float16 else otherwise
    if dtype == "bfloat16" and not has_bfloat16:
        raise ConfigError(f"These GPUs have no bfloat16; use --dtype {otherwise}.")
    if dtype == "float16" and not takes_float16:
        raise ConfigError(
            f"The activations of a {model.model_type} model can overflow float16, which gives wrong tokens; "
            f"use --dtype {'bfloat16' if has_bfloat16 else 'float32'}."
        )
    return dtype


def arithmetic_of(flags: DeviceConfig, placement: Placement, machine: pb.Machine, gpu: str) -> str:
    """Names what a rank's last bits depend on. Empty where a recovery does not promise the same bits."""
    if placement.device == "cuda":
        return f"the GPU {machine.gpu_names.get(gpu)}" if flags.deterministic else ""
    if placement.reference_kernels:
        return ""
    if not machine.native_cpu_kernels:
        return "no native kernels"
    has_it = placement.instruction_set in machine.instruction_sets
    return f"the {placement.instruction_set if has_it else machine.instruction_sets[0]} kernels"


def plan_loads(
    config: Config,
    model: Model,
    placement: Placement,
    members: Sequence[ShardView],
    fallbacks: Mapping[str, str] | None = None,
) -> list[pb.Load]:
    """Each rank's Load."""
    flags, machines = config.device, [member.beat.worker.machine for member in members]
    gpus = assign_gpus(members) if placement.device == "cuda" else [""] * len(members)
    if placement.device == "cuda" and not all(gpus):
        problem = _gpu_problem(members) or f"{_too_few_gpus(members)}; lower --tensor-parallel-size"
        raise ConfigError(f"{problem}, or use --device cpu.")
    if len(versions := {machine.versions.get("torch", "").partition("+")[0] for machine in machines}) > 1:
        raise ConfigError(f"The shards run different versions of torch ({', '.join(sorted(versions))}); use one.")
    is_exact = flags.deterministic or (placement.device == "cpu" and not placement.reference_kernels)
    loads = []
    for rank, (machine, gpu) in enumerate(zip(machines, gpus, strict=True)):
        local_ranks = flags.groups_on_machine * sum(other.host_id == machine.host_id for other in machines)
        wanted = pb.Slice(
            rank=rank,
            size=len(members),
            dtype=placement.dtype,
            gpu=gpu,
            threads=flags.threads or max(1, machine.cores // local_ranks),
            reference_kernels=placement.reference_kernels,
            max_model_len=placement.positions,
            max_num_batched_tokens=placement.limits.max_step_tokens,
            max_num_seqs=placement.limits.max_seqs,
            vocab_size=model.vocab_size,
            enforce_eager=flags.enforce_eager,
            deterministic=flags.deterministic,
            quantization=config.model.quantization,
            fallbacks=fallbacks,
            gathers=is_exact if flags.exchange == "auto" else flags.exchange == "all-gather",
            instruction_set=placement.instruction_set,
            model_impl=config.model.model_impl,
            image_settings=model.image_settings,
            fp8_cache=config.fp8_cache,
            drafter=_drafter(config.batch, model, placement),
            lora=pb.LoraSlots(slots=model.lora_slots, max_rank=model.max_lora_rank) if model.lora_slots else None,
        )
        wanted.MergeFrom(locate_weights(config.model, model))
        load = pb.Load(
            slice=wanted,
            identity=placement.identity(model),
            transport=_transport(placement, machines),
            peers=[member.address for member in members],
            kv_cache_bytes=flags.kv_cache_memory_bytes,
            gpu_memory_utilization=flags.gpu_memory_utilization,
            local_ranks=local_ranks,
            self_check=not placement.has_loaded,
            gpu_free_bytes=placement.gpu_free_bytes,
            abort_timeout_s=placement.limits.abort_timeout_s,
        )
        loads.append(load)
    return loads


def _drafter(flags: BatchConfig, model: Model, placement: Placement) -> pb.Drafter | None:
    """All but a draft model's files."""
    if not (limits := placement.limits).lanes:
        return None
    # The native CPU kernels read int8 in about half the time, and it guesses as well.
    usual = "int8" if model.drafter and placement.instruction_set not in ("", "portable") else "none"
    quantization = flags.speculation_settings.quantization or usual
    return pb.Drafter(
        is_head=model.drafter is None,
        is_optional=flags.speculation_settings.method == "auto",
        quantization="" if quantization == "none" else quantization,
        lanes=limits.lanes,
        lane_tokens=limits.lane_tokens,
    )


def locate_weights(flags: ModelConfig, model: Model, is_update: bool = False) -> pb.Slice:
    """The fields of a slice that find its files."""
    drafter = None
    if own := model.drafter:
        drafter = pb.Drafter(model=own.name, revision=own.revision, folder=own.folder, config_json=own.config_json)
    return pb.Slice(
        model=model.name,
        revision=model.revision,
        folder=model.folder,
        config_json=model.config_json,
        # Files that an update brings are real, whatever the server began with.
        load_format="auto" if flags.load_format == "dummy" and is_update else flags.load_format,
        pooling_json=model.pooling.to_json() if model.pooling else "",
        drafter=drafter,
    )


def agree_on_weights(placement: Placement, members: Sequence[ShardView]) -> Placement:
    """Output would be nonsense if ranks held different checkpoints, or if the weights changed during a request."""
    ranks: dict[str, list[str]] = {}
    for rank, member in enumerate(members):
        ranks.setdefault(member.beat.worker.weights_id, []).append(f"rank {rank} ({member.address})")
    holders = {found: f"{found} on {', '.join(names)}" for found, names in ranks.items()}
    if placement.weights_id and (others := [text for found, text in holders.items() if found != placement.weights_id]):
        raise ConfigError(
            f"The server began with the weights {placement.weights_id}, and now finds {'; '.join(others)}. "
            "Put the old files back, or restart the server."
        )
    if len(holders) > 1:
        raise ConfigError(f"The shards hold different weights: {'; '.join(holders.values())}. Give all the same files.")
    return replace(placement, weights_id=next(iter(holders)))


def fit_adapters(placement: Placement, model: Model, status: pb.WorkerStatus) -> Placement:
    """Learns which matrices can take an adapter, and checks the adapters that the server starts with."""
    matrices = list_matrices(status.adaptable)
    for adapter in filter(None, (model.adapter, *model.first_adapters)):
        check_fit(adapter, matrices)
    return replace(placement, adaptable=matrices)


def fixed_blocks(flags: DeviceConfig, groups: CacheGroups) -> int:
    """The size that --num-gpu-blocks-override gives, or 0. The flag counts blocks of all layers."""
    return min((flags.num_gpu_blocks_override or 0) * len(groups), MAX_BLOCKS)


def divide_cache(config: Config, placement: Placement, budget: Budget) -> CacheSize:
    """The cache of a group, whose memory may differ from the first group's. `placement` must have the cache groups."""
    groups, max_seqs = placement.cache_groups, placement.limits.max_seqs
    if fixed := fixed_blocks(config.device, groups):
        return CacheSize(fixed, budget.divide(fixed, max_seqs).states)
    # A model's own context can be so long that room for it would leave states for only a request or two. States then
    # keep a quarter of the memory, unless the first group was asked for that context.
    least_states = budget.states_beside(0) // 4
    if placement.num_blocks:
        tokens, least_states = placement.max_model_len, min(least_states, placement.num_states)
    else:
        tokens, least_states = placement.positions, 0 if config.batch.max_model_len else least_states
    return budget.divide(groups.blocks_needed(tokens), max_seqs, least_states)


def size_cache(config: Config, placement: Placement, members: Sequence[ShardView]) -> Placement:
    """Every rank has the same number of blocks, so the rank with the least memory decides."""
    if members[0].beat.worker.is_encoder:
        return replace(placement, is_encoder=True, warnings=())
    groups = CacheGroups.of(members[0].beat.worker.cache_groups, placement.limits.max_step_tokens)
    placement, budget = replace(placement, cache_groups=groups), Budget([member.beat.worker for member in members])
    num_blocks, num_states = divide_cache(config, placement, budget)
    tokens, warnings = groups.longest_in(num_blocks), []
    memory = "--gpu-memory-utilization" if placement.device == "cuda" else "--kv-cache-memory-bytes"
    if num_states and not (tokens and min(budget.blocks_by_rank(num_states)) >= num_blocks):
        state_bytes = max(member.beat.worker.state_bytes for member in members)
        override = ", or lower --num-gpu-blocks-override" if config.device.num_gpu_blocks_override else ""
        raise ConfigError(
            f"A request needs {STATES_EACH} recurrent states of {state_bytes:,} bytes on a shard, and they do not fit "
            f"beside the KV cache; raise {memory}{override}."
        )
    if tokens < placement.positions:
        if config.batch.max_model_len:
            raise ConfigError(f"The KV cache holds {tokens:,} tokens; lower --max-model-len, or raise {memory}.")
        warnings.append(f"The context is limited to the {tokens:,} tokens that the KV cache holds; raise {memory}")
    expected = config.batch.max_num_seqs or _FEW_SEQUENCES
    if (most := most_sequences(expected, num_states)) < expected:
        limit = f"The recurrent states limit the running requests to {most:,}"
        warnings.append(f"{limit}; raise {memory}, or lower --max-model-len")
    if members[0].beat.worker.uses_transformers and config.model.model_impl == "auto":
        warnings.append("Phalanx has no code of its own for this model, so it runs through transformers', more slowly")
    free_bytes = min(member.beat.worker.gpu_free_bytes for member in members)
    return replace(
        placement, num_blocks=num_blocks, num_states=num_states, gpu_free_bytes=free_bytes, warnings=tuple(warnings)
    )


def head_crowds_cache(
    config: Config, placement: Placement, statuses: Sequence[pb.WorkerStatus], to_the_brim: bool = False
) -> str:
    """Why the ranks should do without their optional prediction head, or "" if it leaves the cache enough room."""
    if not any(status.head_blocks for status in statuses):
        return ""
    groups = CacheGroups.of(statuses[0].cache_groups, placement.limits.max_step_tokens)
    placement = replace(placement, cache_groups=groups)
    wanted = placement.max_model_len if placement.num_blocks else placement.positions

    def longest(headless: bool) -> int:
        blocks, states = divide_cache(config, placement, budget := Budget(statuses, to_the_brim, headless))
        return min(groups.longest_in(min(blocks, *budget.blocks_by_rank(states))), wanted)

    return why_head_is_dear(longest(headless=False), longest(headless=True), wanted)


def why_head_is_dear(beside: int, without: int, wanted: int) -> str:
    """Takes the longest context with an optional head and without. Returns "" if the head is worth keeping."""
    if beside < without and without >= min(wanted, _DEAR_HEAD * beside):
        return f"Beside the head a request can have {beside:,} tokens, and without it {without:,}."
    return ""


def limit_speculation(flags: BatchConfig, placement: Placement, members: Sequence[ShardView]) -> Placement:
    """Draft tokens change a step's batch, so by default speculation stops if results may depend on the batch."""
    statuses = [member.beat.worker for member in members]
    is_inexact = any(status.uses_transformers or status.has_inexact_fallback for status in statuses)
    if is_inexact and not flags.asks_for_speculation:
        return replace(placement, limits=placement.limits._replace(spare_tokens=0, has_drafter=False))
    has_drafter = placement.limits.spare_tokens > 0 and all(status.has_drafter for status in statuses)
    return replace(placement, limits=placement.limits._replace(has_drafter=has_drafter))


def _agree_on_instruction_set(flags: DeviceConfig, members: Sequence[ShardView], warnings: list[str]) -> str:
    offers = {member.address: member.beat.worker.machine.instruction_sets for member in members}
    if flags.cpu_arithmetic != "auto":
        for address, names in offers.items():
            if flags.cpu_arithmetic not in names:
                raise ConfigError(f"--cpu-arithmetic is {flags.cpu_arithmetic}, and {address} has {', '.join(names)}.")
        return flags.cpu_arithmetic
    shared = next(name for name in offers[members[0].address] if all(name in names for names in offers.values()))
    if faster := [f"{address} has {names[0]}" for address, names in offers.items() if names[0] != shared]:
        warnings.append(f"The group computes with {shared}, the fastest that all its shards have, though {faster[0]}")
    return shared


def _transport(placement: Placement, machines: Sequence[pb.Machine]) -> pb.Transport:
    native_cpu = placement.device == "cpu" and not placement.reference_kernels
    if native_cpu and len({machine.namespace_id for machine in machines}) == 1:
        # A group of one uses the buffer too, because a replayed step reports progress and aborts in its collectives.
        return pb.TRANSPORT_SHARED_BUFFER
    if len(machines) == 1:
        return pb.TRANSPORT_NONE
    return pb.TRANSPORT_NCCL if placement.device == "cuda" else pb.TRANSPORT_GLOO


def _gpu_problem(members: Sequence[ShardView]) -> str:
    return next(filter(None, (member.beat.worker.machine.gpu_problem for member in members)), "")


def _too_few_gpus(members: Sequence[ShardView]) -> str:
    found = sum(map(bool, assign_gpus(members)))
    return f"Each shard needs a GPU of its own (shards: {len(members)}, GPUs: {found})"
