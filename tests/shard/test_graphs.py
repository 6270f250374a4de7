import gc
import random

import pytest
import torch

from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group, GroupAbortedError
from phalanx.shard.graphs import graph_batches
from tests.shard.stand_ins import greedy_step, new_runner, stand_in_for_graphs


class GraphSafeOps(ReferenceOps):
    graph_safe = True


@pytest.fixture
def history(monkeypatch):
    return stand_in_for_graphs(monkeypatch)


def joined(tiny, group=None, **limits):
    runner = new_runner(tiny, GraphSafeOps(torch.device("cpu"), torch.float32), **limits)
    runner.join(group or Group(), 24)
    return runner


def test_padded_replays_give_the_tokens_of_eager_steps(tiny, history):
    def generate(runner):
        draw, lengths, results = random.Random(0), [0] * 6, []
        for _ in range(40):
            batch = draw.sample(range(6), draw.randint(1, 6))
            token_ids = [[draw.randrange(257) for _ in range(draw.choice([1] * 19 + [3]))] for _ in batch]
            for s, tokens in zip(batch, token_ids, strict=True):
                lengths[s] += len(tokens)
            tables = [range(4 * s, 4 * s + 4) for s in batch]
            sampled = [index for index in range(len(batch)) if draw.random() < 0.8]
            response = runner.launch(greedy_step(token_ids, [lengths[s] for s in batch], tables, sampled)).wait()
            results += zip(response.token_ids, [entry.logprob for entry in response.logprobs], strict=True)
        return torch.tensor(results)

    eager = generate(joined(tiny, enforce_eager=True))
    assert not history
    torch.testing.assert_close(generate(joined(tiny)), eager, atol=1e-4, rtol=0)
    assert history.count("begin") == len([1, 2, 4, 6])
    assert history.count("replay") > 25


def test_readiness_waits_for_no_capture_and_no_graph_outlives_its_epoch(tiny, history):
    runner, step = joined(tiny), greedy_step([[1]], [1], [[0]])
    for _ in range(2):
        assert not history
        runner.launch(step).wait()
        runner.launch(step).wait()
        runner.leave()
        assert history == ["begin", "end", "replay", "replay", "reset"]
        history.clear()
        runner.join(Group(), 24)


def test_an_abort_ends_a_capture_and_its_graph_is_destroyed(tiny, history):
    runner = joined(tiny, group := Group())
    group.abort()
    with pytest.raises(GroupAbortedError):
        runner.launch(greedy_step([[1]], [1], [[0]]))
    runner.leave()
    assert history == ["begin", "end", "reset"]
    assert gc.isenabled()


@pytest.mark.parametrize(("seqs", "tokens", "last"), [(1, 9, [1]), (256, 20, [16, 20]), (4000, 4096, [448, 512])])
def test_no_batch_is_padded_past_the_limits(seqs, tokens, last):
    assert graph_batches(pb.Slice(max_num_seqs=seqs, max_num_batched_tokens=tokens))[-2:] == last
