"""The gRPC calls of an `LLM` to its server, with errors in the caller's terms."""

import contextlib
import functools
import os
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from phalanx.client import AdminClient, Client
from phalanx.errors import InvalidRequestError, PhalanxError, UnavailableError
from phalanx.offline.batches.grpc_transport import GrpcTransport
from phalanx.offline.batches.run_loop import run_requests
from phalanx.offline.private_server import PrivateServer
from phalanx.offline.refusals import BadArgumentError
from phalanx.offline.settings import with_keywords
from phalanx.scheduler.config import Config
from phalanx.scheduler.group.device_limits import highest_limits


class ServerCalls:
    def __init__(self, server: PrivateServer, config: Config, groups: int) -> None:
        self._server, self._keys = server, config.server
        running = groups * highest_limits(config).max_seqs
        self.window = running + min(running, 256)
        """The open prompts that keep the server busy."""

    def run(self, method: str, requests: Iterable[Any], bar: Any = None) -> list[Any]:
        """The responses in order, with None for a request that is None. The first error ends them all."""
        responses: list[Any] = []

        def numbered() -> Iterator[tuple[int, Any]]:
            for index, request in enumerate(requests):
                responses.append(None)
                if request is not None:
                    yield index, request

        with contextlib.closing(self.outcomes(method, numbered(), self.window)) as outcomes:
            for index, outcome in outcomes:
                if isinstance(outcome, PhalanxError):
                    raise self.explain(outcome, f"Prompt {index}: ") from None
                responses[index] = outcome
                if bar is not None:
                    bar.update(1)
        return responses

    def outcomes(self, method: str, requests: Iterable[tuple[int, Any]], window: int) -> Generator[tuple[int, Any]]:
        self._server.check()
        connect = functools.partial(Client, self._server.address, api_key=self._keys.api_key[0], failover_s=0)
        return run_requests(lambda: GrpcTransport(connect, method), requests, window)

    @contextlib.contextmanager
    def admin(self) -> Iterator[AdminClient]:
        """Its channel ends with the block, so a later fork inherits none."""
        self._server.check()
        try:
            with AdminClient(self._server.address, admin_key=self._keys.admin_key or "") as admin:
                yield admin
        except PhalanxError as error:
            raise self.explain(error) from None

    def explain(self, error: PhalanxError, prefix: str = "") -> PhalanxError:
        if isinstance(error, UnavailableError):
            return self._server.explain(error)
        kind = BadArgumentError if isinstance(error, InvalidRequestError) else type(error)
        return kind(prefix + with_keywords(str(error)))


def as_server_path(path: str | os.PathLike[str]) -> str:
    """The caller may have changed its directory since the server started. A name on the hub stays as it is."""
    if not isinstance(path, str | os.PathLike):
        raise BadArgumentError(f"A path is {path!r:.80}; it must be a folder, or a name on the hub.")
    path = os.path.expanduser(path)
    return os.path.abspath(path) if os.path.exists(path) else path
