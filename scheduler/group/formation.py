"""What the members of a new group are told: which slice to load, and then how to join."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.scheduler.group import notes, placement, replacements
from phalanx.scheduler.group.events import Action, Send
from phalanx.scheduler.group.fallbacks import Fallbacks
from phalanx.scheduler.group.lineage import Lineage
from phalanx.scheduler.group.members.roster import Roster
from phalanx.scheduler.group.members.shard_view import ShardView
from phalanx.scheduler.model import Model


class Formation:
    """The first group settles the placement, and later ones keep it. Members that do not fit it raise ConfigError."""

    def __init__(self, config: Config, roster: Roster, fallbacks: Fallbacks, lineage: Lineage) -> None:
        self.placement: placement.Placement | None = None
        self.num_blocks = 0
        """The size of the KV cache in the group that joined last."""
        self._config = config
        self._roster = roster
        self._fallbacks = fallbacks
        self._lineage = lineage
        self._fallbacks_sent = 0
        self._usual_blocks: dict[int, int] = {}
        """For each size of group, the cache that the first one had."""
        self._weight_bytes = self._joined_size = 0
        """Of the group that joined last."""

    @property
    def is_loaded(self) -> bool:
        """Whether every member's word that it has loaded is about the last load that it was sent."""
        return all(member.beat.worker.fallback_count >= self._fallbacks_sent for member in self._roster.members)

    @property
    def must_reload(self) -> bool:
        """Whether a kernel has failed its check since that load."""
        return len(self._fallbacks.kernels) > self._fallbacks_sent

    def misfit(self, rank: int, shard: ShardView) -> str:
        return replacements.misfit(self._config, self.placement, rank, shard) if self.placement else ""

    def plan(self, model: Model, members: Sequence[ShardView], gpus: Mapping[ShardView, str]) -> list[pb.Load]:
        """The loads of a group that need not be the present one. `gpus` are for those that have none yet."""
        assert self.placement
        placed = [replace(member, gpu=gpus.get(member, member.gpu)) for member in members]
        loads = placement.plan_loads(self._config, model, self.placement, placed, self._fallbacks.kernels)
        for load in loads:
            load.mirror_key = self._lineage.key
            load.weight_bytes = self._weight_bytes // len(members) if gpus or len(members) != self._joined_size else 0
            # Triton compiles other kernels for other shapes. The CPU's are the same.
            load.self_check |= bool(load.slice.gpu) and len(members) not in self._usual_blocks
        return loads

    def load(self, model: Model, epoch: pb.Epoch) -> Iterator[Action]:
        config, members = self._config, self._roster.members
        if not self.placement:
            self.placement = placement.place(config, model, members)
            yield from (notes.Misfit(message=warning) for warning in self.placement.warnings)
        loads = self.plan(model, members, {})
        replacements.check_members(config, self.placement, members)
        self._fallbacks_sent = len(self._fallbacks.kernels)
        yield notes.Loading()
        for member, load in zip(members, loads, strict=True):
            member.gpu = load.slice.gpu
            yield Send(member.index, pb.ControlRequest(epoch=epoch, load=load))

    def join(self, epoch: pb.Epoch) -> Iterator[Action]:
        config, members = self._config, self._roster.members
        assert self.placement
        self.placement = placement.agree_on_weights(self.placement, members)
        self.placement = placement.limit_speculation(config, self.placement, members)
        if not self.placement.num_blocks:
            self.placement = placement.size_cache(config, self.placement, members)
            yield from (notes.Misfit(message=warning) for warning in self.placement.warnings)
        statuses, size = [member.beat.worker for member in members], len(members)
        if size not in self._usual_blocks:
            self._fallbacks.doubt_graphs()
        most = placement.fixed_blocks(config, self.placement.cache_groups) or min(
            status.max_blocks for status in statuses
        )
        usual = self._usual_blocks.setdefault(size, most)
        self.num_blocks = replacements.blocks_that_fit(config, self.placement, members, usual)
        if self.num_blocks < usual:
            yield notes.CacheShrunk(kv_blocks=self.num_blocks, before=usual)
        self._weight_bytes, self._joined_size = sum(status.weight_bytes for status in statuses), size
        yield from self._lineage.join(epoch.number, statuses, self._fallbacks.kernels, self.num_blocks)
        yield notes.Joining()
        join = pb.Join(
            rendezvous=statuses[0].rendezvous,
            num_blocks=self.num_blocks,
            graphs=self._fallbacks.graphs,
            mirror_pages=self._lineage.plan.pages,
            kept_epoch=self._lineage.numbered_as,
        )
        yield from (Send(member.index, pb.ControlRequest(epoch=epoch, join=join)) for member in members)
