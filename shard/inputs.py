"""Turns a step's message into tensors."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from phalanx.kernels.ops import BLOCK_SIZE, Layout
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.models.rope_table import RopeTable
from phalanx.shard.staging import Staging
from phalanx.shard.tables import Tables

Ints = npt.NDArray[np.int32]


def ints(packed: bytes) -> Ints:
    return np.frombuffer(packed, "<i4")


def indices(packed: bytes, limit: int) -> Ints:
    """Kernels trust what they are given, and on a GPU one bad index costs the process."""
    values = ints(packed)
    if len(values) and not 0 <= values.min() <= values.max() < limit:
        raise ValueError("A step has an index out of range.")
    return values


def resolve_tokens(token_ids: Ints, previous: Tensor, vocab_size: int, staging: Staging) -> Tensor:
    """Puts the previous step's samples in the places that refer to them, on the device: they may not exist yet."""
    lowest = token_ids.min()
    if not -len(previous) <= lowest <= token_ids.max() < vocab_size:
        raise ValueError("A step has a token id out of range.")
    known = staging.upload(token_ids)
    if lowest >= 0:
        return known
    sources = np.where(token_ids < 0, -1 - token_ids, len(previous) + np.arange(len(token_ids)))
    return torch.cat([previous, known]).index_select(0, staging.upload(sources))


@dataclass(frozen=True)
class Inputs:
    token_ids: Tensor  # [T]
    layout: Layout
    sampled_rows: Tensor  # [R]

    @property
    def shape(self) -> tuple[int, int, int]:
        """Inputs of one shape are at the same addresses, so one capture serves them all.

        Those of token_ids and layout do not depend on R.
        """
        return len(self.token_ids), len(self.layout.context_lens), len(self.sampled_rows)


class InputBuffer:
    """One buffer on the device that every step's inputs are copied into."""

    def __init__(self, limits: pb.Slice, num_blocks: int, device: torch.device, rope: RopeTable | None = None) -> None:
        """The cache must have one block more than `num_blocks`, for padding to write to."""
        self._limits = limits
        self._num_blocks = num_blocks
        self._tables = Tables()
        self._rope = rope
        tables = limits.max_num_seqs * -(-limits.max_model_len // BLOCK_SIZE)
        size = 2 * limits.max_num_batched_tokens + 3 * limits.max_num_seqs + 1 + tables
        self._layout = torch.zeros(size, dtype=torch.int32, device=device)
        self._token_ids = self._layout.new_zeros(limits.max_num_batched_tokens)
        self._sampled_rows = self._layout.new_zeros(limits.max_num_seqs)

    def fill(self, step: pb.StepRequest, previous: Tensor, staging: Staging, padding: int = 0) -> Inputs:
        """Padding is sequences of one token, which follow the step's own."""
        token_ids, query_lens, context_lens = ints(step.token_ids), ints(step.query_lens), ints(step.context_lens)
        tables, sampled = indices(self._tables.expand(step), self._num_blocks), indices(step.sampled, len(query_lens))
        if not (
            0 < len(query_lens) == len(context_lens) <= self._limits.max_num_seqs
            and len(token_ids) == query_lens.sum() <= self._limits.max_num_batched_tokens
            and ((query_lens > 0) & (query_lens <= context_lens) & (context_lens <= self._limits.max_model_len)).all()
            and len(tables) == (-(-context_lens // BLOCK_SIZE)).sum()
            and len(sampled) <= len(query_lens)
            and len(step.rope_lens) in (0, len(step.query_lens))
        ):
            raise ValueError(f"Step {step.step} has a length out of range.")
        if padding:
            token_ids, query_lens, context_lens, tables = (
                np.append(part, np.full(padding, value, np.int32))
                for part, value in ((token_ids, 0), (query_lens, 1), (context_lens, 1), (tables, self._num_blocks))
            )

        query_ends, table_lens = query_lens.cumsum(), -(-context_lens // BLOCK_SIZE)
        table_starts = table_lens.cumsum() - table_lens
        positions = np.arange(len(token_ids)) + (context_lens - query_ends).repeat(query_lens)
        slots = tables[table_starts.repeat(query_lens) + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        if self._rope and self._rope.varies:
            least_lens = np.zeros_like(query_lens)
            least_lens[: len(step.rope_lens) // 4] = ints(step.rope_lens)
            positions = self._rope.place(positions, least_lens.repeat(query_lens), staging)
        parts = [positions, slots, np.append(0, query_ends), context_lens, table_starts]
        packed = staging.pin(np.concatenate([*parts, tables], dtype=np.int32))
        self._layout[: len(packed)].copy_(packed, non_blocking=True)
        sizes = [len(part) for part in parts]
        views = self._layout.split([*sizes, len(self._layout) - sum(sizes)])
        layout = Layout(*views, max_query_len=int(query_lens.max()), max_context_len=int(context_lens.max()))  # type: ignore[misc]
        ids = self._token_ids[: len(token_ids)]
        ids.copy_(resolve_tokens(token_ids, previous, self._limits.vocab_size, staging))
        rows = self._sampled_rows[: len(sampled)]
        rows.copy_(staging.pin((query_ends[sampled] - 1).astype(np.int32)), non_blocking=True)
        return Inputs(ids, layout, rows)
