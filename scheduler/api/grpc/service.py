"""phalanx.v1.InferenceService."""

import functools
from contextlib import AbstractAsyncContextManager
from typing import Any

from phalanx import __version__
from phalanx.errors import NotFoundError, UnavailableError, require
from phalanx.net.rpc import Context
from phalanx.protos import inference_pb2 as pb
from phalanx.protos import inference_pb2_grpc
from phalanx.scheduler.api.frontends import Frontends
from phalanx.scheduler.api.grpc.messages import read_prompt, read_sampling, sampling_size, write_response
from phalanx.scheduler.api.grpc.pooling import about_call, read_inputs, read_options, write_embeddings, write_scores
from phalanx.scheduler.api.grpc.records import recorded
from phalanx.scheduler.frontend.frontend import Call, Frontend
from phalanx.scheduler.frontend.guidance import RenderedChat
from phalanx.scheduler.frontend.output import Delta
from phalanx.scheduler.frontend.pooler import best_first
from phalanx.scheduler.frontend.variant import ModelVariant, public_id
from phalanx.scheduler.telemetry.call_log import CallRecord

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name


class InferenceService(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, frontends: Frontends) -> None:
        self._frontends = frontends

    async def Generate(self, message: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with self._recorded("Generate", context, message) as record:
            frontend, variant = await self._choose(message)
            async with frontend.generate(call := await _prepare(frontend, variant, record, message)) as stream:
                first, *others = [await _write(frontend, call, delta) for delta in await stream.whole()]
                first.others.extend(others)
        return first

    async def GenerateStream(self, message: pb.GenerateRequest, context: Context) -> None:
        async with self._recorded("GenerateStream", context, message) as record:
            frontend, variant = await self._choose(message)
            async with frontend.generate(call := await _prepare(frontend, variant, record, message)) as stream:
                async for delta in stream:
                    await context.write(await _write(frontend, call, delta))

    async def Embed(self, message: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with self._recorded("Embed", context, message) as record:
            frontend, variant = await self._choose(message)
            inputs = await frontend.off_loop(len(message.token_inputs), lambda: read_inputs(message))
            call = await frontend.pooler.to_embed(record, variant, inputs, read_options(message))
            async with frontend.pooler.run(call) as vectors:
                return await frontend.off_loop(100 * len(vectors), lambda: write_embeddings(call, vectors))

    async def Score(self, message: pb.ScoreRequest, context: Context) -> pb.ScoreResponse:
        async with self._recorded("Score", context, message) as record:
            frontend, variant = await self._choose(message)
            options = read_options(message)
            call = await frontend.pooler.to_score(record, variant, message.queries, message.documents, options)
            async with frontend.pooler.run(call) as scores:
                order = range(len(scores))
                written = await frontend.off_loop(50 * len(order), lambda: write_scores(call, scores, order))
                return pb.ScoreResponse(scores=written, **about_call(call))

    async def Rerank(self, message: pb.RerankRequest, context: Context) -> pb.RerankResponse:
        async with self._recorded("Rerank", context, message) as record:
            frontend, variant = await self._choose(message)
            require(message.top_n >= 0, "top_n", message.top_n, "at least 0")
            options = read_options(message)
            call = await frontend.pooler.to_score(record, variant, [message.query], message.documents, options)
            async with frontend.pooler.run(call) as scores:
                order = best_first(scores, message.top_n)
                written = await frontend.off_loop(50 * len(order), lambda: write_scores(call, scores, order))
                return pb.RerankResponse(results=written, **about_call(call))

    async def Tokenize(self, message: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._recorded("Tokenize", context, message) as record:
            frontend, inputs = self._frontends.choose(message.model), ["token_ids"] * bool(message.images)
            prompt = await _read_prompt(frontend, message, ("prompt", "messages", *inputs))
            token_ids = await frontend.tokenize(record, prompt, _add_special_tokens(message))
        return pb.TokenizeResponse(token_ids=token_ids)

    async def Detokenize(self, message: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with self._recorded("Detokenize", context, message):
            frontend = self._frontends.choose(message.model)
            token_ids, tokenizer = message.token_ids, frontend.served().tokenizer
            whole, piece = await frontend.detokenize(token_ids), functools.cache(lambda i: tokenizer.decode([i]))
            pieces = await frontend.off_loop(10 * len(token_ids), lambda: [piece(i) for i in token_ids])
        return pb.DetokenizeResponse(text=whole, pieces=pieces)

    async def GetModelInfo(self, message: pb.GetModelInfoRequest, context: Context) -> pb.GetModelInfoResponse:
        async with self._recorded("GetModelInfo", context, message):
            frontend = self._frontends.choose(message.model)
            config, (model, placement, tokenizer) = frontend.config.model, frontend.served()
            variant = frontend.variant(message.model)
        return pb.GetModelInfoResponse(
            model=config.name,
            model_type=model.model_type,
            max_model_len=placement.max_model_len,
            vocab_size=model.vocab_size,
            eos_token_ids=sorted(model.eos_token_ids),
            has_chat_template=tokenizer.has_chat_template,
            tensor_parallel_size=self._frontends.workload(frontend).shards,
            dtype=placement.dtype,
            device=placement.device,
            version=__version__,
            served_model_names=config.served_names,
            default_sampling=pb.SamplingParams(**model.sampling_defaults),
            weights_id=variant.id,
            max_images=config.image_limit if model.image_settings else 0,
            task=model.pooling.task if model.pooling else "generate",
            adapters=[
                pb.AdapterInfo(name=name, weights_id=public_id(variant.weights_id, adapter))
                for name, adapter in frontend.adapters().items()
            ],
            prompt_names=list(model.pooling.prompts) if model.pooling else (),
        )

    async def _choose(self, message: Any) -> tuple[Frontend, ModelVariant]:
        try:
            frontend = await self._frontends.choose_when_ready(message.model, message.weights_id)
            return frontend, frontend.hold(message.model, message.weights_id)
        except NotFoundError as error:
            if error.field != "weights_id":
                raise
            # A client that resumes a stream then tries its other servers.
            raise UnavailableError(str(error)) from None

    def _recorded(self, method: str, context: Context, message: Any) -> AbstractAsyncContextManager[CallRecord]:
        return recorded(self._frontends.call_log, f"/{SERVICE_NAME}/{method}", context, message)


async def _prepare(frontend: Frontend, variant: ModelVariant, record: CallRecord, message: pb.GenerateRequest) -> Call:
    sampling = await frontend.off_loop(
        sampling_size(message.sampling),
        lambda: frontend.sampling(read_sampling(message.sampling), message.sampling.model_defaults),
    )
    prompt = await _read_prompt(frontend, message, ("prompt", "token_ids", "messages"))
    rendered = RenderedChat(message.chat.continue_final_message) if message.chat.separate_reasoning else None
    return await frontend.prepare(
        record, [prompt], sampling, _add_special_tokens(message), message.resume_token_ids, rendered, variant
    )


async def _write(frontend: Frontend, call: Call, delta: Delta) -> pb.GenerateResponse:
    if not (size := 20 * (len(delta.logprobs) + len(delta.prompt_logprobs))):
        return write_response(delta, call.weights_id)
    return await frontend.off_loop(size, lambda: write_response(delta, call.weights_id))


async def _read_prompt(frontend: Frontend, message: Any, inputs: tuple[str, ...]) -> Any:
    size = message.chat.ByteSize() + 32 * len(message.images)
    size += sum(32 + 32 * len(turn.parts) for turn in message.messages[:100])
    return await frontend.off_loop(size, lambda: read_prompt(message, inputs))


def _add_special_tokens(message: pb.GenerateRequest | pb.TokenizeRequest) -> bool | None:
    return message.add_special_tokens if message.HasField("add_special_tokens") else None
