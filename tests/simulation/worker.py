"""A model of shard/worker.py and shard/rank.py, and of the collectives between ranks."""

from array import array
from collections import defaultdict, deque

from phalanx.protos import shard_pb2 as pb
from tests.simulation.clock import Process
from tests.simulation.model import PagedModel, garbage

_FOR_EVER = object()


class Group:
    """One epoch's collectives. Once a peer is gone they raise, return garbage or block, as `on_break` says."""

    def __init__(self, size, on_break):
        self.model = None
        self.has_hung_rank = False
        self._size = size
        self._on_break = on_break
        self._broken = False
        self._waiting = defaultdict(list)

    def enter(self, number, worker):
        self._waiting[number].append(worker)
        if self._broken:
            self.sever()
        elif len(self._waiting[number]) == self._size:
            for each in self._waiting.pop(number):
                each.release("sound")

    def sever(self):
        self._broken = True
        while self._waiting and self._on_break != "block":
            for worker in self._waiting.popitem()[1]:
                worker.release(self._on_break)


class Worker(Process):
    """Jobs are generators that yield what the compute thread waits for: seconds, or a collective."""

    def __init__(self, service):
        super().__init__(service.clock)
        self.status = pb.WorkerStatus(phase=pb.PHASE_STARTING)
        self.exit = ""
        self.times_idle = 0
        self.hung = False
        self.signalled = False
        self._masks = {}
        self._service = service
        self._host = service.host
        self._cluster = service.host.cluster
        self._started = False
        self._slice = None
        self._group = None
        self._in_collective = False
        self._jobs = deque()
        self._job = None
        self._queue(None, self._start())

    def die(self, how):
        """Peers notice at once. The service does when the OS has closed the process, which can be much later."""
        if self.alive:
            self.alive = False
            if self._group:
                self._group.sever()
            self.clock.after(self.clock.rng.choice((0.005, 0.005, self._cluster.reap_s)), self._reap, how)

    def _reap(self, how):
        self.exit = how
        self._service.do(self._service.on_change)

    def obey(self, request):
        match request.WhichOneof("command"):
            case "load":
                self._update(request.epoch, phase=pb.PHASE_LOADING)
                self._queue(request.epoch, self._load(request.epoch, request.load))
            case "join":
                self._update(request.epoch, phase=pb.PHASE_JOINING)
                self._queue(request.epoch, self._join(request.epoch, request.join))

    def take_step(self, step):
        if step.HasField("masks"):
            self._masks[step.epoch.number, step.step] = step.masks
        else:
            self._queue(step.epoch, self._step(step))

    def abort(self, epoch):
        self.status = pb.WorkerStatus(epoch=epoch, phase=pb.PHASE_STARTING)
        if self._group:
            self._update(epoch, phase=pb.PHASE_ABORTING, machine=self._host.machine)
            self.release("garbage")
            self._group.sever()
            self._queue(None, self._leave())
        elif self._started:
            self._update(epoch, phase=pb.PHASE_IDLE, machine=self._host.machine)

    def release(self, outcome):
        if self._in_collective:
            self._in_collective = False
            self.after(0.001, self._run, outcome)

    def _update(self, epoch, **fields):
        if epoch == self.status.epoch:
            self.status.MergeFrom(pb.WorkerStatus(**fields))
            self.times_idle += fields.get("phase") == pb.PHASE_IDLE
            self._service.do(self._service.on_change)

    def _queue(self, epoch, job):
        self._jobs.append((epoch, job))
        if not self._job:
            self._run()

    def _run(self, outcome=None):
        while self.alive and (self._job or self._jobs):
            if not self._job:
                epoch, job = self._jobs.popleft()
                if epoch is not None and (epoch != self.status.epoch or self.status.HasField("failure")):
                    continue
                self._job, outcome = job, None
            try:
                wait = self._job.send(outcome)
            except StopIteration:
                self._job = None
                continue
            if isinstance(wait, Group):
                self._in_collective = True
                self.status.collectives += 1
                if self.status.phase == pb.PHASE_ABORTING:
                    self.release("garbage")
                else:
                    wait.enter(self.status.collectives, self)
            elif wait is not _FOR_EVER:
                self.after(wait, self._run)
            return

    def _suffer(self, epoch, kind):
        """Returns whether the job has failed."""
        if kind == "hang":
            self.hung = True
            if self._group:
                self._group.has_hung_rank = True
            yield _FOR_EVER
        elif kind == "kill":
            self.die("was killed by SIGSEGV")
        elif kind == "exception" and epoch is not None:
            self._update(epoch, failure=pb.Failure(kind=pb.Failure.KIND_EXCEPTION, message="Boom", traceback="trace"))
        elif kind:
            self._update(self.status.epoch, failure=pb.Failure(kind=pb.Failure.KIND_DEVICE, message="Xid"))
            self.die("exited with code 70")
        return bool(kind)

    def _collective(self, epoch):
        outcome = yield self._group
        if outcome == "raise":
            self._update(epoch, failure=pb.Failure(kind=pb.Failure.KIND_PEER_LOST, message="Connection reset"))
        return outcome

    def _start(self):
        yield self.clock.rng.uniform(0.05, 0.3)
        if not (yield from self._suffer(None, self._host.spring("start"))):
            self._started = True
            self._update(self.status.epoch, phase=pb.PHASE_IDLE, machine=self._host.machine)

    def _load(self, epoch, load):
        if (yield from self._suffer(epoch, self._host.spring("load"))):
            return
        if self._slice:
            self._slice.threads = load.slice.threads
        if self._slice != load.slice:
            for _ in range(self._host.load_parts):
                yield 0.1
                self.status.done += 1
            self._slice = load.slice
        if epoch == self.status.epoch:
            self._group = self._cluster.group(epoch, load.slice.size)
            self._update(
                epoch, phase=pb.PHASE_LOADED, max_blocks=(blocks := self._host.max_blocks), capacity_blocks=blocks
            )

    def _join(self, epoch, join):
        self._group.model = self._group.model or PagedModel(join.num_blocks)
        failed = yield from self._suffer(epoch, self._host.spring("join"))
        if not failed and (yield from self._collective(epoch)) != "raise":
            self._update(epoch, phase=pb.PHASE_READY)

    def _step(self, step):
        group = self._group
        if (yield from self._suffer(step.epoch, self._host.spring("step") or self._poison(step))):
            return
        if compile_s := self._host.compile_s:
            self._host.compile_s, self.status.compiling = 0, True
            yield compile_s
            self.status.compiling = False
        yield self._cluster.step_s
        key = step.epoch.number, step.step
        while step.awaits_masks and not self._slice.rank and key not in self._masks and step.epoch == self.status.epoch:
            yield 0.005
        if (outcome := (yield from self._collective(step.epoch))) == "raise":
            return
        if step.epoch == self.status.epoch:
            self.status.finished_step = step.step
        if self._slice.rank:
            self._service.do(self._service.on_step, pb.StepResponse(epoch=step.epoch, step=step.step), step)
        else:
            result = group.model.step(step, self._masks.pop(key, None)) if outcome == "sound" else garbage(step)
            self._cluster.garbage_results += outcome != "sound"
            self._service.do(self._service.on_step, result, step)

    def _poison(self, step):
        if self._cluster.poisons:
            lengths, new = array("i", step.context_lens), array("i", step.query_lens)
            for index, seed in zip(array("i", step.sampled), array("Q", step.seeds), strict=True):
                poison = self._cluster.poisons.get(seed)
                if poison and poison.rank == self._slice.rank and lengths[index] >= poison.length:
                    if poison.only_in_decode and new[index] > 1:
                        continue
                    self._cluster.record(poison.kind, self._host, "step")
                    return poison.kind
        return None

    def _leave(self):
        yield 0.005
        while self._cluster.aborts_wait and self._group and self._group.has_hung_rank:
            yield 0.2
        if not (yield from self._suffer(None, self._host.spring("leave"))):
            self._group, self.status.collectives = None, 0
            if self.status.phase == pb.PHASE_ABORTING:
                self._update(self.status.epoch, phase=pb.PHASE_IDLE)
