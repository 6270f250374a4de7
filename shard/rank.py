"""What a worker's compute thread does: load a slice, join a group, step, and leave."""

import functools

from phalanx.errors import ConfigError
from phalanx.protos import MAX_BLOCKS
from phalanx.protos import shard_pb2 as pb
from phalanx.shard import devices, models
from phalanx.shard.collectives import new_group
from phalanx.shard.collectives.group import Group, PeerLostError
from phalanx.shard.reporter import Reporter
from phalanx.shard.runner import Runner
from phalanx.shard.weights import find_weights


class Rank:
    def __init__(self, reporter: Reporter) -> None:
        self.group: Group | None = None
        """Changed only under the reporter's lock, so that an abort cannot miss it."""
        self.machine = devices.describe_machine()
        self._reporter = reporter
        self._runner: Runner | None = None
        self._run_id = ""
        self._max_blocks = 0

    def load(self, epoch: pb.Epoch, load: pb.Load) -> None:
        # A new scheduler may mean new files under the old name.
        if not self._runner or self._runner.slice != load.slice or self._run_id != epoch.run_id:
            self._runner = None
            self._runner = self._new_runner(load)
            self._run_id = epoch.run_id
        group = new_group(load.transport, self._runner.ops, load.slice.rank, load.peers)
        with self._reporter.lock:
            if epoch != self._reporter.status.epoch:
                group.close()
                return
            self.group = group
        self._reporter.update(
            epoch,
            phase=pb.PHASE_LOADED,
            max_blocks=self._max_blocks,
            kernels=self._runner.ops.name,
            rendezvous=group.open() if group.rank == 0 else "",
        )

    def join(self, epoch: pb.Epoch, join: pb.Join) -> None:
        assert self._runner and self.group
        self.group.join(join.rendezvous)
        self._runner.join(self.group, join.num_blocks)
        self._reporter.update(epoch, phase=pb.PHASE_READY)

    def step(self, step: pb.StepRequest) -> None:
        assert self._runner
        self._reporter.send_step(self._runner.step(step))

    def leave(self) -> None:
        """Drops an aborted group. Returning means that the device is idle and works."""
        if self._runner and self.group:
            # Captures go first: they hold the group's buffers.
            self._runner.leave()
            self.group.close()
            devices.check(self._runner.ops.device)
        with self._reporter.lock:
            self.group = None

    @staticmethod
    def failure_kind(error: Exception) -> pb.Failure.Kind:
        if devices.is_sticky(error):
            return pb.Failure.KIND_DEVICE
        return pb.Failure.KIND_PEER_LOST if isinstance(error, PeerLostError) else pb.Failure.KIND_EXCEPTION

    def _new_runner(self, load: pb.Load) -> Runner:
        def progress(phase: pb.Phase, done: int, total: int) -> None:
            # Whatever the epoch: a load that outlives its own is what the next one is waiting for.
            with self._reporter.lock:
                if (status := self._reporter.status).phase in (pb.PHASE_DOWNLOADING, pb.PHASE_LOADING):
                    status.phase, status.done, status.total = phase, done, total

        wanted = load.slice
        model = models.describe(wanted.config_json)
        files = find_weights(
            wanted.model, wanted.revision, wanted.folder, functools.partial(progress, pb.PHASE_DOWNLOADING)
        )
        ops = devices.open_ops(wanted, self._reporter.set_compiling)
        runner = Runner(wanted, model, files, ops, functools.partial(progress, pb.PHASE_LOADING))
        self._max_blocks = min(
            devices.cache_bytes(ops.device, load, runner.step_bytes) // runner.block_bytes, MAX_BLOCKS
        )
        if not self._max_blocks:
            raise ConfigError(f"One KV block takes {runner.block_bytes:,} bytes; raise --kv-cache-memory-bytes.")
        return runner
