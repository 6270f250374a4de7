"""Real work with known answers, for a probe to do on its device."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from phalanx.errors import PhalanxError
from phalanx.kernels.ops import BLOCK_SIZE, Layout, Ops, Sampling
from phalanx.kernels.reference import ReferenceOps
from phalanx.shard.collectives.group import Group

_TOLERANCE = 0.03
"""Of a result's largest value. A few roundings to bfloat16 stay under it."""
_HEADS, _KV_HEADS, _HEAD_SIZE = 4, 2, 64
_ROUNDS = 5

Trial = Callable[[Ops], dict[str, Tensor]]


def compare(ops: Ops, trial: Trial) -> list[str]:
    """Returns the names of the ops, if all agree with plain torch on the CPU in float32."""
    results = []
    for each in (ops, ReferenceOps(torch.device("cpu"), torch.float32)):
        torch.manual_seed(0)
        results.append({name: result.cpu().float() for name, result in trial(each).items()})
    actual, expected = results
    for name, wanted in expected.items():
        error = float((actual[name] - wanted).abs().max())
        # Written so that NaN fails.
        if not error <= (0 if name == "sampling" else _TOLERANCE * float(wanted.abs().max())):
            raise PhalanxError(f"{name} differs from the reference by {error:.3g}")
    return list(expected)


def rowwise(ops: Ops) -> dict[str, Tensor]:
    def column(value: float, dtype: torch.dtype) -> Tensor:
        return torch.full((3,), value, dtype=dtype, device=ops.device)

    sampling = Sampling(
        temperatures=column(1, torch.float32),
        top_ks=column(20, torch.int32),
        top_ps=column(0.9, torch.float32),
        min_ps=column(0, torch.float32),
        seeds=column(1, torch.int64),
        positions=column(1, torch.int32),
    )
    return {
        "norm": ops.add_norm(_random(ops, 3, 256), _random(ops, 3, 256), ops.vector(torch.randn(256)), 1e-5),
        "gate": ops.silu_gate(_random(ops, 3, 512)),
        "sampling": ops.sample(torch.randn(3, 1000).to(ops.device), sampling),
        "linear": ops.linear(_random(ops, 3, 256), ops.pack(torch.randn(128, 256))),
    }


def attention(ops: Ops) -> dict[str, Tensor]:
    """A prefill of several blocks, and then a decode over them."""

    def ints(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=ops.device)

    blocks, length = 3, 3 * BLOCK_SIZE - 5
    cache = ops.new_cache(blocks, _KV_HEADS, _HEAD_SIZE)
    angles = torch.randn(length, _HEAD_SIZE // 2)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1).to(ops.device)
    results = {}
    for name, rows in {"prefill attention": range(length - 1), "decode attention": range(length - 1, length)}.items():
        layout = Layout(
            positions=ints(*rows),
            slots=ints(*rows),
            query_starts=ints(0, len(rows)),
            context_lens=ints(rows.stop),
            table_starts=ints(0),
            block_tables=ints(*range(blocks)),
            max_query_len=len(rows),
            max_context_len=rows.stop,
        )
        qkv = _random(ops, len(rows), (_HEADS + 2 * _KV_HEADS) * _HEAD_SIZE)
        ops.rope_store(qkv, cos_sin, cache, layout)
        results[name] = ops.attention(qkv, cache, layout, _HEAD_SIZE**-0.5)
    return results


def all_reduce_s(ops: Ops, group: Group, size_bytes: int, repeats: int) -> float:
    """The time of one all-reduce, in the median round. Every sum is checked."""
    places = torch.arange(size_bytes // ops.activation_dtype.itemsize, device=ops.device).view(-1, 1024)

    def term(rank: int) -> Tensor:
        # Small whole numbers, so that sums are exact in any order, in bfloat16 too.
        return ((places + rank) % 3 + 1).to(ops.activation_dtype)

    ours, expected = term(group.rank), sum(map(term, range(1, group.size)), term(0))
    times = []
    for _ in range(_ROUNDS):
        terms = [ours.clone() for _ in range(repeats)]
        # Lines the ranks up, and waits for the device.
        group.all_reduce(ours[:1].clone())[0, 0].item()
        started = time.perf_counter()
        totals = [group.all_reduce(x) for x in terms]
        totals[-1][0, 0].item()
        times.append((time.perf_counter() - started) / repeats)
        if wrong := max(int((total != expected).sum()) for total in totals):
            raise PhalanxError(f"{wrong:,} of {expected.numel():,} sums are wrong")
    return statistics.median(times)


def _random(ops: Ops, *shape: int) -> Tensor:
    return torch.randn(shape).to(ops.device, ops.activation_dtype)
