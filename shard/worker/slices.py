"""How a worker gets its slice: from the weights that it has, from those that its service holds, or from the files."""

import functools
import gc
import json
from typing import NamedTuple

from phalanx.errors import ConfigError
from phalanx.host import held_weights
from phalanx.host.logs import log
from phalanx.host.pins import Stamp
from phalanx.kernels.checks.subject import Specimens
from phalanx.kernels.ops import Ops
from phalanx.kernels.tuned import KernelsUnavailable, TunedOps
from phalanx.kernels.tuning.workload import StepLimits
from phalanx.protos import shard_pb2 as pb
from phalanx.shard import models
from phalanx.shard.device import devices
from phalanx.shard.device.self_check import FailedChecks, check_kernels
from phalanx.shard.device.tuner import Tuner
from phalanx.shard.held import manifest
from phalanx.shard.held.chunks import CannotHoldError
from phalanx.shard.held.held_set import HeldSet, Provenance, chunk_source
from phalanx.shard.held.holding import Holding, code_digest, set_name
from phalanx.shard.held.packer import ChunkPacker
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.reporter import Findings, Reporter
from phalanx.shard.runner.drafting.draft_model import describe_draft_model, has_draft_model, naming_the_draft_model
from phalanx.shard.runner.runner import NO_HEAD_REMEDY, Runner
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.draft_source import DraftSource
from phalanx.shard.weights.quantization.scheme import read_scheme
from phalanx.shard.weights.source import Source
from phalanx.shard.worker import memory

REMEDY = "raise --tensor-parallel-size, or stop what else uses the device"
_IN_A_GROUP = pb.PHASE_LOADED, pb.PHASE_JOINING, pb.PHASE_READY
_DRAFT = "draft/"
"""Starts the names of a draft model's parts in a manifest."""


class _Built(NamedTuple):
    runner: Runner
    specimens: Specimens | None
    draft_specimens: Specimens | None


class SliceLoader:
    def __init__(self, reporter: Reporter, machine: pb.Machine) -> None:
        self.provenance = Provenance("", "", [], is_checked=False, fp8_inputs=False)
        """Of the last slice that was loaded."""
        self.gpu_free_bytes = 0
        self.has_optional_head = False
        """Whether the last slice has one. While it loads, whether its config announces one."""
        self._reporter, self._machine = reporter, machine
        self._holding: Holding | None = None
        self._epoch, self._origin = pb.Epoch(), pb.WEIGHTS_ORIGIN_UNSPECIFIED
        self._refusal = ""
        # Now, while the files are still those that this process has imported.
        code_digest()

    @property
    def damage(self) -> str:
        return holding.damage if (holding := self._holding) else ""

    @property
    def unheld_reason(self) -> str:
        return self._holding.problem if self._holding else self._refusal

    def origin(self, epoch: pb.Epoch) -> pb.WeightsOrigin:
        return self._origin if epoch == self._epoch else pb.WEIGHTS_ORIGIN_KEPT

    def is_current(self, epoch: pb.Epoch, load: pb.Load) -> bool:
        """Whether the last runner can go on, if its slice is the same. A new scheduler always gets a new runner."""
        is_same_model = load.identity.weights_id in ("", self.provenance.weights_id)
        return self._epoch.run_id == epoch.run_id and is_same_model and not (load.distrusts_weights or self.damage)

    def renew(self, load: pb.Load) -> None:
        """Ends each load that has passed its checks. Only now may other workers find the weights."""
        if self._holding:
            self._holding.renew(load)

    def report_damage(self) -> None:
        """From any thread. A worker in no group computes nothing, and its next load just reads the files."""
        with self._reporter.lock:
            if self.damage and self._reporter.status.phase in _IN_A_GROUP:
                failure = pb.Failure(kind=pb.Failure.KIND_DAMAGED_WEIGHTS, message=self.damage)
                self._reporter.fail(self._reporter.status.epoch, failure)

    def load(self, epoch: pb.Epoch, load: pb.Load) -> tuple[Runner, Tuner | None]:
        """The caller must have let go of the last runner. Raises FailedChecks if the slice needs more fallbacks."""
        wanted, self.has_optional_head = load.slice, False
        model = models.describe(wanted.config_json, wanted.model_impl)
        if model.foreign_config and wanted.deterministic:
            raise ConfigError("--deterministic cannot be kept: this model runs through transformers' code.")
        # What the config alone rules out is refused before any download.
        read_scheme(json.loads(wanted.config_json), wanted.quantization)
        if has_draft_model(wanted):
            describe_draft_model(wanted)
        elif wanted.drafter.is_head and not wanted.drafter.is_optional and isinstance(model.head, str):
            raise ConfigError(f"{model.head} {NO_HEAD_REMEDY}")
        self._refusal = ""
        self.has_optional_head = wanted.drafter.is_optional and not isinstance(model.head, str)
        try:
            if built := self._reuse(epoch, load, model):
                checks = load.self_check and not self.provenance.is_checked
            else:
                built, checks = self._read(load, model), load.self_check
                self._origin = pb.WEIGHTS_ORIGIN_FILES
            self._epoch, self.has_optional_head = epoch, bool(built.runner.optional_head_bytes)
            return built.runner, self._check(built, load, checks, Findings(self._reporter, epoch))
        except BaseException:
            self._let_go()
            raise

    def _reuse(self, epoch: pb.Epoch, load: pb.Load, model: Architecture) -> _Built | None:
        if self.damage:
            log.warning(f"Reading the weights again. {self.damage}")
        if not load.held_key or load.distrusts_weights:
            return None
        self._origin = pb.WEIGHTS_ORIGIN_KEPT
        if not self._suits(self._holding, load, self._epoch.run_id == epoch.run_id):
            self._let_go()
            self._holding, self._origin = Holding.fetch(load, self.report_damage), pb.WEIGHTS_ORIGIN_HELD
            if not self._suits(self._holding, load, is_of_this_run=False):
                return None
        assert self._holding
        held = self._holding.held
        try:
            with memory.explaining_shortage("the weights", REMEDY):
                built = self._from_held(held, load, model, self._open_ops(load, held.gpu_bytes))
        except CannotHoldError as error:
            log.warning(f"The held weights cannot be used: {error}")
            return None
        self.provenance = held.provenance
        return built

    @staticmethod
    def _suits(holding: Holding | None, load: pb.Load, is_of_this_run: bool) -> bool:
        if not holding or holding.damage or holding.name != set_name(load.slice):
            return False
        provenance, identity = holding.held.provenance, load.identity
        if identity.weights_id:
            return identity.weights_id == provenance.weights_id
        # A new scheduler may mean new files under the old name.
        is_same_text = provenance.settings_digest == identity.settings_digest
        if is_of_this_run or not is_same_text:
            return is_same_text
        if has_draft_model(load.slice) and not DraftSource(load.slice, identity).adopt(list(provenance.draft_stamps)):
            return False
        return Source(load.slice, identity).adopt(provenance.stamps)

    def _read(self, load: pb.Load, model: Architecture) -> _Built:
        wanted = load.slice
        self._let_go()
        if load.held_key:
            # Memory may not hold two sets. But in a load ahead, the rank's set may be that of the group that serves.
            is_stale = load.distrusts_weights or not load.ahead
            held_weights.drop(load.held_key, wanted.rank if is_stale else -1, wanted.gpu)
        self._check_fit(load, model)
        downloading, loading = (functools.partial(self._progress, p) for p in (pb.PHASE_DOWNLOADING, pb.PHASE_LOADING))
        draft_stamps: list[Stamp] = []

        def build(checkpoint: Checkpoint) -> tuple[_Built, ChunkPacker | None]:
            specimens = Specimens() if load.self_check or load.HasField("tuning") or load.held_key else None
            draft_specimens = None

            def build_draft(weights: Checkpoint) -> Specimens | None:
                runner.load_draft_model(weights, own := Specimens() if specimens else None)
                return own

            with memory.explaining_shortage("the weights", REMEDY):
                ops = self._open_ops(load)
                memory.check_room(ops.device, load)
                ops.home = packer = ChunkPacker(ops.device, chunk_source) if load.held_key else None
                runner = Runner(wanted, model, checkpoint, ops, specimens)
                if has_draft_model(wanted):
                    with naming_the_draft_model(wanted):
                        draft_source = DraftSource(wanted, load.identity, downloading, loading)
                        draft_specimens, _, draft_stamps[:] = draft_source.load(build_draft)
                ops.home = None
            if wanted.rank == 0:
                checkpoint.refuse_unread(takes_images=bool(wanted.image_settings))
            return _Built(runner, specimens, draft_specimens), packer

        # In a first load, ranks on other machines hash none of this machine's files, so this rank hashes the rest.
        digests_all = not load.identity.weights_id and 0 < load.local_ranks < wanted.size
        source = Source(wanted, load.identity, downloading, loading)
        (built, packer), weights_id, stamps = source.load(build, digests_all)
        fp8_inputs = isinstance(ops := built.runner.ops, TunedOps) and ops.fp8_inputs
        digest = load.identity.settings_digest
        self.provenance = Provenance(weights_id, digest, stamps, load.self_check, fp8_inputs, draft_stamps)
        with memory.explaining_shortage("the weights", REMEDY):
            return self._seal(built, packer, load, model) if packer else built

    def _check_fit(self, load: pb.Load, model: Architecture) -> None:
        try:
            memory.check_fit(load, model, self._machine, self.has_optional_head)
        except memory.NoRoomError:
            # The head is not at fault if the model does not fit alone either.
            if self.has_optional_head:
                self.has_optional_head = False
                memory.check_fit(load, model, self._machine)
                self.has_optional_head = True
            raise

    def _seal(self, built: _Built, packer: ChunkPacker, load: pb.Load, model: Architecture) -> _Built:
        """The writer builds its runner from the manifest too, so it has just what a replacement would have."""
        runner, ops = built.runner, built.runner.ops
        parts = runner.decoder.held_parts | {"tower": runner.images and runner.images.tower.answers}
        parts["specimens"] = built.specimens if isinstance(ops, TunedOps) else None
        unheld = runner.decoder.unheld_parts
        if draft := runner.draft_model:
            parts |= {_DRAFT + name: part for name, part in draft.decoder.held_parts.items()}
            parts[_DRAFT + "specimens"] = built.draft_specimens if isinstance(ops, TunedOps) else None
            unheld |= {_DRAFT + name: part for name, part in draft.decoder.unheld_parts.items()}
        try:
            description = manifest.describe(parts, packer, unheld)
            held = HeldSet.seal(packer, description, self.provenance, self._tick)
        except (CannotHoldError, OSError) as error:
            self._refusal = str(error)
            ops.held_bytes = sum(len(chunk.data) for chunk in packer.chunks if not chunk.data.is_cpu)
            return built
        self._holding = Holding(held, load, False, self.report_damage)
        return self._from_held(held, load, model, ops)

    @staticmethod
    def _from_held(held: HeldSet, load: pb.Load, model: Architecture, ops: Ops) -> _Built:
        parts, ops.held_bytes = held.open(ops.device), held.gpu_bytes
        if isinstance(ops, TunedOps):
            ops.fp8_inputs = held.provenance.fp8_inputs
        runner = Runner(load.slice, model, parts, ops)
        if has_draft_model(load.slice):
            runner.load_draft_model(parts.under(_DRAFT))
        if not (load.self_check or load.HasField("tuning")):
            return _Built(runner, None, None)
        return _Built(runner, parts.get("specimens"), parts.under(_DRAFT).get("specimens"))

    def _check(self, built: _Built, load: pb.Load, checks: bool, findings: Findings) -> Tuner | None:
        (runner, specimens, draft_specimens), wanted = built, load.slice
        if not isinstance(ops := runner.ops, TunedOps):
            return None
        failed, draft = ops.unbuilt, None
        if runner.draft_model and runner.proposer and draft_specimens:
            own, graph_tokens = runner.proposer.limits, max((size.tokens for size in runner.draft_sizes), default=0)
            limits = StepLimits(own.max_num_batched_tokens, own.max_num_seqs, own.max_model_len, graph_tokens)
            draft = runner.draft_model.decoder.subject(draft_specimens, wanted.vocab_size), limits
        if specimens and checks and not failed:
            with memory.explaining_shortage("the self-check", REMEDY):
                failed = check_kernels(ops, runner.decoder.subject(specimens, wanted.vocab_size), findings.checking)
                # After a failure the draft model has its turn in the next load, with the safe paths.
                if draft and not failed:
                    failed = check_kernels(ops, draft[0], findings.checking)
        # Triton does not say when a compilation has failed.
        self._reporter.set_compiling(False)
        if failed:
            raise FailedChecks(failed)
        if not (specimens and load.HasField("tuning")):
            return None
        subject = runner.decoder.subject(specimens, wanted.vocab_size)
        graph_tokens = max((size.tokens for size in runner.graph_sizes), default=0)
        return Tuner(ops, subject, wanted, self._machine, graph_tokens, runner.decoder.weight_bytes, draft)

    def _open_ops(self, load: pb.Load, held_bytes: int = 0) -> Ops:
        try:
            ops = devices.open_ops(load.slice, self._reporter.set_compiling)
        except KernelsUnavailable as error:
            raise FailedChecks({devices.WHOLE_BACK_END: str(error)}) from None
        # This process may hold an earlier slice's memory.
        gc.collect()
        memory.release(ops.device)
        self.gpu_free_bytes = memory.wait_for_release(ops.device, load.gpu_free_bytes, held_bytes)
        return ops

    def _let_go(self) -> None:
        if holding := self._holding:
            holding.stop()
            holding.held.close()
            self._holding = None

    def _progress(self, phase: pb.Phase, done: int, total: int) -> None:
        # Progress is reported in any epoch: if a load outlives its own epoch, the next epoch is waiting for it.
        with self._reporter.lock:
            if (status := self._reporter.status).phase in (pb.PHASE_DOWNLOADING, pb.PHASE_LOADING):
                status.phase, status.done, status.total = phase, done, total

    def _tick(self) -> None:
        status = self._reporter.status
        self._progress(pb.PHASE_LOADING, status.done + 1, status.total and status.total + 1)
