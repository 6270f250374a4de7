"""A worker around the real Jobs, Reporter and Mirror. Its rank, and the collectives between ranks, are models."""

from array import array
from collections import defaultdict, deque
from hashlib import blake2b
from types import SimpleNamespace

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.mirror.mirror import ALONE, Mirror, Turn
from phalanx.shard.reporter import Findings, Reporter
from phalanx.shard.runner import warmup
from phalanx.shard.weights.partition import split
from phalanx.shard.worker.jobs import Job, Jobs
from tests.simulation.clock import Process
from tests.simulation.drafter import Drafter
from tests.simulation.memory import Copier, is_tainted, tainted
from tests.simulation.model import PagedModel, garbage
from tests.simulation.runs import RunningModel
from tests.simulation.states import STATE_BYTES, States
from tests.simulation.weight_sets import Sets, without_files

PAGE_BYTES = 64 << 20
"""So large that a restore takes several steps."""
_FOR_EVER = object()


class Group:
    """One epoch's collectives. Once a peer is gone they raise, return garbage or block, as `on_break` says."""

    def __init__(self, size, on_break):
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
            workers = sorted(self._waiting.pop(number), key=lambda each: each.rank)
            for each in workers:
                each.compute(workers[0])
                each.release("sound")
            Worker.spread_taint(workers)

    def sever(self):
        self._broken = True
        while self._waiting and self._on_break != "block":
            for worker in self._waiting.popitem()[1]:
                worker.release(self._on_break)


def _taint(memory, keys):
    for key in keys:
        memory[key] = tainted(memory[key])


class _Reporter(Reporter):
    """The service reads the status itself, so nothing is serialised."""

    def __init__(self, on_status):
        super().__init__(None)
        self.send_status = on_status


class Worker(Process):
    """Also its own Rank, whose methods are generators that yield what they wait for: seconds, or a collective."""

    def __init__(self, service, pid):
        super().__init__(service.clock)
        self.pid = pid
        self.exit = ""
        self.times_idle = 0
        self.hung = False
        self.signalled = False
        self.has_gone_wrong = self._has_damaged_cache = False
        self._held = None
        self._reporter = _Reporter(self._on_status)
        self._update = self._reporter.update
        self.jobs = Jobs(self._reporter, self._queue, lambda: None)
        self._reported = None
        self._was_running = True
        self._service = service
        self._host = service.host
        self._cluster = service.host.cluster
        self._slice = self._num_blocks = None
        self.sets = Sets(self._host)
        self._stage_number = 0
        self.has_used_gpu = False
        self._group = None
        self._cache, self._mirror = {}, Mirror()
        self._model = self._copier = self._states = self.drafter = None
        self._unsampled = self._computing = self._result = None
        self._took_s = 0
        self._in_collective = False
        self._queued = deque()
        self._job = None
        self._queue(Job(None, Worker._start))

    @property
    def status(self):
        return self._reporter.status

    @property
    def machine(self):
        return self._host.machine

    @property
    def group(self):
        return self._group and SimpleNamespace(abort=lambda: (self.release("garbage"), self._group.sever()))

    @property
    def rank(self):
        return self._slice.rank

    def compute(self, first):
        """Runs the step whose collective every rank has reached. `first` is rank 0, which has run it."""
        if self._computing:
            step, masks = self._computing
            self._use_weights(step)
            self._result = self._model.step(step, masks)
            self._model.samples = first._model.samples
            assert max(self._model.written, default=0) < self._num_blocks * BLOCK_SIZE, "a step wrote past the cache"
            self._cluster.check_contexts(step, self._model.contexts)

    def _use_weights(self, step):
        """A slot that other weights wrote is as bad as a stale one."""
        found = self.sets.in_memory.get(step.weights)
        assert found, "a step names weights that the rank lacks"
        for chunk in self._cluster.batches[step.epoch.number, step.step]:
            assert chunk.sequence.request.weights_id in ("", found), "a request ran on other weights than its own"
        fallbacks = len(self._slice.fallbacks)
        self._model.kind = (fallbacks, found) if step.weights and found != "weights" else fallbacks

    def _is_wrong(self):
        return self.has_gone_wrong or self._host.is_wrong or self._slice.gpu in self._cluster.wrong_gpus

    def _has_damaged_weights(self):
        return self._held in self._host.memory.damaged_weights

    @staticmethod
    def spread_taint(workers):
        """After a step. The exchanges take one rank's wrong numbers to every rank's cache."""
        if not (first := workers[0])._computing or first._cluster.tainted_steps is None:
            return
        cluster, step, groups = first._cluster, first._computing[0], len(first._cluster.windows)
        is_wrong = any(each._is_wrong() or each._has_damaged_weights() for each in workers)
        for index, chunk in enumerate(cluster.batches[step.epoch.number, step.step]):
            used = first._model.used[index * groups : (index + 1) * groups]
            read = [each._cache[slot] for each in workers for slots, old in used for slot in slots[:old]]
            read += [each._states.used[index][0] for each in workers if cluster.is_hybrid]
            if is_wrong or any(map(is_tainted, read)):
                cluster.tainted_steps.add((step.epoch.number, step.step, chunk.sequence))
                for each in workers:
                    _taint(each._cache, (slot for slots, old in used for slot in slots[old:]))
                    _taint(each._states, each._states.used[index][1] if cluster.is_hybrid else ())

    def damage_weights(self):
        self._host.memory.damaged_weights.add(self._held)
        self._check_soon()

    def damage_cache(self):
        _taint(self._cache, self._cache)
        self._has_damaged_cache = True
        self._check_soon()

    def _check_soon(self):
        self.after(self.clock.rng.uniform(0, self._cluster.config.recovery.check_interval_s), self._check)

    def _check(self):
        """The checksums of the weights and of the cache."""
        if not (self._has_damaged_weights() or self._has_damaged_cache):
            return
        if self.status.phase == pb.PHASE_READY and not self.status.HasField("failure"):
            kind = pb.Failure.KIND_DAMAGED_CACHE if self._has_damaged_cache else pb.Failure.KIND_DAMAGED_WEIGHTS
            self._fail(self.status.epoch, pb.Failure(kind=kind, message="A checksum differs."))
        self._check_soon()

    def command(self, request):
        self.do(self.jobs.obey, request)

    def describe(self):
        # A worker counts as responsive if it ran at any time since the last heartbeat.
        responsive, self._was_running = self._was_running, not self.frozen
        return pb.ControlResponse(
            pid=self.pid,
            exit=self.exit,
            signalled=self.signalled or self.frozen,
            responsive=(responsive or not self.frozen) and not self.exit,
            worker=self.status,
        )

    def kill(self):
        self.die("was killed by SIGKILL")

    def close(self):
        pass

    def die(self, how):
        """Peers notice at once. The service does when the OS has closed the process, which can be much later."""
        if self.alive:
            self.alive = False
            self._close_mirror()
            if self._group:
                self._group.sever()
            self.clock.after(self.clock.rng.choice((0.005, 0.005, self._cluster.reap_s)), self._reap, how)

    def _reap(self, how):
        self.exit = how
        self._service.do(self._service.keeper.on_change)

    def release(self, outcome):
        if self._in_collective:
            self._in_collective = False
            self.after(0.001, self._run, outcome)

    def _on_status(self):
        before, self._reported = self._reported, (self.status.epoch.number, self.status.phase)
        self.times_idle += self.status.phase == pb.PHASE_IDLE and before != self._reported
        self._service.do(self._service.keeper.on_change)

    def _queue(self, job):
        """The compute thread takes it once the thread that reads commands has let go."""
        self._queued.append(job)
        self.after(0, lambda: self._job or self._run())

    def _run(self, outcome=None):
        while self.alive and (self._job or self._queued):
            if not self._job:
                job = self._queued.popleft()
                self._job, outcome = job.run(self) if self.jobs.is_due(job) else None, None
                if not self._job:
                    continue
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
        elif kind == "exception":
            self._fail(epoch, pb.Failure(kind=pb.Failure.KIND_EXCEPTION, message="Boom", traceback="trace"))
        elif kind:
            self._fail(epoch, pb.Failure(kind=pb.Failure.KIND_DEVICE, message="Xid"))
        return bool(kind)

    def _fail(self, epoch, failure):
        if not self.jobs.survives(epoch, failure):
            self.die("exited with code 70")

    def _collective(self, epoch):
        outcome = yield self._group
        if outcome == "raise":
            self._fail(epoch, pb.Failure(kind=pb.Failure.KIND_PEER_LOST, message="Connection reset"))
        return outcome

    def _start(self):
        yield self.clock.rng.uniform(0.05, 0.3)
        if not (yield from self._suffer(None, self._host.spring("start"))):
            self.jobs.on_started(self)

    def load(self, epoch, load):
        if load.slice.gpu in self._cluster.broken_gpus:
            self._cluster.record("device_error", self._host, "load")
            return (yield from self._suffer(epoch, "device_error"))
        if (yield from self._suffer(epoch, self._host.spring("load"))):
            return
        taken = self._cluster.talent.blocks if self._cluster.talent and load.slice.HasField("drafter") else 0
        head_blocks = taken * load.slice.drafter.is_optional
        if (blocks := self._host.blocks_by_size.get(load.slice.size, self._host.max_blocks) - taken) <= 0:
            self._slice, kind = None, pb.Failure.KIND_OPTIONAL_HEAD if head_blocks else pb.Failure.KIND_CONFIG
            return self._fail(epoch, pb.Failure(kind=kind, message="There is no room."))
        self.has_used_gpu |= bool(load.slice.gpu)
        if problem := self.sets.load(load):
            return self._fail(epoch, pb.Failure(kind=pb.Failure.KIND_CONFIG, message=problem))
        weights_id, wanted = self.sets.in_memory[load.weights], without_files(load.slice)
        self._held = load.slice.rank, load.slice.size
        if load.distrusts_weights:
            self._cluster.seen["distrusted weights"] += 1
            self._host.memory.damaged_weights.discard(self._held)
            self._slice = None
        elif self._has_damaged_weights():
            self._check_soon()
        if self._slice:
            self._slice.threads = load.slice.threads
        if self._slice != wanted:
            for _ in range(self._host.load_parts):
                yield 0.1
                self.status.done += 1
            self._slice, self._cache, self._mirror = None, {}, Mirror()
            self._cluster.seen["loads ahead" if load.ahead else "loads"] += 1
            if self._host.fails_check and not load.slice.fallbacks and not load.ahead:
                self._update(epoch, phase=pb.PHASE_LOADED, failed_checks={"linear": "it is wrong"})
                return
            self._slice = wanted
        if load.tuning.may_time and (yield from self._choose(epoch, load.tuning)):
            return
        if load.ahead:
            self._update(epoch, phase=pb.PHASE_IDLE, prepared=load.ahead, weights_id=weights_id)
        elif epoch == self.status.epoch:
            self._group = self._cluster.group(epoch, load.slice.size)
            mirror = pb.MirrorStatus(id=self._host.memory.id, page_bytes=PAGE_BYTES, room_bytes=1000 * PAGE_BYTES)
            mirror.state_page_bytes = STATE_BYTES if self._cluster.is_hybrid else 0
            groups = [pb.CacheGroup(window=window) for window in self._cluster.windows]
            groups[-1].shape = int(self._cluster.layout == "shapes")
            self._update(
                epoch,
                phase=pb.PHASE_LOADED,
                block_bytes=PAGE_BYTES // load.slice.size,
                state_bytes=mirror.state_page_bytes // load.slice.size,
                max_blocks=blocks * len(self._cluster.windows),
                capacity_blocks=blocks * len(self._cluster.windows),
                cache_groups=groups,
                weights_id=weights_id,
                fallback_count=len(load.slice.fallbacks),
                has_drafter=bool(self._cluster.talent and load.slice.HasField("drafter")),
                head_blocks=head_blocks * len(self._cluster.windows),
                mirror=mirror if load.mirror_key else None,
            )

    def _choose(self, epoch, tuning):
        """Returns whether the job has failed."""
        host, findings = self._host, Findings(self._reporter, epoch)
        for path in sorted(host.bad_candidates.keys() - set(tuning.passed_over)):
            findings.trying(path)
            yield self.clock.rng.uniform(0, 2)
            if (kind := host.bad_candidates[path]) == "wrong":
                findings.passed_over(path, "it is wrong")
            elif (yield from self._suffer(epoch, kind)):
                return True
            findings.trying("")
        if open_cases := host.fastest.keys() - tuning.choices.keys():
            self._cluster.seen["timings"] += 1
            findings.spent_tuning(20)
            ranges = {case: [pb.ChosenRange(largest=8, candidate=host.fastest[case])] for case in open_cases}
            findings.chose({case: pb.Choice(ranges=each) for case, each in ranges.items()}, pb.Card())
        return False

    def verify(self, epoch, verify):
        problem = "" if self.sets.can_read(verify) else "its files have changed"
        if verify.number:
            self._update(epoch, verified=verify.number, files_problem=problem)

    def stage(self, epoch, stage):
        """New files take a while, during which steps go on."""

        def finish():
            if self._stage_number == stage.number and epoch == self.status.epoch:
                if is_new and (kind := self._host.spring("stage")):
                    return next(self._suffer(epoch, kind), None)
                self.status.staged.CopyFrom(self.sets.stage(stage))
                self._on_status()
            return None

        self._stage_number, is_new = stage.number, not all(each.identity.weights_id for each in stage.sets)
        if is_new:
            self.after(self.clock.rng.uniform(0.5, 1) * self._host.stage_s, finish)
        else:
            finish()

    def sleep(self, epoch, held_key):
        assert not self._group, "a rank was told to sleep in its group"
        if not (yield from self._suffer(epoch, self._host.spring("sleep"))):
            self._slice, self._cache, self._mirror, self.sets = None, {}, Mirror(), Sets(self._host)
            self._update(epoch, is_asleep=True)

    def join(self, epoch, join):
        self._mirror.carry_on(epoch.number, join.kept_epoch)
        self._host.joins.append(join)
        self._has_damaged_cache &= bool(join.kept_epoch)
        if join.may_time_group:
            choice = pb.Choice(ranges=[pb.ChosenRange(largest=8, candidate=f"rank {self.rank}'s")])
            Findings(self._reporter, epoch).chose_for_group(f"all_reduce {self._slice.size} ranks", choice)
        if join.num_blocks != self._num_blocks:
            self._cache, self._num_blocks = {}, join.num_blocks
        windows = self._cluster.windows
        # A join's trial steps may overwrite any state.
        self._states = States(join.num_states) if self._cluster.is_hybrid else None
        self._model = RunningModel(self._cache, len(self._slice.fallbacks), windows, self._states)
        self._model.ends_early, self._computing = not self._slice.gpu, None
        self.drafter = Drafter(self._cluster.talent, self._slice.drafter, self.clock.rng, self._cluster.seen)
        for step in warmup.join_steps(self._slice, join.num_blocks):
            PagedModel(self._cache).spoil(step)
        failed = yield from self._suffer(epoch, self._host.spring("join"))
        if not failed and (yield from self._collective(epoch)) != "raise":
            if join.mirror_pages:
                cluster, shares = self._cluster, split(self._cluster.kv_heads, self._slice.size)
                parts, turn = [shares[self.rank], shares[-1 - self.rank]], ALONE
                if cluster.layout == "latents":
                    parts, turn = [range(1)], Turn.of(self.rank, join.mirror_ids)
                where = self._cache, self._host.memory, parts, epoch.number
                self._copier = Copier(*where, self.clock.rng, cluster.seen, cluster.lag, cluster.skips, self._states)
                self._mirror.use(self._copier, turn)
            self._update(epoch, phase=pb.PHASE_READY)

    def step(self, step):
        if (yield from self._suffer(step.epoch, self._host.spring("step") or self._poison(step))):
            return
        if compile_s := self._host.compile_s:
            self._host.compile_s, self.status.compiling = 0, True
            yield compile_s
            self.status.compiling = False
        self._mirror.before(step)
        self._took_s = self._cluster.step_s * self._host.slowness("canary" if step.runs_canary else "step")
        self._took_s += self._cluster.token_s * len(step.token_ids) / 4
        self._took_s *= step.run.steps or 1
        yield self._took_s
        if step.runs_canary:
            self._answer_canary(step)
        elif step.awaits_masks and not self._slice.rank:
            self._unsampled = step
        else:
            yield from self._finish(step, None)

    def take_store_job(self, message):
        def answer(result):
            self._service.do(self._service.on_store_result, pb.StepResponse(epoch=message.epoch, store_result=result))

        if self._copier and message.epoch == self.status.epoch:
            self._cluster.store.run(message.store_job, self, self._copier, answer)

    def _answer_canary(self, step):
        """Its digest changes with all that a real one may change with."""
        own = self._slice
        setup = own.rank, own.size, sorted(own.fallbacks), self.machine.gpu_names.get(own.gpu), self._is_wrong()
        found = self.sets.in_memory.get(step.weights)
        assert found, "a canary names weights that the rank lacks"
        setup += (found,)
        digest = blake2b(repr(setup).encode(), digest_size=8).digest()
        self._cluster.seen["canaries"] += not own.rank
        self._mirror.after(step, [])
        if step.epoch == self.status.epoch:
            self.status.finished_step = step.step
        result = pb.StepResponse(epoch=step.epoch, step=step.step, canary_digest=digest, canary_s=self._took_s)
        self._mirror.report(result)
        self._service.do(self._service.on_step, result, step)

    def sample(self, masks):
        yield from self._finish(self._unsampled, masks)

    def _finish(self, step, masks):
        self._computing, self._result = (step, masks), None
        outcome = yield from self._collective(step.epoch)
        if not self._result:
            self._model.spoil(step)
        if outcome == "raise":
            return
        self._mirror.after(step, self._model.written)
        if step.epoch == self.status.epoch:
            self.status.finished_step = step.step
        if self.rank:
            result = pb.StepResponse(epoch=step.epoch, step=step.step)
        else:
            result = self._result if outcome == "sound" else garbage(step)
            self._cluster.garbage_results += outcome != "sound"
            if step.HasField("drafting") and outcome == "sound":
                batch = self._cluster.batches[step.epoch.number, step.step]
                result.drafts.CopyFrom(self.drafter.answer(step, batch, result.token_ids))
                yield result.drafts.seconds
        result.compute_s = 0 if self._slice.gpu else self._took_s
        self._mirror.report(result)
        self._service.do(self._service.on_step, result, step)

    def _close_mirror(self):
        if self._copier:
            self._copier.close()
        self._copier = None
        self._mirror.use(None)

    def _poison(self, step):
        if (flaw := self._host.flaw) and step.query_lens and flaw.strikes(step):
            self._cluster.record(flaw.kind, self._host, "step")
            return flaw.kind
        if self._cluster.poisons:
            lengths, new = array("i", step.context_lens), array("i", step.query_lens)
            later = max(step.run.steps - 1, 0)
            for index, seed in zip(array("i", step.sampled), array("Q", step.seeds), strict=True):
                poison = self._cluster.poisons.get(seed)
                if poison and poison.rank == self._slice.rank and lengths[index] + later >= poison.length:
                    # A good drafter may leave a sequence no step without guesses.
                    is_drafted = any(each.sequence == index and each.most_guesses for each in step.drafting.entries)
                    if poison.only_in_decode and new[index] > 1 and not is_drafted:
                        continue
                    self._cluster.record(poison.kind, self._host, "step")
                    return poison.kind
        return None

    def leave(self):
        if self._copier:
            self._copier.catch_up(self.clock.rng.randrange(2))
        self._close_mirror()
        yield 0.005
        while self._cluster.aborts_wait and self._group and self._group.has_hung_rank:
            yield 0.2
        if not (yield from self._suffer(None, self._host.spring("leave"))):
            self._group, self.status.collectives = None, 0
