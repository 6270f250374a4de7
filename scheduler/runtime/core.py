"""Joins the lifecycle to the engine. Like them it has no I/O and no clock, so the simulation runs this same code."""

from collections.abc import Sequence as Listed
from dataclasses import replace
from typing import Protocol

from phalanx.errors import PhalanxError, UnavailableError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.batch import Batch
from phalanx.scheduler.engine.engine import Engine, Step, Token
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.group import events
from phalanx.scheduler.group.lifecycle import Lifecycle
from phalanx.scheduler.telemetry.crash_report import describe_steps

MASK_WAIT_S = 0.02
"""How long a step is held up for a grammar's mask."""


class Io(Protocol):
    def perform(self, action: events.IoAction) -> None: ...

    def send_step(self, shards: Listed[int], step: pb.StepRequest, batch: Batch | None) -> None:
        """`batch` is None for a message of masks."""

    def deliver(self, outputs: list[tuple[Sequence, Token | PhalanxError]]) -> None: ...

    def set_mask_timer(self, is_running: bool) -> None:
        """Once it has run for MASK_WAIT_S, call `flush(give_up_on_masks=True)`. Starting it again does not reset it."""


class Core:
    """After any change to it or to its engine, `flush` sends the steps and the tokens that follow."""

    def __init__(self, config: Config, run_id: str, addresses: Listed[str], io: Io) -> None:
        self.engine = Engine(config)
        self.lifecycle = Lifecycle(config, run_id, addresses)
        self._config = config
        self._io = io
        self._abandoned: list[Step] = []

    def on_event(self, event: events.Event, now: float) -> None:
        engine = self.engine
        oldest_step = engine.in_flight[0].number if engine.in_flight else None
        work = events.Work(
            len(engine.batcher.running) + len(engine.batcher.waiting), oldest_step, engine.fruitful_steps
        )
        for action in self.lifecycle.on(event, now, work):
            self._perform(action, now)

    def on_result(self, shard: int, result: pb.StepResponse) -> None:
        for rank, member in enumerate(self.lifecycle.roster.members):
            if member.index == shard:
                self.engine.on_result(rank, result)

    def flush(self, give_up_on_masks: bool = False) -> None:
        engine = self.engine
        self._send_masks(give_up_on_masks)
        while step := engine.next_step():
            shards = [member.index for member in self.lifecycle.roster.members]
            self._io.send_step(shards, step, engine.in_flight[-1].batch)
            self._send_masks()
        if outputs := engine.outputs:
            engine.outputs = []
            self._io.deliver(outputs)

    def _send_masks(self, give_up: bool = False) -> None:
        if masks := self.engine.next_masks(give_up):
            self._io.send_step([self.lifecycle.roster.members[0].index], masks, None)
        self._io.set_mask_timer(self.engine.step_awaiting_masks is not None)

    def _perform(self, action: events.Action, now: float) -> None:
        engine = self.engine
        match action:
            case events.OpenEpoch(epoch, num_blocks, limits, lacks_graphs, rope_switch):
                engine.rope_switch = rope_switch
                engine.open_epoch(epoch, num_blocks, limits.max_step_tokens, limits.max_seqs, lacks_graphs)
            case events.Fence():
                self._abandoned = engine.fence()
            case events.Refuse(reason):
                engine.refusal = reason
            case events.FailRequests(reason, arrived_before):
                for sequence in engine.sequences:
                    if sequence.arrived_at < arrived_before:
                        engine.fail(sequence, UnavailableError(reason))
            case events.Blame(cause):
                guilty, is_search = engine.blame(self._abandoned, cause, now)
                self.on_event(events.Blamed(guilty.request.id if guilty else None, is_search), now)
            case events.Report():
                steps, self._abandoned = describe_steps(self._abandoned, self._config.crash_report_prompts), []
                self._io.perform(replace(action, details=action.details | {"steps_in_flight": steps}))
            case _:
                self._io.perform(action)
