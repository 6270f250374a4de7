"""The flags of the commands that send requests."""

import argparse
from dataclasses import asdict, dataclass
from typing import Any

from phalanx.client import DEFAULT_ADDRESS
from phalanx.flags import flag, read_flags


@dataclass(frozen=True)
class RequestFlags:
    address: str = flag(DEFAULT_ADDRESS, "the server's gRPC HOST:PORT")
    api_key: str | None = flag(None, "one of the server's keys")
    timeout_s: float | None = flag(None, "give up on a request after this long")
    top_k: int | None = flag(None, "keep this many of the likeliest tokens")
    top_p: float | None = flag(None, "keep the likeliest tokens up to this probability")
    seed: int | None = flag(None, "makes the output repeatable")
    stop: str | None = flag(None, "end before this string")
    ignore_eos: bool = flag(False, "carry on past the model's end token")


def read_options(flags: type[RequestFlags], arguments: argparse.Namespace) -> dict[str, Any]:
    options = asdict(flags(**read_flags(flags, arguments)))
    # The variable is the server's too, and may list several keys.
    if options["api_key"] and not arguments.api_key:
        options["api_key"] = options["api_key"].split()[0]
    return options
