"""The machines that shards run on, and the faults that they suffer."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from phalanx.protos import shard_pb2 as pb
from tests.simulation.memory import Machine
from tests.simulation.model import tokens_of
from tests.simulation.service import Service
from tests.simulation.worker import Group

TRAPS = ("hang", "exception", "device_error")
"""Faults of the compute thread, which wait for its next job."""


class Poison(NamedTuple):
    """What a request does to a rank once its context is this long."""

    kind: str
    rank: int
    length: int
    only_in_decode: bool = False


class Flaw(NamedTuple):
    """What a machine does in some of the scheduler's steps, whoever's they are. It loads and joins as well as any."""

    kind: str
    strikes: Callable[[pb.StepRequest], bool]


class Injury(NamedTuple):
    time: float
    kind: str
    rank: int | None
    """None for a standby."""
    job: str
    state: str
    """The lifecycle's."""


class Cluster:
    def __init__(
        self,
        clock,
        config,
        lifecycle,
        remote=False,
        lateness_s=0,
        loss=0,
        on_break="raise",
        reap_s=0.005,
        one_machine=False,
        lag=0,
        skips=0,
    ):
        self.clock = clock
        self.config = config
        self.remote = remote
        self.lateness_s = lateness_s
        self.reap_s = reap_s
        self.step_s = 0.02
        self.aborts_wait = False
        """As NCCL's can, for a peer that hangs."""
        self.poisons = {}
        """By a request's seed."""
        self.injuries = []
        self.garbage_results = self.stale_results = 0
        self.lag, self.skips = lag, skips
        """The most steps that a copy to the mirror is behind, and the share of steps that are never copied."""
        self.seen = Counter()
        self.tainted_steps = None
        """Once there has been a silent fault, the epoch, the step and the sequence of each wrong result."""
        self.batches = {}
        """By epoch and step."""
        self._lifecycle = lifecycle
        self._loss = loss
        self._on_break = on_break
        self._groups = {}
        self.hosts, self._by_address, self._is_one_machine = [], {}, one_machine or not remote
        self.broken_gpus = set()
        self.wrong_gpus = set()
        self.folders = {}
        """The id of the checkpoint in each folder that an update can name."""
        self.overwritten = set()
        """The folders whose files have been written into, which spoils their pins too."""
        self.unloadable = set()
        """The ids that pass every check, and still fail a load."""
        self.kv_heads = 5
        """So that two ranks and three hold different ones."""
        for shard in lifecycle.roster.shards:
            self.add_host(shard.address)

    def add_host(self, address):
        host = self._by_address[address] = Host(self, len(self.hosts), address)
        host.memory = self.hosts[0].memory if self.hosts and self._is_one_machine else Machine()
        self.hosts.append(host)
        return host

    windows = (0,)
    """The model's cache groups."""
    layout = "heads"
    """Or "latents", which every rank holds, or "shapes", where the last group's ranks divide a page in reverse."""
    store = None
    """The KV store, which several clusters may share."""
    is_hybrid = False
    """Whether the model also has recurrent layers."""
    talent = None
    """That of the drafter, if there is one."""
    token_s = 0
    """What each token adds to a step."""

    def check_contexts(self, step, contexts):
        """Slots that follow from each other may still be another sequence's."""
        batch = self.batches[step.epoch.number, step.step]
        for chunk, context in zip(batch, contexts, strict=True):
            # A frozen rank may run its step when the right tokens for its guesses are known.
            known = tokens_of(chunk.sequence)[: len(context) - len(batch.guesses.get(chunk.sequence, ()))].tolist()
            assert all(found in (None, token) for found, token in zip(context, known, strict=False)), (
                "a step read a slot that is stale or garbage"
            )

    def on_service_died(self, host):
        holders = [other for other in self.hosts if other.memory is host.memory]
        if self.remote and not any(holder.service.alive for holder in holders):
            memory = Machine()
            for holder in holders:
                holder.memory = memory

    def group(self, epoch, size):
        return self._groups.setdefault(epoch.number, Group(size, self._on_break))

    def is_heard(self, host):
        return any(shard.index == host.index and shard.connected for shard in self._lifecycle.roster.shards)

    def loses(self):
        return self.clock.rng.random() < self._loss

    def reachable(self, host, addresses):
        """The ranks, with their hosts, that a shard will watch: one that never answered does not count."""
        peers = enumerate(map(self._by_address.get, addresses if self.remote else ()))
        return [(rank, peer) for rank, peer in peers if peer is not host and host.reaches(peer)]

    def record(self, kind, host, job=""):
        members = [member.index for member in self._lifecycle.roster.members]
        rank = members.index(host.index) if host.index in members else None
        self.injuries.append(Injury(self.clock.now, kind, rank, job, self._lifecycle.state.name))


class Host:
    def __init__(self, cluster, index, address):
        self.cluster = cluster
        self.clock = cluster.clock
        self.index = index
        self.address = address
        self.machine = pb.Machine(host_id=address if cluster.remote else "here", cores=2, native_cpu_kernels=True)
        self.machine.instruction_sets[:] = ["avx2", "portable"]
        self.max_blocks = 256
        self.blocks_by_size = {}
        """In place of `max_blocks`. With 0, the weights do not fit."""
        self.weights_id = "weights"
        self.load_parts = 1
        self.room_for_sets = 2
        self.stage_s = 0.2
        self.compile_s = 0
        self.fails_check = False
        self.fastest = {}
        """For each case that its ranks have, the candidate that they find fastest."""
        self.bad_candidates = {}
        """By path, what a trial of each does to the worker."""
        self.joins = []
        """Each Join that its workers have had."""
        self.memory = None
        self.cut = self.partitioned = False
        self.traps = {}
        """By job; each springs once."""
        self.defects = {}
        """By job; each strikes every worker for ever."""
        self.flaw = None
        self.is_wrong = False
        """Whether all of its workers compute wrongly, and in the same way."""
        self.slowness = lambda job: 1
        """How many times the usual time its workers take for a "step" or a "canary"."""
        self.service = Service(self) if cluster.remote else None

    @property
    def is_out_of_reach(self):
        return self.cut or self.partitioned or self.service.frozen or not self.service.alive

    @property
    def is_sound(self):
        worker = self.service.worker
        return not self.is_out_of_reach and worker.alive and not (worker.frozen or worker.hung)

    def reaches(self, peer):
        return not (self.is_out_of_reach or peer.is_out_of_reach)

    def start_service(self):
        self.service = Service(self)

    def spring(self, job):
        kind = self.defects.get(job) or self.traps.get(job)
        if kind:
            self.traps = {}
            self.cluster.record(kind, self, job)
        return kind

    def pause(self, lasting_s):
        """Too short to be a fault."""
        if self.cluster.is_heard(self) and self.is_sound:
            self._freeze([self.service.worker, self.service][: self.clock.rng.randint(1, 2)], lasting_s)

    def inject(self, kind, lasting_s=1000):
        service = self.service
        if kind in TRAPS:
            self.traps = dict.fromkeys(("load", "join", "step", "leave"), kind)
        elif kind == "lost_result":
            self.traps = {"wire": kind}
        elif self.cluster.is_heard(self) and service.link and self.is_sound:
            self.cluster.record(kind, self)
            getattr(self, f"_{kind}")(service, lasting_s)

    def _wrong_result(self, service, lasting_s):
        self.cluster.tainted_steps = self.cluster.tainted_steps or set()
        service.worker.has_gone_wrong = True

    def _damaged_weights(self, service, lasting_s):
        self.cluster.tainted_steps = self.cluster.tainted_steps or set()
        service.worker.damage_weights()

    def _damaged_cache(self, service, lasting_s):
        self.cluster.tainted_steps = self.cluster.tainted_steps or set()
        service.worker.damage_cache()

    def _kill(self, service, lasting_s):
        service.worker.signalled = True
        service.worker.die("was killed by SIGKILL")

    def _kill_service(self, service, lasting_s):
        service.die()
        if self.cluster.remote:
            self.clock.after(min(lasting_s, 0.5), self.start_service)

    def _lose_node(self, service, lasting_s):
        service.die()
        self.clock.after(lasting_s, self.start_service)

    def terminate(self, back_after_s=1000):
        """SIGTERM to a `phalanx shard`."""
        if self.service.alive and not self.service.keeper.is_leaving:
            self.cluster.record("terminate", self)
            self.service.do(self.service.terminate, back_after_s)

    def _freeze_worker(self, service, lasting_s):
        self._freeze([service.worker], lasting_s)

    def _freeze_shard(self, service, lasting_s):
        self._freeze([service, service.worker], lasting_s)

    def _cut(self, service, lasting_s):
        self.cut = True
        self._freeze(service.link.streams, lasting_s)
        self.clock.after(lasting_s, setattr, self, "cut", False)

    def _partition(self, service, lasting_s):
        self.partitioned = True
        self.clock.after(lasting_s, setattr, self, "partitioned", False)

    def _freeze(self, processes, lasting_s):
        for process in processes:
            process.frozen = True
            self.clock.after(lasting_s, process.wake)
