"""The gateway's settings. Each is a flag of `phalanx gateway`, and most are the scheduler's own."""

import copy
from dataclasses import dataclass, fields
from typing import Any

from phalanx.errors import ConfigError
from phalanx.host.flags import check_flags, flag
from phalanx.net.addresses import split_address
from phalanx.net.tls import Tls
from phalanx.scheduler.config import BatchConfig, ModelConfig, RecoveryConfig, ServerConfig

DNS_PREFIX = "dns:///"


def _flag_of(part: type, name: str) -> Any:
    """A flag of the scheduler's, with its default, range and help."""
    return copy.copy(next(field for field in fields(part) if field.name == name))


@dataclass(frozen=True)
class FleetConfig:
    """Where the replicas are, and how a gateway calls them."""

    replicas: str = flag("", "the replicas' gRPC ports, as HOST:PORT,...; dns:///NAME:PORT is every address of NAME")
    resolve_interval_s: float = flag(2, "how often each dns:/// name is looked up", minimum=0.1)
    one_model: bool = flag(
        False, "the replicas serve versions of one model, so a request that names none may go to any"
    )
    replica_api_key: str | None = flag(None, "the key that replicas ask for (default: of --api-key)", secret=True)
    replica_tls: bool = flag(False, "call replicas over TLS; each other --replica-tls flag turns this on")
    replica_tls_ca: str | None = flag(None, "the authorities that signed the replicas' certificates, in PEM")
    replica_tls_cert: str | None = flag(None, "this gateway's certificate, for replicas with --ssl-ca-certs")
    replica_tls_key: str | None = flag(None, "that certificate's private key (default: in the certificate's file)")
    replica_tls_name: str | None = flag(None, "the name in the replicas' certificates (default: as in --replicas)")
    replica_timeout_s: float = flag(2, "a frozen or unreachable replica is detected within this", minimum=0.5)
    move_after_s: float = flag(2, "the time that a recovering replica keeps its streams while another is ready")
    takes_upgrades: bool = True
    """False with --data-parallel-size, where a group that starts with other weights has only found changed files."""

    def __post_init__(self) -> None:
        check_flags(self)
        for target in self.targets:
            if not split_address(target.removeprefix(DNS_PREFIX))[1]:
                raise ConfigError(f"--replicas has {target}; name the port that the replica listens on.")
            if self.targets.count(target) > 1:
                raise ConfigError(f"--replicas has {target} twice.")
        if self.replica_tls_key and not self.replica_tls_cert:
            raise ConfigError("--replica-tls-key needs --replica-tls-cert.")

    @property
    def targets(self) -> list[str]:
        return self.replicas.replace(",", " ").split()

    @property
    def tls(self) -> Tls | None:
        files = self.replica_tls_ca, self.replica_tls_cert, self.replica_tls_key
        return Tls(*files) if self.replica_tls or self.replica_tls_name or any(files) else None


@dataclass(frozen=True)
class CallsConfig:
    """What a gateway takes from its callers, and for how long it keeps their calls."""

    max_queued_requests: int = _flag_of(BatchConfig, "max_queued_requests")
    allowed_media_domains: tuple[str, ...] = _flag_of(ModelConfig, "allowed_media_domains")
    allowed_local_media_path: str | None = _flag_of(ModelConfig, "allowed_local_media_path")
    seed: int | None = _flag_of(ModelConfig, "seed")
    recovery_timeout_s: float = _flag_of(RecoveryConfig, "recovery_timeout_s")
    drain_delay_s: float = _flag_of(RecoveryConfig, "drain_delay_s")
    drain_timeout_s: float = _flag_of(RecoveryConfig, "drain_timeout_s")

    def __post_init__(self) -> None:
        check_flags(self)


@dataclass(frozen=True)
class ParallelConfig:
    """For the commands that run a whole server on this machine."""

    data_parallel_size: int = flag(
        1,
        "the groups, each with the whole model, that serve behind one gateway; other flags are for each group",
        minimum=1,
        maximum=64,
        short="-dp",
    )

    def __post_init__(self) -> None:
        check_flags(self)


@dataclass(frozen=True)
class GatewayConfig:
    fleet: FleetConfig
    server: ServerConfig
    calls: CallsConfig

    @classmethod
    def of(cls, **settings: Any) -> "GatewayConfig":
        """Takes the settings of all parts by their fields' names."""
        parts: dict[str, Any] = {part.name: part.type for part in fields(cls)}
        for name, part in parts.items():
            parts[name] = part(**{own.name: settings.pop(own.name) for own in fields(part) if own.name in settings})
        if settings:
            raise TypeError(f"There is no setting {min(settings)}.")
        return cls(**parts)
