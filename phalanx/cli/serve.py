"""phalanx serve"""

import argparse
import os
from collections.abc import Sequence
from typing import Any

from phalanx.cli import Parser
from phalanx.errors import ConfigError
from phalanx.gateway import launch
from phalanx.gateway.config import ParallelConfig
from phalanx.host import logs
from phalanx.host.flags import add_flags, read_flags, secret_file
from phalanx.net import event_loop
from phalanx.scheduler import server
from phalanx.scheduler.config import Config
from phalanx.scheduler.runtime.link import Endpoint
from phalanx.scheduler.vllm_flags import add_hidden_flags, check_cache_scales


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a Hugging Face model name, or a folder")
    parser.add_argument("--model", dest="model_flag", metavar="MODEL", help="the same, as a flag")
    parser.add_argument("--config", metavar="FILE", help="flags in YAML, as in `port: 8000`; the command line wins")
    add_flags(parser, Config)
    add_flags(parser, ParallelConfig)
    if isinstance(parser, Parser):
        add_hidden_flags(parser, default=argparse.SUPPRESS)
        parser.takes_vllm_flags = True


def read_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.model and arguments.model_flag not in (None, arguments.model):
        raise ConfigError(f"The model is given as both {arguments.model!r} and {arguments.model_flag!r}; keep one.")
    if not (model := arguments.model or arguments.model_flag or os.environ.get("PHALANX_MODEL")):
        raise ConfigError("Name a model, such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    ignored, flags = getattr(arguments, "ignored_flags", ()), read_flags(Config, arguments)
    check_cache_scales("--calculate-kv-scales" in ignored, flags.get("kv_cache_dtype", ""))
    return {
        "model": model,
        "ignored_flags": ignored,
        "watched_key_file": None if arguments.api_key else secret_file("api_key", arguments),
        **flags,
    }


def data_parallel_size(arguments: argparse.Namespace) -> int:
    return ParallelConfig(**read_flags(ParallelConfig, arguments)).data_parallel_size


def run_scheduler(config: Config, endpoints: Sequence[Endpoint]) -> int:
    logs.configure(config.server.log_level)
    return event_loop.run(server.run(config, endpoints))


def run(arguments: argparse.Namespace) -> int:
    settings = read_settings(arguments)
    settings.setdefault("standby", 0 if settings.get("on_failure") == "exit" else 1)
    return launch.serve(Config.of(**settings), data_parallel_size(arguments))
