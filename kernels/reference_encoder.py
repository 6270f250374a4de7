"""An encoder's attention, and pooling, in plain torch. `Ops` has the meaning of each."""

import itertools

import torch
from torch import Tensor

_SCORES_AT_ONCE = 1 << 24


def attend(qkv: Tensor, query_starts: Tensor, heads: int) -> Tensor:
    out = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
    for start, stop in itertools.pairwise(query_starts.tolist()):
        queries, keys, values = qkv[start:stop].float().unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)
        at_once = max(_SCORES_AT_ONCE // (heads * max(stop - start, 1)), 1)
        for own, rows in zip(queries.split(at_once, 1), out[start:stop].split(at_once), strict=True):
            weights = (own @ keys.mT).mul_(keys.shape[2] ** -0.5).softmax(2)
            rows.copy_((weights @ values).transpose(0, 1).flatten(1))
    return out


def pool_rows(x: Tensor, spans: Tensor, sums: Tensor, mode: str) -> None:
    """A row at a time, because torch's own sums choose their order by the shape."""
    for total, (first, count, position) in zip(sums, spans.tolist(), strict=True):
        for weight, row in enumerate(x[first : first + count].float(), position + 1):
            if mode == "max":
                torch.maximum(total, row, out=total)
            else:
                total += row * weight if mode == "weighted" else row
