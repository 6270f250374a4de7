"""The host runs ahead of the device."""

import socket

import numpy as np
import pytest
import torch

from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group, GroupAbortedError
from phalanx.shard.device.staging import Staging
from phalanx.shard.reporter import Reporter
from phalanx.shard.worker.rank import Rank
from phalanx.shard.worker.worker import Worker
from tests.shard.stand_ins import greedy_step, new_runner, packed, penalties_of

CPU = torch.device("cpu")


def test_launching_a_step_reads_nothing_from_the_device(tiny, monkeypatch):
    class ShapesOnly(ReferenceOps):
        """On torch's meta device, where any read of a value raises."""

        def rope_store(self, qkv, cos_sin, cache, layout):
            pass

        def attention(self, qkv, cache, layout, scale, *options):
            return qkv[:, : -2 * cache.kv_heads * cache.head_size]

        def sample(self, logits, sampling):
            return logits.argmax(-1).int()

    monkeypatch.setattr(Staging, "download", lambda self, tensor: torch.zeros_like(tensor, device="cpu"))
    runner = new_runner(tiny, ShapesOnly(torch.device("meta"), torch.float32))
    runner.join(Group(), 4)
    penalties = penalties_of((1, 0, 1, [5, -1]))
    step = greedy_step([[1, 2], [-1]], [2, 2], [[0], [1]], penalties=penalties, logprobs=packed(-1, 3))
    assert [len(entry.top_token_ids) for entry in runner.launch(step).wait().logprobs] == [3]
    # Nor does a run, although it has end tokens, and its penalties count its own samples.
    step = greedy_step([[-1], [-2]], [3, 3], [[0], [1]], penalties=penalties_of((1, 1, 0, [-2])))
    step.run.CopyFrom(pb.DecodeRun(steps=3, end_token_ids=[0]))
    assert len(runner.launch(step).wait().token_ids) == 6
    assert len(runner.launch(greedy_step([[-6]], [6], [[1]])).wait().token_ids) == 1


@pytest.fixture
def slow_device(tiny, monkeypatch):
    """A worker whose device finishes a step only when the test says so."""
    ours, theirs = socket.socketpair()
    worker, answers, busy = Worker(ours, 2), [], []
    monkeypatch.setattr(Reporter, "send_step", lambda self, response: answers.append(response))
    rank = Rank(worker._reporter)
    rank.group, rank._runner = Group(), new_runner(tiny, ReferenceOps(CPU, torch.float32))
    rank._runner.join(rank.group, 4)
    monkeypatch.setattr(Staging, "seal", lambda self: busy.append(self))
    monkeypatch.setattr(Staging, "is_done", lambda self: self not in busy)
    with ours, theirs:
        yield rank, lambda: worker._run_job(rank, worker._next_job(rank)), busy, answers


def test_a_step_is_queued_behind_the_one_whose_token_it_needs(slow_device):
    rank, poll, busy, answers = slow_device
    rank.step(greedy_step([[1, 2, 3]], [3], [[0]], step=1))
    rank.step(greedy_step([[-1]], [4], [[0]], step=2))
    for finished in (1, 2):
        poll()
        assert len(answers) == finished - 1
        busy.pop(0)
        poll()
        assert [answer.step for answer in answers] == [1, 2][:finished]
    rank.step(greedy_step([[1, 2, 3, *answers[0].token_ids]], [4], [[1]]))
    busy.pop()
    poll()
    assert answers[2].token_ids == answers[1].token_ids


def test_a_step_that_finishes_while_a_run_is_launched_is_answered_at_once(slow_device, monkeypatch):
    rank, _, busy, answers = slow_device
    rank.step(greedy_step([[1, 2, 3]], [3], [[0]], step=1))
    forward, answered = rank._runner._forward, []

    def finishing(launched):
        answered.append(len(answers))
        busy.clear()
        return forward(launched)

    monkeypatch.setattr(rank._runner, "_forward", finishing)
    rank.step(greedy_step([[-1]], [4], [[0]], step=2, run=pb.DecodeRun(steps=3)))
    assert answered == [0, 1, 1]


def test_a_step_that_an_abort_released_is_not_answered(slow_device):
    rank, _, busy, answers = slow_device
    rank.step(greedy_step([[1]], [1], [[0]]))
    rank.group.abort()
    busy.clear()
    with pytest.raises(GroupAbortedError):
        rank.answer()
    rank.leave()
    assert not answers
    assert not rank.launched


def test_staging_grows_without_disturbing_what_it_holds():
    staging, arrays = Staging(CPU), [np.arange(size, dtype=np.int64) for size in (3, 0, 100_001, 700_000, 5)]
    for _ in range(2):
        staging.reset()
        pinned = [staging.pin(array) for array in arrays]
        assert all(np.array_equal(a, b.numpy()) for a, b in zip(arrays, pinned, strict=True))


def test_a_change_of_threads_keeps_the_weights(tiny, monkeypatch):
    """As when a standby on another machine takes a peer's place."""
    monkeypatch.setattr(Reporter, "send_status", lambda self: None)
    rank, runners = Rank(Reporter(None)), []
    load = pb.Load(transport=pb.TRANSPORT_NONE, kv_cache_bytes=1 << 20)
    load.slice.CopyFrom(new_runner(tiny, ReferenceOps(CPU, torch.float32), model=str(tiny), dtype="float32").slice)
    load.slice.load_format, load.slice.folder = "auto", str(tiny)
    for threads in (1, 3):
        load.slice.threads = threads
        rank.load(pb.Epoch(), pb.Load.FromString(load.SerializeToString()))
        runners.append(rank._runner)
    assert runners[0] is runners[1]
    assert rank._runner.ops.stream._threads == 3
