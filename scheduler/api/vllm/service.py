"""The methods of vllm.grpc.engine.VllmEngine."""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import grpc
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated import vllm_engine_pb2_grpc as stubs

from phalanx.errors import DeadlineError
from phalanx.net.rpc import Context
from phalanx.scheduler.api.frontends import Frontends
from phalanx.scheduler.api.grpc.messages import sampling_size
from phalanx.scheduler.api.grpc.records import recorded
from phalanx.scheduler.api.vllm.messages import read_request, write_chunk, write_complete
from phalanx.scheduler.api.vllm.reports import Reports
from phalanx.scheduler.api.vllm.tokenizer import zip_tokenizer
from phalanx.scheduler.frontend.call_stream import CallStream
from phalanx.scheduler.frontend.frontend import Frontend
from phalanx.scheduler.frontend.output import Delta
from phalanx.scheduler.frontend.pooler import PoolOptions
from phalanx.scheduler.telemetry.call_log import CallRecord

__all__ = ["SERVICE_NAME", "VllmEngine", "stubs"]

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["VllmEngine"].full_name

_CHUNK_BYTES = 64 << 10


@dataclass(eq=False)
class _OpenCall:
    aborted: bool = False
    stream: CallStream | None = None


def _unimplemented(reason: str) -> Callable[[object, object, Context], Awaitable[None]]:
    async def refuse(self: object, message: object, context: Context) -> None:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, reason)

    return refuse


class VllmEngine(stubs.VllmEngineServicer):  # type: ignore[misc]
    """No request of this service names a model, so a gateway answers them only while its replicas serve one."""

    def __init__(self, frontends: Frontends) -> None:
        self._frontends = frontends
        self._reports = Reports(frontends)
        self._open: dict[tuple[str, str], set[_OpenCall]] = {}
        """By tenant and request id. Callers may repeat an id."""
        self._archives = WeakKeyDictionary[Frontend, bytes]()
        self._packing = asyncio.Lock()

    async def Generate(self, message: pb.GenerateRequest, context: Context) -> None:
        async with self._recorded("Generate", context, message) as record:
            with self._abortable((record.tenant, record.id)) as open_call:
                frontend = await self._frontends.choose_when_ready()
                size = sampling_size(message.sampling_params)
                prompt, given = await frontend.off_loop(size, lambda: read_request(message))
                sampling = frontend.sampling(given, model_defaults=False)
                call = await frontend.prepare(record, [prompt], sampling)
                async with frontend.generate(call) as stream:
                    open_call.stream = stream
                    if open_call.aborted:
                        stream.close()
                    sent = await _send_stream(stream, context) if message.stream else set()
                    unsent = {delta.index: delta for delta in await stream.whole()}
                    for index, request in enumerate(call.requests):
                        if index not in sent:
                            await self._send_complete(unsent.get(index) or Delta(index, request), context)

    async def Embed(self, message: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with self._recorded("Embed", context, message) as record:
            frontend, token_ids = await self._frontends.choose_when_ready(), message.tokenized.input_ids
            call = await frontend.pooler.to_embed(record, frontend.hold(), [token_ids], PoolOptions())
            async with frontend.pooler.run(call) as (vector,):
                values = vector.tolist()
        return pb.EmbedResponse(embedding=values, prompt_tokens=len(token_ids), embedding_dim=len(values))

    async def Abort(self, message: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        async with self._recorded("Abort", context) as record:
            for request_id in set(message.request_ids):
                for open_call in self._open.get((record.tenant, request_id), ()):
                    open_call.aborted = True
                    if open_call.stream:
                        open_call.stream.close()
        return pb.AbortResponse()

    async def HealthCheck(self, message: pb.HealthCheckRequest, context: Context) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(healthy=self._frontends.ready, message=self._frontends.state)

    async def GetModelInfo(self, message: pb.GetModelInfoRequest, context: Context) -> pb.GetModelInfoResponse:
        async with self._recorded("GetModelInfo", context):
            return self._reports.model()

    async def GetServerInfo(self, message: pb.GetServerInfoRequest, context: Context) -> pb.GetServerInfoResponse:
        async with self._recorded("GetServerInfo", context):
            return self._reports.server()

    async def GetLoads(self, message: pb.GetLoadsRequest, context: Context) -> pb.GetLoadsResponse:
        async with self._recorded("GetLoads", context):
            return self._reports.loads()

    async def GetTokenizer(self, message: common_pb2.GetTokenizerRequest, context: Context) -> None:
        async with self._recorded("GetTokenizer", context), self._packing:
            if (frontend := self._frontends.choose()) not in self._archives:
                model, _, tokenizer = frontend.served()
                self._archives[frontend] = await asyncio.to_thread(zip_tokenizer, model, tokenizer)
            archive = self._archives[frontend]
        for start in range(0, len(archive), _CHUNK_BYTES):
            end = start + _CHUNK_BYTES
            fingerprint = hashlib.sha256(archive).hexdigest() if end >= len(archive) else ""
            await context.write(common_pb2.GetTokenizerChunk(data=archive[start:end], sha256=fingerprint))

    FlushCache = _unimplemented("Phalanx cannot flush its prefix cache; --no-enable-prefix-caching turns it off.")
    StartProfile = StopProfile = _unimplemented("Phalanx has no profiler to start or stop.")
    SubscribeKvEvents = _unimplemented("Phalanx publishes no KV cache events; poll GetLoads for its load.")

    def _recorded(
        self, method: str, context: Context, message: object = None
    ) -> AbstractAsyncContextManager[CallRecord]:
        return recorded(self._frontends.call_log, f"/{SERVICE_NAME}/{method}", context, message)

    async def _send_complete(self, delta: Delta, context: Context) -> None:
        """Only an abort leaves a completion without a finish reason."""
        delta.finish_reason = delta.finish_reason or "abort"
        limit_s = self._frontends.flags.send_timeout_s
        try:
            async with asyncio.timeout(limit_s):
                await context.write(write_complete(delta))
        except TimeoutError:
            raise DeadlineError(f"The client read nothing for {limit_s:g} s (--send-timeout).") from None

    @contextlib.contextmanager
    def _abortable(self, key: tuple[str, str]) -> Iterator[_OpenCall]:
        open_call, namesakes = _OpenCall(), self._open.setdefault(key, set())
        namesakes.add(open_call)
        try:
            yield open_call
        finally:
            namesakes.remove(open_call)
            if not namesakes:
                del self._open[key]


async def _send_stream(stream: CallStream, context: Context) -> set[int]:
    """Returns the indices of the completions that finished."""
    finished = set()
    async for delta in stream:
        await context.write(write_chunk(delta))
        if delta.finish_reason:
            finished.add(delta.index)
            await context.write(write_complete(delta))
    return finished
