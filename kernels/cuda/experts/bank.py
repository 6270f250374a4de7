"""How a layer's experts lie on the GPU: each part of all their matrices is one allocation."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from phalanx.kernels.experts import Experts, address_table
from phalanx.kernels.ops import Weight
from phalanx.kernels.safe_linear import Codes

Coding = Literal["dense", "int4", "int8", "row_fp8", "block_fp8", "mxfp4", "nvfp4"]

_ALIGNMENT_BYTES = 128
_PARTS = ("data", "bias", "zeros", "scales", "sources", "row_scales")
"""In the order of grouped_kernels.py."""


@dataclass(frozen=True)
class ExpertBank(Experts):
    parts: dict[str, Tensor]
    """Each tensor that a weight has, by its field's name, with the experts as a first dimension."""
    coding: Coding
    stored_columns: int
    group_size: int
    """The columns that share a scale, or 0 if groups have no scales."""

    def __str__(self) -> str:
        first, group = self.weights[0], f"/{self.group_size}" if self.group_size else ""
        extras = "".join(f" {name}" for name in ("zeros", "sources", "bias") if name in self.parts)
        return f"{first.rows}x{self.stored_columns} {self.coding}{group}{extras}"


def stack(weights: Iterable[Weight], count: int) -> ExpertBank:
    """Moves `count` weights, one at a time, into one allocation for each of their parts.

    torch cuts allocations of 1 to 10 MiB from segments of 20, so separate experts can waste a tenth of the GPU.
    """
    banks: dict[str, Tensor] = {}
    moved = []
    for expert, weight in enumerate(weights):
        parts = {name: part for name, part in vars(weight).items() if isinstance(part, Tensor)}
        for name, part in parts.items():
            if not expert:
                padded = part.new_empty(count, part.numel() + -part.nbytes % _ALIGNMENT_BYTES // part.itemsize)
                banks[name] = padded[:, : part.numel()].unflatten(1, part.shape)
            parts[name] = banks[name][expert].copy_(part)
        moved.append(replace(weight, **parts))  # type: ignore[arg-type]
    first = moved[0]
    addresses = address_table([[vars(each).get(name) for name in _PARTS] for each in moved], first.data.device)
    if not isinstance(first, Codes):
        return ExpertBank(moved, addresses, banks, "dense", first.columns, 0)
    group_size = 0 if first.scales is None else first.group_size
    return ExpertBank(moved, addresses, banks, _coding(first), first.data.shape[1] * 8 // first.bits, group_size)


def _coding(codes: Codes) -> Coding:
    if not codes.is_float:
        return "int4" if codes.bits == 4 else "int8"
    if codes.row_scales is None:
        return "mxfp4" if codes.bits == 4 else "block_fp8"
    return "nvfp4" if codes.bits == 4 else "row_fp8"
