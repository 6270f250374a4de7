"""Schedules in which a group shrinks, grows and has its shards replaced, with faults in the middle of that."""

import random

from phalanx.protos import BLOCK_SIZE
from tests.simulation.cluster import TRAPS
from tests.simulation.model import WINDOWS, random_request
from tests.simulation.schedules import Schedule
from tests.simulation.states import STATE_BYTES
from tests.simulation.worker import PAGE_BYTES
from tests.simulation.world import World

_MAX_LEN = 6 * BLOCK_SIZE
_CACHES = ({}, {}, {1: 5, 2: 8, 3: 12}, {1: 3, 2: 30, 3: 9}, {1: 0, 2: 7})
"""Blocks by the size of the group."""


class ResizeSchedule(Schedule):
    """The plot `planned` has no fault and a cache that holds everything, so nothing may be computed twice."""

    def __init__(self, seed):
        self.plot, self.signals, self._cues, self._pending = ("planned", "resize", "resize")[seed % 3], 0, [], 0
        self._rng = rng = random.Random(seed)
        is_planned = self.plot == "planned"
        network = {
            "remote": is_planned or rng.random() < 0.8,
            "one_machine": is_planned or rng.random() < 0.85,
            "on_break": rng.choice(("raise", "garbage", "block")),
            "lag": rng.choice((0, 0, 3)),
            "skips": rng.choice((0, 0, 0.05)),
            "loss": rng.choice((0, 0, 0.15)),
        }
        self.world = World(
            seed,
            network,
            tensor_parallel_size=3,
            min_shards=1 if is_planned else rng.choice((1, 1, 2)),
            standby=rng.choice((0, 0, 1)),
            kv_mirror_memory_bytes=(1000 if is_planned else rng.choice((60, 60, 8, 0))) * PAGE_BYTES,
            max_model_len=_MAX_LEN,
            max_num_batched_tokens=rng.choice((24, 128)),
            max_num_seqs=rng.choice((3, 8)),
            max_restarts=20,
            heartbeat_timeout_s=0.5,
            step_timeout_s=1,
            start_timeout_s=4,
            join_timeout_s=1,
            abort_timeout_s=0.3,
            shrink_after_s=0.2,
            grow_after_s=0.1,
        )
        self._blocks = {1: 100, 2: 150} if is_planned else rng.choice(_CACHES)
        for host in self.world.hosts:
            host.blocks_by_size = self._blocks
        self.world.cluster.step_s, self.world.cluster.windows = 0.05, WINDOWS[seed % len(WINDOWS)]
        self.world.on_note = self._on_note
        self._crashes_left = 1
        """More could convict a bystander."""

    def with_states(self):
        """Each size of group gets room for the states of one sequence, beside its blocks."""
        self._blocks = {
            size: blocks and blocks + 2 * STATE_BYTES // PAGE_BYTES for size, blocks in self._blocks.items()
        }
        for host in self.world.hosts:
            host.blocks_by_size = self._blocks
        return super().with_states()

    def play(self):
        self._cue("serve", 0, self._round, self._rng.randint(2, 4))
        self.world.run_until(self._is_settled)
        self._cues.clear()
        for host in self.world.hosts:
            host.traps = {}
        self.world.signal()
        self.world.run_until()
        return self

    def _is_settled(self):
        """Every shard comes back or is replaced, so the group must end at its full size."""
        lifecycle = self.world.lifecycle
        is_whole = len(lifecycle.roster.members) == 3 and not any(shard.is_leaving for shard in lifecycle.roster.shards)
        return is_whole and lifecycle.summary == "serving" and super()._is_settled()

    def _round(self, changes_left):
        rng, world = self._rng, self.world
        for _ in range(rng.randint(1, 3)):
            request = random_request(rng, len(world.calls), _MAX_LEN, max_tokens=40, grammars=rng.random() < 0.2)
            self._later(rng.random() * 0.3, world.submit, request)
        if changes_left:
            self._later(rng.random() * 0.6, self._change, changes_left)

    def _change(self, changes_left):
        rng, world = self._rng, self.world
        staying = [member for member in world.members if member.is_sound and not member.service.keeper.is_leaving]
        is_busy = any(shard.is_drained for shard in world.lifecycle.roster.shards)
        if world.lifecycle.summary != "serving" or is_busy or len(staying) < 1 + (self.plot == "planned"):
            return self._later(0.05, self._change, changes_left)
        host, lasting_s = rng.choice(staying), rng.uniform(0.3, 1.5)
        kinds = ("terminate", "replace", "drain") * world.cluster.remote
        if self.plot == "resize":
            kinds += ("kill", "freeze_shard", *("lose_node",) * 2 * world.cluster.remote)
            for _ in range(rng.choice((0, 1, 1))):
                self._cue(rng.choice(("fence", "shrink", "load", "load", "join", "serve")), 0.1, self._strike)
        if (kind := rng.choice(kinds)) == "terminate":
            host.terminate(back_after_s=lasting_s)
        elif kind in ("replace", "drain"):
            self._later(0 if kind == "replace" else lasting_s, self._add)
            self._later(0.1, world.drain, host)
        else:
            host.inject(kind, lasting_s)
        return self._later(rng.choice((0.3, 1.2)), self._round, changes_left - 1)

    def _add(self):
        self.world.add_shard().blocks_by_size = self._blocks

    def _strike(self):
        kind = self._rng.choice(("kill", "kill_service", "freeze_shard", *TRAPS * self._crashes_left))
        self._crashes_left *= kind not in TRAPS
        known = [self.world.hosts[shard.index] for shard in self.world.lifecycle.roster.shards]
        self._rng.choice(known).inject(kind, self._rng.uniform(0.7, 1.3))
