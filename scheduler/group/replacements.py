"""Whether a shard can take a rank in a group that open requests already depend on."""

from collections.abc import Sequence

from phalanx.errors import ConfigError
from phalanx.scheduler.config import Config
from phalanx.scheduler.group.members.shard_view import ShardView
from phalanx.scheduler.group.placement import Placement, arithmetic_of, fixed_blocks


def misfit(config: Config, placement: Placement, rank: int, shard: ShardView) -> str:
    """Why it cannot have the rank, or "" if it can."""
    machine, wanted = shard.beat.worker.machine, placement.arithmetic[min(rank, len(placement.arithmetic) - 1)]
    if placement.device == "cuda" and placement.dtype == "bfloat16" and not machine.gpu_bfloat16:
        return "its GPU has no bfloat16"
    found = {arithmetic_of(config, placement, machine, gpu) for gpu in machine.gpus or [""]}
    if wanted in found:
        return ""
    return f"it has {' or '.join(sorted(found))}, and the rank began with {wanted}, so open streams would change"


def check_members(config: Config, placement: Placement, members: Sequence[ShardView]) -> None:
    for rank, member in enumerate(members):
        if reason := misfit(config, placement, rank, member):
            pin = ", or restart with a --cpu-arithmetic that all have" if placement.instruction_set else ""
            raise ConfigError(
                f"{member.address} cannot be rank {rank}: {reason}. Give it a machine like the first{pin}."
            )


def blocks_that_fit(config: Config, placement: Placement, members: Sequence[ShardView], usual: int) -> int:
    """A replacement with less memory makes this epoch's cache smaller, as long as the longest request still fits.

    `usual` is the cache of a group of this size. If even that is too small for it, such a request waits.
    """
    rank, smallest = min(enumerate(members), key=lambda entry: entry[1].beat.worker.capacity_blocks)
    groups = placement.cache_groups
    blocks = fixed_blocks(config, groups) or min(smallest.beat.worker.capacity_blocks, usual)
    if (tokens := groups.longest_in(blocks)) < placement.max_model_len <= groups.longest_in(usual):
        raise ConfigError(
            f"{smallest.address} cannot be rank {rank}: its KV cache would hold {tokens:,} tokens, and a "
            f"request may have {placement.max_model_len:,}. Give it more memory, or restart with a lower "
            "--max-model-len."
        )
    return blocks
