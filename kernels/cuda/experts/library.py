"""torch's grouped products, which want each expert's rows together. Neither takes a bias, or promises invariance."""

import torch
from torch import Tensor
from torch.nn import functional

from phalanx.kernels.cuda.experts.bank import ExpertBank
from phalanx.kernels.cuda.products.rounding import Rounded
from phalanx.kernels.experts import Routing

# torch lays out the groups with one thread block.
_MAX_GROUPS = 1023
_ALIGNMENT_BYTES = 16


def has_grouped_mm(bank: ExpertBank, dtype: torch.dtype, architecture: int) -> bool:
    """On other GPUs and for other types, torch reads the experts' lengths on the host, which a graph cannot hold."""
    return bank.coding == "dense" and architecture in (90, 100) and _fits(bank, dtype)


def has_scaled_grouped_mm(bank: ExpertBank, dtype: torch.dtype, architecture: int) -> bool:
    """torch admits sm_100 too, but builds its kernel for row scales only for sm_90."""
    return bank.coding == "row_fp8" and architecture == 90 and _fits(bank, dtype)


def grouped_mm(x: Tensor, bank: ExpertBank, routing: Routing) -> Tensor:
    gathered = x.index_select(0, _inputs_in_order(len(x), routing))
    return _by_choice(functional.grouped_mm(gathered, bank.parts["data"].mT, offs=routing.starts[1:]), routing)


def scaled_grouped_mm(x: Rounded, bank: ExpertBank, routing: Routing) -> Tensor:
    """x has one scale for each row."""
    rows, fp8 = _inputs_in_order(len(x.codes), routing), x.codes.dtype
    operands = x.codes.view(torch.uint8).index_select(0, rows).view(fp8), bank.parts["data"].view(fp8).mT
    scales = x.scales[0].index_select(0, rows), bank.parts["row_scales"]
    products = torch._scaled_grouped_mm(*operands, *scales, offs=routing.starts[1:], out_dtype=torch.bfloat16)
    return _by_choice(products, routing)


def _fits(bank: ExpertBank, dtype: torch.dtype) -> bool:
    data = bank.parts["data"]
    is_aligned = not any(side * data.itemsize % _ALIGNMENT_BYTES for side in data.shape[1:])
    is_plain = bank.parts.keys().isdisjoint({"bias", "sources"})
    return dtype == torch.bfloat16 and len(data) <= _MAX_GROUPS and is_aligned and is_plain


def _inputs_in_order(inputs: int, routing: Routing) -> Tensor:
    share = len(routing.order) // inputs
    return routing.order if share == 1 else routing.order // share


def _by_choice(products: Tensor, routing: Routing) -> Tensor:
    """Inverts the order first, because torch gathers rows in vectors and scatters them a number at a time."""
    places = torch.arange(len(products), dtype=routing.order.dtype, device=products.device)
    return products.index_select(0, torch.empty_like(places).index_copy_(0, routing.order.long(), places))
