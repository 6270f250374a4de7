"""A model as some replicas serve it, and the frontend that a gateway runs for it."""

from collections.abc import Sequence
from dataclasses import replace

from phalanx.gateway.config import GatewayConfig
from phalanx.gateway.remote.door import RemoteDoor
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
        self.replicas = self.ready_replicas = 0
        """The listed replicas that had this version when they last had any, and those of them that are ready."""
        self.shards = 0
        """The most that one of its replicas has."""
        self._door = door

    def count(self, replicas: Sequence[pb.Status]) -> None:
        ready = [replica for replica in replicas if replica.state == pb.STATE_READY]
        self.replicas, self.ready_replicas, self._door.ready = len(replicas), len(ready), bool(ready)
        if replicas:
            self.shards = max(replica.shards for replica in ready or replicas)
            self._door.fit([replica.identity for replica in ready or replicas])
