"""Gets new weights ready while a worker goes on with its steps.

Files are found, pinned and digested on a thread of their own, because a disk or a download can block for long. A CPU
also packs the weights there, with a back end of its own. A GPU packs them in short turns between steps, since
allocating or waiting on another thread would break the capture of a graph.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import TypeVar

import torch

from phalanx.errors import PhalanxError, first_line
from phalanx.host import pins
from phalanx.host.logs import log
from phalanx.kernels.ops import Ops
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.device import devices
from phalanx.shard.device.pausable import Pausable
from phalanx.shard.device.self_check import shorten
from phalanx.shard.reporter import Findings, Reporter
from phalanx.shard.runner.loaded_weights import LoadedWeights
from phalanx.shard.runner.runner import Runner
from phalanx.shard.sizing.counting import CountingOps
from phalanx.shard.weights.checkpoint import Checkpoint
from phalanx.shard.weights.source import Source
from phalanx.shard.worker import memory
from phalanx.shard.worker.set_loader import SetLoader, load_of
from phalanx.shard.worker.slices import SliceLoader, describe

T = TypeVar("T")
_Work = Generator[None, None, T]
"""It runs on the compute thread, and yields whenever steps should go on."""

_TURN_S = 0.05
_CANCEL_WAIT_S = 1


class _CalledOff(BaseException):
    """Not an Exception, so that a loader's own handlers let it pass."""


class Stager:
    """Does the work of one Stage, and answers it."""

    def __init__(
        self,
        epoch: pb.Epoch,
        stage: pb.Stage,
        reporter: Reporter,
        slices: SliceLoader,
        runner: Runner | None,
        free_others: Callable[[], None],
    ) -> None:
        """`runner` is None outside a group. `free_others` is called first, in `advance`."""
        self.epoch = epoch
        self._stage, self._reporter, self._slices, self._runner = stage, reporter, slices, runner
        self._answer = pb.Staged(number=stage.number)
        self._is_called_off = False
        self._background: threading.Thread | None = None
        self._next_turn_at = 0.0
        self._work = self._run(free_others)

    @property
    def is_due(self) -> bool:
        """Whether `advance` has something to do, and steps have had their share of the time."""
        return not (self._background and self._background.is_alive()) and time.monotonic() >= self._next_turn_at

    def advance(self) -> bool:
        """For the compute thread, with no step in flight. Returns whether more is left."""
        try:
            next(self._work)
        except StopIteration:
            self._runner = None
            with self._reporter.lock:
                self._reporter.status.ClearField("staged")
                self._reporter.update(self.epoch, staged=self._answer)
            return False
        return True

    def call_off(self) -> None:
        """A thread that is blocked in a read ends later. Nothing that it has made is used."""
        self._is_called_off, self._runner = True, None
        self._work.close()
        if self._background:
            self._background.join(_CANCEL_WAIT_S)

    def _run(self, free_others: Callable[[], None]) -> _Work[None]:
        free_others()
        keys = [each.identity.pin_key for each in self._stage.sets if each.identity.pin_key]
        draft_keys = list(map(pins.drafter_key, keys))
        pins.withdraw_others(keys + draft_keys)
        if any(each.files.drafter.model for each in self._stage.sets):
            # Each set has a copy of the draft model, whose own folder may be gone by now.
            yield from self._in_background(lambda: _share_pin(draft_keys))
        for wanted in self._stage.sets:
            try:
                yield from self._get(wanted)
            except Exception as error:
                if devices.is_sticky(error):
                    raise
                self._refuse(error)
        if self._runner and (self._answer.problem or self._answer.lacks_room):
            memory.give_back()

    def _get(self, wanted: pb.WeightSet) -> _Work[None]:
        runner, is_new, answer = self._runner, not wanted.identity.weights_id, self._answer
        if runner and wanted.number in runner.weights:
            if is_new:
                answer.weights_id = self._slices.of(wanted.number).provenance.weights_id
            return
        loads = bool(runner and not wanted.is_files_only)
        if not (is_new or loads):
            # A load would report what is wrong with these files, and it is no reason to refuse the new ones.
            with contextlib.suppress(PhalanxError):
                yield from self._in_background(Source(wanted.files, wanted.identity, None, self._tick).prepare)
            return
        # The neighbours have not begun to take their own room yet.
        has_room = bool(runner and memory.fits_second_set(runner, self._slices.last_load))
        if is_new:
            source = Source(wanted.files, wanted.identity, self._tick, self._tick)
            wanted.identity.weights_id = yield from self._in_background(source.identify)
        if runner and loads:
            try:
                if has_room:
                    yield from self._load(wanted, runner)
            except Exception as error:
                if not (isinstance(error, devices.ShortageError) or devices.is_out_of_memory(error)):
                    raise
                has_room = False
            answer.lacks_room, answer.lacks_graphs = not has_room, has_room and runner.lacks_graphs_for(wanted.number)
        if not (loads and has_room):
            yield from self._in_background(lambda: self._load_dry(wanted))
        answer.weights_id = wanted.identity.weights_id

    def _load(self, wanted: pb.WeightSet, runner: Runner) -> _Work[None]:
        load = load_of(self._slices.last_load, wanted)
        loader = SetLoader(load, runner.decoder.model, self._slices.report_damage)

        def read(ops: Ops, tick: Callable[..., None]) -> LoadedWeights | None:
            return loader.read(ops, tick, tick, tick, is_new=True)

        # Only a sealed set can be moved from one back end to another.
        if not load.slice.gpu and all(self._slices.of(number).is_sealed for number in runner.weights):
            yield from self._in_background(lambda: bool(read(devices.open_ops(load.slice, lambda _: None), self._tick)))
        weights = None
        if not loader.is_sealed:
            weights = yield from self._in_turns(lambda tick: read(runner.ops, lambda *_: tick()), runner.ops.device)
        self._slices.add(wanted.number, loader, weights or loader.map(runner.ops), runner)
        loader.renew(load)

    def _load_dry(self, wanted: pb.WeightSet) -> None:
        """Raises what a load would. The whole model passes through the real loader, and nothing is kept."""
        (whole := pb.Slice()).CopyFrom(wanted.files)
        whole.rank, whole.size, whole.gpu, whole.reference_kernels = 0, 1, "", True

        def build(checkpoint: Checkpoint) -> None:
            checkpoint.must_fit = getattr(torch, whole.dtype)
            LoadedWeights(whole, describe(whole), checkpoint, CountingOps(whole))
            checkpoint.refuse_unread(takes_images=bool(whole.image_settings))

        Source(whole, wanted.identity, self._tick, self._tick, is_update=True).load(build)

    def _refuse(self, error: Exception) -> None:
        problem = str(error)
        if not isinstance(error, PhalanxError):
            log.warning("Could not get new weights ready", exc_info=error)
            problem = f"{type(error).__name__}: {first_line(error)}"
        self._answer.problem = self._answer.problem or shorten(problem)
        self._answer.weights_id, self._answer.lacks_room = "", False

    def _in_background(self, work: Callable[[], T]) -> _Work[T]:
        outcome: list[Future[T]] = [Future()]

        def run() -> None:
            try:
                outcome[0].set_result(work())
            except _CalledOff:
                pass
            except Exception as error:
                outcome[0].set_exception(error)

        # An executor's thread would keep the process from ending.
        self._background = thread = threading.Thread(target=run, name="staging", daemon=True)
        thread.start()
        while thread.is_alive() or not outcome[0].done():
            yield
        # An error's frames hold all that was loaded, so nothing that they refer to may keep the error.
        return outcome.pop().result()

    def _in_turns(self, work: Callable[[Callable[[], None]], T], device: torch.device) -> _Work[T]:
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

        def run(tick: Callable[[], None]) -> tuple[T]:
            # Each thread has its own current device and stream.
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                return (work(tick),)

        pausable = Pausable(run)
        try:
            while not (result := pausable.run(_TURN_S, self._tick)):
                self._next_turn_at = time.monotonic() + _TURN_S
                yield
            return result[0]
        finally:
            pausable.cancel()

    def _tick(self, done: int = 0, total: int = 0) -> None:
        is_over = self._is_called_off or Findings(self._reporter, self.epoch).is_over
        if is_over and threading.current_thread() is self._background:
            raise _CalledOff
        self._reporter.update(self.epoch, urgent=False, staging_progress=self._reporter.status.staging_progress + 1)


def _share_pin(keys: list[bytes]) -> None:
    """Offers under every key the pin that any of them has."""
    if pin := next(filter(None, map(pins.fetch, keys)), None):
        with contextlib.closing(pin):
            for key in keys:
                pins.offer(key, pin)
