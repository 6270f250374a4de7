"""One prompt from a gateway, on a replica. It is admitted, counted and logged like a call to any other API."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from phalanx.errors import NotFoundError, UnavailableError
from phalanx.formats.peft import Adapter
from phalanx.protos import fleet_pb2 as pb
from phalanx.protos import shard_pb2
from phalanx.scheduler.api.fleet.holdings import LinkHoldings
from phalanx.scheduler.api.fleet.outbox import Outbox
from phalanx.scheduler.api.fleet.submits import prepare
from phalanx.scheduler.api.fleet.tenancy import Tenancy
from phalanx.scheduler.engine.engine import Pooled, Started, Token
from phalanx.scheduler.frontend.frontend import Frontend
from phalanx.scheduler.frontend.masker import Masker
from phalanx.scheduler.request import Request
from phalanx.scheduler.runtime.door import Door, Lease
from phalanx.scheduler.telemetry.call_log import CallRecord
from phalanx.scheduler.telemetry.call_timing import RequestTiming
from phalanx.scheduler.telemetry.counters import Counters

_ROUTE = "/phalanx.fleet.v1.FleetService/Link"


class ReplicaParts(NamedTuple):
    frontend: Frontend
    door: Door
    counters: Counters


@dataclass(slots=True, eq=False)
class _Forwarder:
    """The listener of one completion."""

    call: "RelayedCall"
    outbox: Outbox
    number: int
    request: Request
    timing: RequestTiming
    masker: Masker | None
    scores: Sequence[shard_pb2.Logprobs] = ()

    def on_start(self, started: Started) -> None:
        self.scores = started.prompt_scores
        self.timing.on_scheduled(started)
        looked_up, cached, _ = started
        self.outbox.unhurried.starts.add(number=self.number, looked_up_tokens=looked_up, cached_tokens=cached)

    def on_output(self, token: Token | Pooled | Exception, now: float) -> None:
        if not isinstance(token, Token):
            return self._send_vector(token, now) if isinstance(token, Pooled) else self.call.fail(token)
        token_id, logprobs, finish_reason = token
        self._send((token_id,), now)
        if finish_reason or logprobs is not None:
            self.outbox.describe_token(logprobs, finish_reason)
        if finish_reason:
            self.call.end(self.number, finish_reason)
        elif self.masker:
            self.masker.add((token_id,))

    def on_tokens(self, token_ids: Sequence[int], now: float) -> None:
        self._send(token_ids, now)
        if self.masker:
            self.masker.add(token_ids)

    def _send_vector(self, pooled: Pooled, now: float) -> None:
        self.outbox.add_vector(self.number, pooled.values)
        self.timing.on_pooled(now)
        self.call.end(self.number)

    def _send(self, token_ids: Sequence[int], now: float) -> None:
        if self.scores:
            self.call.send_scores(self.scores)
            self.scores = ()
        self.outbox.add_tokens(self.number, token_ids)
        self.timing.on_tokens(len(token_ids), now)


class RelayedCall:
    def __init__(
        self, parts: ReplicaParts, outbox: Outbox, numbers: Sequence[int], holdings: LinkHoldings | None
    ) -> None:
        self.numbers = numbers
        self.is_queued = False
        self._parts, self._outbox, self._holdings = parts, outbox, holdings
        self._wanted = set(numbers)
        self._running: dict[int, _Forwarder] = {}
        self._is_over = asyncio.Event()
        self._error: Exception | None = None
        self._has_sent_scores = False

    @property
    def is_wanted(self) -> bool:
        return bool(self._wanted)

    async def run(self, submit: pb.Submit, find_tenancy: Callable[[], Tenancy]) -> None:
        """Returns once no completion is left, or raises what ended them."""
        frontend = self._parts.frontend
        with frontend.call_log.open("grpc", _ROUTE, (), generates=True) as record, contextlib.ExitStack() as stack:
            record.rename(submit.request_id)
            record.tenant = (tenancy := find_tenancy()).tenant
            stack.enter_context(frontend.admission.holding(record.tenant, len(self.numbers)))
            stack.callback(self._hold_weights(submit.weights_id).release)
            stack.callback(self._end_all)
            await self._start(submit, tenancy, record)
            # Its images' files are not needed any more.
            del submit
            if self._running:
                await self._is_over.wait()
            if self._error:
                raise self._error

    def send_scores(self, scores: Sequence[shard_pb2.Logprobs]) -> None:
        if not self._has_sent_scores:
            self._has_sent_scores = True
            self._outbox.add_scores(self.numbers[0], scores)

    def end(self, number: int, finish_reason: str = "") -> None:
        """With no reason, the completion is cancelled."""
        self._wanted.discard(number)
        if forwarder := self._running.pop(number, None):
            self._release([forwarder])
            if finish_reason and forwarder.timing.tokens:
                forwarder.timing.on_finish(finish_reason)
            if not self._running:
                self._is_over.set()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._end_all()

    def _hold_weights(self, weights_id: str) -> Lease:
        door = self._parts.door
        door.served()
        with contextlib.suppress(NotFoundError):
            if weights_id:
                return door.hold_weights(weights_id)
        raise UnavailableError(
            f"The request needs the weights {weights_id[:64]}, and this replica has {', '.join(door.weights_ids())}."
        )

    def _find_adapter(self, digest: str) -> Adapter | None:
        if not digest:
            return self._parts.door.served().model.adapter
        if not self._holdings:
            raise UnavailableError("The request names an adapter, and its link has been offered none.")
        return self._holdings.adapter(digest)

    async def _start(self, submit: pb.Submit, tenancy: Tenancy, record: CallRecord) -> None:
        frontend, door, counters = self._parts
        requests, guidance = await prepare(submit, tenancy, frontend, self._find_adapter(submit.adapter))
        record.sampling = requests[0].sampling
        for number, request in zip(self.numbers, requests, strict=True):
            if number in self._wanted:
                guide = guidance.new_guide(frontend.grammars) if guidance else None
                timing, masker = RequestTiming(counters, request, record.arrived_at), None
                if guide:
                    masker = Masker(door, request, guide)
                door.submit(request, forwarder := _Forwarder(self, self._outbox, number, request, timing, masker))
                self._running[number] = forwarder
                record.timings.append(timing)
                if masker:
                    masker.start(self.fail)
        self.is_queued = record.is_accepted = True
        self._outbox.unhurried.accepted.append(self.numbers[0])

    def _end_all(self) -> None:
        forwarders, self._running = list(self._running.values()), {}
        if forwarders:
            self._release(forwarders)
        self._is_over.set()

    def _release(self, forwarders: Sequence[_Forwarder]) -> None:
        self._parts.door.cancel([forwarder.request for forwarder in forwarders])
        for forwarder in forwarders:
            if forwarder.masker:
                forwarder.masker.stop()
