"""The candidates of the CPU's products. They differ only in how they read memory, so all give the same bits."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from phalanx.kernels.cpu.compact import CompactWeight
from phalanx.kernels.cpu.quantized import QuantizedWeight
from phalanx.kernels.ops import Weight
from phalanx.kernels.tuning.menus import Candidate, Case

_FEW, _ONE_TILE, _MANY = range(1, 3), range(1, 13), range(32, 2**31)


def case_of(op: str, weight: Weight, details: str = "") -> Case:
    coding = f" {weight.coding}/{weight.group_size}" if isinstance(weight, QuantizedWeight) else ""
    coding = " compact" if isinstance(weight, CompactWeight) else coding
    return Case(op, f"{weight.rows}x{weight.columns}{coding}{details}")


def candidates(product: Callable[..., Tensor], op: str, weight: Weight) -> list[Candidate]:
    """`product` takes the op's arguments, and then `paced`: the fields of Pacing in csrc/product.h, or None."""

    def paced(name: str, sizes: range, band_kib: int = 256, lead_bytes: int = 768, streams: bool = True) -> Candidate:
        settings = torch.tensor([band_kib << 10, lead_bytes, streams], dtype=torch.int64, device="cpu")
        return Candidate(name, partial(product, paced=settings), invariant=True, sizes=sizes)

    offered = [Candidate("usual", partial(product, paced=None), invariant=True)]
    if not isinstance(weight, CompactWeight):
        offered.append(paced("one-stream", _FEW, streams=False))
    # Products with minifloats have a fixed lead.
    if "float" not in getattr(weight, "coding", ""):
        offered += [paced(f"lead-{lead}", _ONE_TILE, lead_bytes=lead) for lead in (384, 2048)]
    # An expert's tokens are one band.
    if op == "linear":
        offered += [paced(f"band-{kib}k", _MANY, band_kib=kib) for kib in (64, 768)]
    return offered


def of(candidate: Candidate) -> Tensor | None:
    """Its `paced`, for a fused product. A candidate of another kind gives that product the usual settings."""
    return candidate.run.keywords.get("paced") if isinstance(candidate.run, partial) else None
