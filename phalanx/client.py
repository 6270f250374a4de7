"""Clients of a running server. They need neither torch nor transformers.

    with Client("127.0.0.1:50051") as client:
        for part in client.stream("Once upon a time", max_tokens=32, temperature=0):
            print(part.text, end="")

A prompt is text, token ids, or chat messages such as {"role": "user", "content": "Hello"}. Keyword arguments are the
fields of SamplingParams and ChatOptions, and results are the messages, in inference.proto. Messages, tools and
tool_choice may be in OpenAI's shapes, and JSON may be a dict. Failures raise `phalanx.errors`.
"""

import contextlib
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from typing import Any, Self

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from phalanx.client_messages import Prompt, detokenize_request, generate_request, tokenize_request
from phalanx.errors import PhalanxError, UnauthenticatedError, UnavailableError
from phalanx.protos import CHANNEL_OPTIONS
from phalanx.protos import inference_pb2 as pb
from phalanx.protos.inference_pb2_grpc import InferenceServiceStub
from phalanx.rpc import STATUS_CODES

__all__ = ["AsyncClient", "Client", "Prompt"]

DEFAULT_ADDRESS = "127.0.0.1:50051"
_OPTIONS = (
    *CHANNEL_OPTIONS,
    # A frozen server ends a call within 30 s, while one that is only recovering answers the pings.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
)
_ERRORS = {code: error for error, code in STATUS_CODES.items()}
_CUT_SHORT = "The stream ended before the completion did."


class Client:
    """Safe to share between threads."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None) -> None:
        self.address = address
        self._metadata = _metadata(api_key)
        self._channel = grpc.insecure_channel(address, _OPTIONS)
        self._stub = InferenceServiceStub(self._channel)

    def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, request_id: str = "", **sampling: Any
    ) -> pb.GenerateResponse:
        request = generate_request(prompt, request_id, sampling)
        with _errors(self.address):
            response: pb.GenerateResponse = self._stub.Generate(request, timeout_s, self._metadata)
        return response

    def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, request_id: str = "", **sampling: Any
    ) -> Generator[pb.GenerateResponse]:
        """Each response holds what is new. Closing the generator cancels the request."""
        request = generate_request(prompt, request_id, sampling)
        call, unfinished = self._stub.GenerateStream(request, timeout_s, self._metadata), request.sampling.n or 1
        try:
            with _errors(self.address):
                for response in call:
                    unfinished -= bool(response.finish_reason)
                    yield response
        finally:
            call.cancel()
        if unfinished:
            raise UnavailableError(_CUT_SHORT)

    def tokenize(self, prompt: Prompt, *, timeout_s: float | None = None, **options: Any) -> list[int]:
        with _errors(self.address):
            return list(self._stub.Tokenize(tokenize_request(prompt, options), timeout_s, self._metadata).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, timeout_s: float | None = None) -> pb.DetokenizeResponse:
        request = detokenize_request(token_ids)
        with _errors(self.address):
            response: pb.DetokenizeResponse = self._stub.Detokenize(request, timeout_s, self._metadata)
        return response

    def model_info(self, *, timeout_s: float | None = None) -> pb.GetModelInfoResponse:
        with _errors(self.address):
            info: pb.GetModelInfoResponse = self._stub.GetModelInfo(pb.GetModelInfoRequest(), timeout_s, self._metadata)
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

    def __init__(self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None) -> None:
        self.address = address
        self._metadata = _metadata(api_key)
        self._channel = grpc.aio.insecure_channel(address, _OPTIONS)
        self._stub = InferenceServiceStub(self._channel)

    async def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, request_id: str = "", **sampling: Any
    ) -> pb.GenerateResponse:
        request = generate_request(prompt, request_id, sampling)
        with _errors(self.address):
            response: pb.GenerateResponse = await self._stub.Generate(
                request, timeout=timeout_s, metadata=self._metadata
            )
        return response

    async def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, request_id: str = "", **sampling: Any
    ) -> AsyncGenerator[pb.GenerateResponse]:
        request = generate_request(prompt, request_id, sampling)
        call = self._stub.GenerateStream(request, timeout=timeout_s, metadata=self._metadata)
        unfinished = request.sampling.n or 1
        try:
            with _errors(self.address):
                async for response in call:
                    unfinished -= bool(response.finish_reason)
                    yield response
        finally:
            call.cancel()
        if unfinished:
            raise UnavailableError(_CUT_SHORT)

    async def tokenize(self, prompt: Prompt, *, timeout_s: float | None = None, **options: Any) -> list[int]:
        request = tokenize_request(prompt, options)
        with _errors(self.address):
            response = await self._stub.Tokenize(request, timeout=timeout_s, metadata=self._metadata)
        return list(response.token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, timeout_s: float | None = None) -> pb.DetokenizeResponse:
        call = self._stub.Detokenize(detokenize_request(token_ids), timeout=timeout_s, metadata=self._metadata)
        with _errors(self.address):
            response: pb.DetokenizeResponse = await call
        return response

    async def model_info(self, *, timeout_s: float | None = None) -> pb.GetModelInfoResponse:
        with _errors(self.address):
            info: pb.GetModelInfoResponse = await self._stub.GetModelInfo(
                pb.GetModelInfoRequest(), timeout=timeout_s, metadata=self._metadata
            )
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


def _metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise UnauthenticatedError("The API key must be printable ASCII.")
    return (("authorization", f"Bearer {api_key}"),) if api_key else ()


@contextlib.contextmanager
def _errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        kind, details = _ERRORS.get(error.code(), PhalanxError), error.details() or error.code().name
        if details.lower().startswith("failed to connect"):
            details = f"No server answers at {address}: {details.rpartition(': ')[2]}."
        raise kind(details) from error
