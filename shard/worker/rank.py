"""What a worker's compute thread does: load a slice, join a group, step, and leave."""

import contextlib
import threading
from collections import deque
from collections.abc import Sequence

from phalanx.errors import ConfigError, first_line
from phalanx.host import held_weights, mirror_memory
from phalanx.host.logs import log
from phalanx.host.pins import Stamp
from phalanx.kernels.tuned import TunedOps
from phalanx.protos import MAX_BLOCKS
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives import new_group
from phalanx.shard.collectives.group import Group, PeerLostError
from phalanx.shard.device import devices
from phalanx.shard.device.self_check import FailedChecks, shorten
from phalanx.shard.device.tuner import Tuner
from phalanx.shard.mirror.cache_mirror import CacheMirror
from phalanx.shard.mirror.mirror import Turn
from phalanx.shard.reporter import Findings, Reporter
from phalanx.shard.runner.drafting.draft_model import has_draft_model, naming_the_draft_model
from phalanx.shard.runner.drafting.drafter import DrafterError
from phalanx.shard.runner.launched import Launched
from phalanx.shard.runner.runner import MAX_LAUNCHED, Runner
from phalanx.shard.weights.draft_source import DraftSource
from phalanx.shard.weights.source import Source
from phalanx.shard.worker import memory
from phalanx.shard.worker.cache_scan import CacheScan, DamagedCacheError
from phalanx.shard.worker.headroom import Headroom
from phalanx.shard.worker.slices import REMEDY, SliceLoader
from phalanx.shard.worker.stager import Stager
from phalanx.vision import SIDES

_MIRROR_WAIT_S = 2


class Rank:
    def __init__(self, reporter: Reporter) -> None:
        self.group: Group | None = None
        """Changed only under the reporter's lock, so that an abort cannot miss it."""
        self.machine = devices.describe_machine()
        self._reporter = reporter
        self._slices = SliceLoader(reporter, self.machine)
        self._runner: Runner | None = None
        self._mirror: CacheMirror | None = None
        """`_mirror` is created and dropped together with `_runner`."""
        self._tuner: Tuner | None = None
        """`_tuner` holds some of the weights of `_runner`, so it is dropped with `_runner` too."""
        self._mirror_memory: mirror_memory.MirrorMemory | None = None
        """Held from a load until the group is left."""
        self._mirror_room_bytes = 0
        self._max_blocks = self._capacity_blocks = self._head_blocks = 0
        """`_max_blocks` is 0 until the cache of `_runner` has been sized."""
        self.headroom: Headroom | None = None
        """Set from a join until the group is left."""
        self.scan: CacheScan | None = None
        """Set like `headroom`, if the cache is mirrored and checked."""
        self.stager: Stager | None = None
        """While there is one, `advance_staging` must be called whenever no step is in flight."""
        self._check_interval_s = 0.0
        self.launched: deque[Launched] = deque()
        """The steps that have not been answered. While there are any, `answer` must be called."""

    def warm(self, model_type: str) -> None:
        # Any error here comes up again in a load, which reports it.
        with contextlib.suppress(Exception):
            SIDES[model_type].import_tower()

    def verify(self, epoch: pb.Epoch, verify: pb.Verify) -> None:
        """Checks the files on another thread, because that may read the whole checkpoint while this worker serves."""
        sets = [(verify.slice, verify.identity), *((each.files, each.identity) for each in verify.other_sets)]
        provenances = [self._slices.provenance(identity.weights_id) for _, identity in sets]

        def check(source: Source, stamps: Sequence[Stamp]) -> None:
            source.verify(list(stamps)) if verify.number else source.prepare()

        def run() -> None:
            problem = ""
            try:
                for (wanted, identity), provenance in zip(sets, provenances, strict=True):
                    check(Source(wanted, identity), provenance.stamps if provenance else ())
                    if has_draft_model(wanted):
                        with naming_the_draft_model(wanted):
                            check(DraftSource(wanted, identity), provenance.draft_stamps if provenance else ())
            except Exception as error:
                log.debug("Could not verify the weights", problem=(problem := first_line(error)))
            if verify.number:
                self._reporter.update(epoch, verified=verify.number, files_problem=shorten(problem))

        threading.Thread(target=run, name="verify", daemon=True).start()

    def stage(self, epoch: pb.Epoch, stage: pb.Stage) -> None:
        """The work begins later, because a step in flight may await masks that are queued behind this command."""
        self._stop_staging()
        runner = self._runner if self.group else None
        self.stager = Stager(epoch, stage, self._reporter, self._slices, runner, lambda: self._free_others(stage))

    def advance_staging(self) -> None:
        stager, is_left = self.stager, False
        try:
            is_left = bool(stager and not Findings(self._reporter, stager.epoch).is_over and stager.advance())
        finally:
            if not is_left:
                self._stop_staging()

    def sleep(self, epoch: pb.Epoch, held_key: bytes) -> None:
        self.leave()
        self._drop_slice()
        self._slices.let_go()
        held_weights.drop_all(held_key)
        memory.give_back()
        self._reporter.update(epoch, is_asleep=True)

    def load(self, epoch: pb.Epoch, load: pb.Load) -> None:
        self._stop_staging()
        self._check_interval_s = load.check_interval_s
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
        except FailedChecks as failed:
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
            weights_id = self._slices.of(load.weights).provenance.weights_id if self._runner else ""
            self._reporter.update(epoch, phase=pb.PHASE_IDLE, prepared=load.ahead, weights_id=weights_id)
            return
        assert self._runner
        if Findings(self._reporter, epoch).is_over:
            return
        if self._is_unsized:
            self._size_cache(self._runner, load)
        loaded, plan = self._slices.of(load.weights), self._runner.decoder.cache_plan
        group = new_group(load.transport, self._runner.ops, load.slice.rank, load.peers)
        with self._reporter.lock:
            if epoch != self._reporter.status.epoch:
                group.close()
                return
            self.group = group
            # An update appends to a repeated field, and a second load in one epoch has the same groups as the first.
            kinds = () if self._reporter.status.cache_groups else zip(plan.windows, plan.shape_numbers, strict=True)
            self._reporter.status.ClearField("adaptable")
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
            gpu_free_bytes=self._slices.gpu_free_bytes,
            kernels=self._runner.ops.name,
            uses_transformers=bool(self._runner.decoder.model.foreign_config),
            has_inexact_fallback=bool(set(load.slice.fallbacks).difference(TunedOps.exact_paths)),
            weights_id=loaded.provenance.weights_id,
            weights_origin=self._slices.origin(epoch, load.weights),
            unheld_reason=shorten(loaded.unheld_reason),
            adaptable=self._runner.adaptable,
            is_encoder=self._runner.is_encoder,
            weight_bytes=self._runner.weight_bytes,
            has_drafter=self._runner.proposer is not None,
            lane_bytes=self._runner.lane_bytes,
            head_bytes=self._runner.optional_head_bytes,
            head_blocks=self._head_blocks,
            rendezvous=group.open() if group.rank == 0 else "",
        )
        # The scrubber reports nothing while a rank loads.
        self._slices.report_damage()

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
        if join.mirror_pages:
            assert cache and self._mirror and self._mirror_memory
            turn = Turn.of(self.group.rank, join.mirror_ids)
            self._mirror.open(self._mirror_memory, epoch.number, cache, self._show_progress, states, turn)
            if join.HasField("store"):
                self._mirror.open_store(join.store, epoch, self._reporter.send_store_result)
            if self._check_interval_s:
                self.scan = CacheScan(epoch, self._mirror, self._check_interval_s)
        self.headroom = Headroom(epoch, join, cache, self._mirror, states) if cache else None
        lacks_graphs, digests = self._runner.lacks_graphs, self._runner.adapter_digests
        self._reporter.update(epoch, phase=pb.PHASE_READY, lacks_graphs=lacks_graphs, adapter_digests=digests)

    def step(self, step: pb.StepRequest) -> None:
        """Returns once the step is queued, so that the next can be queued behind it and the device never idles."""
        assert self._runner
        if self.stager and self.stager.is_due:
            while self.launched:
                self.launched[0].wait()
                self.answer()
            self.advance_staging()
        if self.launched and step.HasField("drafting"):
            # Drafting waits for this step's samples. Those may wait for masks, which need the earlier steps' answers.
            self.launched[-1].wait()
        elif len(self.launched) == MAX_LAUNCHED:
            self.launched[0].wait()
        self.answer()
        if self._mirror:
            self._mirror.before(step)
        # Launching a run takes a while, and a step that the device finishes meanwhile must not wait for that.
        self.launched.append(launched := self._runner.launch(step, self._show_progress, self.answer))
        if self._mirror:
            self._mirror.after(step, launched.slots)
        self.answer()
        if self.headroom:
            self.headroom.on_step(launched.slots)
            if step.state_sources:
                self.headroom.on_states(step)
        if self.scan:
            self.scan.on_step(step.block_tables, launched.tables)

    def sample(self, masks: pb.Masks) -> None:
        """Finishes the last step, which awaits its masks."""
        assert self._runner
        self._runner.sample(self.launched[-1], masks)
        self.answer()

    def take_store_job(self, request: pb.StepRequest) -> None:
        """For the thread that reads commands."""
        if mirror := self._mirror:
            mirror.take_store_job(request)

    def answer(self) -> None:
        while self.launched and (response := self.launched[0].read()) is not None:
            self.launched.popleft()
            if self._mirror:
                self._mirror.report(response)
            self._reporter.send_step(response)

    def leave(self) -> None:
        """Drops an aborted group. Returning means that the device is idle and works."""
        self.headroom = self.scan = None
        self._stop_staging()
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

    def failure_kind(self, error: Exception) -> pb.Failure.Kind:
        if devices.is_sticky(error):
            return pb.Failure.KIND_DEVICE
        if isinstance(error, DamagedCacheError):
            return pb.Failure.KIND_DAMAGED_CACHE
        if self._slices.has_optional_head and isinstance(error, devices.ShortageError | DrafterError):
            return pb.Failure.KIND_OPTIONAL_HEAD
        if isinstance(error, ConfigError):
            return pb.Failure.KIND_CONFIG
        return pb.Failure.KIND_PEER_LOST if isinstance(error, PeerLostError) else pb.Failure.KIND_EXCEPTION

    @property
    def _is_unsized(self) -> bool:
        return bool(self._runner and not self._runner.is_encoder and not self._max_blocks)

    def _stop_staging(self) -> None:
        if stager := self.stager:
            self.stager = None
            stager.call_off()

    def _free_others(self, stage: pb.Stage) -> None:
        """Frees the sets that the Stage does not name. A shard in no group keeps the others for a later Load."""
        named, runner = {each.number for each in stage.sets}, self._runner
        if runner and not (self.group or named & runner.weights.keys()):
            del runner
            self._drop_slice()
            self._slices.let_go()
            memory.give_back()
        elif runner and runner.weights.keys() - named:
            self._slices.keep_only(named, runner, self._tuner)
        if not self.group:
            # Only older sets, since a standby that was frozen may get this Stage after the ranks have had later ones.
            held_weights.drop_older(self._slices.last_load.held_key, min(named, default=0))

    def _drop_slice(self) -> None:
        self._runner = self._mirror = self._tuner = None
        self._max_blocks = 0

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
        if load.held_key and not load.ahead:
            held_weights.keep_only(load.held_key, load.nearby_ranks)
        if not (self._runner and self._slices.is_current(epoch, load, self._runner)):
            self._replace_slice(epoch, load)
        self._slices.of(load.weights).renew(load)
        assert self._runner
        findings = Findings(self._reporter, epoch)
        if self._tuner:
            # An abort ends the choosing early, and the next load goes on with it.
            self._tuner.prepare(load.tuning, findings)
            self._reporter.set_compiling(False)
        # Profiling a GPU takes a step, so it is done early. A CPU's cache is sized later, once its neighbours load.
        if load.slice.gpu and self._is_unsized and not (load.tuning.may_time and findings.is_over):
            self._size_cache(self._runner, load)
        # A second set comes after the profile, because it takes none of the cache's room.
        self._slices.complete(load, self._runner, self._tuner)

    def _replace_slice(self, epoch: pb.Epoch, load: pb.Load) -> None:
        if self._runner and self._runner.slice.gpu == load.slice.gpu:
            # No dead worker holds this GPU's memory, and what this process has kept of it will not come back.
            load.gpu_free_bytes = 0
        self._drop_slice()
        runner, tuner = self._slices.load(epoch, load)
        if load.mirror_key and not runner.is_encoder:
            with memory.explaining_shortage("the weights", REMEDY):
                self._mirror = CacheMirror(runner.ops, runner.decoder.cache_plan, load.slice.max_num_batched_tokens)
        self._runner, self._tuner = runner, tuner

    def _size_cache(self, runner: Runner, load: pb.Load) -> None:
        ops = runner.ops
        block_bytes = runner.decoder.cache_plan.block_bytes
        cache_bytes = memory.cache_bytes(runner, load)
        mirrored = self._mirror_memory.committed_bytes if self._mirror_memory else 0
        capacity_bytes = cache_bytes + memory.spare_bytes(ops.device, load, cache_bytes, mirrored, ops.held_bytes)
        self._mirror_room_bytes = memory.mirror_bytes(ops.device, load, cache_bytes)
        self._max_blocks = min(cache_bytes // block_bytes, MAX_BLOCKS)
        self._capacity_blocks = min(capacity_bytes // block_bytes, MAX_BLOCKS)
        self._head_blocks = min(memory.bytes_lost_to_head(runner, load, cache_bytes) // block_bytes, MAX_BLOCKS)
        if not self._max_blocks:
            raise ConfigError(f"One KV block takes {block_bytes:,} bytes; raise --kv-cache-memory-bytes.")
