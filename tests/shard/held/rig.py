"""Workers in the test's own process, which load from one holder."""

import copy
import secrets
import time

import torch

from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group
from phalanx.shard.device.staging import Staging
from phalanx.shard.reporter import Reporter
from phalanx.shard.runner.canary import Canary
from phalanx.shard.worker.rank import Rank
from tests.shard.stand_ins import greedy_step, packed

FILES, HELD, KEPT = pb.WEIGHTS_ORIGIN_FILES, pb.WEIGHTS_ORIGIN_HELD, pb.WEIGHTS_ORIGIN_KEPT


class _Silent(Reporter):
    def send_status(self):
        pass


def new_load(folder, key, **fields):
    config = (folder / "config.json").read_text()
    limits = {"size": 1, "max_model_len": 64, "max_num_batched_tokens": 48, "max_num_seqs": 4, "vocab_size": 257}
    fields = {"model": str(folder), "folder": str(folder), "dtype": "float32", "threads": 1} | limits | fields
    wanted = pb.Slice(config_json=config, **fields)
    return pb.Load(slice=wanted, held_key=key, transport=pb.TRANSPORT_NONE, kv_cache_bytes=1 << 22)


class LocalWorker:
    def __init__(self):
        self.reporter = _Silent(None)
        self.rank = Rank(self.reporter)
        self._epoch = pb.Epoch(run_id=secrets.token_hex())

    def load(self, load, is_new_run=False):
        """In a new epoch. Returns the status."""
        self._epoch = pb.Epoch(
            run_id=secrets.token_hex() if is_new_run else self._epoch.run_id, number=self._epoch.number + 1
        )
        self.reporter.status = pb.WorkerStatus(epoch=self._epoch, phase=pb.PHASE_LOADING)
        self.rank.load(self._epoch, load)
        return self.reporter.status

    def stage(self, *sets, between=lambda: None):
        """Returns the answer. `between` is called wherever steps could run."""
        number = self.reporter.status.staged.number + 1
        self.rank.stage(self._epoch, pb.Stage(sets=sets, number=number))
        while self.rank.stager:
            if self.rank.stager.is_due:
                self.rank.advance_staging()
                between()
            time.sleep(0.001)
        assert self.reporter.status.staged.number == number
        return copy.deepcopy(self.reporter.status.staged)

    @property
    def runner(self):
        return self.rank._runner

    def canary(self):
        """Its digest covers what this rank would send to the others."""
        runner, response = self.runner, pb.StepResponse()
        canary = Canary(runner.decoder, runner.slice)
        canary.launch(Group(0, runner.slice.size), Staging(runner.ops.device)).report(response)
        return response.canary_digest

    def step_canary(self, number):
        """In a group that has been joined."""
        return self.runner.launch(pb.StepRequest(runs_canary=True, weights=number)).read().canary_digest

    def logits(self, number=0):
        """Of a prompt that is long enough to pass the tiny models' RoPE switches."""
        runner = self.runner
        runner.join(Group(), 4 * (groups := runner.decoder.cache_plan.groups), num_states=1)
        step = greedy_step(
            [range(3, 43)], [40], [[0, 1, 2]], groups=groups, awaits_masks=True, state_sources=packed(-1)
        )
        step.weights = number
        logits = runner.launch(step).logits.clone()
        runner.leave()
        assert torch.isfinite(logits).all() and logits.std() > 0
        return logits
