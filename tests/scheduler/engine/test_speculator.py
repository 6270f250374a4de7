"""What is guessed, and when."""

import random

import pytest

from phalanx.errors import ConfigError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.engine import Engine
from phalanx.scheduler.engine.guesser import Guesser
from phalanx.scheduler.engine.sequence import Sequence
from phalanx.scheduler.speculation_settings import SpeculationSettings, read_speculation_settings
from phalanx.shard.runner.inputs import ints, rows_from_end
from tests.simulation.model import make_request, response

PASSAGE = list(range(100, 400))


def guessed(prompt, most=3, **settings):
    sequence = Sequence(make_request("", prompt), 1, 0)
    return Guesser(sequence, SpeculationSettings(**settings)).guess(most).tokens.tolist()


def test_the_latest_of_the_longest_matches_is_followed():
    start = PASSAGE[:8]
    assert guessed([*start, 1, 2, 3, *start, 4, 5, 6, *start[4:], 7, 8, 9, *start]) == [4, 5, 6]
    assert guessed([*start, 4, 5, 6, *start[4:], 7, 8, 9, *start], longest_match=4) == [7, 8]
    assert guessed([*start, 4, 5, 6, *start], shortest_match=9) == []
    assert guessed([1]) == guessed(PASSAGE) == []


def test_a_repetition_is_guessed_beyond_what_has_been_seen_of_it():
    assert guessed([7, 8, 9] * 10, most=7) == [7, 8, 9, 7, 8, 9, 7]


def test_bytes_that_match_across_tokens_are_no_match():
    assert guessed([256, 512, 0, 5, 1, 2]) == []


def run(texts, prompt, **flags):
    """The model writes those texts. Returns the engine, and its steps with whether each was sent ahead."""
    engine, sent, steps = Engine(Config.of("fake", **flags)), [], []
    engine.refusal = ""
    engine.clear_cache(2000)
    engine.open_epoch(pb.Epoch(run_id="run", number=1), 512, 256)
    engine.speculator.spare_tokens = 16
    sequences = [engine.submit(make_request(i, prompt, max_tokens=len(t), seed=i), 0) for i, t in enumerate(texts)]
    while engine.sequences:
        while step := engine.next_step():
            steps.append(bool(sent))
            sent.append(step)
        step = sent.pop(0)
        stops, sampled = ints(step.context_lens), ints(step.sampled).tolist()
        samples = zip(sampled, rows_from_end(sampled), ints(step.seeds)[::2], strict=True)
        engine.on_result(0, response(step, [texts[seed][stops[i] - after - len(prompt)] for i, after, seed in samples]))
    assert [sequence.output.tolist() for sequence in sequences] == texts
    return engine.speculator.acceptance, steps


def test_a_copy_takes_few_steps_and_finds_its_place_again_after_an_edit():
    acceptance, steps = run([[*PASSAGE[:150], 1, 2, 3, *PASSAGE[160:]]], PASSAGE)
    assert len(steps) < 45
    assert sum(acceptance.accepted) > 0.9 * acceptance.guessed


def test_text_that_never_repeats_keeps_two_steps_in_flight():
    acceptance, steps = run([PASSAGE], [1])
    assert (acceptance.drafts, sum(steps)) == (0, len(PASSAGE) - 1)


def test_matches_that_keep_failing_stop_being_tried():
    rng = random.Random(0)
    acceptance, steps = run([[token for _ in range(300) for token in (1, 2, rng.randrange(10, 1000))]], [1])
    assert acceptance.drafts < 0.1 * len(steps)


@pytest.mark.parametrize(
    ("count", "options", "guesses"),
    [
        (8, {}, True),
        (9, {}, False),
        (3, {"speculative_config": '{"method": "ngram", "disable_by_batch_size": 2}'}, False),
    ],
)
def test_nothing_is_guessed_under_load(count, options, guesses):
    acceptance, _ = run([[7] * 40] * count, [7] * 20, **options)
    assert bool(acceptance.drafts) == guesses


def test_vllms_settings_are_read():
    text = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4, "model": null}'
    assert read_speculation_settings(text)[:3] == (3, 2, 4)
    assert read_speculation_settings('{"model": "[ngram]", "prompt_lookup_max": 1}')[1:3] == (1, 1)
    acceptance, _ = run([PASSAGE], PASSAGE, speculative_config=text)
    assert len(acceptance.accepted) == 3 and acceptance.accepted[2] > 50


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("ngram", "must be JSON"),
        ('{"method": "eagle3", "model": "a/b"}', "has eagle3; the methods are ngram, draft_model and mtp"),
        ('{"num_speculative_tokens": 5}', "has no method"),
        ('{"method": "ngram", "num_speculative_tokens": 0}', "num_speculative_tokens is 0"),
        ('{"method": "ngram", "tokens": 5}', "has tokens; it takes method, num_speculative_tokens"),
        ('{"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}', "is more than prompt_lookup_max"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(text, complaint):
    with pytest.raises(ConfigError, match=complaint):
        Config.of("fake", speculative_config=text)
