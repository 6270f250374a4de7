"""A real gateway and real links in the test's own process, to replicas whose engines and shards are made up."""

import asyncio
import contextlib
import secrets
import zlib
from array import array
from collections import Counter
from types import SimpleNamespace
from unittest import mock

from phalanx.errors import InvalidRequestError, NotFoundError, UnavailableError
from phalanx.formats.peft import Adapter
from phalanx.gateway.config import GatewayConfig
from phalanx.gateway.frontends import FleetFrontends
from phalanx.net import rpc
from phalanx.net.api_keys import ApiKeys
from phalanx.scheduler.api.fleet.relayed_call import ReplicaParts
from phalanx.scheduler.api.fleet.service import FleetService
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.engine import Pooled, Started, Token
from phalanx.scheduler.frontend.frontend import Frontend
from phalanx.scheduler.group.events import WAKE_TAGS
from phalanx.scheduler.runtime.door import Served
from phalanx.scheduler.sampling import Sampling
from phalanx.scheduler.telemetry.counters import Counters
from tests.phalanx.gateway.remote.rig import until

KEY = "admin-sesame"
CONTEXT = 32
LENGTH = 4


def tokens_of(weights_id, digest=""):
    """What a stream gives, wherever it runs."""
    return [zlib.crc32(f"{weights_id} {digest} {position}".encode()) % 256 for position in range(LENGTH)]


class MadeUpReplica:
    """It is its own door and its own `Admin`. `files` gives the weights id or the digest that each path holds."""

    def __init__(self, model, tokenizer, files, weights_id="first", key=KEY):
        self.files, self.named, self.admin = files, {}, self
        self.is_asleep = self.is_paused = False
        self.may_update = asyncio.Event()
        self.may_update.set()
        self.open, self.pooled, self.leases = {}, [], Counter()
        self._model, self._tokenizer, self._current, self._run_id = model, tokenizer, weights_id, secrets.token_hex(4)
        self._frontend = Frontend(Config.of("m", admin_key=key), self, None, counters := Counters())
        self._server = rpc.Server("127.0.0.1", 0, "test", "--grpc-port", rpc.Rules(16))
        self._gateways = FleetService(ReplicaParts(self._frontend, self, counters), ApiKeys())
        self._gateways.add_to(self._server)
        self.address = f"127.0.0.1:{self._server.port}"

    async def start(self):
        self._gateways.announce()
        await self._server.start()

    async def kill(self):
        await self._server.stop(0)
        await self._frontend.close(0)

    def step(self):
        """Gives each open request one more output."""
        for request, (listener, done) in list(self.open.items()):
            self.open[request] = listener, done + 1
            if request.task and not done:
                self.pooled.append(request)
                listener.on_output(Pooled(array("f", [len(request.prompt), *request.task]).tobytes()), 1)
            elif not request.task:
                token_id = tokens_of(request.weights_id, request.adapter.digest if request.adapter else "")[done]
                listener.on_output(Token(token_id, None, "length" * (done + 1 == LENGTH)), 1)

    # The door

    @property
    def ready(self):
        return not self.is_asleep

    def served(self):
        placement = SimpleNamespace(weights_id=self._current, max_model_len=CONTEXT, dtype="float32", device="cpu")
        placement.limits, placement.reference_kernels = SimpleNamespace(max_seqs=4), True
        return Served(self._model, placement, self._tokenizer)

    def snapshot(self):
        group = SimpleNamespace(state="sleeping", shards=[0], last_fault=None, run_id=self._run_id)
        counts = dict.fromkeys(("waiting", "waiting_tokens", "used_blocks", "total_blocks"), 0)
        load = SimpleNamespace(running=len(self.open), cache_groups=1, **counts)
        return SimpleNamespace(ready=self.ready, group=group, load=load)

    def adapters(self):
        return self.named

    def weights_ids(self):
        return [self._current, *(each for each in +self.leases if each != self._current)]

    def hold_weights(self, weights_id):
        if weights_id not in self.weights_ids():
            raise NotFoundError("No such weights.")
        self.leases[weights_id] += 1
        return SimpleNamespace(release=lambda: self.leases.subtract([weights_id]))

    def submit(self, request, listener):
        if self.is_asleep:
            raise UnavailableError("Asleep.")
        self.open[request] = listener, len(request.resumed)
        listener.on_start(Started(0, 0, []))

    def cancel(self, requests):
        for request in requests:
            del self.open[request]

    # Admin

    async def load_adapter(self, name, path, replace=False, model=""):
        self.named = self.named | {name: Adapter(name, self._read(path), ())}

    async def unload_adapter(self, name):
        if name not in self.named:
            raise NotFoundError("No such adapter.")
        self.named = {other: adapter for other, adapter in self.named.items() if other != name}

    async def update_weights(self, path, model=""):
        await self.may_update.wait()
        await until(lambda: len(self.weights_ids()) == 1)
        self._current = self._read(path)
        self._gateways.announce()
        return self._current

    async def sleep(self, level=1, mode="wait"):
        self.is_asleep, self._tags = True, set()

    async def wake_up(self, tags=WAKE_TAGS):
        if self.is_asleep:
            self._tags |= tags
            self.is_asleep = self._tags < WAKE_TAGS

    async def is_sleeping(self):
        return self.is_asleep

    def _read(self, path):
        if path not in self.files:
            raise InvalidRequestError(f"There is nothing in {path}.")
        return self.files[path]


class MadeUpFleet:
    def __init__(self, model, tokenizer, stack):
        self.files, self.replicas, self.gateways = {}, [], {}
        self._parts, self._stack = (model, tokenizer), stack

    async def add_replica(self, files=None, **options):
        replica = MadeUpReplica(*self._parts, self.files if files is None else files, **options)
        await replica.start()
        self.replicas.append(replica)
        self._list()
        return replica

    async def kill(self, replica):
        self.replicas.remove(replica)
        await replica.kill()
        self._list()

    async def add_gateway(self, **flags):
        config = GatewayConfig.of(admin_key=KEY, replica_timeout_s=60, **flags)
        gateway = FleetFrontends(config, ApiKeys(), lambda: gateway.versions.update())
        self.gateways[gateway] = stack = await self._stack.enter_async_context(contextlib.AsyncExitStack())
        stack.push_async_callback(gateway.fleet.close)
        for work in (gateway.fleet.run(), gateway.admin.run()):
            stack.push_async_callback(_end, asyncio.create_task(work))
        self._list()
        await until(lambda: gateway.ready_replicas == len(self.replicas))
        return gateway

    async def stop(self, gateway):
        await self.gateways.pop(gateway).aclose()

    async def step(self):
        while True:
            await asyncio.sleep(0.002)
            for replica in self.replicas:
                if not (replica.is_paused or replica.is_asleep):
                    replica.step()

    def pause(self, is_paused=True):
        for replica in self.replicas:
            replica.is_paused = is_paused

    def _list(self):
        for gateway in self.gateways:
            gateway.fleet.set_replicas({replica.address: "127.0.0.1" for replica in self.replicas})


async def _end(task):
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


def generate(gateway, model=None, weights_id=None, prepared=None):
    """Starts a call, whose result is its tokens. With the event `prepared`, the call waits for that to be sent."""

    async def call():
        frontend = await gateway.choose_when_ready(model, weights_id)
        with frontend.call_log.open("grpc", "test", (), generates=True) as record:
            sampling = Sampling(max_tokens=LENGTH, cache_salt=secrets.token_hex(4))
            ready = await frontend.prepare(record, [[1, 2]], sampling, variant=frontend.hold(model, weights_id))
            if prepared:
                await prepared.wait()
            async with frontend.generate(ready) as stream:
                return list((await stream.whole())[0].token_ids)

    return asyncio.create_task(call())


def run(check, model, tokenizer, replicas=2, **flags):
    """Calls `await check(fleet, gateway)`."""

    async def main():
        async with asyncio.timeout(120), contextlib.AsyncExitStack() as stack:
            fleet = MadeUpFleet(model, tokenizer, stack)
            stack.push_async_callback(lambda: asyncio.gather(*(replica.kill() for replica in fleet.replicas)))
            stack.push_async_callback(_end, asyncio.create_task(fleet.step()))
            for _ in range(replicas):
                await fleet.add_replica()
            await check(fleet, await fleet.add_gateway(**flags))

    # A gateway freezes the heap, which a test's process must not.
    with mock.patch("gc.freeze"):
        asyncio.run(main())
