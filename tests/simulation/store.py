"""A made-up KV store, with the ranks' side of its jobs, and schedules in which replicas share it."""

import random
from collections import Counter

from phalanx.formats.rope_config import RopeSwitch
from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.engine.store.generation import NOISE_BYTES
from tests.simulation.memory import GARBAGE
from tests.simulation.mirror_schedules import MirrorSchedule
from tests.simulation.model import WINDOWS, make_request

FLAGS = {"kv_store": "redis://store:1", "kv_store_secret": "known-to-the-whole-fleet"}
_FORGED = "forged"


class Store:
    def __init__(self, seed=0):
        self.values = {}
        """By name and part."""
        self.generation = b""
        self.entry_s = 0.001
        """The time that a rank takes for each entry of a fetch or a write."""
        self.mood = "well"
        """Or "gone", "full", "slow", which heeds no deadline, or "mute", where a rank never answers."""
        self.seen = Counter()
        self._rng = random.Random(seed)
        self._ever = {}

    def restart(self):
        self.values, self.generation = {}, b""

    def evict(self):
        self.values = {key: value for key, value in self.values.items() if self._rng.random() < 0.9}

    def forge(self):
        self.values = {key: value if self._rng.random() < 0.9 else _FORGED for key, value in self.values.items()}

    def settle(self, generation):
        """What a scheduler's own connection finds, or None."""
        if self.mood == "gone":
            return None
        noise = self._rng.randbytes(NOISE_BYTES)
        if not generation.allows(self.generation):
            self.generation = generation.propose(noise)
        return self.generation

    def run(self, job, worker, copier, answer):
        """An entry at a time, so that steps and faults come between them, and a frozen worker goes on much later."""
        result, done, kind = pb.StoreResult(number=job.number), bytearray(), job.kind
        self.seen[pb.StoreJob.Kind.Name(kind)] += 1
        wait_s = self.entry_s * (kind != job.KIND_LOOK) + 0.15 * (self.mood == "slow") * self._rng.random()

        def go_on():
            if not copier.is_open:
                return
            if self.mood == "gone" or (self.mood == "full" and kind == job.KIND_WRITE):
                result.error = f"it is {self.mood}"
            else:
                self.seen["entries of stragglers"] += worker.status.epoch != worker._cluster._lifecycle.epoch
                done.append(self._do(kind, job.entries[len(done)], copier, result))
            if result.error or len(done) == len(job.entries):
                result.done = bytes(done).ljust(len(job.entries), b"\0")
                answer(result)
            else:
                worker.after(wait_s, go_on)

        if self.mood != "mute":
            worker.after(wait_s, go_on)

    def _do(self, kind, entry, copier, result):
        keys = {part: (entry.name, part) for part in copier.parts_of(entry)}
        is_stored = all(key in self.values for key in keys.values())
        if kind == pb.StoreJob.KIND_WRITE:
            self.seen["writes of what it had" if is_stored else "writes"] += 1
            return is_stored or self._write(keys, copier.read_page(entry))
        is_forged = kind == pb.StoreJob.KIND_FETCH and _FORGED in map(self.values.get, keys.values())
        if is_forged or kind == pb.StoreJob.KIND_DROP:
            result.rejected += is_forged
            for key in keys.values():
                self.values.pop(key, None)
        if kind == pb.StoreJob.KIND_FETCH:
            torn = [GARBAGE] * BLOCK_SIZE
            copier.write_page(entry, {part: self.values.get(key, torn) for part, key in keys.items()})
            self.seen["fetched states" if entry.is_state else "fetched blocks"] += is_stored and not is_forged
        return is_stored and not is_forged

    def _write(self, keys, parts):
        for part, rows in (parts or {}).items():
            # No request may happen to fetch a bad value, so each is compared with all others of its name.
            is_sound = GARBAGE not in rows and None not in rows and self._ever.setdefault(keys[part][0], rows) == rows
            assert is_sound, "a page that is stale or garbage was stored"
            self.values[keys[part]] = rows
        return parts is not None


class StoreSchedule(MirrorSchedule):
    """One replica's life, while the store has troubles of its own. It takes over the streams of the replica before."""

    def __init__(self, fleet, replica, store, earlier_calls):
        # The replicas of a fleet have the same cache groups and RoPE, as they have the same model.
        seed = fleet + 1000 * len(WINDOWS) * replica
        timeout_s = random.Random(seed).choice((None, 0.1, 1))
        rope_switch = RopeSwitch(length=40, recomputes=True) if fleet % 7 == 6 else None
        super().__init__(seed, **FLAGS, kv_store_timeout_s=timeout_s, rope_switch=rope_switch)
        self._store, self._earlier = store, list(earlier_calls)
        self.world.use_store(store)
        store.mood = "well"

    def _round(self, faults_left):
        rng, store = self._rng, self._store
        for call in rng.sample(self._earlier, min(len(self._earlier), 3)):
            prompt = [*call.request.prompt, *call.tokens[: rng.randint(0, len(call.tokens))]][: 6 * BLOCK_SIZE - 1]
            request = make_request(len(self.world.calls), prompt, 6 * BLOCK_SIZE, max_tokens=rng.randint(1, 20))
            self._later(rng.random() * 0.3, self._submit, request)
        if rng.random() < 0.5:
            self._later(
                rng.random() * 0.5, setattr, store, "mood", rng.choice(("gone", "full", "slow", "slow", "mute"))
            )
            self._later(0.5 + rng.random(), setattr, store, "mood", "well")
        if rng.random() < 0.3:
            self._later(rng.random(), rng.choice((store.evict, store.forge, store.forge, store.restart)))
        super()._round(faults_left)

    def _submit(self, request):
        call = self.world.submit(request)
        if self._rng.random() < 0.1:
            self._later(self._rng.random() * 0.02, self.world.cancel, call)
