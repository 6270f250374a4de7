"""A gateway's fleet in the test's own process, with real links to a real replica."""

import asyncio
import contextlib

from phalanx.client.messages import generate_request
from phalanx.gateway.config import GatewayConfig
from phalanx.gateway.remote.fleet import Fleet
from phalanx.net.addresses import split_address
from phalanx.net.api_keys import ApiKeys
from phalanx.scheduler.api.grpc.messages import read_prompt, read_sampling, write_response
from phalanx.scheduler.telemetry.counters import Counters


async def until(holds):
    async with asyncio.timeout(120):
        while not holds():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class Rig:
    def __init__(self, keys, flags):
        self.notes = []
        config = GatewayConfig.of(**{"replica_timeout_s": 60, **flags})
        self.fleet = Fleet(config, Counters(), lambda: None, ApiKeys(keys), self.notes.append)

    async def ready(self, count=1):
        await until(lambda: self.fleet.versions and self.fleet.versions[0].ready_replicas == count)

    @contextlib.asynccontextmanager
    async def stream(self, prompt, tenant="", request_id="", **options):
        """Takes what the Python client takes."""
        frontend, message = self.fleet.versions[0].frontend, generate_request(prompt, request_id, options)
        with frontend.call_log.open("grpc", "test", (), generates=True) as record:
            record.tenant = tenant
            record.rename(request_id)
            given = read_prompt(message, ("prompt", "token_ids", "messages"))
            sampling = frontend.sampling(read_sampling(message.sampling), model_defaults=False)
            async with frontend.generate(await frontend.prepare(record, [given], sampling)) as stream:
                yield stream

    async def generate(self, prompt, **options):
        async with self.stream(prompt, **options) as stream:
            first, *others = (write_response(delta, "") for delta in await stream.whole())
        first.others.extend(others)
        return first


@contextlib.asynccontextmanager
async def linked(*addresses, keys=(), **flags):
    rig = Rig(keys, flags)
    running = asyncio.create_task(rig.fleet.run())
    rig.fleet.set_replicas({address: split_address(address)[0] for address in addresses})
    try:
        yield rig
    finally:
        running.cancel()
        await rig.fleet.close()
        with contextlib.suppress(asyncio.CancelledError):
            await running


class Wire:
    """A loopback proxy, through which one replica looks like another that can be cut off or frozen."""

    def __init__(self, target):
        self.flows, self.bytes_up = asyncio.Event(), 0
        self.flows.set()
        self._target, self._writers = split_address(target), []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._join, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()

    def cut(self):
        while self._writers:
            self._writers.pop().transport.abort()
        self.flows.set()

    async def _join(self, from_gateway, to_gateway):
        with contextlib.suppress(OSError):
            from_replica, to_replica = await asyncio.open_connection(*self._target)
            self._writers += to_gateway, to_replica
            await asyncio.gather(self._copy(from_gateway, to_replica, True), self._copy(from_replica, to_gateway))

    async def _copy(self, reader, writer, is_up=False):
        with contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                await self.flows.wait()
                self.bytes_up += is_up * len(data)
                writer.write(data)
                await writer.drain()


def essence(response):
    """What must be the same wherever, and however often, a request ran."""
    return [
        {
            **{name: getattr(each, name) for name in ("text", "reasoning", "finish_reason", "stop_string", "seed")},
            **{name: list(getattr(each, name)) for name in ("token_ids", "logprobs", "prompt_logprobs")},
            "calls": [(call.name, call.arguments) for call in each.tool_calls],
            "usage": (each.usage.prompt_tokens, each.usage.completion_tokens),
        }
        for each in (response, *response.others)
    ]
