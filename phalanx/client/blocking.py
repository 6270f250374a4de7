"""The client for threads."""

import contextlib
import time
from collections.abc import Generator, Sequence
from typing import Any, Self, cast

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from phalanx.client.base import BaseClient
from phalanx.client.messages import Prompt, detokenize_request, generate_request, info_request, tokenize_request
from phalanx.client.pooling import Inputs, Texts, embed_request, rerank_request, score_request
from phalanx.client.resumption import Resumption
from phalanx.client.routes import readiness_polls
from phalanx.protos import inference_pb2 as pb


class Client(BaseClient):
    """Safe to share between threads."""

    _api = grpc

    def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, request_id: str = "", **sampling: Any
    ) -> pb.GenerateResponse:
        response: pb.GenerateResponse = self._call(
            "Generate", generate_request(prompt, request_id, sampling, self.model), timeout_s
        )
        return response

    def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, request_id: str = "", **sampling: Any
    ) -> Generator[pb.GenerateResponse]:
        """Each response holds what is new. Closing the generator cancels the request."""
        resumption = Resumption(generate_request(prompt, request_id, sampling, self.model))
        attempts = self._attempts(timeout_s)
        while not resumption.is_done:
            call, failure = attempts.route.stub.GenerateStream(resumption.next_request(), **attempts.options), None
            try:
                for response in call:
                    attempts.progress()
                    yield resumption.take(response)
            except grpc.RpcError as error:
                failure = error
            finally:
                call.cancel()
            if not resumption.call_is_done:
                time.sleep(attempts.after(failure))

    def embed(self, inputs: Inputs, *, timeout_s: float | None = None, **options: Any) -> pb.EmbedResponse:
        return cast(pb.EmbedResponse, self._call("Embed", embed_request(inputs, options, self.model), timeout_s))

    def score(
        self, queries: Texts, documents: Texts, *, timeout_s: float | None = None, **options: Any
    ) -> pb.ScoreResponse:
        request = score_request(queries, documents, options, self.model)
        return cast(pb.ScoreResponse, self._call("Score", request, timeout_s))

    def rerank(
        self, query: str, documents: Texts, *, timeout_s: float | None = None, **options: Any
    ) -> pb.RerankResponse:
        request = rerank_request(query, documents, options, self.model)
        return cast(pb.RerankResponse, self._call("Rerank", request, timeout_s))

    def tokenize(self, prompt: Prompt, *, timeout_s: float | None = None, **options: Any) -> list[int]:
        return list(self._call("Tokenize", tokenize_request(prompt, options, self.model), timeout_s).token_ids)

    def detokenize(
        self, token_ids: Sequence[int], *, timeout_s: float | None = None, model: str | None = None
    ) -> pb.DetokenizeResponse:
        response: pb.DetokenizeResponse = self._call(
            "Detokenize", detokenize_request(token_ids, model or self.model), timeout_s
        )
        return response

    def model_info(self, *, timeout_s: float | None = None, model: str | None = None) -> pb.GetModelInfoResponse:
        info: pb.GetModelInfoResponse = self._call("GetModelInfo", info_request(model or self.model), timeout_s)
        return info

    def wait_until_ready(self, timeout_s: float = 300) -> None:
        """Until any of its servers is. Also waits for one that is not listening yet."""
        for route, pause_s, limit_s in readiness_polls(self._routes, timeout_s):
            time.sleep(pause_s)
            with contextlib.suppress(grpc.RpcError):
                reply = health_pb2_grpc.HealthStub(route.channel).Check(health_pb2.HealthCheckRequest(), limit_s)
                if reply.status == health_pb2.HealthCheckResponse.SERVING:
                    return

    def close(self) -> None:
        self._routes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, request: Any, timeout_s: float | None) -> Any:
        attempts = self._attempts(timeout_s)
        while True:
            try:
                return getattr(attempts.route.stub, method)(request, **attempts.options)
            except grpc.RpcError as error:
                time.sleep(attempts.after(error))
