"""What a worker's compute thread does: load a slice, join a group, step, and leave."""

import contextlib
import functools
import gc
import json
import threading
from collections import deque

from phalanx.errors import ConfigError, first_line
from phalanx.host import mirror_memory
from phalanx.host.logs import log
from phalanx.host.pins import Stamp
from phalanx.kernels.checks.subject import Specimens
from phalanx.kernels.tuned import KernelsUnavailable, TunedOps
from phalanx.protos import MAX_BLOCKS
from phalanx.protos import shard_pb2 as pb
from phalanx.shard import models
from phalanx.shard.collectives import new_group
from phalanx.shard.collectives.group import Group, PeerLostError
from phalanx.shard.device import devices
from phalanx.shard.device.self_check import check_kernels, shorten
from phalanx.shard.device.tuner import Tuner
from phalanx.shard.mirror.cache_mirror import CacheMirror
from phalanx.shard.mirror.mirror import Turn
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.reporter import Findings, Reporter
from phalanx.shard.runner.launched import Launched
from phalanx.shard.runner.runner import MAX_LAUNCHED, Runner
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.quantization.scheme import read_scheme
from phalanx.shard.weights.source import Source
from phalanx.shard.worker import memory
from phalanx.shard.worker.headroom import Headroom
from phalanx.vision import SIDES

_MIRROR_WAIT_S = 2


class _FailedChecks(Exception):
    def __init__(self, reasons: dict[str, str]) -> None:
        self.reasons = reasons


class Rank:
    def __init__(self, reporter: Reporter) -> None:
        self.group: Group | None = None
        """Changed only under the reporter's lock, so that an abort cannot miss it."""
        self.machine = devices.describe_machine()
        self._reporter = reporter
        self._runner: Runner | None = None
        self._mirror: CacheMirror | None = None
        """`_mirror` is created and dropped together with `_runner`."""
        self._tuner: Tuner | None = None
        """`_tuner` holds some of the weights of `_runner`, so it is dropped with `_runner` too."""
        self._mirror_memory: mirror_memory.MirrorMemory | None = None
        """Held from a load until the group is left."""
        self._mirror_room_bytes = 0
        self._run_id = ""
        self._max_blocks = self._capacity_blocks = 0
        """`_max_blocks` is 0 until the cache of `_runner` has been sized."""
        self._gpu_free_bytes = 0
        self._weights_id = ""
        self._stamps: list[Stamp] = []
        """The stamps of the files that the runner was loaded from."""
        self.headroom: Headroom | None = None
        """Set from a join until the group is left."""
        self.launched: deque[Launched] = deque()
        """The steps that have not been answered. While there are any, `answer` must be called."""

    def warm(self, model_type: str) -> None:
        # Any error here comes up again in a load, which reports it.
        with contextlib.suppress(Exception):
            SIDES[model_type].import_tower()

    def verify(self, epoch: pb.Epoch, verify: pb.Verify) -> None:
        """Checks the files on another thread, because that may read the whole checkpoint while this worker serves."""
        source, stamps = Source(verify.slice, verify.identity), self._stamps

        def run() -> None:
            problem = ""
            try:
                source.verify(stamps) if verify.number else source.prepare()
            except Exception as error:
                log.debug("Could not verify the weights", problem=(problem := first_line(error)))
            if verify.number:
                self._reporter.update(epoch, verified=verify.number, files_problem=shorten(problem))

        threading.Thread(target=run, name="verify", daemon=True).start()

    def load(self, epoch: pb.Epoch, load: pb.Load) -> None:
        # A second load in one epoch finds the group of the first, which nobody has joined.
        if self.group:
            self.leave()
        self._mirror_memory = mirror_memory.fetch(load.mirror_key, _MIRROR_WAIT_S) if load.mirror_key else None
        try:
            self._load(epoch, load)
        finally:
            if not self.group:
                self._release_mirror()

    def _load(self, epoch: pb.Epoch, load: pb.Load) -> None:
        try:
            self._hold_slice(epoch, load)
        except _FailedChecks as failed:
            if not load.ahead:
                reasons = {path: shorten(reason) for path, reason in failed.reasons.items()}
                count = len(load.slice.fallbacks)
                self._reporter.update(epoch, phase=pb.PHASE_LOADED, fallback_count=count, failed_checks=reasons)
                return
        except memory.NoRoomError:
            # The slices of the present group may be in the way.
            if not load.ahead:
                raise
        if load.ahead:
            weights_id = self._weights_id if self._runner else ""
            self._reporter.update(epoch, phase=pb.PHASE_IDLE, prepared=load.ahead, weights_id=weights_id)
            return
        assert self._runner
        if Findings(self._reporter, epoch).is_over:
            return
        if not self._max_blocks:
            self._size_cache(self._runner, load)
        plan = self._runner.decoder.cache_plan
        group = new_group(load.transport, self._runner.ops, load.slice.rank, load.peers)
        with self._reporter.lock:
            if epoch != self._reporter.status.epoch:
                group.close()
                return
            self.group = group
            # An update appends to a repeated field, and a second load in one epoch has the same groups as the first.
            kinds = () if self._reporter.status.cache_groups else zip(plan.windows, plan.shape_numbers, strict=True)
        mirror = None
        if self._mirror and (held := self._mirror_memory):
            mirror = pb.MirrorStatus(id=held.id, page_bytes=plan.page_bytes, room_bytes=self._mirror_room_bytes)
            mirror.state_page_bytes = sum(spec.page_bytes for spec in self._runner.decoder.state_specs.values())
        self._reporter.update(
            epoch,
            phase=pb.PHASE_LOADED,
            mirror=mirror,
            cache_groups=[pb.CacheGroup(window=window, shape=shape) for window, shape in kinds],
            max_blocks=self._max_blocks,
            block_bytes=plan.block_bytes,
            state_bytes=self._runner.state_bytes,
            fallback_count=len(load.slice.fallbacks),
            capacity_blocks=self._capacity_blocks,
            gpu_free_bytes=self._gpu_free_bytes,
            kernels=self._runner.ops.name,
            uses_transformers=bool(self._runner.decoder.model.foreign_config),
            has_inexact_fallback=bool(set(load.slice.fallbacks).difference(TunedOps.exact_paths)),
            weights_id=self._weights_id,
            weight_bytes=self._runner.decoder.weight_bytes,
            rendezvous=group.open() if group.rank == 0 else "",
        )

    def join(self, epoch: pb.Epoch, join: pb.Join) -> None:
        assert self._runner and self.group
        # This comes first, because a join that fails later may already have replaced the cache.
        if self._mirror:
            self._mirror.carry_on(epoch.number, join.kept_epoch)
        if self._tuner:
            self._tuner.adopt(join.tuning, Findings(self._reporter, epoch))
        self.group.join(join.rendezvous)
        with memory.explaining_shortage("a step", "lower --gpu-memory-utilization or --kv-cache-memory-bytes"):
            findings = Findings(self._reporter, epoch)
            # A group that does without our kernels does without those for collectives too.
            if isinstance(self._runner.ops, TunedOps):
                self.group.choose(self._runner.ops.activation_dtype, join, findings)
            self._runner.join(self.group, join.num_blocks, join.graphs, findings, join.num_states)
        cache, states = self._runner.cache, self._runner.states
        assert cache
        if join.mirror_pages:
            assert self._mirror and self._mirror_memory
            turn = Turn.of(self.group.rank, join.mirror_ids)
            self._mirror.open(self._mirror_memory, epoch.number, cache, self._show_progress, states, turn)
        self.headroom = Headroom(epoch, join, cache, self._mirror, states)
        self._reporter.update(epoch, phase=pb.PHASE_READY, lacks_graphs=self._runner.lacks_graphs)

    def step(self, step: pb.StepRequest) -> None:
        """Returns once the step is queued, so that the next can be queued behind it and the device never idles."""
        assert self._runner
        if len(self.launched) == MAX_LAUNCHED:
            self.launched[0].wait()
        self.answer()
        if self._mirror:
            self._mirror.before(step)
        self.launched.append(launched := self._runner.launch(step, self._show_progress))
        if self._mirror:
            self._mirror.after(step, launched.slots)
        self.answer()
        if self.headroom:
            self.headroom.on_step(launched.slots)
            if step.state_sources:
                self.headroom.on_states(step)

    def sample(self, masks: pb.Masks) -> None:
        """Finishes the last step, which awaits its masks."""
        assert self._runner
        self._runner.sample(self.launched[-1], masks)
        self.answer()

    def answer(self) -> None:
        while self.launched and (response := self.launched[0].read()) is not None:
            self.launched.popleft()
            if self._mirror:
                self._mirror.report(response)
            self._reporter.send_step(response)

    def leave(self) -> None:
        """Drops an aborted group. Returning means that the device is idle and works."""
        self.headroom = None
        self._release_mirror()
        if self._runner and self.group:
            self.launched.clear()
            # Captures go first: they hold the group's buffers, and NCCL's abort waits for them.
            self._runner.leave()
            self.group.close()
            devices.check(self._runner.ops.device)
            memory.release(self._runner.ops.device)
        with self._reporter.lock:
            self.group = None

    @staticmethod
    def failure_kind(error: Exception) -> pb.Failure.Kind:
        if devices.is_sticky(error):
            return pb.Failure.KIND_DEVICE
        if isinstance(error, ConfigError):
            return pb.Failure.KIND_CONFIG
        return pb.Failure.KIND_PEER_LOST if isinstance(error, PeerLostError) else pb.Failure.KIND_EXCEPTION

    def _show_progress(self) -> None:
        """A long restore or encoding can be aborted, and shows the watchdog that it moves."""
        assert self.group
        self.group.check()
        with self._reporter.lock:
            self._reporter.status.done += 1

    def _release_mirror(self) -> None:
        """Closing the files tells other ranks that this one will write no more, so the copier must stop first."""
        if self._mirror:
            self._mirror.close()
        if self._mirror_memory:
            self._mirror_memory.close()
            self._mirror_memory = None

    def _hold_slice(self, epoch: pb.Epoch, load: pb.Load) -> None:
        if self._runner:
            # The thread count changes when a peer joins or leaves this machine, which is no reason to load again.
            self._runner.slice.threads = load.slice.threads
            devices.set_threads(self._runner.ops, load.slice.threads)
        # A new scheduler may mean new files under the old name.
        is_same_model = self._run_id == epoch.run_id and load.identity.weights_id in ("", self._weights_id)
        if not (self._runner and self._runner.slice == load.slice and is_same_model):
            self._replace_slice(epoch, load)
        assert self._runner
        findings = Findings(self._reporter, epoch)
        if self._tuner:
            # An abort ends the choosing early, and the next load goes on with it.
            self._tuner.prepare(load.tuning, findings)
            self._reporter.set_compiling(False)
        # Profiling a GPU takes a step, so it is done early. A CPU's cache is sized later, once its neighbours load.
        if load.slice.gpu and not self._max_blocks and not (load.tuning.may_time and findings.is_over):
            self._size_cache(self._runner, load)

    def _replace_slice(self, epoch: pb.Epoch, load: pb.Load) -> None:
        if self._runner and self._runner.slice.gpu == load.slice.gpu:
            # No dead worker holds this GPU's memory, and what this process has kept of it will not come back.
            load.gpu_free_bytes = 0
        self._runner = self._mirror = self._tuner = None
        self._max_blocks = 0
        self._runner, self._run_id = self._new_runner(load, Findings(self._reporter, epoch)), epoch.run_id

    def _new_runner(self, load: pb.Load, findings: Findings) -> Runner:
        def progress(phase: pb.Phase, done: int, total: int) -> None:
            # Progress is reported in any epoch: if a load outlives its own epoch, the next epoch is waiting for it.
            with self._reporter.lock:
                if (status := self._reporter.status).phase in (pb.PHASE_DOWNLOADING, pb.PHASE_LOADING):
                    status.phase, status.done, status.total = phase, done, total

        wanted = load.slice
        model = models.describe(wanted.config_json, wanted.model_impl)
        if model.foreign_config and wanted.deterministic:
            raise ConfigError("--deterministic cannot be kept: this model runs through transformers' code.")
        # What the config alone rules out is refused before any download.
        read_scheme(json.loads(wanted.config_json), wanted.quantization)
        memory.check_fit(load, model, self.machine)
        downloading, loading = (functools.partial(progress, p) for p in (pb.PHASE_DOWNLOADING, pb.PHASE_LOADING))
        remedy = "raise --tensor-parallel-size, or stop what else uses the device"

        def build(checkpoint: Checkpoint) -> tuple[Runner, Specimens | None]:
            specimens = Specimens() if load.self_check or load.HasField("tuning") else None
            with memory.explaining_shortage("the weights", remedy):
                runner = self._build_runner(load, model, checkpoint, specimens)
            if wanted.rank == 0:
                checkpoint.refuse_unread(takes_images=bool(wanted.image_settings))
            return runner, specimens

        # In a first load, ranks on other machines hash none of this machine's files, so this rank hashes the rest.
        digests_all = not load.identity.weights_id and 0 < load.local_ranks < wanted.size
        source = Source(wanted, load.identity, downloading, loading)
        (runner, specimens), self._weights_id, self._stamps = source.load(build, digests_all)
        ops = runner.ops
        if isinstance(ops, TunedOps):
            failed = ops.unbuilt
            if specimens and load.self_check and not failed:
                with memory.explaining_shortage("the self-check", remedy):
                    failed = check_kernels(ops, runner.decoder.subject(specimens, wanted.vocab_size), findings.checking)
            # Triton does not say when a compilation has failed.
            self._reporter.set_compiling(False)
            if failed:
                raise _FailedChecks(failed)
            if specimens and load.HasField("tuning"):
                subject = runner.decoder.subject(specimens, wanted.vocab_size)
                graph_tokens = max((size.tokens for size in runner.graph_sizes), default=0)
                self._tuner = Tuner(ops, subject, wanted, self.machine, graph_tokens, runner.decoder.weight_bytes)
        return runner

    def _build_runner(
        self, load: pb.Load, model: Architecture, checkpoint: Checkpoint, specimens: Specimens | None
    ) -> Runner:
        try:
            ops = devices.open_ops(load.slice, self._reporter.set_compiling)
        except KernelsUnavailable as error:
            raise _FailedChecks({devices.WHOLE_BACK_END: str(error)}) from None
        # This process may hold an earlier slice's memory.
        self._mirror = None
        gc.collect()
        memory.release(ops.device)
        self._gpu_free_bytes = memory.wait_for_release(ops.device, load.gpu_free_bytes)
        memory.check_room(ops.device, load)
        runner = Runner(load.slice, model, checkpoint, ops, specimens)
        if load.mirror_key:
            self._mirror = CacheMirror(ops, runner.decoder.cache_plan, load.slice.max_num_batched_tokens)
        return runner

    def _size_cache(self, runner: Runner, load: pb.Load) -> None:
        ops = runner.ops
        block_bytes = runner.decoder.cache_plan.block_bytes
        cache_bytes = memory.cache_bytes(runner, load)
        mirrored = self._mirror_memory.committed_bytes if self._mirror_memory else 0
        capacity_bytes = cache_bytes + memory.spare_bytes(ops.device, load, cache_bytes, mirrored)
        self._mirror_room_bytes = memory.mirror_bytes(ops.device, load, cache_bytes)
        self._max_blocks = min(cache_bytes // block_bytes, MAX_BLOCKS)
        self._capacity_blocks = min(capacity_bytes // block_bytes, MAX_BLOCKS)
        if not self._max_blocks:
            raise ConfigError(f"One KV block takes {block_bytes:,} bytes; raise --kv-cache-memory-bytes.")
