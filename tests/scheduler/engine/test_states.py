"""Recurrent states: the batcher's random trials with a hybrid model, and where states are saved."""

import random
from collections import Counter

import pytest

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.cache.state_pool import SavedState
from phalanx.scheduler.engine.engine import Engine
from phalanx.scheduler.sampling import JSON_OBJECT
from tests.scheduler.engine.test_batcher import Trial, run_trials
from tests.scheduler.engine.test_not_finite import DamagedTrial
from tests.simulation.model import Oracle, make_request
from tests.simulation.states import shorten_intervals

_STATE_COUNTS = (2, 3, 4, 7, 12, 40, 40)


class HybridTrial(Trial):
    state_counts = _STATE_COUNTS

    def _check_pool(self):
        super()._check_pool()
        batcher = self._engine.batcher
        held = [state for each in batcher.running for state in each.cache.states._at.values()]
        numbers = {each.state if isinstance(each, SavedState) else each for each in held} - {None}
        assert batcher.states.used == len(numbers), "a state has leaked"
        if not batcher.running:
            kept = [*batcher.states._resident, *batcher.states._by_key.values()]
            assert all(saved.key and not saved.holders for saved in kept), "a saved state has leaked"
            if mirror := batcher.state_mirror:
                assert mirror.used_pages == len({saved for saved in kept if saved.page is not None}), "leaked pages"


class DamagedHybridTrial(DamagedTrial):
    state_counts = _STATE_COUNTS


@pytest.fixture
def short_intervals(monkeypatch):
    shorten_intervals(monkeypatch.setattr)


@pytest.mark.usefixtures("short_intervals")
@pytest.mark.slow
def test_each_request_gets_the_tokens_that_it_would_alone_and_no_state_leaks():
    seen = run_trials(HybridTrial, 120)
    names = ("preemptions", "right guesses", "wrong guesses", "prefix hits", "cancels in flight", "steps sent ahead")
    assert [name for name in (*names, "steps alone", "late masks", "restored states") if seen[name] < 15] == []


@pytest.mark.usefixtures("short_intervals")
def test_only_requests_with_a_bad_token_fail():
    assert run_trials(DamagedHybridTrial, 40)["innocents computed again"] >= 3


class Server:
    """An engine with the real intervals. Its rank always samples token 5, and confirms copies `lag` steps late."""

    def __init__(self, states=64, pages=128, blocks=4000, step_tokens=512, lag=0, **flags):
        self.engine = Engine(Config.of("fake", **flags))
        self.engine.refusal = ""
        self.engine.clear_cache(blocks, 2 * blocks if pages else 0, 1 << 10, states, pages, 1 << 20)
        self.computed = Counter()
        """The tokens that answered steps have computed for each sequence."""
        self.copies, self.mirror_fails = 0, False
        """How many states the answered steps were to copy, and whether the rank reports its steps as not copied."""
        self._step_tokens, self._lag, self._epochs = step_tokens, lag, 0
        self._open()

    def _open(self):
        self._epochs += 1
        self._epoch, self._sent = pb.Epoch(run_id="run", number=self._epochs), []
        self.engine.open_epoch(self._epoch, self._step_tokens, 256)

    def submit(self, prompt, max_tokens=1, **options):
        return self.engine.submit(make_request("", prompt, 20_000, max_tokens=max_tokens, **options), 0)

    def step(self, late_masks=False):
        engine = self.engine
        self._sent += iter(engine.next_step, None)
        if engine.step_awaiting_masks:
            for sequence in engine.sequences:
                sequence.set_mask(None if late_masks else b"", is_slow=False)
            engine.next_masks(give_up=True)
            self._sent += iter(engine.next_step, None)
        step = self._sent.pop(0)
        for chunk in engine.in_flight[0].batch:
            self.computed[chunk.sequence] += chunk.stop - chunk.start
        ids, mirrored = [5] * (len(step.sampled) // 4), max(step.step - self._lag, 0)
        response = pb.StepResponse(epoch=self._epoch, step=step.step, token_ids=ids, mirrored_step=mirrored)
        response.unmirrored_steps.extend([step.step] * self.mirror_fails)
        self.copies += len(step.state_saves) // 8
        engine.on_result(0, response)

    def finish(self):
        while self.engine.sequences or self._sent:
            self.step()

    def cached_tokens(self, prompt, **options):
        sequence = self.submit(prompt, **options)
        self.finish()
        return sequence.cached_tokens

    def fail(self):
        """Returns how far each stream has gone back."""
        streams = self.engine.batcher.running
        self.engine.fence()
        self._open()
        return [each.length - 1 - each.scheduled for each in streams]


def _text(seed, length):
    return random.Random(seed).choices(range(6, 1000), k=length)


@pytest.mark.parametrize("length", [17, 96, 97, 99, 104, 700])
@pytest.mark.parametrize("rewritten", [0, 4])
def test_a_next_turn_reuses_every_whole_block_but_the_last_of_what_it_repeats(length, rewritten):
    server, prompt = Server(), _text(0, length)
    server.cached_tokens(prompt, max_tokens=20)
    repeated = prompt[: length - rewritten]
    assert server.cached_tokens(repeated + _text(1, 40)) == min(len(repeated), length - 1) // 16 * 16


def test_a_shared_system_prompt_is_a_hit_once_two_requests_have_parted_there():
    server, system = Server(), _text(0, 340)
    assert [server.cached_tokens(system + _text(seed, 60)) for seed in range(1, 5)] == [0, 256, 336, 336]


def test_requests_that_arrive_together_compute_what_they_share_at_most_twice():
    server = Server(step_tokens=4096)
    sequences = [server.submit(_text(0, 100) + _text(seed // 2 + 1, 60)) for seed in range(8)]
    other = server.submit(_text(99, 50))
    server.step()
    assert other.finished
    server.finish()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 144, 0, 144, 96, 144, 96, 144]


def test_tenants_share_no_state():
    server, prompt = Server(), _text(0, 100)
    assert [server.cached_tokens(prompt, tenant=tenant) for tenant in "abab"] == [0, 0, 96, 96]


@pytest.mark.parametrize("pages", [0, 16])
@pytest.mark.parametrize("step_tokens", [100, 512, 8192])
def test_a_long_prefill_leaves_most_of_the_prefix_cache(pages, step_tokens):
    server, prompts = Server(states=16, pages=pages, step_tokens=step_tokens), [_text(seed, 44) for seed in range(14)]
    for prompt in [*prompts, _text(99, 12_000)]:
        server.cached_tokens(prompt)
    assert [server.cached_tokens(prompt) for prompt in prompts[:3:-1]] == [32] * 10


def test_a_state_that_only_the_mirror_has_is_a_hit():
    server, prompts = Server(states=2, pages=20), [_text(seed, 44) for seed in range(10)]
    assert [server.cached_tokens(prompt) for prompt in prompts * 2] == [0] * 10 + [32] * 10


def test_a_prompt_stays_cached_when_the_first_copies_of_its_blocks_are_evicted():
    server, start = Server(blocks=20), _text(0, 100)
    server.cached_tokens(start + _text(1, 40))
    server.cached_tokens(prompt := start + _text(2, 40))
    server.cached_tokens(_text(3, 170))
    assert server.cached_tokens(prompt) == 128


def test_a_preempted_sequence_resumes_from_its_last_saved_state():
    server = Server(blocks=64)
    _, younger = server.submit(_text(0, 300), 330), server.submit(_text(1, 100), 400)
    server.finish()
    assert server.engine.batcher.preemptions
    assert 499 < server.computed[younger] < 499 + 192


def test_the_states_limit_how_many_sequences_run():
    server = Server(states=7)
    for seed in range(5):
        server.submit(_text(seed, 20), 5)
    server.step()
    assert (server.engine.batcher.running_count, server.engine.queued) == (3, 2)
    server.finish()
    assert server.engine.batcher.states.used == 0


@pytest.mark.parametrize(("states", "again"), [(8, 1), (2, 12)])
def test_a_late_mask_costs_one_token_or_with_no_state_to_spare_goes_back_to_a_saved_one(states, again):
    server = Server(states=states, step_tokens=32, lag=100)
    sequence = server.submit(_text(0, 60), 3, constraint=JSON_OBJECT)
    server.step()
    server.step(late_masks=True)
    sequence.set_mask(b"", is_slow=False)
    server.finish()
    assert server.computed[sequence] == 62 + again


@pytest.mark.parametrize(
    ("lag", "states", "guesses", "constraint"),
    [(0, 8, 0, None), (30, 8, 0, None), (30, 8, 0, JSON_OBJECT), (0, 200, 64, None), (10, 200, 64, None)],
)
def test_a_fault_at_any_step_takes_a_stream_back_at_most_256_tokens(lag, states, guesses, constraint):
    """The streams reach their saves in the same step, and 8 states are the fewest that four streams can have."""
    server, rng = Server(states, pages=8, step_tokens=8192, lag=lag), random.Random(0)
    engine = server.engine
    engine.speculator.spare_tokens = guesses
    engine.speculator.new_guesser = lambda each, _: Oracle(rng, [5] * 1000, each)
    streams = [server.submit(_text(seed, 2000), 1000, constraint=constraint) for seed in range(4)]
    worst = 0
    for _ in range(lag + 2):
        server.step()
    while max(len(stream.output) for stream in streams) < 650:
        server.step()
        confirmed = [max(each.position for each in s.cache.states._anchors if each.page is not None) for s in streams]
        behind = [stream.length - 1 - position for stream, position in zip(streams, confirmed, strict=True)]
        worst = max(worst, *behind)
    assert 180 < worst <= 256
    assert server.fail() == behind
    assert (engine.speculator.acceptance.guessed > 500) == bool(guesses)


def test_a_mirror_with_one_page_follows_a_stream():
    server = Server(pages=1)
    sequence = server.submit(_text(0, 100), 1000)
    while len(sequence.output) < 700:
        server.step()
    assert server.fail() == [799 - (96 + 3 * 192)]


def test_a_mirror_that_keeps_failing_gets_few_copies_holds_no_states_and_then_catches_up():
    server = Server(states=16)
    server.mirror_fails, sequence = True, server.submit(_text(0, 100), 2000)
    while len(sequence.output) < 1600:
        server.step()
    assert server.copies <= 2 * 1600 // 16
    assert server.engine.batcher.states.available >= 14
    server.mirror_fails = False
    for _ in range(20):
        server.step()
    assert server.fail()[0] <= 32


def test_a_copy_that_fails_once_is_made_again_at_once():
    server = Server()
    server.mirror_fails, _ = True, server.submit(_text(0, 110), 100)
    server.step()
    server.mirror_fails = False
    for _ in range(4):
        server.step()
    assert (server.copies, server.fail()) == (2, [18])
