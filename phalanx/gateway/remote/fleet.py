"""Gives the dispatcher its links and its clock, and performs its actions. It decides nothing about routing."""

import asyncio
import contextlib
import copy
import functools
import gc
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping

from phalanx.errors import ConfigError, PhalanxError, UnavailableError
from phalanx.gateway.config import GatewayConfig
from phalanx.gateway.remote.door import RemoteDoor, routed_version
from phalanx.gateway.remote.notices import NoticeSeal
from phalanx.gateway.remote.replica import LinkedReplica
from phalanx.gateway.remote.replica_link import LinkSettings, Loss, ReplicaLink
from phalanx.gateway.remote.replica_streams import ReplicaStreams
from phalanx.gateway.remote.streams import RemoteCompletion, RemotePrompt
from phalanx.gateway.remote.version import Version, VersionKey, frontend_config, key_of
from phalanx.gateway.routing import events
from phalanx.gateway.routing.changes import FleetChanges
from phalanx.gateway.routing.dispatcher import TICK_S, Dispatcher
from phalanx.gateway.routing.snapshot import FleetSnapshot
from phalanx.host.clock import WatchClock
from phalanx.host.logs import log
from phalanx.net.api_keys import ApiKeys
from phalanx.protos import fleet_pb2 as pb
from phalanx.scheduler.api.fleet.failures import read_failure
from phalanx.scheduler.api.fleet.model_text import ModelText, read_text
from phalanx.scheduler.frontend.frontend import Frontend
from phalanx.scheduler.runtime.pacer import Pacer
from phalanx.scheduler.telemetry.counters import Counters

__all__ = ["Fleet", "Version"]

_STATES = {
    pb.STATE_STARTING: events.ReplicaState.STARTING,
    pb.STATE_READY: events.ReplicaState.READY,
    pb.STATE_DRAINING: events.ReplicaState.DRAINING,
    pb.STATE_SLEEPING: events.ReplicaState.SLEEPING,
}
"""A state that a later version adds is taken for a recovery."""
_LONGEST_GAP_S = 1
_DESCRIBE_AGAIN_S = 30
_FIRST_ANSWER_S = 5
"""Replicas often start with their gateway, so one that is silent for less than this is not logged."""
_KEEP_S = 10
"""How long an updated replica keeps its old weights for calls that the replicas not yet updated can serve."""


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
        self.changes = FleetChanges(config.fleet.takes_upgrades)
        self._config, self._counters, self._on_change, self._on_note = config, counters, on_change, on_note
        flags, calls = config.fleet, config.calls
        self._settings = LinkSettings(
            flags.replica_timeout_s, lambda: flags.replica_api_key or keys.first, flags.tls, config.server.admin_key
        )
        # With a key of their own the replicas have none of the callers' keys, and get nothing derived from those.
        self._proof_of: Callable[[str], bytes] = (lambda _: b"") if flags.replica_api_key else keys.proof_of
        self._seal = NoticeSeal(keys, flags.replica_api_key)
        self._dispatcher = Dispatcher(calls.max_queued_requests, calls.recovery_timeout_s, flags.move_after_s)
        self._clock, self._pacer = WatchClock(_LONGEST_GAP_S), Pacer()
        self._replicas: dict[str, LinkedReplica] = {}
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

    @property
    def has_prompts(self) -> bool:
        return bool(self._prompts)

    @property
    def listed(self) -> list[LinkedReplica]:
        return [replica for address, replica in self._replicas.items() if address in self._listed]

    async def run(self) -> None:
        """Until it is cancelled. A bug in any link ends it with the error, and never hangs the gateway."""
        while not (await asyncio.wait([self._crashed], timeout=TICK_S))[0]:
            self._perform(self._dispatcher.on_tick(self._clock()))
            for replica in self._replicas.values():
                if replica.kept_since:
                    self._release_unused(replica)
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

    def screen_again(self) -> None:
        """Call it when `changes` has changed."""
        for replica in list(self._replicas.values()):
            if replica.told.state:
                self._take_stock(replica)
            # A replica that is down must not keep the name of an adapter that has been unloaded.
            if replica.missed or not replica.stock:
                model = tuple(replica.status.identity.served_names), replica.status.identity.text_id
                kept = [each for each in replica.offers.adapters if not self.changes.has_unloaded(model, each.name)]
                replica.offers = pb.Holdings(older_weights_ids=replica.offers.older_weights_ids, adapters=kept)
        self._recount()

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
        if completion not in (prompt := completion.prompt).completions:
            return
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
        streams = (replica := self._replicas[address]).streams
        for notice in filter(None, map(self._seal.open, message.notices)):
            self._dispatcher.on_notice(notice, self._clock())
        for number in message.accepted:
            if prompt := streams.prompts.get(number):
                self._dispatcher.on_accepted(prompt.flight)
                prompt.release_caller()
        # Tokens go before the status, which may move their streams.
        streams.deliver(message)
        for vector in message.vectors:
            # Its call ends only with its last input, and until then a finished input must not move.
            if finished := streams.deliver_vector(vector):
                self.cancel(finished)
        if message.numbers:
            self._pacer.after_step()
        if message.HasField("status"):
            self._on_status(replica, message)
        if message.answer:
            replica.on_answer(message.answer)
        for failure in message.failures:
            if prompt := streams.prompts.get(failure.number):
                streams.take_back(prompt)
                if isinstance(error := read_failure(failure), PhalanxError):
                    self._perform(self._dispatcher.on_failure(prompt.flight, error, self._clock()))
                else:
                    prompt.fail(error, time.monotonic())

    def _on_first_token(self, prompt: RemotePrompt) -> None:
        self._perform(self._dispatcher.on_resumed(prompt.flight, self._clock()))

    def _on_status(self, replica: LinkedReplica, message: pb.LinkResponse) -> None:
        before, status = replica.told, copy.deepcopy(message.status)
        replica.told, replica.answer_by = status, math.inf
        if has_holdings := message.HasField("holdings"):
            replica.holdings = holdings = copy.deepcopy(message.holdings)
            kept = *holdings.older_weights_ids, *holdings.retired_adapters
            replica.kept_since = {each: replica.kept_since.get(each, self._clock()) for each in kept}
        if has_record := message.HasField("record"):
            replica.on_record(message.record)
            if self.changes.learn(message.record.made):
                self.screen_again()
        is_same = (before.state, before.shards, before.identity) == (status.state, status.shards, status.identity)
        if has_holdings or has_record or not is_same:
            self._take_stock(replica)
            self._recount()
            self._release_unused(replica)
        else:
            self._report(replica)

    def _take_stock(self, replica: LinkedReplica) -> None:
        replica.lacking, replica.missed = [], []
        if stock := replica.stock:
            replica.lacking = self.changes.lacking(stock)
            replica.missed = [each for each in replica.lacking if each.value_in(stock) != self.changes.get(each).value]
        self._report(replica)

    def _report(self, replica: LinkedReplica) -> None:
        """Tells the dispatcher. A replica that has missed a change counts as one that is still starting."""
        if replica.address not in self._replicas:
            return
        before, status = replica.status, copy.deepcopy(replica.told)
        replica.status, is_known = status, False
        if replica.missed:
            status.state = pb.STATE_STARTING
        if replica.missed or not status.HasField("identity"):
            status.identity.CopyFrom(before.identity)
        else:
            replica.offers = replica.holdings
            is_known = self._find_versions(replica)
        identity, offers = status.identity, replica.offers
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
            older_weights_ids=tuple(offers.older_weights_ids),
            adapters=(*(each.digest for each in offers.adapters), *offers.retired_adapters),
            is_catching_up=bool(replica.missed),
        )
        self._perform(self._dispatcher.on_vitals(replica.address, vitals, self._clock()))

    def _find_versions(self, replica: LinkedReplica) -> bool:
        """Returns whether the gateway can serve the replica's model yet. New weights need no new tokenizer."""
        identity = replica.status.identity
        names, _, text_id = key = key_of(identity)
        if not (alike := {each.weights_id: each for each in self.versions if each.key[::2] == (names, text_id)}):
            if key not in self._loading and self._clock() >= replica.describe_after:
                self._loading.add(key)
                self._spawn(self._load(replica, identity))
            return False
        replica.problem = ""
        older = replica.offers.older_weights_ids if replica.status.state == pb.STATE_READY else ()
        for weights_id in (*older, identity.weights_id):
            if weights_id not in alike:
                (own := copy.deepcopy(identity)).weights_id = weights_id
                self._add_version(next(iter(alike.values())).door.text, own)
        return True

    def _release_unused(self, replica: LinkedReplica) -> None:
        """A replica's next update waits for its older weights, so they go as soon as no call can need them there."""
        now, weights_ids, digests = self._clock(), [], []
        for kept, since in replica.kept_since.items():
            if since == math.inf:
                continue
            if kept in replica.holdings.older_weights_ids:
                versions = [each for each in self.versions if each.weights_id == kept and each.calls]
                if all(each.ready_replicas and now - since > _KEEP_S for each in versions):
                    weights_ids.append(kept)
            elif not any(each.calls[kept] for each in self.versions):
                digests.append(kept)
        if weights_ids or digests:
            replica.kept_since |= dict.fromkeys((*weights_ids, *digests), math.inf)
            replica.link.uploads.release(weights_ids, digests)

    def _on_loss(self, address: str, loss: Loss) -> None:
        if not (replica := self._replicas.get(address)):
            return
        was_up = bool(replica.status.state)
        replica.on_loss()
        if loss.needs_operator or self._clock() >= replica.answer_by:
            replica.answer_by = math.inf
            self._complain(replica, loss.reason)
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
                    (dismissed := self._replicas.pop(address)).task.cancel()
                    dismissed.on_loss()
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
        self._replicas[address] = LinkedReplica(
            address, link, streams, self._spawn(link.run()), self._clock() + _FIRST_ANSWER_S
        )

    async def _load(self, replica: LinkedReplica, identity: pb.Identity) -> None:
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
            return self._complain(replica, str(error))
        finally:
            self._loading.remove(key)
            self._on_change()
        if not gc.get_freeze_count():
            # The import leaves so many objects that each full collection would pause every stream.
            gc.freeze()
        # The replica may have been updated meanwhile, and another may have described the same text.
        if not any(version.key == key for version in self.versions):
            self._add_version(text, identity)
        self.screen_again()

    def _add_version(self, text: ModelText, identity: pb.Identity) -> None:
        door = RemoteDoor(text, identity, self, self._proof_of)
        frontend = Frontend(frontend_config(text.flags, self._config), door, self._pacer, self._counters)
        frontend.prompts.start()
        self.versions.append(version := Version(key_of(identity), door, frontend))
        version.count(self.listed)

    def _recount(self) -> None:
        listed = self.listed
        for version in self.versions:
            version.count(listed)
        self._on_change()

    @staticmethod
    def _complain(replica: LinkedReplica, problem: str) -> None:
        if problem != replica.problem:
            replica.problem = problem
            log.warning(f"Cannot use a replica: {problem}", replica=replica.address)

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
