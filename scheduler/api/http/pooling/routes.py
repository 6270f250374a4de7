"""OpenAI's /v1/embeddings, vLLM's /v1/score, and the /v1/rerank of Jina and Cohere."""

import base64
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from phalanx.scheduler.api.frontends import Frontends
from phalanx.scheduler.api.http.bodies import Bodies
from phalanx.scheduler.api.http.delivery import choose_to_run, send_in_pieces, while_connected, whole_headers
from phalanx.scheduler.api.http.encoding import encode, encode_large
from phalanx.scheduler.api.http.openai import shapes
from phalanx.scheduler.api.http.openapi import ApiRoute
from phalanx.scheduler.api.http.pooling.requests import EmbeddingsBody, PoolingBody, RerankBody, ScoreBody
from phalanx.scheduler.api.http.records import record_of
from phalanx.scheduler.frontend.frontend import Frontend
from phalanx.scheduler.frontend.pooler import PoolCall, best_first
from phalanx.scheduler.frontend.vectors import Vector

R = TypeVar("R")


def pooling_routes(frontends: Frontends, bodies: Bodies) -> list[Route]:
    routes = _PoolingRoutes(frontends, bodies)
    return [
        ApiRoute("/v1/embeddings", routes.embeddings, shapes.EmbeddingList, EmbeddingsBody),
        ApiRoute("/v1/rerank", routes.rerank, shapes.Reranked, RerankBody),
        ApiRoute("/v1/score", routes.score, shapes.ScoreList, ScoreBody),
        *(Route(path, routes.rerank, methods=["POST"]) for path in ("/rerank", "/v2/rerank")),
        Route("/score", routes.score, methods=["POST"]),
    ]


class _PoolingRoutes:
    def __init__(self, frontends: Frontends, bodies: Bodies) -> None:
        self._frontends, self._bodies = frontends, bodies

    async def embeddings(self, request: Request) -> Response:
        """Gives a vector for each input."""
        async with self._bodies.read(request, EmbeddingsBody.model_validate) as body:
            frontend, variant = await choose_to_run(self._frontends, request, body)
            async with while_connected(request.receive):
                call = await frontend.pooler.to_embed(record_of(request.scope), variant, body.inputs(), body.options())
        name, is_base64 = _name(frontend, body), body.encoding_format == "base64"

        def write(vectors: Sequence[Vector]) -> str:
            # The standard library takes ten times as long to write a number.
            texts = (
                f'"{base64.b64encode(vector.tobytes()).decode()}"' if is_base64 else to_json(vector.tolist()).decode()
                for vector in vectors
            )
            data = ",".join(f'{{"object":"embedding","index":{i},"embedding":{text}}}' for i, text in enumerate(texts))
            return f'{encode(_head(call, "embd", name) | {"object": "list"})[:-1]},"data":[{data}]}}'

        return _PooledDelivery(frontend, call, write, 100 * len(call.parts))

    async def score(self, request: Request) -> Response:
        """Scores each pair of a query and a document. A model that embeds gives the cosine of their vectors."""
        async with self._bodies.read(request, ScoreBody.model_validate) as body:
            frontend, call, _ = await self._to_score(request, body)
        name = _name(frontend, body)

        def write(scores: Sequence[float]) -> str:
            data = [{"object": "score", "index": index, "score": score} for index, score in enumerate(scores)]
            return encode_large(_head(call, "score", name) | {"object": "list", "data": data})

        return _PooledDelivery(frontend, call, write, 10 * len(call.parts))

    async def rerank(self, request: Request) -> Response:
        """Orders documents by how well they answer a query."""
        async with self._bodies.read(request, RerankBody.model_validate) as body:
            frontend, call, texts = await self._to_score(request, body)
        name, top_n, echoed = _name(frontend, body), body.top_n or 0, () if body.return_documents is False else texts

        def write(scores: Sequence[float]) -> str:
            results = [
                {"index": i, "relevance_score": scores[i], **({"document": {"text": echoed[i]}} if echoed else {})}
                for i in best_first(scores, top_n)
            ]
            return encode_large(_head(call, "rerank", name) | {"results": results})

        return _PooledDelivery(frontend, call, write, 10 * len(call.parts) + request.state.cost)

    async def _to_score(
        self, request: Request, body: ScoreBody | RerankBody
    ) -> tuple[Frontend, PoolCall[float], Sequence[str]]:
        frontend, variant = await choose_to_run(self._frontends, request, body)
        async with while_connected(request.receive):
            queries, documents = await frontend.off_loop(request.state.cost, body.texts)
            call = await frontend.pooler.to_score(record_of(request.scope), variant, queries, documents, body.options())
        return frontend, call, documents


class _PooledDelivery(Response, Generic[R]):
    """Runs a call for as long as its client stays. `cost` is that of `write`, in the units of `Frontend.off_loop`."""

    def __init__(self, frontend: Frontend, call: PoolCall[R], write: Callable[[Sequence[R]], str], cost: int) -> None:
        super().__init__()
        self._frontend, self._call, self._write, self._cost = frontend, call, write, cost

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_sent = False
        try:
            async with while_connected(receive), self._frontend.pooler.run(self._call) as results:
                body = await self._frontend.off_loop(self._cost, lambda: self._write(results))
                await send({"type": "http.response.start", "status": 200, "headers": whole_headers(body)})
                await send_in_pieces(send, body)
                is_sent = True
        except ClientDisconnect:
            if not is_sent:
                self._call.record.end("cancelled")


def _name(frontend: Frontend, body: PoolingBody) -> str:
    return body.model or frontend.config.model.served_names[0]


def _head(call: PoolCall[Any], kind: str, model: str) -> dict[str, Any]:
    tokens = call.record.counts()["prompt_tokens"]
    return {
        "id": f"{kind}-{call.record.id}",
        "created": int(time.time()),
        "model": model,
        "system_fingerprint": call.weights_id,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
