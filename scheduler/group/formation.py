"""Forms a group: checks that each shard fits its rank, and tells it which slice to load and how to join."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from phalanx.errors import ConfigError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.scheduler.group import notes, placement
from phalanx.scheduler.group.cache_size import Budget, CacheSize
from phalanx.scheduler.group.choices import KernelChoices
from phalanx.scheduler.group.events import Action, Send
from phalanx.scheduler.group.fallbacks import Fallbacks
from phalanx.scheduler.group.lineage import Lineage
from phalanx.scheduler.group.members.roster import Roster
from phalanx.scheduler.group.members.shard_view import ShardView
from phalanx.scheduler.group.silent.canaries import Canaries, setup_of
from phalanx.scheduler.group.weights.sets import WeightSets, WeightVersion
from phalanx.scheduler.model import Model


class Formation:
    """The first group decides the placement, and later groups keep it. A member that cannot raises ConfigError."""

    def __init__(
        self, config: Config, roster: Roster, fallbacks: Fallbacks, lineage: Lineage, held_key: bytes = b""
    ) -> None:
        self.placement: placement.Placement | None = None
        self.cache = CacheSize(0)
        """The size of the cache in the group that joined last."""
        self.choices = KernelChoices(config.device)
        self.canaries = Canaries(config.recovery.check_interval_s)
        self.weights = WeightSets(config.recovery.recovery_timeout_s)
        self._config = config
        self._roster = roster
        self._fallbacks = fallbacks
        self._lineage = lineage
        self.held_key = held_key
        """Names the run's held weights. Empty if weights are not held."""
        self._fallbacks_sent = 0
        self._slice = pb.Slice()
        """Rank 0's, in the latest load."""
        self._usual: dict[int, CacheSize] = {}
        """For each size of group, the cache of the first group of that size."""
        self._weight_bytes = self._joined_size = 0
        """The total weights, without an optional head, and the number of ranks of the group that joined last."""
        self._head_bytes = self._headless_size = 0
        """The total weights of the optional prediction head. Groups of up to `_headless_size` do without it."""
        self._joined_headless_size = 0
        self._kernels: list[dict[str, pb.Choice]] = []
        """Each rank's choices in that group. Graphs that record other kernels must be checked again."""
        self._distrusted: set[Hashable] = set()
        """The held weights that are in doubt, until a worker has read them from the files again."""

    @property
    def is_loaded(self) -> bool:
        """Whether every member's status answers the latest Load, and not an earlier Load with fewer fallbacks."""
        return all(member.beat.worker.fallback_count >= self._fallbacks_sent for member in self._roster.members)

    @property
    def must_reload(self) -> bool:
        """Whether a kernel has failed its check since the latest Load."""
        return len(self._fallbacks.kernels) > self._fallbacks_sent

    @property
    def hardware(self) -> list[Hashable]:
        """For each rank of the group that joined last, what its speed depends on."""
        machines = [(member.beat.worker.machine, member.slice) for member in self._roster.members]
        return [m.gpu_names.get(own.gpu) if own.gpu else (m.processor, own.threads) for m, own in machines]

    def distrust_weights(self, shard: ShardView) -> None:
        self._distrusted.add(_held_set(shard, shard.slice))

    def trust_weights(self, shard: ShardView) -> None:
        """The shard has finished its latest Load."""
        self._distrusted.discard(_held_set(shard, shard.slice))

    def misfit(self, rank: int, shard: ShardView) -> str:
        """Why the shard cannot take this rank in a group that open requests depend on, or "" if it can."""
        if not (placed := self.placement):
            return ""
        machine, wanted = shard.beat.worker.machine, placed.arithmetic[min(rank, len(placed.arithmetic) - 1)]
        if placed.device == "cuda" and placed.dtype == "bfloat16" and not machine.gpu_bfloat16:
            return "its GPU has no bfloat16"
        found = {placement.arithmetic_of(self._config.device, placed, machine, gpu) for gpu in machine.gpus or [""]}
        if wanted in found:
            return ""
        return f"it has {' or '.join(sorted(found))}, and the rank began with {wanted}, so open streams would change"

    def describe(self, model: Model, version: WeightVersion, is_files_only: bool = False) -> pb.WeightSet:
        source = version.source or model
        identity = pb.Identity(weights_id=version.id, settings_digest=model.settings_digest, pin_key=source.pin_key)
        found = pb.WeightSet(number=version.number, identity=identity, is_files_only=is_files_only)
        if not version.id:
            # A worker that has loaded nothing needs a whole slice to check new files.
            found.files.CopyFrom(self._slice)
        _point_at(found.files, placement.locate_weights(self._config.model, source, version.source is not None))
        return found

    def name_current_weights(self) -> None:
        assert self.placement
        self.placement = replace(self.placement, weights_id=self.weights.current.id)

    def verify(self, model: Model, shards: Sequence[ShardView], epoch: pb.Epoch, number: int = 0) -> Iterator[Action]:
        """Has shards check that their files still hold the group's weights. They answer only if given a `number`."""
        newest, *others = sets = [self.describe(model, version) for version in self.weights.loaded]
        for shard in shards:
            for each in sets:
                # A group may be serving on the same cores.
                each.files.threads = max(shard.beat.worker.machine.cores // 4, 1)
            verify = pb.Verify(slice=newest.files, identity=newest.identity, number=number, other_sets=others)
            yield Send(shard.index, pb.ControlRequest(epoch=epoch, verify=verify))

    def plan(self, model: Model, members: Sequence[ShardView], gpus: Mapping[ShardView, str]) -> list[pb.Load]:
        """Each rank's Load, for the present group or a planned one. `gpus` has the GPUs of the newcomers."""
        assert self.placement
        placed = [replace(member, gpu=gpus.get(member, member.gpu)) for member in members]
        loads = placement.plan_loads(self._config, model, self.placement, placed, self._fallbacks.kernels)
        is_headless = len(members) <= self._headless_size
        weight_bytes = self._weight_bytes + (0 if is_headless else self._head_bytes)
        in_memory = self.weights.loaded
        newest = self.describe(model, in_memory[0])
        others = [each for each in self.weights.all if each.id and each is not in_memory[0]]
        for member, load in zip(members, loads, strict=True):
            if newest.number:
                _point_at(load.slice, newest.files)
            load.weights = newest.number
            load.identity.CopyFrom(newest.identity)
            load.other_sets.extend(self.describe(model, each, each not in in_memory) for each in others)
            if is_headless:
                load.slice.ClearField("drafter")
            if self.choices.is_enabled(self.placement.device):
                load.tuning.CopyFrom(self.choices.for_rank(member.beat.worker.machine, load.slice.gpu))
            load.mirror_key, load.held_key = self._lineage.key, self.held_key
            load.distrusts_weights = _held_set(member, load.slice) in self._distrusted
            load.check_interval_s = self._config.recovery.check_interval_s
            load.nearby_ranks.extend(_ranks_near(member, members, self._roster.members))
            load.weight_bytes = weight_bytes // len(members) if gpus or len(members) != self._joined_size else 0
            # A new group size gives new shapes, for which Triton compiles new kernels. CPU kernels do not change.
            load.self_check |= bool(load.slice.gpu) and len(members) not in self._usual
        return loads

    def load(self, model: Model, epoch: pb.Epoch, is_waking: bool = False) -> Iterator[Action]:
        members = self._roster.members
        if not self.placement:
            self.placement = placement.place(self._config, model, members)
            yield from (notes.Misfit(message=warning) for warning in self.placement.warnings)
        self.weights.choose()
        loads = self.plan(model, members, {})
        self._slice = loads[0].slice
        for rank, member in enumerate(members):
            if reason := self.misfit(rank, member):
                pin = ", or restart with a --cpu-arithmetic that all have" if self.placement.instruction_set else ""
                advice = f"Give it a machine like the first{pin}."
                raise ConfigError(f"{member.address} cannot be rank {rank}: {reason}. {advice}")
        self._fallbacks_sent = len(self._fallbacks.kernels)
        yield notes.Loading()
        for member, load in zip(members, loads, strict=True):
            member.gpu, member.slice = load.slice.gpu, load.slice
            if is_waking:
                # No dead worker holds the card, and a trainer may keep a part of it for good.
                load.gpu_free_bytes = 0
            yield Send(member.index, pb.ControlRequest(epoch=epoch, load=load))

    def drop_head(self, epoch: pb.Epoch) -> notes.HeadDropped | None:
        """If a head that nobody asked for is in the way of the group that is forming, the next group loads none."""
        members = self._roster.members
        if not (self.placement and members[0].slice.drafter.is_optional):
            return None
        statuses = [member.beat.worker for member in members]
        failures = (status.failure for status in statuses if status.epoch == epoch)
        reason = next((each.message for each in failures if each.kind == pb.Failure.KIND_OPTIONAL_HEAD), "")
        if not reason and self.is_loaded and all(member.is_in(pb.PHASE_LOADED, epoch) for member in members):
            reason = "" if self.must_reload else self._crowding(statuses)
        if not reason:
            return None
        self._headless_size = len(members)
        return notes.HeadDropped(shards=len(members), reason=reason)

    def restore_head(self) -> None:
        """A wake that fails says nothing about the head, since a trainer may still have held the memory."""
        self._headless_size = self._joined_headless_size

    def _crowding(self, statuses: Sequence[pb.WorkerStatus]) -> str:
        assert self.placement
        return placement.head_crowds_cache(self._config, self.placement, statuses, len(statuses) in self._usual)

    def join(self, model: Model, epoch: pb.Epoch) -> Iterator[Action]:
        config, members = self._config, self._roster.members
        assert self.placement
        for member in members:
            self.trust_weights(member)
        newest = self.weights.loaded[0]
        newest.id = placement.agree_on_weights(replace(self.placement, weights_id=newest.id), members).weights_id
        self.name_current_weights()
        self.placement = placement.limit_speculation(config.batch, self.placement, members)
        statuses, size = [member.beat.worker for member in members], len(members)
        self.choices.collect(members)
        tunings = [self.choices.for_rank(member.beat.worker.machine, member.gpu) for member in members]
        self.canaries.setups = list(map(setup_of, [member.slice for member in members], statuses, tunings))
        kernels, self._kernels = self._kernels, [dict(tuning.choices) for tuning in tunings]
        if size not in self._usual or (size == self._joined_size and kernels != self._kernels):
            self._fallbacks.doubt_graphs()
        if not self.placement.has_loaded:
            self.placement = placement.fit_adapters(self.placement, model, statuses[0])
            self.placement = placement.size_cache(config, self.placement, members)
            self._usual[size] = CacheSize(self.placement.num_blocks, self.placement.num_states)
            yield from (notes.Misfit(message=warning) for warning in self.placement.warnings)
        if self.placement.is_encoder:
            usual = self._usual[size] = self.cache
        else:
            usual = self._usual.get(size) or placement.divide_cache(config, self.placement, Budget(statuses))
            is_fixed = bool(config.device.num_gpu_blocks_override)
            self.cache, self._usual[size] = _cache_that_fits(self.placement, members, usual, is_fixed), usual
        if self.cache.blocks < usual.blocks:
            yield notes.CacheShrunk(kv_blocks=self.cache.blocks, before=usual.blocks)
        if self.cache.states < usual.states:
            yield notes.StatesShrunk(states=self.cache.states, before=usual.states)
        self._head_bytes = (head_bytes := sum(status.head_bytes for status in statuses)) or self._head_bytes
        self._weight_bytes, self._joined_size = sum(status.weight_bytes for status in statuses) - head_bytes, size
        self._joined_headless_size = self._headless_size
        yield from self._lineage.join(epoch.number, statuses, self._fallbacks.kernels, self.cache)
        yield notes.Joining()
        join = pb.Join(
            rendezvous=statuses[0].rendezvous,
            num_blocks=self.cache.blocks,
            num_states=self.cache.states,
            graphs=self._fallbacks.graphs,
            mirror_pages=self._lineage.plan.pages,
            mirror_state_pages=self._lineage.plan.state_pages,
            mirror_ids=[status.mirror.id for status in statuses],
            kept_epoch=self._lineage.numbered_as,
        )
        if (url := config.recovery.kv_store) and (keys := config.store_keys):
            if join.mirror_pages:
                join.store.url, join.store.key = url, keys.for_values
            else:
                yield notes.Misfit(message="This group has no KV mirror, so it cannot use the KV store")
        self.choices.add_for_group(join, self.placement.device)
        for member, tuning in zip(members, tunings, strict=True):
            join.tuning.CopyFrom(tuning)
            yield Send(member.index, pb.ControlRequest(epoch=epoch, join=join))


def _point_at(wanted: pb.Slice, files: pb.Slice) -> None:
    """A merge alone would keep the hub commit of the earlier files."""
    wanted.MergeFrom(files)
    wanted.revision, wanted.folder = files.revision, files.folder


def _ranks_near(shard: ShardView, *groups: Sequence[ShardView]) -> list[int]:
    here = shard.beat.worker.machine.namespace_id
    ranked = (entry for group in groups for entry in enumerate(group))
    return sorted({rank for rank, member in ranked if member.beat.worker.machine.namespace_id == here})


def _held_set(shard: ShardView, wanted: pb.Slice) -> Hashable:
    """The shards of a network namespace share their held weights."""
    return shard.beat.worker.machine.namespace_id, wanted.rank, wanted.size


def _cache_that_fits(
    placed: placement.Placement, members: Sequence[ShardView], usual: CacheSize, is_fixed: bool
) -> CacheSize:
    """A replacement with less memory makes this epoch's cache smaller, as long as the longest request still fits.

    `usual` is the cache of a group of this size. If the longest request does not fit even that, the request waits.
    With `is_fixed`, a flag sets the number of blocks.
    """
    budget, groups = Budget([member.beat.worker for member in members], to_the_brim=True), placed.cache_groups
    states = usual.states
    if min(budget.blocks_by_rank(states)) < usual.blocks:
        needed = usual.blocks if is_fixed else min(groups.blocks_needed(placed.max_model_len), usual.blocks)
        states = min(budget.divide(needed, placed.limits.max_seqs).states, states)
    if is_fixed:
        return CacheSize(usual.blocks, states)
    rank, fitting = min(enumerate(budget.blocks_by_rank(states)), key=lambda entry: entry[1])
    blocks = min(fitting, usual.blocks)
    tokens = groups.longest_in(blocks)
    if tokens < placed.max_model_len <= groups.longest_in(usual.blocks) or (states and not tokens):
        raise ConfigError(
            f"{members[rank].address} cannot be rank {rank}: its KV cache would hold {tokens:,} tokens, and a "
            f"request may have {placed.max_model_len:,}. Give it more memory, or restart with a lower --max-model-len."
        )
    return CacheSize(blocks, states)
