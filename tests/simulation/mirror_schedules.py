"""Schedules that work the KV mirror: long streams, a small cache, and one fault after another."""

import random

from phalanx.formats.rope_config import RopeSwitch
from phalanx.protos import BLOCK_SIZE
from tests.simulation.model import WINDOWS, random_request
from tests.simulation.schedules import Schedule
from tests.simulation.worker import PAGE_BYTES
from tests.simulation.world import World

_MAX_LEN = 6 * BLOCK_SIZE


class MirrorSchedule(Schedule):
    def __init__(self, seed, **flags):
        self.plot, self.signals, self._cues, self._pending = "mirror", 0, [], 0
        self._rng = rng = random.Random(seed)
        remote, blocks = rng.random() < 0.6, rng.choice((8, 12, 30))
        windows = WINDOWS[seed % len(WINDOWS)]
        network = {
            "remote": remote,
            "one_machine": not remote or rng.random() < 0.8,
            "on_break": rng.choice(("raise", "garbage", "garbage", "block")),
            "lag": rng.choice((0, 0, 3)),
            "skips": rng.choice((0, 0, 0.05)),
        }
        self.world = World(
            seed,
            network,
            **{"rope_switch": rng.choice((None, None, RopeSwitch(length=40, recomputes=True)))} | flags,
            tensor_parallel_size=rng.choice((1, 2, 2)),
            standby=1,
            num_gpu_blocks_override=blocks,
            kv_mirror_memory_bytes=rng.choice((2 * blocks, 2 * blocks, blocks, blocks // 2))
            * len(windows)
            * PAGE_BYTES,
            enable_prefix_caching=rng.random() < 0.9,
            max_model_len=_MAX_LEN,
            max_num_batched_tokens=rng.choice((24, 128)),
            max_num_seqs=rng.choice((3, 8)),
            max_restarts=20,
            heartbeat_timeout_s=0.5,
            step_timeout_s=3,
            abort_timeout_s=0.3,
        )
        self.world.cluster.step_s, self.world.cluster.windows = 0.05, windows
        self.world.on_note = self._on_note

    def play(self):
        self._cue("serve", 0, self._round, self._rng.randint(2, 4))
        self.world.run_until(self._is_settled)
        self.world.signal()
        self.world.run_until()
        return self

    def _round(self, faults_left):
        rng, world = self._rng, self.world
        for _ in range(rng.randint(1, 3)):
            request = random_request(rng, len(world.calls), _MAX_LEN, max_tokens=40, grammars=rng.random() < 0.2)
            self._later(rng.random() * 0.3, world.submit, request)
        if faults_left:
            # Soon enough to strike a restore, or late enough for a frozen worker to have woken.
            self._later(rng.choice((0.1, 0.6, 1)) * rng.random(), self._strike, faults_left)

    def _strike(self, faults_left):
        rng, world = self._rng, self.world
        if not world.ready:
            return self._later(0.05, self._strike, faults_left)
        members = [world.hosts[member.index] for member in world.lifecycle.roster.members]
        kinds = ("kill", "kill", "kill_all", "kill_service", "freeze_shard", "freeze_shard")
        kind = rng.choice(kinds + (("exception",) if faults_left == 2 else ()))
        if rng.random() < 0.1:
            for host in world.hosts:
                host.fails_check = True
        for host in members if kind == "kill_all" else [rng.choice(members)]:
            host.inject(kind.removesuffix("_all"), rng.uniform(0.7, 1.3))
        return self._later(rng.choice((0.3, 0.9)), self._round, faults_left - 1)
