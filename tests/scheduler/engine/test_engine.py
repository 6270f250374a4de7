from array import array

import pytest

from phalanx.errors import OverloadedError, UnavailableError
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.engine import Engine
from tests.simulation.model import make_request, response


def _serving(num_blocks=8, max_step_tokens=64, lacks_graphs=False, **flags):
    engine = Engine(Config.of("fake", **flags))
    engine.refusal = ""
    engine.clear_cache(num_blocks)
    engine.open_epoch(pb.Epoch(run_id="run", number=1), max_step_tokens, flags.get("max_num_seqs", 256), lacks_graphs)
    return engine


def test_nothing_is_taken_before_the_first_group():
    with pytest.raises(UnavailableError, match="still starting"):
        Engine(Config.of("fake")).submit(make_request("a"), 0)


def test_the_queue_is_bounded_and_running_requests_are_not_in_it():
    engine = _serving(max_queued_requests=1, max_num_seqs=1)
    engine.submit(make_request("running"), 0)
    engine.next_step()
    waiting = engine.submit(make_request("waiting"), 0)
    with pytest.raises(OverloadedError, match="--max-queued-requests"):
        engine.submit(make_request("refused"), 0)
    engine.cancel(waiting)
    engine.submit(make_request("taken"), 0)
    assert [each.request.id for each in engine.sequences] == ["running", "taken"]


def test_one_step_is_sent_ahead_and_refers_to_the_samples_of_the_last():
    engine = _serving()
    for name in "ab":
        engine.submit(make_request(name), 0)
    _, second, third = (engine.next_step() for _ in range(3))
    assert list(array("i", second.token_ids)) == [-1, -2]
    assert third is None


def test_a_step_counts_once_every_rank_has_answered_it_and_those_before_it():
    engine = _serving(tensor_parallel_size=2)
    engine.submit(make_request("a"), 0)
    first, second = engine.next_step(), engine.next_step()
    for rank, step, token_id in [(0, first, 7), (0, first, 7), (0, second, 8), (1, second, 0)]:
        engine.on_result(rank, response(step, [token_id]))
    assert not engine.outputs
    engine.on_result(1, response(first, [0]))
    assert [token.token_id for _, token in engine.outputs] == [7, 8]


def test_the_token_sampled_ahead_of_a_stop_token_is_dropped():
    engine = _serving()
    engine.submit(make_request("a", stop_token_ids=(7,)), 0)
    first, second = engine.next_step(), engine.next_step()
    engine.on_result(0, response(first, [7]))
    engine.on_result(0, response(second, [8]))
    assert [(token.token_id, token.finish_reason) for _, token in engine.outputs] == [(7, "stop")]


def test_no_step_is_sent_ahead_of_the_last_token():
    engine = _serving()
    engine.submit(make_request("a", max_tokens=1), 0)
    assert engine.next_step()
    assert engine.next_step() is None


def test_the_size_of_a_decode_does_not_depend_on_its_context_even_with_penalties():
    def decode_bytes(prompt_len):
        engine = _serving(num_blocks=256, max_step_tokens=4096)
        engine.submit(make_request("a", [1] * prompt_len, presence_penalty=1), 0)
        first, _ = engine.next_step(), engine.next_step()
        engine.on_result(0, response(first, [7]))
        return engine.next_step().ByteSize()

    assert decode_bytes(20) == decode_bytes(2020)


def test_graphs_are_captured_one_at_a_time_and_only_while_nothing_else_is_open():
    engine = _serving(lacks_graphs=True)

    def answer(step, **fields):
        for rank in range(2):
            engine.on_result(rank, pb.StepResponse(epoch=step.epoch, step=step.step, **fields))

    capture = engine.next_step()
    assert (capture.captures_graph, engine.next_step()) == (True, None)
    sequence = engine.submit(make_request("a"), 0)
    answer(capture, lacks_graphs=True)
    step = engine.next_step()
    assert not step.captures_graph
    engine.cancel(sequence)
    answer(step, token_ids=[1])
    answer(engine.next_step(), lacks_graphs=False)
    assert engine.next_step() is None


@pytest.mark.parametrize("count", [3, 400])
def test_a_set_of_stop_tokens_of_any_size_ends_a_completion(count):
    stops = make_request("a", stop_token_ids=range(2 * count, 0, -2)).shared.end_token_ids
    assert [token for token in range(1000) if token in stops] == list(range(2, 2 * count + 1, 2))
