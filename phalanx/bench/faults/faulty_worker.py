"""A shard's worker that breaks on request. No production code imports it, and no port reaches it."""

import contextlib
import ctypes
import json
import os
import signal
import threading
import time
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn
from unittest import mock

from phalanx.bench.faults.step_kinds import StepKinds
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.reporter import Reporter
from phalanx.shard.worker import worker

if TYPE_CHECKING:
    from phalanx.shard.worker.rank import Rank

FOLDER_VARIABLE = "PHALANX_FAULT_FOLDER"

SHARE_GPU_VARIABLE = "PHALANX_FAULT_SHARE_GPU"
"""Set to nccl or gloo, puts two ranks on the first GPU, with that between them."""

DEVICE_FAULTS = Path(__file__).with_name("device_faults.cu")

_SLOW_S = 4
_TWIN = "-twin"
_IN_THE_LAST_LAYER = {"chunk", "prefix-hit", "eviction", "preemption"}
"""Steps of these kinds fail once they have written their blocks, and others before they begin."""


def _raise(error: Exception) -> NoReturn:
    raise error


def _hang_holding_the_gil() -> NoReturn:
    # A call through PyDLL keeps the GIL. Locking a mutex twice, unlike a sleep, is not ended by a signal.
    lock, mutex = ctypes.PyDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(64)
    while True:
        lock(mutex)


def _work_holding_the_gil() -> None:
    """As importing torch or compiling a kernel does: one call, which lasts longer than the heartbeat timeout."""
    started = time.monotonic()
    sum(range(5_000_000))
    sum(range(int(5_000_000 * _SLOW_S / (time.monotonic() - started))))


def _launch(kernel: str) -> None:
    """Queues a bad kernel ahead of the step's own. As with a real one, the host learns of it only later."""
    import torch

    from phalanx.kernels.cuda.compiler import build_cubin
    from phalanx.kernels.cuda.driver import Context

    major, minor = torch.cuda.get_device_capability()
    context = Context(torch.cuda.current_device())
    context.load(kernel, build_cubin(DEVICE_FAULTS, torch.float32, 10 * major + minor))
    # Freeing this is safe: its next use is queued behind the kernel.
    zero = torch.zeros(1, dtype=torch.int32, device="cuda")
    context.launch(kernel, (1, 1), 1, zero if kernel == "spin" else None)


def _share_gpu(load: pb.Load, transport: str) -> None:
    load.slice.gpu = load.slice.gpu.removesuffix(_TWIN)
    if load.transport == pb.TRANSPORT_NCCL:
        load.transport = pb.Transport.Value(f"TRANSPORT_{transport.upper()}")  # type: ignore[assignment]
    # NCCL refuses two ranks on one GPU only if it takes them to be on one host.
    os.environ.update(NCCL_HOSTID=f"phalanx-{os.getpid()}", NCCL_NET="Socket")


_FAULTS: dict[str, Callable[[], object]] = {
    "kill": lambda: signal.raise_signal(signal.SIGKILL),
    "segfault": lambda: signal.raise_signal(signal.SIGSEGV),
    "freeze": lambda: signal.raise_signal(signal.SIGSTOP),
    "freeze-shard": lambda: os.killpg(0, signal.SIGSTOP),
    "exception": lambda: _raise(MemoryError("injected: out of memory")),
    "device-error": lambda: _raise(RuntimeError("CUDA error: an illegal memory access was encountered (injected)")),
    "illegal-access": lambda: _launch("illegal_access"),
    "spin": lambda: _launch("spin"),
    "hang": lambda: threading.Event().wait(),
    "hang-gil": _hang_holding_the_gil,
    "slow": _work_holding_the_gil,
}


def _new_rank(reporter: Reporter) -> "Rank":
    folder = Path(os.environ[FOLDER_VARIABLE])
    sharing = os.environ.get(SHARE_GPU_VARIABLE)
    faults = dict(_FAULTS)

    def orders() -> Iterator[tuple[Path, dict[str, Any]]]:
        for path in folder.glob("*.order"):
            with contextlib.suppress(FileNotFoundError):
                yield path, json.loads(path.read_text())

    def reach(places: Collection[str], rank: int | None, marks: Collection[tuple[str, int]] = ()) -> None:
        for path, order in orders() if places else ():
            with contextlib.suppress(FileNotFoundError):
                if order["at"] not in places or order["rank"] not in (None, rank):
                    continue
                if not (order["marks"] or order["recurs"]):
                    path.unlink()
                elif not all(mark in marks for mark in order["marks"].items()):
                    continue
                path.with_suffix(".time").write_text(str(time.time()))
                reporter.set_compiling(compiling := order["fault"] == "compile")
                faults["slow" if compiling else order["fault"]]()
                reporter.set_compiling(False)

    reach(["start"], None)
    from phalanx.bench.faults.silent import damage
    from phalanx.shard.held import host_chunks
    from phalanx.shard.mirror import files
    from phalanx.shard.models.blocks import Sublayer
    from phalanx.shard.runner.inputs import ints
    from phalanx.shard.runner.runner import Runner
    from phalanx.shard.worker.rank import Rank

    # Any later worker may be asked to flip a bit of the weights that this one loads.
    host_chunks.WRITE_SEAL = 0

    class FaultyRank(Rank):
        rank: int | None = None
        kinds = StepKinds()
        places: Iterator[set[str]] = iter(())
        """For each mixer and MLP of the present step."""

        @property
        def runner(self) -> Runner:
            assert self._runner
            return self._runner

        def load(self, epoch: pb.Epoch, load: pb.Load) -> None:
            self.rank = load.slice.rank
            reach(["load"], self.rank)
            if sharing:
                _share_gpu(load, sharing)
            super().load(epoch, load)

        def join(self, epoch: pb.Epoch, join: pb.Join) -> None:
            self.places = iter(())
            reach(["join"], self.rank)
            super().join(epoch, join)

        def step(self, step: pb.StepRequest) -> None:
            if step.captures_graph or step.runs_canary:
                # Neither is a request's step, so neither is a place for a fault.
                self.places = iter(())
                return super().step(step)
            assert self._runner
            kinds = self.kinds.of(step, self._runner.decoder.cache_plan.windows)
            marks = {("token_id", token_id) for token_id in ints(step.token_ids).tolist()}
            reach(kinds - _IN_THE_LAST_LAYER, self.rank, marks | {("seed", seed) for seed in array("q", step.seeds)})
            model, places = self._runner.decoder.model, list[set[str]]()
            last_mixer = max(model.mixers, default=None)
            for index, layer in enumerate(model.layers):
                places.append({f"layer-{index}"})
                if index == last_mixer:
                    places[-1] |= kinds & _IN_THE_LAST_LAYER
                if layer.mixer and layer.mlp:
                    places.append(set())
            if not any(order["at"] in place for _, order in orders() for place in places):
                return super().step(step)
            # A replay has no Python between its layers.
            self.places = iter(places)
            with mock.patch.object(self._runner.ops, "replay", lambda key, forward: forward()):
                return super().step(step)

        def leave(self) -> None:
            reach(["leave"], self.rank)
            super().leave()

    faulty = FaultyRank(reporter)

    def reaching(owner: object, name: str, places: Callable[[], Collection[str]], is_before: bool = False) -> None:
        function = getattr(owner, name)

        def call(*arguments: Any) -> Any:
            result = None if is_before else function(*arguments)
            reach(places(), faulty.rank)
            return function(*arguments) if is_before else result

        setattr(owner, name, call)

    reaching(Sublayer, "forward", lambda: next(faulty.places, ()))
    read, being_read = files.read, list[files.Transfer]()
    # A large restore reads from several threads.
    one_at_a_time = threading.Lock()

    def read_for_restore(transfers: Iterable[files.Transfer]) -> None:
        with one_at_a_time:
            being_read[:] = transfers
            reach(["before-restore"] if being_read else (), faulty.rank)
            read(being_read)
            being_read.clear()
            reach(["restore"], faulty.rank)

    files.read = read_for_restore
    reaching(files, "write", lambda: ["save"], is_before=True)
    faults |= {
        "flip-weights": damage.flip_weights,
        "flip-cache": lambda: damage.flip_cache(faulty.runner, faulty.kinds.first_block),
        "flip-mirror": lambda: damage.flip_mirror(being_read),
        "miscompute": lambda: damage.compute_wrongly(faulty.runner),
        "slow-down": lambda: damage.slow_down(faulty.runner),
    }
    if sharing:
        faulty.machine.gpus[:] = [gpu + suffix for gpu in faulty.machine.gpus[:1] for suffix in ("", _TWIN)]
        sizes = faulty.machine.gpu_memory_bytes
        sizes.update({gpu + _TWIN: size for gpu, size in sizes.items()})
    return faulty


if __name__ == "__main__":
    worker.main(_new_rank)
