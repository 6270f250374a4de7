"""A replica's end of one gateway's link."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

import grpc
from google.protobuf.message import DecodeError

from phalanx.errors import DeadlineError, InvalidRequestError, OverloadedError, QuarantinedError, UnavailableError
from phalanx.formats.sampling_options import MAX_N
from phalanx.host.clock import WatchClock
from phalanx.net.api_keys import ApiKeys
from phalanx.net.rpc import Context
from phalanx.protos import FLEET_PROTOCOL, OLDEST_FLEET_PROTOCOL
from phalanx.protos import fleet_pb2 as pb
from phalanx.scheduler.api.fleet.changes import ChangeService
from phalanx.scheduler.api.fleet.failures import write_failure
from phalanx.scheduler.api.fleet.holdings import LinkHoldings
from phalanx.scheduler.api.fleet.outbox import Outbox
from phalanx.scheduler.api.fleet.relayed_call import RelayedCall, ReplicaParts
from phalanx.scheduler.api.fleet.submits import MAX_SUBMIT_BYTES
from phalanx.scheduler.api.fleet.tenancy import find_tenancy

PATIENCE_S = 30.0
"""How long a gateway may send nothing, or read nothing, before its requests are cancelled."""
MOST_UNSENT_BYTES = 16 << 20
MOST_ARRIVING_BYTES = 4 * MAX_SUBMIT_BYTES
"""Of the Submits that have yet to be queued, on all the links of one tenant. Anyone with a key can open many links."""

_LEAST_INTERVAL_S, _MOST_INTERVAL_S = 0.05, 5
_MOST_NOTICES, _NOTICE_BYTES = 256, 4096
_SMALL_BYTES = 256 << 10
"""Smaller Submits are bounded well enough by the limit on open requests."""
_TOO_MUCH = "Too many large requests are arriving from gateways at once; try later."


class GatewaySession:
    def __init__(
        self,
        parts: ReplicaParts,
        keys: ApiKeys,
        status: Callable[[], pb.Status],
        context: Context,
        sessions: Iterable["GatewaySession"] = (),
        changes: ChangeService | None = None,
    ) -> None:
        """`sessions` is a live view of all that the replica has."""
        self._sessions = sessions
        self._parts, self._keys, self._status, self._context = parts, keys, status, context
        metadata = dict(context.invocation_metadata() or ())
        self._authorization = metadata.get("authorization")
        self._changes = changes if changes and changes.may_read(metadata) else None
        self._told_record: pb.Record | None = None
        self._tenant = self._link_tenant()
        self._outbox = Outbox()
        self._calls: dict[int, RelayedCall] = {}
        """By the number of each completion."""
        self._tasks: dict[RelayedCall, asyncio.Task[None]] = {}
        self._upload = bytearray()
        self._large_calls: dict[RelayedCall, int] = {}
        """Each with the size of its Submit."""
        self._protocol = 0
        self._holdings: LinkHoldings | None = None
        self._clock = WatchClock(2 * _MOST_INTERVAL_S)
        self._heard_at = self._written_at = self._clock()
        self._is_closing = False

    async def run(self) -> None:
        """Returns when either side has closed the link. Whatever ends it also cancels the gateway's requests."""
        try:
            await self._converse(await self._greet())
        finally:
            holdings, self._holdings = self._holdings, None
            if holdings:
                holdings.close()

    def announce(self) -> None:
        if self._protocol:
            (status := self._outbox.message.status).CopyFrom(self._status())
            status.protocol = self._protocol
            weights_id = status.identity.weights_id
            if self._holdings and weights_id and (news := self._holdings.news(weights_id)) is not None:
                self._outbox.message.holdings.CopyFrom(news)
            if self._changes and self._changes.record is not self._told_record:
                self._told_record = self._changes.record
                self._outbox.message.record.CopyFrom(self._told_record)

    def close(self) -> None:
        """Ends the link once the gateway has been told everything."""
        self._is_closing = True
        self.announce()

    async def _greet(self) -> pb.Hello:
        try:
            async with asyncio.timeout(PATIENCE_S):
                first = await self._context.read()
        except TimeoutError:
            raise DeadlineError(f"The gateway sent no hello in {PATIENCE_S:g} s.") from None
        if not isinstance(first, pb.LinkRequest) or not first.HasField("hello"):
            raise InvalidRequestError("A link must begin with a hello.")
        hello = first.hello
        if (shared := min(hello.newest_protocol, FLEET_PROTOCOL)) < max(hello.oldest_protocol, OLDEST_FLEET_PROTOCOL):
            await self._context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"The gateway speaks versions {hello.oldest_protocol} to {hello.newest_protocol} of the fleet's "
                f"protocol, and the replica {OLDEST_FLEET_PROTOCOL} to {FLEET_PROTOCOL}; upgrade the older one.",
            )
        self._protocol = shared
        if hello.reads_holdings:
            self._holdings = LinkHoldings(self._parts.door, self._parts.frontend.config.recovery.recovery_timeout_s)
        self._on_message(first)
        return hello

    async def _converse(self, hello: pb.Hello) -> None:
        self.announce()
        interval_s = min(_MOST_INTERVAL_S, max(_LEAST_INTERVAL_S, hello.heartbeat_interval_s))
        tasks = [asyncio.create_task(work) for work in (self._read(), self._write(), self._watch(interval_s))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            errors = [error for task in done if (error := task.exception())]
            # A read or a write can fail before this task hears that the gateway has left.
            if errors and not isinstance(errors[0], grpc.aio.BaseError):
                raise errors[0]
        finally:
            for task in (*tasks, *self._tasks.values()):
                task.cancel()

    async def _read(self) -> None:
        while isinstance(message := await self._context.read(), pb.LinkRequest):
            self._on_message(message)
            # New requests are queued before gRPC is asked for the next message.
            await asyncio.sleep(0)

    async def _write(self) -> None:
        while True:
            await self._outbox.has_news.wait()
            for message in self._outbox.take():
                await self._context.write(message)
                self._written_at = self._clock()
            if self._is_closing and not (self._tasks or self._outbox.has_news.is_set()):
                return

    async def _watch(self, interval_s: float) -> NoReturn:
        while True:
            await asyncio.sleep(interval_s)
            self._link_tenant()
            if (now := self._clock()) - self._heard_at > PATIENCE_S:
                raise DeadlineError(f"The gateway sent nothing for {PATIENCE_S:g} s.")
            if now - self._written_at > PATIENCE_S or self._outbox.size_bytes > MOST_UNSENT_BYTES:
                raise OverloadedError("The gateway does not read its tokens fast enough.")
            self.announce()

    def _link_tenant(self) -> str:
        """A link outlives its key, so the key is checked again."""
        return self._keys.tenant_of(self._authorization)  # type: ignore[arg-type]

    def _on_message(self, message: pb.LinkRequest) -> None:
        self._heard_at = self._clock()
        if message.notices:
            self._pass_on([each for each in message.notices[:_MOST_NOTICES] if len(each) <= _NOTICE_BYTES])
        for packed in message.submits:
            self._on_submit(packed)
        if kind := message.part_kind:
            self._upload += message.part
            if len(self._upload) > MAX_SUBMIT_BYTES:
                raise InvalidRequestError(f"A Submit has over {MAX_SUBMIT_BYTES >> 20} MiB.")
            if kind != pb.PART_KIND_MORE:
                whole, self._upload = self._upload, bytearray()
                if kind == pb.PART_KIND_LAST:
                    self._on_submit(bytes(whole))
            elif not self._has_room(0):
                raise OverloadedError(_TOO_MUCH)
        for numbers, finish_reason in ((message.cancelled, ""), (message.stopped, "stop")):
            for number in numbers:
                if call := self._calls.get(number):
                    call.end(number, finish_reason)
                    # A call that is still being prepared has nothing in the engine that could end it.
                    if not (call.is_wanted or finish_reason):
                        self._tasks[call].cancel()
        if self._holdings and (message.released_weights_ids or message.released_adapters):
            self._holdings.release(message.released_weights_ids, message.released_adapters)
        if message.question:
            self.announce()
            self._outbox.message.answer = message.question

    def _has_room(self, size: int) -> bool:
        for each in {self, *self._sessions}:
            if each._tenant == self._tenant:
                size += len(each._upload) + sum(n for call, n in each._large_calls.items() if not call.is_queued)
        return size <= MOST_ARRIVING_BYTES

    def _pass_on(self, notices: Sequence[bytes]) -> None:
        for other in self._sessions:
            if other is not self and other._protocol and other._tenant == self._tenant:
                waiting = other._outbox.message.notices
                waiting.extend(notices[: _MOST_NOTICES - len(waiting)])

    def _on_submit(self, packed: bytes) -> None:
        try:
            submit = pb.Submit.FromString(packed)
        except DecodeError:
            raise InvalidRequestError("A Submit cannot be parsed.") from None
        numbers = [completion.number for completion in submit.completions[: MAX_N + 1]]
        if not 1 <= len(set(numbers)) == len(numbers) <= MAX_N or any(number in self._calls for number in numbers):
            raise InvalidRequestError(f"A Submit must have 1 to {MAX_N} completions, each with a new number.")
        call = RelayedCall(self._parts, self._outbox, numbers, self._holdings)
        if len(packed) > _SMALL_BYTES:
            if not self._has_room(len(packed)):
                return self._outbox.message.failures.append(write_failure(numbers[0], OverloadedError(_TOO_MUCH)))
            self._large_calls[call] = len(packed)
        self._calls |= dict.fromkeys(numbers, call)
        tenancy = functools.partial(find_tenancy, self._keys, self._link_tenant(), submit.tenant, submit.tenant_proof)
        self._tasks[call] = task = asyncio.create_task(call.run(submit, tenancy))
        task.add_done_callback(functools.partial(self._on_call_done, call))

    def _on_call_done(self, call: RelayedCall, task: asyncio.Task[None]) -> None:
        del self._tasks[call]
        self._large_calls.pop(call, None)
        for number in call.numbers:
            del self._calls[number]
        with contextlib.suppress(asyncio.CancelledError):
            if isinstance(error := task.exception(), Exception):
                # The gateway must know of a fault or a drain before it decides what to do with the request.
                if isinstance(error, UnavailableError | QuarantinedError):
                    self.announce()
                self._outbox.message.failures.append(write_failure(call.numbers[0], error))
