"""phalanx gateway"""

import argparse
import os

from phalanx.errors import ConfigError
from phalanx.gateway import server
from phalanx.gateway.config import GatewayConfig
from phalanx.gateway.discovery import Discovery
from phalanx.host import logs
from phalanx.host.flags import add_flags, read_flags, secret_file
from phalanx.net import event_loop

_OF_SCHEDULERS = ("shard_secret", "enable_chunked_prefill", "enable_auto_tool_choice", "disable_log_requests")
"""The flags of `ServerConfig` that mean nothing to a gateway. It takes them, so that one file can set up both."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, GatewayConfig)
    for action in parser._actions:
        if action.dest.removesuffix("_file") in _OF_SCHEDULERS:
            action.help = argparse.SUPPRESS


def read_config(arguments: argparse.Namespace) -> GatewayConfig:
    unread = tuple(f"PHALANX_{name.upper()}" for name in _OF_SCHEDULERS)
    environ = {name: value for name, value in os.environ.items() if not name.startswith(unread)}
    key_file = None if arguments.api_key else secret_file("api_key", arguments)
    config = GatewayConfig.of(**read_flags(GatewayConfig, arguments, environ), watched_key_file=key_file)
    if not config.fleet.targets:
        raise ConfigError("Name the replicas with --replicas HOST:PORT,... or --replicas dns:///NAME:PORT.")
    if config.fleet.tls:
        config.fleet.tls.context(is_server=False)
    return config


def run(arguments: argparse.Namespace) -> int:
    config = read_config(arguments)
    logs.configure(config.server.log_level)
    return event_loop.run(server.run(config, Discovery(config.fleet)))
