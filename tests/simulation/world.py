"""The scheduler's real Core, with simulated time and links in place of its Driver."""

import random
from dataclasses import dataclass, field, replace

from phalanx.errors import PhalanxError
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.engine import Token
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.group import events
from phalanx.scheduler.group.notes import Note
from phalanx.scheduler.model import DraftModel, Model
from phalanx.scheduler.request import Request
from phalanx.scheduler.runtime.core import MASK_WAIT_S, Core
from tests.simulation.clock import Clock
from tests.simulation.cluster import Cluster
from tests.simulation.model import EOS_TOKEN_IDS, VOCAB_SIZE, Oracle, alone, set_masks
from tests.simulation.service import Link

MODEL = Model("fake", "", "", "{}", "llama", "bfloat16", 4096, VOCAB_SIZE, EOS_TOKEN_IDS)


@dataclass
class Call:
    """A request, as its client sees it."""

    request: Request
    sequence: Sequence | None = None
    tokens: list[int] = field(default_factory=list)
    end: str | PhalanxError | None = None
    ended_at: float | None = None


class World:
    def __init__(self, seed=0, network=None, model_after_s=0.05, rope_switch=None, **flags):
        # Seed 0 is for tests that follow single steps.
        usual = {"tensor_parallel_size": 2, "num_scheduler_steps": (1, 8, 3, 8)[seed % 4]}
        self.config = config = Config.of("fake", **usual | flags)
        self.clock = Clock(seed)
        addresses = [f"host{index}:1" for index in range(config.device.tensor_parallel_size + config.recovery.standby)]
        self._core = Core(config, "run", addresses, self, b"key" if config.recovery.has_mirror else b"")
        self.engine, self.lifecycle = self._core.engine, self._core.lifecycle
        self.cluster = Cluster(self.clock, config, self.lifecycle, **network or {})
        self.hosts = self.cluster.hosts
        self._guess_rng = random.Random(seed)
        if seed % 3 == 2:
            # The simulated model never repeats itself, so the real guesser finds next to nothing.
            self.engine.speculator.new_guesser = lambda each, _: Oracle(self._guess_rng, alone(each.request), each)
        self.ready = False
        self.exit_code = None
        self.log = []
        """The time of each action that an operator could see, and the action."""
        self.calls = []
        self.wrong_tokens_at = []
        """When each step that a silent fault had spoiled delivered its tokens."""
        self.on_note = lambda note: None
        self.on_answer = lambda result: None
        self._calls = {}
        self._links = {}
        self._masks_begun = set()
        self._mask_timer = None
        self.late_masks = self.probe_steps = 0
        self.clock.after(0, self._tick)
        self._model = replace(MODEL, rope_switch=rope_switch)
        self.clock.after(model_after_s, lambda: self.on_event(events.ModelFound(self._model)))

    @property
    def reports(self):
        return [action for _, action in self.log if isinstance(action, events.Report)]

    def times(self, event):
        return [time for time, action in self.log if isinstance(action, Note) and action.event == event]

    def run_until(self, condition=lambda: False, limit_s=120):
        """Or until the scheduler exits."""
        deadline = self.clock.now + limit_s
        while self.exit_code is None and not condition():
            assert self.clock.now < deadline, f"no end in sight, in state {self.lifecycle.state.name}"
            self.clock.advance()
        return self

    def run_for(self, duration_s):
        until = self.clock.now + duration_s
        self.clock.at(until, lambda: None)
        return self.run_until(lambda: self.clock.now >= until, duration_s + 1)

    def serve(self):
        return self.run_until(lambda: self.ready)

    def signal(self):
        self.on_event(events.Stop())

    def ask(self, order):
        """Returns the answer to an update, a sleep or a wake."""
        answers = []
        self.on_answer = answers.append
        self.on_event(order)
        self.run_until(lambda: answers)
        return answers[0]

    def new_weights(self, weights_id):
        """Saves a checkpoint, and returns the order to serve it."""
        self.cluster.folders[folder := f"/saved/{len(self.cluster.folders)}"] = weights_id
        return events.UpdateWeights(replace(self._model, name=folder, folder=folder, pin_key=folder.encode()))

    def add_shard(self):
        host = self.cluster.add_host(f"host{len(self.hosts)}:1")
        self.on_event(events.AddShard(host.address))
        return host

    def drain(self, host):
        """Returns why it is refused, if it is."""
        shard = self.lifecycle.roster.named(host.address)
        if not (reason := self.lifecycle.resizer.why_not_drain(shard, self.lifecycle.epoch, self.clock.now)):
            self.on_event(events.DrainShard(host.address))
        return reason

    @property
    def members(self):
        return [self.hosts[member.index] for member in self.lifecycle.roster.members]

    def noted(self, kind):
        return [note for _, note in self.log if isinstance(note, kind)]

    def submit(self, request):
        call = Call(request)
        self.calls.append(call)
        try:
            call.sequence = self._core.submit(request, self.clock.now)
        except PhalanxError as error:
            self._end(call, error)
        else:
            self._calls[call.sequence] = call
            self.clock.after(0, self._flush)
        return call

    def cancel(self, call):
        if not call.end:
            self._end(call, "cancelled")
        if call.sequence:
            self.engine.cancel(call.sequence)
            self._flush()

    def on_event(self, event):
        if isinstance(event, events.Lost):
            for stream in self._links[event.shard].streams:
                stream.alive = False
        self._core.on_event(event, self.clock.now)
        self._flush()

    def _on_result(self, shard, result):
        self._core.on_result(shard, result)
        wrong = self.cluster.tainted_steps
        if wrong and any((result.epoch.number, result.step, each) in wrong for each, _ in self.engine.outputs):
            self.wrong_tokens_at.append(self.clock.now)
        self._flush()

    def use_drafter(self, talent, method, adaptive=True):
        """Before the world runs."""
        self.cluster.talent = talent
        if method == "draft_model":
            self._model = replace(self._model, drafter=DraftModel("small", "", "", "{}", 4096))
        speculator = self.engine.speculator
        speculator._settings = speculator.drafts._settings = speculator._settings._replace(adaptive=adaptive)
        return self

    def use_store(self, store):
        """For a world with the flags of a KV store."""
        self.cluster.store = store
        self.clock.after(0, self._watch_store)
        return self

    def _watch_store(self):
        if own := self.engine.store:
            if value := self.cluster.store.settle(own.generation):
                self._core.on_generation(value)
            else:
                own.on_unreachable("it is gone")
            self._flush()
            self.clock.after(0.5, self._watch_store)

    def _tick(self):
        self.on_event(events.Tick())
        assert not (self.ready and self.lifecycle.summary == "recovering"), "the server was ready in a recovery"
        self.clock.after(self.config.recovery.tick_s, self._tick)

    def _flush(self, give_up_on_masks=False):
        self._core.flush(self.clock.now, give_up_on_masks)
        for sequence in self.engine.sequences:
            if sequence.request.sampling.constraint and (sequence, sequence.length) not in self._masks_begun:
                self._masks_begun.add((sequence, sequence.length))
                self.clock.after(delay_s := self.clock.rng.choice((0.001, 0.001, 0.1)), self._mask, sequence, delay_s)

    def deliver(self, outputs):
        for sequence, output in outputs:
            call = self._calls[sequence]
            assert not call.end, "a request had output after its end"
            if not isinstance(output, PhalanxError):
                assert self.lifecycle.state.name == "SERVING", "a token was sent after the fence"
            if isinstance(output, list):
                call.tokens += output
            elif isinstance(output, Token):
                call.tokens.append(output.token_id)
                if output.finish_reason:
                    self._end(call, output.finish_reason)
            else:
                is_too_long = not self.engine.batcher.can_hold(sequence)
                was_told = self.lifecycle.summary == "sleeping" or self.lifecycle.weights.has_changed
                assert is_too_long or was_told or not self.ready, "a request failed while the server was ready"
                self._end(call, output)

    def _mask(self, sequence, took_s):
        set_masks(sequence, self._guess_rng.choice((1, 64, 64)))
        sequence.slow_grammar = took_s > 0.02
        self._flush()

    def send_step(self, shards, step, batch):
        self.late_masks += step.HasField("masks") and bool(self.engine.in_flight[0].void)
        self.probe_steps += self.engine.probe is not None
        if batch is not None:
            self.cluster.batches[step.epoch.number, step.step] = batch
        for shard in shards:
            self._links[shard].step(step)

    def set_mask_timer(self, is_running):
        if not is_running:
            self._mask_timer = None
        elif not self._mask_timer:
            timer = self._mask_timer = object()
            self.clock.after(MASK_WAIT_S, lambda: timer is self._mask_timer and self._flush(give_up_on_masks=True))

    def set_run_timer(self, run):
        self.clock.after(run.hold_s, lambda: (run.end_hold(), self._flush()))

    def _end(self, call, end):
        call.end, call.ended_at = end, self.clock.now

    def perform(self, action):
        assert self.exit_code is None, "an action followed the exit"
        match action:
            case events.Send(shard, request):
                self._links[shard].command(request)
                return
            case events.Connect(shard, epoch):
                assert shard not in self._links, "a shard has two links"
                if not self.cluster.remote:
                    self.hosts[shard].start_service()
                self._links[shard] = Link(self.hosts[shard], epoch, self.on_event, self._on_result)
            case events.Disconnect(shard):
                self._links.pop(shard).close()
                if not self.cluster.remote:
                    self.hosts[shard].service.die()
            case events.SetReady(ready):
                self.ready = ready
            case Note():
                self.on_note(action)
            case events.Answer(result):
                self.on_answer(result)
            case events.Exit(code):
                self.exit_code = code
        self.log.append((self.clock.now, action))
