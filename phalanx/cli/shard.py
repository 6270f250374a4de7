"""phalanx shard"""

import argparse
import asyncio
from dataclasses import dataclass

from phalanx.host import logs
from phalanx.host.flags import add_flags, check_flags, flag, read_flags
from phalanx.net.shard_identity import derive_identity
from phalanx.shard.service import service


@dataclass(frozen=True)
class ShardFlags:
    listen: str = flag("127.0.0.1:50061", "the HOST:PORT to listen on")
    shard_secret: str | None = flag(None, "the same as its scheduler's; required beyond loopback", secret=True)
    drain_timeout_s: float = flag(30, "the time after SIGTERM that its group has to go on without it")
    log_level: str = flag("info", "the least that is logged", choices=logs.LEVELS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ShardFlags)


def run(arguments: argparse.Namespace) -> int:
    flags = ShardFlags(**read_flags(ShardFlags, arguments))
    check_flags(flags)
    logs.configure(flags.log_level)
    identity = derive_identity(flags.shard_secret) if flags.shard_secret else None
    asyncio.run(
        service.serve(flags.listen, None, flags.log_level, drain_timeout_s=flags.drain_timeout_s, identity=identity)
    )
    return 0
