"""A model as some replicas serve it, and the frontend that a gateway runs for it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from phalanx.formats.peft import Adapter
from phalanx.gateway.config import GatewayConfig
from phalanx.gateway.remote.door import RemoteDoor
from phalanx.gateway.remote.replica import LinkedReplica
from phalanx.protos import fleet_pb2 as pb
from phalanx.scheduler.config import BatchConfig, Config, DeviceConfig, ModelConfig, RecoveryConfig
from phalanx.scheduler.frontend.frontend import Frontend

VersionKey = tuple[tuple[str, ...], str, str]


def key_of(identity: pb.Identity) -> VersionKey:
    return tuple(identity.served_names), identity.weights_id, identity.text_id


def frontend_config(flags: ModelConfig, config: GatewayConfig) -> Config:
    """The replicas' settings for text, and the gateway's own for its callers."""
    calls = config.calls
    model = replace(
        flags,
        allowed_media_domains=calls.allowed_media_domains,
        allowed_local_media_path=calls.allowed_local_media_path,
        seed=calls.seed,
    )
    batch = BatchConfig(max_queued_requests=calls.max_queued_requests)
    return Config(model, config.server, DeviceConfig(), batch, RecoveryConfig())


class Version:
    def __init__(self, key: VersionKey, door: RemoteDoor, frontend: Frontend) -> None:
        self.key = key
        self.names, self.weights_id, _ = key
        self.frontend = frontend
        self.replicas = self.ready_replicas = self.sleeping_replicas = 0
        """The listed replicas that had this version when they last had any, and how many are ready and asleep."""
        self.keepers = 0
        """The ready replicas that have newer weights, and still hold these."""
        self.shards = 0
        """The most that one of its replicas has."""
        self.calls = Counter[str]()
        """The open calls, by their adapter's digest or an empty string."""
        self.door = door

    @property
    def adapters(self) -> Mapping[str, Adapter]:
        return self.door.named_adapters

    def count(self, listed: Sequence[LinkedReplica]) -> None:
        alike = [each for each in listed if key_of(each.status.identity)[::2] == self.key[::2]]
        own = [each for each in alike if each.status.identity.weights_id == self.weights_id]
        ready = [each for each in own if each.status.state == pb.STATE_READY]
        keepers = [each for each in alike if each.status.state == pb.STATE_READY]
        keepers = [each for each in keepers if self.weights_id in each.offers.older_weights_ids]
        self.replicas, self.ready_replicas, self.keepers = len(own), len(ready), len(keepers)
        self.sleeping_replicas = sum(each.status.state == pb.STATE_SLEEPING for each in own)
        self.door.ready = bool(ready)
        if serving := ready or own or keepers:
            self.shards = max(each.status.shards for each in serving)
            self.door.fit([each.status.identity for each in serving])
            self.door.named_adapters = _choose_adapters(own or keepers)


def _choose_adapters(replicas: Sequence[LinkedReplica]) -> dict[str, Adapter]:
    """Where replicas differ in what a name stands for, the digest that most of the ready ones have wins."""
    votes = Counter[Adapter]()
    for replica in replicas:
        weight = len(replicas) if replica.status.state == pb.STATE_READY else 1
        for each in replica.offers.adapters:
            votes[Adapter(each.name, each.digest, ())] += weight
    return {each.name: each for each in sorted(votes, key=lambda each: (each.name, votes[each], each.digest))}
