"""Gives the core its sockets, its clock and its log, and implements the APIs' `Door`. The driver decides nothing."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from collections.abc import Sequence as Listed
from typing import TYPE_CHECKING, NoReturn

from phalanx.errors import InvalidRequestError, NotFoundError, UnavailableError
from phalanx.formats.peft import Adapter
from phalanx.host import mirror_memory, pins
from phalanx.host.clock import WatchClock
from phalanx.host.held_weights import WeightsHolder
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.batch import Batch
from phalanx.scheduler.engine.engine import Started, Step, Yield
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.group import events
from phalanx.scheduler.group.notes import Misfit, Note
from phalanx.scheduler.group.weights.sets import WeightVersion
from phalanx.scheduler.model import Model
from phalanx.scheduler.request import Request
from phalanx.scheduler.runtime.control import Control
from phalanx.scheduler.runtime.core import MASK_WAIT_S, Core
from phalanx.scheduler.runtime.door import Lease, Listener, Served
from phalanx.scheduler.runtime.link import Endpoint, Link
from phalanx.scheduler.runtime.pacer import Pacer
from phalanx.scheduler.runtime.snapshots import read_group, read_load
from phalanx.scheduler.telemetry.counters import Counters
from phalanx.scheduler.telemetry.crash_report import CrashReports
from phalanx.scheduler.telemetry.group_log import GroupLog
from phalanx.scheduler.telemetry.progress import ProgressLog
from phalanx.scheduler.telemetry.snapshot import Snapshot
from phalanx.scheduler.text.grammars.guides import Mask
from phalanx.scheduler.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from phalanx.scheduler.runtime.store_watch import StoreWatch

MOST_ADDED_SHARDS = 8
"""The most shards that can be added after start-up. The scheduler reserves file descriptors for this many."""


class _VersionLease:
    def __init__(self, version: WeightVersion) -> None:
        self.weights_id = version.id
        self._version: WeightVersion | None = version
        version.leases += 1

    def release(self) -> None:
        """The lifecycle notices at its next event."""
        if self._version:
            self._version.leases -= 1
            self._version = None


class Driver:
    def __init__(
        self, config: Config, endpoints: Listed[Endpoint], set_ready: Callable[[bool], Awaitable[None]]
    ) -> None:
        run_id = secrets.token_hex(6)
        self.ready = False
        self.counters = Counters()
        self.pacer = Pacer()
        self._crash_reports = CrashReports(config, run_id)
        self.log = GroupLog(self._crash_reports, self.counters)
        self._config, self._recovery = config, config.recovery
        self._run = run = pb.Attach(
            mirror_key=secrets.token_bytes(16) if config.recovery.has_mirror else b"",
            held_key=secrets.token_bytes(16) if config.recovery.hold_weights else b"",
            ranks=config.device.tensor_parallel_size,
            started_at=time.time(),
            has_store=config.store_keys is not None,
        )
        addresses = [endpoint.address for endpoint in endpoints]
        self._core = Core(config, run_id, addresses, self, run.mirror_key, run.held_key)
        self.on_change: Callable[[], None] = lambda: None
        """Called soon after the sets of weights, the adapters or the state of sleep have changed."""
        self.admin = Control(config.model, self._core.lifecycle, self.on_event, self._announce)
        self._pins = pins.PinHolder()
        self._tokenizer: Tokenizer | None = None
        self._endpoints = dict(enumerate(endpoints))
        self._most_shards = len(endpoints) + MOST_ADDED_SHARDS
        self._set_ready = set_ready
        self._clock = WatchClock(2 * config.recovery.tick_s)
        self._links: dict[int, tuple[Link, asyncio.Task[None]]] = {}
        self._closings: dict[int, asyncio.Task[None]] = {}
        self._sequences: dict[Request, Sequence] = {}
        self._listeners: dict[Sequence, Listener] = {}
        self._unstarted: set[Sequence] = set()
        self._mask_timer: asyncio.TimerHandle | None = None
        self._run_timer: asyncio.TimerHandle | None = None
        self._is_flush_due = False
        self._tasks: set[asyncio.Future[None]] = set()
        self._exit_code: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    async def run(self) -> int:
        """Returns the process's exit code, once every shard that this process started has ended."""
        weights = WeightsHolder()
        if not any(endpoint.is_remote for endpoint in self._endpoints.values()):
            if self._run.mirror_key:
                self._spawn(mirror_memory.hold(self._run.mirror_key))
            if self._run.held_key:
                self._spawn(weights.hold(self._run.held_key, self._run.ranks))
        self._spawn(self._tick())
        store_watch = self._watch_store()
        try:
            return await self._exit_code
        finally:
            for shard in list(self._links):
                self._disconnect(shard, gently=True)
            await asyncio.gather(*self._closings.values(), *([store_watch.finish()] if store_watch else ()))
            for task in self._tasks:
                task.cancel()
            weights.let_go()
            self._pins.keep_only([])
            self._crash_reports.wait(0.5)

    def on_event(self, event: events.Event) -> None:
        with self._changing():
            self._core.on_event(event, self._clock())

    def on_model(self, model: Model, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.admin.on_model(model, tokenizer)
        self._hold_pins(model)
        self.on_event(events.ModelFound(model))

    def crash(self, error: BaseException) -> None:
        if not self._exit_code.done():
            self._exit_code.set_exception(error)

    # The door

    def served(self) -> Served:
        lifecycle = self._core.lifecycle
        if not (lifecycle.has_served and lifecycle.model and lifecycle.placement and self._tokenizer):
            raise UnavailableError(self._core.engine.refusal)
        return Served(lifecycle.model, lifecycle.placement, self._tokenizer)

    def hold_weights(self, weights_id: str = "") -> Lease:
        self.served()
        offered = self._core.lifecycle.updater.offered(self._clock())
        if version := next((each for each in offered if weights_id in ("", each.id)), None):
            return _VersionLease(version)
        ours = ", ".join(each.id for each in offered)
        raise NotFoundError(
            f"The request needs the weights {weights_id[:64]}, and this server has {ours}.", "weights_id"
        )

    def weights_ids(self) -> Listed[str]:
        return [version.id for version in self._core.lifecycle.weights.usable if version.id]

    def adapters(self) -> Mapping[str, Adapter]:
        return self.admin.adapters

    def submit(self, request: Request, listener: Listener) -> None:
        sequence = self._sequences[request] = self._core.submit(request, self._clock())
        self._listeners[sequence] = listener
        self._unstarted.add(sequence)
        self.pacer.after_arrival()
        # The step is built later in the loop, so that requests which arrive together share a step.
        if not self._is_flush_due:
            self._is_flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def cancel(self, requests: Iterable[Request]) -> None:
        unfinished = []
        for sequence in map(self._sequences.pop, requests):
            del self._listeners[sequence]
            self._unstarted.discard(sequence)
            if not sequence.finished:
                unfinished.append(sequence)
        if unfinished:
            with self._changing():
                for sequence in unfinished:
                    self._core.engine.cancel(sequence)

    def guesses(self, request: Request) -> Listed[int]:
        return sequence.guesses if (sequence := self._sequences.get(request)) else ()

    def set_mask(self, request: Request, mask: Mask) -> None:
        if sequence := self._sequences.get(request):
            with self._changing():
                sequence.set_mask(*mask)

    def end_masks(self, request: Request) -> None:
        if sequence := self._sequences.get(request):
            with self._changing():
                sequence.end_masks()

    def add_shard(self, address: str) -> None:
        roster = self._core.lifecycle.roster
        if not roster.named(address) and len(roster.shards) >= self._most_shards:
            raise InvalidRequestError(f"The scheduler has {len(roster.shards)} shards, and takes no more; drain one.")
        self.on_event(events.AddShard(address))

    def drain_shard(self, address: str) -> None:
        lifecycle = self._core.lifecycle
        if not (shard := lifecycle.roster.named(address)):
            known = ", ".join(shard.address for shard in lifecycle.roster.shards)
            raise InvalidRequestError(f"There is no shard {address[:100]}; the scheduler has {known}.")
        if shard in lifecycle.roster.members and lifecycle.summary in ("sleeping", "waking"):
            raise InvalidRequestError("The server is asleep; wake it before you drain a shard of its group.")
        if reason := lifecycle.resizer.why_not_drain(shard, lifecycle.epoch, self._clock()):
            raise InvalidRequestError(reason)
        self.on_event(events.DrainShard(address))

    def snapshot(self) -> Snapshot:
        group = read_group(self._core.lifecycle, self._clock())
        return Snapshot(self.ready, group, read_load(self._core.engine), [*self.log.notes], [*self.adapters()])

    # What the core asks for

    def perform(self, action: events.IoAction) -> None:
        match action:
            case events.Send(shard, request):
                self._links[shard][0].commands.put_nowait(request)
            case events.Connect(shard, epoch, address):
                endpoint = self._endpoints.setdefault(shard, Endpoint(address, self._config.server.shard_secret))
                link = Link(shard, endpoint, self._recovery, epoch, self._run, self.on_event, self._on_result)
                self._links[shard] = link, self._spawn(self._run_link(link, self._closings.get(shard)))
            case events.Disconnect(shard):
                self._disconnect(shard, gently=False)
            case events.SetReady(ready):
                self.ready = ready
                self._spawn(self._set_ready(ready))
            case Note():
                self.log.note(action)
            case events.Report():
                self.log.report(action, self._decode)
            case events.UseWeights():
                assert self._core.lifecycle.model
                self._hold_pins(self._core.lifecycle.model)
                self._announce()
            case events.Answer(result):
                self._announce()
                self.admin.on_answer(result)
            case events.Exit(code):
                self.admin.on_exit()
                self._exit_code.set_result(code)

    def send_step(self, shards: Listed[int], step: pb.StepRequest, batch: Batch | None) -> None:
        payload = step.SerializeToString()
        for shard in shards:
            self._links[shard][0].send_step(payload)
        if batch:
            self.counters.step_tokens.observe(batch.tokens, batch.steps)
            for sequence in (chunk.sequence for chunk in batch.chunks if chunk.sequence in self._unstarted):
                self._unstarted.remove(sequence)
                looked_up = sequence.length if self._config.batch.enable_prefix_caching else 0
                self._listeners[sequence].on_start(Started(looked_up, sequence.cached_tokens or 0, sequence.scores))

    def deliver(self, outputs: list[tuple[Sequence, Yield]]) -> None:
        # Listeners run after the next steps are written, so that the shards work while tokens become text.
        asyncio.get_running_loop().call_soon(self._tell_listeners, outputs)

    def set_mask_timer(self, is_running: bool) -> None:
        if is_running:
            self._mask_timer = self._mask_timer or asyncio.get_running_loop().call_later(MASK_WAIT_S, self._flush, True)
        elif self._mask_timer:
            self._mask_timer.cancel()
            self._mask_timer = None

    def set_run_timer(self, run: Step) -> None:
        if self._run_timer:
            self._run_timer.cancel()
        self._run_timer = asyncio.get_running_loop().call_later(run.hold_s, self._end_hold, run)

    def _announce(self) -> None:
        asyncio.get_running_loop().call_soon(self.on_change)

    def _hold_pins(self, model: Model) -> None:
        """A local shard's pins must outlive the shard, since a trainer may delete the files."""
        if all(endpoint.is_remote for endpoint in self._endpoints.values()):
            return
        keys = [(version.source or model).pin_key for version in self._core.lifecycle.weights.all]
        self._pins.keep_only([*keys, *map(pins.drafter_key, [model.pin_key, *keys] if model.drafter else ())])

    def _end_hold(self, run: Step) -> None:
        with self._changing():
            run.end_hold()

    def _on_result(self, shard: int, result: pb.StepResponse) -> None:
        with self._changing():
            self._core.on_result(shard, result)

    def _watch_store(self) -> "StoreWatch | None":
        if obstacle := self._config.store_obstacle:
            self.log.note(Misfit(message=f"--kv-store is not used: it needs the cache that {obstacle} turns off"))
        if not (store := self._core.engine.store) or not self._recovery.kv_store:
            return None
        # Importing the client takes time that a server with no store need not spend.
        from phalanx.scheduler.runtime.store_watch import StoreWatch

        def on_value(value: bytes) -> None:
            with self._changing():
                self._core.on_generation(value)

        def on_problem(problem: str) -> None:
            with self._changing():
                store.on_unreachable(problem)

        watch = StoreWatch(self._recovery.kv_store, store.generation, on_value, on_problem)
        self._spawn(watch.run())
        return watch

    def _flush(self, give_up_on_masks: bool = False) -> None:
        self._is_flush_due = False
        with self._changing(give_up_on_masks):
            pass

    @contextlib.contextmanager
    def _changing(self, give_up_on_masks: bool = False) -> Iterator[None]:
        """Sends the steps and tokens that follow from a change. A bug here ends the process, and never hangs it."""
        try:
            yield
            self._core.flush(self._clock(), give_up_on_masks)
        except Exception as error:
            self.crash(error)

    def _tell_listeners(self, outputs: list[tuple[Sequence, Yield]]) -> None:
        now = time.monotonic()
        for sequence, output in outputs:
            if not (listener := self._listeners.get(sequence)):
                continue
            if isinstance(output, list):
                listener.on_tokens(output, now)
            else:
                listener.on_output(output, now)
        self.pacer.after_step()

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids) if self._tokenizer else ""

    async def _tick(self) -> NoReturn:
        lifecycle, progress = self._core.lifecycle, ProgressLog()
        while True:
            self.on_event(events.Tick())
            state, now = lifecycle.summary, self._clock()
            progress.update(state, (member.describe() for member in lifecycle.roster.members), now)
            progress.update_missing(state, lifecycle.missing(now), now)
            await asyncio.sleep(self._recovery.tick_s)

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
