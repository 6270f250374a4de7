"""Prints the speed of each CPU kernel at SmolLM2's shapes: `python benchmarks/cpu_kernels.py`.

Each figure is the best of several replays of all of a model's layers, so weights and caches come from memory, as they
do in a real step. Compare GB/s with the machine's read bandwidth and GFLOP/s with its float32 peak.
"""

import argparse
import os
import statistics
import time
import timeit
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from phalanx.kernels.cpu.memory import reserve
from phalanx.kernels.cpu.ops import CpuOps
from phalanx.kernels.latent import VectorCache
from phalanx.kernels.ops import Layout, SamplingTensors, Weight
from phalanx.kernels.quantized import NVFP4_GROUP, Quantized
from phalanx.kernels.recurrent import Convolution, DeltaRule, SelectiveScan, StateHeads, StateLayout
from phalanx.protos import BLOCK_SIZE

HEAD_SIZE = 64
GROUP_SIZE = 64
VOCABULARY = 49152
STATE_LAYERS = 18
LATENT_LAYERS = 8
CODINGS = ("int8", "int4", "fp8", "mxfp4", "nvfp4")


@dataclass(frozen=True)
class Model:
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int

    @property
    def qkv(self) -> int:
        return (self.heads + 2 * self.kv_heads) * HEAD_SIZE

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(self.qkv, self.hidden), (self.hidden,) * 2, (2 * self.mlp, self.hidden), (self.hidden, self.mlp)]


MODELS = {
    "135M": Model(30, 576, 1536, 9, 3),
    "360M": Model(32, 960, 2560, 15, 5),
    # A few layers of these already outgrow the processor's caches.
    "1.7B": Model(2, 2048, 8192, 32, 32),
    "8B": Model(1, 4096, 14336, 64, 16),
}


def make_layout(sequences: int, queries: int, context: int) -> Layout:
    """Equal sequences whose blocks interleave, as those of requests that grow together do."""
    blocks = -(-context // BLOCK_SIZE)
    tables = torch.arange(blocks * sequences).view(blocks, sequences).T
    positions = torch.arange(context - queries, context)
    slots = tables[:, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    return Layout(
        positions=positions.repeat(sequences).int(),
        slots=slots.flatten().int(),
        query_starts=torch.arange(sequences + 1).int() * queries,
        context_lens=torch.full((sequences,), context).int(),
        table_starts=torch.arange(sequences).int() * blocks,
        block_tables=tables.flatten().int(),
        max_query_len=queries,
    )


def make_quantized(rows: int, columns: int, coding: str) -> Quantized:
    bits = int(coding[-1])
    codes = torch.randint(min(2**bits, 127), (rows, columns), dtype=torch.uint8)
    zeros = torch.zeros(rows, columns // {"nvfp4": NVFP4_GROUP, "mxfp4": 32}.get(coding, GROUP_SIZE), dtype=torch.uint8)
    if coding.startswith("int"):
        return Quantized(codes, zeros, torch.rand(zeros.shape).half(), bits, columns)
    scales = torch.ones(zeros.shape).to(torch.float8_e4m3fn if coding == "nvfp4" else torch.float32)
    return Quantized(codes, zeros, scales, bits, columns, None, True, None if coding == "mxfp4" else torch.rand(rows))


@dataclass(frozen=True)
class Bench:
    ops: CpuOps
    model: Model
    seconds: float
    threads: int

    def report(self, name: str, calls: Iterable[Callable[[], object]], size: int, flops: int = 0) -> None:
        """`size` is the bytes that the calls must read between them."""

        def forward() -> Tensor:
            for call in calls:
                call()
            return torch.empty(0)

        replay = self.ops.capture(forward)
        times: list[float] = []
        while len(times) < 3 or sum(times) < self.seconds:
            start = time.perf_counter()
            replay()
            times.append(time.perf_counter() - start)
        best = min(times)
        rate = f"{flops / best / 1e9:7.1f} GFLOP/s" if flops else ""
        print(f"{name:<42}{best * 1e3:9.3f} ms {size / best / 1e9:7.1f} GB/s {rate}", flush=True)

    def linear(self, coding: str = "") -> None:
        """With a coding the layers are quantised, and as with --quantization int8 the output matrix has 8 bits."""
        ops, m, shapes, suffix = self.ops, self.model, self.model.shapes, f", {coding}" if coding else ""
        layer = [make_quantized(*shape, coding) if coding else torch.randn(shape).to(ops.dtype) for shape in shapes]
        table = VOCABULARY, m.hidden
        output = make_quantized(*table, "int8") if coding else torch.randn(table).to(ops.dtype)
        matrices = [*layer * m.layers, output]
        start = time.perf_counter()
        weights = [ops.pack(w) if isinstance(w, Tensor) else ops.pack_quantized(w) for w in matrices]
        print(f"{'pack' + suffix:<42}{(time.perf_counter() - start) * 1e3:9.3f} ms")
        for tokens in (1, 2, 4, 8, 16, 128, 512):
            # A prefill needs the logits of its last token only.
            used = weights if tokens <= 16 else weights[:-1]
            inputs = {columns: torch.randn(tokens, columns) for _, columns in shapes}
            calls = [partial(ops.linear, inputs[weight.columns], weight) for weight in used]
            count = sum(weight.rows * weight.columns for weight in used)
            # Compact weights count as the bfloat16 that they stand for.
            size = sum(weight.data.nbytes for weight in used) if coding else count * ops.dtype.itemsize
            self.report(f"linear{suffix}, {tokens} tokens", calls, size, 2 * count * tokens)

    def compact(self) -> None:
        """The layers' matrices, plain and then compact. The two take turns, and each figure is a median."""
        plain = CpuOps(self.ops.dtype, self.threads, instruction_set=self.ops.instruction_set, compacts=False)
        layer = [torch.empty(shape, dtype=plain.dtype).normal_() for shape in self.model.shapes]
        packed = {ops: [ops.pack(matrix) for matrix in layer * self.model.layers] for ops in (plain, self.ops)}

        def products(ops: CpuOps, weights: list[Weight], inputs: dict[int, Tensor]) -> Tensor:
            for weight in weights:
                out = ops.linear(inputs[weight.columns], weight)
            return out

        for tokens in (1, 4, 8, 16, 128, 512):
            # Many tokens are limited by arithmetic, so a few layers show their speed.
            used = len(layer) * (self.model.layers if tokens <= 16 else -(-self.model.layers // 8))
            inputs = {columns: torch.randn(tokens, columns) for _, columns in self.model.shapes}
            forwards = {ops: partial(products, ops, weights[:used], inputs) for ops, weights in packed.items()}
            replays = [ops.capture(forward) or forward for ops, forward in forwards.items()]
            turns: list[list[float]] = []
            while len(turns) < 3 or sum(map(sum, turns)) < self.seconds:
                turns.append([timeit.timeit(replay, number=1) for replay in replays])
            count = sum(weight.rows * weight.columns for weight in packed[plain][:used])
            work, unit = (count * plain.dtype.itemsize, "GB/s") if tokens <= 8 else (2 * count * tokens, "GFLOP/s")
            before, after = (work / statistics.median(times) / 1e9 for times in zip(*turns, strict=True))
            ratio = statistics.median(first / second for first, second in turns)
            print(f"{f'compact, {tokens} tokens':<42}{before:7.1f} to {after:5.1f} {unit}, {ratio:.2f} times")

    def attention(self) -> None:
        ops, m = self.ops, self.model
        for sequences, queries, context in [
            (1, 1, 192),
            (1, 1, 2048),
            (16, 1, 192),
            (16, 1, 2048),
            (1, 128, 128),
            (1, 1024, 1024),
        ]:
            layout, qkv = make_layout(sequences, queries, context), torch.randn(sequences * queries, m.qkv)
            caches = [ops.new_cache(len(layout.block_tables), m.kv_heads, HEAD_SIZE) for _ in range(m.layers)]
            for cache in caches:
                cache.keys.fill_(0.1)
                cache.values.fill_(0.1)
            shape = f"{sequences} x {queries} tokens of {context}"
            no_turn = torch.tensor([1.0, 0.0]).repeat_interleave(HEAD_SIZE // 2).repeat(context, 1)
            stores = [partial(ops.rope_store, qkv, no_turn, cache, layout) for cache in caches]
            self.report(f"rope_store, {shape}", stores, m.layers * qkv.nbytes)
            calls = [partial(ops.attention, qkv, cache, layout, HEAD_SIZE**-0.5) for cache in caches]
            size = m.layers * sequences * context * 2 * m.kv_heads * HEAD_SIZE * ops.cache_dtype.itemsize
            flops = m.layers * int((layout.positions + 1).sum()) * m.heads * 4 * HEAD_SIZE
            self.report(f"attention, {shape}", calls, size, flops)

    def latent(self) -> None:
        """At the shapes of one of DeepSeek-V3.2's eight ranks, whichever the model, and with all 128 heads."""
        ops = self.ops

        def caches(layout: Layout, width: int) -> list[VectorCache]:
            vectors = torch.randn(len(layout.block_tables) * BLOCK_SIZE, width)
            return [
                VectorCache(layer.copy_(vectors)) for layer in reserve((LATENT_LAYERS, *vectors.shape), ops.cache_dtype)
            ]

        for heads, tokens, context in [(16, 1, 8192), (128, 1, 8192), (16, 64, 8192)]:
            layout, shape = make_layout(1, tokens, context), f"{heads} heads, {tokens} of {context}"
            queries, latents, keys = torch.randn(tokens, heads * 576), caches(layout, 576), caches(layout, 128)
            seen, size = int((layout.positions + 1).sum()), sum(cache.vectors.nbytes for cache in latents)
            calls = [partial(ops.latent_attention, queries, cache, layout, 512, 0.04) for cache in latents]
            each = LATENT_LAYERS * heads * 2 * (576 + 512)
            self.report(f"latent, {shape}", calls, size, each * seen)
            select = partial(ops.select_slots, torch.randn(tokens, 64 * 128), torch.randn(tokens, 64))
            selections = [partial(select, cache, layout, 2048, context) for cache in keys]
            self.report(
                f"select_slots, {tokens} of {context}", selections, size * 128 // 576, LATENT_LAYERS * seen * 64 * 256
            )
            sparse = [partial(call, selection()) for call, selection in zip(calls, selections, strict=True)]
            self.report(
                f"sparse latent, {shape}", sparse, size * min(tokens * 2048, context) // context, each * tokens * 2048
            )
            packed = [ops.pack_heads(torch.randn(heads, 512, 128)) for _ in latents]
            products = [partial(ops.head_linear, torch.randn(tokens, heads * 192), matrices) for matrices in packed]
            count = LATENT_LAYERS * heads * 512 * 128
            self.report(
                f"head_linear, {heads} heads, {tokens} tokens", products, count * ops.dtype.itemsize, 2 * tokens * count
            )

    def rowwise(self) -> None:
        ops, m = self.ops, self.model
        for tokens in (1, 16, 512):
            x, residual = torch.randn(2, tokens, m.hidden)
            norm, gated = torch.ones(m.hidden), torch.randn(tokens, 2 * m.mlp)
            norms = [partial(ops.add_norm, x, residual, norm, 1e-5)] * 2 * m.layers
            self.report(f"add_norm, {tokens} tokens", norms, len(norms) * 2 * x.nbytes)
            gates = [partial(ops.silu_gate, gated)] * m.layers
            self.report(f"silu_gate, {tokens} tokens", gates, len(gates) * gated.nbytes)

    def recurrent(self) -> None:
        """At the shapes of Qwen3.5-0.8B's and Nemotron-3-Nano's mixers, whichever the model."""
        ops, delta, mamba = self.ops, StateHeads(16, 0, 1, 128, 128), StateHeads(64, 0, 8, 128, 64)
        rule = DeltaRule(delta, torch.rand(16), torch.randn(16), torch.ones(128), 1e-6)
        scan = SelectiveScan(mamba, torch.rand(64), torch.randn(64), torch.ones(64), (0, torch.inf))
        convolution = Convolution(torch.randn(4, delta.channels), None)
        for sequences, queries in [(1, 1), (16, 1), (1, 512)]:
            tokens, own = sequences * queries, torch.arange(sequences).int()
            stores = torch.full((tokens,), -1).int()
            stores[queries - 1 :: queries] = own
            layout = StateLayout(torch.arange(sequences + 1).int() * queries, own, stores)
            x, shape = torch.randn(tokens, delta.channels), f"{sequences} x {queries} tokens"
            # A state is read and written. Each of its numbers takes a product and two or three multiply-adds a token.
            for op, weights, scalars, flops in ((ops.delta_rule, rule, 2, 7), (ops.selective_scan, scan, 1, 5)):
                heads = weights.heads
                projected = torch.randn(tokens, heads.channels + heads.count * (heads.value_size + scalars))
                states = reserve((STATE_LAYERS, sequences, heads.count, heads.key_size, heads.value_size), x.dtype)
                calls = [partial(op, x, projected, weights, layer, layout) for layer in states.zero_()]
                self.report(f"{op.__name__}, {shape}", calls, 2 * states.nbytes, flops * queries * states.numel())
            states = torch.zeros(STATE_LAYERS, sequences, 3, delta.channels)
            calls = [partial(ops.convolve, x, convolution, layer, layout) for layer in states]
            self.report(f"convolve, {shape}", calls, 2 * (states.nbytes + STATE_LAYERS * x.nbytes))

    def sample(self) -> None:
        logits, rows = 3 * torch.randn(16, VOCABULARY), torch.arange(16)
        for name, temperature, top_k, top_p in [
            ("greedy", 0.0, 0, 1.0),
            ("temperature", 1.0, 0, 1.0),
            ("top-k", 1.0, 50, 1.0),
            ("top-p", 1.0, 0, 0.9),
        ]:
            temperatures, top_ks, top_ps, min_ps = (torch.full((16,), v) for v in (temperature, top_k, top_p, 0.0))
            sampling = SamplingTensors(temperatures, top_ks.int(), top_ps, min_ps, rows, rows.int())
            self.report(f"sample, 16 rows, {name}", [partial(self.ops.sample, logits, sampling)], logits.nbytes)


def main() -> None:
    groups = ["linear", "compact", *CODINGS, "attention", "latent", "rowwise", "recurrent", "sample"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=groups, default=groups)
    parser.add_argument("--model", choices=MODELS, default="135M")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--fp8-cache", action="store_true")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--instruction-set", default="", help="the default is the fastest that this processor has")
    parser.add_argument("--seconds", type=float, default=0.2, help="the least time spent on each figure")
    args = parser.parse_args()

    torch.set_num_threads(1)  # Idle OpenMP threads spin, on the cores being measured.
    ops = CpuOps(
        getattr(torch, args.dtype), args.threads, instruction_set=args.instruction_set, fp8_cache=args.fp8_cache
    )
    print(f"{args.model}, {args.dtype}, {ops.instruction_set}, {args.threads} threads, load {os.getloadavg()[0]:.2f}")
    bench = Bench(ops, MODELS[args.model], args.seconds, args.threads)
    for group in args.kernels:
        if group in CODINGS:
            bench.linear(group)
        else:
            getattr(bench, group)()


if __name__ == "__main__":
    main()
