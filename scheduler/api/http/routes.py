"""The routes of OpenAI's APIs and Anthropic's, and those that vLLM adds."""

import functools
import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from phalanx import __version__
from phalanx.errors import InvalidRequestError
from phalanx.scheduler.api.http.anthropic.reply import MessagesReply
from phalanx.scheduler.api.http.anthropic.request import CountRequest, MessagesRequest
from phalanx.scheduler.api.http.bodies import Bodies
from phalanx.scheduler.api.http.delivery import Delivery, while_connected
from phalanx.scheduler.api.http.encoding import encode_large
from phalanx.scheduler.api.http.errors import NotFoundError, is_overflow
from phalanx.scheduler.api.http.openai import shapes
from phalanx.scheduler.api.http.openai.logprobs import Pieces, Scores
from phalanx.scheduler.api.http.openai.replies import ChatReply, CompletionReply
from phalanx.scheduler.api.http.openai.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
)
from phalanx.scheduler.api.http.openapi import ApiRoute
from phalanx.scheduler.api.http.records import record_of
from phalanx.scheduler.api.http.responses.reply import ResponsesReply
from phalanx.scheduler.api.http.responses.request import NOTHING_IS_STORED, ResponsesRequest
from phalanx.scheduler.api.http.responses.truncation import shorten
from phalanx.scheduler.frontend.frontend import Call, Frontend
from phalanx.scheduler.text.conversation import Conversation


def api_routes(frontend: Frontend) -> list[Route]:
    routes = _Routes(frontend)
    return [
        ApiRoute("/v1/completions", routes.completions, shapes.Completion, CompletionRequest),
        ApiRoute("/v1/chat/completions", routes.chat_completions, shapes.ChatCompletion, ChatRequest),
        ApiRoute("/v1/responses", routes.responses, shapes.Response, ResponsesRequest),
        ApiRoute("/v1/messages", routes.messages, shapes.AnthropicMessage, MessagesRequest),
        ApiRoute("/v1/messages/count_tokens", routes.count_tokens, shapes.TokenCount, CountRequest),
        ApiRoute("/v1/models", routes.models, shapes.ModelList),
        ApiRoute("/v1/models/{model:path}", routes.model, shapes.ModelCard),
        ApiRoute("/tokenize", routes.tokenize, shapes.Tokenized, TokenizeRequest),
        ApiRoute("/detokenize", routes.detokenize, shapes.Detokenized, DetokenizeRequest),
        ApiRoute("/version", routes.version, shapes.Version),
        Route("/v1/responses/{id:path}", routes.stored_response, methods=["GET", "POST", "DELETE"]),
        Route("/invocations", routes.invocations, methods=["POST"]),
    ]


class _Routes:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._model = frontend.config.model
        self._bodies = Bodies(frontend)
        self._created = int(time.time())

    async def completions(self, request: Request) -> Response:
        """Continues each prompt. With `stream`, the response is server-sent events."""
        async with self._bodies.read(request, CompletionRequest.model_validate) as body:
            return await self._complete(request, body)

    async def chat_completions(self, request: Request) -> Response:
        """Answers a conversation. With `stream`, the response is server-sent events."""
        async with self._bodies.read(request, ChatRequest.model_validate) as body:
            return await self._complete(request, body)

    async def invocations(self, request: Request) -> Response:
        """SageMaker's single route for completions and chat completions."""
        async with self._bodies.read(request, _invoked) as body:
            return await self._complete(request, body)

    async def responses(self, request: Request) -> Response:
        """OpenAI's Responses API. Nothing is stored."""
        async with self._bodies.read(request, ResponsesRequest.model_validate) as body:
            try:
                call = await self._prepare(request, body)
            except InvalidRequestError as error:
                if body.truncation != "auto" or not is_overflow(error):
                    raise
                call = await self._prepare_shortened(request, body)
            echoed = await self._frontend.off_loop(_cost(request), body.echoed)
        reply = ResponsesReply(call, bool(body.stream), self._name(body.model), body.offers, echoed, _cost(request))
        return Delivery(self._frontend, call, reply)

    async def stored_response(self, _: Request) -> Response:
        raise NotFoundError(f"There is no such response: {NOTHING_IS_STORED}.")

    async def messages(self, request: Request) -> Response:
        """Anthropic's Messages API."""
        async with self._bodies.read(request, MessagesRequest.model_validate) as body:
            call, name = await self._prepare(request, body), self._name(body.model)
        return Delivery(self._frontend, call, MessagesReply(call, bool(body.stream), name))

    async def count_tokens(self, request: Request) -> Response:
        """Counts the tokens that a request to /v1/messages would have in its prompt."""
        async with self._bodies.read(request, CountRequest.model_validate) as body, while_connected(request.receive):
            self._name(body.model)
            (prompt,) = await self._frontend.off_loop(_cost(request), body.prompts)
            return _json({"input_tokens": len(await self._frontend.tokenize(record_of(request.scope), prompt))})

    async def models(self, _: Request) -> Response:
        """Lists each name of the one model."""
        return _json({"object": "list", "data": [self._card(name) for name in self._model.served_names]})

    async def model(self, request: Request) -> Response:
        """Describes the model."""
        return _json(self._card(self._name(request.path_params["model"])))

    async def tokenize(self, request: Request) -> Response:
        """Gives the tokens that a prompt or a conversation would be run as."""
        frontend = self._frontend
        async with self._bodies.read(request, TokenizeRequest.model_validate) as body, while_connected(request.receive):
            self._name(body.model)
            prompt = await frontend.off_loop(_cost(request), body.input)
            tokens = await frontend.tokenize(record_of(request.scope), prompt, body.add_special_tokens)
            _, placement, tokenizer = frontend.served()

            def write() -> Response:
                names = [tokenizer.backend.id_to_token(i) for i in tokens] if body.return_token_strs else None
                lengths = {"count": len(tokens), "max_model_len": placement.max_model_len}
                return _json({**lengths, "tokens": tokens, "token_strs": names})

            return await frontend.off_loop(len(tokens), write)

    async def detokenize(self, request: Request) -> Response:
        """Gives the text of tokens, special ones included."""
        async with self._bodies.read(request, DetokenizeRequest.model_validate) as body:
            self._name(body.model)
            text = await self._frontend.detokenize(body.tokens)
            return await self._frontend.off_loop(len(text) // 16, lambda: _json({"prompt": text}))

    async def version(self, _: Request) -> Response:
        """Gives the version of Phalanx."""
        return _json({"version": __version__})

    async def _complete(self, request: Request, body: CompletionRequest | ChatRequest) -> Response:
        call, name = await self._prepare(request, body), self._name(body.model)
        scores = Scores(self._pieces, bool(body.return_tokens_as_token_ids))
        if isinstance(body, ChatRequest):
            return Delivery(self._frontend, call, ChatReply(call, body, name, scores))
        return Delivery(
            self._frontend, call, CompletionReply(call, body, name, scores, self._frontend.served().tokenizer)
        )

    async def _prepare(self, request: Request, body: GenerationRequest | MessagesRequest) -> Call:
        frontend, record = self._frontend, record_of(request.scope)
        if not record.has_header_id:
            record.rename(body.request_id)
        self._name(body.model)
        async with while_connected(request.receive):
            prompts, sampling = await frontend.off_loop(
                _cost(request), lambda: (body.prompts(), frontend.sampling(body.sampling()))
            )
            return await frontend.prepare(record, prompts, sampling, body.add_special_tokens)

    async def _prepare_shortened(self, request: Request, body: ResponsesRequest) -> Call:
        frontend, record = self._frontend, record_of(request.scope)
        _, placement, tokenizer = frontend.served()

        async def fits(chat: Conversation, most: int) -> bool:
            # Tokenising takes hundreds of bytes for each character, so what cannot fit is not tokenised.
            if chat.characters > most * tokenizer.longest_token:
                return False
            try:
                return len(await frontend.tokenize(record, chat, body.add_special_tokens)) <= most
            except InvalidRequestError as error:
                if not is_overflow(error):
                    raise
                return False

        async with while_connected(request.receive):
            (chat,), sampling = await frontend.off_loop(
                _cost(request), lambda: (body.prompts(), frontend.sampling(body.sampling()))
            )
            chat = await shorten(chat, placement.max_model_len, sampling.max_tokens, fits)
            return await frontend.prepare(record, [chat], sampling, body.add_special_tokens)

    def _name(self, asked: str | None) -> str:
        names = self._model.served_names
        if asked and asked not in names:
            raise NotFoundError(
                f"The model {asked[:200]!r} does not exist; this server has {', '.join(names)}.", "model"
            )
        return asked or names[0]

    def _card(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "phalanx",
            "root": self._model.name,
            "parent": None,
            "max_model_len": self._frontend.served().placement.max_model_len,
        }

    @functools.cached_property
    def _pieces(self) -> Pieces:
        return Pieces(self._frontend.served().tokenizer)


def _invoked(body: dict[str, Any]) -> CompletionRequest | ChatRequest:
    return ChatRequest.model_validate(body) if "messages" in body else CompletionRequest.model_validate(body)


def _cost(request: Request) -> int:
    cost: int = request.state.cost
    return cost


def _json(value: dict[str, Any]) -> Response:
    return Response(encode_large(value), media_type="application/json")
