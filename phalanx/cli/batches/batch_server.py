"""The server of `phalanx run-batch`: a private server that the command starts, or a server that is already running."""

import argparse
import contextlib
import logging
import sys
import urllib.parse
from collections.abc import Iterator
from dataclasses import Field, dataclass, replace
from typing import Any

from phalanx.cli import serve
from phalanx.cli.requests import AccessFlags, TlsFlags
from phalanx.errors import ConfigError, UnauthenticatedError, UnavailableError
from phalanx.gateway.config import ParallelConfig
from phalanx.host.flags import flag, flag_fields, flag_name, read_flags
from phalanx.offline.batches.http_transport import BROKEN, Failure, HttpCall, HttpResult, HttpTransport, Target
from phalanx.offline.batches.run_loop import run_requests
from phalanx.offline.private_server import PrivateServer
from phalanx.offline.settings import PRIVATE, private_settings
from phalanx.scheduler.config import Config

_ABSENCE_S = 5


@dataclass(frozen=True)
class BatchFlags(TlsFlags):
    base_url: str | None = flag(None, "a running server's HTTP port, in place of MODEL; --api-key is then its key")
    max_inflight: int = flag(1024, "the most requests that are open at once", minimum=1)
    timeout_s: float | None = flag(None, "give up on a request after this long", minimum=0.001)


class OwnServer:
    def __init__(self, arguments: argparse.Namespace, flags: BatchFlags) -> None:
        if unused := [flag_name(field) for field in _given(arguments) if field.name in PRIVATE]:
            print(f"phalanx run-batch: not used, as its server is private: {', '.join(unused)}", file=sys.stderr)
        settings: dict[str, Any] = {"log_level": "warning", **serve.read_settings(arguments), **private_settings()}
        settings.update(drain_delay_s=0, drain_timeout_s=0)
        self._config = Config.of(**settings)
        self._groups = serve.data_parallel_size(arguments)
        self._timeout_s = flags.timeout_s
        self.model = self._config.model.served_names[0]

    @contextlib.contextmanager
    def serving(self) -> Iterator[Target]:
        logger = logging.getLogger("phalanx")
        logger.setLevel(self._config.server.log_level.upper())
        logger.addHandler(logging.StreamHandler())
        server = PrivateServer(self._config, self._groups, reword=str)
        try:
            server.start()
            url, (key,) = f"http://{server.http_address}", self._config.server.api_key
            yield Target(url, key, None, self._timeout_s, _ABSENCE_S, server.ending)
        finally:
            server.stop()


class RunningServer:
    def __init__(self, arguments: argparse.Namespace, flags: BatchFlags) -> None:
        if unused := [flag_name(field) for field in _given(arguments) if field.name != "api_key"]:
            raise ConfigError(f"{unused[0]} is for a server that run-batch starts; drop it or --base-url.")
        access = AccessFlags(**read_flags(AccessFlags, arguments)).access()
        tls = access["tls"] and access["tls"].context(is_server=False)
        target = Target(_root(flags.base_url or "", bool(tls)), access["api_key"], tls, flags.timeout_s)
        self.model = _first_model(target)
        self._target = replace(target, absence_s=_ABSENCE_S)

    def serving(self) -> contextlib.AbstractContextManager[Target]:
        return contextlib.nullcontext(self._target)


def choose_server(arguments: argparse.Namespace, flags: BatchFlags) -> OwnServer | RunningServer:
    """The command line wins over the environment."""
    names_model = arguments.model or arguments.model_flag
    if names_model and arguments.base_url:
        raise ConfigError("A model starts a server, and --base-url names a running one; keep one.")
    return (RunningServer if flags.base_url and not names_model else OwnServer)(arguments, flags)


def _given(arguments: argparse.Namespace) -> list[Field[Any]]:
    fields = (*flag_fields(Config), *flag_fields(ParallelConfig))
    return [field for field in fields if getattr(arguments, field.name) is not None]


def _root(address: str, has_tls: bool) -> str:
    url = address if "://" in address else f"{'https' if has_tls else 'http'}://{address}"
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.netloc:
            return url.rstrip("/").removesuffix("/v1")
    raise ConfigError(f"--base-url is {address!r}; it must be like http://HOST:PORT.")


def _first_model(target: Target) -> str:
    """Asking first also makes a wrong address or key a single error, in place of an error for each line."""
    ((_, outcome),) = run_requests(lambda: HttpTransport(target), [(0, HttpCall("GET", "/v1/models"))], 1)
    match outcome:
        case HttpResult(status=200, body={"data": [{"id": str(model)}, *_]}):
            return model
        case HttpResult(status=401):
            problem = "refuses this API key" if target.api_key else "needs an API key"
            raise UnauthenticatedError(f"{target.url} {problem}; set --api-key.")
        case Failure(code=code, message=message) if code != BROKEN:
            raise UnavailableError(message)
    raise UnavailableError(f"{target.url} lists no model at /v1/models; give a server's HTTP port, not its gRPC one.")
