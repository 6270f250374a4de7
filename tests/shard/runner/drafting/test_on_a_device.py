"""What drafting must get right on a device that is not the host."""

import socket

import torch

from phalanx.kernels.reference import ReferenceOps
from phalanx.shard.collectives.group import Group
from phalanx.shard.device.staging import Staging
from phalanx.shard.reporter import Reporter
from phalanx.shard.worker.rank import Rank
from tests.shard.runner.drafting.rig import draft_model
from tests.shard.stand_ins import greedy_step, new_runner, penalties_of


class ShapesOnly(ReferenceOps):
    """On torch's meta device, which raises on any read of a value, and on a tensor of the host."""

    def rope_store(self, qkv, cos_sin, cache, layout):
        pass

    def attention(self, qkv, cache, layout, scale, *options):
        return qkv[:, : -2 * cache.kv_heads * cache.head_size]

    def sample(self, logits, sampling):
        return logits.argmax(-1).int()


def test_drafting_reads_the_device_only_through_downloads(tiny, monkeypatch):
    monkeypatch.setattr(Staging, "download", lambda self, tensor: torch.zeros_like(tensor, device="cpu"))
    runner = new_runner(tiny, ShapesOnly(torch.device("meta"), torch.float32), drafter=draft_model(tiny))
    runner.join(Group(), 4)
    runner.run_draft_trial(10**6)
    step = greedy_step([[1, 2], [-1]], [2, 2], [[0], [1]], penalties=penalties_of((1, 0, 1, [5, -1])))
    for index, most in enumerate((2, 3)):
        step.drafting.entries.add(sequence=index, lane=index, most_guesses=most)
    assert [len(run.token_ids) for run in runner.launch(step).wait().drafts.runs] == [2, 3]


def test_earlier_steps_are_answered_before_a_rank_waits_for_samples(tiny, monkeypatch):
    """Rank 0 samples only with the step's masks, and the scheduler makes those from every rank's earlier answers."""
    events, polls, (ours, theirs) = [], iter([False] * 3), socket.socketpair()
    monkeypatch.setattr(Reporter, "send_step", lambda self, response: events.append(response.step))
    with ours, theirs:
        rank = Rank(Reporter(ours))
        rank.group = Group()
        rank._runner = new_runner(tiny, ReferenceOps(torch.device("cpu"), torch.float32), drafter=draft_model(tiny))
        rank._runner.join(rank.group, 4)
        monkeypatch.setattr(Staging, "is_done", lambda self: next(polls, True))
        monkeypatch.setattr(rank.group, "broadcast", lambda tokens: events.append("samples") or tokens)
        rank.step(greedy_step([[1, 2, 3]], [3], [[0]], step=1))
        (second := greedy_step([[-1]], [4], [[0]], step=2)).drafting.entries.add(most_guesses=1)
        rank.step(second)
    assert events == ["samples", 1, "samples", 2]
