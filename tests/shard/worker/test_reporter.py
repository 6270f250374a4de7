"""A failure that a background thread finds stops the worker as an exception does."""

import socket

from phalanx.host.frames import read_frames
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.reporter import Reporter
from phalanx.shard.wire import Kind
from phalanx.shard.worker.jobs import Job, Jobs


def test_damage_ends_an_epochs_answers_and_outlasts_the_exceptions_that_follow():
    ours, theirs = socket.socketpair()
    reporter = Reporter(ours)
    jobs, first, second = Jobs(reporter, print, print), pb.Epoch(number=1), pb.Epoch(number=2)
    damage = pb.Failure(kind=pb.Failure.KIND_DAMAGED_WEIGHTS, message="a piece differs")
    jobs.obey(pb.ControlRequest(epoch=first, abort=pb.Abort()))
    reporter.fail(first, damage)
    reporter.send_step(pb.StepResponse(epoch=first, step=1))
    assert jobs.survives(first, pb.Failure(kind=pb.Failure.KIND_PEER_LOST))
    assert reporter.status.failure == damage and not jobs.is_due(Job(first, print))

    jobs.obey(pb.ControlRequest(epoch=second, abort=pb.Abort()))
    reporter.fail(first, damage)
    reporter.send_step(pb.StepResponse(epoch=second, step=2))
    ours.close()
    with theirs, theirs.makefile("rb") as wire:
        steps = [
            pb.StepResponse.FromString(payload).step for kind, _, payload in read_frames(wire) if kind == Kind.STEP
        ]
    assert steps == [2]
