"""What an operator is told about a rank that has no shard."""

from dataclasses import dataclass

from phalanx.scheduler.group.members.shard_view import ShardView


@dataclass(frozen=True)
class Missing:
    rank: int
    """In the full group."""
    address: str
    reason: str
    left_s: float | None
    then: str
    """What happens when that time is up, or with None what happens meanwhile."""
    advice: str

    def __str__(self) -> str:
        outlook = self.then.capitalize() if self.left_s is None else f"In {self.left_s:.0f} s {self.then}"
        return f"Rank {self.rank} ({self.address}) is missing: {self.reason}. {outlook}. {self.advice}"


def advise(shard: ShardView, is_known: bool, problem: str) -> str:
    """`problem` is what keeps a shard out although its worker has started."""
    another = "another shard with `phalanx shards add ADDRESS`"
    if not is_known or shard.is_drained:
        return f"Attach {another}."
    if not shard.connected:
        return f"Start the shard at {shard.address} again, or attach {another}."
    if not shard.is_up:
        return "Wait: its worker is being started."
    if problem:
        return f"It cannot rejoin, because {problem}. Put that right, or attach {another}."
    return "Wait: it is back."
