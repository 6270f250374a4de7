"""Steps that no request asked for: they prove a group, compile kernels and measure memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from phalanx.formats.step_columns import COLUMNS
from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.collectives.group import Group
from phalanx.shard.runner.inputs import most_samples
from phalanx.shard.weights.partition import split


def trial_step(
    query_lens: Sequence[int], context_lens: Sequence[int], block: int = 0, samples_each: int = 1
) -> pb.StepRequest:
    """Every sequence samples with every costly option, and all their blocks are that one."""
    sampled = np.arange(len(query_lens), dtype="<i4").repeat(samples_each)

    def each(value: float, dtype: str = "<i4", count: int = len(sampled)) -> bytes:
        return np.full(count, value, dtype).tobytes()

    columns: dict[str, Any] = {column.name: each(column.warmup, column.dtype) for column in COLUMNS}
    return pb.StepRequest(
        token_ids=each(0, count=sum(query_lens)),
        query_lens=np.array(query_lens, "<i4").tobytes(),
        context_lens=np.array(context_lens, "<i4").tobytes(),
        block_tables=each(block, count=sum(-(-length // BLOCK_SIZE) for length in context_lens)),
        sampled=sampled.tobytes(),
        **columns,
        penalties=pb.Penalties(
            rows=np.array([0, 0, 1, 0], "<i4").tobytes(), settings=each(1, "<f4", 3), token_ids=each(0, count=1)
        ),
    )


def join_steps(limits: pb.Slice, num_blocks: int, compiles: bool = True) -> list[pb.StepRequest]:
    """A decode, and before it a prefill if that has kernels of its own to compile.

    They use a spare block, since the scheduler's blocks may hold what open streams need.
    """
    length, block = min(2, limits.max_num_batched_tokens, limits.max_model_len - 1), num_blocks + 1
    if not compiles:
        return [trial_step([1], [1], block)]
    return [trial_step([length], [length], block), trial_step([1], [length + 1], block)]


def largest_step(limits: pb.Slice) -> pb.StepRequest:
    """The most tokens and the most samples that the scheduler can send at once."""
    tokens = min(limits.max_num_batched_tokens, limits.max_num_seqs * limits.max_model_len)
    lengths = [len(part) for part in split(tokens, min(tokens, limits.max_num_seqs))]
    step = trial_step(lengths, lengths, samples_each=min(most_samples(limits) // len(lengths), *lengths))
    step.scored_rows = step.scored_token_ids = step.scored_logprobs = bytes(4 * min(tokens, 256))
    return step


class StandInGroup(Group):
    """Allocates what a real group's collectives do, and needs no peer. Its results are meaningless."""

    capturable = False

    def __init__(self, rank: int, size: int, deterministic: bool) -> None:
        super().__init__(rank, size)
        self._deterministic = deterministic

    def all_reduce(self, x: Tensor) -> Tensor:
        return x.new_zeros(self.size, *x.shape).sum(0) if self._deterministic and self.size > 1 else x

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        return x if self.size == 1 else x.new_zeros(2, len(x), sum(widths))[0].clone()

    def all_gather(self, parts: Sequence[Tensor], widths: Sequence[int]) -> Tensor:
        return self.gather(parts[0], widths)
