"""The recurrent ops in plain torch. `Ops` has their definitions."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from phalanx.kernels.recurrent import Convolution, DeltaRule, GroupNorm, SelectiveScan, StateHeads, StateLayout

_UNIT_EPS = 1e-6


def convolve(x: Tensor, convolution: Convolution, states: Tensor, layout: StateLayout) -> Tensor:
    """float32 [T, C] -> float32 [T, C], with no activation."""
    out, stores, kept = torch.zeros_like(x), layout.stores.tolist(), states.shape[1]
    for source, (start, stop) in zip(layout.sources.tolist(), pairwise(layout.query_starts.tolist()), strict=True):
        inputs = torch.cat([_read(states, source), x[start:stop]])
        for tap, weight in enumerate(convolution.weight):
            out[start:stop] += inputs[tap : tap + stop - start] * weight
        for row in range(start, stop):
            if stores[row] >= 0:
                states[stores[row]] = inputs[row - start + 1 :][:kept]
    return out if convolution.bias is None else out + convolution.bias


def delta_rule(convolved: Tensor, projected: Tensor, rule: DeltaRule, states: Tensor, layout: StateLayout) -> Tensor:
    heads = rule.heads
    queries, keys, values, gates, scalars = _split(convolved, projected, heads)
    queries, keys = (part * torch.rsqrt(part.square().sum(-1, keepdim=True) + _UNIT_EPS) for part in (queries, keys))
    strengths, steps = scalars.chunk(2, 1)
    strengths, decays = strengths.sigmoid(), torch.exp(-rule.rates * functional.softplus(steps + rule.step_biases))

    def advance(state: Tensor, row: int) -> Tensor:
        state, key = state * decays[row, :, None, None], keys[row, :, :, None]
        return state + key * ((values[row] - (key * state).sum(1)) * strengths[row, :, None])[:, None]

    out = _scan(advance, queries * heads.key_size**-0.5, states, layout)
    out = functional.rms_norm(out, [heads.value_size], rule.norm, rule.eps) * functional.silu(gates)
    return out.flatten(1).to(convolved.dtype)


def selective_scan(
    convolved: Tensor, projected: Tensor, scan: SelectiveScan, states: Tensor, layout: StateLayout
) -> Tensor:
    queries, keys, values, gates, steps = _split(convolved, projected, scan.heads)
    steps = functional.softplus(steps + scan.step_biases).clamp(*scan.step_limits)
    decays, inputs = torch.exp(-scan.rates * steps), values * steps[..., None]

    def advance(state: Tensor, row: int) -> Tensor:
        return state * decays[row, :, None, None] + keys[row, :, :, None] * inputs[row, :, None]

    out = _scan(advance, queries, states, layout) + values * scan.skips[:, None]
    return (out * functional.silu(gates)).flatten(1).to(convolved.dtype)


def norm_groups(x: Tensor, norm: GroupNorm, squares: Tensor) -> None:
    heads = norm.heads
    scales = torch.rsqrt(squares.unflatten(1, (-1, heads.per_group)).mean(2) / heads.value_size + norm.eps)
    own = scales.repeat_interleave(heads.per_group, 1)[:, heads.first : heads.first + heads.count]
    x.copy_(x.float() * own.repeat_interleave(heads.value_size, 1) * norm.weights)


def _read(states: Tensor, source: int) -> Tensor:
    return states[source] if source >= 0 else torch.zeros_like(states[0])


def _split(convolved: Tensor, projected: Tensor, heads: StateHeads) -> tuple[Tensor, ...]:
    """In float32: queries and keys [T, H, Dk], values and gates [T, H, Dv], and the columns after the gates."""
    keys_width, values_width = len(heads.groups) * heads.key_size, heads.count * heads.value_size
    *shared, values = convolved.float().split([keys_width, keys_width, values_width], 1)
    own = slice(skipped := heads.first % heads.per_group, skipped + heads.count)
    shared = [part.unflatten(1, (-1, heads.key_size)).repeat_interleave(heads.per_group, 1)[:, own] for part in shared]
    gates, scalars = projected[:, heads.channels :].float().tensor_split([values_width], 1)
    return *shared, *(part.unflatten(1, (heads.count, -1)) for part in (values, gates)), scalars


def _scan(advance: Callable[[Tensor, int], Tensor], queries: Tensor, states: Tensor, layout: StateLayout) -> Tensor:
    """`advance` takes a state [H, Dk, Dv] past a row. Returns each row's query times its state, [T, H, Dv]."""
    out, stores = queries.new_zeros(*queries.shape[:2], states.shape[-1]), layout.stores.tolist()
    for source, (start, stop) in zip(layout.sources.tolist(), pairwise(layout.query_starts.tolist()), strict=True):
        state = _read(states, source)
        for row in range(start, stop):
            state = advance(state, row)
            out[row] = (queries[row, :, :, None] * state).sum(1)
            if stores[row] >= 0:
                states[stores[row]] = state
    return out
