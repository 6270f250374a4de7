"""A restarted scheduler seats shards where their weights are."""

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import RecoveryConfig
from phalanx.scheduler.group.members.roster import Roster


def seated(*last_seats):
    roster = Roster(RecoveryConfig(), list("abcd"[: len(last_seats)]), 2)
    for shard, seat in zip(roster.shards, last_seats, strict=True):
        shard.beat = pb.ControlResponse(last_seat=seat and {"size": 2, "gpu": f"GPU-{shard.address}", **seat})
    roster.restore_seats()
    return [(member.address, member.gpu) for member in roster.members]


def test_the_order_of_addresses_holds_for_new_shards_and_for_another_size_of_group():
    assert seated(None, None, None) == seated({"rank": 1, "size": 4}, None, {"rank": 0, "size": 1})
    assert seated(None, None, None) == [("a", ""), ("b", "")]


def test_a_rank_goes_to_the_shard_that_had_it_last():
    assert seated({"rank": 1}, None) == [("b", ""), ("a", "GPU-a")]
    promoted = seated({"rank": 0, "epoch": 1}, {"rank": 1, "epoch": 2}, {"rank": 0, "epoch": 2})
    assert promoted == [("c", "GPU-c"), ("b", "GPU-b")]
    assert seated({"epoch": 1, "run_started_at": 2}, None, {"epoch": 9, "run_started_at": 1})[0] == ("a", "GPU-a")
