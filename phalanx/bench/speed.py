"""`phalanx bench latency` and `phalanx bench throughput`."""

import asyncio
import itertools
import random
import time
from dataclasses import dataclass
from typing import Any

from phalanx.bench.callers import Trace
from phalanx.bench.results import percentiles
from phalanx.bench.summary import span_s, summarise
from phalanx.client import AsyncClient
from phalanx.errors import ConfigError
from phalanx.host.flags import flag


@dataclass(frozen=True)
class Workload:
    input_len: int = flag(128, "tokens in each prompt", minimum=1)
    output_len: int = flag(128, "tokens in each completion", minimum=1)
    address: str | None = flag(None, "the gRPC HOST:PORT of a running server (default: start one)")
    output_json: str | None = flag(None, "a file for the results")


@dataclass(frozen=True)
class Latency(Workload):
    batch_size: int = flag(1, "requests that are sent together", minimum=1)
    num_iters: int = flag(5, "batches to time", minimum=1)
    num_iters_warmup: int = flag(1, "batches to run first")


@dataclass(frozen=True)
class Throughput(Workload):
    batch_size: int = flag(16, "requests that are kept open", minimum=1)
    num_prompts: int | None = flag(None, "requests in all (default: 4 times --batch-size)", minimum=1)


async def measure(workload: Latency | Throughput, address: str, api_key: str | None = None) -> dict[str, Any]:
    async with AsyncClient(address, api_key=api_key, failover_s=0) as client:
        info = await client.model_info()
        if (length := workload.input_len + workload.output_len) > info.max_model_len:
            raise ConfigError(f"--input-len and --output-len make {length:,}; the server takes {info.max_model_len:,}.")

        async def request(output_len: int) -> Trace:
            # New tokens every time, in every run, or the prefix cache would do the work.
            prompt = random.choices(range(info.vocab_size), k=workload.input_len)
            trace = Trace(prompt_tokens=len(prompt))
            async for part in client.stream(prompt, max_tokens=output_len, temperature=0, ignore_eos=True):
                # Tokens that come together share the time since the last.
                now, count = time.perf_counter(), len(part.token_ids)
                gap_s = now - trace.chunks_at[-1] if trace.chunks_at else 0
                trace.chunks_at += [now - gap_s * later / count for later in reversed(range(count))]
                trace.output_tokens += count
            return trace

        async def in_turn(count: int) -> list[Trace]:
            """Keeps a batch of requests open until `count` are done."""
            room = asyncio.Semaphore(workload.batch_size)

            async def one() -> Trace:
                async with room:
                    return await request(workload.output_len)

            return await asyncio.gather(*(one() for _ in range(count)))

        if isinstance(workload, Latency):
            batches = [
                await in_turn(workload.batch_size) for _ in range(workload.num_iters_warmup + workload.num_iters)
            ]
            batches = batches[workload.num_iters_warmup :]
        else:
            await request(output_len=1)
            batches = [await in_turn(workload.num_prompts or 4 * workload.batch_size)]

    spans = list(map(span_s, batches))
    server = {name: getattr(info, name) for name in ("model", "tensor_parallel_size", "device", "dtype")}
    results = {"server": server, **summarise(list(itertools.chain(*batches)), sum(spans))}
    return results | ({"batch_latency_s": percentiles(spans)} if isinstance(workload, Latency) else {})


def render(results: dict[str, Any]) -> str:
    servers = [results["server"]] if "server" in results else []
    lines = [
        *["{model}: {tensor_parallel_size} x {device}, {dtype}".format(**server) for server in servers],
        *[f"FAILED {count} times: {error}" for error, count in results.get("errors", {}).items()],
        "{requests} requests: {requests_per_s:.2f} a second, {output_tokens_per_s:.1f} output tokens a second "
        "({total_tokens_per_s:.1f} with prompts)".format(**results),
        "",
        f"{'milliseconds':<24}" + "".join(f"{name:>10}" for name in results["request_latency_s"]),
    ]
    for name, values in results.items():
        if isinstance(values, dict) and "p50" in values:
            label = name.removesuffix("_s").replace("_", " ")
            lines.append(f"{label:<24}" + "".join(f"{1000 * value:>10.1f}" for value in values.values()))
    return "\n".join(lines)
