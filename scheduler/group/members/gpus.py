"""Which GPU each shard uses."""

from collections.abc import Collection, Sequence

from phalanx.scheduler.group.members.shard_view import ShardView


def assign_gpus(members: Sequence[ShardView], barred: Collection[str] = (), busy: Collection[str] = ()) -> list[str]:
    """A GPU for each, or "" for one that must go without. Survivors keep theirs; then the choosiest choose.

    A `busy` GPU is taken only if there is no other.
    """
    seen = [[gpu for gpu in member.beat.worker.machine.gpus if gpu not in barred] for member in members]
    gpus = [""] * len(members)
    for rank in sorted(range(len(members)), key=lambda r: (members[r].gpu not in seen[r], len(seen[r]))):
        choices = sorted(seen[rank], key=lambda gpu: (gpu != members[rank].gpu, gpu in busy))
        gpus[rank] = next((gpu for gpu in choices if gpu not in gpus), "")
    return gpus
