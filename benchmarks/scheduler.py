"""What the scheduler itself costs, against eight shards that answer at once.

    python -m benchmarks.scheduler

Times are the CPU time of the scheduler's process, all its threads included. docs/performance.md has the method.
"""

import argparse
import asyncio
import contextlib
import json
import random
import shutil
import signal
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc
import psutil

from phalanx.bench.deployment import Deployment, Server
from phalanx.bench.results import check_writable, write_results
from phalanx.hub import fetch
from phalanx.protos import inference_pb2 as pb
from phalanx.shard.worker_process import WORKER_MODULE_VARIABLE

MODEL, SHARDS, CONTEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 32_768
CASES = [
    *[("gRPC", streams, 0, 1000) for streams in (64, 128, 256)],
    ("HTTP", 256, 0, 1000),
    ("gRPC", 256, 2000, 1000),
    ("gRPC", 256, 0, 10_000),
]
"""The API, the running streams, the queued ones, and the tokens in each prompt."""


class Load:
    """Reads streams without parsing them, to leave the cores to the server."""

    def __init__(self, server: Server, channel: grpc.aio.Channel) -> None:
        self.responses = 0
        self._http = server.address("http").split(":")
        self._stream: Any = channel.unary_stream("/phalanx.v1.InferenceService/GenerateStream")

    async def request(self, api: str, prompt_len: int, max_tokens: int) -> None:
        prompt, sampling = random.choices(range(40_000), k=prompt_len), {"max_tokens": max_tokens, "ignore_eos": True}
        if api == "gRPC":
            async for _ in self._stream(pb.GenerateRequest(token_ids=prompt, sampling=sampling).SerializeToString()):
                self.responses += 1
            return
        body = json.dumps({"prompt": prompt, "stream": True, **sampling})
        reader, writer = await asyncio.open_connection(*self._http)
        with contextlib.closing(writer):
            writer.write(
                f"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
            )
            while data := await reader.read(1 << 16):
                self.responses += data.count(b"data: ")


async def until(server: Server, running: int, waiting: int) -> None:
    wanted = {"running": running, "waiting": waiting}
    await asyncio.to_thread(server.wait_status, lambda status: status["requests"] == wanted, str(wanted), 60)


@contextlib.asynccontextmanager
async def open_streams(server: Server, load: Load, case: tuple[str, int, int, int]) -> AsyncIterator[None]:
    api, streams, queued, prompt_len = case
    tasks = []
    for count in range(1, streams + queued + 1):
        tasks.append(asyncio.create_task(load.request(api, prompt_len, CONTEXT)))
        if count % 128 == 0 or count == streams + queued:
            await until(server, min(count, streams), max(0, count - streams))
    yield
    for task in tasks:
        task.cancel()
    await until(server, 0, 0)


async def measure(server: Server, duration_s: float, requests: int) -> dict[str, Any]:
    process, rows = psutil.Process(server.pid), []
    async with grpc.aio.insecure_channel(server.address("grpc")) as channel:
        load = Load(server, channel)

        async def counters() -> tuple[float, int, int]:
            tokens = (await asyncio.to_thread(server.status))["generated_tokens"]
            return sum(process.cpu_times()[:2]), tokens, load.responses

        # First, while no earlier case has grown the heap. Longer prompts would fill the prefix cache.
        resident = []
        for _ in range(5):
            for _ in range(requests // 5 // 100):
                await asyncio.gather(*(load.request("gRPC", 12, 1) for _ in range(100)))
            resident.append(process.memory_info().rss >> 20)
        print(f"Resident MiB after each {requests // 5:,} requests: {', '.join(map(str, resident))}\n")

        print("| API | Streams | Queued | Prompt | ms a step | µs a token | Tokens a response | Resident MiB |")
        print("|---" * 8 + "|")
        for case in CASES:
            async with open_streams(server, load, case):
                # Until the prefills are over. From then on, each step has one token of every stream.
                await asyncio.sleep(1)
                before = await counters()
                await asyncio.sleep(duration_s)
                cpu_s, tokens, responses = (b - a for a, b in zip(before, await counters(), strict=True))
                figures = 1e3 * cpu_s / tokens * case[1], 1e6 * cpu_s / tokens, tokens / responses
                rows.append([*case, *(round(figure, 1) for figure in figures), process.memory_info().rss >> 20])
            print(f"| {' | '.join(map(str, rows[-1]))} |", flush=True)
    return {"resident_mib": resident, "cases": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--duration", type=float, default=3, help="seconds for each case")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--output-json")
    arguments = parser.parse_args()
    # So that the server is stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    check_writable(arguments.output_json)
    variables = {WORKER_MODULE_VARIABLE: "benchmarks.instant_worker", "PYTHONPATH": str(Path(__file__).parents[1])}
    with tempfile.TemporaryDirectory() as folder, Deployment(variables) as deployment:
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(str(fetch(MODEL, None, name)), Path(folder, name))
        config = json.loads(Path(folder, "config.json").read_text())
        Path(folder, "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
        flags = "--device", "cpu", "--log-level", "info", "--max-num-batched-tokens", 65_536
        server = deployment.serve(folder, "-tp", SHARDS, *flags)
        server.wait_serving()
        results = asyncio.run(measure(server, arguments.duration, arguments.requests))
    write_results(arguments.output_json, "scheduler", vars(arguments), results)


if __name__ == "__main__":
    main()
