"""Feeds the lifecycle and the engine, and does what they ask. All decisions are theirs."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import NoReturn

from phalanx.clock import WatchClock
from phalanx.errors import PhalanxError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler import events
from phalanx.scheduler.config import Config
from phalanx.scheduler.crash_report import CrashReports
from phalanx.scheduler.engine import Engine, Token
from phalanx.scheduler.journal import Journal
from phalanx.scheduler.lifecycle import Lifecycle
from phalanx.scheduler.link import Endpoint, Link
from phalanx.scheduler.pacer import Pacer
from phalanx.scheduler.progress import ProgressLog
from phalanx.scheduler.request import Request
from phalanx.scheduler.sequence import Sequence as OpenSequence
from phalanx.scheduler.stats import Stats
from phalanx.scheduler.text import Text
from phalanx.scheduler.timing import Timing

Listener = Callable[[Token | PhalanxError, float], None]
"""Takes an output and its monotonic time."""

_MASK_WAIT_S = 0.02
"""How long a step is held up for a grammar's mask."""


class Driver:
    def __init__(
        self, config: Config, endpoints: Sequence[Endpoint], set_ready: Callable[[bool], Awaitable[None]]
    ) -> None:
        run_id = secrets.token_hex(6)
        self.config = config
        self.engine = Engine(config)
        self.lifecycle = Lifecycle(config, run_id, [endpoint.address for endpoint in endpoints], self.engine)
        self.text: Text | None = None
        self.ready = False
        self.stats = Stats()
        self.pacer = Pacer()
        self._crash_reports = CrashReports(config, run_id)
        self.journal = Journal(self._crash_reports, self.stats)
        self._endpoints = endpoints
        self._set_ready = set_ready
        self._clock = WatchClock(2 * config.tick_s)
        self._links: dict[int, tuple[Link, asyncio.Task[None]]] = {}
        self._closings: dict[int, asyncio.Task[None]] = {}
        self._listeners: dict[OpenSequence, Listener] = {}
        self._unscheduled: dict[OpenSequence, Timing] = {}
        self._mask_deadline: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Future[None]] = set()
        self._exit_code: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    async def run(self) -> int:
        """Returns the process's exit code, once no shard of ours is left."""
        self._spawn(self._tick())
        try:
            return await self._exit_code
        finally:
            for shard in list(self._links):
                self._disconnect(shard, gently=True)
            await asyncio.gather(*self._closings.values())
            for task in self._tasks:
                task.cancel()
            self._crash_reports.wait(0.5)

    def on_event(self, event: events.Event) -> None:
        with self._changing():
            for action in self.lifecycle.on(event, self._clock()):
                self._perform(action)

    def submit(self, request: Request, listener: Listener, timing: Timing) -> OpenSequence:
        """The caller must `release` the sequence, however it ends."""
        sequence = self.engine.submit(request, self._clock())
        self._listeners[sequence] = listener
        self._unscheduled[sequence] = timing
        self.pacer.after_arrival()
        # Not at once, so that requests which arrive together share a step.
        asyncio.get_running_loop().call_soon(self._flush)
        return sequence

    def release(self, sequences: Sequence[OpenSequence]) -> None:
        with self._changing():
            for sequence in sequences:
                del self._listeners[sequence]
                self._unscheduled.pop(sequence, None)
                self.engine.cancel(sequence)

    def set_mask(self, sequence: OpenSequence, mask: bytes, was_slow: bool) -> None:
        with self._changing():
            sequence.mask, sequence.slow_grammar = mask, was_slow

    def _on_result(self, shard: int, result: pb.StepResponse) -> None:
        for rank, member in enumerate(self.lifecycle.roster.members):
            if member.index == shard:
                with self._changing():
                    self.engine.on_result(rank, result)

    def _flush(self) -> None:
        with self._changing():
            pass

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Sends the steps and tokens that follow from a change. A bug here ends the process, and never hangs it."""
        try:
            yield
            self._send_masks()
            while step := self.engine.next_step():
                payload = step.SerializeToString()
                for member in self.lifecycle.roster.members:
                    self._links[member.index][0].steps.put_nowait(payload)
                self._count_step()
                self._send_masks()
            if outputs := self.engine.outputs:
                self.engine.outputs = []
                # Behind the writing of the steps, so that the shards work while tokens become text.
                asyncio.get_running_loop().call_soon(self._deliver, outputs)
        except Exception as error:
            self.crash(error)

    def _count_step(self) -> None:
        if not (batch := self.engine.in_flight[-1].batch):
            return
        self.stats.step_tokens.observe(batch.tokens)
        for chunk in batch.chunks:
            if timing := self._unscheduled.pop(chunk.sequence, None):
                timing.on_scheduled(chunk.sequence, self.config.enable_prefix_caching)

    def _send_masks(self, give_up: bool = False) -> None:
        if masks := self.engine.next_masks(give_up):
            self._links[self.lifecycle.roster.members[0].index][0].steps.put_nowait(masks.SerializeToString())
        if self.engine.step_awaiting_masks:
            self._mask_deadline = self._mask_deadline or asyncio.get_running_loop().call_later(
                _MASK_WAIT_S, self._stop_waiting
            )
        elif self._mask_deadline:
            self._mask_deadline.cancel()
            self._mask_deadline = None

    def _stop_waiting(self) -> None:
        with self._changing():
            self._send_masks(give_up=True)

    def _deliver(self, outputs: list[tuple[OpenSequence, Token | PhalanxError]]) -> None:
        now = time.monotonic()
        for sequence, output in outputs:
            if listener := self._listeners.get(sequence):
                listener(output, now)
        self.pacer.after_step()

    def crash(self, error: BaseException) -> None:
        if not self._exit_code.done():
            self._exit_code.set_exception(error)

    def _perform(self, action: events.Action) -> None:
        match action:
            case events.Send(shard, request):
                self._links[shard][0].commands.put_nowait(request)
            case events.Connect(shard, epoch):
                link = Link(shard, self._endpoints[shard], self.config, epoch, self.on_event, self._on_result)
                self._links[shard] = link, self._spawn(self._run_link(link, self._closings.get(shard)))
            case events.Disconnect(shard):
                self._disconnect(shard, gently=False)
            case events.SetReady(ready):
                self.ready = ready
                self._spawn(self._set_ready(ready))
            case events.Note():
                self.journal.note(action)
            case events.Report():
                self.journal.report(action, self._decode)
            case events.Exit(code):
                self._exit_code.set_result(code)

    def _decode(self, token_ids: list[int]) -> str:
        return self.text.decode(token_ids) if self.text else ""

    async def _tick(self) -> NoReturn:
        progress = ProgressLog(self.lifecycle)
        while True:
            self.on_event(events.Tick())
            progress.update(self._clock())
            await asyncio.sleep(self.config.tick_s)

    @staticmethod
    async def _run_link(link: Link, closing: asyncio.Task[None] | None) -> None:
        if closing:
            await asyncio.shield(closing)
        await link.run()

    def _disconnect(self, shard: int, gently: bool) -> None:
        link, task = self._links.pop(shard)
        link.mute()
        task.cancel()
        earlier = self._closings.get(shard)

        async def close() -> None:
            await asyncio.wait([task, earlier or task])
            await self._endpoints[shard].close(gently)

        self._closings[shard] = self._spawn(close())

    def _spawn(self, work: Awaitable[None]) -> asyncio.Task[None]:
        def done(task: asyncio.Future[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self.crash(error)

        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(done)
        return task
