"""vLLM's EngineArgs, which its examples use to make the keywords of an `LLM`."""

import argparse
import dataclasses
import difflib
from collections.abc import Sequence
from typing import Any, Self

from phalanx.host.flags import add_flag, flag_fields, with_dashes
from phalanx.offline.settings import PRIVATE
from phalanx.scheduler.config import Config
from phalanx.scheduler.vllm_flags import RULES, add_hidden_flags

_OURS = [field for field in flag_fields(Config) if field.name not in PRIVATE and field.name != "shard_secret"]
_DEFAULTS = dict.fromkeys(("model", *(field.name for field in _OURS), *RULES)) | {"seed": 0}
_Fields: Any = dataclasses.make_dataclass("_Fields", [(name, Any, value) for name, value in _DEFAULTS.items()])


class EngineArgs(_Fields):  # type: ignore[misc]
    """A field for each keyword of `LLM`, where None leaves the default: `LLM(**dataclasses.asdict(arguments))`."""

    def __init__(self, model: Any = None, **given: Any) -> None:
        for name in given.keys() - _DEFAULTS.keys():
            hint = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name, _DEFAULTS, 1, 0.8))
            raise TypeError(f"EngineArgs has no argument {name}{hint or '.'}")
        super().__init__(model, **given)

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        parser.add_argument("--model", help="a Hugging Face model name, or a folder")
        for field in _OURS:
            add_flag(parser, field)
        add_hidden_flags(parser)
        parser.set_defaults(seed=0)
        return parser

    @classmethod
    def from_cli_args(cls, arguments: argparse.Namespace) -> Self:
        return cls(**{name: value for name, value in vars(arguments).items() if name in _DEFAULTS})


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Accepts underscores in flags."""

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        return super().parse_known_args(with_dashes(args, self), namespace)
