"""The real engine, runners, CPU kernels, collectives and mirror in one process, with a thread for each rank."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor

import torch

from phalanx.formats import rope_config
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.cache_groups import CacheGroup, CacheGroups
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.engine import Engine
from phalanx.scheduler.request import Limits, new_request, resume
from phalanx.scheduler.sampling import Sampling
from phalanx.shard.collectives import new_group
from phalanx.shard.mirror.cache_mirror import CacheMirror
from phalanx.shard.mirror.mirror import Turn
from tests.shard.mirror.rig import new_memory
from tests.shard.stand_ins import new_runner

MAX_LEN = 96
VOCAB_SIZE = 257


class Ranks:
    def __init__(self, folder, size, num_blocks=40, step_tokens=27, new_ops=None, transport=None, **fields):
        """`fields` are those of each rank's slice. `num_blocks` is for each cache group."""
        self._epoch = 0
        self.engine = Engine(Config.of("tiny", tensor_parallel_size=size))
        self.engine.refusal = ""
        self.engine.rope_switch = rope_config.rope_switch(json.loads((folder / "config.json").read_text()))
        fields = {"max_model_len": MAX_LEN, "max_num_batched_tokens": step_tokens, "gathers": True} | fields
        new_ops = new_ops or functools.partial(CpuOps, torch.float32, 1)
        self._runners = [new_runner(folder, new_ops(), rank=rank, size=size, **fields) for rank in range(size)]
        transport = transport or (pb.TRANSPORT_SHARED_BUFFER if size > 1 else pb.TRANSPORT_NONE)
        peers = ["127.0.0.1:1"] * size
        self._groups = [new_group(transport, each.ops, each.slice.rank, peers) for each in self._runners]
        self._threads = ThreadPoolExecutor(size)
        self._memory, self._mirrors = new_memory(), {}
        plan = self._runners[0].decoder.cache_plan
        self.engine.batcher.groups = CacheGroups(tuple(map(CacheGroup, plan.windows, plan.shape_numbers)), step_tokens)
        self._shape = (num_blocks := num_blocks * plan.groups), step_tokens
        self._num_states = num_states = 32 if self._runners[0].decoder.state_specs else 0
        self.engine.clear_cache(num_blocks, 2 * num_blocks, 1, num_states, 2 * num_states, 1)

    def __enter__(self):
        rendezvous = self._groups[0].open()
        self._on_each(lambda runner, group: group.join(rendezvous))
        self._on_each(lambda runner, group: runner.join(group, self._shape[0], num_states=self._num_states))
        self._open_epoch()
        return self

    def __exit__(self, *error):
        self._abort()
        self._threads.shutdown()
        self._memory.close()
        for runner, group in zip(self._runners, self._groups, strict=True):
            runner.leave()
            group.close()

    @property
    def adaptable(self):
        """What each rank reports."""
        return [runner.adaptable for runner in self._runners]

    def generate(self, prompts, max_tokens, fail_at=(), resumed=(), adapters=None, **sampling):
        """Each prompt's sequence, and the log-probabilities of its output.

        Steps in `fail_at` end their epoch, and every rank loses its cache. `adapters` has an entry for each prompt.
        """
        engine, steps = self.engine, 0
        sampling = Sampling(**{"max_tokens": max_tokens, "seed": 0, "temperature": 1, "logprobs": 20} | sampling)
        limits = Limits(MAX_LEN, self._runners[0].slice.vocab_size, frozenset())
        pairs = zip(prompts, adapters or [None] * len(prompts), strict=True)
        requests = [new_request("", prompt, sampling, limits, adapter=adapter) for prompt, adapter in pairs]
        requests = [resume(request, resumed, limits) for request in requests]
        outputs = {engine.submit(request, 0): [] for request in requests}
        sent = []
        while engine.sequences or sent:
            sent += iter(engine.next_step, None)
            results = self._on_each(functools.partial(self._run, sent.pop(0)))
            if (steps := steps + 1) in fail_at:
                engine.fence()
                sent.clear()
                self._open_epoch()
            for rank, result in enumerate(results):
                engine.on_result(rank, result)
        for sequence, token in engine.outputs:
            outputs[sequence].append(token.logprobs)
        engine.outputs.clear()
        return list(outputs.items())

    def _open_epoch(self):
        self._epoch += 1
        self.engine.open_epoch(pb.Epoch(run_id="run", number=self._epoch), self._shape[1], 6)
        self.engine.adapters.open_epoch(self._runners[0].slice.lora.slots, [r.adapter_digests for r in self._runners])
        for runner in self._runners:
            for tensor in (*runner.cache.tensors, *(runner.states.tensors if runner.states else ())):
                tensor.fill_(torch.nan)
            mirror = self._mirrors[runner] = CacheMirror(runner.ops, runner.decoder.cache_plan, self._shape[1])
            turn = Turn(runner.slice.rank, runner.slice.size)
            mirror.open(self._memory, self._epoch, runner.cache, lambda: None, runner.states, turn)

    def _run(self, step, runner, group):
        (mirror := self._mirrors[runner]).before(step)
        mirror.after(step, (launched := runner.launch(step)).slots)
        mirror.report(response := launched.wait())
        return response

    def _on_each(self, call):
        def run(runner, group):
            try:
                return call(runner, group)
            except BaseException:
                self._abort()
                raise

        return list(self._threads.map(run, self._runners, self._groups))

    def _abort(self):
        for group in self._groups:
            group.abort()
