"""Forms a group of imagined shards, by the scheduler's own rules, to see what it would hold."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from phalanx.errors import ConfigError
from phalanx.planning.inputs import explaining_wrong_kinds, read_draft_model, read_gpu_memory, read_model
from phalanx.planning.plan import Plan, RankPlan
from phalanx.protos import BLOCK_SIZE, MAX_BLOCKS
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.cache_groups import most_sequences
from phalanx.scheduler.config import Config
from phalanx.scheduler.group import placement
from phalanx.scheduler.group.members.shard_view import ShardView
from phalanx.scheduler.model import Model
from phalanx.shard import models
from phalanx.shard.device.devices import describe_machine
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.runner.inputs import SPARE_BLOCKS
from phalanx.shard.sizing.footprint import Footprint, Sizer
from phalanx.shard.weights.quantization.scheme import read_scheme
from phalanx.shard.worker import memory

MOST_SHARDS = 256
_USUAL_GPU = read_gpu_memory("80G")
_MOST_POSITIONS = 2**31 - 1


@dataclass(frozen=True)
class _Outcome:
    ranks: list[RankPlan]
    placed: placement.Placement | None = None
    """With the cache's size, if the group fits and its memory is known."""
    problem: str = ""


class _Group:
    """Shards of one kind, in any number."""

    def __init__(self, config: Config, model: Model, shape: Architecture, gpu_bytes: int | None) -> None:
        """`config` must name a device. Without `gpu_bytes`, GPUs have the usual card's limits, and are never full."""
        self._config, self._model, self._shape, self._gpu_bytes = config, model, shape, gpu_bytes
        self._machine = describe_machine()
        self.placed = placement.place(config, model, self._members(1))
        if self.placed.positions > _MOST_POSITIONS:
            raise ConfigError(f"The context would have {self.placed.positions:,} tokens; lower --max-model-len.")
        self._sizer = self._headless_sizer = Sizer(shape, self._loads(1, headless=False)[0].slice)
        if not isinstance(shape.head, str):
            self._headless_sizer = Sizer(shape, self._loads(1, headless=True)[0].slice)

    def form(self, size: int, measured_ranks: int = MOST_SHARDS) -> _Outcome:
        """Rank 0 has the largest share of each matrix, so measuring only that rank is a quick first test."""
        outcome, wanted = self._form(size, measured_ranks, headless=False), self.placed.positions
        beside = outcome.placed.max_model_len if outcome.placed else 0
        is_optional = self._config.batch.speculation_settings.method == "auto"
        if not (is_optional and outcome.ranks[0].drafter_cache_bytes and beside < wanted):
            return outcome
        plain = self._form(size, measured_ranks, headless=True)
        if not (plain.placed and (reason := placement.why_head_is_dear(beside, plain.placed.max_model_len, wanted))):
            return outcome
        warning = f"The group would do without the model's prediction head. {reason.rstrip('.')}"
        return replace(plain, placed=replace(plain.placed, warnings=(warning, *plain.placed.warnings)))

    def _form(self, size: int, measured_ranks: int, headless: bool) -> _Outcome:
        loads, sizer = self._loads(size, headless)[:measured_ranks], self._headless_sizer if headless else self._sizer
        footprints = [sizer.measure(load.slice.rank, size) for load in loads]
        ranks = list(map(self._rank_plan, loads, footprints))
        if problem := next(filter(None, map(self._shortage, loads, footprints, ranks)), ""):
            return _Outcome(ranks, problem=problem)
        if self._shape.encoder:
            return _Outcome(ranks, replace(self.placed, is_encoder=True, warnings=()))
        if ranks[0].cache_bytes is None:
            return _Outcome(ranks)
        members = self._members(len(ranks))
        for member, footprint, rank in zip(members, footprints, ranks, strict=True):
            status, cache = member.beat.worker, footprint.cache
            status.cache_groups.extend(pb.CacheGroup(window=window) for window in cache.windows)
            status.block_bytes, status.state_bytes = cache.block_bytes, footprint.state_bytes
            status.max_blocks = min((rank.cache_bytes or 0) // cache.block_bytes, MAX_BLOCKS)
            status.uses_transformers = bool(self._shape.foreign_config)
        try:
            return _Outcome(ranks, placement.size_cache(self._config, self.placed, members))
        except ConfigError as error:
            return _Outcome(ranks, problem=str(error))

    def fewest(self, is_enough: Callable[[placement.Placement], bool] = lambda _: True, least: int = 1) -> int | None:
        """More shards do not always hold more, since heads and groups divide unevenly. So each size is tried."""
        assert self._gpu_bytes
        least = max(least, self._headless_sizer.measure(0, 1).weight_bytes // self._gpu_bytes)
        # Beyond this, what every rank holds whole is in the way, and further shards do not help.
        for size in range(least, min(max(4 * least, 32), MOST_SHARDS) + 1):
            try:
                outcomes = (self.form(size, ranks) for ranks in (1, size))
                if all(outcome.placed and is_enough(outcome.placed) for outcome in outcomes):
                    return size
            except ConfigError:
                # The model cannot be split this finely.
                return None
        return None

    def _members(self, size: int) -> list[ShardView]:
        members = [ShardView(rank, f"rank {rank}") for rank in range(size)]
        for member in members:
            machine = member.beat.worker.machine
            machine.CopyFrom(self._machine)
            if self._config.device.device == "cuda":
                machine.gpus[:], machine.gpu_bfloat16 = [member.address], True
                machine.gpu_memory_bytes[member.address] = self._gpu_bytes or _USUAL_GPU
        return members

    def _loads(self, size: int, headless: bool) -> list[pb.Load]:
        try:
            loads = placement.plan_loads(self._config, self._model, self.placed, self._members(size))
        except ValueError as error:
            raise ConfigError(f"A flag is too large: {error}.") from None
        for load in loads:
            if headless and load.slice.drafter.is_optional:
                load.slice.ClearField("drafter")
        return loads

    def _rank_plan(self, load: pb.Load, footprint: Footprint) -> RankPlan:
        wanted, cache, step = load.slice, footprint.cache, None
        room: int | None = load.kv_cache_bytes or None
        is_replayable, fits_two_sets = not (self._shape.foreign_config or self._shape.encoder), None
        if wanted.gpu:
            step = memory.forecast_step_bytes(footprint, wanted, is_replayable)
            if self._gpu_bytes and not room:
                left = memory.forecast_gpu_room(load, self._gpu_bytes) - footprint.fixed_bytes - step
                room = max(left - SPARE_BLOCKS * cache.block_bytes, 0)
        elif not room:
            room = memory.usual_cpu_cache_bytes(load.local_ranks, wanted.max_num_seqs * footprint.state_bytes)
        room = 0 if self._shape.encoder else room
        if self._gpu_bytes:
            fixed = (self._config.device.num_gpu_blocks_override or 0) * cache.groups * cache.block_bytes
            free = self._gpu_bytes - footprint.fixed_bytes - (step or 0) - (fixed or room or 0)
            fits_two_sets = memory.forecast_second_set(footprint, wanted, is_replayable, free)
        return RankPlan(
            rank=wanted.rank,
            weight_bytes=footprint.weight_bytes,
            tower_bytes=footprint.tower_bytes,
            rope_bytes=footprint.rope_bytes,
            drafter_cache_bytes=footprint.lane_bytes,
            adapter_bytes=footprint.adapter_bytes,
            cache_bytes_per_token=cache.groups * cache.block_bytes // BLOCK_SIZE,
            cache_bytes_per_old_token=cache.windows.count(0) * cache.block_bytes // BLOCK_SIZE,
            state_bytes_per_sequence=footprint.state_bytes,
            step_bytes=step,
            cache_bytes=room,
            fits_two_sets=fits_two_sets,
        )

    def _shortage(self, load: pb.Load, footprint: Footprint, rank: RankPlan) -> str:
        """Why the rank has no room for its cache, or ""."""
        block_bytes = footprint.cache.block_bytes
        if 0 < load.kv_cache_bytes < block_bytes:
            return f"One KV block takes {block_bytes:,} bytes; raise --kv-cache-memory-bytes."
        if not self._gpu_bytes:
            return ""
        fixed = (self._config.device.num_gpu_blocks_override or 0) * footprint.cache.groups * block_bytes
        cache, step = fixed or load.kv_cache_bytes, rank.step_bytes or 0
        room = memory.forecast_gpu_room(load, self._gpu_bytes)
        if footprint.fixed_bytes + step + max(cache, block_bytes) + SPARE_BLOCKS * block_bytes <= room:
            return ""
        asked = f", the cache that was asked for {cache / 2**30:,.1f}" if cache else ""
        asked += f", the drafter's cache {footprint.lane_bytes / 2**30:,.1f}" if footprint.lane_bytes else ""
        asked += f", the slots for adapters {footprint.adapter_bytes / 2**30:,.1f}" if footprint.adapter_bytes else ""
        return (
            f"The model does not fit: on rank {rank.rank} the weights take {footprint.loaded_bytes / 2**30:,.1f} GiB"
            f"{asked} and a step about {step / 2**30:,.1f}, of the {room / 2**30:,.1f} that it may use."
        )


def make_plan(config: Config, gpu_bytes: int | None, chooses_size: bool) -> Plan:
    """With `chooses_size`, the plan is for the fewest GPUs that will do. What `serve` would refuse is its `reason`."""
    plan = Plan(config.model.name, gpu_memory_bytes=gpu_bytes)
    try:
        _fill(plan, config, chooses_size)
    except ConfigError as error:
        plan.reason = str(error)
    return plan


def _fill(plan: Plan, config: Config, chooses_size: bool) -> None:
    gpu_bytes, size = plan.gpu_memory_bytes, config.device.tensor_parallel_size
    if gpu_bytes and config.device.device == "cpu":
        raise ConfigError("--gpu-memory is for GPUs, and --device is cpu; drop one.")
    if size > MOST_SHARDS:
        raise ConfigError(f"--tensor-parallel-size is {size:,}, and a plan has at most {MOST_SHARDS} shards.")
    model = replace(read_model(config.model), drafter=read_draft_model(config))
    plan.model_type, plan.task = model.model_type, model.pooling.task if model.pooling else "generate"
    with explaining_wrong_kinds():
        shape = models.describe(model.config_json, config.model.model_impl, pools=bool(model.pooling))
        read_scheme(json.loads(model.config_json), config.model.quantization or "")
    plan.supported, plan.native = True, not shape.foreign_config
    if shape.foreign_config and config.device.deterministic:
        raise ConfigError("--deterministic cannot be kept: this model runs through transformers' code.")
    if (device := config.device.device) == "auto":
        device = "cuda" if gpu_bytes or describe_machine().gpus else "cpu"
    group = _Group(_on(device, config), model, shape, gpu_bytes)
    plan.device, plan.dtype = device, group.placed.dtype
    if gpu_bytes:
        plan.min_shards = group.fewest()
        size = (plan.min_shards or size) if chooses_size else size
    outcome = group.form(size)
    plan.tensor_parallel_size, plan.ranks = size, outcome.ranks
    plan.warnings += group.placed.warnings
    if placed := outcome.placed:
        plan.max_model_len = length = placed.max_model_len
        if not placed.is_encoder:
            plan.cache_tokens = placed.num_blocks * length // max(placed.cache_groups.blocks_needed(length), 1)
        plan.max_num_seqs = most_sequences(placed.limits.max_seqs, placed.num_states)
        plan.warnings += placed.warnings
    flags = config.device
    is_cache_given = flags.kv_cache_memory_bytes or flags.num_gpu_blocks_override
    if outcome.problem and flags.device == "auto" and not (gpu_bytes or is_cache_given):
        # The user may well mean the line for GPUs elsewhere, where a CPU's usual cache does not apply.
        plan.warnings.append(f"On a CPU, `serve` would refuse: {outcome.problem.rstrip('.')}")
    elif outcome.problem or gpu_bytes:
        plan.fits, plan.reason = not outcome.problem, outcome.problem or None
    if not gpu_bytes:
        if config.device.device != "cpu":
            plan.min_shards_of_80g = _Group(_on("cuda", config), model, shape, _USUAL_GPU).fewest()
    elif fewest := plan.min_shards:
        plan.min_shards_for_full_context = group.fewest(lambda each: each.max_model_len == each.positions, fewest)
        if plan.reason:
            plan.reason += f" It fits with --tensor-parallel-size {fewest}."
        elif (asked := config.recovery.min_shards or fewest) < fewest:
            plan.warnings.append(f"--min-shards is {asked}, and the model needs {fewest}")
    elif plan.reason:
        plan.reason += " More of these GPUs would not help."


def _on(device: str, config: Config) -> Config:
    return replace(config, device=replace(config.device, device=device))
