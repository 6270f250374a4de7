"""Clients of a running server. They need neither torch nor transformers.

    with Client("127.0.0.1:50051") as client:
        for part in client.stream("Once upon a time", max_tokens=32, temperature=0):
            print(part.text, end="")

A prompt is text, token ids, or chat messages such as {"role": "user", "content": "Hello"}. Keyword arguments are the
fields of SamplingParams, and results are the messages, in inference.proto. Failures raise `phalanx.errors`.
"""

import contextlib
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from typing import Any, Self

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from phalanx.errors import InvalidRequestError, PhalanxError, UnavailableError
from phalanx.protos import CHANNEL_OPTIONS
from phalanx.protos import inference_pb2 as pb
from phalanx.protos.inference_pb2_grpc import InferenceServiceStub
from phalanx.rpc import STATUS_CODES

__all__ = ["AsyncClient", "Client"]

Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]

DEFAULT_ADDRESS = "127.0.0.1:50051"
_OPTIONS = (
    *CHANNEL_OPTIONS,
    # A frozen server ends a call after 20 s, while one that is only recovering answers the pings.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
)
_ERRORS = {code: error for error, code in STATUS_CODES.items()}
_CUT_SHORT = "The stream ended before the completion did."


class Client:
    """Safe to share between threads."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self.address = address
        self._channel = grpc.insecure_channel(address, _OPTIONS)
        self._stub = InferenceServiceStub(self._channel)

    def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, request_id: str = "", **sampling: Any
    ) -> pb.GenerateResponse:
        with _errors(self.address):
            response: pb.GenerateResponse = self._stub.Generate(_request(prompt, request_id, sampling), timeout_s)
        return response

    def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, request_id: str = "", **sampling: Any
    ) -> Generator[pb.GenerateResponse]:
        """Each response holds what is new. Closing the generator cancels the request."""
        call, finished = self._stub.GenerateStream(_request(prompt, request_id, sampling), timeout_s), False
        try:
            with _errors(self.address):
                for response in call:
                    finished = bool(response.finish_reason)
                    yield response
        finally:
            call.cancel()
        if not finished:
            raise UnavailableError(_CUT_SHORT)

    def tokenize(self, prompt: str | Sequence[Mapping[str, str]], *, timeout_s: float | None = None) -> list[int]:
        with _errors(self.address):
            return list(self._stub.Tokenize(_message(pb.TokenizeRequest, **_input(prompt)), timeout_s).token_ids)

    def model_info(self, *, timeout_s: float | None = None) -> pb.GetModelInfoResponse:
        with _errors(self.address):
            info: pb.GetModelInfoResponse = self._stub.GetModelInfo(pb.GetModelInfoRequest(), timeout_s)
        return info

    def wait_until_ready(self, timeout_s: float = 300) -> None:
        """Also waits for a server that is not listening yet."""
        with _errors(self.address):
            for update in (call := _watch(self._channel, timeout_s)):
                if update.status == health_pb2.HealthCheckResponse.SERVING:
                    call.cancel()
                    return

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. Make it on the loop that will use it."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self.address = address
        self._channel = grpc.aio.insecure_channel(address, _OPTIONS)
        self._stub = InferenceServiceStub(self._channel)

    async def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, request_id: str = "", **sampling: Any
    ) -> pb.GenerateResponse:
        request = _request(prompt, request_id, sampling)
        with _errors(self.address):
            response: pb.GenerateResponse = await self._stub.Generate(request, timeout=timeout_s)
        return response

    async def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, request_id: str = "", **sampling: Any
    ) -> AsyncGenerator[pb.GenerateResponse]:
        call, finished = self._stub.GenerateStream(_request(prompt, request_id, sampling), timeout=timeout_s), False
        try:
            with _errors(self.address):
                async for response in call:
                    finished = bool(response.finish_reason)
                    yield response
        finally:
            call.cancel()
        if not finished:
            raise UnavailableError(_CUT_SHORT)

    async def tokenize(self, prompt: str | Sequence[Mapping[str, str]], *, timeout_s: float | None = None) -> list[int]:
        with _errors(self.address):
            response = await self._stub.Tokenize(_message(pb.TokenizeRequest, **_input(prompt)), timeout=timeout_s)
        return list(response.token_ids)

    async def model_info(self, *, timeout_s: float | None = None) -> pb.GetModelInfoResponse:
        with _errors(self.address):
            info: pb.GetModelInfoResponse = await self._stub.GetModelInfo(pb.GetModelInfoRequest(), timeout=timeout_s)
        return info

    async def wait_until_ready(self, timeout_s: float = 300) -> None:
        with _errors(self.address):
            async for update in (call := _watch(self._channel, timeout_s)):
                if update.status == health_pb2.HealthCheckResponse.SERVING:
                    call.cancel()
                    return

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _watch(channel: Any, timeout_s: float) -> Any:
    stub = health_pb2_grpc.HealthStub(channel)
    return stub.Watch(health_pb2.HealthCheckRequest(), timeout=timeout_s, wait_for_ready=True)


def _input(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    return {"messages" if len(prompt) and isinstance(prompt[0], Mapping) else "token_ids": prompt}


def _request(prompt: Prompt, request_id: str, sampling: dict[str, Any]) -> Any:
    if isinstance(sampling.get("stop"), str):
        sampling["stop"] = [sampling["stop"]]
    params = pb.SamplingParams()
    for name, value in sampling.items():
        params.MergeFrom(_message(pb.SamplingParams, **{name: value}))
    return _message(pb.GenerateRequest, **_input(prompt), sampling=params, request_id=request_id)


def _message(kind: Any, **fields: Any) -> Any:
    try:
        return kind(**fields)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"Cannot send {next(iter(fields))}: {error}") from None


@contextlib.contextmanager
def _errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        kind, details = _ERRORS.get(error.code(), PhalanxError), error.details() or error.code().name
        if details.lower().startswith("failed to connect"):
            details = f"No server answers at {address}: {details.rpartition(': ')[2]}."
        raise kind(details) from error
