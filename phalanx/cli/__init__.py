"""The `phalanx` command. A command's module is imported only when it is used, so that each starts quickly."""

import argparse
import difflib
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from phalanx import __version__
from phalanx.errors import PhalanxError
from phalanx.host.flags import with_dashes

COMMANDS = {
    "serve": "run a scheduler and its shards on this machine",
    "plan": "tell from a model's config alone whether it will run, and on how many GPUs",
    "scheduler": "run a scheduler for shards that run elsewhere",
    "shard": "run one shard, which learns its model and rank from a scheduler",
    "gateway": "serve from a fleet of replicas, and move each stream to another when its replica is lost",
    "shards": "list, add or drain the shards of a running scheduler",
    "generate": "complete a prompt, or a file of prompts, on a running server",
    "run-batch": "run one of OpenAI's batch files, on a server of its own or a running one",
    "chat": "talk to the model of a running server",
    "status": "show the state of a running server",
    "health": "exit with 0 if a scheduler, gateway or shard is ready, for a container's health check",
    "bench": "measure speed, or the handling of faults",
    "doctor": "check this machine's driver, GPUs, kernels and collectives",
}
"""Each command has a module here with `add_arguments(parser)` and `run(arguments) -> exit code`."""

_SERVICES = ("serve", "scheduler", "shard", "gateway")


class Parser(argparse.ArgumentParser):
    """Accepts underscores in flags, and suggests the closest flag for an unknown flag."""

    takes_vllm_flags = False

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        words, known = with_dashes(args, self), list(self._option_string_actions)
        if self.takes_vllm_flags:
            from phalanx.cli import vllm_lines

            arguments, unknown = vllm_lines.parse(self, words, namespace)
            known += vllm_lines.ALIASES
        else:
            arguments, unknown = super().parse_known_args(words, namespace)
        for name in (word.partition("=")[0].replace("_", "-") for word in unknown if word.startswith("--")):
            for close in difflib.get_close_matches(name, known, 1, 0.8):
                self.error(f"there is no flag {name}; did you mean {close}?")
        return arguments, unknown

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main() -> NoReturn:
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    code = 1
    if name in _SERVICES:
        # These signals are held until the service can stop cleanly.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
        from phalanx.host.processes import exit_without_finalisers

        exit_without_finalisers(lambda: code)
    sys.exit(code := _run(name))


def _run(name: str) -> int:
    # gRPC's own log is neither JSON nor for users, and nothing here forks without an exec.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    parser = Parser(prog="phalanx", description="An LLM inference server that survives the loss of a shard.")
    parser.add_argument("--version", action="version", version=f"phalanx {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    epilog = "A flag --a-b can also be set as PHALANX_A_B."
    parsers = {
        command: commands.add_parser(command, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        for command, summary in COMMANDS.items()
    }
    try:
        if name in COMMANDS:
            importlib.import_module(f"{__name__}.{name.replace('-', '_')}").add_arguments(parsers[name])
        arguments = parser.parse_args()
        return int(importlib.import_module(f"{__name__}.{arguments.command.replace('-', '_')}").run(arguments))
    except SystemExit as stop:
        return int(stop.code or 0)
    except PhalanxError as error:
        print(f"phalanx {name}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader of our output has left; flushing it at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
