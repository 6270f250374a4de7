"""phalanx.v1.InferenceService."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc

from phalanx import __version__
from phalanx.errors import InvalidRequestError, PhalanxError
from phalanx.protos import inference_pb2 as pb
from phalanx.protos import inference_pb2_grpc
from phalanx.rpc import STATUS_CODES
from phalanx.scheduler.config import Config
from phalanx.scheduler.frontend import Delta, Frontend
from phalanx.scheduler.request import Request, Sampling

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name

Context = grpc.aio.ServicerContext[Any, Any]

_LONGEST_DETAILS = 1_000
"""A status travels in a header, and clients drop a call whose headers pass 8 KiB."""


class InferenceService(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, config: Config, frontend: Frontend) -> None:
        self._config = config
        self._frontend = frontend
        self._open_calls = 0

    async def wait_for_calls(self, timeout_s: float) -> None:
        """A request is over for the engine before its last tokens have been written to its client."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._open_calls:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)

    async def Generate(self, message: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with self._call(context):
            request = await self._request(message)
            whole, texts = pb.GenerateResponse(), []
            async for delta in self._frontend.generate(request):
                whole.MergeFrom(_response(request, delta))
                texts.append(delta.text)
            whole.text = "".join(texts)
        return whole

    async def GenerateStream(self, message: pb.GenerateRequest, context: Context) -> None:
        async with self._call(context):
            request = await self._request(message)
            async with contextlib.aclosing(self._frontend.generate(request)) as deltas:
                async for delta in deltas:
                    await context.write(_response(request, delta))

    async def Tokenize(self, message: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._call(context):
            token_ids = await self._encode(message, ("prompt", "messages"))
        return pb.TokenizeResponse(token_ids=token_ids)

    async def GetModelInfo(self, message: pb.GetModelInfoRequest, context: Context) -> pb.GetModelInfoResponse:
        async with self._call(context):
            model, placement, text = self._frontend.served()
        return pb.GetModelInfoResponse(
            model=self._config.model,
            model_type=model.model_type,
            max_model_len=placement.max_model_len,
            vocab_size=model.vocab_size,
            eos_token_ids=sorted(model.eos_token_ids),
            has_chat_template=text.has_chat_template,
            tensor_parallel_size=self._config.tensor_parallel_size,
            dtype=placement.dtype,
            device=placement.device,
            version=__version__,
        )

    @contextlib.asynccontextmanager
    async def _call(self, context: Context) -> AsyncIterator[None]:
        self._open_calls += 1
        try:
            yield
        except PhalanxError as error:
            await context.abort(STATUS_CODES[type(error)], str(error)[:_LONGEST_DETAILS])
        finally:
            self._open_calls -= 1

    async def _request(self, message: pb.GenerateRequest) -> Request:
        given = {field.name: value for field, value in message.sampling.ListFields()}
        given.update(stop=tuple(message.sampling.stop), stop_token_ids=tuple(message.sampling.stop_token_ids))
        sampling = Sampling(**given)
        prompt = await self._encode(message, ("prompt", "token_ids", "messages"))
        return self._frontend.new_request(message.request_id, prompt, sampling)

    async def _encode(self, message: Any, inputs: tuple[str, ...]) -> list[int]:
        match [name for name in inputs if getattr(message, name)]:
            case ["prompt"]:
                return await self._frontend.encode(message.prompt)
            case ["token_ids"]:
                return list(message.token_ids)
            case ["messages"]:
                return await self._frontend.encode_chat(
                    [{"role": m.role, "content": m.content} for m in message.messages]
                )
            case []:
                raise InvalidRequestError(f"The prompt is empty; set one of {', '.join(inputs)}.")
            case several:
                raise InvalidRequestError(f"The request has {' and '.join(several)}; set only one.")


def _response(request: Request, delta: Delta) -> pb.GenerateResponse:
    response = pb.GenerateResponse(
        text=delta.text, token_ids=delta.token_ids, finish_reason=delta.finish_reason, request_id=request.id
    )
    for entry in delta.logprobs:
        response.logprobs.add(logprob=entry.logprob, top_token_ids=entry.top_token_ids, top_logprobs=entry.top_logprobs)
    if delta.finish_reason:
        response.usage.prompt_tokens = len(request.prompt)
        response.usage.completion_tokens = delta.completion_tokens
        response.usage.cached_tokens = delta.cached_tokens
    return response
