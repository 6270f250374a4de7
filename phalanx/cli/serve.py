"""phalanx serve"""

import argparse
import asyncio
import os
from collections.abc import Sequence
from typing import Any

from phalanx import logs
from phalanx.errors import ConfigError
from phalanx.flags import add_flags, read_flags
from phalanx.launcher import ChildShard
from phalanx.scheduler import server
from phalanx.scheduler.config import Config
from phalanx.scheduler.link import Endpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a Hugging Face model name, or a folder")
    add_flags(parser, Config)


def read_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    if not (model := arguments.model or os.environ.get("PHALANX_MODEL")):
        raise ConfigError("Name a model, such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    return {"model": model, **read_flags(Config, arguments)}


def run_scheduler(config: Config, endpoints: Sequence[Endpoint]) -> int:
    logs.configure(config.log_level)
    return asyncio.run(server.run(config, endpoints))


def run(arguments: argparse.Namespace) -> int:
    config = Config(**read_settings(arguments))
    return run_scheduler(config, [ChildShard(config) for _ in range(config.tensor_parallel_size + config.standby)])
