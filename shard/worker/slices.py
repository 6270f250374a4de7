"""A worker's slice of the model: its back end, its one or two sets of weights, and the check of its kernels."""

import functools
import gc
import json
from collections.abc import Collection

from phalanx.errors import ConfigError
from phalanx.host import held_weights
from phalanx.host.logs import log
from phalanx.kernels.checks.subject import Subject
from phalanx.kernels.ops import Ops
from phalanx.kernels.tuned import KernelsUnavailable, TunedOps
from phalanx.kernels.tuning.workload import StepLimits
from phalanx.protos import shard_pb2 as pb
from phalanx.shard import models
from phalanx.shard.device import devices
from phalanx.shard.device.self_check import FailedChecks, check_kernels
from phalanx.shard.device.tuner import Tuner
from phalanx.shard.held.chunks import CannotHoldError
from phalanx.shard.held.held_set import Provenance
from phalanx.shard.held.holding import code_digest
from phalanx.shard.models.architecture import Architecture
from phalanx.shard.reporter import Findings, Reporter
from phalanx.shard.runner.drafting.draft_model import describe_draft_model, has_draft_model
from phalanx.shard.runner.loaded_weights import LoadedWeights
from phalanx.shard.runner.runner import NO_HEAD_REMEDY, Runner
from phalanx.shard.weights.quantization.scheme import read_scheme
from phalanx.shard.worker import memory
from phalanx.shard.worker.set_loader import FILE_FIELDS, SetLoader, load_of

REMEDY = "raise --tensor-parallel-size, or stop what else uses the device"
_IN_A_GROUP = pb.PHASE_LOADED, pb.PHASE_JOINING, pb.PHASE_READY


def describe(wanted: pb.Slice) -> Architecture:
    return models.describe(wanted.config_json, wanted.model_impl, pools=bool(wanted.pooling_json))


class SliceLoader:
    def __init__(self, reporter: Reporter, machine: pb.Machine) -> None:
        self.last_load = pb.Load()
        """An update loads its set in the same way."""
        self.gpu_free_bytes = 0
        self.has_optional_head = False
        """Whether the last slice has one. While it loads, whether its config announces one."""
        self._reporter, self._machine = reporter, machine
        self._sets: dict[int, SetLoader] = {}
        """By number. It is replaced and never changed, because the scrubbers' threads read it."""
        self._epoch = pb.Epoch()
        # Now, while the files are still those that this process has imported.
        code_digest()

    @property
    def damage(self) -> str:
        return next(filter(None, (each.damage for each in self._sets.values())), "")

    def of(self, number: int) -> SetLoader:
        return self._sets[number]

    def provenance(self, weights_id: str) -> Provenance | None:
        found = (each.provenance for each in self._sets.values())
        return next((each for each in found if weights_id in ("", each.weights_id)), None)

    def origin(self, epoch: pb.Epoch, number: int) -> pb.WeightsOrigin:
        return self._sets[number].origin if epoch == self._epoch else pb.WEIGHTS_ORIGIN_KEPT

    def is_current(self, epoch: pb.Epoch, load: pb.Load, runner: Runner) -> bool:
        """Whether the last runner can go on. A new scheduler always gets a new runner."""
        if self._epoch.run_id != epoch.run_id or load.distrusts_weights or self.damage:
            return False
        has_set = load.weights in runner.weights and self._sets[load.weights].is_for(load)
        return has_set and _without_files(runner.slice) == _without_files(load.slice)

    def report_damage(self) -> None:
        """From any thread. A worker in no group computes nothing, and its next load just reads the files."""
        with self._reporter.lock:
            if self.damage and self._reporter.status.phase in _IN_A_GROUP:
                failure = pb.Failure(kind=pb.Failure.KIND_DAMAGED_WEIGHTS, message=self.damage)
                self._reporter.fail(self._reporter.status.epoch, failure)

    def load(self, epoch: pb.Epoch, load: pb.Load) -> tuple[Runner, Tuner | None]:
        """Makes a runner with the load's first set. The caller must have let go of the last runner.

        Raises FailedChecks if the slice needs more fallbacks.
        """
        wanted, self.has_optional_head = load.slice, False
        model = describe(wanted)
        if model.foreign_config and wanted.deterministic:
            raise ConfigError("--deterministic cannot be kept: this model runs through transformers' code.")
        # What the config alone rules out is refused before any download.
        read_scheme(json.loads(wanted.config_json), wanted.quantization)
        if has_draft_model(wanted):
            describe_draft_model(wanted)
        elif wanted.drafter.is_head and not wanted.drafter.is_optional and isinstance(model.head, str):
            raise ConfigError(f"{model.head} {NO_HEAD_REMEDY}")
        self.has_optional_head = wanted.drafter.is_optional and not isinstance(model.head, str)
        try:
            self._find_sets(load, model, self._epoch.run_id == epoch.run_id)
            if not (first := self._sets[load.weights]).is_sealed:
                self._check_fit(load, model)
            with memory.explaining_shortage("the weights", REMEDY):
                ops = self._open_ops(load)
                runner = Runner(wanted, model, self._obtain(first, load, ops), ops, number=load.weights)
            ops.held_bytes = first.gpu_bytes
            self._epoch, self.has_optional_head = epoch, bool(runner.optional_head_bytes)
            checks = load.self_check and (first.origin == pb.WEIGHTS_ORIGIN_FILES or not first.provenance.is_checked)
            return runner, self._check(runner, load, checks, Findings(self._reporter, epoch))
        except BaseException:
            self.let_go()
            raise

    def complete(self, load: pb.Load, runner: Runner, tuner: Tuner | None) -> None:
        """Ends each load. The runner then has just the sets that the load names."""
        self.last_load, loads = load, _loads(load)
        if self._sets.keys() - loads.keys():
            self.keep_only(loads, runner, tuner)
        for number, own in loads.items():
            if number not in runner.weights:
                if not (loader := self._sets.get(number)):
                    loader = SetLoader(own, runner.decoder.model, self.report_damage)
                    loader.find(None, is_of_this_run=True)
                with memory.explaining_shortage("two sets of weights", REMEDY):
                    self.add(number, loader, self._obtain(loader, own, runner.ops), runner)
            if number != load.weights:
                self._sets[number].renew(own)

    def add(self, number: int, loader: SetLoader, weights: LoadedWeights, runner: Runner) -> None:
        runner.add_weights(number, weights)
        self._sets = self._sets | {number: loader}
        runner.ops.held_bytes = sum(each.gpu_bytes for each in self._sets.values())

    def keep_only(self, numbers: Collection[int], runner: Runner, tuner: Tuner | None) -> None:
        """Frees the runner's other sets, held or not. It must keep one, and no step may be in flight."""
        load = self.last_load
        for number in self._sets.keys() - numbers:
            # A load that failed at its second set leaves that set's loader.
            if number in runner.weights:
                runner.drop_weights(number)
            loader, self._sets = self._sets[number], {n: each for n, each in self._sets.items() if n != number}
            loader.let_go()
            held_weights.drop_one(load.held_key, runner.slice.rank, loader.name)
        if tuner:
            tuner.follow(*self._subjects(runner, max(runner.weights)))
        runner.ops.held_bytes = sum(each.gpu_bytes for each in self._sets.values())
        # Modules of torch refer to each other, and so only the collector frees them.
        if runner.images or runner.decoder.model.foreign_config:
            gc.collect()
        memory.release(runner.ops.device)

    def let_go(self) -> None:
        """Of this worker's own hold on its sets. The caller must have let go of the runner."""
        sets, self._sets = self._sets, {}
        for each in sets.values():
            each.let_go()

    def _find_sets(self, load: pb.Load, model: Architecture, is_of_this_run: bool) -> None:
        sets = {number: SetLoader(own, model, self.report_damage) for number, own in _loads(load).items()}
        for number, each in sets.items():
            each.find(self._sets.get(number), is_of_this_run)
        self.let_go()
        self._sets = sets
        if load.held_key:
            # Memory may hold no further set. But in a load ahead, the rank's sets may be the serving group's.
            rank = load.slice.rank if load.distrusts_weights or not load.ahead else -1
            held_weights.drop(load.held_key, rank, load.slice.gpu, [s.name for s in sets.values() if s.is_sealed])

    def _obtain(self, loader: SetLoader, load: pb.Load, ops: Ops) -> LoadedWeights:
        if loader.is_sealed:
            try:
                return loader.map(ops)
            except CannotHoldError as error:
                log.warning(f"The held weights cannot be used: {error}")
                loader.let_go()
                held_weights.drop_one(load.held_key, load.slice.rank, loader.name)
        memory.check_room(ops.device, load)
        downloading, loading = (functools.partial(self._progress, p) for p in (pb.PHASE_DOWNLOADING, pb.PHASE_LOADING))
        return loader.read(ops, downloading, loading, self._tick) or loader.map(ops)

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

    def _subjects(self, runner: Runner, number: int) -> tuple[Subject, tuple[Subject, StepLimits] | None]:
        """What the self-check and the tuner try: the model, and any draft model."""
        loader, weights, vocab_size = self._sets[number], runner.weights[number], runner.slice.vocab_size
        assert loader.specimens
        draft = None
        if weights.draft_model and runner.proposer and loader.draft_specimens:
            own, graph_tokens = runner.proposer.limits, max((size.tokens for size in runner.draft_sizes), default=0)
            limits = StepLimits(own.max_num_batched_tokens, own.max_num_seqs, own.max_model_len, graph_tokens)
            draft = weights.draft_model.decoder.subject(loader.draft_specimens, vocab_size), limits
        return weights.subject(loader.specimens), draft

    def _check(self, runner: Runner, load: pb.Load, checks: bool, findings: Findings) -> Tuner | None:
        if not isinstance(ops := runner.ops, TunedOps):
            return None
        failed, subjects = ops.unbuilt, None
        if self._sets[load.weights].specimens:
            subjects = self._subjects(runner, load.weights)
        if subjects and checks and not failed:
            with memory.explaining_shortage("the self-check", REMEDY):
                failed = check_kernels(ops, subjects[0], findings.checking)
                # After a failure the draft model has its turn in the next load, with the safe paths.
                if subjects[1] and not failed:
                    failed = check_kernels(ops, subjects[1][0], findings.checking)
        # Triton does not say when a compilation has failed.
        self._reporter.set_compiling(False)
        if failed:
            raise FailedChecks(failed)
        if not (subjects and load.HasField("tuning")):
            return None
        graph_tokens = max((size.tokens for size in runner.graph_sizes), default=0)
        return Tuner(
            ops, subjects[0], load.slice, self._machine, graph_tokens, runner.decoder.weight_bytes, subjects[1]
        )

    def _open_ops(self, load: pb.Load) -> Ops:
        try:
            ops = devices.open_ops(load.slice, self._reporter.set_compiling)
        except KernelsUnavailable as error:
            raise FailedChecks({devices.WHOLE_BACK_END: str(error)}) from None
        # This process may hold an earlier slice's memory.
        gc.collect()
        memory.release(ops.device)
        held_bytes = sum(each.gpu_bytes for each in self._sets.values())
        self.gpu_free_bytes = memory.wait_for_release(ops.device, load.gpu_free_bytes, held_bytes)
        return ops

    def _progress(self, phase: pb.Phase, done: int, total: int) -> None:
        # Progress is reported in any epoch: if a load outlives its own epoch, the next epoch is waiting for it.
        with self._reporter.lock:
            if (status := self._reporter.status).phase in (pb.PHASE_DOWNLOADING, pb.PHASE_LOADING):
                status.phase, status.done, status.total = phase, done, total

    def _tick(self) -> None:
        status = self._reporter.status
        self._progress(pb.PHASE_LOADING, status.done + 1, status.total and status.total + 1)


def _loads(load: pb.Load) -> dict[int, pb.Load]:
    """One for each set that must be in memory, by number."""
    others = {each.number: load_of(load, each) for each in load.other_sets if not each.is_files_only}
    return {load.weights: load, **others}


def _without_files(wanted: pb.Slice) -> pb.Slice:
    (rest := pb.Slice()).CopyFrom(wanted)
    for name in FILE_FIELDS:
        rest.ClearField(name)
    return rest
