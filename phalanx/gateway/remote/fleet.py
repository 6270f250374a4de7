"""Gives the dispatcher its links and its clock, and performs its actions. It decides nothing about routing."""

import asyncio
import contextlib
import functools
import gc
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field

from phalanx.errors import ConfigError, PhalanxError, UnavailableError
from phalanx.gateway.config import GatewayConfig
from phalanx.gateway.remote.door import RemoteDoor, routed_version
from phalanx.gateway.remote.notices import NoticeSeal
from phalanx.gateway.remote.replica_link import LinkSettings, Loss, ReplicaLink
from phalanx.gateway.remote.replica_streams import ReplicaStreams
from phalanx.gateway.remote.streams import RemoteCompletion, RemotePrompt
from phalanx.gateway.remote.version import Version, VersionKey, frontend_config, key_of
from phalanx.gateway.routing import events
from phalanx.gateway.routing.dispatcher import TICK_S, Dispatcher
from phalanx.gateway.routing.snapshot import FleetSnapshot
from phalanx.host.clock import WatchClock
from phalanx.host.logs import log
from phalanx.net.api_keys import ApiKeys
from phalanx.protos import fleet_pb2 as pb
from phalanx.scheduler.api.fleet.failures import read_failure
from phalanx.scheduler.api.fleet.model_text import read_text
from phalanx.scheduler.frontend.frontend import Frontend
from phalanx.scheduler.runtime.pacer import Pacer
from phalanx.scheduler.telemetry.counters import Counters

__all__ = ["Fleet", "Version"]

_STATES = {
    pb.STATE_STARTING: events.ReplicaState.STARTING,
    pb.STATE_READY: events.ReplicaState.READY,
    pb.STATE_DRAINING: events.ReplicaState.DRAINING,
}
"""A state that a later version adds is taken for a recovery."""
_LONGEST_GAP_S = 1
_DESCRIBE_AGAIN_S = 30
_FIRST_ANSWER_S = 5
"""Replicas often start with their gateway, so one that is silent for less than this is not logged."""


@dataclass(eq=False)
class _Replica:
    link: ReplicaLink
    streams: ReplicaStreams
    task: asyncio.Future[None]
    answer_by: float
    """When to log that it has never answered."""
    status: pb.Status = field(default_factory=pb.Status)
    """The last, with no state if the link is down, and with the last identity that it had."""
    problem: str = ""
    """The last that was logged."""
    describe_after: float = 0


class Fleet:
    def __init__(
        self,
        config: GatewayConfig,
        counters: Counters,
        on_change: Callable[[], object],
        keys: ApiKeys,
        on_note: Callable[[events.FleetNote | events.Dismiss], object] = lambda note: None,
    ) -> None:
        """`keys` are the gateway's own. `on_change` is called when `versions`, or a count of theirs, has changed."""
        self.versions: list[Version] = []
        """Oldest first."""
        self._config, self._counters, self._on_change, self._on_note = config, counters, on_change, on_note
        flags, calls = config.fleet, config.calls
        self._settings = LinkSettings(flags.replica_timeout_s, lambda: flags.replica_api_key or keys.first, flags.tls)
        # With a key of their own the replicas have none of the callers' keys, and get nothing derived from those.
        self._proof_of: Callable[[str], bytes] = (lambda _: b"") if flags.replica_api_key else keys.proof_of
        self._seal = NoticeSeal(keys, flags.replica_api_key)
        self._dispatcher = Dispatcher(calls.max_queued_requests, calls.recovery_timeout_s, flags.move_after_s)
        self._clock, self._pacer = WatchClock(_LONGEST_GAP_S), Pacer()
        self._replicas: dict[str, _Replica] = {}
        self._listed: Mapping[str, str] = {}
        self._prompts: dict[events.Flight, RemotePrompt] = {}
        self._loading: set[VersionKey] = set()
        self._one_load = asyncio.Lock()
        self._tasks: set[asyncio.Future[None]] = set()
        self._closings: set[asyncio.Future[None]] = set()
        self._crashed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def is_loading(self) -> bool:
        """Whether a version is about to be added."""
        return bool(self._loading)

    async def run(self) -> None:
        """Until it is cancelled. A bug in any link ends it with the error, and never hangs the gateway."""
        while not (await asyncio.wait([self._crashed], timeout=TICK_S))[0]:
            self._perform(self._dispatcher.on_tick(self._clock()))
        self._crashed.result()

    async def close(self) -> None:
        """Closes the links and the frontends."""
        for task in self._tasks - self._closings:
            task.cancel()
        await asyncio.gather(*self._tasks, *(each.frontend.close(0) for each in self.versions), return_exceptions=True)

    def set_replicas(self, addresses: Mapping[str, str]) -> None:
        """Takes each HOST:PORT with the name that its certificate must have. One that is left out is drained."""
        self._listed = dict(addresses)
        for address in addresses.keys() - self._replicas.keys():
            self._connect(address, self._config.fleet.replica_tls_name or addresses[address])
        self._perform(self._dispatcher.on_listed(list(addresses), self._clock()))
        self._recount()

    def forget(self, version: Version) -> None:
        """It must have no replica and no open call."""
        self.versions.remove(version)
        self._closings.add(self._spawn(version.frontend.close(0)))

    def fail_all(self, error: PhalanxError) -> None:
        for prompt in list(self._prompts.values()):
            prompt.fail(error, time.monotonic())

    def snapshot(self) -> FleetSnapshot:
        return self._dispatcher.snapshot(self._clock())

    # What the doors ask for

    def dispatch(self, prompt: RemotePrompt) -> None:
        self._prompts[prompt.flight] = prompt
        self._perform(self._dispatcher.on_submit(prompt.flight, self._clock()))

    def cancel(self, completion: RemoteCompletion) -> None:
        prompt = completion.prompt
        prompt.completions.remove(completion)
        prompt.flight.completions = len(prompt.completions)
        if prompt.address:
            (streams := self._replicas[prompt.address].streams).cancel(completion)
            if not prompt.completions:
                streams.take_back(prompt)
        if not prompt.completions and prompt.flight in self._prompts:
            del self._prompts[prompt.flight]
            prompt.release_caller()
            self._perform(self._dispatcher.on_end(prompt.flight, self._clock(), completion.has_finished))

    # What the links report

    def _on_message(self, address: str, message: pb.LinkResponse) -> None:
        streams = self._replicas[address].streams
        for notice in filter(None, map(self._seal.open, message.notices)):
            self._dispatcher.on_notice(notice, self._clock())
        for number in message.accepted:
            if prompt := streams.prompts.get(number):
                self._dispatcher.on_accepted(prompt.flight)
                prompt.release_caller()
        # Tokens go before the status, which may move their streams.
        streams.deliver(message)
        if message.numbers:
            self._pacer.after_step()
        if message.HasField("status"):
            self._on_status(address, message.status)
        for failure in message.failures:
            if prompt := streams.prompts.get(failure.number):
                streams.take_back(prompt)
                if isinstance(error := read_failure(failure), PhalanxError):
                    self._perform(self._dispatcher.on_failure(prompt.flight, error, self._clock()))
                else:
                    prompt.fail(error, time.monotonic())

    def _on_first_token(self, prompt: RemotePrompt) -> None:
        self._perform(self._dispatcher.on_resumed(prompt.flight, self._clock()))

    def _on_status(self, address: str, status: pb.Status) -> None:
        if not (replica := self._replicas.get(address)):
            return
        before, replica.status = replica.status, pb.Status()
        replica.status.CopyFrom(status)
        replica.answer_by = math.inf
        identity, has_identity = status.identity, status.HasField("identity")
        if not has_identity:
            replica.status.identity.CopyFrom(before.identity)
        is_known = has_identity and any(version.key == key_of(identity) for version in self.versions)
        if is_known:
            replica.problem = ""
        elif has_identity and key_of(identity) not in self._loading and self._clock() >= replica.describe_after:
            self._loading.add(key_of(identity))
            self._spawn(self._load(address, replica, replica.status.identity))
        vitals = events.Vitals(
            _STATES.get(status.state, events.ReplicaState.RECOVERING),
            routed_version(identity) if is_known else None,
            identity.arithmetic,
            identity.max_model_len,
            identity.max_seqs,
            running=status.running,
            waiting=status.waiting,
            used_tokens=status.used_tokens,
            total_tokens=status.total_tokens,
            shards=status.shards,
            faults=status.faults,
            crashes=status.crashes,
            phalanx_version=status.phalanx_version,
        )
        self._perform(self._dispatcher.on_vitals(address, vitals, self._clock()))
        if (before.state, before.shards, before.identity) != (status.state, status.shards, replica.status.identity):
            self._recount()

    def _on_loss(self, address: str, loss: Loss) -> None:
        if not (replica := self._replicas.get(address)):
            return
        was_up, replica.status.state, replica.describe_after = bool(replica.status.state), pb.STATE_UNSPECIFIED, 0
        if loss.needs_operator or self._clock() >= replica.answer_by:
            replica.answer_by = math.inf
            self._complain(address, replica, loss.reason)
        replica.streams.forget_all()
        self._perform(self._dispatcher.on_lost(address, loss.reason, self._clock(), loss.is_blameless))
        if was_up:
            self._recount()

    # The rest

    def _perform(self, actions: Iterable[events.FleetAction]) -> None:
        for action in actions:
            match action:
                case events.Assign(flight, address):
                    self._replicas[address].streams.start(self._prompts[flight])
                case events.Withdraw(flight, address):
                    if (prompt := self._prompts[flight]).address:
                        self._replicas[address].streams.take_back(prompt)
                case events.Hold(flight):
                    self._prompts[flight].release_caller()
                case events.Reject(flight, error):
                    # The failure of an earlier prompt of the same call has cancelled this one.
                    if rejected := self._prompts.pop(flight, None):
                        rejected.fail(error, time.monotonic())
                case events.Dismiss(address):
                    self._replicas.pop(address).task.cancel()
                    self._on_note(action)
                case events.Notify(address, notice):
                    self._replicas[address].link.uploads.notify(self._seal.seal(notice))
                case _:
                    self._on_note(action)

    def _connect(self, address: str, tls_name: str) -> None:
        def on_message(message: pb.LinkResponse) -> None:
            if address in self._replicas:
                self._on_message(address, message)

        link = ReplicaLink(address, tls_name, self._settings, on_message, functools.partial(self._on_loss, address))
        streams = ReplicaStreams(address, lambda: link.uploads, self._on_first_token)
        self._replicas[address] = _Replica(link, streams, self._spawn(link.run()), self._clock() + _FIRST_ANSWER_S)

    async def _load(self, address: str, replica: _Replica, identity: pb.Identity) -> None:
        key = key_of(identity)
        try:
            packed = await replica.link.describe()
            # Two threads that import transformers at once can each see half of it.
            async with self._one_load:
                text = await asyncio.to_thread(read_text, packed)
        except UnavailableError:
            return
        except ConfigError as error:
            replica.describe_after = self._clock() + _DESCRIBE_AGAIN_S
            return self._complain(address, replica, str(error))
        finally:
            self._loading.remove(key)
            self._on_change()
        if not gc.get_freeze_count():
            # The import leaves so many objects that each full collection would pause every stream.
            gc.freeze()
        door = RemoteDoor(text, identity, self, self._proof_of)
        frontend = Frontend(frontend_config(text.flags, self._config), door, self._pacer, self._counters)
        frontend.prompts.start()
        self.versions.append(Version(key, door, frontend))
        for other, each in list(self._replicas.items()):
            if each.status.state in (pb.STATE_READY, pb.STATE_DRAINING) and key_of(each.status.identity) == key:
                self._on_status(other, each.status)
        self._recount()

    def _recount(self) -> None:
        listed = [replica.status for address, replica in self._replicas.items() if address in self._listed]
        for version in self.versions:
            version.count([status for status in listed if key_of(status.identity) == version.key])
        self._on_change()

    @staticmethod
    def _complain(address: str, replica: _Replica, problem: str) -> None:
        if problem != replica.problem:
            replica.problem = problem
            log.warning(f"Cannot use a replica: {problem}", replica=address)

    def _spawn(self, work: Awaitable[None]) -> asyncio.Future[None]:
        def done(task: asyncio.Future[None]) -> None:
            self._tasks.discard(task)
            self._closings.discard(task)
            if not task.cancelled() and (error := task.exception()):
                with contextlib.suppress(asyncio.InvalidStateError):
                    self._crashed.set_exception(error)

        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(done)
        return task
