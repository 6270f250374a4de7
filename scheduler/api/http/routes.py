"""The routes of OpenAI's APIs and Anthropic's, and those that vLLM adds."""

import time
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from phalanx import __version__
from phalanx.errors import InvalidRequestError, NotFoundError, UnavailableError
from phalanx.scheduler.api.frontends import Frontends
from phalanx.scheduler.api.http.anthropic.reply import MessagesReply
from phalanx.scheduler.api.http.anthropic.request import CountRequest, MessagesRequest
from phalanx.scheduler.api.http.bodies import Bodies
from phalanx.scheduler.api.http.delivery import Delivery, choose_to_run, while_connected
from phalanx.scheduler.api.http.encoding import encode_large
from phalanx.scheduler.api.http.errors import is_overflow
from phalanx.scheduler.api.http.openai import shapes
from phalanx.scheduler.api.http.openai.fields import Body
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
from phalanx.scheduler.frontend.variant import ModelVariant
from phalanx.scheduler.text.conversation import Conversation


def api_routes(frontends: Frontends, bodies: Bodies) -> list[Route]:
    routes = _Routes(frontends, bodies)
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
    def __init__(self, frontends: Frontends, bodies: Bodies) -> None:
        self._frontends = frontends
        self._bodies = bodies
        self._pieces = WeakKeyDictionary[Frontend, Pieces]()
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
            frontend, variant = await choose_to_run(self._frontends, request, body)
            try:
                call = await _prepare(frontend, variant, request, body)
            except InvalidRequestError as error:
                if body.truncation != "auto" or not is_overflow(error):
                    raise
                call = await _prepare_shortened(frontend, variant, request, body)
            echoed = await frontend.off_loop(_cost(request), body.echoed)
        reply = ResponsesReply(call, bool(body.stream), _name(frontend, body), body.offers, echoed, _cost(request))
        return Delivery(frontend, call, reply)

    async def stored_response(self, _: Request) -> Response:
        raise NotFoundError(f"There is no such response: {NOTHING_IS_STORED}.")

    async def messages(self, request: Request) -> Response:
        """Anthropic's Messages API."""
        async with self._bodies.read(request, MessagesRequest.model_validate) as body:
            frontend, variant = await choose_to_run(self._frontends, request, body)
            call = await _prepare(frontend, variant, request, body)
        return Delivery(frontend, call, MessagesReply(call, bool(body.stream), _name(frontend, body)))

    async def count_tokens(self, request: Request) -> Response:
        """Counts the tokens that a request to /v1/messages would have in its prompt."""
        async with self._bodies.read(request, CountRequest.model_validate) as body, while_connected(request.receive):
            frontend = self._frontends.choose(body.model, body.weights_id)
            (prompt,) = await frontend.off_loop(_cost(request), body.prompts)
            return _json({"input_tokens": len(await frontend.tokenize(record_of(request.scope), prompt))})

    async def models(self, _: Request) -> Response:
        """Lists each name of each model, and then the LoRA adapters."""
        if not (names := self._frontends.names()):
            raise UnavailableError("The server is still starting.")
        return _json({"object": "list", "data": [self._card(name) for name in names]})

    async def model(self, request: Request) -> Response:
        """Describes a model."""
        return _json(self._card(request.path_params["model"]))

    async def tokenize(self, request: Request) -> Response:
        """Gives the tokens that a prompt or a conversation would be run as."""
        async with self._bodies.read(request, TokenizeRequest.model_validate) as body, while_connected(request.receive):
            frontend = self._frontends.choose(body.model, body.weights_id)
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
            frontend = self._frontends.choose(body.model, body.weights_id)
            text = await frontend.detokenize(body.tokens)
            return await frontend.off_loop(len(text) // 16, lambda: _json({"prompt": text}))

    async def version(self, _: Request) -> Response:
        """Gives the version of Phalanx."""
        return _json({"version": __version__})

    async def _complete(self, request: Request, body: CompletionRequest | ChatRequest) -> Response:
        frontend, variant = await choose_to_run(self._frontends, request, body)
        call, name = await _prepare(frontend, variant, request, body, body.resumed()), _name(frontend, body)
        tokenizer = frontend.served().tokenizer
        if frontend not in self._pieces:
            self._pieces[frontend] = Pieces(tokenizer)
        scores = Scores(self._pieces[frontend], bool(body.return_tokens_as_token_ids))
        if isinstance(body, ChatRequest):
            return Delivery(frontend, call, ChatReply(call, body, name, scores))
        return Delivery(frontend, call, CompletionReply(call, body, name, scores, tokenizer))

    def _card(self, name: str) -> dict[str, Any]:
        frontend = self._frontends.choose(name)
        adapter, base = frontend.adapters().get(name), frontend.config.model.served_names[0]
        return {
            "id": name or base,
            "object": "model",
            "created": self._created,
            "owned_by": "phalanx",
            "root": adapter.name if adapter else frontend.config.model.name,
            "parent": base if adapter else None,
            "max_model_len": frontend.served().placement.max_model_len,
        }


async def _prepare(
    frontend: Frontend,
    variant: ModelVariant,
    request: Request,
    body: GenerationRequest | MessagesRequest,
    resumed: Sequence[int] = (),
) -> Call:
    async with while_connected(request.receive):
        prompts, sampling = await frontend.off_loop(
            _cost(request), lambda: (body.prompts(), frontend.sampling(body.sampling()))
        )
        record = record_of(request.scope)
        return await frontend.prepare(record, prompts, sampling, body.add_special_tokens, resumed, variant=variant)


async def _prepare_shortened(
    frontend: Frontend, variant: ModelVariant, request: Request, body: ResponsesRequest
) -> Call:
    record, (_, placement, tokenizer) = record_of(request.scope), frontend.served()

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
        return await frontend.prepare(record, [chat], sampling, body.add_special_tokens, variant=variant)


def _name(frontend: Frontend, body: Body) -> str:
    return body.model or frontend.config.model.served_names[0]


def _invoked(body: dict[str, Any]) -> CompletionRequest | ChatRequest:
    return ChatRequest.model_validate(body) if "messages" in body else CompletionRequest.model_validate(body)


def _cost(request: Request) -> int:
    cost: int = request.state.cost
    return cost


def _json(value: dict[str, Any]) -> Response:
    return Response(encode_large(value), media_type="application/json")
