"""Asks shards whether their files still hold the group's weights, before anything depends on it."""

from collections.abc import Iterator, Sequence

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.scheduler.group.events import Action, Send
from phalanx.scheduler.group.members.shard_view import ShardView
from phalanx.scheduler.group.placement import Placement, identity_of, locate_weights
from phalanx.scheduler.model import Model


def ask_to_verify(
    config: Config, model: Model, placement: Placement, shards: Sequence[ShardView], epoch: pb.Epoch, number: int = 0
) -> Iterator[Action]:
    """With a `number`, each shard answers."""
    for shard in shards:
        verify = pb.Verify(slice=locate_weights(config, model), identity=identity_of(model, placement), number=number)
        # A group may be serving on the same cores.
        verify.slice.threads = max(shard.beat.worker.machine.cores // 4, 1)
        yield Send(shard.index, pb.ControlRequest(epoch=epoch, verify=verify))
