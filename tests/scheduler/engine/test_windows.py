"""What sliding windows free, through the prefix cache and a fault."""

from collections import deque
from random import Random

import pytest

from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.cache_groups import CacheGroup, CacheGroups, blocks_for
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.engine import Engine
from phalanx.shard.mirror.mirror import Mirror
from tests.simulation.memory import Copier, Machine
from tests.simulation.model import PagedModel, alone, make_request

WINDOW, STEP = 128, 32
GEMMA = (0, *[WINDOW] * 5)
GROUPS = CacheGroups(tuple(map(CacheGroup, GEMMA)), STEP)
PROMPT = Random(0).choices(range(1, 900), k=8 * WINDOW)


class Server:
    def __init__(self, blocks=2000, lag=0):
        self.engine, self._machine, self._lag, self._epochs = Engine(Config.of("fake")), Machine(), lag, 0
        self.engine.refusal, self.engine.batcher.groups = "", GROUPS
        self.engine.clear_cache(blocks, 2 * blocks, 1)
        self.most_held = self.computed = 0
        self.recover()

    def recover(self):
        """The new rank has nothing but the mirror."""
        self.engine.fence()
        self._epochs += 1
        self.engine.open_epoch(pb.Epoch(run_id="run", number=self._epochs), STEP, 8)
        self._model, self._mirror, self._sent = PagedModel(cache := {}, 0, GEMMA), Mirror(), deque()
        self._mirror.use(Copier(cache, self._machine, [[0]], 0, Random(0), {"restores": 0}, self._lag))

    def run(self, until=lambda: False):
        engine = self.engine
        while engine.sequences and not until():
            self._sent.extend(iter(engine.next_step, None))
            self.most_held = max(self.most_held, engine.batcher.pool.size - engine.batcher.pool.free)
            self._mirror.before(step := self._sent.popleft())
            result = self._model.step(step)
            self.computed += len(step.token_ids) // 4
            self._mirror.after(step, self._model.written)
            self._mirror.report(result)
            engine.on_result(0, result)

    def complete(self, prompt, tokens=40):
        sequence = self.engine.submit(make_request("", prompt, max_tokens=tokens), 0)
        self.run()
        assert sequence.output.tolist() == alone(sequence.request)
        return sequence


def test_a_long_sequence_never_holds_much_more_than_its_windows():
    (server := Server()).complete(PROMPT)
    assert server.most_held < 0.35 * len(GEMMA) * blocks_for(len(PROMPT))


@pytest.mark.parametrize("lag", [0, 8])
def test_the_longest_sequence_that_the_cache_promises_runs_with_no_preemption(lag):
    server = Server(blocks := GROUPS.blocks_needed(len(PROMPT)), lag)
    assert GROUPS.longest_in(blocks) == len(PROMPT) > 2 * blocks * BLOCK_SIZE // len(GEMMA)
    server.complete(PROMPT[:-200], 200)
    assert server.engine.batcher.preemptions == 0


def test_a_prefix_is_found_wherever_its_window_is_still_cached():
    (server := Server()).complete(PROMPT)
    assert server.complete([*PROMPT[:500], 0, *PROMPT[:20]]).cached_tokens == 496
    # This cache has had to reuse the blocks of earlier windows, and still has the last one.
    (server := Server(GROUPS.blocks_needed(len(PROMPT) + 80))).complete(PROMPT, 4)
    assert server.complete([*PROMPT, 1, 2]).cached_tokens == len(PROMPT)
    assert server.complete(PROMPT[:500]).cached_tokens == 0


@pytest.mark.parametrize("lag", [0, 3])
def test_a_fault_at_any_length_costs_only_the_steps_that_the_mirror_lacks(lag):
    server = Server(lag=lag)
    sequence = server.engine.submit(make_request("", PROMPT[:400], max_tokens=80), 0)
    for position in (200, 300, *range(400, 475, 5)):
        server.run(lambda due=position: sequence.scheduled >= due)
        server.recover()
        assert server.engine.lost_tokens <= lag * STEP and server.engine.kept_tokens
    server.run()
    assert sequence.output.tolist() == alone(sequence.request)
