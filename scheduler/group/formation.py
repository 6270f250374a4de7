"""What the members of a new group are told: which slice to load, and then how to join."""

from collections.abc import Iterator

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.scheduler.group import notes, placement, replacements
from phalanx.scheduler.group.events import Action, Send
from phalanx.scheduler.group.fallbacks import Fallbacks
from phalanx.scheduler.group.lineage import Lineage
from phalanx.scheduler.group.roster import Roster
from phalanx.scheduler.group.shard_view import ShardView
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

    @property
    def is_loaded(self) -> bool:
        """Whether every member's word that it has loaded is about the last load that it was sent."""
        return all(member.beat.worker.fallback_count >= self._fallbacks_sent for member in self._roster.members)

    @property
    def must_reload(self) -> bool:
        """Whether a kernel has failed its check since that load."""
        return len(self._fallbacks.kernels) > self._fallbacks_sent

    def fits(self, rank: int, shard: ShardView) -> bool:
        return not (self.placement and replacements.misfit(self._config, self.placement, rank, shard))

    def load(self, model: Model, epoch: pb.Epoch) -> Iterator[Action]:
        config, members, avoided = self._config, self._roster.members, self._fallbacks.kernels
        if not self.placement:
            self.placement = placement.place(config, model, members)
            yield from (notes.Misfit(message=warning) for warning in self.placement.warnings)
        loads = placement.plan_loads(config, model, self.placement, members, avoided)
        replacements.check_members(config, self.placement, members)
        self._fallbacks_sent = len(avoided)
        yield notes.Loading()
        for member, load in zip(members, loads, strict=True):
            member.gpu, load.mirror_key = load.slice.gpu, self._lineage.key
            yield Send(member.index, pb.ControlRequest(epoch=epoch, load=load))

    def join(self, epoch: pb.Epoch) -> Iterator[Action]:
        config, members = self._config, self._roster.members
        assert self.placement
        self.placement = placement.agree_on_weights(self.placement, members)
        if not self.placement.num_blocks:
            self.placement = placement.size_cache(config, self.placement, members)
            yield from (notes.Misfit(message=warning) for warning in self.placement.warnings)
        self.num_blocks = replacements.blocks_that_fit(config, self.placement, members)
        if self.num_blocks < self.placement.num_blocks:
            yield notes.CacheShrunk(kv_blocks=self.num_blocks, before=self.placement.num_blocks)
        statuses = [member.beat.worker for member in members]
        yield from self._lineage.join(epoch.number, statuses, self._fallbacks.kernels, self.num_blocks)
        yield notes.Joining()
        join = pb.Join(
            rendezvous=statuses[0].rendezvous,
            num_blocks=self.num_blocks,
            graphs=self._fallbacks.graphs,
            mirrors=self._lineage.plan.pages > 0,
            kept_epoch=self._lineage.plan.kept_epoch,
        )
        yield from (Send(member.index, pb.ControlRequest(epoch=epoch, join=join)) for member in members)
