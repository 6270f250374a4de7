"""Calls to the server under test, none of which outlasts the suite's deadline."""

import contextlib
import http.client
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from phalanx.bench.deployment import Server


class WrongResult(Exception):
    """Says what a case got in place of its right result."""


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise WrongResult(otherwise)


@dataclass(frozen=True)
class HostileTarget:
    server: Server
    deadline: float

    def left_s(self) -> float:
        if (left_s := self.deadline - time.time()) <= 0:
            raise TimeoutError("timed out")
        return left_s

    def complete(self, **body: Any) -> tuple[int, dict[str, Any]]:
        """The status and the reply of /v1/completions."""
        with self._post(body) as response:
            return response.status, json.load(response)

    def served(self, completions: int, **body: Any) -> list[dict[str, Any]]:
        status, reply = self.complete(**body)
        expect(status == 200, f"status {status}: {reply.get('error')!s:.120}")
        choices: list[dict[str, Any]] = reply["choices"]
        expect(len(choices) == completions, f"{len(choices)} of {completions} completions")
        return choices

    def stream(self, **body: Any) -> Iterator[dict[str, Any]]:
        """Each piece of each completion. Closing it cancels the call."""
        with self._post(body | {"stream": True}) as response:
            expect(response.status == 200, f"status {response.status}")
            for line in response:
                self.left_s()
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    expect("error" not in event, f"the stream failed: {event.get('error')!s:.120}")
                    yield from event["choices"]

    @contextlib.contextmanager
    def _post(self, body: dict[str, Any]) -> Iterator[http.client.HTTPResponse]:
        headers = {"Authorization": f"Bearer {self.server.api_key}", "Content-Type": "application/json"}
        content = json.dumps({"temperature": 0, **body}).encode()
        connection = http.client.HTTPConnection(self.server.address("http"), timeout=self.left_s())
        with contextlib.closing(connection):
            connection.request("POST", "/v1/completions", content, headers)
            with connection.getresponse() as response:
                yield response
