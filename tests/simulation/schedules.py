"""Turns a seed into flags, requests, faults and signals, and plays them out."""

import random

from tests.simulation.cluster import TRAPS, Poison
from tests.simulation.model import make_request, random_request
from tests.simulation.states import STATE_BYTES
from tests.simulation.worker import PAGE_BYTES
from tests.simulation.world import World

PLOTS = ("calm", "single", "single", "single", "several", "several", "several", "signal", "poison", "defect", "kills")
_LOCAL_FAULTS = ("kill", "kill", "kill_service", "freeze_worker", "freeze_shard", *TRAPS)
_NUM_BLOCKS = 8


class Schedule:
    def __init__(self, seed):
        self.plot = PLOTS[seed % len(PLOTS)]
        self.signals = 0
        self._rng = rng = random.Random(seed)
        self._cues = []
        self._pending = 0
        network = {
            "remote": rng.random() < 0.5,
            "lateness_s": 0.05 if self.plot == "single" else rng.choice((0.02, 0.02, 0.2)),
            "loss": rng.choice((0, 0.15)),
            "on_break": rng.choice(("raise", "garbage", "block")),
            "reap_s": 0.5,
            "one_machine": seed % 3 == 0,
        }
        self.world = World(
            seed,
            network,
            tensor_parallel_size=rng.choice((1, 2, 2, 2, 3)),
            standby=rng.choice((0, 0, 1)),
            on_failure="exit" if self.plot not in ("poison", "defect", "kills") and rng.random() < 0.2 else "recover",
            max_restarts=rng.choice({"poison": (1, 5), "defect": (0, 2, 4)}.get(self.plot, (5,))),
            num_gpu_blocks_override=_NUM_BLOCKS,
            kv_mirror_memory_bytes=None if seed % 5 else 0,
            max_model_len=16 * _NUM_BLOCKS,
            max_num_batched_tokens=rng.choice((24, 128)),
            max_num_seqs=rng.choice((2, 8)),
            step_timeout_s=2,
            start_timeout_s=4,
            join_timeout_s=3,
            abort_timeout_s=1,
            drain_delay_s=rng.choice((0, 0, 0.2)),
            drain_timeout_s=rng.choice((0.1, 30)),
        )
        self.world.cluster.aborts_wait = rng.random() < 0.3
        self.world.on_note = self._on_note

    def with_states(self):
        """The same schedule for a model with recurrent layers, with room for few states or for many."""
        cluster, fixed = self.world.cluster, self.world.config.device.num_gpu_blocks_override
        cluster.is_hybrid, states = True, 40 if self.plot == "calm" else self._rng.choice((2, 5, 8, 40))
        for host in cluster.hosts if fixed else ():
            host.max_blocks = fixed + states * STATE_BYTES // PAGE_BYTES
        return self

    def play(self):
        for number in range(self._rng.randint(1, 4)):
            self._arrive(random_request(self._rng, number, 16 * _NUM_BLOCKS, max_tokens=8, grammars=True))
        getattr(self, f"_plot_{self.plot}")()
        world = self.world.run_until(self._is_settled)
        if world.exit_code is None:
            self._cues.clear()
            for host in world.hosts:
                host.traps = {}
            world.signal()
        world.run_until()
        return self

    def _is_settled(self):
        world = self.world
        if self._pending or not world.ready or self.plot == "defect" or world.engine.in_flight:
            return False
        hosts = (world.hosts[member.index] for member in world.lifecycle.roster.members)
        return all(call.end for call in world.calls) and all(host.is_sound for host in hosts)

    def _cue(self, event, within_s, call, *args):
        """Calls it soon after the lifecycle's next note of that event, if there is one."""
        self._cues.append((event, self._rng.random() ** 2 * within_s, call, args))

    def _on_note(self, note):
        due = [cue for cue in self._cues if cue[0] == note.event]
        self._cues = [cue for cue in self._cues if cue[0] != note.event]
        for _, delay_s, call, args in due:
            self._later(delay_s, call, *args)

    def _later(self, delay_s, call, *args):
        def run():
            self._pending -= 1
            call(*args)

        self._pending += 1
        self.world.clock.after(delay_s, run)

    def _arrive(self, request):
        def submit():
            call = self.world.submit(request)
            if self.plot not in ("poison", "kills") and self._rng.random() < 0.1:
                self._later(self._rng.random() * 0.3, self.world.cancel, call)

        self._cue("serve", 0.3, submit)

    def _fault(self, kinds=(), lasting_s=(2.5, 3), then=None):
        rng, world = self._rng, self.world
        kinds += _LOCAL_FAULTS + (("cut", "cut", "partition") if world.cluster.remote else ())
        rng.choice(world.hosts).inject(rng.choice(kinds), rng.uniform(*lasting_s))
        if then:
            then()

    def _at_any_time(self, call, *args):
        if (event := self._rng.choice(("", "load", "join", "serve", "serve", "serve", "serve"))) == "":
            self._later(self._rng.uniform(0, 0.3), call, *args)
        else:
            self._cue(event, 0.3 if event == "serve" else 0.02, call, *args)

    def _in_the_aftermath(self, call, *args):
        event = self._rng.choice(("fence", "fence", "kill", "report", "load", "join", "serve"))
        self._cue(event, self._rng.choice((0, 0.01, 0.2)), call, *args)

    def _plot_calm(self):
        self._at_any_time(self._rng.choice(self.world.hosts).pause, self._rng.uniform(0.1, 0.8))

    def _plot_single(self):
        self._at_any_time(self._fault)

    def _plot_several(self):
        """At most three, since four in a row are enough to convict a bystander."""

        def fault(more):
            self._fault(("lost_result",), (0.5, 3), lambda: more and self._in_the_aftermath(fault, more - 1))

        self._at_any_time(fault, self._rng.choice((1, 1, 2)))
        self._cue("fence", 0.1, self.world.submit, random_request(self._rng, "late", 16 * _NUM_BLOCKS, 4))

    def _plot_signal(self):
        def signal():
            self.signals += 1
            self.world.signal()
            if self.signals == 1 and self._rng.random() < 0.3:
                self._later(self._rng.random() * 0.1, signal)

        self._at_any_time(signal)
        if self._rng.random() < 0.7:
            self._rng.choice((self._at_any_time, self._in_the_aftermath))(self._fault)

    def _plot_poison(self):
        rng = self._rng
        for seed in range(100, 100 + rng.choice((1, 1, 2))):
            prompt = random_request(rng, "", 16 * _NUM_BLOCKS, 1).prompt
            length = len(prompt) + rng.randrange(3)
            kind = rng.choice(("kill", "kill", "exception", "exception", "exception", "device_error", "hang"))
            rank = rng.randrange(self.world.config.device.tensor_parallel_size)
            self.world.cluster.poisons[seed] = poison = Poison(kind, rank, length, only_in_decode=rng.random() < 0.5)
            # One that crashes only in decode gets a token from each recovery, and must not get to its end that way.
            max_tokens = 30 if poison.only_in_decode else length + 2 - len(prompt)
            self._arrive(make_request(f"poison{seed}", prompt, seed=seed, max_tokens=max_tokens))

    def _plot_kills(self):
        """Someone kills or stops a worker again and again, each time before one long prompt has been prefilled."""
        world = self.world

        def kill(more):
            member = self._rng.choice(world.lifecycle.roster.members)
            world.hosts[member.index].inject(self._rng.choice(("kill", "kill", "freeze_worker")))
            if more:
                self._cue("serve", 0.015, kill, more - 1)

        self._cue("serve", 0, world.submit, make_request("long", range(100)))
        self._cue("serve", 0.015, kill, 4)

    def _plot_defect(self):
        def spoil(job, kind):
            for host in self.world.hosts:
                host.defects[job] = kind
            self.world.hosts[self.world.lifecycle.roster.members[0].index].inject("kill")

        self._cue("serve", 0.2, spoil, self._rng.choice(("load", "join")), self._rng.choice(("kill", *TRAPS[1:])))
