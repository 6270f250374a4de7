"""The layout of adapters for the CPU kernels, and those kernels' arguments. See csrc/low_rank.h."""

import torch
from torch import Tensor, int32

from phalanx.kernels.cpu.sizes import PANEL_ROWS, dense_elements, padded
from phalanx.kernels.cpu.stream import Arguments, Stream, check
from phalanx.kernels.low_rank import LowRankBank, LowRankTerm, even

_MOST_EARLY_TOKENS = 48
"""A larger step multiplies by B inside the base product, since more of its tokens share each reading of B."""
_ROW_SLACK = 48
"""The floats that the kernel may add to a row of its scratch, to round it up to an odd number of cache lines."""


def store(stream: Stream, bank: LowRankBank, slot: int, part: int, first: int, a: Tensor, b: Tensor) -> None:
    """`a` and `b` have an even rank, and the model's type."""
    (columns, parts), data, rank = bank.shape, bank.data[slot], len(a)
    # The parts of A share panels, so the rows that are there already must stay.
    panels = data[: bank.shape.a_elements(bank.max_rank)].view(-1, even(columns) // 2, 2 * PANEL_ROWS)
    is_paired = data.dtype == torch.bfloat16
    by_row = panels.unflatten(2, (-1, 2)).transpose(1, 2) if is_paired else panels.unflatten(2, (2, -1)).movedim(3, 1)
    pairs = torch.nn.functional.pad(a, (0, columns % 2)).unflatten(1, (-1, 2))
    for start in range(first - first % PANEL_ROWS, first + rank, PANEL_ROWS):
        low, high = max(start, first), min(start + PANEL_ROWS, first + rank)
        by_row[start // PANEL_ROWS, low - start : high - start] = pairs[low - first : high - first]
    start = panels.numel() + sum(map(padded, parts[:part])) * even(bank.max_rank)
    stream.call("pack", b, *b.shape, *b.stride(), data[start : start + dense_elements(*b.shape)])


def arguments(stream: Stream, term: LowRankTerm, dtype: torch.dtype, tokens: int) -> Arguments:
    """Those that every kernel takes of a term. The call must hold the bank."""
    bank, (columns, parts) = term.bank, term.bank.shape
    check("slots", term.slots, int32, tokens)
    check("A slot", bank.data[0], dtype, bank.shape.elements(bank.max_rank))
    addresses = [tensor.data_ptr() for tensor in (bank.data, bank.places, bank.scales)]
    sizes = len(bank.data), bank.data.stride(0), bank.scales.stride(0), even(bank.max_rank), columns, len(parts)
    a_rows = padded(len(parts) * even(bank.max_rank))
    scratch = stream.empty(tokens, columns + a_rows + 2 * _ROW_SLACK)
    early = stream.empty(tokens, sum(map(padded, parts)) + PANEL_ROWS) if tokens <= _MOST_EARLY_TOKENS else None
    return torch.tensor([*addresses, *sizes, *parts]), term.slots, scratch, early
