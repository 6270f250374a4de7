"""phalanx scheduler"""

import argparse
from dataclasses import dataclass

from phalanx.cli import serve
from phalanx.errors import ConfigError
from phalanx.host.flags import add_flags, check_flags, flag, read_flags
from phalanx.net.addresses import split_address
from phalanx.scheduler.config import Config
from phalanx.scheduler.runtime.link import Endpoint


@dataclass(frozen=True)
class Remote:
    shards: str = flag("", "HOST:PORT,... in rank order; those beyond --tensor-parallel-size are standbys")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Remote)
    serve.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = serve.read_settings(arguments)
    if serve.data_parallel_size(arguments) > 1:
        raise ConfigError("A scheduler runs one group; run one for each group, and `phalanx gateway` in front of them.")
    check_flags(remote := Remote(**read_flags(Remote, arguments)))
    addresses = remote.shards.replace(",", " ").split()
    if not addresses:
        raise ConfigError("Name the shards with --shards HOST:PORT,...")
    for address in addresses:
        split_address(address)
        if addresses.count(address) > 1:
            raise ConfigError(f"--shards has {address} twice; each rank needs a shard of its own.")
    standby = settings.get("standby", 0)
    size = settings.setdefault("tensor_parallel_size", max(1, len(addresses) - standby))
    if size + standby > len(addresses):
        raise ConfigError(
            f"{size} ranks and {standby} standbys need more shards than the {len(addresses)} in --shards."
        )
    config = Config.of(**settings | {"standby": len(addresses) - size})
    return serve.run_scheduler(config, [Endpoint(address, config.server.shard_secret) for address in addresses])
