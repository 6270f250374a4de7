"""The flags of the commands that call a server."""

import argparse
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from typing import Any

from phalanx.client import DEFAULT_ADDRESS, Client, Tls
from phalanx.host.flags import add_flags, flag, read_flags
from phalanx.net.api_keys import VLLM_KEY_VARIABLE, first_key, key_words


@dataclass(frozen=True)
class TlsFlags:
    tls: bool = flag(False, "use TLS; any of the next three implies it")
    tls_ca: str | None = flag(None, "a file of the authorities to trust (default: the usual ones)")
    tls_cert: str | None = flag(None, "our certificate, for mutual TLS")
    tls_key: str | None = flag(None, "its key")

    def chosen_tls(self) -> Tls | None:
        files = self.tls_ca, self.tls_cert, self.tls_key
        return Tls(*files) if self.tls or any(files) else None


@dataclass(frozen=True)
class AccessFlags(TlsFlags):
    api_key: tuple[str, ...] = flag(
        (), "one of the server's keys", secret=True, fallback=VLLM_KEY_VARIABLE, split=key_words
    )

    def access(self) -> dict[str, Any]:
        # The variable and the file are the server's too, and may list several keys.
        return {"api_key": first_key(self.api_key), "tls": self.chosen_tls()}


@dataclass(frozen=True)
class RequestFlags(AccessFlags):
    address: str = flag(DEFAULT_ADDRESS, "the server's gRPC HOST:PORT, or several with commas between them")
    timeout_s: float | None = flag(None, "give up on a request after this long")
    top_k: int | None = flag(None, "keep this many of the likeliest tokens")
    top_p: float | None = flag(None, "keep the likeliest tokens up to this probability")
    seed: int | None = flag(None, "makes the output repeatable")
    stop: str | None = flag(None, "end before this string")
    ignore_eos: bool = flag(False, "carry on past the model's end token")


def add_request_flags(parser: argparse.ArgumentParser, kind: type[RequestFlags]) -> None:
    # It has no variable, because PHALANX_MODEL is the folder or hub name that a server loads.
    parser.add_argument(
        "--model", metavar="NAME", help="an adapter, or which model if a gateway's replicas serve several"
    )
    add_flags(parser, kind)


def read_options(
    kind: type[RequestFlags], arguments: argparse.Namespace
) -> tuple[Callable[[], Client], dict[str, Any]]:
    """What makes a client, and the other flags."""
    flags = kind(**read_flags(kind, arguments))
    taken = {"address", *(field.name for field in fields(AccessFlags))}
    options = {name: value for name, value in asdict(flags).items() if name not in taken}
    return lambda: Client(flags.address, model=arguments.model, **flags.access()), options
