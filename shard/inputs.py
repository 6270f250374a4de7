"""Turns a step's message into tensors."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from phalanx.kernels.ops import BLOCK_SIZE, Layout
from phalanx.protos import shard_pb2 as pb

Ints = npt.NDArray[np.int32]


def ints(packed: bytes) -> Ints:
    return np.frombuffer(packed, "<i4")


def resolve_tokens(packed: bytes, previous: Ints) -> Ints:
    """Puts the previous step's samples in the places that refer to them."""
    token_ids = ints(packed).copy()
    pending = token_ids < 0
    token_ids[pending] = previous[-1 - token_ids[pending]]
    return token_ids


@dataclass(frozen=True)
class Inputs:
    token_ids: Tensor  # [T]
    layout: Layout
    sampled_rows: Tensor  # [R]

    @property
    def shape(self) -> tuple[int, int, int]:
        """Inputs of one shape are at the same addresses, so one capture serves them all."""
        return len(self.token_ids), len(self.layout.context_lens), len(self.sampled_rows)


class InputBuffer:
    """One buffer on the device that every step's inputs are copied into."""

    def __init__(self, limits: pb.Slice, num_blocks: int, device: torch.device) -> None:
        self._limits = limits
        self._num_blocks = num_blocks
        tables = limits.max_num_seqs * -(-limits.max_model_len // BLOCK_SIZE)
        size = 3 * limits.max_num_batched_tokens + 4 * limits.max_num_seqs + 1 + tables
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)

    def fill(self, step: pb.StepRequest, previous: Ints) -> Inputs:
        token_ids = resolve_tokens(step.token_ids, previous)
        query_lens, context_lens, tables = ints(step.query_lens), ints(step.context_lens), ints(step.block_tables)
        table_lens = -(-context_lens // BLOCK_SIZE)
        # Kernels trust these, and on a GPU one bad index costs the process.
        if not (
            0 < len(query_lens) == len(context_lens) <= self._limits.max_num_seqs
            and len(token_ids) == query_lens.sum() <= self._limits.max_num_batched_tokens
            and ((query_lens > 0) & (query_lens <= context_lens) & (context_lens <= self._limits.max_model_len)).all()
            and len(tables) == table_lens.sum()
            and 0 <= tables.min() <= tables.max() < self._num_blocks
            and token_ids.max() < self._limits.vocab_size
        ):
            raise ValueError(f"Step {step.step} has a length, a block or a token id out of range.")

        query_ends = query_lens.cumsum()
        table_starts = table_lens.cumsum() - table_lens
        positions = np.arange(len(token_ids)) + (context_lens - query_ends).repeat(query_lens)
        slots = tables[table_starts.repeat(query_lens) + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        sampled_rows = query_ends[ints(step.sampled)] - 1
        parts = [token_ids, sampled_rows, positions, slots, np.append(0, query_ends), context_lens, table_starts]
        packed = torch.from_numpy(np.concatenate([*parts, tables], dtype=np.int32))
        self._buffer[: len(packed)] = packed
        sizes = [len(part) for part in parts]
        ids, rows, *views = self._buffer.split([*sizes, len(self._buffer) - sum(sizes)])
        layout = Layout(*views, max_query_len=int(query_lens.max()), max_context_len=int(context_lens.max()))  # type: ignore[misc]
        return Inputs(ids, layout, rows)
