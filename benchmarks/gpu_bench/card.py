"""What is measured on the device with no server: its two limits, and decode attention."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from gpu_bench.shape import Shape
from phalanx.kernels.ops import Layout
from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.device import devices

_CALLS, _ROUNDS = 20, 9


def limits(shape: Shape, device: torch.device, dtype: str) -> dict[str, float]:
    """Each is the best of several ways, so that a share of it is not flattered."""
    source = torch.randn(shape.copy_bytes // 4, device=device)
    target = torch.empty_like(source)
    copy = 2 * source.nbytes / _seconds(functools.partial(target.copy_, source), device)
    read = source.nbytes / _seconds(source.sum, device)

    def flops_per_s(tokens: int, rows: int, columns: int) -> float:
        # Random, because a card that multiplies zeros draws less power and runs faster.
        x, weight = (torch.randn(n, columns, device=device, dtype=getattr(torch, dtype)) for n in (tokens, rows))
        return 2 * tokens * rows * columns / _seconds(functools.partial(functional.linear, x, weight), device)

    square = flops_per_s(*[2 * shape.prefill_len] * 3)
    mlp = flops_per_s(shape.prefill_len, 2 * shape.mlp * max(shape.choices, 1), shape.hidden)
    return {"bytes_per_s": max(copy, read), "flops_per_s": max(square, mlp)}


def decode_attention(shape: Shape, device: torch.device, dtype: str) -> dict[str, float]:
    """One layer, with its blocks in random order, replayed as a decode step replays it."""
    gpu = devices.describe_machine().gpus[device.index] if device.type == "cuda" else ""
    ops = devices.open_ops(pb.Slice(dtype=dtype, gpu=gpu, threads=1), lambda _: None)
    if ops.name == "reference":
        raise RuntimeError("The CUDA kernels cannot run; `phalanx doctor` says why.")

    def ints(values: Tensor) -> Tensor:
        return values.to(device, torch.int32).contiguous()

    batch, length, blocks = shape.batch, shape.attention_len, shape.attention_len // BLOCK_SIZE
    cache = ops.new_cache(batch * blocks, shape.kv_heads, shape.head_size)
    cache.keys.normal_()
    cache.values.normal_()
    tables = torch.randperm(batch * blocks).view(batch, blocks)
    layout = Layout(
        positions=ints(torch.full((batch,), length - 1)),
        slots=ints((tables[:, -1] + 1) * BLOCK_SIZE - 1),
        query_starts=ints(torch.arange(batch + 1)),
        context_lens=ints(torch.full((batch,), length)),
        table_starts=ints(torch.arange(batch) * blocks),
        block_tables=ints(tables.flatten()),
        max_query_len=1,
    )
    width = (shape.heads + 2 * shape.kv_heads) * shape.head_size
    qkv = torch.randn(batch, width, device=device, dtype=ops.activation_dtype)
    attend = functools.partial(ops.attention, qkv, cache, layout, shape.head_size**-0.5)
    if not attend().isfinite().all():
        raise RuntimeError("Attention gave numbers that are not finite.")
    replay: Callable[[], object] = attend
    if ops.graph_safe:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            attend()
        replay = graph.replay
    return {"bytes_per_s": shape.kv_bytes(batch * length) / _seconds(replay, device)}


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    """Of one call, in the median round. Calls are queued together, so the device does not wait for their launch."""
    times = []
    for _ in range(_ROUNDS if device.type == "cuda" else 1):
        call()
        torch.get_device_module(device).synchronize()
        started = time.perf_counter()
        for _ in range(_CALLS):
            call()
        torch.get_device_module(device).synchronize()
        times.append((time.perf_counter() - started) / _CALLS)
    return statistics.median(times)
